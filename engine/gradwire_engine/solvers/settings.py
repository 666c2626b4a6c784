"""What a caller can ask of a solver, and what it reports. This module loads no compiler."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from gradwire_engine.core.leaves import TensorData
from gradwire_engine.core.validation import Record, Report

Seed: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**53)]


class CallSettings(Record):
    inputs: dict[str, TensorData] = Field(default_factory=dict)
    """Values for this call alone. They may stand in for parameters too."""
    training: bool | None = None
    """Turns on dropout and batch statistics. Default: true for step, train and accumulate, else false."""
    seed: Seed | None = None
    """Fixes the random draws. Default: fresh ones for a read; for a change, by the session's seed and progress."""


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

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs")
        return self


class Progress(Report):
    steps: int
    """Finished steps of this job."""
    total: int
    loss: float | None = None
    """Of the latest step."""


class LossPoint(Report):
    step: int
    loss: float
    """The mean since the point before."""


class TrainResult(Report):
    steps: int
    loss: float | None = None
    """Of the last step, before its update."""
    history: list[LossPoint]
    """At most 1,000 points, evenly spaced."""
