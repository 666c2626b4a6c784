"""The query that a least-squares fit runs at each trial point: the residuals, their Jacobian and the loss at once."""

from dataclasses import dataclass
from typing import NamedTuple

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.context import building
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.scope import use_scope
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.model.execution import get_binding, get_dependencies
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import DerivativeQuery
from gradwire_engine.model.tracing import MatrixQuery, Results, Trace
from gradwire_engine.ops.arithmetic import minimum
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives.base import literal
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.solvers.least_squares import Penalty
from gradwire_engine.solvers.search.penalties import ROBUST_LOSSES
from gradwire_engine.transforms.jacobians import flatten_all, jacobian_matrix
from gradwire_engine.transforms.linearity import find_linear_elements

_RESIDUALS = ResultKey("residuals")
_JACOBIAN = ResultKey("jacobian")
_WEIGHTS = ResultKey("weights")
_LOSS = ResultKey("loss")
_CAPPED_RSS = ResultKey("capped rss")


class ResidualsResult(NamedTuple):
    residuals: Array
    """A float64 vector, whatever the node's shape and type."""
    transposed_jacobian: Array
    """A row for each element of the parameters."""
    loss: float
    capped_rss: float
    """The sum of squares. Under a robust penalty, no term exceeds the square of the penalty's scale."""


@dataclass(frozen=True)
class ResidualsQuery(DerivativeQuery[ResidualsResult]):
    """Under a robust penalty, the residuals and the Jacobian are weighted as in iteratively reweighted least squares.

    Their sum of squares then majorises the loss, so a step that lowers the sum also lowers the loss.
    """

    penalty: Penalty = "linear"
    scale: float = 1.0

    def plan(self, trace: Trace) -> Plan:
        return Plan(dict(zip((_RESIDUALS, _JACOBIAN, _LOSS, _CAPPED_RSS), self.build(trace), strict=True)))

    def build(self, trace: Trace) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tensors for the fields of a `ResidualsResult`."""
        output, parameters = self.function(trace)
        flat = flatten_all([output])
        r, root_weights, loss, capped_rss = _reweight(flat, self.penalty, self.scale)
        return r, cast(jacobian_matrix(flat, parameters).T, "float64") * root_weights, loss, capped_rss

    def unpack(self, results: Results) -> ResidualsResult:
        loss, capped_rss = float(results[_LOSS]), float(results[_CAPPED_RSS])
        return ResidualsResult(results[_RESIDUALS], results[_JACOBIAN], loss, capped_rss)

    def find_linear_elements(self, model: Model, feed: Feed, is_free: Array) -> Array:
        """Return a mask of the free elements in which the graph shows the residuals to be jointly linear."""
        with building():
            trace = Trace(model.graph, get_dependencies(model.graph, self, feed), get_binding(model, self, feed))
            with use_scope(trace.scope):
                return find_linear_elements(*self.function(trace), is_free)


@dataclass(frozen=True)
class SparseResidualsQuery(
    DerivativeQuery[tuple[Array, Array, float, float]], MatrixQuery[tuple[Array, Array, float, float]]
):
    """Like `ResidualsQuery`, with the weights of the Jacobian's rows in place of the Jacobian."""

    penalty: Penalty = "linear"
    scale: float = 1.0

    def matrix_function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        return self.function(trace)

    def plan(self, trace: Trace) -> Plan:
        reweighted = _reweight(flatten_all([trace[self.of]]), self.penalty, self.scale)
        return Plan(dict(zip((_RESIDUALS, _WEIGHTS, _LOSS, _CAPPED_RSS), reweighted, strict=True)))

    def unpack(self, results: Results) -> tuple[Array, Array, float, float]:
        return results[_RESIDUALS], results[_WEIGHTS], float(results[_LOSS]), float(results[_CAPPED_RSS])


def _reweight(residuals: Tensor, penalty: Penalty, scale: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the weighted residuals, their factors, the loss, and the capped sum of squares."""
    r = cast(residuals, "float64")
    if (robust := ROBUST_LOSSES.get(penalty)) is None:
        rss = sum(r**2)
        return r, literal(1, "float64"), rss, rss
    root_weights = robust.weight(r / scale) ** 0.5
    weighted = r * root_weights
    return weighted, root_weights, scale**2 * sum(robust.loss(r / scale)), sum(minimum(weighted**2, scale**2))
