"""WebSocket connections for hot loops. Each carries one call at a time, so calls that overlap get one each.

They are upgraded HTTP connections, read by the caller's own thread. A receiving thread would double a call's switches.
"""

import base64
import secrets
from contextlib import suppress
from typing import Any

import httpcore
import httpx
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import CLIENT, OPEN, Protocol

from gradwire._modes import close, settled
from gradwire_server.protocol.messages import CHANNEL

FAILURES = (OSError, httpcore.NetworkError, httpcore.TimeoutException)

_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
_READ_BYTES = 64 << 10


class _Channel:
    def __init__(self, upgrade: httpx.Response) -> None:
        self.upgrade, self._protocol = upgrade, Protocol(CLIENT, max_size=None)
        self._stream: Any = upgrade.extensions["network_stream"]

    @property
    def is_open(self) -> bool:
        """Between calls, only a server that is closing it has anything to say."""
        return self._protocol.state is OPEN and not self._stream.get_extra_info("is_readable")

    async def exchange(self, request: bytes, timeout: float | None) -> bytes:
        protocol, parts = self._protocol, list[Any]()
        protocol.send_binary(request)
        while True:
            for data in filter(None, protocol.data_to_send()):
                await settled(self._stream.write(data, timeout))
            if protocol.state is not OPEN or not (data := await settled(self._stream.read(_READ_BYTES, timeout))):
                raise ConnectionError("the server closed the channel")
            protocol.receive_data(data)
            for frame in protocol.events_received():
                if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                    parts.append(frame.data)
                    if frame.fin:
                        return b"".join(parts)


class Channels:
    def __init__(self, http: httpx.Client | httpx.AsyncClient) -> None:
        self._http, self._idle = http, list[_Channel]()
        self.is_available = True
        """False once an attempt to connect has failed, as behind a proxy that passes only HTTP."""

    async def exchange(self, request: bytes) -> bytes | None:
        """The reply; or None, with nothing sent, if there is no connection to be had."""
        if (channel := await self._idle_one() or await self._new_one()) is None:
            return None
        try:
            reply = await channel.exchange(request, self._http.timeout.read)
        except BaseException:
            await self._close(channel.upgrade)  # its reply may still come, and must not be taken for another's
            raise
        self._idle.append(channel)
        return reply

    async def _idle_one(self) -> _Channel | None:
        with suppress(IndexError):
            while not (channel := self._idle.pop()).is_open:
                await self._close(channel.upgrade)
            return channel
        return None

    async def _new_one(self) -> _Channel | None:
        key = {"Sec-WebSocket-Key": base64.b64encode(secrets.token_bytes(16)).decode()}
        with suppress(httpx.TransportError):
            request = self._http.build_request("GET", CHANNEL, headers=_UPGRADE | key)
            reply: httpx.Response = await settled(self._http.send(request, stream=True))
            if reply.status_code == httpx.codes.SWITCHING_PROTOCOLS:
                return _Channel(reply)
            await self._close(reply)
        self.is_available = False
        return None

    async def _close(self, reply: httpx.Response) -> None:
        await close(reply, blocking=isinstance(self._http, httpx.Client))
