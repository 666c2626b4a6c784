"""Where numba keeps compiled code, and the decorator for array algorithms. The client never imports this module."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

F = TypeVar("F", bound=Callable[..., Any])

CACHE_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gradwire"))


class _Announcer(event.Listener):  # type: ignore[misc]
    """Says once that numba is compiling, which takes long enough to look like a fault."""

    has_spoken = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_spoken:
            self.has_spoken = True
            logging.getLogger("gradwire").warning("gradwire is compiling its kernels for this machine, this once")

    def on_end(self, _: event.Event) -> None:
        pass


_announcer = _Announcer()


@contextmanager
def use_cache(folder: str) -> Iterator[None]:
    """Set the cache folder that numba reads as it decorates a function, and then restore the host program's own."""
    with global_compiler_lock, event.install_listener("numba:compile", _announcer):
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
