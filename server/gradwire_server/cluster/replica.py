"""A replica of the API, which forwards each call to a host.

A replica's only state is a cache of each session's last known host. Without an entry it asks the registry, and any host
that does not own the session redirects it with `Moved`.
"""

import asyncio
import functools
import math
import pickle
import random
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import ray
from cachetools import LRUCache
from ray.exceptions import RayError

from gradwire_engine.core.errors import BusyError
from gradwire_server.cluster.directory import HOST_TIMEOUT_SECONDS, RETRY_DELAY_SECONDS, HostUnavailableError, Moved
from gradwire_server.cluster.host import session_id_of
from gradwire_server.cluster.placement import REGISTRY
from gradwire_server.cluster.startup import join_cluster
from gradwire_server.logs import logger
from gradwire_server.protocol.codecs import File
from gradwire_server.protocol.messages import JobInfo
from gradwire_server.protocol.params import UrlParams
from gradwire_server.protocol.problems import (
    EARLY_REJECTION_CODES,
    UNKNOWN_OUTCOME_CODES,
    Problem,
    unknown_outcome_error,
)
from gradwire_server.routes.dispatch import MAX_NONBLOCKING_BODY_BYTES, Dispatcher, EndpointCall
from gradwire_server.routes.endpoints.jobs import read_job
from gradwire_server.routes.offload import DISCONNECT_WATCH_DELAY_SECONDS, caller_left_error
from gradwire_server.routes.table import endpoint_of
from gradwire_server.settings import Settings

R = TypeVar("R")
_SessionKey: TypeAlias = tuple[str, str]
"""A tenant's name and a session's id."""

_MAX_CACHED_OWNERS = 100_000
_MAX_CACHED_ID_LENGTH = 200  # an id from a URL has not been validated yet, and may be of any length
_FORWARDED_HEADERS = (b"idempotency-key", b"retry-age", b"if-match", b"host")


