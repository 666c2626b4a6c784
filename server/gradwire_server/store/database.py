"""Transactions and queries that work alike on SQLite and PostgreSQL. One thread writes at a time, and many may read."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import ClauseElement, ColumnElement, Connection, Engine, Row, Table, bindparam, func, select
from sqlalchemy.exc import DBAPIError

from gradwire_engine.core.context import WouldBlock
from gradwire_server.logs import logger
from gradwire_server.protocol.problems import StorageError
from gradwire_server.store.schema import PieceRow, SessionRecord, pieces, sessions, shares

R = TypeVar("R")
Cursor: TypeAlias = Any
"""A cursor of either database's driver."""
DialectInsert: TypeAlias = Callable[[Table], Any]
"""A dialect's own `insert`, which unlike the generic one supports ON CONFLICT."""

DISK_FULL = "the server's disk is full or takes no writes, so nothing was changed"


class _Statements(NamedTuple):
    """The SQL of every kind of write, compiled once for the database in use."""

    put_record: str
    delete_record: str
    put_piece: str
    truncate_array: str
    delete_pieces: str
    put_share: str
    delete_share: str
    list_shares: str
    count_equal_pieces: str
    count_shares: str


def _compile_statements(engine: Engine, insert: DialectInsert) -> _Statements:
    def sql(statement: ClauseElement) -> str:
        return str(statement.compile(engine))

    def upsert(table: Table) -> str:
        statement = insert(table)
        values = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
        return sql(statement.on_conflict_do_update(index_elements=table.primary_key.columns, set_=values))

    def matching(table: Table, *keys: str) -> list[ColumnElement[bool]]:
        return [table.c[key] == bindparam(key) for key in keys]

    def delete(table: Table, keys: list[str], *conditions: ColumnElement[bool]) -> str:
        return sql(table.delete().where(*matching(table, *keys), *conditions))

    return _Statements(
        put_record=upsert(sessions),
        delete_record=delete(sessions, ["tenant", "id"]),
        put_piece=upsert(pieces),
        truncate_array=delete(pieces, ["tenant", "session", "name"], pieces.c.number >= bindparam("number")),
        delete_pieces=delete(pieces, ["tenant", "session"]),
        put_share=upsert(shares),
        delete_share=delete(shares, ["tenant", "session", "name"]),
        list_shares=sql(select(shares.c.name, shares.c.shared).where(*matching(shares, "tenant", "session"))),
        count_equal_pieces=sql(select(func.count()).where(*matching(pieces, *pieces.c.keys()))),
        count_shares=sql(select(func.count()).where(*matching(shares, "tenant", "shared"))),
    )


