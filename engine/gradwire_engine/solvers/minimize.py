"""The `minimize` job: its request, its result, and its choice of solver."""

from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeAlias, get_args

from pydantic import BeforeValidator, Field

from gradwire_engine.core.arrays import TensorData
from gradwire_engine.solvers.base import JobKind, Real, Solver, SolverState
from gradwire_engine.solvers.search.schemas import Bounds, Covariance, SearchResult, SearchSettings

if TYPE_CHECKING:
    from gradwire_engine.model.model import Model

Method: TypeAlias = Literal[
    "L-BFGS-B",
    "BFGS",
    "CG",
    "Newton-CG",
    "TNC",
    "SLSQP",
    "trust-ncg",
    "trust-krylov",
    "trust-exact",
    "trust-constr",
    "dogleg",
    "Nelder-Mead",
    "Powell",
    "COBYLA",
    "COBYQA",
    "Ipopt",
]


def _normalize_case(name: object) -> object:
    """Accept a method's name in any case, as SciPy does."""
    return next((method for method in get_args(Method) if method.lower() == str(name).lower()), name)


class Minimize(SearchSettings):
    """Minimises a scalar node, within bounds and constraints."""

    kind: Literal["minimize"] = "minimize"
    loss: str
    method: Annotated[Method, BeforeValidator(_normalize_case)] | None = None
    """Default: Ipopt if there are constraints. Otherwise L-BFGS-B, which Ipopt helps on a large, sparse problem."""
    constraints: Bounds = Field(default_factory=dict)
    """The range of each of some nodes, in the form of `bounds`. Equal ends make an equation."""
    likelihood: bool = False
    """The loss is a negative log-likelihood, so that its curvature gives standard errors."""

    def for_trial(self) -> Self:
        return self.model_copy(update={"likelihood": False})


class MinimizeResult(SearchResult):
    """The result of a `minimize` job."""

    loss: Real
    violation: Real | None = None
    """With constraints, the greatest distance of an element from its range."""
    multipliers: dict[str, TensorData] | None = None
    """By constraint. The loss's gradient plus these times the constraints' gradients is zero, except at a bound."""
    standard_errors: dict[str, TensorData] | None = None
    """With `likelihood`, as are the fields that follow."""
    covariance: Covariance | None = None
    undetermined: list[str] | None = None
    warnings: list[str] | None = None


def _create_solver(model: "Model", settings: Minimize, state: SolverState | None) -> Solver:
    from gradwire_engine.solvers.search.constrained import ConstrainedMinimizer
    from gradwire_engine.solvers.search.minimizer import Minimizer
    from gradwire_engine.solvers.search.multistart import MultiStart

    create = ConstrainedMinimizer if settings.constraints or settings.method == "Ipopt" else Minimizer
    return MultiStart(create, model, settings, state) if settings.starts else create(model, settings, state)


KIND = JobKind(Minimize, MinimizeResult, _create_solver, total_is_limit=True)