class Replica(Dispatcher):
    """A dispatcher that has no sessions of its own."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, settings.new_context())
        self._directory = join_cluster(settings)
        self._owners = LRUCache[_SessionKey, str](_MAX_CACHED_OWNERS)

    def close(self) -> None:
        super().close()
        ray.shutdown()

    async def dispatch(self, call: EndpointCall, encode: Callable[[object, UrlParams], R]) -> R:
        if not call.endpoint.needs_service:
            return await super().dispatch(call, encode)
        query = call.parse_query()
        wait_end = time.monotonic() + getattr(query, "wait", 0)
        reply = await self._forward(call, wait_end)
        # A host ends a wait for a job early if it suspends the job to move it, so keep asking until the wait is over.
        while isinstance(reply, JobInfo) and reply.status == "running" and not self._is_draining:
            if time.monotonic() + RETRY_DELAY_SECONDS >= wait_end:
                break
            await asyncio.sleep(RETRY_DELAY_SECONDS)
            call = call._replace(endpoint=endpoint_of(read_job), path={**call.path, "job": reply.id})
            with suppress(BusyError):  # the caller would take this error to mean that the job did not start
                reply = await self._forward(call, wait_end)
        return await asyncio.to_thread(encode, reply, query)

    async def _forward(self, call: EndpointCall, wait_end: float) -> object:
        """Return a host's reply to a call, or raise its error. `wait_end` is when the call's `wait` ends."""
        payload: object
        if call.body_bytes <= MAX_NONBLOCKING_BODY_BYTES:
            payload = _make_picklable(call)
        else:  # a large call goes into Ray's object store once, and redirects and retries send only a reference
            payload = await self._offload(call, lambda: ray.put(_make_picklable(call)))
        pending = asyncio.ensure_future(self._send_with_retries(call, payload, wait_end))
        reply = await self._await_reply(call, pending, wait_end)
        if isinstance(reply, Problem):
            raise reply.error()
        return reply

    async def _await_reply(self, call: EndpointCall, reply: asyncio.Future[R], wait_end: float) -> R:
        """Wait for `reply`, and cancel it if the caller disconnects or the call runs out of time."""
        futures: list[asyncio.Future[Any]] = [reply]
        try:
            await asyncio.wait(futures, timeout=DISCONNECT_WATCH_DELAY_SECONDS)
            if not reply.done():
                futures.append(asyncio.ensure_future(call.wait_for_disconnect()))
                seconds = wait_end - time.monotonic() + self.settings.max_call_seconds + HOST_TIMEOUT_SECONDS
                done, _ = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                if not done:
                    raise HostUnavailableError
            if not reply.done():
                raise caller_left_error()
            return reply.result()
        finally:
            for future in futures:
                future.cancel()

    async def _send_with_retries(self, call: EndpointCall, payload: object, wait_end: float) -> object:
        """Send a call, follow redirects, and retry while its host is being restarted. Return the last reply."""
        session_id = session_id_of(call)
        key = (call.tenant, session_id[:_MAX_CACHED_ID_LENGTH]) if session_id else None
        host = await self._choose_host(call, key)
        deadline = math.inf  # no deadline applies until an attempt has had an unknown outcome
        while True:
            sent_at = time.monotonic()
            query = {**call.query, "wait": str(max(0, wait_end - sent_at))} if "wait" in call.query else call.query
            reply = await self._send(host, payload, query)
            if deadline < math.inf and isinstance(reply, Problem) and reply.code in EARLY_REJECTION_CODES:
                # The retry failed before its idempotency key was looked up, so the first attempt may have succeeded.
                reply = Problem.of(unknown_outcome_error(reply.detail))
            if key and isinstance(reply, Moved):
                host = self._owners[key] = reply.host
            elif isinstance(reply, Problem) and reply.code in UNKNOWN_OUTCOME_CODES:
                # If this attempt ran for long before it failed, the host was lost anew, and gets the full time again.
                if deadline == math.inf or time.monotonic() - sent_at > HOST_TIMEOUT_SECONDS:
                    deadline = time.monotonic() + HOST_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    return reply
                await asyncio.sleep(RETRY_DELAY_SECONDS)
                host = await self._choose_host(call, key)
            else:
                return reply

    async def _choose_host(self, call: EndpointCall, key: _SessionKey | None) -> str:
        """Return the host to ask first."""
        if "backend" in call.endpoint.sources:  # the call computes without a session, so any shared host will do
            return random.choice(self._directory.placement.shared_hosts)
        host = self._owners.get(key, REGISTRY) if key else REGISTRY
        # Calling a host that has exited would start it again, though its session may be elsewhere by now.
        is_running = self._directory.get_cached(host) or await asyncio.to_thread(self._directory.get_running, host)
        return host if is_running else REGISTRY

    async def _send(self, host: str, payload: object, query: Mapping[str, str]) -> object:
        """Make one attempt, and return the host's reply. The loss of the host is returned as a `Problem`."""
        handle = self._directory.get_cached(host) or await asyncio.to_thread(self._directory.get_or_start, host)
        reference = handle.answer.remote(payload, query)
        try:
            return await reference
        except RayError as error:
            logger.warning("a host did not answer: %s", type(error).__name__, extra={"host": host})
            self._directory.invalidate(host)
            return Problem.of(HostUnavailableError())
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise


def _make_picklable(call: EndpointCall) -> EndpointCall:
    """Return a copy of a call that refers to nothing in this process, so that Ray can send it."""
    body = call.decode_body() if call.endpoint.body_type else None
    body = replace(body, content=bytes(body.content)) if isinstance(body, File) else body
    # The body is pickled here, not by Ray, so that one that nests too deeply gets the usual error.
    pickled = pickle.dumps(body, pickle.HIGHEST_PROTOCOL)
    headers = {name: call.headers[name] for name in _FORWARDED_HEADERS if name in call.headers}
    fingerprint = functools.partial(bytes, call.get_fingerprint() if b"idempotency-key" in headers else b"")
    if "preconditions" in call.endpoint.sources:
        headers.setdefault(b"idempotency-key", secrets.token_hex(16).encode())  # a key makes any change safe to retry
    return call._replace(
        headers=headers,
        decode_body=functools.partial(pickle.loads, pickled),
        wait_for_disconnect=asyncio.Future,  # this never completes; the replica cancels the host's call instead
        get_fingerprint=fingerprint,
    )
