"""A tenant opens, finds and deletes its own sessions. Nothing here can reach another tenant's."""

import bisect
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from gradwire_engine.core.errors import quote
from gradwire_engine.model.model import Model
from gradwire_server.logs import logger
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import (
    ConflictError,
    NotFoundError,
    QuotaError,
    StorageError,
    UnknownSessionError,
)
from gradwire_server.sessions.context import TenantContext
from gradwire_server.sessions.descriptions import describe_session, summarize_record
from gradwire_server.sessions.persistence import SessionPersistence, document_changes
from gradwire_server.sessions.preconditions import IdempotencyCache, Preconditions
from gradwire_server.sessions.publications import PublicationIndex
from gradwire_server.sessions.session import Session
from gradwire_server.store.arrays import ArrayStore
from gradwire_server.store.database import Transaction, TransactionBody
from gradwire_server.store.schema import SessionRecord

R = TypeVar("R")

_NO_SESSION = ""
"""The id under which the tenant stores its own idempotency cache, for the requests that open and delete sessions."""


class Tenant:
    def __init__(self, context: TenantContext, stored: Iterable[SessionRecord]) -> None:
        self.name, self.context = context.name, context
        self._sessions = {record.id: self._stored_session(record) for record in stored}
        self._lock = threading.Lock()
        self._array_store, self._idempotency = self._load_idempotency_cache()
        self.publications = PublicationIndex(self._records_with_publications)

    def __getitem__(self, session_id: str) -> Session:
        return self.find(session_id, keep_alive=True)

    def find(self, session_id: str, *, keep_alive: bool) -> Session:
        try:
            session = self._sessions[session_id]
        except KeyError:
            raise UnknownSessionError(f"there is no session {quote(session_id)}") from None
        session.mark_used(keep_alive=keep_alive)
        return session

    def sessions(self) -> list[Session]:
        return list(self._sessions.values())

    def page(self, after: str, limit: int, search: str | None) -> m.SessionPage:
        """Return up to `limit` sessions whose ids contain `search` and come after `after`, in order."""
        ids = sorted(key for key in self._ids() if (search or "").lower() in key.lower())
        start = bisect.bisect(ids, after)
        shown = ids[start : start + limit]
        found = self._summaries(shown)
        page = m.SessionPage(
            sessions=[found[key] for key in shown if key in found], next=shown[-1] if start + limit < len(ids) else None
        )
        if search is None:
            return page
        previous = None if start == 0 else ids[start - limit - 1] if start > limit else ""
        return page.model_copy(update={"total": len(ids), "offset": start, "previous": previous})

    def open(
        self, preconditions: Preconditions, options: m.SessionOptions, build_model: Callable[[], Model]
    ) -> m.SessionInfo:
        # Building can be slow, so it runs without the lock, and the checks come both before and after it.
        session_id = options.id or m.new_id()
        with self._lock:
            self._check_can_open(preconditions, session_id)
        model = build_model()
        model.backend = self.context.backend
        ttl = options.ttl or self.context.settings.session_ttl
        owner = self._choose_owner(session_id, model) if options.durable else None
        steps = model.optimizer_state.steps
        record = SessionRecord(
            self.name, session_id, 1, steps, model.graph.dtype, ttl, owner=owner, created=time.time()
        )
        store = self.context.store if options.durable else None
        session = Session(self.context, SessionPersistence(store, record, model))
        reply = describe_session(session)
        with self._lock:
            self._check_can_open(preconditions, session_id)
            self._commit(preconditions, reply, store.commit if store else None, session.persistence.write)
            self._add(session)
        return reply

    def delete(self, preconditions: Preconditions, session_id: str) -> None:
        with self._lock:
            self._idempotency.check(preconditions)
        try:
            self._delete(preconditions, session_id)
        except NotFoundError:
            with self._lock:
                self._idempotency.check(preconditions)  # A concurrent retry of this request may just have deleted it.
            raise

    def remove(self, session: Session, preconditions: Preconditions) -> None:
        """Delete a session that this process holds."""
        with session.close_for_deletion(preconditions), self._lock:
            self._erase(preconditions, session.persistence)
            del self._sessions[session.id]
        if store := session.persistence.store:
            store.reclaim_space()
        if session.record.models:
            self.publications.refresh()

    # A cluster's hosts override these methods, since some of the tenant's sessions are on other hosts.

    def run_at_owner(self, session_id: str, work: Callable[["Tenant"], R]) -> R:
        """Call `work` with this tenant, in the process that holds the session."""
        return work(self)

    def _records_with_publications(self) -> list[SessionRecord]:
        return [session.record for session in self.sessions() if session.record.models]

    def _ids(self) -> set[str]:
        return set(self._sessions)

    def _summaries(self, ids: Sequence[str]) -> dict[str, m.SessionSummary]:
        """Leave out any session that has just been deleted."""
        return {x.id: summarize_record(x.record, x.is_durable) for x in map(self._sessions.get, ids) if x}

    def _exists(self, session_id: str) -> bool:
        return session_id in self._sessions

    def _count_sessions(self) -> int:
        return len(self._sessions)

    def _choose_owner(self, session_id: str, model: Model) -> str | None:
        return None

    def _add(self, session: Session) -> None:
        self._sessions[session.id] = session

    def _delete(self, preconditions: Preconditions, session_id: str) -> None:
        self.remove(self[session_id], preconditions)

    # Checking and storing

    def _stored_session(self, record: SessionRecord) -> Session:
        return Session(self.context, SessionPersistence(self.context.store, record))

    def _check_can_open(self, preconditions: Preconditions, session_id: str) -> None:
        self._idempotency.check(preconditions)
        if self._exists(session_id):
            raise ConflictError(f"there is a session {quote(session_id)} already", code="session_exists")
        if (count := self._count_sessions()) >= self.context.settings.max_sessions:
            detail = f"you have {count:,} sessions, which is the limit; delete some"
            raise QuotaError(detail, code="too_many_sessions").after(300)

    def _erase(self, preconditions: Preconditions, persistence: SessionPersistence) -> None:
        store = persistence.store
        commit = functools.partial(store.commit_deletion, self.name, persistence.record.id) if store else None
        try:
            self._commit(preconditions, None, commit, persistence.erase)
        except StorageError as error:
            if not commit or error.code != "disk_full":
                raise
            # The failed attempt may have removed stored arrays, so no later change may be saved as a patch on them.
            persistence.discard_state()
            # Deleting is how a user frees a full disk, so try again without storing the idempotency key.
            commit(persistence.erase)
            self._idempotency.add(preconditions, None)

    def _commit(
        self,
        preconditions: Preconditions,
        reply: object,
        commit: Callable[[TransactionBody], None] | None,
        write: TransactionBody,
    ) -> None:
        """Remember the reply. For a durable session, `commit` it in one transaction with what `write` adds."""
        documents = self._idempotency.add(preconditions, reply)
        if not (commit and (array_store := self._array_store)):
            return

        def write_with_reply(transaction: Transaction) -> None:
            write(transaction)
            if documents:
                unsaved = self._idempotency.documents() if array_store.needs_full_write else documents
                array_store.write(transaction, document_changes(unsaved))

        try:
            commit(write_with_reply)
        except BaseException:
            self._idempotency.discard(preconditions)
            raise

    def _load_idempotency_cache(self) -> tuple[ArrayStore | None, IdempotencyCache]:
        if (store := self.context.store) is None:
            return None, IdempotencyCache()
        try:
            array_store = ArrayStore(store, self.name, _NO_SESSION)
            return array_store, IdempotencyCache(array.data for array in array_store.read().values())
        except StorageError as error:
            if error.code != "damaged":
                raise
            logger.error("a tenant's idempotency keys are damaged, and are dropped", extra={"tenant": self.name})
            array_store = ArrayStore(store, self.name, _NO_SESSION)
            with suppress(StorageError):
                store.commit(array_store.erase)
            return array_store, IdempotencyCache()
