"""Where numba keeps compiled code, and the decorator for array algorithms. The client never imports this module."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs

F = TypeVar("F", bound=Callable[..., Any])

CACHE_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gradwire"))


@contextmanager
def use_cache(folder: str) -> Iterator[None]:
    """Set the cache folder that numba reads as it decorates a function, and then restore the host program's own."""
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(CACHE_ROOT / folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous


def compiled(signature: str) -> Callable[[F], F]:
    """Compile a function of arrays, which runs without the GIL. It may call only functions of its own file."""

    def decorate(function: F) -> F:
        with use_cache("algorithms"):
            return cast(F, numba.njit(signature, nogil=True, cache=True, error_model="numpy")(function))

    return decorate
