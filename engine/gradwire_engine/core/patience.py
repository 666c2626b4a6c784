"""How long the work on this thread may take. Its caller says so here, and everything slow looks here first."""

import ctypes
from contextvars import ContextVar
from typing import Self

GO, PAUSE = range(2)


class TooSlow(Exception):
    """Nothing has happened; make the call again where it may take its time."""


class Patience:
    """In force within its block. A `hurried` caller must not block, and gives up before anything slow or any change."""

    def __init__(self, *, hurried: bool = False) -> None:
        self.hurried = hurried
        self._word = ctypes.c_int64(GO)
        self.address = ctypes.addressof(self._word)
        """Of the word that the runner watches, which other threads set."""

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def pause(self, asked: bool) -> None:
        """While this is asked, a run of many passes ends after the one that it is in."""
        self._word.value = PAUSE if asked else GO


ENDLESS = Patience()
"""Never signalled."""
_current = ContextVar("patience", default=ENDLESS)
current_patience = _current.get


def take_time() -> None:
    """Call before compiling, waiting, or computing for longer than a switch of threads would take."""
    if _current.get().hurried:
        raise TooSlow
