"""The table of endpoints, from which both the application and its OpenAPI document are made.

A handler's parameters say what it needs: `service`, `session`, `job`, a `body` or a `query`.
"""

import functools
import inspect
import typing
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.routing import compile_path

from gradwire_engine.core.validation import Record, read
from gradwire_server.protocol.messages import Encoding
from gradwire_server.sessions.service import Service

H = TypeVar("H", bound=Callable[..., object])

SESSION = "/v1/sessions/{id}"


@dataclass(frozen=True)
class Text:
    """A reply that is not a message."""

    content: str
    media_type: str


@dataclass(frozen=True)
class Events:
    """Server-sent events: each a name and a message."""

    stream: AsyncIterator[tuple[str, BaseModel]]


class Endpoint:
    def __init__(self, method: str, path: str, status: int, may_be_quick: bool, handler: Callable[..., Any]) -> None:
        self.method, self.path, self.status, self.handler = method, path, status, handler
        self.may_be_quick = may_be_quick
        """Whether the handler announces whatever is slow in it with `take_time`."""
        self.pattern = compile_path(path)[0]
        self._hints = typing.get_type_hints(handler)
        self.body: type[BaseModel] | None = self._hints.get("body")
        self.query: type[Encoding] = self._hints.get("query", Encoding)
        self.replies: tuple[type, ...] = typing.get_args(self._hints["return"]) or (self._hints["return"],)
        self.is_async = inspect.iscoroutinefunction(handler)
        """Such a handler runs on the event loop, and so must not compute."""

    @functools.cached_property
    def plain_query(self) -> Encoding:
        return self.query()

    def arguments(
        self, service: Service, path: Mapping[str, str], query: Record, body: Callable[[], object]
    ) -> dict[str, Any]:
        known: dict[str, Any] = {"service": service, "query": query}
        if "id" in path:
            known["session"] = service[path["id"]]
        if "job" in path:
            known["job"] = known["session"].jobs[path["job"]]
        if self.body:
            known["body"] = read(self.body, body())
        return {name: value for name, value in known.items() if name in self._hints}


ENDPOINTS: list[Endpoint] = []


def endpoint(method: str, path: str, status: int = 200, *, may_be_quick: bool = False) -> Callable[[H], H]:
    def register(handler: H) -> H:
        ENDPOINTS.append(Endpoint(method, path, status, may_be_quick, handler))
        return handler

    return register
