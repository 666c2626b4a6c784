"""Writes an unrolled kernel: straight code with an op for each element, which keeps its values in registers.

The kernel may repeat that code as a loop. The cells that one iteration stores and the next loads then stay in
registers too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradwire_engine.codegen.elementwise import LANE_BY_LANE_COST, cast, elementwise_cost, emit_elementwise
from gradwire_engine.codegen.ir import FunctionBuilder, Module, Value
from gradwire_engine.codegen.loop_nest import ElementOp, memory_dtype
from gradwire_engine.core.dtypes import ITEMSIZE
from gradwire_engine.runtime.native import WORD_BYTES, ArrayRef


@dataclass(frozen=True)
class UnrolledSpec:
    """Everything that an unrolled kernel's code depends on. Besides element-wise primitives, an op may be:

    - "constant", whose one input is the number's bits;
    - "load", of an operand's number and an offset in bytes;
    - "store", of those and the op whose result it writes.
    """

    is_moving: tuple[bool, ...]
    """For each operand, whether it advances by its stride after an iteration."""
    ops: tuple[ElementOp, ...]
    packs: tuple[tuple[int, ...], ...]
    """Independent ops of one function, which are computed in the lanes of one vector."""
    is_loop: bool


class UnrolledOperand(NamedTuple):
    start: ArrayRef
    stride: int


class UnrolledArgs(NamedTuple):
    iterations: int
    operands: Sequence[UnrolledOperand]


def write_unrolled_kernel(spec: UnrolledSpec, module: Module, name: str) -> None:
    """Add a function to the module that follows the calling convention in `runtime/native.py`."""
    writer = _UnrolledWriter(spec, FunctionBuilder(module, name, 4))
    if spec.is_loop:
        writer.write_loop()
    else:
        writer.write_ops(range(len(spec.ops)))
    writer.function.finish()


class _UnrolledWriter:
    def __init__(self, spec: UnrolledSpec, function: FunctionBuilder) -> None:
        self.spec, self.function = spec, function
        self._packs = {number: pack for pack in spec.packs for number in pack}
        self._addresses: dict[int, Value] = {}
        self._scalars: dict[int, Value] = {}
        self._vectors: dict[tuple[int, ...], Value] = {}
        """By the ops in their lanes. A lane becomes a scalar only once one is needed."""

    def write_loop(self) -> None:
        ops, is_moving = self.spec.ops, self.spec.is_moving
        still = [
            (k, op) for k, op in enumerate(ops) if op.function in ("load", "store") and not is_moving[op.inputs[0]]
        ]
        stores = {op.inputs[:2]: k for k, op in still if op.function == "store"}
        carried = {k: stores[op.inputs] for k, op in still if op.function == "load" and op.inputs in stores}
        addresses = list(map(self._address, range(len(is_moving))))
        strides = {operand: self._word(operand, 2) for operand, moves in enumerate(is_moving) if moves}
        self.write_ops(carried)
        first = [*map(self._scalar, carried), *(addresses[operand] for operand in strides)]
        with self.function.loop(self.function.load(self.function.parameters[0], 0), *first) as loop:
            self._scalars.update(zip(carried, loop.carried, strict=False))
            self._addresses.update(zip(strides, loop.carried[len(carried) :], strict=True))
            outside = {*carried, *stores.values()}
            self.write_ops(k for k in range(len(ops)) if k not in outside)
            loop.carried = [self._scalar(ops[store].inputs[2]) for store in carried.values()]
            loop.carried += [self._addresses[operand] + stride for operand, stride in strides.items()]
        self.write_ops(stores.values())

    def write_ops(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            function, dtype, inputs = self.spec.ops[number]
            if function == "constant":
                value = np.frombuffer(inputs[0].to_bytes(ITEMSIZE[dtype], "little"), dtype).item()
                self._scalars[number] = self.function.constant(value, dtype, 0)
            elif function == "load":
                element = self.function.load(self._address(inputs[0]), inputs[1], memory_dtype(dtype))
                self._scalars[number] = cast(element, dtype)
            elif function == "store":
                self.function.store(
                    cast(self._scalar(inputs[2]), memory_dtype(dtype)), self._address(inputs[0]), inputs[1]
                )
            elif (pack := self._packs.get(number)) is None:
                self._scalars[number] = emit_elementwise(function, dtype, *map(self._scalar, inputs))
            elif number == pack[-1]:
                # A series works on a float's bits, which a vector of one lane would move to an integer register.
                least = 1 if elementwise_cost(function) >= LANE_BY_LANE_COST else 2
                lanes = max(1 << (len(pack) - 1).bit_length(), least)
                operands = zip(*(self.spec.ops[member].inputs for member in pack), strict=True)
                self._vectors[pack] = emit_elementwise(function, dtype, *(self._vector(x, lanes) for x in operands))

    def _word(self, operand: int, field: int) -> Value:
        return self.function.load(self.function.parameters[0], WORD_BYTES * (1 + 3 * operand + field))

    def _address(self, operand: int) -> Value:
        """Addresses are found at their first use, since there may be far more of them than registers."""
        if operand not in self._addresses:
            base = self.function.load(self.function.parameters[1], self._word(operand, 0) * WORD_BYTES)
            self._addresses[operand] = base + self._word(operand, 1)
        return self._addresses[operand]

    def _scalar(self, number: int) -> Value:
        if number not in self._scalars:
            pack = self._packs[number]
            self._scalars[number] = self._vectors[pack].lane(pack.index(number))
        return self._scalars[number]

    def _vector(self, numbers: tuple[int, ...], lanes: int) -> Value:
        """Return the results of these ops in the first lanes of a vector. Any further lane repeats the first."""
        if numbers in self._vectors and self._vectors[numbers].lanes == lanes:
            return self._vectors[numbers]
        padded = numbers + numbers[:1] * (lanes - len(numbers))
        if (pack := self._packs.get(numbers[0])) and set(numbers) <= set(pack):
            return self._vectors[pack].shuffle(list(map(pack.index, padded)))
        vector = self._scalar(numbers[0]).splat(lanes)
        for lane, number in enumerate(numbers):
            vector = vector if number == numbers[0] else vector.with_lane(lane, self._scalar(number))
        self._vectors.setdefault(numbers, vector)
        return vector
