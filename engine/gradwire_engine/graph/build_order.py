"""Builds declarations in topological order, since a document may list its nodes in any order."""

from collections.abc import Container, Iterator, Sequence

from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.errors import GraphError, errors_at, quote
from gradwire_engine.core.scope import current_scope, use_scope
from gradwire_engine.graph.declarations import Declaration, LayerDeclaration
from gradwire_engine.graph.namespace import Namespace

_MAX_CYCLE_NAMES_SHOWN = 20


def build_all(declarations: Sequence[Declaration], namespace: Namespace) -> None:
    """Build each declaration into the namespace, after those that it refers to."""
    scope = current_scope()
    namespace.pending_names = [declaration.name for declaration in declarations]
    for declaration in _sort_topologically(declarations, namespace.own_results):
        require_blocking()
        with errors_at(declaration.name), use_scope(scope.derive(node_name=declaration.name, call_count=0)):
            declaration.build(namespace)


def _layer_owners(declarations: Sequence[Declaration], functions: Container[str]) -> dict[str, str]:
    """Return the node that declares each layer in a function's body. That is the first node to call the function."""
    first_caller: dict[str, Declaration] = {}
    for declaration in reversed(declarations):
        first_caller |= {name: declaration for name in declaration.op_spellings() if name in functions}
    owners: dict[str, str] = {}
    for function in (declaration for declaration in declarations if declaration.defines_function):
        owner, seen = function, set()
        while owner.defines_function and owner.name in first_caller and owner not in seen:
            seen.add(owner)
            owner = first_caller[owner.name]
        owners |= {inner.name: owner.name for inner in function.nested() if isinstance(inner, LayerDeclaration)}
    return owners


def _sort_topologically(declarations: Sequence[Declaration], built: Container[str]) -> Iterator[Declaration]:
    """Yield the declarations, inputs first. The caller must build each into `built` before it takes the next."""
    waiting: dict[str, Declaration] = {}
    for declaration in declarations:
        if declaration.name in waiting or declaration.name in built:
            with errors_at(declaration.name):
                raise GraphError(f"the name {quote(declaration.name)} is taken", code="duplicate_name")
        waiting[declaration.name] = declaration

    # The declaration that defines each name. A node's own name wins over one that a loop's body exports.
    owners = {name: declaration.name for declaration in declarations for name in declaration.global_names()}
    functions = {declaration.name for declaration in declarations if declaration.defines_function}
    if functions:
        owners |= _layer_owners(declarations, functions)
    owners.update((name, name) for name in waiting)

    def unbuilt_inputs(declaration: Declaration) -> Iterator[Declaration]:
        if functions:
            yield from (waiting[name] for name in declaration.op_spellings() if name in functions and name in waiting)
        for reference in declaration.references():
            # `fc.weight` comes from `fc`, and `x.T` from `x`.
            while reference not in built and reference not in owners and "." in reference:
                reference = reference.rpartition(".")[0]
            if owners.get(reference) in waiting:
                yield waiting[owners[reference]]

    # This is a depth-first search with an explicit stack, because a graph may be deeper than Python can recurse.
    for root in declarations:
        path = {root: unbuilt_inputs(root)} if root.name in waiting else {}
        while path:
            current = next(reversed(path))
            needed = next(path[current], None)
            if needed is None:
                path.popitem()
                yield waiting.pop(current.name)
            elif needed in path:
                cycle = [declaration.name for declaration in path][list(path).index(needed) :]
                shown = " -> ".join([*cycle[:_MAX_CYCLE_NAMES_SHOWN], needed.name])
                with errors_at(needed.name):
                    raise GraphError(f"it depends on itself: {shown}", code="cycle")
            else:
                path[needed] = unbuilt_inputs(needed)
