"""A tenant as one host sees it: the host holds some of its sessions, and finds the others in the store."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from sqlalchemy import select

from gradwire_engine.model.model import Model
from gradwire_server.cluster.directory import HostDirectory, Moved
from gradwire_server.cluster.placement import REGISTRY
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import UnknownSessionError
from gradwire_server.sessions.context import JobQuota, TenantContext
from gradwire_server.sessions.descriptions import summarize_record
from gradwire_server.sessions.preconditions import UNCONDITIONAL, Preconditions
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.store.schema import SessionRecord, sessions

R = TypeVar("R")


class ClusterTenant(Tenant):
    """A tenant whose sessions are divided among hosts.

    The `owner` column of a session's record names its host, and only that host may change the column. A session with no
    owner belongs to the registry.
    """

    def __init__(
        self, context: TenantContext, stored: Iterable[SessionRecord], host: str, directory: HostDirectory
    ) -> None:
        assert context.store is not None
        self._store = context.store
        self._host = host
        self._directory = directory
        jobs = JobQuota(context.settings.max_jobs, self._count_remote_jobs)
        super().__init__(replace(context, jobs=jobs), stored)

    def claim(self, session_id: str) -> str | None:
        """Return the host that owns a session, and take the session up if the store assigns it to this host.

        For a session that does not exist, the registry returns None, and any other host returns the registry.
        """
        with self._lock:
            if session_id not in self._sessions:
                record = self._read_record(session_id)
                owner = (record and record.owner) or REGISTRY
                if owner != self._host:
                    return owner
                if record is None:
                    return None
                self._sessions[session_id] = self._stored_session(record)
        return self._host

    def adopt(self, session_id: str) -> None:
        """Claim a session without waiting for a call, so that its job resumes and its time to live runs."""
        self.claim(session_id)
        if (session := self._sessions.get(session_id)) and session.record.job:
            session.load()

    def hand_over(self, session: Session, owner: str, preconditions: Preconditions = UNCONDITIONAL) -> None:
        """Move a session to another host. The commit makes the move; the message only tells the host sooner."""
        with session.close_for_transfer(preconditions), self._lock:
            session.persistence.commit(session.record._replace(owner=owner))
            del self._sessions[session.id]
        self._directory.get_or_start(owner).adopt.remote(self.name, session.id)

    def run_at_owner(self, session_id: str, work: Callable[[Tenant], R]) -> R:
        while True:
            if host := self._remote_owner(session_id):
                reply = self._directory.run_on(host, self.name, session_id, work)
                if isinstance(reply, Moved):
                    continue
                return reply
            try:
                return work(self)
            except UnknownSessionError:
                if self.claim(session_id) is None:  # otherwise the session has just moved, so try again
                    raise

    def _records_with_publications(self) -> list[SessionRecord]:
        own = {record.id: record for record in super()._records_with_publications()}
        stored = self._store.records(sessions.c.tenant == self.name, sessions.c.models.is_not(None))
        return list(({record.id: record for record in stored} | own).values())

    def _ids(self) -> set[str]:
        query = select(sessions.c.id).where(sessions.c.tenant == self.name)
        return super()._ids().union(self._store.read(lambda connection: connection.scalars(query).all()))

    def _summaries(self, ids: Sequence[str]) -> dict[str, m.SessionSummary]:
        stored = self._store.records(sessions.c.tenant == self.name, sessions.c.id.in_(ids))
        return {record.id: summarize_record(record, durable=True) for record in stored} | super()._summaries(ids)

    def _exists(self, session_id: str) -> bool:
        return super()._exists(session_id) or self._read_record(session_id) is not None

    def _count_sessions(self) -> int:
        stored = self._store.count(sessions.c.tenant == self.name)
        return stored + sum(not session.is_durable for session in self.sessions())

    def _choose_owner(self, session_id: str, model: Model) -> str | None:
        return self._directory.placement.choose_owner(self.name, session_id, model.nbytes)

    def _add(self, session: Session) -> None:
        if owner := session.record.owner:
            self._directory.get_or_start(owner).adopt.remote(self.name, session.id)
        else:
            super()._add(session)

    def _delete(self, preconditions: Preconditions, session_id: str) -> None:
        """Move the session to the registry first, so that one transaction deletes it and saves the idempotency key."""
        while True:
            if self._remote_owner(session_id):
                hand_over = functools.partial(_hand_over_for_deletion, session_id, preconditions)
                preconditions = preconditions.with_version(self.run_at_owner(session_id, hand_over))
                self.claim(session_id)
            try:
                return super()._delete(preconditions, session_id)
            except UnknownSessionError:
                if self._read_record(session_id) is None:  # otherwise the session has just moved, so try again
                    raise

    def _remote_owner(self, session_id: str) -> str | None:
        """Return the session's owner if that is another host."""
        owner = self.claim(session_id)
        return None if owner == self._host else owner

    def _count_remote_jobs(self) -> int:
        is_remote = sessions.c.owner != self._host
        return self._store.count(sessions.c.tenant == self.name, sessions.c.job.is_not(None), is_remote)

    def _read_record(self, session_id: str) -> SessionRecord | None:
        if not re.fullmatch(m.SESSION_ID, session_id):
            return None
        return next(iter(self._store.records(sessions.c.tenant == self.name, sessions.c.id == session_id)), None)


def as_cluster_tenant(tenant: Tenant) -> ClusterTenant:
    """Narrow the type of one of a host's tenants."""
    assert isinstance(tenant, ClusterTenant)
    return tenant


def _hand_over_for_deletion(session_id: str, preconditions: Preconditions, tenant: Tenant) -> int:
    """Stop a session's job and move it to the registry. Return its version, which stopping the job may have raised."""
    session = tenant[session_id]
    preconditions.check_version(session.version)
    if job := session.stop_job(to_resume=False):
        job.join()
    as_cluster_tenant(tenant).hand_over(session, REGISTRY, UNCONDITIONAL if job else preconditions)
    return session.version
