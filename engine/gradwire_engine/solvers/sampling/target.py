"""A log density on unbounded coordinates. A position is a vector of those, with an entry for each element.

A bounded element is an exponential or a logistic function of its coordinate, as in Stan. The transform and its Jacobian
are added to the graph, so they fuse with the density. An element whose bounds are equal keeps a coordinate, which is
standard normal and affects nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.compiler.program import Execution, Program
from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, NonFiniteError, attach_node
from gradwire_engine.core.memory import copy_array, zeros
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import RANDOM_KEY, Feed, Slot
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import ForwardQuery, backward, check_differentiable, check_scalar
from gradwire_engine.model.tracing import Query, Results, Trace, value_key
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import literal
from gradwire_engine.primitives.function import close
from gradwire_engine.primitives.reduction import unbroadcast
from gradwire_engine.solvers.search.variables import Variables
from gradwire_engine.transforms.jacobians import count_elements, unflatten
from gradwire_engine.transforms.reverse import add_terms, gradients

_Support: TypeAlias = Literal["real", "above", "below", "between", "fixed"]

X = TypeVar("X", Tensor, Array)

_ENDS = "origin", "width"
_POSITION = Slot("call", "position")
_VALUE, _GRADIENT = ResultKey("log density"), ResultKey("gradient")


def _classify(low: Array, high: Array) -> dict[_Support, Array]:
    """Return a mask of the elements for each kind of support that occurs."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    masks: dict[_Support, Array] = {
        "real": ~has_low & ~has_high,
        "above": has_low & ~has_high,
        "below": ~has_low & has_high,
        "between": has_low & has_high & (low < high),
        "fixed": low == high,
    }
    return {support: mask for support, mask in masks.items() if mask.any()}


