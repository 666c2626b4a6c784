"""The OpenAPI document, made from the table of endpoints."""

import functools
import inspect
import re
from collections import defaultdict

from pydantic import BaseModel

from gradwire_engine.version import VERSION
from gradwire_server.protocol.codecs import JSON, MSGPACK, File
from gradwire_server.protocol.messages import LATEST_JOB
from gradwire_server.protocol.problems import PROBLEM_JSON, Problem
from gradwire_server.routes.examples import EXAMPLE_SESSION, EXAMPLES, Example
from gradwire_server.routes.schemas import Schema, node_schemas, reference, schema_of, tensor_schemas
from gradwire_server.routes.table import ENDPOINTS, Endpoint, Events, Text

_PRECONDITION_HEADERS = [
    {"name": name, "in": "header", "description": meaning, "schema": {"type": "string"}}
    for name, meaning in (
        ("Idempotency-Key", "A repeat of a recent success gets the first reply, and changes nothing."),
        ("Retry-Age", "Seconds since the first attempt. A repeat that is too late to recognise is refused."),
        ("If-Match", "Make the change only if the session is at this version."),
    )
]
_ETAG = {"description": "The session's version, for If-Match.", "schema": {"type": "string"}}
_MEDIA_TYPES = {Text: "text/*", Events: "text/event-stream"}


@functools.cache
def document() -> Schema:
    schemas = tensor_schemas() | node_schemas()

    def add_schema(model: type[BaseModel]) -> Schema:
        """Add the model to the document's components, and return a reference to it."""
        schema = schema_of(model)
        schemas.update(schema.pop("$defs", {}), **{model.__name__: schema})
        return reference(model.__name__)

    def content(model: type[BaseModel]) -> Schema:
        return {media_type: {"schema": add_schema(model)} for media_type in (JSON, MSGPACK)}

    failure = {"description": "An error", "content": {PROBLEM_JSON: {"schema": add_schema(Problem)}}}
    paths: defaultdict[str, Schema] = defaultdict(dict)
    for endpoint in ENDPOINTS:
        success: Schema = {"description": "Success"}
        if endpoint.has_etag:
            success["headers"] = {"ETag": _ETAG}
        for reply in endpoint.reply_types:
            if reply in _MEDIA_TYPES:
                success.setdefault("content", {})[_MEDIA_TYPES[reply]] = {"schema": {"type": "string"}}
                success["content"] |= _file_content(endpoint)
            elif reply is File:
                success.setdefault("content", {}).update(_file_content(endpoint))
            elif issubclass(reply, BaseModel):
                success.setdefault("content", {}).update(content(reply))
        example = EXAMPLES.get(endpoint.name, Example())
        body = content(endpoint.body_type) | _file_content(endpoint) if endpoint.body_type else None
        if body:
            body[JSON]["example"] = example.body
        paths[endpoint.path][endpoint.method.lower()] = {
            "operationId": endpoint.name,
            "summary": inspect.getdoc(endpoint.handler),
            "tags": [endpoint.handler.__module__.rpartition(".")[2]],
            "parameters": _parameters(endpoint, example),
            **({"x-example-requires": list(example.requires)} if example.requires else {}),
            **({"requestBody": {"required": True, "content": body}} if body else {}),
            **({"security": []} if endpoint.is_public else {}),
            "responses": {str(endpoint.status): success, "default": failure},
        }
    info = {"title": "gradwire", "version": VERSION, "summary": "Automatic differentiation as a service"}
    components = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components, "security": [{"key": []}, {}]}


def _file_content(endpoint: Endpoint) -> Schema:
    return {media_type: {"schema": {"type": "string", "format": "binary"}} for media_type in endpoint.files}


def _parameters(endpoint: Endpoint, example: Example) -> list[Schema]:
    in_example = {"id": EXAMPLE_SESSION, "job": LATEST_JOB, "name": example.name}
    in_path = re.findall(r"{(\w+)}", endpoint.path)
    in_query = endpoint.query_type.model_json_schema()["properties"]
    if endpoint.method != "GET" or "session" not in endpoint.sources:
        del in_query["keep_alive"]
    return [
        *(
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": in_example[name]}
            for name in in_path
        ),
        *({"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()),
        *(_PRECONDITION_HEADERS if "preconditions" in endpoint.sources else ()),
    ]
