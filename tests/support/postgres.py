"""A PostgreSQL server as a process, on loopback."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from support.server import eventually, free_port

PASSWORD = "not-a-secret"
_HOLD_COMMITS = """
    SELECT pg_advisory_lock(1);
    CREATE FUNCTION held() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER held AFTER UPDATE ON sessions INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION held()
"""


class Postgres:
    def __enter__(self):
        self.port, self._folder = free_port(), Path(tempfile.mkdtemp())
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._bin = Path(
            max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None) or shutil.which("initdb")
        ).parent
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        command = [
            self._bin / "initdb",
            "--no-sync",
            "-U",
            "gradwire",
            "-A",
            "scram-sha-256",
            "--pwfile",
            "password",
            "data",
        ]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)
        self.start()
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = None
        while True:
            if self.process is None or self.process.poll() is not None:  # its killed processes may take a moment to go
                self.process = subprocess.Popen(command, cwd=self._folder, user=self._user, stderr=subprocess.DEVNULL)
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
                return
            time.sleep(0.1)

    def kill(self):
        kill_tree(self.process)

    def database(self, name):
        """Its URL. It is made if it is not there."""
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            if not connection.execute("SELECT 1 FROM pg_database WHERE datname = %s", [name]).fetchone():
                connection.execute(f'CREATE DATABASE "{name}"')
        return self._url(name)

    def _url(self, name):
        return f"postgresql://gradwire:{PASSWORD}@127.0.0.1:{self.port}/{name}"


@contextlib.contextmanager
def commit_under_way(database, start):
    """The change that `start` sets off is held in its commit until the block ends. It gives what `start` gave."""
    with contextlib.closing(psycopg.connect(database, autocommit=True)) as connection:
        connection.execute(_HOLD_COMMITS)
        started = start()
        eventually(lambda: connection.execute("SELECT 1 FROM pg_locks WHERE NOT granted AND objid = 1").fetchone())
        yield started


def kill_tree(process):
    """A process that was started here, with all that it has started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
