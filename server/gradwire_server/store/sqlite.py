"""The store in a data folder, on SQLite in write-ahead mode.

A commit appends to the write-ahead log without waiting for the disk, which is enough to survive a crash of the process.
To survive a power cut too, it must be flushed: a checkpoint syncs the log and copies it into the database file. A
background thread does that twice a second, so that callers need not wait. With `sync`, every commit waits instead.

Much of this module keeps deletions working on a full disk, since deleting sessions is how a user makes room.
"""

import errno
import functools
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, create_engine, event
from sqlalchemy.dialects.sqlite import insert

from gradwire_engine.core.context import WouldBlock, current_context
from gradwire_server.logs import logger
from gradwire_server.protocol.problems import StorageError
from gradwire_server.store.database import DISK_FULL, Cursor, SessionStore, TransactionBody
from gradwire_server.store.folder import RESERVE_BYTES, DataFolder
from gradwire_server.store.migrations import ensure_schema
from gradwire_server.store.repair import repair

PAGE_BYTES = 16 << 10  # a large tensor is written twice as fast as with the default page size
_FILE_GROWTH_BYTES = 128 << 10
_FLUSH_SECONDS = 0.5
_LONG_LOG_BYTES = 2 << 20  # past this, the log is restarted even though writers are busy
_MAX_UNFLUSHED_BYTES = 64 << 20  # past this, writers are outrunning the disk, and must flush for themselves
_MAX_BATCH = 512  # the pieces or pages that one statement frees
_MAX_REPAIR_ATTEMPTS = 100  # a disk that needs more is failing

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a quota, or a limit on a file's size, as a write that failed.
_DISK_FULL_SQLITE_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")
# These are the session's own pieces, and those of the shared arrays that no other session uses.
_DELETE_SOME_PIECES = """
    DELETE FROM pieces WHERE rowid IN (SELECT rowid FROM pieces WHERE tenant = :tenant AND session IN (
        SELECT :session UNION SELECT shared FROM shares WHERE tenant = :tenant AND session = :session
        EXCEPT SELECT shared FROM shares WHERE tenant = :tenant AND session != :session
    ) LIMIT :count)
"""


