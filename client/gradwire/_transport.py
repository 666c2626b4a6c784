"""Messages over HTTP or the channel. Other libraries' errors are translated here, and nowhere else."""

import asyncio
import itertools
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx

from gradwire._channel import FAILURES, Channels
from gradwire_engine.core.errors import GradwireError
from gradwire_server.protocol.codecs import JSON, MSGPACK, Bytes, decode, encode_msgpack, msgpack_pieces
from gradwire_server.protocol.gathering import Gathering
from gradwire_server.protocol.problems import PROBLEM_JSON, Problem

_CONNECT_SECONDS = 10
_CALLS_BEFORE_CHANNEL = 8
_LARGEST_ON_CHANNEL = 1 << 20


class TransportError(GradwireError, ConnectionError):
    """The server could not be reached, or what answered is not a gradwire server."""

    code = "transport"


class Transport:
    def __init__(self, url: str, *, blocking: bool, timeout: float | None, private: bool) -> None:
        self.url = url if "://" in url else f"http://{url}"
        self._channels = Channels(self.url, is_blocking=blocking, timeout=timeout, private=private)
        self._calls = itertools.count()
        self._lock = threading.Lock() if blocking else asyncio.Lock()
        self._http = (httpx.Client if blocking else httpx.AsyncClient)(
            base_url=self.url,
            headers={"Content-Type": MSGPACK, "Accept": MSGPACK},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            trust_env=not private,  # a proxy could not reach this process's own server
        )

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
        """The reply's message, or its text."""
        return await self._over_http(method, path, [] if body is None else msgpack_pieces(body), query)

    async def compute(self, method: str, path: str, body: object) -> Any:
        """Like `send`, for a call that may be one of many. Once it is, it goes over a WebSocket, if it is small."""
        pieces, frame = msgpack_pieces(body), None
        is_hot = next(self._calls) >= _CALLS_BEFORE_CHANNEL and self._channels.is_available
        if is_hot and sum(map(len, pieces)) <= _LARGEST_ON_CHANNEL and not self._http.is_closed:
            # The body is the envelope's last value, so it can take the place of the nil, which is one byte.
            envelope = encode_msgpack({"method": method, "path": path, "body": None})[:-1]
            try:
                frame = await self._channels.exchange(b"".join([envelope, *pieces]))
            except FAILURES as error:
                raise self._no_answer(error) from error
        if frame is None:
            return await self._over_http(method, path, pieces, None)
        reply = decode(frame, MSGPACK)
        if reply["status"] >= 400:
            raise Problem.read(reply["body"]).error()
        return reply["body"]

    async def _over_http(self, method: str, path: str, pieces: list[Bytes], query: Mapping[str, Any] | None) -> Any:
        if self._http.is_closed:
            raise TransportError("this client is closed")
        try:
            reply, body = await self._exchange(method, path, pieces, query)
        except httpx.TransportError as error:
            raise self._no_answer(error) from error
        media_type = reply.headers.get("content-type", "")
        if media_type.startswith(PROBLEM_JSON):
            raise Problem.read(decode(body, JSON)).error()
        if reply.is_success and media_type == MSGPACK:
            return decode(body, MSGPACK)
        text = str(body, errors="replace")
        if not reply.is_success or media_type.startswith((JSON, "text/html")):
            raise TransportError(f"{self.url} did not answer as a gradwire server: {reply.status_code} {text[:200]}")
        return text

    async def _exchange(
        self, method: str, path: str, pieces: list[Bytes], query: Mapping[str, Any] | None
    ) -> tuple[httpx.Response, Bytes]:
        async def awaited() -> AsyncIterator[bytes]:
            for piece in pieces:
                yield bytes(piece)

        options: dict[str, Any] = {"params": query, "headers": {"Content-Length": str(sum(map(len, pieces)))}}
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
        return TransportError(f"no answer from {self.url}: {str(error) or type(error).__name__}")

    async def close(self) -> None:
        await self._channels.close()
        if isinstance(self._http, httpx.Client):
            self._http.close()
        else:
            await self._http.aclose()
