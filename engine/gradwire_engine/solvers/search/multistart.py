"""A trial search from each of several starts, followed by a final search from the best point that the trials found."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.cancellation import Cancelled
from gradwire_engine.core.context import ignore_cancellation
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError, errors_at, unknown_name_error
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_engine.model.model import Model
from gradwire_engine.solvers.base import Outcome, Progress, SaveIfDue, Solver, SolverState, WriteLockFactory
from gradwire_engine.solvers.search.base import Search, is_undefined_point
from gradwire_engine.solvers.search.schemas import SearchResult, SearchSettings
from gradwire_engine.solvers.search.threads import map_on_threads

S = TypeVar("S", bound=SearchSettings)
R = TypeVar("R", bound=SearchResult)
Parameters: TypeAlias = Mapping[str, Array]

_MAX_STARTS = 10_000


@dataclass(frozen=True)
class _SearchFactory(Generic[S, R]):
    """What all searches of one job share. On a cluster, it is sent to the workers once."""

    search_type: Callable[[Model, S], Search[R]]
    model: Model
    settings: S

    def create(self, start: Parameters) -> Search[R]:
        return self.search_type(self.model, _with_inputs(self.settings, start))

    def create_trial(self, start: Parameters) -> Search[R]:
        """A trial runs on a fork, so it leaves the session's parameters alone."""
        return self.search_type(self.model.fork(), _with_inputs(self.settings.for_trial(), start))


class _Trial(NamedTuple):
    """Where the search from one start ended. The loss is NaN if the model has no finite value at the start."""

    loss: float
    parameters: Parameters
    is_cancelled: bool = False


class MultiStart(Solver, Generic[S, R]):
    """Runs the trials, on all cores or on the cluster. The final search changes the model and makes the report."""

    def __init__(
        self, search_type: Callable[[Model, S], Search[R]], model: Model, settings: S, state: SolverState | None
    ) -> None:
        self._model = model
        self._factory = _SearchFactory(search_type, model, settings.model_copy(update={"starts": {}}))
        self._starts = _read_starts(model, settings.starts)
        self._losses: list[float] = state["losses"] if state else []
        self._best: Parameters = state["best"] if state else self._first_finite_start()
        self._final_search: Search[R] | None = None

    def run(self, write_lock: WriteLockFactory, save_if_due: SaveIfDue) -> Outcome[R]:
        lowest, is_cancelled = self._lowest_loss, False
        with suppress(Cancelled):
            for trial in self._run_trials(self._starts[len(self._losses) :]):
                if trial.loss < lowest:
                    self._best, lowest = trial.parameters, trial.loss
                # A cancelled trial's point counts. But a resumed job must repeat that trial, and those after it.
                is_cancelled |= trial.is_cancelled
                if not is_cancelled:
                    self._losses.append(trial.loss)
                    save_if_due()
        if self._final_search is None:
            with ignore_cancellation():
                self._final_search = self._factory.create(self._best)
        outcome = self._final_search.run(write_lock, save_if_due)
        return outcome._replace(result=self._with_start_losses(outcome.result))

    def progress(self) -> Progress:
        return Progress(steps=len(self._losses), total=len(self._starts), loss=self._lowest_loss)

    def state(self) -> SolverState:
        return {"losses": self._losses, "best": self._best}

    def finish_after_error(self, write_lock: WriteLockFactory) -> R | None:
        if self._final_search:
            return self._with_start_losses(self._final_search.finish_after_error(write_lock))
        if self._lowest_loss < math.inf:
            with write_lock():
                self._model.assign(self._best)
        return None

    @property
    def _lowest_loss(self) -> float:
        return min(filter(math.isfinite, self._losses), default=math.inf)

    def _with_start_losses(self, result: R) -> R:
        return result.model_copy(update={"start_losses": self._losses})

    def _run_trials(self, starts: Sequence[Parameters]) -> Iterator[_Trial]:
        executor = self._model.backend.executor
        if executor and executor.size > 1:
            return executor.map(_run_trial, executor.put(self._factory), None, starts)
        pool = self._model.backend.pool
        return map_on_threads(functools.partial(_run_trial, self._factory, None), starts, pool.size if pool else 1)

    def _first_finite_start(self) -> Parameters:
        """Return the first start at which the model is finite. Creating a search there also validates the request."""
        for start in self._starts:
            try:
                names = self._factory.create(start).variables.names
                break
            except GradwireError as error:
                if start is self._starts[-1] or not is_undefined_point(error):
                    raise
        if unknown := start.keys() - set(names):
            raise unknown_name_error("parameter", unknown.pop(), names)
        return start


def _run_trial(factory: _SearchFactory[S, R], _: None, start: Parameters) -> _Trial:
    """Search from one start. The signature is the one that `RemoteExecutor.map` calls."""
    try:
        search = factory.create_trial(start)
    except GradwireError as error:
        if not is_undefined_point(error):
            raise
        return _Trial(math.nan, start)
    is_cancelled = False
    try:
        search.explore()
    except Cancelled:
        is_cancelled = True
    with ignore_cancellation():
        return _Trial(search.score, search.store_best_point(nullcontext), is_cancelled)


def _with_inputs(settings: S, values: Parameters) -> S:
    return settings.model_copy(update={"inputs": {**settings.inputs, **values}})


def _read_starts(model: Model, starts: Mapping[str, object]) -> list[Parameters]:
    """Split the request's `starts`, which holds a batch of values for each parameter, into single points."""
    batches: dict[str, Array] = {}
    for name, value in starts.items():
        leaf = model.graph[name]
        with errors_at(name):
            batch = batches[name] = read_array(value, leaf.dtype)
            if not (batch.ndim and batch.shape[1:] == leaf.shape and 0 < len(batch) <= _MAX_STARTS):
                expected = f"{format_shape(('starts', *leaf.shape))}, with 1 to {_MAX_STARTS:,} starts"
                raise shape_error(f"in starts it needs shape {expected}, got {format_shape(batch.shape)}")
            counts = list(dict.fromkeys(map(len, batches.values())))
            if len(counts) > 1:
                raise shape_error(f"all parameters must have the same number of starts, got {format_shape(counts)}")
    return [{name: batch[k, ...] for name, batch in batches.items()} for k in range(counts[0])]
