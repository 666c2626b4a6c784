"""A compiled program, and the Python side of running it. A warm call needs no other module of the compiler.

Bytecode holds no address of an array. It refers to one by an index into a run's base table and an offset, so that
many runs can share a program. The table holds the addresses of the run's arena, inputs and results.
"""

import array
import math
import time
from bisect import bisect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.codegen.kernel_cache import GeneratedKernel
from gradwire_engine.compiler.plan import ResultKey
from gradwire_engine.core.cancellation import Cancelled
from gradwire_engine.core.context import current_context
from gradwire_engine.core.dtypes import ITEMSIZE, Array, DType
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_engine.core.memory import address, allocate, copy_array, is_kernel_readable
from gradwire_engine.runtime import runner
from gradwire_engine.runtime.native import SCRATCH_BYTES, WORD_BYTES, FixedKernel
from gradwire_engine.runtime.thread_pool import NO_POOL, ThreadPool

_QUICK_SECONDS = 300e-6
_MAX_QUICK_RESULT_BYTES = 64 << 10

_ALWAYS_PARALLEL_SECONDS = 1e-3
_RUNS_PER_TRIAL = 64
_MIN_BURST_PASSES = 64
_EARLY_RUNS, _EARLY_RUNS_PER_TRIAL = 16, 4

_MAX_IDLE_WORKSPACES = 4
_MAX_IDLE_ARENA_BYTES = 256 << 20


class ExternalArray(NamedTuple):
    """One of a program's inputs or results. These lie outside the arena."""

    base: int
    """The array's index in the base table."""
    shape: tuple[int, ...]
    dtype: DType
    written: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


@dataclass(eq=False)
class Program:
    """Bytecode, and what a run of it needs. Any number of threads can run one program at once."""

    bytecode: Array
    update_start: int
    """The position of the first instruction that writes state, or the bytecode's length if none does."""
    repeat_start: int
    """Where a further run may start, if only the plan's `varying` input has changed."""
    failures: Mapping[int, Callable[[int], GradwireError]]
    """For the position of each instruction that can fail, a function from the number it reports to the error."""
    kernels: Sequence["FixedKernel | GeneratedKernel | Program"]
    """Each instruction's kernel, and the programs that instructions run. These references keep the code loaded."""
    inputs: Mapping[Any, ExternalArray]
    results: Mapping[ResultKey, ExternalArray]
    base_count: int
    arena_size: int
    is_parallel: bool
    """Whether any instruction has several chunks for threads to share."""

    def __post_init__(self) -> None:
        self.timing, self.burst_timing = Timing(), Timing()
        """A burst of many passes wakes the other threads only once, so they may pay for it and not for one pass."""
        self.bytecode_address, self.end = address(self.bytecode), len(self.bytecode)
        self._has_small_results = sum(result.size for result in self.results.values()) <= _MAX_QUICK_RESULT_BYTES

    @property
    def is_quick(self) -> bool:
        """Whether a run takes less time than handing it to another thread would cost."""
        return self._has_small_results and self.timing.fastest < _QUICK_SECONDS

    @property
    def weight(self) -> int:
        """An estimate of the bytes that the program holds, for the program cache."""
        return 4 * self.bytecode.nbytes


class Timing:
    """Recent times of one pass of a program, which decide whether the next run uses the thread pool."""

    def __init__(self) -> None:
        self.fastest = math.inf
        """The shortest time so far, in seconds. It is what a pass takes on an idle machine."""
        self._runs = 0
        self._serial = deque([math.inf], maxlen=3)
        self._parallel = deque([math.inf], maxlen=3)

    def choose_parallel(self) -> bool:
        """Choose the way that was faster lately, but try the other now and then. A long pass is always parallel."""
        self._runs += 1
        serial, parallel = min(self._serial.copy()), min(self._parallel.copy())  # Other threads may be appending.
        is_trial = self._runs % (_EARLY_RUNS_PER_TRIAL if self._runs < _EARLY_RUNS else _RUNS_PER_TRIAL) == 0
        return parallel > _ALWAYS_PARALLEL_SECONDS or (parallel < serial) != is_trial

    def record(self, seconds: float, was_parallel: bool) -> None:
        self.fastest = min(self.fastest, seconds)
        (self._parallel if was_parallel else self._serial).append(seconds)


