"""The fields that `minimize` and `least_squares` share. The client imports this module, so it loads no compiler."""

from collections.abc import Sequence
from typing import Annotated, Self, TypeAlias

from pydantic import Field

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.validation import ReplySchema
from gradwire_engine.solvers.base import JobResult, JobSettings, Real

Bounds: TypeAlias = dict[str, tuple[TensorData | None, TensorData | None]]
MaxIterations: TypeAlias = Annotated[int, Field(ge=1, le=10**7)]
Tolerance: TypeAlias = Annotated[float, Field(ge=1e-15, lt=1)]


class SearchSettings(JobSettings):
    """Which parameters a search solves for, where it starts, and when it stops."""

    wrt: Sequence[str] | None = None
    """The parameters to solve for; the others stay fixed. Default: the trainable ones that the node uses."""
    bounds: Bounds = Field(default_factory=dict)
    """Each bound, low then high, is a number, a tensor of the parameter's shape, or null. Equal ones fix an element."""
    starts: dict[str, TensorData] = Field(default_factory=dict)
    """Search from each of several points, which lie along one more leading axis, and keep the best."""
    max_iterations: MaxIterations = 20_000
    tolerance: Tolerance | None = None
    """The fraction of the loss that a further step may still gain. Default: 4e-11, or 2e-5 in float32."""
    covariance: bool = True
    """Whether a result with standard errors has their covariance matrix too, which is large for many parameters."""

    def for_trial(self) -> Self:
        """Return the settings for the search from one of several starts, which needs no optional report."""
        return self


class Covariance(ReplySchema):
    """The covariance matrix of the fitted elements."""

    names: list[str]
    """The free elements in the order of the matrix's rows, such as `k` and `w[0]`."""
    matrix: TensorData


class SearchResult(JobResult):
    """Where a search ended, and why."""

    parameters: dict[str, TensorData]
    converged: bool
    reason: str
    iterations: int
    start_losses: list[Real] | None = None
    """With `starts`, the loss that the search from each start reached, or NaN if the model fails there."""


def label_element(name: str, index: Sequence[int], labels: Sequence[Sequence[str]] = ()) -> str:
    """Return a name such as `k`, `w[0]` or `k[drug]`, given the labels along a parameter's leading axes."""
    parts = [labels[axis][k] if axis < len(labels) else k for axis, k in enumerate(index)]
    return f"{name}[{', '.join(map(str, parts))}]" if parts else name
