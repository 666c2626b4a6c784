"""The results of calls that compute values and derivatives, and the decoding of the arrays in a reply."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire_engine.core.arrays import CooMatrix, SparseGradient, parse_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import suggestion
from gradwire_server.protocol.serialization import Ref


def emit_warnings(reply: Mapping[str, Any], category: type[Warning] = FutureWarning) -> None:
    """Issue the server's warnings as Python's. Those about new nodes are for deprecated ops."""
    for warning in reply.get("warnings") or ():
        warnings.warn(warning, category, stacklevel=2)


def from_wire_array(value: Any) -> Any:
    """Decode an array or a sparse gradient. The result is a copy, so it is writable and does not pin the reply."""
    if isinstance(value, SparseGradient) or (isinstance(value, Mapping) and "rows" in value):
        parts = dict(value)
        return SparseGradient.read(parts | {key: from_wire_array(parts[key]) for key in ("rows", "values")})
    return parse_array(value).copy()


def from_wire_matrix(value: Any) -> Array | CooMatrix | None:
    if isinstance(value, Mapping) and "row" in value:
        return CooMatrix(shape=value["shape"], **{key: from_wire_array(value[key]) for key in ("row", "col", "values")})
    return None if value is None else from_wire_array(value)


class Arrays(Mapping[str, Array]):
    """A read-only mapping from node names to NumPy arrays. It can also be indexed by tensors."""

    def __init__(self, packed: Mapping[str, Any], name_of: Callable[[Ref], str] = str) -> None:
        self._arrays = {name: from_wire_array(value) for name, value in packed.items()}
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
        """Return only the touched rows of a sparse parameter's gradient. Plain indexing gives the dense gradient."""
        name = self._name_of(ref)
        gradient = self._arrays.get(name)
        if not isinstance(gradient, SparseGradient):
            raise KeyError(f"the reply holds no sparse gradient for {name!r}")
        return gradient

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


@dataclass(frozen=True)
class Forward:
    """The result of `forward`. Index it by a tensor or a name to get that node's value."""

    values: Arrays
    tape: str | None
    """With `keep=True`, an id that `backward` accepts to differentiate this same pass."""

    def __getitem__(self, ref: Ref) -> Array:
        return self.values[ref]


@dataclass(frozen=True)
class Backward:
    """The result of `backward`."""

    value: Array
    """The value of the node that was differentiated."""
    values: Arrays
    """The values of that node and of the call's `outputs`."""
    gradients: Arrays
    """The gradient with respect to each node of `wrt`."""

    @classmethod
    def of(cls, reply: Mapping[str, Any], node: Ref, name_of: Callable[[Ref], str]) -> "Backward":
        """Build the result from the server's reply."""
        values = Arrays(reply["values"], name_of)
        return cls(values[node], values, Arrays(reply["gradients"], name_of))


@dataclass(frozen=True)
class Step:
    """The result of one optimizer step."""

    loss: float
    """The loss before the update, or NaN if the step was given no loss."""
    values: Arrays
    """The values of the loss and of the call's `outputs`, before the update."""
    gradient_norm: float
    steps: int
    """How many steps the session has taken, including this one."""
    version: int
    """The session's version after the step, for use as `if_version`."""


@dataclass(frozen=True)
class Jvp:
    """The result of `jvp`: a node's value, and its derivative along the tangents."""

    value: Array
    tangent: Array


@dataclass(frozen=True)
class Hvp:
    """The result of `hvp`: a scalar's value, and the Hessian-vector product, split by node as the tangents are."""

    value: Array
    products: Arrays


@dataclass(frozen=True)
class _MatrixResult:
    value: Array
    """The value of the node that was differentiated."""
    _matrix: Array | CooMatrix | None

    @property
    def matrix(self) -> Array:
        """All the derivatives as one matrix. It exists only if the call had `flat=True`."""
        if not isinstance(self._matrix, np.ndarray):
            hint = "; with sparse=True, use .sparse" if self._matrix else ""
            raise AttributeError(f"there is a matrix only with flat=True{hint}")
        return self._matrix

    @property
    def sparse(self) -> CooMatrix:
        """The same matrix in sparse form. It exists only if the call had `sparse=True`."""
        if not isinstance(self._matrix, CooMatrix):
            raise AttributeError("there is a sparse matrix only with sparse=True")
        return self._matrix


@dataclass(frozen=True)
class Jacobian(_MatrixResult):
    """The result of `jacobian`."""

    jacobians: Arrays
    """One block for each node of `wrt`, with the axes of `of` followed by that node's. Empty with `flat=True`."""


@dataclass(frozen=True)
class Hessian(_MatrixResult):
    """The result of `hessian`. Index it by a pair of nodes, as in `result[w, b]`, to get their block."""

    gradients: Arrays
    hessians: Mapping[str, Arrays]
    """The blocks, by the first node's name and then by the second node. Empty with `flat=True`."""

    def __getitem__(self, pair: tuple[Ref, Ref]) -> Array:
        first, second = pair
        return self.hessians[self.gradients._name_of(first)][second]
