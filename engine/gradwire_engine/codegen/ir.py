"""A small builder of LLVM's textual IR. No IR passes run on it, so what is written is what is executed.

Python's operators on a `Value` emit instructions: `a * b + 1` appends two lines to the function that `a` belongs to.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from gradwire_engine.core.dtypes import FLOATS, ITEMSIZE, DType

_ELEMENT_TYPES: dict[DType, str] = {
    "bool": "i1",
    "uint8": "i8",
    "int32": "i32",
    "int64": "i64",
    "float32": "float",
    "float64": "double",
}
_SUFFIXES = {"float": "f32", "double": "f64"}
SAME_WIDTH_INTEGER: dict[DType, DType] = {"float32": "int32", "float64": "int64"}

Term: TypeAlias = "Value | float"
"""A value, or a Python number that becomes a constant of the other operand's type."""


def type_of(dtype: DType, lanes: int) -> str:
    return f"<{lanes} x {_ELEMENT_TYPES[dtype]}>" if lanes else _ELEMENT_TYPES[dtype]


def _arithmetic(on_floats: str, on_integers: str, *, reflected: bool = False) -> Callable[[Value, Term], Value]:
    def method(self: Value, other: Term) -> Value:
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return self.emit(f"{on_floats if self.is_float else on_integers} {a}, {b.name}")

    return method


def _comparison(relation: str) -> Callable[[Value, Term], Value]:
    def method(self: Value, other: Term) -> Value:
        if self.is_float:
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        else:
            test = "icmp " + ("" if relation in ("eq", "ne") else "s" if self.is_signed else "u") + relation
        return self.emit(f"{test} {self}, {self.like(other).name}", "bool")

    return method


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A register or a constant: a vector of `lanes` elements, or a scalar if `lanes` is 0. Addresses are int64s."""

    function: FunctionBuilder
    name: str
    dtype: DType
    lanes: int

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as it is spelled in an intrinsic's name, such as v8f32."""
        element = _ELEMENT_TYPES[self.dtype]
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(element, element)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_signed(self) -> bool:
        return self.dtype not in ("bool", "uint8")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def emit(self, instruction: str, dtype: DType | None = None) -> Value:
        """Emit an instruction whose result has this value's lanes and, by default, its type."""
        return self.function.emit(instruction, dtype or self.dtype, self.lanes)

    def like(self, term: Term) -> Value:
        """Turn a Python number into a constant with this value's type and lanes."""
        return term if isinstance(term, Value) else self.function.constant(term, self.dtype, self.lanes)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", reflected=True)
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    equals, differs = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Value:
        return self.emit(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def select(self, a: Term, b: Term) -> Value:
        """Return `a` in the lanes where this mask is true, and `b` elsewhere. One of the two must be a Value."""
        typed = a if isinstance(a, Value) else b
        assert isinstance(typed, Value)
        return typed.emit(f"select {self}, {typed.like(a)}, {typed.like(b)}")

    def intrinsic(self, name: str, *others: Term) -> Value:
        return self.function.call(f"llvm.{name}.{self.suffix}", self.dtype, self.lanes, self, *map(self.like, others))

    def fma(self, factor: Term, term: Term) -> Value:
        """Return `self * factor + term`, with one rounding if the processor can."""
        return self.intrinsic("fmuladd", factor, term)

    def convert(self, instruction: str, dtype: DType) -> Value:
        return self.emit(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype)

    def bits(self) -> Value:
        """Reinterpret a float as an integer of the same width."""
        return self.convert("bitcast", SAME_WIDTH_INTEGER[self.dtype])

    def any(self) -> Value:
        return self.function.call(f"llvm.vector.reduce.or.{self.suffix}", "bool", 0, self)

    def lane(self, index: Value | int) -> Value:
        return self.function.emit(f"extractelement {self}, {self.function.word(index)}", self.dtype, 0)

    def with_lane(self, index: Value | int, element: Value) -> Value:
        return self.emit(f"insertelement {self}, {element}, {self.function.word(index)}")

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {k}' for k in order)}>"
        second = other or self.function.undefined(self.dtype, self.lanes)
        return self.function.emit(f"shufflevector {self}, {second}, {mask}", self.dtype, len(order))

    def splat(self, lanes: int) -> Value:
        return self.function.undefined(self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)


@dataclass
class Phi:
    """A value that depends on which block control came from."""

    value: Value
    incoming: list[str] = field(default_factory=list)

    def add_incoming(self, value: Value, block: str | None = None) -> None:
        self.incoming.append(f"[{value.name}, %{block or value.function.block}]")

    def __str__(self) -> str:
        return f"{self.value.name} = phi {self.value.type} {', '.join(self.incoming)}"


@dataclass
class CountedLoop:
    index: Value
    carried: list[Value]
    """The body reads these values, and then assigns the next iteration's. After the loop, they are the final ones."""


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, FunctionBuilder] = {}
        self.declarations: dict[str, str] = {}

    @property
    def length(self) -> int:
        return sum(len(function.lines) for function in self.functions.values())

    def __str__(self) -> str:
        declared = (text for name, text in self.declarations.items() if name not in self.functions)
        return "\n".join([*declared, *map(str, self.functions.values())])


