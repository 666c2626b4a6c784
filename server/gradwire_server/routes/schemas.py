"""JSON schemas for tensors and nodes, which the engine parses itself and pydantic therefore cannot describe."""

import json
from typing import Any, TypeAlias

from pydantic import BaseModel

from gradwire_engine.core.arrays import NUMBER_WORDS, CooMatrix, SparseGradient
from gradwire_engine.core.dtypes import DTYPES
from gradwire_engine.graph.catalogue import CatalogueEntry, catalogue_entries
from gradwire_engine.graph.declarations import MAX_NAME_LENGTH

Schema: TypeAlias = dict[str, Any]

REFERENCE = "#/components/schemas/{model}"

_MAX_TYPED_AXES = 6
_NAME = {"type": "string", "minLength": 1, "maxLength": MAX_NAME_LENGTH, "description": "Letters, digits, _ and ."}
_INPUT = {"type": ["string", "number", "boolean", "null"], "description": "A node's name, a number, or null to skip"}


def reference(name: str) -> Schema:
    return {"$ref": REFERENCE.format(model=name)}


def schema_of(model: type[BaseModel]) -> Schema:
    """Return a model's schema. pydantic rejects references that it did not make, so models write `x-schema`."""

    def resolve_references(schema: Any) -> Any:
        if isinstance(schema, dict):
            own = {
                key: resolve_references(value)
                for key, value in _adapt_for_generators(schema).items()
                if key != "x-schema"
            }
            return own | reference(schema["x-schema"]) if "x-schema" in schema else own
        return [resolve_references(item) for item in schema] if isinstance(schema, list) else schema

    return dict(resolve_references(model.model_json_schema(ref_template=REFERENCE)))


def _adapt_for_generators(schema: Schema) -> Schema:
    """Move a default into the description, since type generators treat a field that has one as always present."""
    adapted = {key: value for key, value in schema.items() if key != "default"}
    if schema.get("default") is not None and "const" not in schema:
        adapted["description"] = f"{schema.get('description', '')} Default: {json.dumps(schema['default'])}.".strip()
    if "const" in schema.get("properties", {}).get("kind", {}):
        adapted["required"] = ["kind", *schema.get("required", [])]
    return adapted


def closed_object(properties: Schema, required: list[str], description: str) -> Schema:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"description": description, "properties": properties, "required": required}


def tensor_schemas() -> dict[str, Schema]:
    packed = {
        "dtype": {"enum": list(DTYPES)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "data": {"type": "string", "contentEncoding": "base64"},
    }
    element = [{"type": "number"}, {"type": "boolean"}, {"enum": list(NUMBER_WORDS)}]
    # The nesting is written out, because openapi-typescript cannot generate a list type that refers to itself.
    lists: Schema = {"type": "array", "items": {}}
    for _ in range(_MAX_TYPED_AXES):
        lists = {"type": "array", "items": {"anyOf": [reference("Element"), lists]}}
    return {
        "Element": {"anyOf": element},
        "Tensor": {"anyOf": [reference("Element"), reference("TensorList"), reference("PackedTensor")]},
        "Gradient": {"anyOf": [reference("Tensor"), reference("SparseGradient")]},
        "SparseGradient": schema_of(SparseGradient),
        "Matrix": {"anyOf": [reference("Tensor"), reference("CooMatrix")]},
        "CooMatrix": schema_of(CooMatrix),
        "TensorList": lists,
        "PackedTensor": closed_object(packed, list(packed), "Little-endian bytes in row-major order"),
    }


def node_schemas() -> dict[str, Schema]:
    formula = {"name": _NAME, "op": {"const": "formula"}, "expr": {"type": "string"}}
    nodes = {"FormulaNode": closed_object(formula, ["name", "expr"], "A formula over other nodes")}
    built_in = ["formula", *(spelling for entry in catalogue_entries() for spelling in entry.spellings)]
    call = {"name": _NAME, "op": _NAME | {"not": {"enum": built_in}}, "inputs": {"type": "array", "items": _INPUT}}
    nodes["CallNode"] = closed_object(call, ["name", "op"], "A call of one of the graph's own functions")
    shared: dict[str, Schema] = {}
    for entry in catalogue_entries():
        attributes = schema_of(entry.attributes)
        shared |= attributes.get("$defs", {})
        nodes[f"{entry.name}{'Layer' if entry.is_layer else '_node'}"] = _node_schema(entry, attributes)
    return shared | nodes | {"Node": {"anyOf": [reference(name) for name in nodes]}}


def _node_schema(entry: CatalogueEntry, attributes: Schema) -> Schema:
    inputs = {"type": "array", "items": _INPUT, "minItems": entry.min_inputs}
    if entry.max_inputs is not None:
        inputs["maxItems"] = entry.max_inputs
    properties = {"name": _NAME, "op": {"enum": entry.spellings}, "inputs": inputs} | attributes["properties"]
    required = ["name", "op", *["inputs"] * bool(entry.min_inputs)]
    schema = closed_object(properties, required, f"`{entry.form}`: {entry.description}")
    if not entry.is_layer:
        required += attributes.get("required", [])
    else:
        properties["share"] = {"type": "string", "description": "A layer whose parameters and attributes to use"}
        if "required" in attributes:
            schema["anyOf"] = [{"required": attributes["required"]}, {"required": ["share"]}]
    return schema
