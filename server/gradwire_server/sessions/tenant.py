"""One tenant's sessions. Nothing here can reach another's."""

from typing import TypeVar
import heapq
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from gradwire_engine.core.errors import quote
from gradwire_engine.model.model import Model
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import ConflictError, NotFoundError, QuotaError, StorageError
from gradwire_server.sessions.grounds import Grounds
from gradwire_server.sessions.ids import new_id
from gradwire_server.sessions.keeper import Keeper
from gradwire_server.sessions.publishing import Catalogue
from gradwire_server.sessions.receipts import Receipts
from gradwire_server.sessions.residence import Residence
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.tapes import Tapes
from gradwire_server.sessions.terms import Terms
from gradwire_server.store.database import Transaction
from gradwire_server.store.schema import Listing
from gradwire_server.store.shelf import Shelf

R = TypeVar("R")

logger = logging.getLogger("gradwire")

_OWN_SHELF = ""  # no session's id; it holds the receipts for opening and deleting sessions


class Tenant:
    def __init__(self, grounds: Grounds, stored: Iterable[Listing]) -> None:
        self.grounds, self.name, self.team = grounds, grounds.tenant, grounds.team
        self._sessions = {listing.id: self._session(Residence(grounds, listing, durable=True)) for listing in stored}
        self._lock = threading.Lock()
        self._shelf, self._receipts = self._stored_receipts()
        self.models = Catalogue(self.listings)

    def __getitem__(self, session_id: str) -> Session:
        try:
            session = self._sessions[session_id]
        except KeyError:
            raise NotFoundError(f"there is no session {quote(session_id)}", code="unknown_session") from None
        session.keeper.used = time.monotonic()
        return session

    def sessions(self) -> list[Session]:
        return list(self._sessions.values())

    def listings(self) -> list[Listing]:
        return [session.keeper.listing for session in self.sessions()]

    def visit(self, session_id: str, work: Callable[[Session], R]) -> R:
        """For a call that concerns both the tenant and a session, which on a cluster may be in different places."""
        return work(self[session_id])

    def page(self, after: str, limit: int) -> m.SessionPage:
        """Sessions in the order of their ids."""
        sessions = self._sessions.copy()
        ids = heapq.nsmallest(limit + 1, (key for key in sessions if key > after))
        following = ids[limit - 1] if len(ids) > limit else None
        return m.SessionPage(sessions=[sessions[key].summary() for key in ids[:limit]], next=following)

    def open(self, terms: Terms, options: m.SessionOptions, make: Callable[[], Model]) -> m.SessionInfo:
        session_id = options.id or new_id()
        with self._lock:
            self._check_new(terms, session_id)
        model, ttl = make(), options.ttl or self.grounds.settings.session_ttl
        listing = Listing(self.name, session_id, 1, model.descent.steps, model.graph.dtype, ttl)
        session = self._session(Residence(self.grounds, listing, options.durable, model))
        reply = session.describe()
        with self._lock:
            self._check_new(terms, session_id)
            self._commit(terms, reply, session.keeper, session.keeper.residence.save)
            self._sessions[session_id] = session
        return reply

    def delete(self, terms: Terms, session_id: str) -> None:
        with self._lock:
            self._receipts.refuse_repeat(terms)
        try:
            self.remove(self[session_id], terms)
        except NotFoundError:
            with self._lock:
                self._receipts.refuse_repeat(terms)  # a twin of this request may just have won
            raise

    def remove(self, session: Session, terms: Terms) -> None:
        store = session.keeper.residence.store
        with session.keeper.closing(terms), self._lock:
            if store:
                store.flush()  # so that the log has room, even on a full disk
            self._commit(terms, None, session.keeper, session.keeper.residence.erase)
            del self._sessions[session.id]
        if session.keeper.listing.models:
            self.models.refresh()
        if store:
            store.shrink()

    def _session(self, residence: Residence) -> Session:
        return Session(
            Keeper(self.grounds, residence),
            Tapes(self.grounds.settings.max_session, self.grounds.settings.tape_seconds),
        )

    def _check_new(self, terms: Terms, session_id: str) -> None:
        self._receipts.refuse_repeat(terms)
        if session_id in self._sessions:
            raise ConflictError(f"there is a session {quote(session_id)} already", code="session_exists")
        if len(self._sessions) >= self.grounds.settings.max_sessions:
            detail = f"you have {len(self._sessions):,} sessions, which is the limit; delete some"
            raise QuotaError(detail, code="too_many_sessions").after(300)

    def _commit(self, terms: Terms, reply: object, keeper: Keeper, write: Callable[[Transaction], None]) -> None:
        receipts = self._receipts.add(terms, reply)
        if (shelf := self._shelf) and keeper.is_durable:

            def with_receipts(transaction: Transaction) -> None:
                write(transaction)
                if receipts:
                    shelf.write(transaction, self._receipts.all() if shelf.is_in_doubt else receipts)

            try:
                shelf.store.commit(with_receipts)
            except BaseException:
                self._receipts.withdraw(terms)
                raise

    def _stored_receipts(self) -> tuple[Shelf | None, Receipts]:
        if (store := self.grounds.store) is None:
            return None, Receipts({})
        try:
            shelf = Shelf(store, self.name, _OWN_SHELF)
            return shelf, Receipts(shelf.read())
        except StorageError as error:
            if error.code != "damaged":
                raise
            logger.error("a tenant's receipts are damaged, and are dropped", extra={"tenant": self.name})
            shelf = Shelf(store, self.name, _OWN_SHELF)
            with suppress(StorageError):
                store.commit(shelf.erase)
            return shelf, Receipts({})