class Workspace:
    """The memory that one run works in: its arena, and the scratch memory of the thread that runs it."""

    def __init__(self, arena_bytes: int) -> None:
        self.arena_bytes = arena_bytes
        self.scratch = allocate([SCRATCH_BYTES // WORD_BYTES], "int64")
        self._arena = allocate([arena_bytes], "uint8")
        self.scratch_address, self.arena_address = address(self.scratch), address(self._arena)

    def release(self) -> None:
        if len(_idle_workspaces) < _MAX_IDLE_WORKSPACES and self.arena_bytes <= _MAX_IDLE_ARENA_BYTES:
            _idle_workspaces.append(self)


_idle_workspaces: list[Workspace] = []


def _acquire_workspace(arena_bytes: int) -> Workspace:
    """Return an idle or a new workspace, which is the caller's alone until it is released."""
    try:
        workspace = _idle_workspaces.pop()
    except IndexError:
        return Workspace(arena_bytes)
    return workspace if workspace.arena_bytes >= arena_bytes else Workspace(arena_bytes)


def drop_idle_workspaces() -> None:
    _idle_workspaces.clear()


_SERIAL = nullcontext(NO_POOL)


class Execution:
    """A run of a program, which can be paused and resumed.

    By default it makes one pass. If `passes` is given, it makes that many in one call of the runner, as a training job
    does. The results then have a leading axis with a row for each pass, and so do the inputs that are in `streams`.
    """

    def __init__(self, program: Program, passes: int | None = None, streams: Mapping[Any, Array] = {}) -> None:
        self.passes = passes or 1
        self.completed = 0
        self._program, self._streams = program, streams
        self._pass_axis = () if passes is None else (passes,)
        self._position = 0
        self._workspace: Workspace | None = None
        self._bound_inputs: list[Array] = []  # The table holds bare addresses, so these must be kept alive.
        # The table's second half says how many bytes each address advances by after a pass.
        self._table = table = array.array("q", bytes(2 * WORD_BYTES * program.base_count))
        self.results: dict[ResultKey, Array] = {}
        for key, external in program.results.items():
            self.results[key] = result = allocate(self._pass_axis + external.shape, external.dtype)
            table[external.base] = address(result)
            table[program.base_count + external.base] = result.nbytes // self.passes

    def advance(
        self, arrays: Mapping[Any, Array], pool: ThreadPool | None, threads: int | None = None, *, pausing: bool = False
    ) -> GradwireError | Cancelled | None:
        """Run the remaining passes. An error is returned, so that the caller can first wait for concurrent runs.

        With `pausing`, a request to pause makes this return early, at a point where the state holds only whole passes.
        A later call resumes, with the same arrays or with copies of those that the program writes.
        """
        program, token = self._program, current_context().token
        start_time, start_position = time.perf_counter(), self._position
        try:
            workspace = self._bind(arrays)
        except BusyError as out_of_memory:
            return out_of_memory

        timing = program.burst_timing if self.passes >= _MIN_BURST_PASSES else program.timing
        leading = pool.lead(threads) if pool and program.is_parallel and timing.choose_parallel() else _SERIAL
        with leading as (queue, workers):
            status = runner.run(
                program.bytecode_address,
                start_position,
                program.update_start,
                program.end,
                self._table.buffer_info()[0],
                program.base_count,
                self.passes - self.completed,
                token.cancel_address,
                token.pause_address if pausing else 0,
                queue,
                workers,
                workspace.scratch_address,
            )
        self._position = workspace.scratch.item(runner.POSITION)

        if status < 0:
            self.completed += ~status
            error = self._failure()
            workspace.release()
            return error
        self.completed += status
        if self.completed == self.passes:
            workspace.release()
        if status and start_position == self._position == 0:  # Only whole passes are timed.
            timing.record((time.perf_counter() - start_time) / status, workers > 1)
        return None

    def native_call(self, arrays: Mapping[Any, Array]) -> Array:
        """Run the prologue, and return the words with which compiled code can run the rest, while this object lives.

        They are the runner's `bytecode`, `position`, `end`, `bases`, `base_count`, `cancel_flag` and `scratch`.
        """
        program, scratch = self._program, self._bind(arrays).scratch_address
        for base in range(program.base_count):
            self._table[program.base_count + base] = 0  # Every run writes its results to the same place.
        code, start, cancel_flag = (
            program.bytecode_address,
            program.repeat_start,
            current_context().token.cancel_address,
        )
        bases = self._table.buffer_info()[0], program.base_count
        if runner.run(code, 0, start, start, *bases, 1, cancel_flag, 0, *NO_POOL, scratch) < 0:
            raise self._failure()
        return np.array([code, start, program.end, *bases, cancel_flag, scratch], np.int64)

    def _failure(self) -> GradwireError | Cancelled:
        assert self._workspace is not None
        position, detail = map(self._workspace.scratch.item, (runner.POSITION, runner.FAILURE_DETAIL))
        return Cancelled() if position == runner.CANCELLED else self._program.failures[position](detail)

    def _bind(self, arrays: Mapping[Any, Array]) -> Workspace:
        self._bind_inputs(arrays)
        workspace = self._workspace = self._workspace or _acquire_workspace(self._program.arena_size)
        self._table[runner.ARENA_BASE] = workspace.arena_address
        return workspace

    def _bind_inputs(self, arrays: Mapping[Any, Array]) -> None:
        """Put the inputs' addresses into the base table. A resumed run binds only the inputs that it writes."""
        program, table = self._program, self._table
        is_resumed = self._workspace is not None
        for slot, external in program.inputs.items():
            if is_resumed and not external.written:
                continue
            if slot in self._streams:
                given, shape = self._streams[slot], self._pass_axis + external.shape
                table[program.base_count + external.base] = external.size
            else:
                given, shape = arrays[slot], external.shape
            if given.shape != shape or given.dtype != external.dtype:
                raise TypeError(f"{slot} must be {external.dtype}{shape}, got {given.dtype}{given.shape}")
            if not is_kernel_readable(given):
                assert not external.written, f"{slot} is changed in place, so it must come from allocate"
                given = copy_array(given)
            start = address(given)
            if table[external.base] != start:
                table[external.base] = start
                self._bound_inputs.append(given)
        if len(self._bound_inputs) > len(program.inputs):
            self._drop_replaced_inputs()

    def _drop_replaced_inputs(self) -> None:
        """Keep only the arrays that the table points into. A paused loop's cursor may still be in a replaced one."""
        pointers = sorted(self._table[: self._program.base_count])
        self._bound_inputs = [
            x for x in self._bound_inputs if bisect(pointers, address(x) + x.nbytes) > bisect(pointers, address(x) - 1)
        ]


def run_once(program: Program, arrays: Mapping[Any, Array], pool: ThreadPool | None = None) -> dict[ResultKey, Array]:
    run = Execution(program)
    if error := run.advance(arrays, pool):
        raise error
    return run.results
