"""A session: a model with a lock, a version, and at most one running job.

Reads share the lock. A change holds it alone, raises the version, and is committed before its reply is sent.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.errors import BusyError, GradwireError, quote
from gradwire_engine.core.limits import UNLIMITED
from gradwire_engine.core.validation import parse_as
from gradwire_engine.model.model import Model
from gradwire_engine.solvers.base import Draws, Solver, SolverState
from gradwire_engine.solvers.kinds import create_solver
from gradwire_server.logs import logger
from gradwire_server.protocol.messages import LATEST_JOB, Changed, JobInfo, JobRequest, NewJob, new_id
from gradwire_server.protocol.problems import ConflictError, Problem, StorageError, UnknownSessionError
from gradwire_server.sessions.context import TenantContext
from gradwire_server.sessions.jobs import BackgroundJob
from gradwire_server.sessions.locks import ReadWriteLock
from gradwire_server.sessions.persistence import SessionPersistence
from gradwire_server.sessions.preconditions import Preconditions
from gradwire_server.sessions.state import SessionState
from gradwire_server.sessions.tapes import TapeCache
from gradwire_server.store.schema import SessionRecord

R = TypeVar("R")


class Session:
    def __init__(self, tenant: TenantContext, persistence: SessionPersistence) -> None:
        self.id = persistence.record.id
        self.persistence = persistence
        self.tapes = TapeCache(tenant.settings.max_session, tenant.settings.tape_seconds)
        self.last_used = time.monotonic()
        self.ttl_start = self.last_used
        """Like `last_used`, but a read that only watches does not restart it."""
        self._tenant = tenant
        self._lock = ReadWriteLock()
        self._load_lock = threading.Lock()
        self._job: BackgroundJob | None = None
        self._unsaved_job_end: JobInfo | None = None
        """A job whose end could not be saved. The store still shows it as running, but it must not resume."""
        self._is_closed = False

    @property
    def record(self) -> SessionRecord:
        return self.persistence.record

    @property
    def version(self) -> int:
        return self.persistence.record.version

    @property
    def is_durable(self) -> bool:
        return self.persistence.store is not None

    @property
    def is_loaded(self) -> bool:
        return self.persistence.state is not None

    @property
    def nbytes(self) -> int:
        """The size of the model's tensors in memory."""
        state = self.persistence.state
        return state.model.nbytes if state else 0

    def mark_used(self, *, keep_alive: bool = True) -> None:
        self.last_used = time.monotonic()
        if keep_alive:
            self.ttl_start = self.last_used

    # Reads and changes

    def read(self, compute: Callable[[Model], R]) -> R:
        start = time.monotonic()
        with self._lock.for_reading:
            try:
                return compute(self._state().model)
            finally:
                self.last_used = now = time.monotonic()
                self.ttl_start = min(now, self.ttl_start + now - start)  # The ttl stands still during a read.

    def change(self, preconditions: Preconditions, apply: Callable[[Model, int], R], **record_fields: Any) -> R:
        """Call `apply` with the model and the session's next version, commit the result, and return its reply.

        If `apply` raises, it must have changed nothing. `record_fields` are set on the record in the same commit.
        """
        self._check_no_job(preconditions)
        with self._lock.for_writing:
            state = self._begin_change(preconditions)
            with self.persistence.prepare_to_save():
                reply = apply(state.model, self.version + 1)
                self._commit_change(state, preconditions, reply, job=None, **record_fields)
            return reply

    def check_repeat(self, preconditions: Preconditions) -> None:
        """Raise `AlreadyApplied` if this request has made its change before."""
        self.read(lambda _: self._state().idempotency.check(preconditions))

    def fork_model(self, preconditions: Preconditions) -> Model:
        def fork(model: Model) -> Model:
            preconditions.check_version(self.version)
            return model.fork()

        return self.read(fork)

    def _check_no_job(self, preconditions: Preconditions) -> None:
        """This check needs no lock, so a caller learns of a running job without waiting for it to pause."""
        if (job := self._job) and (state := self.persistence.state):
            state.idempotency.check(preconditions)
            raise ConflictError(f"job {quote(job.id)} is running; wait for it, or cancel it", code="job_running")

    def _begin_change(self, preconditions: Preconditions) -> SessionState:
        state = self._state()
        self._check_no_job(preconditions)
        state.idempotency.check(preconditions)
        preconditions.check_version(self.version)
        return state

    def _commit_change(self, state: SessionState, preconditions: Preconditions, reply: object, **fields: Any) -> None:
        self.mark_used()
        state.unsaved |= state.idempotency.add(preconditions, reply)
        record, steps = self.persistence.record, state.model.optimizer_state.steps
        self.persistence.commit(
            record._replace(version=record.version + 1, steps=steps, dtype=state.model.graph.dtype, **fields)
        )

    # Jobs

    def start_job(self, preconditions: Preconditions, request: JobRequest) -> BackgroundJob:
        self._check_no_job(preconditions)
        with self._lock.for_writing:
            state = self._begin_change(preconditions)
            job_id = new_id()
            self._tenant.jobs.acquire(job_id)
            try:
                solver = create_solver(state.model, request)
                info = JobInfo(
                    id=job_id, kind=request.kind, status="running", progress=solver.progress(), version=self.version + 1
                )
                if self.is_durable:  # A request can hold a whole dataset, so it is encoded only to be stored.
                    state.record_job_start(info, request)
                self._commit_change(state, preconditions, info, job=job_id)
            except BaseException:
                self._tenant.jobs.release(job_id)
                raise
            return self._run_job(info, solver)

    def stop_job(self, *, to_resume: bool) -> BackgroundJob | None:
        """Ask the running job to stop, and return it. With `to_resume`, it goes on when the session is next loaded."""
        if job := self._job:
            job.stop(to_resume=to_resume)
        return job

    def running_job(self, job_id: str) -> BackgroundJob | None:
        """Return this job if it is running. The call never blocks."""
        job = self._job
        return job if job and job.id == job_id else None

    def get_job(self, job_id: str) -> BackgroundJob:
        job_id = self._resolve_job_id(job_id)
        if job := self.running_job(job_id):
            return job
        with self._lock.for_reading:
            state = self._state()  # Loading may resume the job.
            return self.running_job(job_id) or BackgroundJob(state.ended_job(job_id))

    def list_jobs(self) -> list[JobInfo]:
        """Return the running job and the ended ones, the latest first."""
        with self._lock.for_reading:
            ended = self._state().ended_jobs()
            return [self._job.info, *ended] if self._job else ended

    def read_draws(self, job_id: str) -> Draws:
        job_id = self.get_job(job_id).id
        if self.running_job(job_id):
            raise ConflictError(f"job {quote(job_id)} has no draws to give until it ends", code="job_running")
        return self.read(lambda _: self._state().draws(job_id))

    def delete_draws(self, preconditions: Preconditions, job_id: str) -> Changed:
        job_id = self._resolve_job_id(job_id)

        def delete(_: Model, version: int) -> Changed:
            self._state().delete_draws(job_id)
            return Changed(version=version)

        return self.change(preconditions, delete)

    def _resolve_job_id(self, job_id: str) -> str:
        return jobs[0].id if job_id == LATEST_JOB and (jobs := self.list_jobs()) else job_id

    def _run_job(self, info: JobInfo, solver: Solver) -> BackgroundJob:
        job = BackgroundJob(info, self._tenant.call_context)
        job.start(solver, self)
        self._job = job
        if self._tenant.is_draining.is_set():
            job.stop(to_resume=True)
        return job

    # The `JobHost` methods, which the job's thread calls

    @contextmanager
    def job_write_lock(self) -> Iterator[None]:
        """The version rises by the number of steps taken, so that it means the same after a restart as before."""
        with self._lock.for_writing:
            model = self._state().model
            changes_before = model.optimizer_state.steps + model.assignments
            try:
                yield
            finally:
                steps = model.optimizer_state.steps
                version = self.version + steps + model.assignments - changes_before
                self.persistence.set_record(self.record._replace(version=version, steps=steps))

    def save_progress(self, info: JobInfo, get_state: Callable[[], SolverState]) -> int:
        """Saving needs no lock, because only the job's own thread can change the session while it runs."""
        state = self.persistence.state
        if not (state and self.is_durable):
            return 0
        state.record_job_progress(info, get_state())
        with suppress(StorageError):  # The store has logged the error, and a later save may succeed.
            self.persistence.save()
        return self.persistence.last_save_bytes

    def end_job(self, info: JobInfo, draws: Draws | None) -> JobInfo:
        with self._lock.for_writing:
            self.mark_used()
            try:
                if state := self.persistence.state:
                    state.record_job_end(info, draws)
                    self.persistence.commit(self.record._replace(job=None))
            except GradwireError as error:
                failure = {"status": "failed", "result": None, "error": Problem.of(error), "version": self.version}
                info = self._unsaved_job_end = info.model_copy(update=failure)
            finally:
                self._job = None
                self._tenant.jobs.release(info.id)
        return info

    # Loading, unloading and closing

    def load(self) -> None:
        """Bring the session into memory, which resumes its unfinished job."""
        with self._lock.for_reading:
            self._state()

    def unload(self) -> None:
        with self._lock.for_writing:
            if not self._job:
                self.persistence.unload()

    @contextmanager
    def close_for_deletion(self, preconditions: Preconditions) -> Iterator[None]:
        """Cancel the job and hold the lock while the block erases the session. It is closed if the block succeeds."""
        preconditions.check_version(self.version)
        if job := self.stop_job(to_resume=False):
            job.join()
        with self._lock.for_writing:
            self._check_open()
            if not job:  # Ending a job raises the version, which the caller could not have known.
                preconditions.check_version(self.version)
            yield
            self._is_closed = True
            self.persistence.discard_state()
        self.stop_job(to_resume=False)  # Another job may have started before the lock was taken.

    @contextmanager
    def close_for_transfer(self, preconditions: Preconditions) -> Iterator[None]:
        """Suspend the job and hold the lock while the block gives the session to another host.

        The session is closed if the block succeeds. Either way it is unloaded, and whoever loads it resumes the job.
        """
        if job := self.stop_job(to_resume=True):
            job.join()
        with self._lock.for_writing:
            self._check_open()
            if self._job not in (None, job):
                raise BusyError("a job has just begun")
            job_id = self.record.job
            try:
                preconditions.check_version(self.version)
                yield
                self._is_closed = True
            finally:
                if job:
                    self._tenant.jobs.release(job.id)
                self._job = None
                self.persistence.discard_state()
                self.persistence.set_record(self.record._replace(job=job_id))  # A failed commit clears the job.

    def _check_open(self) -> None:
        if self._is_closed:
            raise UnknownSessionError(f"session {quote(self.id)} was deleted")

    def _state(self) -> SessionState:
        """Return the state, loading it if need be. The caller holds the lock, perhaps as one of several readers."""
        if state := self.persistence.state:
            return state
        self._check_open()
        require_blocking()
        # What was stored must load even if the limits have been lowered since.
        with self._load_lock, self._tenant.call_context.derive(limits=UNLIMITED):
            return self.persistence.state or self.persistence.load(self._tenant.backend, self._resume_job)

    def _resume_job(self, state: SessionState) -> None:
        """Restart the job that was running when the state was saved, or record why it cannot go on."""
        if (unfinished := state.unfinished_job()) is None:
            return
        info = unfinished.info
        if self._unsaved_job_end and self._unsaved_job_end.id == info.id:
            info = self._unsaved_job_end
        else:
            try:
                request = parse_as(NewJob, unfinished.request).root
                solver = create_solver(state.model, request, unfinished.solver_state)
            except BusyError:
                raise
            except GradwireError as error:
                logger.warning("a job cannot go on: %s", error, extra={"job": info.id})
                info = info.model_copy(update={"status": "failed", "error": Problem.of(error)})
            else:
                self._tenant.jobs.add_resumed(info.id)
                self._run_job(info, solver)  # The job waits for the lock that this thread holds.
                return
        state.record_job_end(info)
        self.persistence.set_record(self.record._replace(job=None))