class SqliteStore(SessionStore):
    def __init__(self, path: Path, *, sync: bool) -> None:
        self._folder = DataFolder(path)
        self._sync = sync
        engine = create_engine(
            URL.create("sqlite", database=str(self._folder.database)),
            max_overflow=-1,
            hide_parameters=True,
            connect_args={"check_same_thread": False, "isolation_level": None},
        )
        event.listen(engine, "connect", self._configure_connection)
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        super().__init__(engine, insert)
        self._checkpoint_lock = threading.Lock()  # SQLite skips a checkpoint rather than wait for another to end
        self._unflushed_bytes = 0
        """An estimate of what the log has gained since the last flush. Adding to it asks for another flush."""
        self._repair_attempts = 0
        try:
            self.read(ensure_schema)
        except BaseException as error:
            engine.dispose()
            self._folder.close()
            if isinstance(error, StorageError) and error.code == "disk_full":
                error.detail = f"the disk of the data folder {path} is full; free 2 MiB on it, and start again"
            raise
        self._folder.pad_log()
        self._writer = engine.raw_connection()
        self._cursor: Cursor = self._writer.cursor()
        self._is_closing = threading.Event()
        self._flusher = threading.Thread(target=self._flush_periodically, name="gradwire-flush", daemon=True)
        self._flusher.start()

    def _configure_connection(self, connection: sqlite3.Connection, _: object) -> None:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:  # only a new file takes these settings
            connection.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL")
        self._page_bytes: int = connection.execute("PRAGMA page_size").fetchone()[0]
        connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = {"FULL" if self._sync else "NORMAL"};
            PRAGMA fullfsync = ON;
            PRAGMA wal_autocheckpoint = 0;
            PRAGMA cache_size = -768;
            PRAGMA secure_delete = OFF;
            PRAGMA cell_size_check = ON;
            PRAGMA temp_store = MEMORY;
        """)

    @property
    def size(self) -> int:
        return self._folder.size

    def close(self) -> None:
        self._is_closing.set()
        self._flusher.join()
        with self._write_lock:
            self.flush()
            self._cursor.close()
            self._writer.close()
            self.engine.dispose()
            self._folder.close()

    # Committing

    @contextmanager
    def nonblocking_write(self) -> Iterator[None]:
        if self._sync or self._unflushed_bytes > _MAX_UNFLUSHED_BYTES or not self._write_lock.acquire(blocking=False):
            raise WouldBlock
        try:
            yield
        finally:
            self._write_lock.release()

    def _begin(self) -> Cursor:
        return self._cursor.execute("BEGIN IMMEDIATE")

    def _commit(self, size: int) -> None:
        # The file grows before the commit. If the log held pages that the file had no room for, no checkpoint could
        # empty the log, and not even a deletion could follow.
        file_bytes = self._cursor.execute("PRAGMA page_count").fetchone()[0] * self._page_bytes
        self._grow_file(file_bytes)
        self._cursor.connection.commit()
        with suppress(OSError):
            self._grow_file(file_bytes)  # a checkpoint that ended in between has cut the file to its earlier size

        backlog = self._unflushed_bytes  # without this commit, since one large commit does not outrun the disk
        self._unflushed_bytes += size + 2 * PAGE_BYTES  # even the smallest commit writes two pages
        if backlog > _MAX_UNFLUSHED_BYTES and current_context().may_block:
            with suppress(sqlite3.Error):  # the next flush will meet the same error, and log it
                self._unflushed_bytes = 0 if self._checkpoint(_MAX_UNFLUSHED_BYTES) else PAGE_BYTES

    def _grow_file(self, needed: int) -> None:
        """Allocate disk space for the database file to hold `needed` bytes, where the system can."""
        descriptor = self._folder.descriptor
        if hasattr(os, "posix_fallocate") and needed > (size := os.fstat(descriptor).st_size):
            try:
                os.posix_fallocate(descriptor, size, needed - size + _FILE_GROWTH_BYTES)
            except OSError:
                os.ftruncate(descriptor, size)
                raise

    def _roll_back(self) -> None:
        self._writer.rollback()

    # Flushing

    def flush(self, kept_log_bytes: int = 2 * _LONG_LOG_BYTES) -> None:
        """Make every commit so far safe from a power cut, and cut the log's file to `kept_log_bytes`."""
        try:
            with self._write_lock:
                if self._unflushed_bytes:
                    self._unflushed_bytes = 0
                    if not self._checkpoint(kept_log_bytes):
                        self._unflushed_bytes = PAGE_BYTES  # so that the background thread tries again
        except sqlite3.Error as error:  # the commits are still in the log, so no caller needs to know
            logger.error("the store could not flush its log: %s", error)

    def _flush_periodically(self) -> None:
        while not self._is_closing.wait(_FLUSH_SECONDS):
            backlog = self._unflushed_bytes
            if not backlog:
                continue
            with suppress(*self._database_errors):  # a flush will meet the same error, and log it
                self._copy_log_unlocked()
            # The commits are safe now. A flush would also restart the log, but it makes writers wait, so it is done
            # only if they are idle or the log is long.
            if self._unflushed_bytes == backlog:
                self.flush()
            elif backlog > _LONG_LOG_BYTES:
                self.flush(kept_log_bytes=_MAX_UNFLUSHED_BYTES)  # writing over a file is quicker than extending one
                self._unflushed_bytes += PAGE_BYTES  # so that the file is cut once the writers are idle

    def _copy_log_unlocked(self) -> None:
        """Do most of a checkpoint's work on another connection, while writers go on."""
        with closing(self.engine.raw_connection()) as connection, closing(connection.cursor()) as cursor:
            self._copy_log(cursor)
            self._copy_log(cursor)  # for what was committed during the first pass

    def _copy_log(self, cursor: Cursor, mode: str = "PASSIVE") -> bool:
        """Copy the log into the database file. Return whether all of it was copied, which a long read can prevent."""
        with self._checkpoint_lock:
            [(is_busy, frames, copied_frames)] = cursor.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
        return not is_busy and frames == copied_frames

    def _checkpoint(self, kept_log_bytes: int, *, wait_for_readers: bool = False) -> bool:
        """Copy the log and restart it, and return whether that succeeded. The caller holds the write lock."""
        self._cursor.execute(f"PRAGMA journal_size_limit = {kept_log_bytes}")
        if not self._copy_log(self._cursor, "RESTART" if wait_for_readers else "PASSIVE"):
            return False
        # The first write after a checkpoint restarts the log, and waits for the disk. Make it here, not in a request.
        self._cursor.execute("PRAGMA user_version = 0")
        self._folder.pad_log()
        return True

    # Freeing space

    def commit_deletion(self, tenant: str, session: str, write: TransactionBody) -> None:
        """Commit a deletion, even on a full disk.

        If the commit does not fit in the log, empty the log and try again. If it still does not fit, first delete the
        session's pieces in batches. That last resort is not atomic: a crash in the middle leaves the session damaged.
        """

        def delete_pieces(count: int) -> bool:
            self._cursor.execute(_DELETE_SOME_PIECES, {"tenant": tenant, "session": session, "count": count})
            return bool(self._cursor.rowcount == count)

        with self._write_lock:
            try:
                return self.commit(write)
            except StorageError as error:
                if error.code != "disk_full":
                    raise
            self._empty_log()
            with suppress(StorageError):
                return self.commit(write)
            self._empty_log()
            try:
                for _ in self._run_in_batches(delete_pieces):
                    self._empty_log()
                return self.commit(write)
            except StorageError as error:
                error.detail = "the disk is full, and the session may be deleted only in part; delete it again"
                raise

    def reclaim_space(self) -> None:
        """Shrink the database file in batches, between which others may write."""

        def release_pages(count: int) -> bool:
            self._cursor.executescript(f"PRAGMA incremental_vacuum({count})")
            return bool(self._cursor.execute("PRAGMA freelist_count").fetchone()[0])

        with suppress(StorageError):  # the error has been logged, and the next deletion continues the work
            for _ in self._run_in_batches(release_pages):
                self._unflushed_bytes += PAGE_BYTES
                self.flush(kept_log_bytes=RESERVE_BYTES)

    def _run_in_batches(self, run_batch: Callable[[int], bool]) -> Iterator[None]:
        """Call `run_batch(size)` while it reports more to do, and yield after each. Halve a size that fills the log."""
        size = _MAX_BATCH
        has_more = True
        while has_more:
            try:
                with self._write_lock:
                    has_more = self._retry(functools.partial(run_batch, size))
            except StorageError as error:
                if error.code != "disk_full" or size == 1:
                    raise
                size //= 2
                self._empty_log()
            else:
                yield

    def _empty_log(self) -> None:
        """Give the next transaction all of the log's space. Readers that hold the log get a few seconds to finish."""
        with self._write_lock:
            if not self._retry(lambda: self._checkpoint(RESERVE_BYTES, wait_for_readers=True)):
                raise StorageError(f"{DISK_FULL}; a long read, such as a backup, holds its log", code="disk_full")

    # Recovering from errors

    def _recover(self, error: BaseException) -> None:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            self._repair()
        elif name in _DISK_FULL_SQLITE_ERRORS or getattr(error, "errno", None) in _DISK_FULL_ERRNOS:
            self._unflushed_bytes += PAGE_BYTES  # so that a flush cuts the log, which the failed write may have grown
            raise StorageError(DISK_FULL, code="disk_full") from None
        else:
            super()._recover(error)

    def _repair(self) -> None:
        with self._write_lock:
            try:
                self._repair_attempts += 1
                if self._repair_attempts > _MAX_REPAIR_ATTEMPTS:
                    raise sqlite3.DatabaseError("the damage returns after every repair")
                if repair(self._folder.database):
                    self.repair_count += 1
                    self._unflushed_bytes += PAGE_BYTES
                    logger.warning("the store is repaired; the damaged file is kept beside it")
            except (sqlite3.Error, OSError) as error:
                detail = f"the server's store is damaged: {error}; restore a backup"
                raise StorageError(detail, code="damaged") from None
