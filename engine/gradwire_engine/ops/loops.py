"""`scan`, `while_loop` and `root`: each records a loop in a caller's graph, and expands it for each program."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.core.scope import current_scope, use_scope
from gradwire_engine.core.sizes import Size, format_shape, shape_error, shapes_differ, sizes_differ
from gradwire_engine.core.tensor import Operand, Tensor, TensorType
from gradwire_engine.ops.arithmetic import astype, identity
from gradwire_engine.ops.bodies import (
    Body,
    NameOf,
    RecordedConstruct,
    as_tensor_list,
    derive_key,
    match_carry,
    record_loop_body,
    repeatable,
    widen_initial,
    with_fewest_integers,
)
from gradwire_engine.ops.operands import require_rank
from gradwire_engine.ops.shapes import resolve_shape
from gradwire_engine.primitives.checks import require
from gradwire_engine.primitives.function import types_of
from gradwire_engine.primitives.indexing import Iota
from gradwire_engine.transforms import loops, while_loops
from gradwire_engine.transforms.expansion import as_condition
from gradwire_engine.transforms.newton import find_root

StepResults: TypeAlias = tuple[Sequence[Operand], Sequence[Operand]]
"""What one iteration gives: the next carried values, and the values to collect."""
ScanBody: TypeAlias = Callable[..., StepResults]
ScanResults: TypeAlias = tuple[tuple[Tensor, ...], tuple[Tensor, ...]]
"""What a loop gives: the final carried values, and the collected values stacked over all iterations."""

DEFAULT_MAX_ITERATIONS = 1_000_000
DEFAULT_MAX_NEWTON_STEPS = 1000  # A double root at 0 takes a step for each bit of the exponent.
MAX_STEPS = 10**15


class WhileResults(NamedTuple):
    finals: tuple[Tensor, ...]
    iterations: Tensor


def scan(
    step: ScanBody, carry: Sequence[Operand] = (), each: Sequence[Operand] = (), *, length: int | str | None = None
) -> ScanResults:
    """Run a loop. Return the final carried values, and the collected values stacked along a new first axis.

    `step(*carried, *slices)` builds the body. It returns two lists: the next carried values, and the values to collect.
    `carry` holds the initial values. The slices run along the first axis of each sequence in `each`; if there is no
    sequence, `length` gives the number of iterations.

    An initial value with a smaller shape or a narrower type than its next value, such as 0, is widened to match, and
    `step` is then called again. A Python integer starts as a float, unless the body needs that carry as an integer, as
    it does for an index.
    """
    sequences = as_tensor_list(each, "a loop's sequences")
    used_sizes: set[str] = set()
    with use_scope(current_scope().derive(used_sizes=used_sizes)):
        iterations = _iteration_count(sequences, length)

    def build(*variables: Tensor) -> list[Tensor]:
        next_values, collected = step(*variables)
        # Each collected value gets a node in the body, and so a name of its own.
        return [*_next_values(next_values, carry), *map(identity, as_tensor_list(collected, "the collected values"))]

    initial, body = _record_carries(build, carry, [(x.shape[1:], x.dtype) for x in sequences])
    loop = RecordedScan(body, [*initial, *sequences], len(initial), length, sizes=used_sizes)
    stacked_types = [((iterations, *x.shape), x.dtype) for x in body.results[len(initial) :]]
    results = loop.record([*types_of(body.variables[: len(initial)]), *stacked_types])
    return results[: len(initial)], results[len(initial) :]


def while_loop(
    condition: Callable[..., Operand],
    step: Callable[..., Sequence[Operand]],
    carry: Sequence[Operand],
    *,
    max_steps: int = DEFAULT_MAX_ITERATIONS,
) -> WhileResults:
    """Repeat `step` while `condition` holds. Return the final carried values, and the number of iterations.

    `condition(*carried)` gives one boolean, which is tested before each iteration. `step(*carried)` gives a list of the
    next carried values. `carry` holds the initial ones, which widen as in `scan`. A call in which the condition still
    holds after `max_steps` iterations fails with the code `not_converged`.
    """
    return record_while(lambda *carried: (condition(*carried), step(*carried)), carry, max_steps)


def record_while(
    step: Callable[..., tuple[Operand, Sequence[Operand]]], carry: Sequence[Operand], max_steps: int
) -> WhileResults:
    """Like `while_loop`, for one function that gives both the condition and the next values, which can share work."""

    def build(*variables: Tensor) -> list[Tensor]:
        goes_on, next_values = step(*variables)
        (condition,) = as_tensor_list([goes_on], "a condition")
        as_condition(condition)
        return [*_next_values(next_values, carry), condition]

    initial, body = _record_carries(build, carry)
    loop = RecordedWhile(body, initial, _check_max_steps(max_steps))
    *finals, iterations = loop.record([*types_of(body.variables), ((), "int64")])
    return WhileResults(tuple(finals), iterations)


def root(
    residuals: Callable[..., Sequence[Operand]],
    guesses: Sequence[Operand],
    *,
    max_steps: int = DEFAULT_MAX_NEWTON_STEPS,
) -> tuple[Tensor, ...]:
    """Return the unknowns that make `residuals(*unknowns)` zero, found by Newton's method from `guesses`.

    `residuals` gives a list with one tensor for each unknown, of that unknown's shape. A guess with a smaller shape,
    such as 0, is widened to match. Derivatives come from the implicit function theorem, so they do not depend on the
    guess. A call in which no root is found fails with the code `not_converged`.
    """
    float_type = current_scope().float_type
    initial = [x if x.dtype in FLOATS else astype(x, dtype=float_type) for x in as_tensor_list(guesses, "the guesses")]
    if not initial:
        raise GraphError("a root needs at least one unknown", code="wrong_inputs")

    def build(*unknowns: Tensor) -> list[Tensor]:
        results = as_tensor_list(residuals(*unknowns), "the residuals")
        if len(results) != len(unknowns):
            raise GraphError(f"there are {len(unknowns)} unknowns, but {len(results)} residuals", code="wrong_inputs")
        for unknown, residual in zip(unknowns, results, strict=True):
            _check_residual(unknown, residual, may_widen=True)
        return results

    body = record_loop_body(repeatable(build), initial)
    for unknown, residual in zip(body.variables, body.results, strict=True):
        _check_residual(unknown, residual, may_widen=False)
    return RecordedRoot(body, initial, _check_max_steps(max_steps)).record(types_of(body.variables))


@dataclass(eq=False)
class RecordedScan(RecordedConstruct):
    """The operands are the initial values, and then the sequences."""

    op_name = "scan"

    carry_count: int
    length: Size | None

    def expand(self) -> tuple[Tensor, ...]:
        scope, count = current_scope(), self.carry_count
        sequences = [scope.expanded[x] for x in self.operands[count:]]
        length = _iteration_count(sequences, self.length)

        def step(carried: list[Tensor], slices: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            *slices, iteration = slices
            results = self.body.expand(
                carried + slices, scope.enter_body(key=derive_key(str(self.node_name), iteration))
            )
            return list(map(match_carry, carried, results)), results[count:]

        initial = list(map(widen_initial, self.operands[:count], self.body.variables))
        finals, stacked = loops.scan(step, initial, [*sequences, Iota(length)()], length)
        return (*finals, *stacked)

    def attributes(self, name_of: NameOf) -> dict[str, Any]:
        count, variables, results = self.carry_count, self.body.variables, self.body.results
        return {
            "carry": _name_pairs(name_of, variables[:count], self.operands),
            "each": _name_pairs(name_of, variables[count:], self.operands[count:]),
            "length": self.length,
            "next": _name_pairs(name_of, variables[:count], results),
            "collect": list(map(name_of, results[count:])),
        }

    def result_names(self, name_of: NameOf) -> list[str]:
        return list(map(name_of, [*self.body.variables[: self.carry_count], *self.body.results[self.carry_count :]]))


@dataclass(eq=False)
class RecordedWhile(RecordedConstruct):
    """The operands are the initial values. The body's last result is the condition."""

    op_name = "while_loop"

    max_steps: int

    def expand(self) -> tuple[Tensor, ...]:
        scope = current_scope()
        cause = (
            f"its condition still holds after {self.max_steps:,} iterations; check that the body moves toward its end, "
            "and that a tolerance is not below the rounding error, or raise max_steps"
        )

        def step(carried: list[Tensor], iteration: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
            inner = scope.enter_body(key=derive_key(str(self.node_name), iteration))
            *next_values, condition = self.body.expand(carried, inner)
            goes_on = as_condition(condition)
            goes_on = require(~goes_on | (iteration < self.max_steps), goes_on, cause, "not_converged", self.node_name)
            return goes_on, list(map(match_carry, carried, next_values))

        finals, iterations = while_loops.while_loop(step, list(map(widen_initial, self.operands, self.body.variables)))
        return (*finals, iterations)

    def attributes(self, name_of: NameOf) -> dict[str, Any]:
        return {
            "carry": _name_pairs(name_of, self.body.variables, self.operands),
            "condition": name_of(self.body.results[-1]),
            "next": _name_pairs(name_of, self.body.variables, self.body.results),
            "max_steps": self.max_steps,
        }

    def result_names(self, name_of: NameOf) -> list[str]:
        return [*map(name_of, self.body.variables), "iterations"]


@dataclass(eq=False)
class RecordedRoot(RecordedConstruct):
    """The operands are the guesses, and the body's results the residuals."""

    op_name = "root"

    max_steps: int

    def expand(self) -> tuple[Tensor, ...]:
        scope = current_scope()

        def residuals(*unknowns: Tensor) -> list[Tensor]:
            # The solver expects to meet values that are not finite, and steps back from them.
            results = self.body.expand(unknowns, scope.enter_body(check_finite=False))
            for unknown, residual in zip(unknowns, results, strict=True):
                _check_residual(unknown, residual, may_widen=False)
            return list(map(match_carry, unknowns, results))

        guesses = list(map(widen_initial, self.operands, self.body.variables))
        return tuple(find_root(residuals, guesses, self.max_steps, self.node_name))

    def attributes(self, name_of: NameOf) -> dict[str, Any]:
        return {
            "unknowns": _name_pairs(name_of, self.body.variables, self.operands),
            "residuals": _name_pairs(name_of, self.body.variables, self.body.results),
            "max_steps": self.max_steps,
        }

    def result_names(self, name_of: NameOf) -> list[str]:
        return list(map(name_of, self.body.variables))


def _record_carries(
    build: Callable[..., Sequence[Tensor]], carry: Sequence[Operand], others: Sequence[TensorType] = ()
) -> tuple[list[Tensor], Body]:
    """Return a loop's initial values and its body."""
    as_floats, build = as_tensor_list(carry, "a loop's carried values"), repeatable(build)

    def record(as_integer: Collection[int]) -> tuple[list[Tensor], Body]:
        initial = [astype(carry[k], dtype="int64") if k in as_integer else x for k, x in enumerate(as_floats)]
        return initial, record_loop_body(build, initial, others)

    return with_fewest_integers(record, carry)


def _next_values(values: Sequence[Operand], carry: Sequence[Operand]) -> list[Tensor]:
    tensors = as_tensor_list(values, "a loop's carried values")
    if len(tensors) != len(carry):
        raise GraphError(f"the loop carries {len(carry)} values, but its step gives {len(tensors)}")
    return tensors


def _check_residual(unknown: Tensor, residual: Tensor, *, may_widen: bool) -> None:
    """There must be as many equations as unknowns. While the guess may still widen, its shape need only broadcast."""
    name = quote(unknown.name) if unknown.name else "an unknown"
    if residual.dtype not in FLOATS:
        hint = "; for the equation a == b, write a - b" if residual.dtype == "bool" else ""
        raise GraphError(f"the residual of {name} must be a float, got {residual.dtype}{hint}")
    pairs = zip(reversed(unknown.shape), reversed(residual.shape), strict=False)
    conflicts = any(sizes_differ(a, b) and a != 1 for a, b in pairs) or residual.ndim < unknown.ndim
    if conflicts if may_widen else shapes_differ(unknown.shape, residual.shape):
        raise shape_error(
            f"{name} has shape {format_shape(unknown.shape)}, so its residual must too, got "
            f"{format_shape(residual.shape)}; for more equations than unknowns, use least_squares"
        )


def _check_max_steps(max_steps: int) -> int:
    if type(max_steps) is not int or not 0 <= max_steps <= MAX_STEPS:
        raise GraphError(f"max_steps is a whole number from 0 to 10^15, got {quote(max_steps)}")
    return max_steps


def _name_pairs(name_of: NameOf, variables: Iterable[Tensor], values: Iterable[Tensor]) -> dict[str, str]:
    return {name_of(variable): name_of(value) for variable, value in zip(variables, values, strict=False)}


def _iteration_count(sequences: Sequence[Tensor], length: Size | None) -> Size:
    """Return the size that `length` and the sequences agree on, as a number if any of them is one."""
    lengths = [] if length is None else list(resolve_shape([length]))
    lengths += [require_rank(x, 1, "a sequence").shape[0] for x in sequences]
    if not lengths:
        raise GraphError("a loop needs a sequence in each, or a length")
    lengths.sort(key=lambda size: isinstance(size, str))
    if any(sizes_differ(size, lengths[0]) for size in lengths):
        raise shape_error(f"a loop's length and its sequences' first sizes must agree, got {format_shape(lengths)}")
    return lengths[0]
