"""Tunes the interpreter and the allocator. These settings are process-wide, so a private server does without them."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gradwire_server.logs import log_to_stdout
from gradwire_server.settings import Settings

_BLAS = "scipy.linalg.cython_blas"
_M_ARENA_MAX = -8  # from glibc's malloc.h


def dedicate_process(settings: Settings) -> None:
    """Set up a process that will do nothing but serve."""
    _share_one_heap()
    log_to_stdout(settings.log_level)
    # L-BFGS-B wakes OpenBLAS's threads at every iteration. By default they then spin for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    sys.setswitchinterval(0.001)  # the event loop waits this long for each thread that compiles
    gc.set_threshold(50_000)  # at the default, collections take a third of the time to compile
    # On a fresh machine the sampler takes seconds to compile, for which a job should not wait.
    import gradwire_engine.solvers.sampling.sampler  # noqa: F401


@contextmanager
def fast_imports() -> Iterator[None]:
    """Speed up the first import of the engine and of the server, which the caller makes inside the block."""
    gc.disable()  # modules live as long as the process, so the collector never needs to scan them
    # numba probes for a BLAS, which no kernel uses. Hiding it saves importing scipy.linalg, a tenth of the start-up.
    sys.modules[_BLAS] = None  # type: ignore[assignment]
    try:
        import gradwire_engine.runtime.runner  # noqa: F401
    finally:
        del sys.modules[_BLAS]
    yield
    gc.freeze()
    gc.enable()


def _share_one_heap() -> None:
    """Make all threads allocate from one heap.

    glibc keeps what a thread has freed for that thread, so a server with many threads would hold far too much. Threads
    seldom wait for the one heap, since nearly all that allocate hold the interpreter's lock.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # Only glibc has it.
        libc.mallopt(_M_ARENA_MAX, 1)
