"""A job runs a solver on a thread of its own, which changes the session only in its turns."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.patience import Patience
from gradwire_engine.solvers.base import Solver
from gradwire_server.protocol.messages import JobInfo
from gradwire_server.protocol.problems import INTERNAL, Problem
from gradwire_server.sessions.recent import new_id

Turn: TypeAlias = Callable[[], AbstractContextManager[int]]

logger = logging.getLogger("gradwire")


class Job:
    def __init__(self, kind: str, solver: Solver, turn: Turn, version: int) -> None:
        """`turn` gives the right to change the session, and the version that the change will have."""
        self._info = JobInfo(id=new_id(), kind=kind, status="running", progress=solver.progress(), version=version)
        self._solver: Solver | None = solver
        self._cancelled, self._patience = False, Patience()
        self._listeners: set[Callable[[], object]] = set()
        self._thread = threading.Thread(target=self._run, args=(solver, turn), name="gradwire-job", daemon=True)

    @property
    def info(self) -> JobInfo:
        solver, info = self._solver, self._info
        return info.model_copy(update={"progress": solver.progress()}) if solver else info

    @property
    def is_running(self) -> bool:
        return self._info.status == "running"

    def start(self) -> None:
        self._thread.start()

    def cancel(self) -> None:
        """Stop after the current slice, and wait for that. The steps that were made are kept."""
        self._cancelled = True
        self._patience.pause(True)
        self._thread.join()

    @contextmanager
    def on_end(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener`, from any thread, if the job is over or ends within the block."""
        self._listeners.add(listener)
        try:
            if not self.is_running:
                listener()
            yield
        finally:
            self._listeners.discard(listener)

    def _run(self, solver: Solver, turn: Turn) -> None:
        @contextmanager
        def counted_turn() -> Iterator[None]:
            with turn() as version:
                self._report(version=version)
                yield

        ending: dict[str, object] = {"status": "failed"}
        try:
            with self._patience:
                result, finished = solver.run(counted_turn, lambda: self._cancelled)
            ending = {"status": "done" if finished else "cancelled", "result": result}
        except GradwireError as failure:
            ending["error"] = Problem.of(failure)
        except Exception:
            logger.exception("job %s failed", self._info.id)
            ending["error"] = INTERNAL
        self._report(progress=solver.progress(), **ending)
        self._solver = None  # and its data with it
        for listener in list(self._listeners):
            listener()

    def _report(self, **changes: object) -> None:
        self._info = self._info.model_copy(update=changes)
