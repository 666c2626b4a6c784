"""The `train` job: its request, its result, and its choice of solver."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, model_validator

from gradwire_engine.core.validation import ConfigSchema
from gradwire_engine.solvers.base import (
    Count,
    Fraction,
    JobKind,
    JobResult,
    JobSettings,
    LearningCurves,
    LossPoint,
    Real,
    Solver,
    SolverState,
)

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

MAX_WORKERS = 64


class Validation(ConfigSchema):
    """The rows that training does not see: a fraction of all rows, or one fold of several."""

    fraction: Fraction | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt = 0
    every: Count | None = None
    """The number of steps between validation checks. Default: one epoch."""

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if (self.fraction is None) == (self.folds is None):
            raise ValueError("give either fraction or folds")
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold counts from 0 and must be below folds, got {self.fold}")
        return self


class EarlyStopping(ConfigSchema):
    """Ends a run when its validation score has stopped improving."""

    patience: Count = 5
    """The run ends after this many checks without an improvement."""
    min_delta: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    metric: str | None = None
    """The score to watch, which is one of the job's metrics. Default: the loss."""
    mode: Literal["min", "max"] = "min"
    restore_best: bool = True
    """End with the parameters of the best check."""


class Train(JobSettings):
    """Lowers a loss by steps of the session's optimizer, on batches of the resident inputs."""

    kind: Literal["train"] = "train"
    loss: str
    optimizer: str | None = None
    """The name of one of the session's further optimizers. Default: its main one."""
    steps: Count | None = None
    epochs: Count | None = None
    batch_size: Count | None = None
    """Default: all rows."""
    over: str = "batch"
    """The named size along which inputs are cut into batches."""
    shuffle: bool = True
    metrics: Sequence[str] = ()
    """Scalar nodes to record beside the loss."""
    validation: Validation | Fraction | None = None
    early_stopping: EarlyStopping | None = None
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """Default: all of the server's threads if synchronous, else one. On a cluster, synchronous workers run on Ray."""
    parallel: Literal["synchronous", "hogwild"] = "synchronous"
    """Synchronous workers share each step's work. Hogwild workers step the same parameters, without locks."""

    @property
    def held_out(self) -> Validation | None:
        """`validation`, with a bare fraction expanded."""
        return Validation(fraction=self.validation) if isinstance(self.validation, float) else self.validation

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        if self.early_stopping and self.validation is None:
            raise ValueError("early_stopping needs validation")
        if self.early_stopping and self.early_stopping.metric not in (None, self.loss, *self.metrics):
            raise ValueError(f"early_stopping watches {self.early_stopping.metric!r}, which is not among the metrics")
        return self


class TrainResult(JobResult):
    """The result of a training job."""

    steps: int
    loss: Real
    """The loss of the last step, before its update."""
    history: list[LossPoint] = Field(repr=False)
    """At most 1,000 points. Each is the mean over the steps since the point before."""
    validation: list[LossPoint] = Field(repr=False)
    """At most 1,000 of the validation checks."""
    best: LossPoint | None = None
    """The best check, if the job used early stopping."""
    stopped_early: bool

    def learning_curves(self) -> LearningCurves:
        return LearningCurves(self.history, self.validation)


def _create_solver(model: "Model", settings: Train, state: SolverState | None) -> Solver:
    from gradwire_engine.solvers.training.sharded import ShardedTrainer
    from gradwire_engine.solvers.training.trainer import Trainer

    executor = model.backend.executor
    if executor and settings.parallel == "synchronous" and (settings.workers or 1) > 1:
        return ShardedTrainer(model, settings, state, executor)
    return Trainer(model, settings, state)


KIND = JobKind(Train, TrainResult, _create_solver)
