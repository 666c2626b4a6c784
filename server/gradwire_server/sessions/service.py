"""The service holds a process's tenants, and maintains their sessions in the background.

One thread resumes the jobs that were running when the server stopped. Another expires and unloads idle sessions.
"""

import gc
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from sqlalchemy import ColumnElement, true

from gradwire_engine.compiler.program import drop_idle_workspaces
from gradwire_engine.core.context import WouldBlock
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.memory import trim_heap
from gradwire_engine.model.model import Backend
from gradwire_engine.runtime.thread_pool import ThreadPool
from gradwire_server.logs import logger
from gradwire_server.protocol.problems import StorageError
from gradwire_server.sessions.context import JobQuota, TenantContext
from gradwire_server.sessions.preconditions import UNCONDITIONAL
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.settings import KEYLESS_TENANT, Settings
from gradwire_server.store.database import SessionStore
from gradwire_server.store.schema import SessionRecord

_SWEEP_SECONDS = 1
_SWEEPS_PER_TRIM = 10


class Service:
    def __init__(
        self,
        settings: Settings,
        store: SessionStore | None,
        is_owned: ColumnElement[bool] | None = None,
        backend: Backend | None = None,
        create_tenant: Callable[[TenantContext, list[SessionRecord]], Tenant] = Tenant,
    ) -> None:
        """A cluster's host passes `is_owned`, which selects its own sessions. By default, all stored ones are."""
        self.settings, self.store = settings, store
        self.backend = backend or Backend(ThreadPool(settings.threads))
        self.context = settings.new_context()
        self.is_draining = threading.Event()
        stored = store.records(true() if is_owned is None else is_owned) if store else []
        self.tenants = {
            name: create_tenant(
                self._tenant_context(name),
                [record for record in stored if record.tenant == name],
            )
            for name in set(settings.tenants_by_key.values()) or [KEYLESS_TENANT]
        }
        for name in {record.tenant for record in stored} - self.tenants.keys():
            logger.warning("the store has sessions of a tenant with no key; they are kept", extra={"tenant": name})
        self._threads = [
            threading.Thread(target=work, name="gradwire-maintenance", daemon=True)
            for work in (self._resume_jobs, self._maintain)
        ]

    def sessions(self) -> Iterator[tuple[Tenant, Session]]:
        return ((tenant, session) for tenant in self.tenants.values() for session in tenant.sessions())

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def drain(self) -> None:
        """Suspend every job, now and from now on, so that callers who wait for one get their replies."""
        self.is_draining.set()
        for _, session in self.sessions():
            session.stop_job(to_resume=True)

    def close(self) -> None:
        self.drain()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        for _, session in self.sessions():
            if job := session.stop_job(to_resume=True):
                job.join()
            with suppress(GradwireError):
                session.unload()
        if self.store:
            self.store.close()

    def _tenant_context(self, name: str) -> TenantContext:
        call_context, jobs = self.context.derive(tenant=name), JobQuota(self.settings.max_jobs)
        return TenantContext(name, self.settings, call_context, self.backend, self.store, self.is_draining, jobs)

    def _resume_jobs(self) -> None:
        for tenant, session in self.sessions():
            if session.record.job and not self.is_draining.is_set():
                try:
                    with tenant.context.call_context.derive():
                        session.load()
                except GradwireError as error:
                    logger.error("a job waits for its session's next use: %s", error, extra={"session": session.id})

    def _maintain(self) -> None:
        for count in itertools.count(1):
            if self.is_draining.wait(_SWEEP_SECONDS):
                return
            try:
                self._sweep()
                if count % _SWEEPS_PER_TRIM == 0:
                    trim_heap()
                    if self.store:
                        self.store.heartbeat()
            except StorageError:
                pass  # The store has logged the error.
            except Exception:
                logger.exception("background maintenance failed")

    def _sweep(self) -> None:
        is_memory_short = self.context.budget.poll_shortage()
        max_idle_seconds = _SWEEP_SECONDS if is_memory_short else self.settings.idle_seconds
        for tenant, session in self.sessions():
            # A non-blocking context skips a session whose lock is held.
            with suppress(WouldBlock, GradwireError), self.context.derive(may_block=False):
                self._sweep_session(tenant, session, max_idle_seconds)
        if is_memory_short:
            drop_idle_workspaces()
            gc.collect()  # A graph whose building failed halfway holds its values in reference cycles.

    def _sweep_session(self, tenant: Tenant, session: Session, max_idle_seconds: float) -> None:
        now, ttl = time.monotonic(), session.record.ttl
        session.tapes.expire()
        if ttl and now - session.ttl_start > ttl and not session.record.job:
            tenant.remove(session, UNCONDITIONAL)
            logger.info("a session expired", extra={"tenant": tenant.name, "session": session.id})
        elif (now - session.last_used > max_idle_seconds and session.is_loaded) or session.persistence.needs_full_write:
            session.unload()
