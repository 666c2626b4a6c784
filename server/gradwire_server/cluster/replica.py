"""A replica of the API. It keeps nothing but a guess at each session's host."""

import asyncio
import functools
import logging
import math
import os
import pickle
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import ray
from cachetools import LRUCache
from pydantic import SecretStr
from ray.exceptions import RayError

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.model.snapshot import release
from gradwire_server.cluster.host import ACTOR, session_of
from gradwire_server.cluster.hosts import NAMESPACE, PATIENCE_SECONDS, Hosts, Interrupted, Moved
from gradwire_server.cluster.placing import REGISTRY
from gradwire_server.logs import logger
from gradwire_server.protocol.codecs import File
from gradwire_server.protocol.messages import Encoding, JobInfo
from gradwire_server.protocol.problems import Problem
from gradwire_server.routes.call import SMALL_BODY, Call
from gradwire_server.routes.dispatch import Dispatcher
from gradwire_server.routes.endpoints.jobs import read_job
from gradwire_server.routes.local import FROM_SERVICE
from gradwire_server.routes.offloading import UNWATCHED_SECONDS, caller_left
from gradwire_server.settings import Settings
from gradwire_server.store.postgres import PostgresStore

R = TypeVar("R")


_PASSED_HEADERS = (b"idempotency-key", b"retry-age", b"if-match", b"host")
_PAUSE_SECONDS = 0.25


class Replica(Dispatcher):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        PostgresStore.check(settings.database.get_secret_value())
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(settings.ray, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.WARNING)
        except (ConnectionError, RayError, RuntimeError, ValueError) as error:
            raise GradwireError(
                f"cannot join Ray at {settings.ray}; is this machine one of its nodes? Ray says: {error}"
            ) from None
        self._for_hosts = _for_hosts(settings)
        self._hosts, self._guesses = Hosts(self._for_hosts, ACTOR), LRUCache[tuple[str, str], str](100_000)
        while not self._are_hosts_current():
            self._retire_outdated_hosts()

    def close(self) -> None:
        super().close()
        ray.shutdown()

    async def answer(self, call: Call, encode: Callable[[object, Encoding], R]) -> R:
        if FROM_SERVICE.keys().isdisjoint(call.endpoint.needs):
            return await super().answer(call, encode)
        query = call.options()
        until = time.monotonic() + (wait := getattr(query, "wait", 0))
        sent = (
            _portable(call) if call.size <= SMALL_BODY else await self._offload(call, lambda: ray.put(_portable(call)))
        )
        reply = await self._watched(call, asyncio.ensure_future(self._forwarded(call, sent)), wait)
        if isinstance(reply, Problem):
            raise reply.error()
        if (
            isinstance(reply, JobInfo)
            and reply.status == "running"
            and (left := until - time.monotonic()) > _PAUSE_SECONDS
        ):
            await asyncio.sleep(_PAUSE_SECONDS)  # it was suspended, to go on at another host
            following = call._replace(path={**call.path, "job": reply.id})
            reply = await self._asked(following, read_job, wait=left - _PAUSE_SECONDS) or reply
        return await asyncio.to_thread(encode, reply, query)

    async def _watched(self, call: Call, reply: asyncio.Future[R], wait: float) -> R:
        watches: list[asyncio.Future[Any]] = [reply]
        try:
            await asyncio.wait(watches, timeout=UNWATCHED_SECONDS)
            if not reply.done():
                watches.append(asyncio.ensure_future(call.gone()))
                seconds = wait + self.settings.max_call_seconds + PATIENCE_SECONDS
                if not (await asyncio.wait(watches, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0]:
                    raise Interrupted
            if not reply.done():
                raise caller_left()
            return reply.result()
        finally:
            for watch in watches:
                watch.cancel()

    async def _forwarded(self, call: Call, sent: object) -> object:
        """It waits for a lost host to come back."""
        key = (call.tenant, session[:200]) if (session := session_of(call)) else None
        host, deadline = await self._first_to_ask(call, key), math.inf
        while True:
            reply = await self._asked_of(host, sent)
            if key and isinstance(reply, Moved):
                host = self._guesses[key] = reply.host
            elif isinstance(reply, Problem) and reply.code == Interrupted.code:
                deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
                if time.monotonic() > deadline:
                    return reply
                await asyncio.sleep(_PAUSE_SECONDS)
                host = await self._first_to_ask(call, key)
            else:
                return reply

    async def _first_to_ask(self, call: Call, key: tuple[str, str] | None) -> str:
        if "team" in call.endpoint.needs:
            return random.choice(self._hosts.placing.shared)
        host = self._guesses.get(key, REGISTRY) if key else REGISTRY
        # To ask one that has ended would start it, though its session may be elsewhere by now.
        return host if self._hosts.at_hand(host) or await asyncio.to_thread(self._hosts.running, host) else REGISTRY

    async def _asked_of(self, host: str, sent: object) -> object:
        handle = self._hosts.at_hand(host) or await asyncio.to_thread(self._hosts.__getitem__, host)
        reference = handle.answer.remote(sent)
        try:
            return await reference
        except RayError as error:
            logger.warning("a host did not answer: %s", type(error).__name__, extra={"host": host})
            self._hosts.forget(host)
            return Problem.of(Interrupted())
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise

    def _are_hosts_current(self) -> bool:
        """It waits until they are ready."""
        for host in (names := [REGISTRY, *self._hosts.placing.shared]):
            self._hosts.forget(host)
        with suppress(RayError):
            asked = [self._hosts[host].settings.options(max_task_retries=-1).remote() for host in names]
            return all(found == (release(), self._for_hosts) for found in ray.get(asked))
        time.sleep(_PAUSE_SECONDS)
        return False

    def _retire_outdated_hosts(self) -> None:
        """Hosts outlive replicas, so after an upgrade or a change of settings they must be told to make way."""
        for name in ray.util.list_named_actors():
            with suppress(RayError, ValueError):  # it is gone, or not there yet
                actor = ray.get_actor(name)
                if ray.get(actor.settings.remote(), timeout=PATIENCE_SECONDS) != (release(), self._for_hosts):
                    ray.get(actor.retire.remote())


def _for_hosts(settings: Settings) -> Settings:
    """Hosts need the tenants' names but not their keys, nor what is each replica's own."""
    names = sorted(set(settings.tenants_by_key.values()))
    own = {field: Settings.model_fields[field].default for field in ("host", "port", "ray", "data", "linger")}
    fields = dict(settings) | own | {"api_keys": SecretStr(",".join(f"{name}:{k}" for k, name in enumerate(names)))}
    return Settings.model_construct(set(), **fields)


def _portable(call: Call) -> Call:
    """With nothing in it that is tied to this process. A host learns that the caller has left by being cancelled."""
    body = call.body() if call.endpoint.body else None
    body = replace(body, content=bytes(body.content)) if isinstance(body, File) else body
    pickled = pickle.dumps(body, pickle.HIGHEST_PROTOCOL)  # here, where one that nests too deeply is refused
    headers = {name: call.headers[name] for name in _PASSED_HEADERS if name in call.headers}
    fingerprint = functools.partial(bytes, call.fingerprint() if b"idempotency-key" in headers else b"")
    if "terms" in call.endpoint.needs:
        headers.setdefault(b"idempotency-key", secrets.token_hex(16).encode())  # so that any call is safe to repeat
    return call._replace(
        headers=headers, body=functools.partial(pickle.loads, pickled), gone=asyncio.Future, fingerprint=fingerprint
    )
