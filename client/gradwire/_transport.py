"""Sends requests over HTTP or the channel, retries transient failures, and turns all failures into `GradwireError`s."""

import asyncio
import functools
import itertools
import os
import random
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import httpcore
import httpx

from gradwire._calls import maybe_await
from gradwire._channel import CHANNEL_ERRORS, ChannelPool
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_server.protocol.codecs import (
    JSON,
    MSGPACK,
    ONNX,
    SAFETENSORS,
    BodyBuffer,
    Bytes,
    File,
    decode,
    encode_msgpack,
    encode_msgpack_chunks,
    split_chunks,
)
from gradwire_server.protocol.problems import (
    EARLY_REJECTION_CODES,
    PROBLEM_JSON,
    UNKNOWN_OUTCOME_CODES,
    AccessError,
    Problem,
    unknown_outcome_error,
)

_CONNECT_SECONDS = 10
_CALLS_BEFORE_CHANNEL = 8  # a client that makes fewer calls would not repay the handshake
_MAX_CHANNEL_BYTES = 1 << 20
_TRANSIENT_PROXY_STATUSES = (429, 502, 503, 504)
_MIN_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 1.0
_jitter = random.Random()  # separate from the global generator, which the user may have seeded


class TransportError(GradwireError, ConnectionError):
    """The server could not be reached, or what answered is not a gradwire server."""

    code = "transport"


class _TransientError(TransportError):
    """A transport error after which another attempt may succeed."""


class _Request(NamedTuple):
    method: str
    path: str
    chunks: list[Bytes]
    query: Mapping[str, Any] | None
    headers: dict[str, str]


