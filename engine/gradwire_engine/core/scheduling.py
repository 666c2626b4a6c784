"""Shares the interpreter among builds. A build is long work in Python, such as checking a graph or compiling it.

Only a few builds run at once, so that the event loop still gets the interpreter promptly. Each runs for a time slice,
and tenants get slices in rotation. A build counts as new at first, and as slow after some slices. New and slow builds
are counted separately, so a small build never waits for a slow one to end. A build keeps its memory while it waits, so
only a few of each tenant's slow builds advance, and the others wait for those to end.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

SLICE_SECONDS = 0.025
"""The length of a time slice, in the thread's own processor time."""
SLICES_UNTIL_SLOW = 10
"""Counting slices, and not seconds, keeps one long garbage collection from making a build slow."""
MAX_RUNNING = 2
"""How many new builds may run at once. As many slow ones may run beside them."""
MAX_ADVANCING = 4
"""How many slow builds get slices. Tenants share this number equally, but each has at least one."""


@dataclass(eq=False)
class Build:
    tenant: str
    key: Hashable = None
    """A tenant's builds with one key make the same thing, so they run one after another."""
    slices_used: int = 0
    slice_end: float = 0
    queued_at: int = 0
    """The tick of the scheduler's clock at which the build began to wait."""
    may_run: threading.Event = field(default_factory=threading.Event)
    _earliest_end: float = field(default=0, init=False)

    @property
    def is_slow(self) -> bool:
        return self.slices_used >= SLICES_UNTIL_SLOW

    def start_slice(self) -> None:
        self.slice_end = time.thread_time() + SLICE_SECONDS
        self._earliest_end = time.monotonic() + SLICE_SECONDS

    @property
    def has_used_slice(self) -> bool:
        """The thread's own clock costs a system call, so it is read only once the slice could be over."""
        return time.monotonic() >= self._earliest_end and time.thread_time() >= self.slice_end


class Scheduler:
    """Decides which builds may run, and tells them by setting and clearing `may_run`.

    The scheduler has no thread. Each build's own thread waits for `may_run`, and reports when its slice is used.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clock = itertools.count()
        self._builds: list[Build] = []
        """The running and the waiting builds, in order of arrival."""
        self._last_served: dict[tuple[str, bool], int] = {}
        """When each tenant last got a slice, by tenant and by whether the build was slow."""

    def add(self, build: Build) -> None:
        with self._lock:
            self._builds.append(build)
            build.queued_at = next(self._clock)
            self._start_waiting_builds()

    def end_slice(self, build: Build) -> None:
        with self._lock:
            build.may_run.clear()
            build.slices_used += 1
            build.queued_at = next(self._clock)
            self._start_waiting_builds()

    def remove(self, build: Build) -> None:
        with self._lock:
            self._builds.remove(build)
            self._start_waiting_builds()

    def _start_waiting_builds(self) -> None:
        running = Counter(build.is_slow for build in self._builds if build.may_run.is_set())
        waiting = [build for build in self._eligible_builds() if not build.may_run.is_set()]
        while candidates := [build for build in waiting if running[build.is_slow] < MAX_RUNNING]:
            build = min(candidates, key=self._priority)
            self._last_served[build.tenant, build.is_slow] = next(self._clock)
            running[build.is_slow] += 1
            waiting.remove(build)
            build.may_run.set()

    def _priority(self, build: Build) -> tuple[int, int]:
        """Rank first by the tenant that was served longest ago, and then by the build that has waited longest."""
        return self._last_served.get((build.tenant, build.is_slow), -1), build.queued_at

    def _eligible_builds(self) -> Iterator[Build]:
        """Yield all builds but those behind another with the same key, and slow ones beyond their tenant's share."""
        slow_tenants = {build.tenant for build in self._builds if build.is_slow}
        share = max(1, MAX_ADVANCING // max(1, len(slow_tenants)))
        slow_counts = Counter[str]()
        seen_keys = set[tuple[str, Hashable]]()
        for build in self._builds:
            if build.key is not None and (build.tenant, build.key) in seen_keys:
                continue
            seen_keys.add((build.tenant, build.key))
            slow_counts[build.tenant] += build.is_slow
            if not build.is_slow or slow_counts[build.tenant] <= share:
                yield build