class FunctionBuilder:
    """A function under construction. `parameters` is a number of int64s, or the type and the lanes of each."""

    def __init__(self, module: Module, name: str, parameters: int | Sequence[tuple[DType, int]]) -> None:
        self.module, self.name = module, name
        types: Sequence[tuple[DType, int]] = [("int64", 0)] * parameters if isinstance(parameters, int) else parameters
        self.parameters = [Value(self, f"%p{k}", *pair) for k, pair in enumerate(types)]
        self.block = "entry"
        self.lines: list[str | Phi] = ["entry:"]
        self._serials = itertools.count()
        self._result_type = "i64"
        self._pointers: dict[str, str] = {}
        """The addresses that this block has turned into pointers."""
        module.functions[name] = self

    def __str__(self) -> str:
        head = f"define {self._result_type} @{self.name}({', '.join(map(str, self.parameters))})"
        return "\n".join([f'{head} nounwind "min-legal-vector-width"="512" {{', *map(str, self.lines), "}"])

    def emit(self, instruction: str, dtype: DType, lanes: int) -> Value:
        name = f"%v{next(self._serials)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int) -> Value:
        if dtype in FLOATS:  # LLVM spells every float as the bits of a double.
            text = "0x" + struct.pack(">d", float(np.dtype(dtype).type(number))).hex()
        else:
            text = str(bool(number)).lower() if dtype == "bool" else str(int(number))
        return Value(self, f"splat ({_ELEMENT_TYPES[dtype]} {text})" if lanes else text, dtype, lanes)

    def word(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, "int64", 0)

    def undefined(self, dtype: DType, lanes: int) -> Value:
        return Value(self, "poison", dtype, lanes)

    def vector(self, elements: Sequence[Value]) -> Value:
        vector = self.undefined(elements[0].dtype, len(elements))
        for lane, element in enumerate(elements):
            vector = vector.with_lane(lane, element)
        return vector

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """Return the mask of the lanes below `count`, which must be less than 2^31."""
        numbers = Value(self, f"<{', '.join(f'i32 {k}' for k in range(lanes))}>", "int32", lanes)
        return numbers < count.convert("trunc", "int32").splat(lanes)

    def call(self, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
        result = type_of(dtype, lanes)
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(a.type for a in arguments)}) nounwind"
        return self.emit(f"call {result} @{name}({', '.join(map(str, arguments))})", dtype, lanes)

    def _pointer(self, address: Value, offset: Value | int) -> str:
        # The back end strength-reduces an offset from a pointer, but not a sum of integers.
        if (base := self._pointers.get(address.name)) is None:
            base = self._pointers[address.name] = self.emit(f"inttoptr {address} to ptr", "int64", 0).name
        if isinstance(offset, int) and offset == 0:
            return f"ptr {base}"
        return "ptr " + self.emit(f"getelementptr i8, ptr {base}, {self.word(offset)}", "int64", 0).name

    def load(self, address: Value, offset: Value | int, dtype: DType = "int64", lanes: int = 0) -> Value:
        instruction = f"load {type_of(dtype, lanes)}, {self._pointer(address, offset)}, align {ITEMSIZE[dtype]}"
        return self.emit(instruction, dtype, lanes)

    def load_masked(self, address: Value, offset: Value, dtype: DType, mask: Value) -> Value:
        """Load the lanes that the mask selects. The others are zero."""
        zeros = self.constant(0, dtype, mask.lanes)
        name = f"llvm.masked.load.{zeros.suffix}.p0"
        self.module.declarations[name] = f"declare {zeros.type} @{name}(ptr, i32, {mask.type}, {zeros.type})"
        arguments = f"{self._pointer(address, offset)}, i32 {ITEMSIZE[dtype]}, {mask}, {zeros}"
        return self.emit(f"call {zeros.type} @{name}({arguments})", dtype, mask.lanes)

    def store(self, value: Value, address: Value, offset: Value | int, mask: Value | None = None) -> None:
        place, alignment = self._pointer(address, offset), ITEMSIZE[value.dtype]
        if mask is None:
            self.lines.append(f"store {value}, {place}, align {alignment}")
        else:
            name = f"llvm.masked.store.{value.suffix}.p0"
            self.module.declarations[name] = f"declare void @{name}({value.type}, ptr, i32, {mask.type})"
            self.lines.append(f"call void @{name}({value}, {place}, i32 {alignment}, {mask})")

    def prefetch(self, address: Value, offset: Value | int) -> None:
        """Start to bring a line into the cache. Any address is safe."""
        self.module.declarations["llvm.prefetch.p0"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        self.lines.append(f"call void @llvm.prefetch.p0({self._pointer(address, offset)}, i32 0, i32 3, i32 1)")

    def label(self) -> str:
        return f"b{next(self._serials)}"

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label
        self._pointers.clear()

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, *, likely: bool | None = None) -> None:
        weights = {None: "", True: "i32 30, i32 1", False: "i32 1, i32 1000"}[likely]
        hint = weights and f', !prof !{{!"branch_weights", {weights}}}'
        self.lines.append(f"br {condition}, label %{if_true}, label %{if_false}{hint}")

    def phi(self, first: Value, block: str) -> Phi:
        """Emit a phi that is `first` when control comes from `block`. The caller adds its other incoming values."""
        phi = Phi(Value(self, f"%v{next(self._serials)}", first.dtype, first.lanes))
        phi.add_incoming(first, block)
        self.lines.append(phi)
        return phi

    def finish(self, result: Value | int = 0) -> None:
        result = self.word(result)
        self._result_type = result.type
        self.lines.append(f"ret {result}")

    @contextmanager
    def loop(self, end: Value | int, *carried: Value, step: int = 1) -> Iterator[CountedLoop]:
        """Enclose code in a loop whose index runs from 0 up to `end`. The body runs at least once."""
        before = self.block
        head, after = self.label(), self.label()
        self.jump(head)
        self.begin(head)
        index, *phis = (self.phi(value, before) for value in (self.word(0), *carried))
        loop = CountedLoop(index.value, [phi.value for phi in phis])
        yield loop
        next_index = index.value + step
        for phi, value in zip((index, *phis), (next_index, *loop.carried), strict=True):
            phi.add_incoming(value)
        self.branch(next_index < end, head, after)
        self.begin(after)

    @contextmanager
    def only_if(self, condition: Value) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.branch(condition, inside, after, likely=True)
        self.begin(inside)
        yield
        self.jump(after)
        self.begin(after)

    def replace_if(
        self,
        condition: Value,
        values: Sequence[Value],
        replace: Callable[[], Sequence[Value]],
        *,
        likely: bool | None = None,
    ) -> list[Value]:
        """Return `values`, or, if the condition holds at run time, those of the code that `replace` emits."""
        before = self.block
        inside, after = self.label(), self.label()
        self.branch(condition, inside, after, likely=likely)
        self.begin(inside)
        replacements = replace()
        inside_end = self.block
        self.jump(after)
        self.begin(after)
        phis = [self.phi(value, before) for value in values]
        for phi, replacement in zip(phis, replacements, strict=True):
            phi.add_incoming(replacement, inside_end)
        return [phi.value for phi in phis]
