"""WebSocket connections for hot loops. Each carries one call at a time, so calls that overlap get one each."""

import asyncio
from contextlib import suppress
from typing import Any

from websockets.exceptions import WebSocketException

from gradwire_server.protocol.messages import CHANNEL

FAILURES = (OSError, WebSocketException)


class Channels:
    def __init__(
        self, url: str, headers: dict[str, str], *, is_blocking: bool, timeout: float | None, private: bool
    ) -> None:
        self._url, self._is_blocking, self._timeout = (
            url.rstrip("/").replace("http", "ws", 1) + CHANNEL,
            is_blocking,
            timeout,
        )
        self._options: dict[str, Any] = {
            "additional_headers": headers,
            "compression": None,
            "max_size": None,
            "ping_interval": None,  # a ping draws from `random`, which would unsettle a caller's seeded program
            "close_timeout": 1,
        }
        self._options["proxy"] = None if private else True
        self._idle: list[Any] = []
        self.is_available = True
        """False once an attempt to connect has failed, as behind a proxy that passes only HTTP."""

    async def exchange(self, request: bytes) -> bytes | None:
        """The reply; or None, with nothing sent, if there is no connection to be had."""
        if (socket := await self._take()) is None:
            return None
        try:
            if self._is_blocking:
                socket.send(request)
                reply: bytes = socket.recv(self._timeout)
            else:
                await socket.send(request)
                reply = await asyncio.wait_for(socket.recv(), self._timeout)
        except BaseException:
            await self._close(socket)  # its reply may still come, and must not be taken for another's
            raise
        self._idle.append(socket)
        return reply

    async def close(self) -> None:
        while self._idle:
            await self._close(self._idle.pop())

    async def _take(self) -> Any:
        with suppress(IndexError):
            while (socket := self._idle.pop()).state.name != "OPEN":
                await self._close(socket)
            return socket
        from websockets.asyncio import client as awaiting  # slow to load, and most programs never get here
        from websockets.sync import client as blocking

        try:
            if self._is_blocking:
                return blocking.connect(self._url, **self._options).__enter__()
            return await awaiting.connect(self._url, **self._options)
        except (*FAILURES, ImportError):
            self.is_available = False
            return None

    async def _close(self, socket: Any) -> None:
        if self._is_blocking:
            socket.close()
        else:
            await socket.close()
