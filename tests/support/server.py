"""Servers to test: `gradwire serve` as a process of its own, or one on a thread of this process."""

import contextlib
import hashlib
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from gradwire_server.serving import PrivateServer
from gradwire_server.settings import Settings

COMMAND = str(Path(sys.executable).with_name("gradwire"))


_PORTS = iter(random.SystemRandom().sample(range(20_000, 30_000), 10_000))


def free_port():
    """Below the range from which the system hands ports out, so that it stays free until it is used."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


class Stores:
    postgres = None

    @classmethod
    def settings(cls, folder):
        """A database in the folder's place, if the tests are run so."""
        if cls.postgres and folder:
            return {"database": cls.postgres.database(hashlib.sha1(bytes(folder)).hexdigest())}
        return {}


class Process:
    """It can be ended and started again, on the same port and folder."""

    def __init__(self, folder, command=COMMAND, **settings):
        port = free_port()
        self.url, self.data, self.log = f"http://127.0.0.1:{port}", folder / "data", folder / "log"
        self._command = [command, "serve", "--port", str(port), "--data", str(self.data)]
        settings = Stores.settings(self.data) | settings
        self._environment = os.environ | {f"GRADWIRE_{name.upper()}": str(value) for name, value in settings.items()}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._environment, stdout=log)
        with httpx.Client(trust_env=False) as http:
            while True:
                assert self.process.poll() is None, "the server ended before it was ready"
                with contextlib.suppress(httpx.TransportError):
                    return http.get(f"{self.url}/healthz").raise_for_status()
                time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Calls:
    """JSON calls under one path."""

    def __init__(self, http, path=""):
        self.http, self.path = http, path

    def send(self, method, route="", headers=None, /, **body):
        return self.http.request(method, self.path + route, json=body or None, headers=headers)

    def __call__(self, method, route="", headers=None, /, **body):
        reply = self.send(method, route, headers, **body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def refusal(self, status, method, route="", headers=None, /, **body):
        """The problem document. The call must have changed nothing."""
        before = self.send("GET", "/tensors").content
        problem = refused(self.send(method, route, headers, **body), status)
        assert self.send("GET", "/tensors").content == before
        return problem

    def at(self, session_id):
        return Calls(self.http, f"/v1/sessions/{session_id}")

    def session(self, nodes, optimizer=None, **options):
        session = self.at(self("POST", "/v1/sessions", nodes=nodes, **options)["id"])
        if optimizer:
            session("PUT", "/optimizer", **optimizer)
        return session

    def checkpoint(self):
        return self.send("GET", "/checkpoint").raise_for_status().content

    def gauge(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))


def refused(reply, status):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json"), reply.text
    return reply.json()


@contextlib.contextmanager
def serving(data=None, **settings):
    """Calls to a server in this process, with its `url` and its `service`."""
    server = PrivateServer(Settings(data=data, linger=0, **Stores.settings(data) | settings))
    try:
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http:
            api = Calls(http)
            api.url, api.service = server.url, server.dispatcher.service
            yield api
    finally:
        server.stop()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come to pass"
        time.sleep(0.02)
    return result
