"""A log density on unbounded coordinates. A position is a vector of those, with an entry for each element.

A bounded element is an exponential or a logistic function of its coordinate, as in Stan. The transform and its Jacobian
are added to the graph, so they fuse with the density. An element whose bounds are equal keeps a coordinate, which is
standard normal and affects nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.compiler.program import Execution, Program
from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, attach_node
from gradwire_engine.core.memory import allocate, zeros
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import RANDOM_KEY, Feed, Slot
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import backward, check_differentiable, check_scalar
from gradwire_engine.model.tracing import Query, Results, Trace, value_key
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import literal
from gradwire_engine.primitives.function import close
from gradwire_engine.primitives.reduction import unbroadcast
from gradwire_engine.solvers.search.variables import Variables
from gradwire_engine.transforms.jacobians import count_elements, flatten_all, unflatten
from gradwire_engine.transforms.reverse import add_terms, gradients

_Support: TypeAlias = Literal["real", "above", "below", "between", "fixed"]

_POSITION = Slot("call", "position")
_VALUE, _GRADIENT = ResultKey("log density"), ResultKey("gradient")
_MAX_BLOCK_BYTES = 8 << 20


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


def _constrain(support: _Support, z: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the elements, and what each adds to the log density."""
    match support:
        case "real":
            return z, None
        case "above":
            return low + e.exp(z), z
        case "below":
            return high - e.exp(z), z
        case "between":
            return low + (high - low) * e.sigmoid(z), z - 2 * e.softplus(z)
        case "fixed":
            return low, -0.5 * z * z


@dataclass(frozen=True)
class _AtPosition(Query[Results]):
    """Computes some nodes, with the parameters taken from a position."""

    nodes: tuple[str, ...]
    wrt: tuple[str, ...]
    supports: tuple[tuple[_Support, ...], ...]

    def computed(self) -> tuple[str, ...]:
        return self.nodes

    def variables(self) -> tuple[str, ...]:
        return self.wrt

    def plan(self, trace: Trace) -> Plan:
        parameters, position = self._arguments(trace)
        return Plan(
            dict(zip(map(value_key, self.nodes), self._substitute(trace, parameters, position)[0], strict=True)),
            varying=_POSITION,
        )

    def _arguments(self, trace: Trace) -> tuple[list[Tensor], Tensor]:
        parameters = [trace[name] for name in self.wrt]
        return parameters, trace.placeholder(_POSITION, (sum(map(count_elements, parameters)),), "float64")

    def _substitute(
        self, trace: Trace, parameters: Sequence[Tensor], position: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the nodes' values, and the terms of the logarithm of the transform's Jacobian."""
        values, terms = [], []
        for name, x, z, supports in zip(
            self.wrt, parameters, unflatten(position, parameters), self.supports, strict=True
        ):
            low, high = (trace.placeholder(Slot("call", name, end), z.shape, "float64") for end in ("low", "high"))
            value, term = _constrain(supports[0], z, low, high)
            for support in supports[1:]:
                mask, zero = trace.placeholder(Slot("call", name, support), z.shape, "bool"), literal(0, "float64")
                other, other_term = _constrain(support, z, low, high)
                assert other_term is not None  # "real" comes first
                value, term = e.where(mask, other, value), e.where(mask, other_term, zero if term is None else term)
            values.append(e.cast(value, x.dtype))
            terms += [] if term is None else [unbroadcast(term, ())]
        function, captured = close(parameters, [trace[name] for name in self.nodes])
        return function(*values, *captured), terms


@dataclass(frozen=True)
class _DensityQuery(_AtPosition):
    def validate(self, graph: Graph) -> None:
        check_scalar(graph, self.nodes[0], "a log density")
        check_differentiable(graph, self.nodes[0], self.wrt)

    def plan(self, trace: Trace) -> Plan:
        parameters, position = self._arguments(trace)
        (density,), terms = self._substitute(trace, parameters, position)
        total = add_terms([e.cast(unbroadcast(density, ()), "float64"), *terms])
        return Plan(
            {_VALUE: total[None], _GRADIENT: flatten_all(gradients(total, literal(1, "float64"), [position]))},
            varying=_POSITION,
        )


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
        with np.errstate(all="ignore"):
            formulas = {"real": x, "above": np.log(x - low), "below": np.log(high - x), "fixed": np.zeros_like(x)}
            formulas["between"] = np.log(x - low) - np.log(high - x)
        masks = _classify(low, high)
        position = np.select(list(masks.values()), [formulas[support] for support in masks])
        return np.asarray(np.nan_to_num(position, nan=math.nan, posinf=2, neginf=-2))

    def check_start(self, density: "Density") -> None:
        """If the density or its gradient is not finite at the start, raise an error that names the node at fault."""
        if math.isinf(density.at(self.start(), may_fail=True)):
            values = {name: x[0] for name, x in self.compute(self.variables.names, self.start()[None], 0).items()}
            feed = self.feed._replace(
                inputs={**self.feed.inputs, **self.model.graph.read_values(values)}, check_finite=True
            )
            backward(self.model, self.log_density, self.variables.names, feed)
            raise attach_node(
                self.log_density, GraphError("it is not finite where the chains start", code="non_finite")
            )

    def prepare(
        self, query_type: type[_AtPosition], nodes: Sequence[str], feed: Feed
    ) -> tuple[Program, dict[Slot, Array]]:
        """Return a query's program, and its inputs apart from the position."""
        extras: dict[Slot, Array] = {}
        supports = []
        for name, part in self.variables.slices.items():
            low, high = self.variables.all_bounds[:, part].reshape(2, *self.variables.shapes[name])
            masks = _classify(np.asarray(low), np.asarray(high))
            supports.append(tuple(masks) or ("real",))
            extras |= {Slot("call", name, support): read_array(mask, "bool") for support, mask in masks.items()}
            extras |= {Slot("call", name, end): read_array(x, "float64") for end, x in (("low", low), ("high", high))}
        feed = feed._replace(check_finite=False)
        program = get_program(self.model, query_type(tuple(nodes), self.variables.names, tuple(supports)), feed, extras)
        return program, self.model.program_inputs(program, feed, extras)

    def bytes_per_draw(self, nodes: Sequence[str]) -> int:
        return sum(result.size for result in self.prepare(_AtPosition, nodes, self.feed)[0].results.values())

    def compute(
        self, nodes: Sequence[str], positions: Array, seed: int, inputs: Mapping[str, Array] = {}
    ) -> dict[str, Array]:
        """Return the nodes' values at each row of positions. Random nodes are drawn afresh for each."""
        program, arrays = self.prepare(_AtPosition, nodes, self.feed._replace(inputs={**self.feed.inputs, **inputs}))
        results = {key: allocate((len(positions), *x.shape), x.dtype) for key, x in program.results.items()}
        block = max(1, _MAX_BLOCK_BYTES // (8 * self.size + sum(x.size for x in program.results.values())))
        for first in range(0, len(positions), block):
            rows = np.arange(first, min(first + block, len(positions)))
            keys = np.column_stack([np.full(len(rows), seed), rows])
            run = Execution(
                program,
                len(rows),
                {_POSITION: read_array(positions[rows], "float64"), RANDOM_KEY: read_array(keys, "int64")},
            )
            if error := run.advance(arrays, self.model.backend.pool):
                raise error
            for key, result in results.items():
                result[rows] = run.results[key]
        return {name: results[value_key(name)] for name in nodes}


class Density:
    """The target's program, bound to arrays of its own for one thread."""

    def __init__(self, target: Target) -> None:
        program, arrays = target.prepare(_DensityQuery, [target.log_density], target.feed)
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
