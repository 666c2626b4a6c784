"""Lets a caller that must not block try a call, and give up before anything slow, and before any change."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_hurried = ContextVar("hurried", default=False)


class TooSlow(Exception):
    """Nothing has happened; make the call again where it may take its time."""


@contextmanager
def in_a_hurry() -> Iterator[None]:
    token = _hurried.set(True)
    try:
        yield
    finally:
        _hurried.reset(token)


def take_time() -> None:
    """Call before compiling, waiting, or computing for longer than a switch of threads would take."""
    if _hurried.get():
        raise TooSlow