class Transport:
    """The connections to one server. A client, its sessions and their jobs share one transport."""

    def __init__(
        self, url: str, *, api_key: str | None, timeout: float | None, retry_for: float, use_proxy: bool, blocking: bool
    ) -> None:
        self.url = url if "://" in url else f"http://{url}"
        self._retry_for = retry_for
        self._call_counter = itertools.count()
        self._has_answered = False
        headers = {"Content-Type": MSGPACK, "Accept": MSGPACK}
        if api_key:
            if not re.fullmatch(r"\s*[!-~]+\s*", api_key):  # httpx would reject it too, but would print the key
                raise AccessError("a key is printable ASCII with no spaces", code="wrong_key")
            headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._make_http = functools.partial(
            httpx.Client if blocking else httpx.AsyncClient,
            base_url=self.url,
            headers=headers,
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            trust_env=use_proxy,
            limits=httpx.Limits(max_connections=None),  # idle channels keep their connections, and would fill a pool
        )
        self._make_lock = threading.Lock if blocking else asyncio.Lock
        try:
            self._reset_connections()
        except httpx.InvalidURL as error:
            raise TransportError(f"{self.url!r} is not a URL: {error}") from None

    def _reset_connections(self) -> None:
        self._pid = os.getpid()
        self._http = self._make_http()
        self._lock = self._make_lock()
        self._channels = ChannelPool(self._http)

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Exclude the client's other threads, or its other tasks, from the block."""
        if isinstance(self._lock, asyncio.Lock):
            async with self._lock:
                yield
        else:
            with self._lock:
                yield

    async def send(self, method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None) -> Any:
        """Send a message or a `File` over HTTP, and return the reply: a decoded message, text, or a file's bytes."""
        if isinstance(body, File):
            content_type = body.media_type + (f"; charset={quote(body.charset)}" if body.charset else "")
            request = _Request(method, path, split_chunks(body.content), query, {"Content-Type": content_type})
        else:
            request = _Request(method, path, [] if body is None else encode_msgpack_chunks(body), query, {})
        return await self._send_with_retries(request, use_channel=False)

    async def send_hot(self, method: str, path: str, body: object, if_version: int | None = None) -> Any:
        """Send a message that may be one of many. After the client's first few, small ones use the channel."""
        headers = {} if if_version is None else {"If-Match": str(if_version)}
        request = _Request(method, path, encode_msgpack_chunks(body), None, headers)
        use_channel = (
            next(self._call_counter) >= _CALLS_BEFORE_CHANNEL
            and self._channels.is_available
            and sum(map(len, request.chunks)) <= _MAX_CHANNEL_BYTES
        )
        return await self._send_with_retries(request, use_channel)

    async def close(self) -> None:
        if isinstance(self._http, httpx.Client):
            self._http.close()
        else:
            await self._http.aclose()

    async def _send_with_retries(self, request: _Request, use_channel: bool) -> Any:
        """Retry with exponential backoff, for up to `retry_for` seconds after the first failure.

        All attempts have the same idempotency key, so the server applies a change once, however often it arrives.
        """
        if self._pid != os.getpid():  # a forked process would otherwise read its parent's replies
            self._reset_connections()
        if request.method != "GET":
            request.headers["Idempotency-Key"] = secrets.token_urlsafe(16)
        start = time.monotonic()
        deadline: float | None = None
        backoff = _MIN_BACKOFF_SECONDS
        may_have_arrived = False
        while True:
            if self._http.is_closed:
                raise TransportError("this client is closed")
            try:
                frame = await self._send_on_channel(request) if use_channel else None
                return await self._send_over_http(request) if frame is None else _decode_frame(frame)
            except (_TransientError, BusyError) as error:
                now = time.monotonic()
                if deadline is None:
                    deadline = now + self._retry_for
                is_busy = isinstance(error, BusyError)
                may_have_arrived |= not is_busy or error.code in UNKNOWN_OUTCOME_CODES
                pause = backoff * _jitter.uniform(0.5, 1) + (error.retry_after if isinstance(error, BusyError) else 0)
                if now + pause > deadline or not self._has_answered:  # a wrong address should fail at once
                    if may_have_arrived and error.code in EARLY_REJECTION_CODES:
                        raise unknown_outcome_error(error.detail) from None
                    raise (error if is_busy else TransportError(error.detail)) from error.__cause__
            sleep = time.sleep if isinstance(self._http, httpx.Client) else asyncio.sleep
            await maybe_await(sleep(pause))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            use_channel = False
            if may_have_arrived:  # the server needs the age to know whether it could have forgotten the key
                request.headers["Retry-Age"] = f"{time.monotonic() - start:.3f}"

    async def _send_on_channel(self, request: _Request) -> bytes | None:
        """Return the reply's frame, or None if no channel could be opened."""
        # The body is already encoded. It is the envelope's last value, so it can replace the final byte, which is nil.
        envelope = {"method": request.method, "path": request.path, "headers": request.headers, "body": None}
        try:
            return await self._channels.exchange(b"".join([encode_msgpack(envelope)[:-1], *request.chunks]))
        except CHANNEL_ERRORS as error:
            raise self._no_answer_error(error) from error

    async def _send_over_http(self, request: _Request) -> Any:
        try:
            reply, body = await self._stream(request)
        except httpx.TransportError as error:
            self._channels.is_available = True  # if a channel failed to open, this outage was the reason, not a proxy
            raise self._no_answer_error(error) from error
        self._has_answered = True
        media_type = reply.headers.get("content-type", "")
        if media_type.startswith(PROBLEM_JSON):
            raise Problem.read(decode(body, JSON)).error()
        if reply.is_success and media_type in (MSGPACK, ONNX, SAFETENSORS):
            return decode(body, MSGPACK) if media_type == MSGPACK else body
        text = str(body, errors="replace")
        if not reply.is_success or media_type.startswith((JSON, "text/html")):
            error_type = _TransientError if reply.status_code in _TRANSIENT_PROXY_STATUSES else TransportError
            raise error_type(f"{self.url} did not answer as a gradwire server: {reply.status_code} {text[:200]}")
        return text

    async def _stream(self, request: _Request) -> tuple[httpx.Response, Bytes]:
        """Make one HTTP request, and return the reply with its body. Both bodies move in chunks, to spare copies."""
        method, path, chunks, query, headers = request

        async def async_chunks() -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield bytes(chunk)

        options: dict[str, Any] = {"params": query, "headers": headers | {"Content-Length": str(sum(map(len, chunks)))}}
        if isinstance(self._http, httpx.Client):
            with self._http.stream(method, path, content=map(bytes, chunks), **options) as reply:
                buffer = BodyBuffer(reply.headers.get("content-length"))
                for chunk in reply.iter_bytes():
                    buffer.add(chunk)
        else:
            async with self._http.stream(method, path, content=async_chunks(), **options) as reply:
                buffer = BodyBuffer(reply.headers.get("content-length"))
                async for chunk in reply.aiter_bytes():
                    buffer.add(chunk)
        return reply, buffer.body

    def _no_answer_error(self, cause: Exception) -> TransportError:
        is_final = isinstance(cause, httpcore.ReadTimeout | httpx.ReadTimeout | httpx.UnsupportedProtocol)
        error_type = TransportError if is_final else _TransientError
        return error_type(f"no answer from {self.url}: {str(cause) or type(cause).__name__}")


def _decode_frame(frame: bytes) -> Any:
    """Return the body of a reply on the channel, or raise the error that it reports."""
    reply = decode(frame, MSGPACK)
    if reply["status"] >= 400:
        raise Problem.read(reply["body"]).error()
    return reply["body"]
