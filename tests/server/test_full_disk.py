"""The server's behaviour when its data folder is on a small file system that is really full."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest

from support.graphs import CLIMB, COUNTER, node
from support.server import COMMAND, ApiClient, ServerProcess, assert_problem

pytestmark = pytest.mark.sqlite


def weights(*sizes):
    return [node(f"w{k}", "parameter", shape=[size], init={"kind": "normal"}) for k, size in enumerate(sizes)]


class Disk:
    """A tmpfs in a private mount namespace. Servers enter the namespace, and the test reaches it through /proc."""

    def __init__(self, holder, folder):
        self.root = Path(f"/proc/{holder}/root{folder}/data")
        self.command = folder / "gradwire"
        enter = f"nsenter --target {holder} --user --mount --preserve-credentials"
        self.command.write_text(f'#!/bin/sh\nexec {enter} {COMMAND} "$@"\n')
        self.command.chmod(0o700)

    @property
    def free(self):
        status = os.statvfs(self.root)
        return status.f_bavail * status.f_frsize

    def fill(self):
        with contextlib.suppress(OSError), (self.root / "other").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    @contextlib.contextmanager
    def kept_full(self):
        """Keep the disk full during the block, as would a runaway program that takes each byte that comes free."""

        def keep_filling():
            while not is_over.wait(0.001):
                self.fill()

        is_over = threading.Event()
        self.fill()
        thread = threading.Thread(target=keep_filling)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


@pytest.fixture
def disk(tmp_path):
    if sys.platform != "linux":
        pytest.skip("only Linux has mount namespaces")
    (tmp_path / "data").mkdir()
    script = f"mount -t tmpfs -o size=40m tmpfs {tmp_path}/data && echo mounted && exec cat"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(f"exec unshare --map-root-user --mount sh -c '{script}'", shell=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"this user cannot mount a tmpfs: {holder.stderr.read().decode().strip()}")
        yield Disk(holder.pid, tmp_path)


def test_deleting_makes_room_on_a_full_disk_again_and_again(disk, tmp_path):
    def delete(name):
        key = {"Idempotency-Key": secrets.token_hex(100)}
        api.at(name)("DELETE", "", key)
        api.at(name)("DELETE", "", key)
        assert_problem(api.at(name).send("GET"), 404)

    def stop():
        server.process.terminate()
        server.process.wait()

    with ServerProcess(tmp_path, disk.command) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        api = ApiClient(http)
        for seed, name in enumerate(("running", "stopped", "killed")):  # Equal weights would be stored only once.
            api.session(weights(250_000), id=name, seed=seed)
        tiny = [api("POST", "/v1/sessions", nodes=[])["id"] for _ in range(80)]
        # These two sessions are interleaved over so many pages that the log cannot hold the deletion of one.
        scattered, kept = (api.session([*COUNTER, *weights(1000)], CLIMB, id=name) for name in ("scattered", "kept"))
        for _ in range(150):
            for session in (scattered, kept):
                session("POST", "/step", {"Idempotency-Key": secrets.token_hex()}, loss="loss", outputs=["w0"])
        expected = kept.checkpoint()

        for name, end in {"stopped": stop, "killed": server.kill, "running": None}.items():
            if end:
                disk.fill()
                end()
                disk.fill()
                server.start()
            disk.fill()
            reply = api.send("POST", "/v1/sessions", nodes=weights(2_000_000))
            assert assert_problem(reply, 503)["code"] == "disk_full"
            disk.fill()
            delete(name)
            assert disk.free > 1_900_000
        with disk.kept_full():
            for name in [*tiny, "scattered"]:
                delete(name)
        assert kept.checkpoint() == expected
        kept("DELETE")
        assert api.session(weights(20_000))("GET")["version"] == 1


def test_a_start_with_no_room_at_all_says_that_the_disk_is_full(disk, tmp_path):
    shutil.copy(Path(__file__).with_name("formats") / "1/gradwire.sqlite", disk.root)  # a backup brings no reserve
    disk.fill()
    ended = subprocess.run(
        [disk.command, "serve", "--port=0", f"--data={tmp_path}/data"], capture_output=True, text=True
    )
    assert ended.returncode == 2
    assert f"the disk of the data folder {tmp_path}/data is full" in ended.stderr
