"""Keeps one session whole: its turns, its version, its job, and its passage between memory and the store."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from gradwire_engine.core.allowance import Allowance, Limits, take_time
from gradwire_engine.core.errors import BusyError, GradwireError, quote
from gradwire_engine.core.validation import read
from gradwire_engine.model.model import Model
from gradwire_engine.solvers.base import Bookmark, Solver
from gradwire_server.protocol.messages import JobInfo, JobRequest, NewJob
from gradwire_server.protocol.problems import ConflictError, NotFoundError, Problem, StorageError
from gradwire_server.sessions.contents import KEPT_JOBS, Contents
from gradwire_server.sessions.grounds import Grounds
from gradwire_server.sessions.ids import new_id
from gradwire_server.sessions.jobs import Job, solver_for
from gradwire_server.sessions.terms import Terms
from gradwire_server.sessions.turns import Turns
from gradwire_server.store.database import Transaction
from gradwire_server.store.schema import Listing
from gradwire_server.store.shelf import Shelf

R = TypeVar("R")

logger = logging.getLogger("gradwire")

_UNBOUNDED = Limits(2**62, 2**62, 2**62)  # what was stored opens, even if the limits have been lowered since


class Keeper:
    """The store has the last word: if a change cannot be saved, memory is dropped, and the next call loads it anew."""

    def __init__(self, grounds: Grounds, listing: Listing, durable: bool, model: Model | None = None) -> None:
        """Without a model, the session is in the store."""
        self._grounds, self._store = grounds, grounds.store if durable else None
        self.listing = self._saved = listing
        self.used = time.monotonic()
        self._contents = Contents(model, self._shelf()) if model else None
        self._turns, self._loading = Turns(), threading.Lock()
        self._job: Job | None = None
        self._unsaved_end: JobInfo | None = None
        self._is_closed = False

    @property
    def version(self) -> int:
        return self.listing.version

    @property
    def is_durable(self) -> bool:
        return self._store is not None

    @property
    def is_in_memory(self) -> bool:
        return self._contents is not None

    # Calls

    def read(self, call: Callable[[Model], R]) -> R:
        with self._turns.reading:
            try:
                return call((self._contents or self._load()).model)
            finally:
                self.used = time.monotonic()

    def change(self, terms: Terms, call: Callable[[Model, int], R]) -> R:
        """`call` gets the new version. If it raises a refusal, it has changed nothing."""
        with self._turns.changing:
            contents = self._ready_to_change(terms)
            with contents.ready_to_save():
                reply = call(contents.model, self.version + 1)
                self._commit(contents, terms, reply, job=None)
            return reply

    def start_job(self, terms: Terms, request: JobRequest) -> Job:
        with self._turns.changing:
            contents = self._ready_to_change(terms)
            self._grounds.admit_job(job := new_id())
            try:
                solver = solver_for(contents.model, request)
                progress, version = solver.progress(), self.version + 1
                info = JobInfo(id=job, kind=request.kind, status="running", progress=progress, version=version)
                contents.note_running(request=request, info=info)
                self._commit(contents, terms, info, job)
            except BaseException:
                self._grounds.jobs.discard(job)
                raise
            return self._run(info, solver)

    def job(self, job_id: str) -> Job:
        if (job := self._job) and job.id == job_id:
            return job
        with self._turns.reading:
            contents = self._contents or self._load()
            if (job := self._job) and job.id == job_id:
                return job
            if job_id not in contents.ended_jobs:
                detail = f"there is no job {quote(job_id)}; a session keeps its latest {KEPT_JOBS}"
                raise NotFoundError(detail, code="unknown_job")
            return Job(contents.ended_jobs[job_id])

    # Beginning and ending

    def save(self, transaction: Transaction) -> None:
        assert self._contents is not None
        listing = self.listing
        self._contents.save(transaction, listing)
        transaction.afterwards.append(lambda: setattr(self, "_saved", listing))

    def unload(self) -> None:
        with self._turns.changing:
            if self._store and self.listing == self._saved and not self._job:
                self._contents = None

    def stop_job(self, *, to_resume: bool) -> Job | None:
        if job := self._job:
            job.stop(to_resume=to_resume)
        return job

    @contextmanager
    def closing(self, terms: Terms) -> Iterator[None]:
        """The session is over if the block, which should `erase` it, succeeds."""
        terms.check(self.version)
        if job := self.stop_job(to_resume=False):
            job.join()
        with self._turns.changing:
            self._check_open()
            if not job:
                terms.check(self.version)
            yield
            self._is_closed, self._contents = True, None
        self.stop_job(to_resume=False)  # one that began in between

    def erase(self, transaction: Transaction) -> None:
        if shelf := self._shelf():
            shelf.erase(transaction)
            transaction.run("drop_listing", [self.listing._asdict()])
            transaction.afterwards.append(lambda: setattr(self, "_is_closed", True))

    # What a job needs

    @contextmanager
    def job_turn(self) -> Iterator[None]:
        """The version counts steps, so that it means the same after a restart as before."""
        with self._turns.changing:
            self._check_open()
            assert self._contents is not None
            descent = self._contents.model.descent
            try:
                yield
            except BaseException:
                self._advance(descent.steps, least=0)
                raise
            self._advance(descent.steps, least=1)

    def save_progress(self, info: JobInfo, bookmark: Callable[[], Bookmark]) -> int:
        """It takes no turn, since only the job's own thread changes the session now."""
        if not (self._store and (contents := self._contents)):
            return 0
        contents.note_running(info=info, bookmark=bookmark())
        with suppress(StorageError), self._store.transaction() as transaction:  # logged; a later save may succeed
            if not self._is_closed:
                self.save(transaction)
        return contents.latest_bytes

    def end_job(self, info: JobInfo) -> JobInfo:
        with self._turns.changing:
            self.used = time.monotonic()
            try:
                if contents := self._contents:
                    contents.note_ended(info)
                    self._store_or_drop(self.listing._replace(job=None))
            except StorageError as error:
                ending = {"status": "failed", "result": None, "error": Problem.of(error), "version": self.version}
                info = self._unsaved_end = info.model_copy(update=ending)
            finally:
                self._job = None
                self._grounds.jobs.discard(info.id)
        return info

    def _advance(self, steps: int, least: int) -> None:
        version = self.version + max(steps - self.listing.steps, least)
        self.listing = self.listing._replace(version=version, steps=steps)

    def _run(self, info: JobInfo, solver: Solver) -> Job:
        job = Job(info)
        job.start(solver, self)
        self._job = job
        if self._grounds.is_draining.is_set():
            job.stop(to_resume=True)
        return job

    # Between memory and the store

    def _shelf(self) -> Shelf | None:
        return Shelf(self._store, self.listing.tenant, self.listing.id) if self._store else None

    def _check_open(self) -> None:
        if self._is_closed:
            raise NotFoundError(f"session {quote(self.listing.id)} was deleted", code="unknown_session")

    def _ready_to_change(self, terms: Terms) -> Contents:
        contents = self._contents or self._load()
        contents.receipts.refuse_repeat(terms)
        if self._job:
            raise ConflictError(f"job {quote(self._job.id)} is running; wait for it, or cancel it", code="job_running")
        terms.check(self.version)
        return contents

    def _commit(self, contents: Contents, terms: Terms, reply: object, job: str | None) -> None:
        tenant, session, version, _, dtype, ttl, _ = self.listing
        self.used = time.monotonic()
        listing = Listing(tenant, session, version + 1, contents.model.descent.steps, dtype, ttl, job)
        self._store_or_drop(listing, lambda: contents.include(contents.receipts.add(terms, reply)))

    def _store_or_drop(self, listing: Listing, prepare: Callable[[], object] = tuple) -> None:
        self.listing = listing
        try:
            prepare()
            if self._store:
                with self._store.transaction() as transaction:
                    self.save(transaction)
        except BaseException:
            if self._store:
                self.listing, self._contents = self._saved._replace(job=None), None
            raise

    def _load(self) -> Contents:
        """Within a turn."""
        self._check_open()
        take_time()
        with self._loading:
            if self._contents is None:
                shelf = self._shelf()
                assert shelf is not None
                with Allowance(_UNBOUNDED):
                    contents = Contents.loaded(shelf, self._grounds.team)
                    resumed = self._resumed(contents) if contents.unfinished else None
                if resumed:  # its first turn comes after the one that this is in
                    self._grounds.jobs.add(resumed[0].id)
                    self._run(*resumed)
                self._contents = contents
            return self._contents

    def _resumed(self, contents: Contents) -> tuple[JobInfo, Solver] | None:
        stored, contents.unfinished = contents.unfinished, {}
        info = JobInfo.read(stored["info"])
        if self._unsaved_end and self._unsaved_end.id == info.id:
            info = self._unsaved_end
        else:
            try:
                return info, solver_for(contents.model, read(NewJob, stored["request"]).root, stored.get("bookmark"))
            except BusyError:
                raise
            except GradwireError as error:
                logger.warning("a job cannot go on: %s", error, extra={"job": info.id})
                info = info.model_copy(update={"status": "failed", "error": Problem.of(error)})
        contents.note_ended(info)
        self.listing = self.listing._replace(job=None)
        return None
