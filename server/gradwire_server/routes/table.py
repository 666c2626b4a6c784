"""The table of endpoints, from which the HTTP routes, the channel's routes and the OpenAPI document are all made.

A handler declares what it needs through the types of its parameters, much as in FastAPI. A request model is the body,
a `UrlParams` is the query, a `str` is the path parameter of the same name, and `_SOURCES` lists the other types.
Any other parameter is an error when the handler is registered.
"""

import functools
import inspect
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NewType, Protocol, TypeAlias, TypeVar

from pydantic import BaseModel
from starlette.routing import compile_path

from gradwire_engine.core.errors import GradwireError, quote, suggestion
from gradwire_engine.model.model import Backend
from gradwire_server.protocol.params import UrlParams
from gradwire_server.protocol.problems import NotFoundError, WrongMethodError
from gradwire_server.routes.monitoring import Metrics
from gradwire_server.sessions.preconditions import Preconditions
from gradwire_server.sessions.service import Service
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.settings import Settings

H = TypeVar("H", bound=Callable[..., object])
R = TypeVar("R")

SESSION = "/v1/sessions/{id}"

TenantName = NewType("TenantName", str)
Origin = NewType("Origin", str)
"""The scheme and host by which the caller reached the server."""


class Offload(Protocol):
    """Runs blocking work on a thread, for a handler that is a coroutine."""

    async def __call__(self, work: Callable[[], R], /) -> R: ...


class Subrequest(Protocol):
    """Calls another endpoint with the same caller and path. The result is None once the server is stopping."""

    async def __call__(self, handler: Callable[..., Awaitable[R]], /, **query: object) -> R | None: ...


ServiceSource: TypeAlias = Literal["service", "backend", "tenant", "session"]
"""The arguments that only a process with sessions can supply. A cluster's replica forwards the calls that need one."""
Source: TypeAlias = (
    ServiceSource
    | Literal["path", "query", "body", "preconditions", "tenant_name", "origin"]
    | Literal["settings", "metrics", "offload", "subrequest"]
)
"""Where the dispatcher gets one of a handler's arguments."""

_SOURCES: dict[object, Source] = {
    Service: "service",
    Backend: "backend",
    Tenant: "tenant",
    Session: "session",
    Preconditions: "preconditions",
    TenantName: "tenant_name",
    Origin: "origin",
    Settings: "settings",
    Metrics: "metrics",
    Offload: "offload",
    Subrequest: "subrequest",
}


@dataclass(frozen=True)
class Text:
    """A reply that is plain text and not a message."""

    content: str
    media_type: str


@dataclass(frozen=True)
class Events:
    """A reply of server-sent events, each a name and a message."""

    stream: AsyncIterator[tuple[str, BaseModel]]


@dataclass(eq=False)
class Endpoint:
    method: str
    """Empty for an internal endpoint, which has no route."""
    path: str
    handler: Callable[..., Any]
    """A coroutine runs on the event loop, so it must not compute. Any other handler normally runs on a thread."""
    status: int
    try_nonblocking: bool
    """Whether to try the handler on the event loop first. It must then call `require_blocking` before slow work."""
    is_public: bool
    """Whether a caller needs no key."""
    has_etag: bool
    """Whether the reply's `version` is the session's current one, which HTTP then sends as the `ETag`."""
    files: Sequence[str]
    """The media types that the endpoint takes or returns, besides messages and plain text."""

    def __post_init__(self) -> None:
        self.name = self.handler.__name__
        self.is_async = inspect.iscoroutinefunction(self.handler)
        self.pattern = compile_path(self.path)[0]
        hints = typing.get_type_hints(self.handler)
        self.reply_types = _union_members(hints["return"])
        self.parameters = {
            name: self._find_source(name, hints.get(name)) for name in inspect.signature(self.handler).parameters
        }
        types = {source: _union_members(hints[name])[0] for name, source in self.parameters.items()}
        self.sources = frozenset(types)
        self.needs_service = not self.sources.isdisjoint(typing.get_args(ServiceSource))
        self.body_type: type[BaseModel] | None = types.get("body")
        self.query_type: type[UrlParams] = types.get("query", UrlParams)

    @functools.cached_property
    def default_query(self) -> UrlParams:
        return self.query_type()

    def __reduce__(self) -> tuple[object, ...]:
        """An endpoint travels to a cluster's host by name."""
        return _endpoint_named, (self.name,)

    def _find_source(self, name: str, hint: object) -> Source:
        if hint is Session and "id" not in self.pattern.groupindex:
            raise TypeError(f"{self.name} takes a Session, but its path {self.path} has no {{id}}")
        if hint in _SOURCES:
            return _SOURCES[hint]
        if hint is str and name in self.pattern.groupindex:
            return "path"
        schema = _union_members(hint)[0]
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            return "query" if issubclass(schema, UrlParams) else "body"
        raise TypeError(
            f"nothing supplies the parameter {name!r} of {self.name}: see its type, and the path {self.path}"
        )


ENDPOINTS: list[Endpoint] = []
"""The endpoints that have a route."""
_BY_NAME: dict[str, Endpoint] = {}


def endpoint(
    method: str,
    path: str,
    status: int = 200,
    *,
    try_nonblocking: bool = False,
    is_public: bool = False,
    has_etag: bool = False,
    files: Sequence[str] = (),
) -> Callable[[H], H]:
    """Register a handler. Its name is its OpenAPI operation id and its label in the metrics."""

    def register(handler: H) -> H:
        new = Endpoint(method, path, handler, status, try_nonblocking, is_public, has_etag, files)
        if _BY_NAME.setdefault(new.name, new) is not new:
            raise TypeError(f"there is an endpoint named {new.name} already")
        if method:
            ENDPOINTS.append(new)
        return handler

    return register


def internal_endpoint(path: str = "/") -> Callable[[H], H]:
    """Register a handler that only the server calls. Going through the dispatcher lets it run on a cluster's host."""
    return endpoint("", path, try_nonblocking=True)


def endpoint_of(handler: Callable[..., object]) -> Endpoint:
    return _BY_NAME[handler.__name__]


def allowed_methods(path: str) -> list[str]:
    return [endpoint.method for endpoint in ENDPOINTS if endpoint.pattern.match(path)]


def no_route_error(method: str, path: str) -> GradwireError:
    if methods := allowed_methods(path):
        return WrongMethodError(f"{quote(path)} takes {', '.join(methods)}, got {quote(method)}")
    # The suggestion keeps the caller's session id, so that the id does not count as a misspelling.
    segments = path.split("/")
    session_id = segments[3][:128] if len(segments) > 3 and segments[3] else "{id}"
    paths = {endpoint.path.replace("{id}", session_id) for endpoint in ENDPOINTS}
    hint = suggestion(path, paths) or "; see /docs"
    return NotFoundError(f"there is no route {quote(path)}{hint}", code="unknown_route")


def _endpoint_named(name: str) -> Endpoint:
    return _BY_NAME[name]


def _union_members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) or (hint,)
