"""The context of the call that a thread is working on. Code that may be slow or large consults it first.

The context only carries things. Limits are defined in `limits`, cancelling in `cancellation`, and time slices in
`scheduling`.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from gradwire_engine.core.cancellation import NEVER_CANCELLED, POLL_SECONDS, Cancelled, CancelToken
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.limits import Limits, MemoryBudget
from gradwire_engine.core.scheduling import Build, Scheduler

_PRIMITIVES_PER_NODE = 20


class WouldBlock(Exception):
    """A non-blocking call reached slow work. It has changed nothing, so it can be repeated on a worker thread."""


@dataclass(eq=False)
class CallContext:
    """The limits, budget, tenant and cancel token of one call. A `with` block makes them current.

    Each block needs an instance of its own, from `derive`.
    """

    limits: Limits
    budget: MemoryBudget
    tenant: str = ""
    token: CancelToken = NEVER_CANCELLED
    may_block: bool = True
    """False on the event loop, where slow work raises `WouldBlock`."""
    _primitives: int = field(default=0, init=False)

    def derive(
        self,
        *,
        limits: Limits | None = None,
        tenant: str | None = None,
        token: CancelToken | None = None,
        may_block: bool = True,
    ) -> "CallContext":
        """A context for new work, which inherits the budget, and the limits, tenant and token that are not given."""
        tenant = self.tenant if tenant is None else tenant
        return CallContext(limits or self.limits, self.budget, tenant, token or self.token, may_block)

    def __enter__(self) -> Self:
        self._outer = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._outer)

    def count_primitives(self, count: int) -> None:
        """Refuse a graph that expands too far. A few nested derivatives can stand for millions of primitives."""
        safepoint()
        self._primitives += count
        limit = max(self.limits.nodes * _PRIMITIVES_PER_NODE, 10**5)
        if self._primitives > limit and self is not DEFAULT_CONTEXT:
            raise LimitError(f"the graph expands to more than {limit:,} operations", code="too_many_nodes")


DEFAULT_CONTEXT = CallContext(Limits(), MemoryBudget())
"""The context outside any call, as when a client builds a graph."""
_current = ContextVar("call_context", default=DEFAULT_CONTEXT)
current_context = _current.get

_scheduler = Scheduler()  # There is one per process, because what it shares out is the interpreter.
_current_build = ContextVar[Build | None]("build", default=None)


def safepoint() -> None:
    """Raise if the call has been cancelled. Inside `building`, also yield to other builds once the slice is used."""
    if _current.get().token.is_cancelled:
        raise Cancelled
    if (build := _current_build.get()) and build.has_used_slice:
        _scheduler.end_slice(build)
        _wait_until_scheduled(build)


def require_blocking() -> None:
    """Call this before compiling, waiting, or computing for longer than a switch of threads would take."""
    if not _current.get().may_block:
        raise WouldBlock
    safepoint()


def ignore_cancellation() -> CallContext:
    """Return a context in which cancelled work can still report what it has reached."""
    return _current.get().derive(token=NEVER_CANCELLED)


@contextmanager
def building(key: Hashable = None) -> Iterator[None]:
    """Mark long work in Python. It yields to other builds at each `safepoint`, so it must hold no shared lock.

    The block first waits for any earlier build of the same tenant with the same `key`.
    """
    require_blocking()
    outer = _current_build.set(build := Build(_current.get().tenant, key))
    _scheduler.add(build)
    try:
        _wait_until_scheduled(build)
        yield
    finally:
        _scheduler.remove(build)
        _current_build.reset(outer)


def _wait_until_scheduled(build: Build) -> None:
    while not build.may_run.wait(POLL_SECONDS):
        if _current.get().token.is_cancelled:
            raise Cancelled
    build.start_slice()
