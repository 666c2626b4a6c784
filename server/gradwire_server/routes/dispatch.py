"""Runs an endpoint for any way in: on the event loop if it is known to be quick, else on a thread."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from gradwire_engine.core.errors import GradwireError, LimitError, quote, suggestion
from gradwire_engine.core.patience import Patience, TooSlow
from gradwire_server.protocol.messages import Encoding
from gradwire_server.protocol.problems import NotFoundError, WrongMethodError
from gradwire_server.routes.table import ENDPOINTS, Endpoint
from gradwire_server.sessions.service import Service

R = TypeVar("R")

SMALL_BODY = 64 << 10


class Call(NamedTuple):
    endpoint: Endpoint
    path: Mapping[str, str]
    query: Mapping[str, str]
    body: Callable[[], object]
    size: int


async def dispatch(service: Service, call: Call, encode: Callable[[object, Encoding], R]) -> R:
    """Decoding and encoding run where the handler does, since a large tensor makes them slow too."""
    endpoint = call.endpoint
    query = endpoint.query.read(dict(call.query)) if call.query else endpoint.plain_query

    def arguments() -> dict[str, object]:
        return endpoint.arguments(service, call.path, query, call.body)

    def answer() -> R:
        return encode(endpoint.handler(**arguments()), query)

    try:
        if endpoint.is_async:
            given = arguments() if call.size <= SMALL_BODY else await asyncio.to_thread(arguments)
            return encode(await endpoint.handler(**given), query)
        if endpoint.may_be_quick and call.size <= SMALL_BODY:
            try:
                with Patience(hurried=True):
                    return answer()
            except TooSlow:
                pass
        return await asyncio.to_thread(answer)
    except MemoryError:
        raise LimitError("the server has too little memory for this call") from None


def methods_of(path: str) -> list[str]:
    return [endpoint.method for endpoint in ENDPOINTS if endpoint.pattern.match(path)]


def no_route(method: str, path: str) -> GradwireError:
    if methods := methods_of(path):
        return WrongMethodError(f"{quote(path)} takes {', '.join(methods)}, got {quote(method)}")
    session_id = [*path.split("/"), "", "", ""][3] or "{id}"
    paths = {endpoint.path.replace("{id}", session_id) for endpoint in ENDPOINTS}
    return NotFoundError(
        f"there is no route {quote(path)}{suggestion(path, paths) or '; see /docs'}", code="unknown_route"
    )
