"""Finds the program for a call, from a cache or from the compiler, and runs it in this process."""

from typing import Any

from gradwire_engine.compiler.printing import StageListings, format_stages
from gradwire_engine.compiler.program import Program, run_once
from gradwire_engine.compiler.stages import compile_plan
from gradwire_engine.core.caching import Cache
from gradwire_engine.core.context import building, require_blocking
from gradwire_engine.core.memory import trim_heap
from gradwire_engine.core.scope import use_scope
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Binding, Dependencies, Minibatch, bind, find_dependencies
from gradwire_engine.model.feed import NO_EXTRAS, Extras, Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.tracing import Query, Results, Trace

_CACHE_BYTES = 64 << 20
_MAX_PROGRAMS = 512
_MAX_RECENT_PROGRAMS = 16
_LARGE_ARENA = 16 << 20

# The keys hold a graph's digest, not the graph, so sessions with the same structure share their programs.
_dependencies = Cache[tuple[bytes, Query[Any], tuple[str, ...]], Dependencies](
    1 << 18, lambda found: max(256, len(found.leaves))
)
_programs = Cache[tuple[bytes, Query[Any], Binding], Program](
    _CACHE_BYTES, lambda program: max(_CACHE_BYTES // _MAX_PROGRAMS, program.weight)
)


def execute(model: Model, query: Query[Any], feed: Feed, extras: Extras = NO_EXTRAS) -> Results:
    program = recent_program(model, query, feed, extras)
    if not program.is_quick:
        require_blocking()
    return run_program(model, program, feed, extras)


def run_program(model: Model, program: Program, feed: Feed, extras: Extras) -> Results:
    return run_once(program, model.program_inputs(program, feed, extras), model.backend.pool)


def recent_program(model: Model, query: Query[Any], feed: Feed, extras: Extras) -> Program:
    """Like `get_program`, but a call with the same shapes as a recent one skips the work of binding."""
    recent = model.recent_programs
    shapes = [(name, x.shape) for arrays in (feed.inputs, extras, feed.resident) for name, x in arrays.items()]
    key = query, feed.training, feed.check_finite, feed.is_rough, feed.batch, len(feed.inputs), *shapes
    if (program := recent.get(key)) is None:
        if len(recent) >= _MAX_RECENT_PROGRAMS:
            recent.clear()
        recent[key] = program = get_program(model, query, feed, extras)
    return program


def get_program(
    model: Model, query: Query[Any], feed: Feed, extras: Extras = NO_EXTRAS, minibatch: Minibatch | None = None
) -> Program:
    """Return the cached program for this call, or trace and compile one."""
    dependencies = get_dependencies(model.graph, query, feed)
    binding = bind(model, dependencies, feed, extras)._replace(minibatch=minibatch)
    key = model.graph.digest, query, binding
    if (program := _programs.get(key)) is None:
        with building(hash(key)):
            if (program := _programs.get(key)) is None:  # Another thread may have compiled it during the wait.
                trace = Trace(model.graph, dependencies, binding)
                with use_scope(trace.scope):
                    _programs[key] = program = compile_plan(trace.plan(query), binding.vectors)
                if program.arena_size > _LARGE_ARENA:
                    trim_heap()  # Otherwise the memory that compiling freed would add to the run's peak.
    return program


def explain(model: Model, query: Query[Any], feed: Feed) -> StageListings:
    """Compile a call without running it, and return the compiler's stages as text."""
    binding = get_binding(model, query, feed)
    trace = Trace(model.graph, get_dependencies(model.graph, query, feed), binding)
    with use_scope(trace.scope):
        return format_stages(trace.plan(query), binding.vectors)


def get_binding(model: Model, query: Query[Any], feed: Feed) -> Binding:
    return bind(model, get_dependencies(model.graph, query, feed), feed)


def get_dependencies(graph: Graph, query: Query[Any], feed: Feed | None = None) -> Dependencies:
    """Validate a query against a graph, and find what it depends on. The result is cached."""
    replaced = tuple(name for name in (feed.inputs if feed else ()) if name not in graph.leaves)
    key = graph.digest, query, replaced
    if (found := _dependencies.get(key)) is None:
        require_blocking()
        query.validate(graph)
        _dependencies[key] = found = find_dependencies(graph, query.computed(), query.variables(), replaced)
    return found
