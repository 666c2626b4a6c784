"""Transactions on the tables. One thread writes at a time, and any number read."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeAlias, TypeVar

from sqlalchemy import ClauseElement, Row, Table, bindparam, select
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import DBAPIError

from gradwire_engine.core.allowance import TooSlow, current_allowance
from gradwire_server.protocol.problems import RepairedError, StorageError
from gradwire_server.store.folder import PAGE, Folder
from gradwire_server.store.migrations import prepare
from gradwire_server.store.schema import Listing, pieces, sessions

R = TypeVar("R")
Verb: TypeAlias = Literal["put_listing", "drop_listing", "put_piece", "drop_pieces_from", "drop_all_pieces"]

logger = logging.getLogger("gradwire")

_FLUSH_SECONDS = 0.5
_LOG_BYTES = 2 << 20
_MOST_UNFLUSHED = 64 << 20  # past this, writers outrun the disk, and flush for themselves
_ERRORS = (sqlite3.Error, DBAPIError, OSError)


def _upsert(table: Table) -> ClauseElement:
    statement = insert(table)
    others = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=table.primary_key.columns, set_=others)


def _matching(table: Table, *names: str) -> list[Any]:
    return [table.c[name] == bindparam(name) for name in names]


_STATEMENTS: dict[Verb, ClauseElement] = {
    "put_listing": _upsert(sessions),
    "drop_listing": sessions.delete().where(*_matching(sessions, "tenant", "id")),
    "put_piece": _upsert(pieces),
    "drop_pieces_from": pieces.delete().where(
        *_matching(pieces, "tenant", "session", "name"), pieces.c.number >= bindparam("number")
    ),
    "drop_all_pieces": pieces.delete().where(*_matching(pieces, "tenant", "session")),
}


def after_any_repair(use: Callable[[], R]) -> R:
    try:
        return use()
    except RepairedError:
        return use()


class Transaction:
    """Statements go straight to the driver, since SQLAlchemy's own path would double what a small step pays."""

    def __init__(self, cursor: sqlite3.Cursor, statements: Mapping[Verb, str]) -> None:
        self._cursor, self._statements = cursor, statements
        self.size = 0
        self.afterwards: list[Callable[[], object]] = []
        """Called once it is committed."""

    def run(self, verb: Verb, rows: Sequence[tuple[Any, ...]], size: int = 0) -> None:
        """A row has the values of its table's first columns, in their order. `size` is that of all their data."""
        if rows:
            self._cursor.executemany(self._statements[verb], rows)
            self.size += size


class Store:
    def __init__(self, folder: Folder) -> None:
        self.folder, engine = folder, folder.engine
        self._lock, self._unflushed = threading.RLock(), 0
        try:
            self.listings = after_any_repair(self._opened)
            """As they were when the store was opened."""
        except BaseException:
            folder.close()
            raise
        self._statements = {verb: str(statement.compile(engine)) for verb, statement in _STATEMENTS.items()}
        self._writer = engine.raw_connection()
        self._cursor: Any = self._writer.cursor()
        self._is_closing = threading.Event()
        self._flusher = threading.Thread(target=self._keep_flushing, name="gradwire-flush", daemon=True)
        self._flusher.start()

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """For a caller in a hurry: a small transaction within the block will wait for neither a lock nor the disk."""
        if self.folder.sync or self._unflushed > _MOST_UNFLUSHED or not self._lock.acquire(blocking=False):
            raise TooSlow
        try:
            yield
        finally:
            self._lock.release()

    def commit(self, write: Callable[[Transaction], None]) -> None:
        """All that `write` does, or nothing. It may be called twice."""
        after_any_repair(lambda: self._commit(write))

    def _commit(self, write: Callable[[Transaction], None]) -> None:
        with self._lock:
            transaction = Transaction(self._cursor, self._statements)
            try:
                self._cursor.execute("BEGIN IMMEDIATE")
                write(transaction)
                self.folder.make_room(self._cursor)
                self._writer.commit()
                for call in transaction.afterwards:
                    call()
            except BaseException as error:
                self._writer.rollback()
                raise self._explained(error) if isinstance(error, _ERRORS) else error from None
            finally:
                transaction.afterwards.clear()  # they hold the session's arrays, and some hold the transaction
            self._unflushed += transaction.size + 2 * PAGE  # the least that a commit writes
            if self._unflushed > _MOST_UNFLUSHED and not current_allowance().hurried:
                self.flush()

    def pieces_of(self, tenant: str, session: str) -> Iterator[Row[Any]]:
        query = select(*pieces.c["name", "number", "label", "checksum", "data"]).where(
            pieces.c.tenant == tenant, pieces.c.session == session
        )
        try:
            with self.folder.engine.connect() as connection:
                yield from connection.execute(query.order_by(pieces.c.name, pieces.c.number))
        except (*_ERRORS, TypeError) as error:  # damage can give a column another type
            raise self._explained(error) from None

    def flush(self, kept_log_bytes: int = 2 * _LOG_BYTES) -> None:
        """Put all that is committed where a power cut cannot take it."""
        with self._upkeep():
            if self._unflushed:
                self._unflushed = 0
                if not self.folder.checkpoint(self._cursor, kept_log_bytes):
                    self._unflushed = PAGE  # so that the next round tries again

    def shrink(self) -> None:
        """Give back the space of what was deleted, in steps between which others may write."""
        more = True
        while more:
            more = False
            with self._upkeep():
                more = self.folder.shrink(self._cursor)
                self._unflushed += PAGE
                self.flush(kept_log_bytes=1 << 19)  # a full disk must still have room to log a deletion

    def close(self) -> None:
        self._is_closing.set()
        self._flusher.join()
        with self._lock:
            self.flush()
            self._cursor.close()
            self._writer.close()
            self.folder.close()

    def _opened(self) -> list[Listing]:
        try:
            with self.folder.engine.begin() as connection:
                prepare(connection)
                return [Listing(*row) for row in connection.execute(sessions.select())]
        except _ERRORS as error:
            raise self._explained(error) from None

    def _explained(self, error: BaseException) -> StorageError:
        logger.error("the store failed: %s", error.orig if isinstance(error, DBAPIError) else error)
        with self._lock:
            self._unflushed += PAGE  # a repair writes
            return self.folder.answer_to(error)

    def _keep_flushing(self) -> None:
        while not self._is_closing.wait(_FLUSH_SECONDS):
            if before := self._unflushed:
                with suppress(*_ERRORS):  # a flush will meet it again, and log it
                    self.folder.copy_log()
                # That has made it all safe. A flush also lets the log start over, but writers wait for it.
                if self._unflushed == before:
                    self.flush()
                elif before > _LOG_BYTES:
                    self.flush(kept_log_bytes=_MOST_UNFLUSHED)  # to write over a file is quicker than to extend one
                    self._unflushed += PAGE  # so that it is cut once writers rest

    @contextmanager
    def _upkeep(self) -> Iterator[None]:
        """What is committed stays so if this fails."""
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            self._explained(error)
