"""The base classes of all schemas, which turn pydantic's errors into one plain message.

They also accept JSON as R and MATLAB write it, where a list of one item loses its brackets and `{}` becomes `[]`.
"""

import functools
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from gradwire_engine.core.errors import GraphError, quote, suggestion

R = TypeVar("R", bound=BaseModel)

MAPPINGS = (dict, Mapping)
"""The types of a mapping, for `isinstance`. Trying `dict` first makes the usual case several times as quick."""

_Repair: TypeAlias = Callable[[object], object]


class _Schema(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, use_attribute_docstrings=True, arbitrary_types_allowed=True
    )

    @classmethod
    def read(cls, given: object) -> Self:
        return parse_as(cls, given)


class StrictSchema(_Schema):
    """An immutable group of settings that rejects a field it does not know, and suggests the nearest one."""

    model_config = ConfigDict(extra="forbid")
    field_word: typing.ClassVar[str] = "field"
    """What error messages call a field of this schema."""

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, given: Any) -> Any:
        """Reject unknown fields, repair R's and MATLAB's containers, and replace a NumPy type by its name."""
        if isinstance(given, list):
            return given or {}
        if isinstance(given, MAPPINGS):
            known = _field_names(cls)
            repairs = _container_repairs(cls)
            for key, value in given.items():
                if key not in known:
                    raise ValueError(f"unknown {cls.field_word} {quote(key)}{suggestion(str(key), known)}")
                if key in repairs and value is not None:
                    repaired = repairs[key](value)
                    if repaired is not value:
                        given = {**given, key: repaired}
            if "dtype" in given and isinstance(given["dtype"], np.dtype | type):
                return {**given, "dtype": np.dtype(given["dtype"]).name}
        return given


class ConfigSchema(StrictSchema):
    """A schema that callers also construct in Python, where it raises the same errors as in a request."""

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise _to_graph_error(error, fields, self.field_word) from None


class ReplySchema(_Schema):
    """A schema that is sent to callers. A reader ignores the fields that a later release has added."""


def parse_as(model: type[R], given: object) -> R:
    """Validate `given` against any pydantic model, and raise a `GraphError` that explains its first fault."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise _to_graph_error(error, given, getattr(model, "field_word", "field")) from None


def as_list(value: Any) -> Any:
    """Wrap a single item in a list, since R and MATLAB write a list of one item as that item."""
    return [value] if isinstance(value, str | int | float | dict) else value


def _as_list_of_pairs(value: object) -> object:
    is_one_pair = isinstance(value, list) and value and not isinstance(value[0], list | tuple)
    return [value] if is_one_pair else value


def _as_object(value: object) -> object:
    return {} if isinstance(value, list) and not value else value


@functools.cache
def _field_names(schema: type[BaseModel]) -> dict[str, None]:
    """Return the fields as callers spell them. One that is a keyword of Python has an alias."""
    return {field.alias or name: None for name, field in schema.__pydantic_fields__.items()}


@functools.cache
def _container_repairs(schema: type[BaseModel]) -> dict[str, _Repair]:
    """Return a function for each field that can only be a list or an object, to repair R's and MATLAB's form of it."""
    repairs: dict[str, _Repair] = {}
    for name, field in schema.__pydantic_fields__.items():
        members = list(_union_members(field.annotation))
        origins = {typing.get_origin(member) for member in members}
        if origins <= {list, tuple, Sequence}:
            item_type = typing.get_args(members[0])[0]
            repairs[name] = _as_list_of_pairs if typing.get_origin(item_type) is tuple else as_list
        elif origins == {dict}:
            repairs[name] = _as_object
    return repairs


def _union_members(annotation: object) -> Iterator[object]:
    """Yield the types that a value with this annotation can have, other than None."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        yield from _union_members(typing.get_args(annotation)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(annotation):
            yield from _union_members(member)
    elif annotation is not type(None):
        yield annotation


def _to_graph_error(error: ValidationError, given: object, field_word: str) -> GraphError:
    """Explain the first fault in `given`. If the field could have several forms, list what each would need."""
    faults = [(".".join(_path(fault, given)), fault) for fault in error.errors(include_url=False)]
    place, first = faults[0]
    prefix = f"{place}: " if place else ""
    match first["type"]:
        case "missing":
            return GraphError(f"the {field_word} {place!r} is missing")
        case "union_tag_not_found":
            return GraphError(f"{prefix}the field 'kind' is missing")
        case "union_tag_invalid":
            kinds = first["ctx"]["expected_tags"].replace("'", "").split(", ")
            kind = first["ctx"]["tag"]
            return GraphError(f"{prefix}unknown kind {quote(kind)}{suggestion(kind, kinds)}")
        case "value_error":
            message = str(first["ctx"]["error"])
            return GraphError(prefix + message, code=f"unknown_{field_word}" if message.startswith("unknown") else None)
    expected = dict.fromkeys(_describe_expected(fault) for other, fault in faults if other == place)
    return GraphError(f"{prefix}expected {' or '.join(expected)}, got {quote(first['input'])}")


def _describe_expected(fault: ErrorDetails) -> str:
    """Return the words that follow "expected". Most are cut from pydantic's "Input should be ..."."""
    if fault["type"] in ("model_type", "model_attributes_type", "dict_type"):
        return "an object"
    if fault["type"] in ("tuple_type", "list_type", "is_instance_of", "sequence_str"):
        return "a list"
    if fault["type"] == "string_pattern_mismatch" and "(,|$)" in fault["ctx"]["pattern"]:
        return "a list that is separated by commas, such as rows=1,2 or sizes=batch:1,time:64"
    if fault["type"] == "string_pattern_mismatch":
        return "up to 128 ASCII letters, digits, _, . and -, with no . or - in front"
    if fault["type"] == "int_parsing_size":
        return "an integer of at most 63 bits"
    message = fault["msg"].split(", unable")[0].split(", got")[0].split(" after validation")[0]
    return message.partition(" should be ")[2] or message.partition(" should have ")[2] or message


def _path(fault: ErrorDetails, given: Any) -> Iterator[str]:
    """Yield the keys and indices that lead to the fault in `given`.

    Pydantic's own location also names members of unions, which mean nothing to the caller.
    """
    for depth, step in enumerate(fault["loc"], 1):
        in_list = isinstance(given, list | tuple) and isinstance(step, int) and step < len(given)
        if in_list or (isinstance(given, Mapping) and step in given):
            given = given[step]
            yield str(step)
        elif fault["type"] == "missing" and depth == len(fault["loc"]):
            yield str(step)
