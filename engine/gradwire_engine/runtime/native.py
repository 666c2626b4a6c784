"""The one place that knows numba's flags, and the raw memory access that kernels are written in."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import platformdirs
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

F = TypeVar("F", bound=Callable[..., Any])
Pointer: TypeAlias = Any
"""Indexed like an array, with no bounds check."""

OK, FAILED = 0, -1
SCRATCH_BYTES = 1 << 20
WORDS = types.CPointer(types.int64)

# numba notices an edit only in a function's own file, not in its callees', so the folder is named for all of them.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_CACHE_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gradwire"))
_CACHE = _CACHE_ROOT / f"kernels-{hashlib.blake2b(_SOURCES, digest_size=8).hexdigest()}"
# No fastmath, which drops NaN checks. No reference counts, since kernels allocate nothing.
_FLAGS = {"error_model": "numpy", "_nrt": False}


@contextmanager
def _own_cache() -> Iterator[None]:
    """numba reads this setting when a function is decorated; the host program's own value is put back."""
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = before


def native(function: F) -> F:
    """A function that only compiled code calls."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_FLAGS)(function))


def entry_point(argument_count: int) -> Callable[[F], F]:
    """A function of int64s that Python calls, and that runs without the GIL."""

    def decorate(function: F) -> F:
        with _own_cache():
            signature = types.int64(*[types.int64] * argument_count)
            return cast(F, numba.njit(signature, nogil=True, cache=True, **_FLAGS)(function))

    return decorate


class FixedKernel:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self.address: int = compiled.address


def kernel(function: Callable[[Pointer, Pointer, int, int], int]) -> FixedKernel:
    """A function that a tape calls by address, as it does generated ones: `kernel(words, bases, chunk, scratch)`.

    `words` are the instruction's arguments. An operand takes two: an index into `bases` and a byte offset. `scratch`
    is the address of SCRATCH_BYTES that belong to the calling thread. The result is OK, FAILED (with a number for the
    message in scratch's first word), or how many words of tape to jump back.
    """
    with _own_cache():
        signature = types.int64(WORDS, WORDS, types.int64, types.int64)
        return FixedKernel(numba.cfunc(signature, cache=True, **_FLAGS)(function))


def _llvm(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


_WORD = ir.IntType(64)
_BLOCK = 32


@_llvm
def pointer(_: Any, address: Any, element: Any) -> Any:
    """The memory at an address, as elements of a NumPy scalar type."""
    result = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), generate


@_llvm
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call machine code that takes a tuple's words and returns one."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer())
        return builder.call(function, [builder.extract_value(values[1], k) for k in range(len(arguments))])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@_llvm
def atomic_load(_: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), generate


@_llvm
def atomic_store(_: Any, address: Any, value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], builder.inttoptr(values[0], _WORD.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), generate


@_llvm
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add, and return the value from before."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], _WORD.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


@_llvm
def _copy_block(_: Any, target: Any, source: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        end, start = (builder.inttoptr(at, ir.VectorType(ir.IntType(8), _BLOCK).as_pointer()) for at in values)
        builder.store(builder.load(start, align=1), end, align=1)

    return types.void(types.int64, types.int64), generate


@_llvm
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line into the cache. Any address is safe."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        at, number = builder.inttoptr(values[0], _WORD.as_pointer()), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [at.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [at, number(0), number(3), number(1)])  # to read, into every level, as data

    return types.void(types.int64), generate


sched_yield: Callable[[], int] = types.ExternalFunction("sched_yield", types.int32())
memcpy: Callable[[int, int, int], int] = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))
memset: Callable[[int, int, int], int] = types.ExternalFunction("memset", types.int64(*[types.int64] * 3))


@native
def copy_row(target: int, source: int, size: int) -> None:
    """`memcpy`, without the cost of a call for the usual sizes."""
    if not _BLOCK <= size <= 32 * _BLOCK:
        memcpy(target, source, size)
        return
    at, last = 0, size - _BLOCK
    while at < last:
        _copy_block(target + at, source + at)
        at += _BLOCK
    _copy_block(target + last, source + last)


@native
def operand(words: Pointer, bases: Pointer, index: int) -> int:
    """The address of an instruction's operand. Operands come before its other words."""
    address: int = bases[words[2 * index]] + words[2 * index + 1]
    return address


@native
def share(chunk: int, chunks: int, length: int) -> tuple[int, int]:
    """A chunk's part of `range(length)`."""
    return length * chunk // chunks, length * (chunk + 1) // chunks


def lapack(routine: str) -> int:
    """The address of a routine in SciPy's LAPACK, which is loaded on first use."""
    return int(get_cython_function_address("scipy.linalg.cython_lapack", routine))
