"""Each call is written once, as a coroutine, and is blocking or awaitable by the class that it is reached through.

Under a blocking transport the coroutine never suspends, so it runs to its end with no event loop.
"""

import functools
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")


class Blocking:
    """Its calls return their results."""


class Awaiting:
    """Its calls return coroutines."""


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: R = end.value
        return result
    raise RuntimeError("a blocking call tried to suspend")


class call(Generic[P, R]):
    """Decorates a method that talks to the server."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        self.coroutine = method
        self.__doc__ = method.__doc__

        @functools.wraps(method)
        def blocking(*arguments: Any, **keywords: Any) -> R:
            return finish(method(*arguments, **keywords))

        self._blocking = blocking

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Blocking, owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(self, instance: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return (self._blocking if isinstance(instance, Blocking) else self.coroutine).__get__(instance)


async def settled(result: Any) -> Any:
    """What a call gives, whether it was to a library's blocking form or to its awaited one."""
    return await result if isinstance(result, CoroutineType) else result


async def close(resource: Any, *, blocking: bool) -> None:
    await settled(resource.close() if blocking else resource.aclose())
