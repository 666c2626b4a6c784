"""What the solvers of `minimize` and `least_squares` share: the best point so far, and the ways that a search ends."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.cancellation import Cancelled
from gradwire_engine.core.context import current_context, ignore_cancellation
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError, GraphError, LimitError
from gradwire_engine.core.memory import allocate, check_bytes, freeze
from gradwire_engine.model.feed import NO_EXTRAS, Extras, Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.sparse_derivatives import SparseMatrix
from gradwire_engine.model.tracing import MatrixQuery
from gradwire_engine.solvers.base import Outcome, Progress, SaveIfDue, Solver, SolverState, WriteLockFactory
from gradwire_engine.solvers.search.optimality import Verdict
from gradwire_engine.solvers.search.schemas import SearchResult, SearchSettings
from gradwire_engine.solvers.search.variables import Variables, read_start

R = TypeVar("R", bound=SearchResult)
T = TypeVar("T")

MAX_ALWAYS_DENSE = 200  # variables
_MAX_DENSITY = 0.1


class Termination(NamedTuple):
    """How a search ended, as its result reports it."""

    converged: bool
    reason: str


_CANCELLED = Termination(False, "cancelled; the parameters are the best that were found")
_CUT_SHORT = Termination(False, "it was cut short; the parameters are the best that were found")


class _OutOfIterations(Exception):
    """Unwinds a search from inside a method's callback."""


def is_undefined_point(error: GradwireError) -> bool:
    """Return whether the error says that the model has no value at one point, so that another point may do."""
    return error.code in ("non_finite", "index_out_of_range", "not_converged")


