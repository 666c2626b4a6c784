"""What a caller can ask of a solver, and what it reports. This module loads no compiler."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, FiniteFloat, NonNegativeInt, WithJsonSchema, model_validator

from gradwire_engine.core.arrays import NON_FINITE, TensorData
from gradwire_engine.core.validation import Record, Report, Settings

Seed: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**53)]
Fraction: TypeAlias = Annotated[float, Field(gt=0, lt=1)]
Real: TypeAlias = Annotated[float, WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": list(NON_FINITE)}]})]

MOST_WORKERS = 64


class CallSettings(Record):
    inputs: dict[str, TensorData] = Field(default_factory=dict)
    """Values for this call alone. They may stand in for parameters too."""
    training: bool | None = None
    """Turns on dropout and batch statistics. Default: true for step, train and accumulate, else false."""
    seed: Seed | None = None
    """Fixes the random draws. Default: fresh ones for a read; for a change, by the session's seed and progress."""


class Validation(Settings):
    """Rows that training does not see: a fraction of them, or one fold of several."""

    fraction: Fraction | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt = 0
    every: Count | None = None
    """Steps between checks. Default: an epoch."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.fraction is None) == (self.folds is None):
            raise ValueError("give either fraction or folds")
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold counts from 0 and must be below folds, got {self.fold}")
        return self


class EarlyStopping(Settings):
    """Ends a run when its validation score has stopped improving."""

    patience: Count = 5
    """Checks without an improvement."""
    min_delta: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    metric: str | None = None
    """One of the job's metrics. Default: the loss."""
    mode: Literal["min", "max"] = "min"
    restore_best: bool = True
    """End with the parameters of the best check."""


class Train(CallSettings):
    """Steps of the session's optimizer down a loss, on batches of the resident inputs."""

    kind: Literal["train"] = "train"
    loss: str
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
    workers: Annotated[int, Field(ge=1, le=MOST_WORKERS)] | None = None
    """Default: all of the server's threads if synchronous, else one."""
    parallel: Literal["synchronous", "hogwild"] = "synchronous"
    """Workers share each step's work, or take steps of their own on the same parameters, without locks."""

    @property
    def held_out(self) -> Validation | None:
        return Validation(fraction=self.validation) if isinstance(self.validation, float) else self.validation

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        if self.early_stopping and self.validation is None:
            raise ValueError("early_stopping needs validation")
        if self.early_stopping and self.early_stopping.metric not in (None, self.loss, *self.metrics):
            raise ValueError(f"early_stopping watches {self.early_stopping.metric!r}, which is not among the metrics")
        return self


class LossPoint(Report):
    step: int
    loss: Real
    metrics: dict[str, Real] | None = None


class Progress(Report):
    steps: int
    """Finished steps of this job."""
    total: int
    loss: Real | None = None
    """Of the latest step."""
    validation: LossPoint | None = None
    """The latest check."""


class TrainResult(Report):
    steps: int
    loss: Real
    """Of the last step, before its update."""
    history: list[LossPoint]
    """At most 1,000 points, each the mean since the one before."""
    validation: list[LossPoint]
    """At most 1,000 of the checks."""
    best: LossPoint | None = None
    """With early stopping, the best check."""
    stopped_early: bool
