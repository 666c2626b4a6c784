"""Runs an endpoint for any way in: on the event loop if it is known to be quick, else on a thread."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from xxhash import xxh3_128

from gradwire_engine.core.allowance import Allowance, TooSlow
from gradwire_engine.core.budget import BUDGET
from gradwire_engine.core.errors import GradwireError, GraphError, LimitError, quote, suggestion
from gradwire_engine.core.validation import read
from gradwire_server.protocol.codecs import Bytes, File, encode_json
from gradwire_server.protocol.messages import Encoding
from gradwire_server.protocol.problems import NotFoundError, WrongMethodError
from gradwire_server.routes.metrics import Metrics
from gradwire_server.routes.offloading import Threads
from gradwire_server.routes.table import BY_NAME, ENDPOINTS, Endpoint
from gradwire_server.sessions.receipts import Repeated
from gradwire_server.sessions.service import Service
from gradwire_server.sessions.terms import Terms
from gradwire_server.settings import Settings

R = TypeVar("R")

SMALL_BODY = 64 << 10


class Call(NamedTuple):
    endpoint: Endpoint
    path: Mapping[str, str]
    query: Mapping[str, str]
    tenant: str
    """Empty if the endpoint is public."""
    headers: Mapping[bytes, bytes]
    body: Callable[[], object]
    """Decoded, or a `File`."""
    content: Callable[[], Bytes]
    """The body's bytes."""
    size: float
    gone: Callable[[], Awaitable[object]]
    """Returns when the caller has left."""
    scheme: str = "http"
    digest: bytes = b""
    """Its fingerprint, if that was taken elsewhere."""

    def fingerprint(self) -> bytes:
        """It is stored, so later releases must give the same bytes."""
        if self.digest:
            return self.digest
        options = sorted(item for item in self.query.items() if item[0] not in ("wait", "tensors"))
        digest = xxh3_128(encode_json([self.endpoint.method, self.endpoint.path.format_map(self.path), options]))
        digest.update(self.content())
        return digest.digest()


class Ask(Protocol):
    """The reply of another endpoint, with the same path and caller. None once the server is stopping."""

    async def __call__(self, handler: Callable[..., Awaitable[R]], /, **query: object) -> R | None: ...


class Dispatcher:
    def __init__(self, settings: Settings, service: Service | None) -> None:
        """Without a service, it answers only what needs no session."""
        BUDGET.total = settings.max_memory or BUDGET.total
        self.settings, self.service, self._is_draining = settings, service, False
        self._limits, self.threads = settings.limits, Threads(settings)
        self.metrics = Metrics(service, self.threads)

    def start(self) -> None:
        if self.service:
            self.service.start()

    def drain(self) -> None:
        self._is_draining = True
        if self.service:
            self.service.drain()

    def close(self) -> None:
        self.threads.close()
        if self.service:
            self.service.close()

    async def answer(self, call: Call, encode: Callable[[object, Encoding], R]) -> R:
        """Decoding and encoding run where the handler does, since a large tensor makes them slow too."""
        endpoint = call.endpoint
        query = endpoint.query.read(call.query) if call.query else endpoint.plain_query

        def arguments() -> dict[str, object]:
            return {name: self._argument(name, call, query) for name in endpoint.needs}

        def answered() -> R:
            try:
                return encode(endpoint.handler(**arguments()), query)
            except Repeated as repeated:
                return encode(repeated.reply, query)

        with within_memory_and_stack():
            if endpoint.is_async:
                given = arguments() if call.size <= SMALL_BODY else await self._offload(call, arguments)
                return encode(await endpoint.handler(**given), query)
            if endpoint.may_be_quick and call.size <= SMALL_BODY:
                try:
                    with Allowance(self._limits, hurried=True):
                        return answered()
                except TooSlow:
                    pass
            return await self._offload(call, answered)

    def _offload(self, call: Call, work: Callable[[], R]) -> Awaitable[R]:
        return self.threads.run(work, call.tenant, call.path.get("id", ""), call.gone)

    def _argument(self, name: str, call: Call, query: Encoding) -> Any:
        match name:
            case "session" if self.service:
                return self.service.tenants[call.tenant][call.path["id"]]
            case "tenant" if self.service:
                return self.service.tenants[call.tenant]
            case "tenants" | "team":
                return getattr(self.service, name)
            case "origin":
                return f"{call.scheme}://{call.headers.get(b'host', b'localhost').decode('latin-1')}"
            case "ask":
                return functools.partial(self._asked, call)
            case "body":
                assert call.endpoint.body is not None
                return body if isinstance(body := call.body(), File) else read(call.endpoint.body, body)
            case "terms":
                return Terms(call.headers, call.fingerprint)
            case "offload":
                return lambda work: self._offload(call, work)
        servers = {"settings": self.settings, "metrics": self.metrics}
        return {**servers, "tenant_name": call.tenant, "query": query, **call.path}[name]

    async def _asked(self, call: Call, handler: Callable[..., object], /, **query: object) -> object:
        if self._is_draining:
            return None
        other = call._replace(endpoint=BY_NAME[handler.__name__], query={key: str(x) for key, x in query.items()})
        return await self.answer(other, lambda reply, _: reply)


class within_memory_and_stack:
    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MemoryError):
            raise LimitError("the server has too little memory for this call") from None
        if isinstance(error, RecursionError):
            raise GraphError("the request nests too deeply", code="too_deep") from None


def methods_of(path: str) -> list[str]:
    return [endpoint.method for endpoint in ENDPOINTS if endpoint.pattern.match(path)]


def no_route(method: str, path: str) -> GradwireError:
    if methods := methods_of(path):
        return WrongMethodError(f"{quote(path)} takes {', '.join(methods)}, got {quote(method)}")
    session_id = [*path.split("/"), "", "", ""][3][:128] or "{id}"
    paths = {endpoint.path.replace("{id}", session_id) for endpoint in ENDPOINTS}
    return NotFoundError(
        f"there is no route {quote(path)}{suggestion(path, paths) or '; see /docs'}", code="unknown_route"
    )
