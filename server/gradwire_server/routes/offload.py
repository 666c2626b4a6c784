"""The threads on which blocking calls run.

No tenant or session can occupy them all. A call is cancelled when its caller disconnects or its time runs out.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from gradwire_engine.core.cancellation import Cancelled, CancelToken
from gradwire_engine.core.context import CallContext
from gradwire_engine.core.errors import BusyError
from gradwire_server.protocol.problems import CallerLeftError, QuotaError, too_slow_error
from gradwire_server.settings import Settings

R = TypeVar("R")

WaitForDisconnect: TypeAlias = Callable[[], Awaitable[object]]
"""Returns once the caller has closed its connection."""

DISCONNECT_WATCH_DELAY_SECONDS = 0.05
"""Most calls end sooner than this, and so never pay for a task that watches their connection."""


def caller_left_error() -> CallerLeftError:
    return CallerLeftError("the caller left, so the call was stopped")


class OffloadPool:
    def __init__(self, settings: Settings, context: CallContext) -> None:
        self._context = context
        self._max_seconds = settings.max_call_seconds
        self._max_calls = settings.max_calls
        self._tenants = set(settings.tenants_by_key.values())
        self._max_calls_per_session = self._max_calls // 4
        self._max_calls_per_tenant = self._max_calls // 2 if len(self._tenants) > 1 else self._max_calls
        self._reserved_per_tenant = self._max_calls // (2 * len(self._tenants) or 1)
        """How many calls each tenant can have under way, however busy the others are."""
        self._executor = ThreadPoolExecutor(self._max_calls, "gradwire-call")
        self._counts = Counter[tuple[str, ...]]()
        """The calls under way: all of them under `()`, and others under `(tenant,)` and `(tenant, session)`."""

    @property
    def active_calls(self) -> int:
        return self._counts[()]

    async def run(self, work: Callable[[], R], tenant: str, session: str, wait_for_disconnect: WaitForDisconnect) -> R:
        token, loop = CancelToken(), asyncio.get_running_loop()
        disconnect: asyncio.Future[Any] | None = None

        def run_in_context() -> R:
            with self._context.derive(tenant=tenant, token=token):
                return work()

        def watch_connection() -> None:
            nonlocal disconnect
            disconnect = asyncio.ensure_future(wait_for_disconnect())
            disconnect.add_done_callback(lambda _: token.cancel())

        with self._admit(tenant, session):
            watch_timer = loop.call_later(DISCONNECT_WATCH_DELAY_SECONDS, watch_connection)
            deadline_timer = loop.call_later(self._max_seconds, token.cancel)
            try:
                return await loop.run_in_executor(self._executor, run_in_context)
            except Cancelled:
                if disconnect and disconnect.done():
                    raise caller_left_error() from None
                raise too_slow_error(self._max_seconds) from None
            finally:
                token.cancel()  # If this task was cancelled, the work is still running.
                watch_timer.cancel()
                deadline_timer.cancel()
                if disconnect:
                    disconnect.cancel()

    def close(self) -> None:
        self._executor.shutdown()

    @contextmanager
    def _admit(self, tenant: str, session: str) -> Iterator[None]:
        if session and self._counts[tenant, session] >= self._max_calls_per_session:
            raise QuotaError(f"{self._max_calls_per_session} calls are under way on this session, which is the limit")
        if self.active_calls >= self._max_calls:
            raise BusyError(f"{self._max_calls} calls are under way on the server, which is the limit")
        if (own := self._counts[tenant,]) >= self._max_calls_per_tenant or not self._leaves_reserves(tenant):
            raise QuotaError(f"{own} of your calls are under way, which is the limit")
        this_call = Counter([(), (tenant,), (tenant, session)])
        self._counts.update(this_call)
        try:
            yield
        finally:
            self._counts -= this_call

    def _leaves_reserves(self, tenant: str) -> bool:
        """Whether one more call of this tenant leaves every other tenant its reserved threads."""
        if self.active_calls < self._max_calls // 2 or self._counts[tenant,] < self._reserved_per_tenant:
            return True
        others = self._tenants - {tenant}
        unused = sum(max(0, self._reserved_per_tenant - self._counts[other,]) for other in others)
        return self.active_calls + unused < self._max_calls
