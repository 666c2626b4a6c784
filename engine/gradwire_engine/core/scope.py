"""The state of the graph that is being built, which an op's body may read besides its arguments.

It is held in a context variable, because an op is called as `a + b` and so can take no further argument.
"""

from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from gradwire_engine.core.dtypes import FloatType
from gradwire_engine.core.errors import GraphError, unknown_name_error
from gradwire_engine.core.sizes import UNKNOWN, NamedSize, Size, evaluate_size
from gradwire_engine.core.tensor import Node, Tensor

MAX_BODY_DEPTH = 40  # Each level takes about fifteen of the thousand frames that Python allows.


@dataclass
class NameScope:
    """Names what a Python block creates, and remembers it, so that each trace of the block finds the same."""

    prefix: str
    members: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """The parameters of each layer by their suffixes. A parameter of the block's own has the empty suffix."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many layers of each class without a name the current trace has created."""

    def parameters(self) -> dict[str, Tensor]:
        own = (item for item in self.members.items() if item[0].startswith(self.prefix))
        return {f"{name}.{suffix}".removesuffix("."): x for name, found in own for suffix, x in found.items()}


@dataclass
class Scope:
    """The settings and counters of one graph under construction. `phase` says what a call to an op does.

    recording: A caller builds a graph, and a call to an op adds one node to it.
    checking:  The op's body runs on named sizes, to learn its result's shape or raise an error.
    expanding: The body runs again for one program, on whole sizes, and its primitives are kept.
    """

    phase: Literal["recording", "checking", "expanding"] = "recording"
    float_type: FloatType = "float64"
    training: bool = False
    in_loop: bool = False
    depth: int = 0
    """How many bodies and branches enclose what is being built."""
    names: NameScope | None = None
    node_name: str | None = None
    """The name of the caller's node that is being built."""
    call_count: int = 0
    """How many calls have been recorded for that node."""
    size_names: Collection[str] | None = None
    """The names that a size may have, or None while the whole graph is not known."""
    used_sizes: set[str] = field(default_factory=set)
    """Collects the names that `resolve_size` meets before they are bound."""
    variables: set[Tensor] = field(default_factory=set)
    """Collects the tensors that the call which is being checked differentiates by."""

    # The other fields matter only while expanding.
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The value of each named size."""
    key: Tensor | None = None
    """The key of random draws."""
    draw_count: int = 0
    """How many draws the current call has made. With `node_name` and `call_count`, this identifies a draw."""
    expanded: MutableMapping[Tensor, Tensor] = field(default_factory=dict)
    """The program's tensor for each of the caller's."""
    updates: MutableMapping[Tensor, Tensor] = field(default_factory=dict)
    """New values that a training step gives to parameters that no optimizer moves, such as running statistics."""
    known_conditions: Mapping[Tensor, bool] = field(default_factory=dict)
    """The value of each of the caller's conditions in whose branch the scope lies."""
    updating_nodes: set[Node] = field(default_factory=set)
    """The caller's nodes that have made an update within a branch."""
    check_finite: bool = False
    """Whether a node within a body fails the call if its value is not finite."""
    is_rough: bool = False
    """Whether differential equations are solved to only a few digits, and give NaN where they fail."""
    functions: dict[Hashable, Any] = field(default_factory=dict)
    """The bodies of the graph's own functions, each expanded for one combination of shapes."""
    inlined_equations: Counter[Hashable] = field(default_factory=Counter)
    """How much each of those has added to the program so far."""

    def derive(self, **changes: Any) -> "Scope":
        """Return a copy with some changes. Each node needs two, and `dataclasses.replace` takes ten times as long."""
        scope = object.__new__(Scope)
        scope.__dict__ = self.__dict__ | changes
        return scope

    def enter_body(self, **changes: Any) -> "Scope":
        """Return the scope for a body or a branch. It sees all that is expanded here, and adds nothing to that."""
        if self.depth >= MAX_BODY_DEPTH:
            raise GraphError(f"functions, branches and loops nest at most {MAX_BODY_DEPTH} deep", code="too_deep")
        return self.derive(
            depth=self.depth + 1, expanded=_child(self.expanded), updates=_child(self.updates), **changes
        )

    @property
    def own_updates(self) -> Mapping[Tensor, Tensor]:
        """In a body's scope, the updates that the body itself has made."""
        return self.updates.maps[0] if isinstance(self.updates, ChainMap) else self.updates

    def resolve_size(self, size: Size) -> Size:
        """Check the names in a size from an op's attribute, such as "n + 1". While expanding, compute its value.

        That value may be negative. `resolve_shape` rejects such a one.
        """
        return size if isinstance(size, int) else evaluate_size(size, self._resolve_name)

    def _resolve_name(self, name: str) -> Size:
        if self.phase == "expanding":
            if name not in self.sizes:
                raise GraphError(f"no input gives the size {name!r} a value", code="unknown_size")
            return self.sizes[name]
        if name != UNKNOWN:
            if self.size_names is not None and name not in self.size_names:
                raise unknown_name_error("size", name, self.size_names)
            self.used_sizes.add(name)
        return NamedSize(name)


def _child(table: MutableMapping[Tensor, Tensor]) -> ChainMap[Tensor, Tensor]:
    return table.new_child() if isinstance(table, ChainMap) else ChainMap({}, table)


_current = ContextVar[Scope | None]("scope", default=None)


def current_scope() -> Scope:
    """Return the scope of the enclosing `use_scope`. Outside one, as in the client, return a new default scope."""
    return _current.get() or Scope()


class use_scope:
    """A context manager that makes a scope the current one. `contextmanager` would be slower."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> Scope:
        self._outer = _current.set(self._scope)
        return self._scope

    def __exit__(self, *_: object) -> None:
        _current.reset(self._outer)
