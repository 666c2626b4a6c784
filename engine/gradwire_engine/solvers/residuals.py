"""The program behind a least-squares fit."""

from dataclasses import dataclass

from gradwire_engine.compiler.plan import Plan
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.model.queries import Derivative
from gradwire_engine.model.tracing import Trace
from gradwire_engine.ops.arithmetic import sign, sqrt
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.reductions import sum
from gradwire_engine.ops.transcendental import atan, log1p
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.solvers.settings import Penalty
from gradwire_engine.transforms.jacobians import flat, jacobian_matrix


@dataclass(frozen=True)
class Residuals(Derivative):
    """The sum of squares; and if asked, the residuals with the Jacobian's columns."""

    penalty: Penalty
    scale: float
    with_columns: bool

    def plan(self, trace: Trace) -> Plan:
        plain, inputs = self.ends(trace)
        r = flat([plain if self.penalty == "linear" else self.scale * _softened(plain / self.scale, self.penalty)])
        results = {("sums", name): sum(cast(x, "float64") ** 2) for name, x in (("penalised", r), ("plain", plain))}
        if self.with_columns:
            results |= {("columns", "residuals"): r, ("columns", "jacobian"): jacobian_matrix(r, inputs).T}
        return Plan(results)


def _softened(r: Tensor, penalty: Penalty) -> Tensor:
    """The residual whose square is SciPy's robust loss of `r^2`."""
    z = r * r
    if penalty == "huber":
        return where(z <= 1, r, sign(r) * sqrt(2 * abs(r) - 1))
    if penalty == "soft_l1":
        return r * sqrt(2 / (1 + sqrt(1 + z)))
    return where(z < 1e-16, r, sign(r) * sqrt(log1p(z) if penalty == "cauchy" else atan(z)))
