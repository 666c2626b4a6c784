"""Finds how a number follows from the named sizes, given its values at a few samples of them.

A rule has at most two unknowns, and is accepted only if it also gives the other samples.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.sizes import NamedSize, Size, evaluate_size, product, total
from gradwire_engine.onnx.lowering import Lowering
from gradwire_engine.onnx.values import ELEMENT_TYPES, UnsupportedError, dtype_of


class _FloatRule(NamedTuple):
    factor: float
    size: Size
    power: float


class SizeRules:
    """Writes the nodes that compute constants from the inputs' shapes."""

    def __init__(
        self, samples: Sequence[Mapping[str, int]], known: Iterable[Size], lowering: Lowering, values: Mapping[str, str]
    ) -> None:
        """`known` has the sizes that the graph's tensors have. `values` has each name's value, as a vector of one."""
        self._samples, self._lowering = samples, lowering
        self._values: dict[Size, str] = dict(values.items())
        self._known: dict[tuple[int, ...], Size] = {}
        sizes = sorted(known, key=lambda size: (len(str(size)), str(size)))
        for size in (*sizes, *(total([size, -1]) for size in sizes)):  # A variance divides by one less.
            self._remember(size)

    def at_samples(self, size: Size) -> tuple[int, ...]:
        return tuple(int(evaluate_size(str(size), sample.__getitem__)) for sample in self._samples)

    def write(self, constants: Mapping[str, Sequence[Array]]) -> None:
        """Give each name its value. The smallest numbers go first, since the larger ones are made of them."""
        columns = {tuple(row.tolist()) for x in constants.values() for row in _by_element(x) if row.dtype.kind != "f"}
        sizes = {column: self._find(column) for column in sorted(columns, key=lambda column: abs(column[0]))}
        add = self._lowering.add
        for name, arrays in constants.items():
            dtype = dtype_of(arrays[0])
            parts = [
                self._write_float(row) if row.dtype.kind == "f" else self.value_of(sizes[tuple(row.tolist())])
                for row in _by_element(arrays)
            ]
            add("Reshape", add("Cast", add("Concat", *parts, axis=0), to=ELEMENT_TYPES[dtype]), arrays[0].shape)
            self._lowering.nodes[-1].output[0] = name

    def value_of(self, size: Size) -> str:
        if size not in self._values:
            self._values[size] = self._write_size(size)
        return self._values[size]

    def _write_size(self, size: Size) -> str:
        add = self._lowering.add
        if not isinstance(size, NamedSize):
            return self._lowering.constant([size])
        result = self.value_of(0)
        for factors, coefficient in size.terms.items():
            term = self.value_of(coefficient)
            for factor in factors:
                term = add("Mul", term, self._write_factor(factor))
            result = add("Add", result, term)
        return result

    def _write_factor(self, factor: str) -> str:
        if (inner := clipped_size(factor)) is not None:
            return self._lowering.add("Max", self.value_of(inner), [0])
        if factor.startswith("("):
            dividend, _, divisor = factor[1:-1].rpartition("//")
            return self._lowering.add("Div", self.value_of(evaluate_size(dividend)), [int(divisor)])
        return self._values[factor]

    def _write_float(self, values: Array) -> str:
        factor, size, power = self._find_float(values)
        add, constant = self._lowering.add, self._lowering.constant
        base = add("Cast", self.value_of(size), to=ELEMENT_TYPES["float64"])
        return add("Mul", add("Pow", base, constant(power, "float64")), constant(factor, "float64"))

    def _remember(self, size: Size) -> Size:
        if len(set(values := self.at_samples(size))) > 1:
            self._known.setdefault(values, size)
        return size

    def _candidates(self) -> Iterator[tuple[list[int], Sequence[Size], bool]]:
        """Yield the values of each known size, and then those of the product and of the sum of each two."""
        known = list(self._known.items())
        for values, size in known:
            yield list(values), [size], False
        for (a, first), (b, second) in itertools.combinations_with_replacement(known, 2):
            yield [x * y for x, y in zip(a, b, strict=True)], [first, second], True
            yield [x + y for x, y in zip(a, b, strict=True)], [first, second], False

    def _find(self, values: tuple[int, ...]) -> Size:
        if len(set(values)) == 1 or values in self._known:
            return self._known.get(values, values[0])
        k = next(k for k, value in enumerate(values) if value != values[0])
        for base, parts, is_product in self._candidates():
            slope = (values[k] - values[0]) // (base[k] - base[0] or 1)
            offset = values[0] - slope * base[0]
            if all(value == slope * x + offset for value, x in zip(values, base, strict=True)):
                return self._remember(total([product([slope, (product if is_product else total)(parts)]), offset]))
        raise UnsupportedError("a number that follows from the named sizes in no simple way")

    def _find_float(self, values: Array) -> _FloatRule:
        """Try a multiple of a size, of its square root, and of their reciprocals. The size may have a small offset."""
        tolerance = 8 * float(np.finfo(values.dtype).eps)
        for (base, parts, is_product), offset, power in itertools.product(
            self._candidates(), (0, -1, 1, -2), (1, -1, 0.5, -0.5)
        ):
            with np.errstate(all="ignore"):
                factors = values / (np.array(base, float) + offset) ** power
            if np.ptp(factors) <= tolerance * abs(factors[0]):
                size = total([(product if is_product else total)(parts), offset])
                return _FloatRule(float(np.median(factors)), size, power)
        raise UnsupportedError("a number that follows from the named sizes in no simple way")


def clipped_size(factor: str) -> Size | None:
    """Return `p`, if this factor of a size is `max(p, 0)`."""
    return evaluate_size(factor.removeprefix("max(").removesuffix(", 0)")) if factor.startswith("max(") else None


def _by_element(arrays: Sequence[Array]) -> Array:
    return np.stack([x.ravel() for x in arrays], axis=1)
