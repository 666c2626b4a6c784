"""How numba compiles a kernel, and how a tape calls one. No other module knows numba's flags."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import platformdirs
from numba import types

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


@native
def operand(words: Pointer, bases: Pointer, index: int) -> int:
    """The address of an instruction's operand. Operands come before its other words."""
    address: int = bases[words[2 * index]] + words[2 * index + 1]
    return address


@native
def share(chunk: int, chunks: int, length: int) -> tuple[int, int]:
    """A chunk's part of `range(length)`."""
    return length * chunk // chunks, length * (chunk + 1) // chunks
