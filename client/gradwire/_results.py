"""What calls return."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradwire._document import Ref
from gradwire_engine.core.arrays import SparseGradient, parse_array
from gradwire_engine.core.dtypes import DTYPES, Array
from gradwire_engine.core.errors import blaming, suggestion


def outgoing(name: str, value: ArrayLike) -> Array | SparseGradient:
    """A caller's value as an array that can be packed. The server casts it to the node's type."""
    if isinstance(value, SparseGradient):
        return value
    with blaming(name):
        array = parse_array(value)
    if array.dtype.name in DTYPES:
        return array.astype(array.dtype.name, copy=False)  # in this machine's byte order
    return array.astype(np.int64 if np.can_cast(array.dtype, np.int64) else np.float64)


def _incoming(value: Any) -> Any:
    if isinstance(value, SparseGradient) or (isinstance(value, Mapping) and "rows" in value):
        parts = dict(value)
        return SparseGradient.read(parts | {key: _incoming(parts[key]) for key in ("rows", "values")})
    return parse_array(value).copy()


class Arrays(Mapping[str, Array]):
    """NumPy arrays by node's name. A tensor serves as a key too."""

    def __init__(self, packed: Mapping[str, Any], name_of: Callable[[Ref], str] = str) -> None:
        self._arrays = {name: _incoming(value) for name, value in packed.items()}
        self._name_of = name_of

    def __reduce__(self) -> tuple[type["Arrays"], tuple[object]]:
        return Arrays, (self._arrays,)  # tensors belong to this process, so only names survive pickling

    def __deepcopy__(self, _: object) -> "Arrays":
        return Arrays(self._arrays, self._name_of)

    def __getitem__(self, ref: Ref) -> Array:
        name = self._name_of(ref)
        if name not in self._arrays:
            raise KeyError(f"the reply holds no {name!r}{suggestion(name, self._arrays)}")
        return np.asarray(self._arrays[name])

    def sparse(self, ref: Ref) -> SparseGradient:
        """A sparse parameter's gradient as its rows. Plain indexing gives the whole table's."""
        if not isinstance(gradient := self._arrays.get(self._name_of(ref)), SparseGradient):
            raise KeyError(f"the reply holds no sparse gradient for {self._name_of(ref)!r}")
        return gradient

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


@dataclass(frozen=True)
class Forward:
    values: Arrays
    tape: str | None
    """With `keep=True`: for `backward`."""

    def __getitem__(self, ref: Ref) -> Array:
        return self.values[ref]


@dataclass(frozen=True)
class Backward:
    value: Array
    """Of the node that was differentiated."""
    values: Arrays
    gradients: Arrays


@dataclass(frozen=True)
class Step:
    loss: float
    """NaN if the step had none."""
    values: Arrays
    """From before the update."""
    gradient_norm: float
    steps: int
    version: int