class Transaction:
    """The writes of one commit. They go straight to the driver, since SQLAlchemy would double a small step's cost."""

    def __init__(self, cursor: Cursor, statements: _Statements) -> None:
        self._cursor, self._statements = cursor, statements
        self.size = 0
        """The number of bytes of pieces written so far."""
        self.on_commit: list[Callable[[], object]] = []
        """Functions to call once the transaction is committed."""

    def put_record(self, record: SessionRecord) -> None:
        self._cursor.execute(self._statements.put_record, record)

    def delete_record(self, tenant: str, session: str) -> None:
        self._cursor.execute(self._statements.delete_record, (tenant, session))

    def put_pieces(self, rows: Sequence[PieceRow]) -> None:
        self._cursor.executemany(self._statements.put_piece, rows)
        for row in rows:
            self.size += len(row[-1])

    def truncate_array(self, tenant: str, session: str, name: str, count: int) -> None:
        """Delete all but the first `count` pieces of an array."""
        self._cursor.execute(self._statements.truncate_array, (tenant, session, name, count))

    def delete_pieces(self, tenant: str, session: str) -> None:
        self._cursor.execute(self._statements.delete_pieces, (tenant, session))

    def has_piece(self, row: PieceRow) -> bool:
        return bool(self._cursor.execute(self._statements.count_equal_pieces, row).fetchone()[0])

    def list_shares(self, tenant: str, session: str) -> dict[str, str]:
        return dict(self._cursor.execute(self._statements.list_shares, (tenant, session)).fetchall())

    def put_share(self, tenant: str, session: str, name: str, shared: str) -> None:
        self._cursor.execute(self._statements.put_share, (tenant, session, name, shared))

    def change_shares(self, tenant: str, session: str, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        """Replace some of a session's shares, and delete the shared arrays that no session uses any more.

        Each shared array has a row of no session, which is written first. That locks the array until the commit, so no
        other host of a cluster can delete it as this one begins to use it.
        """
        for shared in sorted({*old.values(), *new.values()}):
            self.put_share(tenant, "", shared, "")
        for name in old:
            self._cursor.execute(self._statements.delete_share, (tenant, session, name))
        for name, shared in new.items():
            self.put_share(tenant, session, name, shared)
        for shared in set(old.values()):
            if not self._cursor.execute(self._statements.count_shares, (tenant, shared)).fetchone()[0]:
                self.delete_pieces(tenant, shared)
                self._cursor.execute(self._statements.delete_share, (tenant, "", shared))


TransactionBody: TypeAlias = Callable[[Transaction], None]


class SessionStore:
    """The database that holds a server's sessions. Its subclasses are `SqliteStore` and `PostgresStore`."""

    def __init__(self, engine: Engine, insert: DialectInsert) -> None:
        self.engine = engine
        self._write_lock = threading.RLock()
        self._statements = _compile_statements(engine, insert)
        self._database_errors = (DBAPIError, engine.dialect.loaded_dbapi.Error, OSError)
        self.repair_count = 0
        """How often the database has been rebuilt since it was opened. Any repair may have dropped pieces."""

    def commit(self, write: TransactionBody) -> None:
        """Run `write` in a transaction, and commit it. After a transient failure, `write` is called again."""

        def attempt() -> None:
            transaction = Transaction(self._begin(), self._statements)
            try:
                write(transaction)
                self._commit(transaction.size)
                for callback in transaction.on_commit:
                    callback()
            except BaseException:
                self._roll_back()
                raise
            finally:
                # Some callbacks refer to the transaction, and that cycle would keep the session's arrays alive.
                transaction.on_commit.clear()

        with self._write_lock:
            self._retry(attempt)

    def read(self, reader: Callable[[Connection], R]) -> R:
        """Run `reader` in a transaction, and return its result. After a transient failure, it is called again."""

        def attempt() -> R:
            with self.engine.begin() as connection:
                return reader(connection)

        return self._retry(attempt)

    def records(self, *conditions: ColumnElement[bool]) -> list[SessionRecord]:
        """Return the records of the sessions that meet all of the conditions."""
        query = sessions.select().where(*conditions)
        return self.read(lambda connection: [SessionRecord(*row) for row in connection.execute(query)])

    def count(self, *conditions: ColumnElement[bool]) -> int:
        """Return the number of sessions that meet all of the conditions."""
        query = select(func.count()).select_from(sessions).where(*conditions)
        return self.read(lambda connection: connection.execute(query).scalar_one())

    def read_pieces(self, tenant: str, session: str, consume: Callable[[Iterator[Row[Any]]], R]) -> R:
        """Stream a session's pieces to `consume`, sorted by name and number, and return its result."""
        query = (
            select(*pieces.c["name", "number", "label", "checksum", "data"])
            .where(pieces.c.tenant == tenant, pieces.c.session == session)
            .order_by(pieces.c.name, pieces.c.number)
            .execution_options(yield_per=16)
        )

        def reader(connection: Connection) -> R:
            with connection.execute(query) as rows:
                return consume(iter(rows))

        return self.read(reader)

    def _retry(self, attempt: Callable[[], R]) -> R:
        """Call `attempt` until it succeeds, or until `_recover` gives up."""
        while True:
            try:
                return attempt()
            except self._database_errors as error:
                cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
                logger.error("the store failed: %s", cause)
                self._recover(cause)

    # A subclass may override these.

    def nonblocking_write(self) -> AbstractContextManager[None]:
        """Return a context in which a small commit waits for neither a lock nor the disk, or raise `WouldBlock`."""
        raise WouldBlock

    def commit_deletion(self, tenant: str, session: str, write: TransactionBody) -> None:
        """Commit a `write` that deletes this session's pieces. A subclass may try harder, since this frees space."""
        self.commit(write)

    def reclaim_space(self) -> None:
        """Give the space of deleted sessions back to the file system."""

    def heartbeat(self) -> None:
        """Do periodic maintenance. The service calls this every few seconds."""

    def stop_retrying(self) -> None:
        """Stop waiting for an unreachable database, now and later, so that the server can shut down."""

    def _recover(self, error: BaseException) -> None:
        """Return if another attempt may succeed. Otherwise raise the error that the caller should see."""
        raise StorageError(f"the server could not use its store, so nothing was changed: {error}") from None

    # A subclass must define these.

    @property
    def size(self) -> int:
        """The store's size in bytes. Reading it does not block."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _begin(self) -> Cursor:
        """Begin a transaction on the connection that is kept for writing, and return its cursor."""
        raise NotImplementedError

    def _commit(self, size: int) -> None:
        """Commit the open transaction, which wrote `size` bytes of pieces."""
        raise NotImplementedError

    def _roll_back(self) -> None:
        raise NotImplementedError
