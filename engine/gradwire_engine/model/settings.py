"""The options that every computing call takes. The client imports them, so this module must load no compiler."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.validation import StrictSchema

Seed: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
OptimizerName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$")]


class CallSettings(StrictSchema):
    inputs: dict[str, TensorData] = Field(default_factory=dict)
    """Values for this call alone. They may stand in for parameters and computed nodes too."""
    training: bool | None = None
    """Turns on dropout and batch statistics. Default: true for step, train and accumulate, else false."""
    seed: Seed | None = None
    """Fixes the random draws. By default a read draws afresh, and a change from the session's seed and progress."""
    batch: Sequence[str] = ()
    """These inputs or tangents carry one more leading axis, and so does every result."""
    check_finite: bool = False
    """Fail at the first node whose value or gradient is not finite."""
