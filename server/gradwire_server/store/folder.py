"""A data folder: its lock, its SQLite file, and that file's upkeep."""

import fcntl
import os
import sqlite3
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sqlalchemy import URL, create_engine, event

from gradwire_server.protocol.problems import StorageError

FILE = "gradwire.sqlite"
PAGE = 16 << 10  # writes a large tensor twice as fast as the default does
_GROWTH = 128 << 10


class Folder:
    """A commit is in the write-ahead log, and so survives the process. A checkpoint puts the log on the disk."""

    def __init__(self, path: Path, *, sync: bool) -> None:
        self.path, self.sync = path, sync
        self._copying = threading.Lock()  # SQLite does not wait for another checkpoint; it skips this one
        with ExitStack() as opened:
            try:
                path.mkdir(0o700, parents=True, exist_ok=True)
                lock = opened.enter_context((path / "lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which ends with the process, however that ends
                # Open to the end, since closing it would drop SQLite's own locks on the file.
                self._file = os.open(path / FILE, os.O_RDWR | os.O_CREAT, 0o600)
                opened.callback(os.close, self._file)
            except BlockingIOError:
                raise StorageError(f"another server is using the data folder {path}") from None
            except OSError as error:
                raise StorageError(f"cannot use {path} as the data folder: {error.strerror}") from None
            self._opened = opened.pop_all()
        self.engine = create_engine(
            URL.create("sqlite", database=str(path / FILE)),
            max_overflow=-1,
            hide_parameters=True,
            connect_args={"check_same_thread": False, "isolation_level": None},
        )
        event.listen(self.engine, "connect", self._configure)
        event.listen(self.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob(f"{FILE}*"))

    def make_room(self, cursor: sqlite3.Cursor) -> None:
        """Before a commit. If the log held pages for which the file has no room, not even a deletion could follow."""
        needed = cursor.execute("PRAGMA page_count").fetchone()[0] * self._page
        if hasattr(os, "posix_fallocate") and needed > (size := os.fstat(self._file).st_size):
            try:
                os.posix_fallocate(self._file, size, needed - size + _GROWTH)
            except OSError:
                os.ftruncate(self._file, size)
                raise

    def copy_log(self) -> None:
        """Most of a checkpoint's work, done while others write."""
        with closing(self.engine.raw_connection()) as connection, closing(connection.cursor()) as cursor:
            for _ in range(2):  # the second time, for what came during the first
                self._copied_log(cursor)

    def checkpoint(self, cursor: sqlite3.Cursor, kept_bytes: int) -> bool:
        """Whether all of the log was copied, which a long read can hold up."""
        cursor.execute(f"PRAGMA journal_size_limit = {kept_bytes}")
        if not self._copied_log(cursor):
            return False
        # The next write restarts the log, which waits for the disk. This one spares a caller that.
        cursor.execute("PRAGMA user_version = 0")
        return True

    def shrink(self, cursor: sqlite3.Cursor) -> bool:
        """Give some free pages back to the file system, and say whether more are left."""
        cursor.executescript("PRAGMA incremental_vacuum(500)")
        return bool(cursor.execute("PRAGMA freelist_count").fetchone()[0])

    def close(self) -> None:
        self.engine.dispose()
        self._opened.close()

    def _copied_log(self, cursor: Any) -> bool:
        with self._copying:
            [(busy, frames, copied)] = cursor.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return not busy and frames == copied

    def _configure(self, connection: sqlite3.Connection, _: Any) -> None:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.executescript(f"PRAGMA page_size = {PAGE}; PRAGMA auto_vacuum = INCREMENTAL")
        self._page: int = connection.execute("PRAGMA page_size").fetchone()[0]
        connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = {"FULL" if self.sync else "NORMAL"};
            PRAGMA fullfsync = ON;
            PRAGMA wal_autocheckpoint = 0;
            PRAGMA cache_size = -768;
            PRAGMA secure_delete = OFF;
            PRAGMA cell_size_check = ON;
        """)