class Search(Solver, Generic[R]):
    """A local search for the parameters that minimise a node, or its sum of squares.

    Trial points are fed to the model as inputs that override its parameters. The model itself changes only once, when
    `report` stores the best point.
    """

    def __init__(self, model: Model, settings: SearchSettings, nodes: Sequence[str], state: SolverState | None) -> None:
        self.model = model
        # The whole search uses one random key, so that a model with random draws is still a deterministic function.
        self.feed = model.feed(settings, is_change=True)
        self.variables = Variables(read_start(model, self.feed, settings.wrt, nodes), settings.bounds)
        self.low, self.high, self.eps = self.variables.low, self.variables.high, self.variables.eps
        self.tolerance = settings.tolerance or self.eps ** (2 / 3)
        self.max_iterations = settings.max_iterations
        # A method's own state is not saved, so a resumed search starts afresh from the best point.
        self.best_point: Array = np.array(state["best"]) if state else self.variables.start
        self.best_loss = math.inf
        self.iterations: int = state["iterations"] if state else 0
        self._save_if_due: SaveIfDue | None = None
        self._termination: Termination | None = None
        # These are allocated now, so that the best point can be stored even while other work holds all memory.
        self._result_arrays = {
            name: allocate(shape, model.graph[name].dtype) for name, shape in self.variables.shapes.items()
        }

    @property
    def score(self) -> float:
        """What the searches from several starts are compared by."""
        return self.best_loss

    @abstractmethod
    def solve(self) -> Verdict:
        """Search from `best_point`, and keep it and `best_loss` current on the way."""

    def explore(self) -> None:
        """Search only until the loss can be compared with those from other starts. The model stays as it is."""
        with np.errstate(all="ignore"), suppress(_OutOfIterations):
            self.solve_roughly()

    def solve_roughly(self) -> None:
        """Like `solve`, but it may leave out the last digits and the tests of the end point."""
        self.solve()

    @abstractmethod
    def report(self, termination: Termination, write_lock: WriteLockFactory, *, may_run_model: bool) -> R:
        """Store the best point in the model, and return the job's result."""

    def run(self, write_lock: WriteLockFactory, save_if_due: SaveIfDue) -> Outcome[R]:
        with np.errstate(all="ignore"):
            # If only the report ran short of memory, the next call must not repeat the search.
            if self._termination is None:
                self._termination = self.search(save_if_due)
            with ignore_cancellation():
                result = self.report(self._termination, write_lock, may_run_model=True)
        return Outcome(result, cancelled=self._termination is _CANCELLED)

    def search(self, save_if_due: SaveIfDue | None = None) -> Termination:
        """Run `solve`, and say how it ended. The model stays as it is."""
        self._save_if_due = save_if_due
        try:
            with np.errstate(all="ignore"):
                verdict = self.solve()
        except _OutOfIterations:
            return Termination(False, f"it ran out of its {self.max_iterations} iterations")
        except Cancelled:
            return _CANCELLED
        finally:
            self._save_if_due = None
        return Termination(verdict is Verdict.OPTIMAL, verdict.value)

    def finish_after_error(self, write_lock: WriteLockFactory) -> R:
        with np.errstate(all="ignore"), ignore_cancellation():
            return self.report(self._termination or _CUT_SHORT, write_lock, may_run_model=False)

    def progress(self) -> Progress:
        return Progress(steps=self.iterations, total=self.max_iterations, loss=self.best_loss)

    def state(self) -> SolverState:
        return {"best": self.best_point, "iterations": self.iterations}

    # For subclasses

    def feed_at(self, point: Array, feed: Feed | None = None) -> Feed:
        """Return the job's feed, or another, with the parameters overridden by `point`.

        Every evaluation of the model begins here, so this is also where a search lets the server save it.
        """
        if self._save_if_due:
            self._save_if_due()
        feed, graph = feed or self.feed, self.model.graph
        values = {name: read_array(x, graph[name].dtype) for name, x in self.variables.unflatten(point).items()}
        return feed._replace(inputs={**feed.inputs, **values})

    def try_at(self, point: Array, compute: Callable[[Feed], T]) -> T | None:
        """Call `compute` with the feed for a trial point. Return None if the graph fails there.

        Like a NaN, a bad index or a loop that does not converge only makes the search step back. At the starting point
        it is the caller's error, and only there does `check_finite` apply.
        """
        is_start = self.best_loss == math.inf
        try:
            return compute(self.feed_at(point)._replace(check_finite=is_start and self.feed.check_finite))
        except GraphError as error:
            if is_start or not is_undefined_point(error):
                raise
            return None

    def is_at_bound(self, margin: float = 0) -> Array:
        """Return a mask of the best point's variables that are within this fraction of their way so far of a bound."""
        gaps = np.minimum(self.best_point - self.low, self.high - self.best_point)
        return np.asarray(gaps <= margin * abs(self.best_point - self.variables.start))

    def count_iteration(self) -> None:
        """Count one more iteration, or end the search if they have run out."""
        if self.iterations >= self.max_iterations:
            raise _OutOfIterations
        self.iterations += 1

    def check_dense_matrices(self, count: int) -> None:
        """Raise if `count` float64 matrices, with a row and a column for each variable, would pass the memory limit."""
        size = len(self.best_point)
        check_bytes(count * 8 * size**2, f"this method, on {size:,} elements,")

    def can_hold_dense_matrices(self, count: int) -> bool:
        return count * 8 * len(self.best_point) ** 2 <= current_context().limits.tensor_bytes

    def find_sparse(self, query: MatrixQuery[T], extras: Extras = NO_EXTRAS) -> SparseMatrix[T] | None:
        """Return the query's matrix in sparse form, if it is large and sparse enough for that to pay."""
        if len(self.best_point) > MAX_ALWAYS_DENSE:
            with suppress(LimitError):
                matrix = SparseMatrix(self.model, query, self.feed_at(self.best_point), extras, _MAX_DENSITY)
                return matrix if matrix.passes <= len(self.best_point) / 2 else None
        return None

    def store_best_point(self, write_lock: WriteLockFactory) -> dict[str, Array]:
        """Assign the best point to the model's parameters, and return them."""
        for name, value in self.variables.unflatten(self.best_point).items():
            self._result_arrays[name][...] = value
        with write_lock():
            self.model.assign({name: freeze(x) for name, x in self._result_arrays.items()})
            return self.model.read(self.variables.names)