def _origin_and_width(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the bound that is nearer to 0, which loses the fewest digits, and the signed way to the other."""
    origin, other = np.where(abs(low) <= abs(high), [low, high], [high, low])
    with np.errstate(invalid="ignore"):
        return origin, other - origin


def _constrain(support: _Support, z: X, origin: X, width: X, exp: Callable[[X], X], sigmoid: Callable[[X], X]) -> X:
    """Return the elements for some coordinates, as tensors or as arrays."""
    match support:
        case "real":
            return z
        case "above":
            return origin + exp(z)
        case "below":
            return origin - exp(z)
        case "between":
            between: X = origin + width * sigmoid(z)
            return between
        case "fixed":
            return origin


_LOG_JACOBIANS: dict[_Support, Callable[[Tensor], Tensor]] = {
    "real": lambda z: literal(0, z.dtype),
    "above": lambda z: z,
    "below": lambda z: z,
    "between": lambda z: z - 2 * e.softplus(z),
    "fixed": lambda z: -0.5 * z * z,
}


@dataclass(frozen=True)
class _DensityQuery(Query[Results]):
    """The log density at a position, and its gradient."""

    log_density: str
    wrt: tuple[str, ...]
    supports: tuple[tuple[_Support, ...], ...]

    def computed(self) -> tuple[str, ...]:
        return (self.log_density,)

    def variables(self) -> tuple[str, ...]:
        return self.wrt

    def validate(self, graph: Graph) -> None:
        check_scalar(graph, self.log_density, "a log density")
        check_differentiable(graph, self.log_density, self.wrt)

    def plan(self, trace: Trace) -> Plan:
        parameters = [trace[name] for name in self.wrt]
        position = trace.placeholder(_POSITION, (sum(map(count_elements, parameters)),), "float64")
        values, terms = [], []
        for name, x, z, supports in zip(
            self.wrt, parameters, unflatten(position, parameters), self.supports, strict=True
        ):
            ends = [trace.placeholder(Slot("call", name, part), z.shape, "float64") for part in _ENDS]
            (value, term), *others = [
                (_constrain(support, z, ends[0], ends[1], e.exp, e.sigmoid), _LOG_JACOBIANS[support](z))
                for support in supports
            ]
            for support, (other, other_term) in zip(supports[1:], others, strict=True):
                mask = trace.placeholder(Slot("call", name, support), z.shape, "bool")
                value, term = e.where(mask, other, value), e.where(mask, other_term, term)
            values.append(e.cast(value, x.dtype))
            terms += [] if supports == ("real",) else [unbroadcast(term, ())]
        function, captured = close(parameters, [trace[self.log_density]])
        total = add_terms([e.cast(unbroadcast(function(*values, *captured)[0], ()), "float64"), *terms])
        (gradient,) = gradients(total, literal(1, "float64"), [position])
        return Plan({_VALUE: total[None], _GRADIENT: gradient}, varying=_POSITION)


@dataclass(frozen=True)
class Target:
    """All that the chains share. On a cluster, it is sent to the workers once."""

    model: Model
    feed: Feed
    log_density: str
    variables: Variables

    @property
    def size(self) -> int:
        return len(self.variables.is_free)

    def start(self) -> Array:
        """Return the position of the parameters' values. One that is on a bound moves a little inside."""
        x, (low, high) = self.variables.all_elements, self.variables.all_bounds
        masks, (origin, width) = _classify(low, high), _origin_and_width(low, high)
        with np.errstate(all="ignore"):
            distance, rest = abs(x - origin), np.where(width > 0, high - x, x - low)
            formulas = {"real": x, "between": np.log(distance / rest), "fixed": np.zeros_like(x)}
            position = np.select(list(masks.values()), [formulas.get(key, np.log(distance)) for key in masks])
        return np.asarray(np.nan_to_num(position, nan=math.nan, posinf=2, neginf=-2))

    def parameters_at(self, positions: Array) -> dict[str, Array]:
        """Undo `start` for each row of a matrix."""
        low, high = self.variables.all_bounds
        x, (origin, width) = positions.copy(), _origin_and_width(low, high)
        with np.errstate(all="ignore"):
            for support, mask in _classify(low, high).items():
                z = positions[:, mask]
                x[:, mask] = _constrain(support, z, origin[mask], width[mask], np.exp, lambda z: 1 / (1 + np.exp(-z)))
        x.clip(low, high, out=x)
        shapes, graph = self.variables.shapes, self.model.graph
        return {
            name: read_array(x[:, part].reshape(len(x), *shapes[name]), graph[name].dtype)
            for name, part in self.variables.slices.items()
        }

    def resolution(self) -> dict[str, Array]:
        """Return the rounding error that each element gets from its bound. It is NaN for one that is fixed."""
        origin, width = _origin_and_width(*self.variables.all_bounds)
        errors = np.where(width == 0, math.nan, np.spacing(abs(np.where(np.isfinite(origin), origin, 0))))
        return {name: errors[part].reshape(self.variables.shapes[name]) for name, part in self.variables.slices.items()}

    def check_start(self, density: "Density") -> None:
        """If the density or its gradient is not finite at the start, raise an error that names the node at fault."""
        if math.isinf(density.at(self.start(), may_fail=True)):
            backward(
                self.model, self.log_density, self.variables.names, self._feed_at_start({})._replace(check_finite=True)
            )
            raise attach_node(self.log_density, NonFiniteError("it is not finite where the chains start"))

    def bytes_per_draw(self, outputs: Sequence[str]) -> int:
        results = self._outputs_program(outputs, {}).results.values() if outputs else ()
        return 8 * self.size + sum(result.size for result in results)

    def compute(
        self, nodes: Sequence[str], parameters: Mapping[str, Array], seed: int, inputs: Mapping[str, Array] = {}
    ) -> dict[str, Array]:
        """Return the nodes' values at each of the parameters' draws. Random nodes are drawn afresh for each."""
        if not nodes:
            return {}
        program, count = self._outputs_program(nodes, inputs), len(parameters[self.variables.names[0]])
        streams = {Slot("given", name): x for name, x in parameters.items()}
        streams[RANDOM_KEY] = read_array(np.column_stack([np.full(count, seed), np.arange(count)]), "int64")
        run = Execution(program, count, streams)
        if error := run.advance(
            self.model.program_inputs(program, self._feed_at_start(inputs), {}), self.model.backend.pool
        ):
            raise error
        return {name: run.results[value_key(name)] for name in nodes}

    def _outputs_program(self, nodes: Sequence[str], inputs: Mapping[str, Array]) -> Program:
        return get_program(self.model, ForwardQuery(tuple(nodes)), self._feed_at_start(inputs))

    def _feed_at_start(self, inputs: Mapping[str, Array]) -> Feed:
        values = {name: copy_array(x[0, ...]) for name, x in self.parameters_at(self.start()[None]).items()}
        return self.feed._replace(inputs={**self.feed.inputs, **inputs, **values}, check_finite=False)


class Density:
    """The target's program, bound to arrays of its own for one thread."""

    def __init__(self, target: Target) -> None:
        variables, feed = target.variables, target.feed._replace(check_finite=False)
        extras: dict[Slot, Array] = {}
        supports = []
        for name, part in variables.slices.items():
            low, high = (end[part].reshape(variables.shapes[name]) for end in variables.all_bounds)
            masks = _classify(low, high)
            supports.append(tuple(masks) or ("real",))
            extras |= {Slot("call", name, support): read_array(mask, "bool") for support, mask in masks.items()}
            ends = zip(_ENDS, _origin_and_width(low, high), strict=True)
            extras |= {Slot("call", name, end): read_array(x, "float64") for end, x in ends}
        program = get_program(
            target.model, _DensityQuery(target.log_density, variables.names, tuple(supports)), feed, extras
        )
        if RANDOM_KEY in program.inputs:
            detail = "it draws random numbers, so it is not one density; make each such draw a parameter with a prior"
            raise attach_node(target.log_density, GraphError(detail))
        arrays = target.model.program_inputs(program, feed, extras)
        self.point = zeros([target.size], "float64")
        self._program, self._arrays = program, arrays | {_POSITION: self.point}
        self._execution = Execution(program)
        self.value, self.gradient = self._execution.results[_VALUE], self._execution.results[_GRADIENT]
        self.call = self._execution.native_call(self._arrays)

    def at(self, position: Array, *, may_fail: bool = False) -> float:
        """Return the log density, and leave its gradient in `gradient`. Where either is not finite, it is -inf."""
        self.point[:] = position
        run = Execution(self._program)
        if error := run.advance(self._arrays, None):
            if may_fail or not isinstance(error, GraphError):
                raise error
            return -math.inf
        self.gradient[:], value = run.results[_GRADIENT], run.results[_VALUE].item()
        return float(value) if math.isfinite(value) and np.isfinite(self.gradient).all() else -math.inf
