"""UM-Bridge 1.0, which has its own paths, messages and errors."""

import functools
import typing

import numpy as np
import orjson
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_server.protocol.codecs import JSON, encode_json
from gradwire_server.protocol.problems import NotFoundError, Problem
from gradwire_server.routes.bodies import Body
from gradwire_server.routes.call import SMALL_BODY, Call
from gradwire_server.routes.dispatch import Dispatcher
from gradwire_server.routes.endpoints import models
from gradwire_server.routes.gate import Gate
from gradwire_server.routes.http import disconnection, refusal
from gradwire_server.routes.table import endpoint_of
from gradwire_server.routes.visits import Visit
from gradwire_server.sessions.bridge import Verb

_FINDING, _ASKING = endpoint_of(models.models_for), endpoint_of(models.question_model)
_ERROR_TYPES = {404: "ModelNotFound", 400: "InvalidInput", 422: "InvalidInput"}


def routes(gate: Gate, dispatcher: Dispatcher) -> list[Route]:
    return [
        Route(f"{root}/{verb}", _Bridge(verb, gate, dispatcher), methods=["GET" if verb == "Info" else "POST"])
        for root in ("", "/", models.SECRET_ROOT, f"{models.SECRET_ROOT}/")  # clients append to a URL as it is given
        for verb in ("Info", *typing.get_args(Verb))
    ]


class _Bridge:
    def __init__(self, verb: str, gate: Gate, dispatcher: Dispatcher) -> None:
        self._verb, self._gate, self._dispatcher = verb, gate, dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit.of(scope)
        visit.route = f"umbridge_{self._verb}"
        try:
            response = Response(await self._answer(scope, receive, visit), media_type=JSON)
        except Exception as error:
            response = _refusal(visit.refusal(error))
        await response(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, visit: Visit) -> bytes:
        secret, gone = scope["path_params"].get("secret"), functools.partial(disconnection, receive)
        tenant = "" if secret else self._gate.tenant(visit.headers)
        call = Call(_FINDING, {}, {}, tenant, visit.headers, lambda: {"secret": secret}, 0, gone)
        tenant, published = await self._dispatcher.reply(call)
        if not tenant:
            raise NotFoundError("no model is published at this URL", code="unknown_model")
        visit.tenant = tenant
        if self._verb == "Info":
            return encode_json({"protocolVersion": 1.0, "models": sorted(published)})
        with Body(visit.headers, self._dispatcher.settings) as body:
            await body.receive(receive)
            read, size = functools.partial(body.read, _ASKING), body.size
            message = read() if size <= SMALL_BODY else await self._dispatcher.threads.run(read, tenant, "", gone)
            if not isinstance(message, dict):
                raise GraphError(f"expected an object with the model's name, got {quote(message)}")
            if not isinstance(name := message.get("name"), str) or (model := published.get(name)) is None:
                detail = f"there is no model {quote(name)}{suggestion(str(name), published)}"
                raise NotFoundError(detail, code="unknown_model")
            visit.session = model.session
            question = {"verb": self._verb, "inputs": model.inputs, "outputs": model.outputs, "message": message}
            call = Call(_ASKING, {"id": model.session}, {}, tenant, visit.headers, lambda: question, size, gone)
            return await self._dispatcher.answer(call, lambda reply, _: orjson.dumps(reply, _vector))


def _vector(array: Array) -> orjson.Fragment:
    """A sampler needs a log-density of minus infinity as a number, and readers of JSON take 1e999 for that."""
    text = orjson.dumps(
        array.astype(np.float64) if array.dtype.kind == "f" else array, option=orjson.OPT_SERIALIZE_NUMPY
    )
    if b"null" in text:
        text = encode_json(array).replace(b'"Infinity"', b"1e999").replace(b'"-Infinity"', b"-1e999")
    return orjson.Fragment(text)


def _refusal(problem: Problem) -> Response:
    kind = "UnsupportedFeature" if problem.code == "not_differentiable" else _ERROR_TYPES.get(problem.status)
    error = {"error": {"type": kind or problem.code, "message": problem.detail}}
    # What UM-Bridge has no word for keeps its status, with the field that its clients look at.
    return Response(encode_json(error), 400, media_type=JSON) if kind else refusal(problem, error)
