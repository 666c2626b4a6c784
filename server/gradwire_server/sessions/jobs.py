"""Running a job's solver on a background thread: saving its progress, waiting for memory, and stopping it.

This module knows no particular kind of job. The kinds are in `gradwire_engine.solvers`.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

from gradwire_engine.core.cancellation import Cancelled, CancelToken
from gradwire_engine.core.context import DEFAULT_CONTEXT, CallContext, safepoint
from gradwire_engine.core.errors import BusyError
from gradwire_engine.solvers.base import Draws, JobResult, LearningCurves, Outcome, Solver, SolverState
from gradwire_server.logs import logger
from gradwire_server.protocol.messages import JobHistory, JobInfo, JobStatus
from gradwire_server.protocol.problems import Problem, problem_for

_MAX_MEMORY_WAIT_SECONDS = 600
_MEMORY_RETRY_SECONDS = 0.25
_MIN_SECONDS_BETWEEN_SAVES = 3
_MAX_SAVED_BYTES_PER_SECOND = 8 << 20
"""A disk writes about thirty times as fast, so a job on a large model spends about 3% of its time on saves."""


class JobHost(Protocol):
    """What a job needs from its session. The job's thread makes these calls."""

    @property
    def version(self) -> int: ...

    def job_write_lock(self) -> AbstractContextManager[None]:
        """Keep readers out while the solver changes the model."""

    def save_progress(self, info: JobInfo, get_state: Callable[[], SolverState]) -> int:
        """Save the model and the solver's state if the session is durable, and return the number of bytes written."""

    def end_job(self, info: JobInfo, draws: Draws | None) -> JobInfo:
        """Store the job's final `info`. Return what callers should see, which is a failure if the store failed."""


class _Run(NamedTuple):
    solver: Solver
    host: JobHost


class _MemoryWait(NamedTuple):
    steps: int
    """The job's progress when it ran short. The wait is over once the job has made another step."""
    reason: str


class _Ending(NamedTuple):
    """How a job ended."""

    status: JobStatus
    result: JobResult | None = None
    error: Problem | None = None
    draws: Draws | None = None

    def apply_to(self, info: JobInfo) -> JobInfo:
        return info.model_copy(update={"status": self.status, "result": self.result, "error": self.error})


class BackgroundJob:
    """A job as the routes see it. An instance that is never started represents a job that has already ended.

    A job can also be suspended. Its thread then stops, but its status stays `running`, and the job resumes from its
    saved state when the session is next loaded.
    """

    def __init__(self, info: JobInfo, context: CallContext = DEFAULT_CONTEXT) -> None:
        self.id = info.id
        self._info = info
        self._context = context.derive(token=CancelToken())
        self._run: _Run | None = None
        """This is set only while the thread runs. Other threads must read it once, into a local variable."""
        self._memory_wait: _MemoryWait | None = None
        self._should_suspend = False
        self._next_save_time = math.inf
        self._listeners: set[Callable[[], object]] = set()
        self._stopped = threading.Event()
        self._stopped.set()

    @property
    def info(self) -> JobInfo:
        run = self._run
        if run is None:
            return self._info
        progress, wait = run.solver.progress(), self._memory_wait
        waiting = wait.reason if wait and wait.steps == progress.steps else None
        return self._info.model_copy(update={"progress": progress, "version": run.host.version, "waiting": waiting})

    def history(self) -> JobHistory:
        """Return the learning curves so far. The caller must hold the session's read lock."""
        run = self._run
        source = run.solver if run else self._info.result
        curves = source.learning_curves() if source else LearningCurves()
        return JobHistory.read({"history": curves.training, "validation": curves.validation})

    def start(self, solver: Solver, host: JobHost) -> None:
        self._run = _Run(solver, host)
        self._stopped.clear()
        threading.Thread(target=self._run_thread, args=(solver, host), name="gradwire-job", daemon=True).start()

    def stop(self, *, to_resume: bool = False) -> None:
        """Ask the job to stop, without waiting. The step in progress is dropped, and the earlier steps are kept.

        With `to_resume` the job is suspended, and otherwise it is cancelled. The first request decides which.
        """
        if not self._context.token.is_cancelled:
            self._should_suspend = to_resume
            self._context.token.cancel()

    def join(self) -> None:
        """Wait until the job has ended or has been suspended."""
        self._stopped.wait()

    @contextmanager
    def on_end(self, listener: Callable[[], object]) -> Iterator[None]:
        """Call `listener`, from any thread, if the job ends or is suspended before the block is left."""
        self._listeners.add(listener)
        try:
            if self._stopped.is_set():
                listener()
            yield
        finally:
            self._listeners.discard(listener)

    # On the job's thread

    def _run_thread(self, solver: Solver, host: JobHost) -> None:
        try:
            with self._context:
                ending = self._solve(solver, host)
            self._memory_wait = None
            info = self.info
            if self._should_suspend and ending.status == "cancelled":
                host.save_progress(info, solver.state)
            else:
                info = host.end_job(ending.apply_to(info), ending.draws)
            self._info = info
            logger.info("job %s", "suspended" if info.status == "running" else info.status, extra={"job": self.id})
        except Exception as error:
            self._info = self._failure(error).apply_to(self.info)
        finally:
            self._run = None  # this frees the solver's data
            self._stopped.set()
            for listener in list(self._listeners):
                listener()

    def _solve(self, solver: Solver, host: JobHost) -> _Ending:
        """Run the solver. If it raises, keep whatever result it can still give."""
        self._next_save_time = time.monotonic() + _MIN_SECONDS_BETWEEN_SAVES
        try:
            outcome = self._run_with_memory_retries(solver, host)
        except Exception as error:
            was_cancelled = isinstance(error, Cancelled)
            ending = _Ending("cancelled") if was_cancelled else self._failure(error)
            try:
                if was_cancelled and not self._should_suspend and (partial := solver.outcome_when_cancelled()):
                    return ending._replace(result=partial.result, draws=partial.draws)
                return ending._replace(result=solver.finish_after_error(host.job_write_lock))
            except Exception as later_error:
                # The caller learns of the first real error, and a cancellation is not one.
                return self._failure(later_error) if was_cancelled else ending
        return _Ending("cancelled" if outcome.cancelled else "done", outcome.result, draws=outcome.draws)

    def _run_with_memory_retries(self, solver: Solver, host: JobHost) -> Outcome[JobResult]:
        """Call the solver again after each shortage of memory, until it has gone too long without a step."""
        deadline = math.inf
        while True:
            try:
                return solver.run(host.job_write_lock, lambda: self._save_if_due(solver, host))
            except BusyError as error:
                steps = solver.progress().steps
                if self._memory_wait is None or self._memory_wait.steps != steps:
                    deadline = time.monotonic() + _MAX_MEMORY_WAIT_SECONDS
                if error.code != "no_memory" or time.monotonic() > deadline:
                    raise
                self._memory_wait = _MemoryWait(steps, f"for memory: {error.detail}")
            safepoint()
            time.sleep(_MEMORY_RETRY_SECONDS)

    def _save_if_due(self, solver: Solver, host: JobHost) -> None:
        if time.monotonic() > self._next_save_time:
            saved_bytes = host.save_progress(self.info, solver.state)
            interval = max(_MIN_SECONDS_BETWEEN_SAVES, saved_bytes / _MAX_SAVED_BYTES_PER_SECOND)
            self._next_save_time = time.monotonic() + interval

    def _failure(self, error: Exception) -> _Ending:
        return _Ending("failed", error=problem_for(error, job=self.id))
