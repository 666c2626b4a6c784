"""A job runs a solver on a thread of its own, a slice a turn."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.solvers.train import Training
from gradwire_server.protocol.messages import JobInfo, JobStatus
from gradwire_server.protocol.problems import Problem
from gradwire_server.sessions.recent import new_id

Turn: TypeAlias = Callable[[], AbstractContextManager[int]]

logger = logging.getLogger("gradwire")


class Job:
    def __init__(self, kind: str, solver: Training, turn: Turn, version: int) -> None:
        """`turn` gives the right to change the session, and the version that the change will have."""
        self.info = JobInfo(id=new_id(), kind=kind, status="running", progress=solver.progress(), version=version)
        self._cancelled = False
        self._listeners: set[Callable[[], object]] = set()
        self._thread = threading.Thread(target=self._run, args=(solver, turn), name="gradwire-job", daemon=True)

    @property
    def is_running(self) -> bool:
        return self.info.status == "running"

    def start(self) -> None:
        self._thread.start()

    def cancel(self) -> None:
        """Stop after the current slice, and wait for that. The steps that were made are kept."""
        self._cancelled = True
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

    def _run(self, solver: Training, turn: Turn) -> None:
        """Only this thread holds the solver, so its data goes when the job ends."""
        error = None
        try:
            while not (solver.finished or (self._cancelled and self.info.progress.steps)):
                with turn() as version:
                    try:
                        solver.advance()
                    finally:
                        self._report(progress=solver.progress(), version=version)
        except GradwireError as failure:
            error = Problem.of(failure)
        except Exception:
            logger.exception("job %s failed", self.info.id)
            error = Problem.of(GradwireError("the job hit a fault in the server; its log has more", code="internal"))
        status: JobStatus = "failed" if error else "done" if solver.finished else "cancelled"
        self._report(status=status, error=error, result=None if error else solver.result())
        for listener in list(self._listeners):
            listener()

    def _report(self, **changes: object) -> None:
        self.info = self.info.model_copy(update=changes)
