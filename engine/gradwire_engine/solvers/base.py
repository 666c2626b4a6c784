"""The parts of a kind of job: a request schema, a result schema and a solver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

from pydantic import Field, WithJsonSchema

from gradwire_engine.core.arrays import NON_FINITE, TensorData
from gradwire_engine.core.validation import ReplySchema
from gradwire_engine.model.settings import CallSettings

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**53)]
Fraction: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Real: TypeAlias = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": list(NON_FINITE)}]})]
"""A float that may be infinite or NaN, which JSON carries as a string."""

SolverState: TypeAlias = dict[str, Any]
"""Plain data, reply schemas and arrays. The server stores it, so later releases must still be able to read it."""
WriteLockFactory: TypeAlias = Callable[[], AbstractContextManager[object]]
"""`with write_lock():` keeps readers out while a solver changes the model."""
SaveIfDue: TypeAlias = Callable[[], None]
"""`save_if_due()` lets the server save the model and the solver's state, if a save is due."""


class LossPoint(ReplySchema):
    """The loss and the metrics at one step of a learning curve."""

    step: int
    loss: Real
    metrics: dict[str, Real] | None = None


class LossPointFields(TypedDict):
    """A `LossPoint` before validation. Pydantic validates a list of these several times as fast as one at a time."""

    step: int
    loss: float
    metrics: dict[str, float] | None


class Progress(ReplySchema):
    """How far a job has come."""

    steps: int
    """The steps that this job has finished."""
    total: int
    loss: Real | None = None
    """The loss of the latest step."""
    validation: LossPoint | None = None
    """The latest validation check."""


class LearningCurves(NamedTuple):
    """What the route for a job's history returns. A job that has no curves leaves both empty."""

    training: Sequence[LossPoint | LossPointFields] = ()
    validation: Sequence[LossPoint] = ()


class JobSettings(CallSettings):
    """The base of every job's request schema."""

    kind: str
    """A subclass narrows this to its own name: `kind: Literal["train"] = "train"`."""


class JobResult(ReplySchema):
    """The base of every job's result schema."""

    def learning_curves(self) -> LearningCurves:
        return LearningCurves()


class Draws(ReplySchema):
    """What a job has drawn. It is stored apart from the job's result, and counts against the session's memory."""

    draws: dict[str, TensorData]
    """For each node, a tensor `[chain, draw, ...]`."""
    statistics: dict[str, TensorData]
    """The sampler's own record of each draw, by ArviZ's names, such as `lp` and `diverging`."""


S = TypeVar("S", bound=JobSettings)
R_co = TypeVar("R_co", bound=JobResult, covariant=True)


class Outcome(NamedTuple, Generic[R_co]):
    """What a solver's run returns."""

    result: R_co
    cancelled: bool = False
    draws: Draws | None = None


class Solver(ABC):
    """The computation behind one job.

    The constructor raises if the request is invalid. While the solver runs, other threads may read its model, but
    nothing else changes it.
    """

    @abstractmethod
    def run(self, write_lock: WriteLockFactory, save_if_due: SaveIfDue) -> Outcome[JobResult]:
        """Run to the end. Change the model only under `write_lock`, and call `save_if_due` often outside it.

        When the job is cancelled, the next safepoint raises `Cancelled`; running a program passes safepoints. The
        solver may let that propagate, or catch it and return what it has. After a shortage of memory `run` is called
        again, and must continue from where it was.
        """

    @abstractmethod
    def progress(self) -> Progress:
        """Return how far the job has come. Any thread may call this at any time."""

    @abstractmethod
    def state(self) -> SolverState:
        """Return all that a new solver needs to resume, besides the model.

        The server calls this only inside `save_if_due`, or after `run` has ended.
        """

    def learning_curves(self) -> LearningCurves:
        """Return the curves so far. The caller holds the read lock."""
        return LearningCurves()

    def outcome_when_cancelled(self) -> Outcome[JobResult] | None:
        """Return what a run that raised `Cancelled` has reached. It may be slow, since a suspended job is not asked."""
        return None

    def finish_after_error(self, write_lock: WriteLockFactory) -> JobResult | None:
        """After `run` has raised, leave the best values so far in the model, and report them if possible.

        The error may have been a shortage of memory, so this must run no program.
        """
        return None


@dataclass(frozen=True)
class JobKind(Generic[S]):
    """All that the server and the client know about one kind of job."""

    settings: type[S]
    result: type[JobResult]
    create_solver: Callable[["Model", S, SolverState | None], Solver]
    """The last argument is the state that an earlier solver saved if the job is resumed, and None otherwise."""
    total_is_limit: bool = False
    """Whether a job usually ends long before `Progress.total`, so that a progress bar should not count toward it."""

    @property
    def name(self) -> str:
        return str(self.settings.model_fields["kind"].default)
