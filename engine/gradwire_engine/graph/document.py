"""Reads untrusted JSON nodes: checks what all nodes have in common, and picks each one's `Declaration` by its op."""

import difflib
import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import cast

from gradwire_engine import nn, ops  # noqa: F401 - importing them fills OPERATIONS and LAYERS
from gradwire_engine.core.context import current_context, require_blocking
from gradwire_engine.core.errors import GraphError, errors_at, quote, suggestion, unknown_name_error
from gradwire_engine.core.layer import LAYERS
from gradwire_engine.core.leaves import LEAVES
from gradwire_engine.core.operation import ALIASES, OPERATIONS
from gradwire_engine.graph.bodies import BodyDeclaration
from gradwire_engine.graph.declarations import (
    Declaration,
    FormulaDeclaration,
    LayerDeclaration,
    LeafDeclaration,
    NodeFields,
    OpDeclaration,
    check_name,
)
from gradwire_engine.graph.functions import RESERVED_NAMES, CallDeclaration, FunctionDeclaration
from gradwire_engine.graph.loops import OdeintDeclaration, RootDeclaration, ScanDeclaration, WhileDeclaration

NODES_WITH_BODIES: dict[str, type[BodyDeclaration]] = {
    "function": FunctionDeclaration,
    "scan": ScanDeclaration,
    "while_loop": WhileDeclaration,
    "root": RootDeclaration,
    "odeint": OdeintDeclaration,
}
_DECLARATION_BY_OP: dict[str, type[Declaration]] = {
    **dict.fromkeys(LEAVES, LeafDeclaration),
    **dict.fromkeys([*OPERATIONS, *ALIASES], OpDeclaration),
    **dict.fromkeys(LAYERS, LayerDeclaration),
}


def read_declarations(nodes: Sequence[object], outer_functions: Mapping[str, object]) -> list[Declaration]:
    """Read a list of nodes, which may call the outer functions and those that the list itself defines."""
    names = [node.get("name") for node in nodes if isinstance(node, Mapping) and node.get("op") == "function"]
    own = {name: None for name in names if isinstance(name, str) and name not in RESERVED_NAMES}
    functions = ChainMap[str, object](dict(own), cast(dict[str, object], outer_functions)) if own else outer_functions
    declarations = []
    for position, node in enumerate(nodes):
        require_blocking()
        declarations.append(_read_declaration(position, node, functions))
    return declarations


def _read_declaration(position: int, node: object, functions: Mapping[str, object]) -> Declaration:
    """Return the declaration of a node. Its `position` in its list identifies it in errors while it has no name."""
    if not isinstance(node, Mapping) or not all(isinstance(key, str) for key in node):
        raise GraphError(f"nodes[{position}] must be an object with a name, and an op or an expr; got {quote(node)}")
    if "name" not in node:
        raise GraphError(f"nodes[{position}] has no name{_misspelling_hint('name', node)}", code="bad_name")
    name = node["name"]
    fields = {key: value for key, value in node.items() if value is not None or key not in ("op", "expr")}
    with errors_at(name if isinstance(name, str) else None):
        check_name(name)
        op = fields.get("op", "formula" if "expr" in fields else None)
        if not isinstance(op, str):
            hint = _misspelling_hint("op", fields) or _misspelling_hint("expr", fields)
            raise GraphError(f"it needs an op or an expr, as text{hint}")
        if not (op in _DECLARATION_BY_OP or op in NODES_WITH_BODIES or op in functions or op == "formula"):
            raise unknown_name_error("op", op, [*functions, *_DECLARATION_BY_OP, *NODES_WITH_BODIES, "formula"])
        if "inputs" not in fields and (hint := _misspelling_hint("inputs", fields)):
            raise GraphError(f"it has no inputs{hint}", code="unknown_field")
        _check_fits_json(fields, is_leaf=op in LEAVES)
        if op in functions:
            return CallDeclaration(name, fields)
        if op == "formula":
            return FormulaDeclaration(name, fields, functions)
        if op in NODES_WITH_BODIES:
            return NODES_WITH_BODIES[op](name, fields, lambda body: read_declarations(body, functions))
        return _DECLARATION_BY_OP[op](name, fields)


def _check_fits_json(fields: NodeFields, is_leaf: bool) -> None:
    """Reject bytes and deep nesting. A node is kept as it was written, so JSON must be able to hold it."""
    level = [value for key, value in fields.items() if key != "body" and not (is_leaf and key == "value")]
    max_depth = current_context().limits.nesting
    for _ in range(max_depth + 1):
        if not level:
            return
        next_level: list[object] = []
        for value in level:
            if isinstance(value, bytes):
                raise GraphError(f"only a packed tensor holds bytes, got {quote(value)}")
            if isinstance(value, dict):
                next_level += [*value, *value.values()]
            elif isinstance(value, list):
                next_level += value
        level = next_level
    raise GraphError(f"it nests more than {max_depth} deep", code="too_deep")


def _misspelling_hint(expected: str, fields: NodeFields) -> str:
    """Return the end of a message that points to a field which resembles the missing one, or "" if none does."""
    near = _find_near_miss(expected, *[key.lower()[:100] for key in fields])
    return f"; the field {near[0]!r} is unknown{suggestion(expected, [expected])}" if near else ""


@functools.lru_cache(16)  # Every leaf and formula is checked for a misspelling of "inputs".
def _find_near_miss(expected: str, *keys: str) -> list[str]:
    return difflib.get_close_matches(expected, keys, n=1, cutoff=0.7)
