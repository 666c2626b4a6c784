"""Messages over HTTP or the channel. A passing failure is retried. Other libraries' errors are translated here."""

import asyncio
import functools
import itertools
import os
import random
import re
import secrets
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

import httpcore
import httpx

from gradwire._channel import FAILURES, Channels
from gradwire._modes import close, settled
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_server.protocol.codecs import (
    JSON,
    MSGPACK,
    SAFETENSORS,
    Bytes,
    File,
    decode,
    encode_msgpack,
    in_pieces,
    msgpack_pieces,
)
from gradwire_server.protocol.gathering import Gathering
from gradwire_server.protocol.problems import OPEN_OUTCOMES, PROBLEM_JSON, UNHEARD, AccessError, Problem, still_open

_CONNECT_SECONDS = 10
_CALLS_BEFORE_CHANNEL = 8
_LARGEST_ON_CHANNEL = 1 << 20
_PROXY_STATUSES = (429, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_jitter = random.Random()


class TransportError(GradwireError, ConnectionError):
    """The server could not be reached, or what answered is not a gradwire server."""

    code = "transport"


class _Passing(TransportError):
    """One that another attempt may not meet."""


class Options(NamedTuple):
    api_key: str | None
    timeout: float | None
    retry_for: float
    private: bool


class _Request(NamedTuple):
    method: str
    path: str
    pieces: list[Bytes]
    query: Mapping[str, Any] | None
    headers: dict[str, str]


class Transport:
    def __init__(self, url: str, options: Options, *, blocking: bool) -> None:
        self.url, self._retry_for = url if "://" in url else f"http://{url}", options.retry_for
        if options.api_key and not re.fullmatch(r"\s*[!-~]+\s*", options.api_key):  # httpx's own error would quote it
            raise AccessError("a key is printable ASCII with no spaces", code="wrong_key")
        key = {"Authorization": f"Bearer {options.api_key.strip()}"} if options.api_key else {}
        self._calls, self._has_answered = itertools.count(), False
        self._make_http = functools.partial(
            httpx.Client if blocking else httpx.AsyncClient,
            base_url=self.url,
            headers={"Content-Type": MSGPACK, "Accept": MSGPACK, **key},
            timeout=httpx.Timeout(options.timeout, connect=_CONNECT_SECONDS),
            trust_env=not options.private,  # a proxy could not reach this process's own server
            limits=httpx.Limits(max_connections=None),  # idle channels hold theirs
        )
        self._make_lock = threading.Lock if blocking else asyncio.Lock
        try:
            self._connect()
        except httpx.InvalidURL as error:
            raise TransportError(f"{self.url!r} is not a URL: {error}") from None

    def _connect(self) -> None:
        """Again in a forked process, which would else read its parent's replies."""
        self._process, self._http, self._lock = os.getpid(), self._make_http(), self._make_lock()
        self._channels = Channels(self._http)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """A block that one thread, or one task, is in at a time."""
        if isinstance(self._lock, asyncio.Lock):
            async with self._lock:
                yield
        else:
            with self._lock:
                yield

    async def send(self, method: str, path: str, body: object = None, query: Mapping[str, Any] | None = None) -> Any:
        """The reply's message, its text, or its file."""
        if isinstance(body, File):
            kind = body.media_type + (f"; charset={quote(body.charset)}" if body.charset else "")
            return await self._persist(_Request(method, path, in_pieces(body.content), query, {"Content-Type": kind}))
        return await self._persist(_Request(method, path, [] if body is None else msgpack_pieces(body), query, {}))

    async def compute(self, method: str, path: str, body: object, version: int | None = None) -> Any:
        """Like `send`, for a call that may be one of many. Once it is, it goes over a WebSocket, if it is small."""
        request = _Request(
            method, path, msgpack_pieces(body), None, {} if version is None else {"If-Match": str(version)}
        )
        is_hot = next(self._calls) >= _CALLS_BEFORE_CHANNEL and self._channels.is_available
        return await self._persist(request, is_hot and sum(map(len, request.pieces)) <= _LARGEST_ON_CHANNEL)

    async def _persist(self, request: _Request, on_channel: bool = False) -> Any:
        """Every attempt has the same key, so a change is made once however often it arrives."""
        if self._process != os.getpid():
            self._connect()
        if request.method != "GET":
            request.headers["Idempotency-Key"] = secrets.token_urlsafe(16)
        pauses, start, may_have_arrived = self._pauses(), time.monotonic(), False
        while True:
            if self._http.is_closed:
                raise TransportError("this client is closed")
            try:
                frame = await self._on_channel(request) if on_channel else None
                return await self._over_http(request) if frame is None else _opened(frame)
            except (_Passing, BusyError) as error:
                may_have_arrived |= not isinstance(error, BusyError) or error.code in OPEN_OUTCOMES
                on_channel, (pause, left) = False, next(pauses)
                pause += error.retry_after if isinstance(error, BusyError) else 0
                if pause > left or not self._has_answered:  # a wrong address should fail at once
                    if may_have_arrived and error.code in UNHEARD:
                        raise still_open(error.detail) from None
                    raise error if isinstance(error, BusyError) else TransportError(error.detail) from error.__cause__
            await settled((time.sleep if isinstance(self._http, httpx.Client) else asyncio.sleep)(pause))
            if may_have_arrived:
                request.headers["Retry-Age"] = f"{time.monotonic() - start:.3f}"

    def _pauses(self) -> Iterator[tuple[float, float]]:
        """Each with the time that is left, counted from the first failure."""
        deadline, pause = time.monotonic() + self._retry_for, _FIRST_PAUSE
        while True:
            yield pause * _jitter.uniform(0.5, 1), deadline - time.monotonic()
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _on_channel(self, request: _Request) -> bytes | None:
        # The body is the envelope's last value, so it can take the place of the nil, which is one byte.
        envelope = {"method": request.method, "path": request.path, "headers": request.headers, "body": None}
        try:
            return await self._channels.exchange(b"".join([encode_msgpack(envelope)[:-1], *request.pieces]))
        except FAILURES as error:
            raise self._no_answer(error) from error

    async def _over_http(self, request: _Request) -> Any:
        try:
            reply, body = await self._exchange(request)
        except httpx.TransportError as error:
            self._channels.is_available = True  # if one could not be opened, this was why
            raise self._no_answer(error) from error
        self._has_answered = True
        media_type = reply.headers.get("content-type", "")
        if media_type.startswith(PROBLEM_JSON):
            raise Problem.read(decode(body, JSON)).error()
        if reply.is_success and media_type in (MSGPACK, SAFETENSORS):
            return decode(body, MSGPACK) if media_type == MSGPACK else body
        text = str(body, errors="replace")
        if not reply.is_success or media_type.startswith((JSON, "text/html")):
            kind = _Passing if reply.status_code in _PROXY_STATUSES else TransportError
            raise kind(f"{self.url} did not answer as a gradwire server: {reply.status_code} {text[:200]}")
        return text

    async def _exchange(self, request: _Request) -> tuple[httpx.Response, Bytes]:
        method, path, pieces, query, headers = request

        async def awaited() -> AsyncIterator[bytes]:
            for piece in pieces:
                yield bytes(piece)

        options: dict[str, Any] = {"params": query, "headers": headers | {"Content-Length": str(sum(map(len, pieces)))}}
        if isinstance(self._http, httpx.Client):
            with self._http.stream(method, path, content=map(bytes, pieces), **options) as reply:
                gathering = Gathering(reply.headers.get("content-length"))
                for piece in reply.iter_bytes():
                    gathering.add(piece)
        else:
            async with self._http.stream(method, path, content=awaited(), **options) as reply:
                gathering = Gathering(reply.headers.get("content-length"))
                async for piece in reply.aiter_bytes():
                    gathering.add(piece)
        return reply, gathering.body

    def _no_answer(self, error: Exception) -> TransportError:
        is_final = isinstance(error, httpcore.ReadTimeout | httpx.ReadTimeout | httpx.UnsupportedProtocol)
        kind = TransportError if is_final else _Passing
        return kind(f"no answer from {self.url}: {str(error) or type(error).__name__}")

    async def close(self) -> None:
        await close(self._http, blocking=isinstance(self._http, httpx.Client))


def _opened(frame: bytes) -> Any:
    reply = decode(frame, MSGPACK)
    if reply["status"] >= 400:
        raise Problem.read(reply["body"]).error()
    return reply["body"]
