"""Rebuilds a corrupt SQLite file from the rows that can still be read, so that only the sessions hit are lost."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import orjson
from sqlalchemy import URL, Table, create_engine

from gradwire_server.store.arrays import piece_checksum, shared_origin
from gradwire_server.store.schema import FORMAT, MANIFEST, SessionRecord, format_version, metadata, sessions, shares

_READ_ERRORS = (sqlite3.DatabaseError, ValueError, TypeError, MemoryError)  # a corrupt row can hold anything


def repair(file: Path) -> bool:
    """Rebuild the file if it is corrupt, and return whether it was. A copy of the corrupt file is kept beside it.

    The result replaces the file's contents through SQLite's backup API, so other connections see all of it or none.
    """
    scratch = file.with_name("rebuilt.sqlite")
    with closing(sqlite3.connect(file)) as damaged:
        with suppress(sqlite3.DatabaseError):
            if damaged.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]:
                return False  # another thread met the damage first, and has repaired it
        damaged.execute("PRAGMA writable_schema = ON")  # lets SQLite open a file that was cut short
        _check_format(damaged)
        try:
            with closing(_create_file(scratch)) as copy:
                damaged.backup(copy)
            scratch.rename(file.with_name(f"damaged-{time.time_ns() // 10**6}.sqlite"))
            with closing(_create_empty_like(damaged, scratch)) as rebuilt:
                _copy_readable_rows(damaged, rebuilt)
                rebuilt.backup(damaged)
        finally:
            scratch.unlink(missing_ok=True)
    return True


def _check_format(damaged: sqlite3.Connection) -> None:
    """Raise unless the file has this release's format, since a rebuild would lose what another format holds."""
    tables = {name for (name,) in damaged.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")}
    versions = {version for (version,) in _readable_rows(damaged, format_version) if str(version).isdecimal()}
    if tables != metadata.tables.keys() or versions - {FORMAT}:
        raise sqlite3.DatabaseError("its tables are not this release's")


def _copy_readable_rows(damaged: sqlite3.Connection, rebuilt: sqlite3.Connection) -> None:
    _insert_if_absent(rebuilt, format_version, [FORMAT])
    for table in metadata.tables.values():
        if table not in (format_version, sessions, shares):
            for row in _readable_rows(damaged, table):
                _insert_if_absent(rebuilt, table, row)
    # A manifest repeats its session's record, and has a checksum. So it takes precedence over the `sessions` table.
    query = "SELECT number, label, data, checksum FROM pieces WHERE name = ?"
    for number, label, data, checksum in rebuilt.execute(query, [MANIFEST]).fetchall():
        with suppress(*_READ_ERRORS):
            if checksum == piece_checksum(MANIFEST, number, label, data):
                _piece_count, record = orjson.loads(data)
                if record:
                    _insert_if_absent(rebuilt, sessions, SessionRecord(*record))  # An older one has fewer fields.
    # If a share were lost, its array would be deleted along with the last of the other sessions that use it.
    query = "SELECT tenant, session, name, label FROM pieces WHERE number = 0 AND length(data) = 0"
    for *key, label in rebuilt.execute(query).fetchall():
        with suppress(*_READ_ERRORS, AttributeError):
            if shared := shared_origin(label):
                _insert_if_absent(rebuilt, shares, [*key, shared])
    for row in _readable_rows(damaged, sessions):
        _insert_if_absent(rebuilt, sessions, row)
    rebuilt.commit()


def _create_file(path: Path) -> sqlite3.Connection:
    path.unlink(missing_ok=True)
    path.touch(0o600)
    return sqlite3.connect(path)


def _create_empty_like(damaged: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    [(page_size,)] = damaged.execute("PRAGMA page_size").fetchall()
    empty = _create_file(path)
    empty.executescript(f"PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF")
    metadata.create_all(create_engine(URL.create("sqlite"), creator=lambda: empty))
    return empty


def _insert_if_absent(connection: sqlite3.Connection, table: Table, row: Sequence[Any]) -> None:
    connection.execute(f"INSERT OR IGNORE INTO {table.name} VALUES ({', '.join('?' * len(table.c))})", row)


def _readable_rows(damaged: sqlite3.Connection, table: Table) -> Iterator[tuple[Any, ...]]:
    """Yield the rows that can be reached. A scan stops at a corrupt page, so scan table and index from both ends."""
    row_ids = set[int]()
    for columns in (["rowid"], table.primary_key.columns.keys()):
        for direction in ("ASC", "DESC"):
            order = ", ".join(f"{column} {direction}" for column in columns)
            with suppress(*_READ_ERRORS):
                for (row_id,) in damaged.execute(f"SELECT rowid FROM {table.name} ORDER BY {order}"):
                    row_ids.add(row_id)
    for row_id in sorted(row_ids):
        with suppress(*_READ_ERRORS):
            yield from damaged.execute(f"SELECT * FROM {table.name} WHERE rowid = ?", [row_id]).fetchall()
