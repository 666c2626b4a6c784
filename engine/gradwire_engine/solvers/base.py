"""What a job needs of a solver."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from gradwire_engine.solvers.settings import JobResult, Progress

Turn: TypeAlias = Callable[[], AbstractContextManager[object]]


class Solver(Protocol):
    """Its constructor refuses a wrong request. Nothing else changes its model while it runs, though others read it."""

    def progress(self) -> Progress:
        """May be called from any thread."""

    def run(self, turn: Turn, is_cancelled: Callable[[], bool]) -> tuple[JobResult, bool]:
        """The result, and whether the run came to its own end. The model changes only within a `turn()`."""
