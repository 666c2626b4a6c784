"""The C library's heap. glibc keeps what a thread has freed for that thread, so a server of many holds far too much."""

import ctypes

_libc = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """For the whole process. Threads seldom wait for it, since nearly all that allocate hold the interpreter's lock."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Give its free pages back to the system."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
