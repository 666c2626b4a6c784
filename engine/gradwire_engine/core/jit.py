"""Where numba keeps compiled code, and the decorator for array algorithms. The client never imports this module."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core.compiler_lock import global_compiler_lock

F = TypeVar("F", bound=Callable[..., Any])

CACHE_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gradwire"))


@contextmanager
def use_cache(folder: str, function: Callable[..., Any]) -> Iterator[None]:
    """Set the cache folder that numba reads as it decorates a function, and then restore the host program's own.

    numba would fail on a damaged file, or run it. So each file gets a checksum, and is deleted if that does not match.
    """
    path, pattern = CACHE_ROOT / folder, f"*/*.{function.__name__}-*.nb[ic]"
    with global_compiler_lock:
        for file in path.glob(pattern):
            with suppress(OSError):
                if not _checksum_file(file).exists():
                    file.unlink()
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(path)
        try:
            yield
        finally:
            numba.config.CACHE_DIR = previous
        for file in path.glob(pattern):
            with suppress(OSError):
                _checksum_file(file).touch()


def _checksum_file(file: Path) -> Path:
    """Return the empty file whose name vouches for this file's present content."""
    return file.with_name(f"{file.name}.{zlib.crc32(file.read_bytes()):08x}")


def compiled(signature: str) -> Callable[[F], F]:
    """Compile a function of arrays, which runs without the GIL. It may call only functions of its own file."""

    def decorate(function: F) -> F:
        with use_cache("algorithms", function):
            return cast(F, numba.njit(signature, nogil=True, cache=True, error_model="numpy")(function))

    return decorate
