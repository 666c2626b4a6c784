"""The `least_squares` job: its request, its result, and its choice of solver."""

import functools
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeAlias

from pydantic import Field, FiniteFloat

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.core.validation import ConfigSchema, ReplySchema
from gradwire_engine.solvers.base import Fraction, JobKind, Real, Solver, SolverState
from gradwire_engine.solvers.search.schemas import Covariance, SearchResult, SearchSettings

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

Penalty: TypeAlias = Literal["linear", "soft_l1", "huber", "cauchy", "arctan"]


class Predict(ConfigSchema):
    """A node to compute at the solution, with its confidence band."""

    of: str
    inputs: dict[str, TensorData] = Field(default_factory=dict)
    level: Fraction = 0.95


class LeastSquares(SearchSettings):
    """Minimises the sum of a node's squares, and says how well that determines the parameters."""

    kind: Literal["least_squares"] = "least_squares"
    residuals: str
    penalty: Penalty = "linear"
    """The plain square, or one of SciPy's robust losses."""
    penalty_scale: Annotated[FiniteFloat, Field(gt=0)] = 1.0
    """The residual at which a robust penalty sets in."""
    absolute_sigma: bool = False
    """The residuals are divided by known uncertainties, so errors are not rescaled by their scatter."""
    predict: Predict | None = None

    def for_trial(self) -> Self:
        return self.model_copy(update={"predict": None})


class Prediction(ReplySchema):
    """A node's value at the solution, with its confidence band."""

    value: TensorData
    standard_error: TensorData
    lower: TensorData
    upper: TensorData
    level: float


class FitResult(SearchResult):
    """The result of a `least_squares` job."""

    standard_errors: dict[str, TensorData]
    covariance: Covariance | None = None
    """Left out on request, or if it would take more than a twelfth of the limit on one tensor."""
    prediction: Prediction | None = None
    rss: Real
    """The plain sum of squares, whatever the penalty."""
    dof: int
    undetermined: list[str]
    """Elements that the data cannot tell apart. Their standard errors are infinite."""
    warnings: list[str]


def _create_solver(model: "Model", settings: LeastSquares, state: SolverState | None) -> Solver:
    from gradwire_engine.solvers.search.fitter import Fitter
    from gradwire_engine.solvers.search.multistart import MultiStart

    create = functools.partial(Fitter, may_be_sparse=True)
    return MultiStart(create, model, settings, state) if settings.starts else create(model, settings, state)


KIND = JobKind(LeastSquares, FitResult, _create_solver, total_is_limit=True)
