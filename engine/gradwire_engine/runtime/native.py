"""How numba compiles the runtime, and the calling convention of kernels.

The runner calls every kernel, fixed or generated, as `kernel(arguments, bases, chunk, scratch)`:

| Parameter | Meaning |
|---|---|
| `arguments` | The address of the instruction's arguments in the bytecode. Each is one or more 64-bit words. |
| `bases` | The run's base table, which holds the addresses of the arena, the inputs and the results. |
| `chunk` | The number of the piece of the instruction's work that this call is to do. |
| `scratch` | The address of SCRATCH_BYTES that belong to the calling thread. |

A kernel returns OK, FAILED, or a number of words to jump by, counted from the end of its instruction. A kernel that
fails may leave a number for the error message in the first word of `scratch`. Only an instruction of one chunk can fail
or jump.
"""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol, TypeAlias, TypeVar, cast, get_args, get_origin, get_type_hints

import numba
import numpy as np
from numba import types

from gradwire_engine.core.jit import CACHE_ROOT, use_cache

F = TypeVar("F", bound=Callable[..., Any])
Pointer: TypeAlias = Any
"""Memory that compiled code indexes like an array, with no bounds check."""
Address: TypeAlias = Annotated[int, "address"]
"""An argument that holds an absolute address, such as that of a LAPACK routine."""

OK, FAILED = 0, -(1 << 62)
WORD_BYTES = 8
SCRATCH_BYTES = 1 << 20

_ARRAY_REF = np.dtype([("base", np.int64), ("offset", np.int64)], align=True)
_MAX_SEQUENCE_LENGTH = 1 << 24  # A record's type must give a length. Nothing is allocated for it.

# numba notices an edit only in a function's own file, not in its callees', so the folder is named for all of them.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_VERSIONS = f"{sys.implementation.cache_tag} {numba.__version__}".encode()
_CACHE = f"kernels-{hashlib.blake2b(_SOURCES + _VERSIONS, digest_size=8).hexdigest()}"
if not os.path.exists(CACHE_ROOT / _CACHE):
    logging.getLogger("gradwire").warning("gradwire: compiling the kernels for this machine; later starts are quicker")
# There is no fastmath, because it drops NaN checks, and no reference counting, because kernels allocate nothing.
_FLAGS = {"error_model": "numpy", "_nrt": False}


def native(function: F) -> F:
    """Compile a function that only other compiled code calls."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_FLAGS)(function))


def entry_point(function: F) -> F:
    """Compile a function of int64s that Python calls, and that runs without the GIL."""
    return array_entry_point(f"i8({', '.join(['i8'] * function.__code__.co_argcount)})")(function)


def array_entry_point(signature: str) -> Callable[[F], F]:
    """Like `entry_point`, for a function that takes NumPy arrays too. It can index them, but not allocate any."""

    def decorate(function: F) -> F:
        with use_cache(_CACHE, function):
            return cast(F, numba.njit(signature, nogil=True, cache=True, **_FLAGS)(function))

    return decorate


class ArrayRef(Protocol):
    """An argument that refers to an array. The compiler passes a view, and the kernel calls `locate` on it.

    It takes two words of bytecode: an index into the base table, and an offset in bytes.
    """

    @property
    def offset(self) -> int: ...


class FixedKernel:
    """A kernel that is written in Python, and is the same for every graph. Use the class as a decorator.

    The function's first parameter is annotated with a NamedTuple of its arguments. The compiler builds an instance of
    that class, and writes its fields into the bytecode in order. The kernel sees those words as a C struct with the
    same fields, so `args.rows` compiles to one load, and the two sides cannot disagree about a position.

    A field is an integer, an `ArrayRef`, or another such NamedTuple. The last field may be a Sequence of NamedTuples,
    whose length another field must give. Define the class under `runtime/`, so that an edit to it renews numba's cache.
    """

    instances: ClassVar[list["FixedKernel"]] = []

    def __init__(self, function: Callable[[Any, Pointer, int, int], int]) -> None:
        self.name = function.__name__
        self.arguments_type: type = get_type_hints(function)[function.__code__.co_varnames[0]]
        self._function = function
        self._compiled: Any = None
        self.instances.append(self)

    def load(self) -> int:
        """Return the kernel's address. The first call compiles it or reads numba's cache, so a command pays for few."""
        if self._compiled is None:
            record = numba.from_dtype(_struct_dtype(self.arguments_type))
            signature = types.int64(record, types.CPointer(types.int64), types.int64, types.int64)
            with use_cache(_CACHE, self._function):  # Its lock keeps another thread from replacing the code.
                self._compiled = self._compiled or numba.cfunc(signature, cache=True, **_FLAGS)(self._function)
        return int(self._compiled.address)


def _struct_dtype(annotation: Any) -> np.dtype[Any]:
    """Return the layout that an argument of this type has in the bytecode."""
    if annotation is ArrayRef:
        return _ARRAY_REF
    if get_origin(annotation) is Sequence:
        return np.dtype((_struct_dtype(get_args(annotation)[0]), _MAX_SEQUENCE_LENGTH))
    if issubclass(annotation, int):
        return np.dtype(np.int64)
    return np.dtype([(name, _struct_dtype(field)) for name, field in get_type_hints(annotation).items()], align=True)


@native
def locate(array: Any, bases: Pointer) -> int:
    """Return the address of an `ArrayRef`'s first element."""
    address: int = bases[array.base] + array.offset
    return address


@native
def chunk_range(chunk: int, chunks: int, length: int) -> tuple[int, int]:
    """Return the start and the end of one chunk's part of `range(length)`."""
    return length * chunk // chunks, length * (chunk + 1) // chunks
