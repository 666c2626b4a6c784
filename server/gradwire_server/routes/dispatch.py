"""Runs an endpoint's handler for any transport: on the event loop if it is quick, and otherwise on a thread."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar, assert_never

from xxhash import xxh3_128

from gradwire_engine.core.context import CallContext, WouldBlock
from gradwire_engine.core.validation import parse_as
from gradwire_server.protocol.codecs import Bytes, File, encode_json
from gradwire_server.protocol.params import UrlParams
from gradwire_server.routes.monitoring import Metrics
from gradwire_server.routes.offload import OffloadPool, WaitForDisconnect
from gradwire_server.routes.table import Endpoint, ServiceSource, Source, endpoint_of
from gradwire_server.sessions.preconditions import AlreadyApplied, Preconditions
from gradwire_server.sessions.service import Service
from gradwire_server.settings import Settings

R = TypeVar("R")

MAX_NONBLOCKING_BODY_BYTES = 64 << 10
"""A larger body is too slow to decode on the event loop."""


class EndpointCall(NamedTuple):
    """A request to an endpoint, whichever transport brought it."""

    endpoint: Endpoint
    path: Mapping[str, str]
    query: Mapping[str, str]
    tenant: str
    """Empty if the endpoint is public."""
    headers: Mapping[bytes, bytes]
    decode_body: Callable[[], object]
    """Returns plain data or a `File`."""
    body_bytes: float
    """Infinite for a compressed body, whose size is not yet known."""
    wait_for_disconnect: WaitForDisconnect
    get_fingerprint: Callable[[], bytes] = bytes
    scheme: str = "http"

    def parse_query(self) -> UrlParams:
        return self.endpoint.query_type.read(self.query) if self.query else self.endpoint.default_query


def fingerprint(endpoint: Endpoint, path: Mapping[str, str], query: Mapping[str, str], content: Bytes) -> bytes:
    """Hash what makes a request the change that it is. The hash is stored, so every release must compute the same."""
    options = sorted(item for item in query.items() if item[0] not in ("wait", "tensors"))
    digest = xxh3_128(encode_json([endpoint.method, endpoint.path.format_map(path), options]))
    digest.update(content)
    return digest.digest()


class Dispatcher:
    """Serves the endpoints that need no sessions. `LocalDispatcher` serves the others, and `Replica` forwards them."""

    def __init__(self, settings: Settings, context: CallContext) -> None:
        self.settings, self.context = settings, context
        self.pool = OffloadPool(settings, context)
        self.metrics = Metrics(self.pool, context.budget)
        self._is_draining = False

    def start(self) -> None:
        """Start any background work."""

    def drain(self) -> None:
        """Let the calls that wait for a job return, so that the server can stop."""
        self._is_draining = True

    def close(self) -> None:
        self.pool.close()

    async def dispatch(self, call: EndpointCall, encode: Callable[[object, UrlParams], R]) -> R:
        """Run the handler and encode its reply.

        Decoding and encoding run wherever the handler does, since a large tensor makes them slow too.
        """
        endpoint, query = call.endpoint, call.parse_query()
        is_small = call.body_bytes <= MAX_NONBLOCKING_BODY_BYTES

        def get_arguments() -> list[object]:
            return [self._argument(name, source, call, query) for name, source in endpoint.parameters.items()]

        def run() -> R:
            try:
                return encode(endpoint.handler(*get_arguments()), query)
            except AlreadyApplied as repeat:
                return encode(repeat.reply, query)

        if endpoint.is_async:
            arguments = get_arguments() if is_small else await self._offload(call, get_arguments)
            return encode(await endpoint.handler(*arguments), query)
        if endpoint.try_nonblocking and is_small:
            try:
                with self.context.derive(may_block=False):
                    return run()
            except WouldBlock:
                pass
        return await self._offload(call, run)

    async def dispatch_unencoded(self, call: EndpointCall) -> Any:
        return await self.dispatch(call, lambda reply, _: reply)

    def _offload(self, call: EndpointCall, work: Callable[[], R]) -> Awaitable[R]:
        return self.pool.run(work, call.tenant, call.path.get("id", ""), call.wait_for_disconnect)

    async def _subrequest(self, call: EndpointCall, handler: Callable[..., object], /, **query: object) -> object:
        if self._is_draining:
            return None
        as_text = {name: str(value) for name, value in query.items()}
        return await self.dispatch_unencoded(call._replace(endpoint=endpoint_of(handler), query=as_text))

    def _argument(self, name: str, source: Source, call: EndpointCall, query: UrlParams) -> object:
        match source:
            case "session" | "tenant" | "service" | "backend":
                return self._service_argument(source, call, query)
            case "body":
                assert call.endpoint.body_type is not None
                body = call.decode_body()
                return body if isinstance(body, File) else parse_as(call.endpoint.body_type, body)
            case "preconditions":
                return Preconditions(call.headers, call.get_fingerprint)
            case "path":
                return call.path[name]
            case "query":
                return query
            case "tenant_name":
                return call.tenant
            case "origin":
                return f"{call.scheme}://{call.headers.get(b'host', b'localhost').decode('latin-1')}"
            case "settings":
                return self.settings
            case "metrics":
                return self.metrics
            case "offload":
                return functools.partial(self._offload, call)
            case "subrequest":
                return functools.partial(self._subrequest, call)
            case _:
                assert_never(source)

    def _service_argument(self, source: ServiceSource, call: EndpointCall, query: UrlParams) -> object:
        raise NotImplementedError(f"{call.endpoint.name} needs a process that holds sessions")


class LocalDispatcher(Dispatcher):
    """The dispatcher of a process that holds sessions: a single server, or a cluster's host."""

    def __init__(self, service: Service) -> None:
        super().__init__(service.settings, service.context)
        self.service = service
        self.metrics.add_service_gauges(service)

    def start(self) -> None:
        self.service.start()

    def drain(self) -> None:
        super().drain()
        self.service.drain()

    def close(self) -> None:
        if store := self.service.store:
            store.stop_retrying()  # Otherwise a call that waits for the database would hold up the pool.
        super().close()
        self.service.close()

    def _service_argument(self, source: ServiceSource, call: EndpointCall, query: UrlParams) -> object:
        match source:
            case "session":
                return self.service.tenants[call.tenant].find(call.path["id"], keep_alive=query.keep_alive)
            case "tenant":
                return self.service.tenants[call.tenant]
            case "service":
                return self.service
            case "backend":
                return self.service.backend
