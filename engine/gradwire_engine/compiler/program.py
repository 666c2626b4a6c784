"""A compiled program: a flat tape of integers over one planned arena."""

import array
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.codegen.library import kernels_for
from gradwire_engine.codegen.loop_nest import Structure
from gradwire_engine.compiler.arena import plan_arena
from gradwire_engine.compiler.lowering import ARENA
from gradwire_engine.compiler.plan import ResultKey
from gradwire_engine.compiler.statements import Instruction, View
from gradwire_engine.core.allowance import Stopped, current_allowance
from gradwire_engine.core.dtypes import ITEMSIZE, Array, DType
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.memory import address, allocate, check_bytes, copied, is_readable
from gradwire_engine.runtime import runner
from gradwire_engine.runtime.team import Team
from gradwire_engine.runtime.timing import Timing
from gradwire_engine.runtime.workspace import workspace

_QUICK_SECONDS = 300e-6
_SMALL_BYTES = 64 << 10
_ALONE = nullcontext((0, 1))


class Port(NamedTuple):
    """An array outside the arena, and its entry in a run's table of addresses."""

    base: int
    shape: tuple[int, ...]
    dtype: DType
    written: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ITEMSIZE[self.dtype]


class Outcome(NamedTuple):
    passes: int
    results: dict[ResultKey, Array]
    error: GradwireError | Stopped | None


class Program:
    """Any number of threads can run it at once."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        inputs: Mapping[Any, Port],
        results: Mapping[ResultKey, Port],
        bases: int,
    ) -> None:
        self.inputs, self.results, self._bases = inputs, results, bases
        offsets, self.arena_size = plan_arena(instructions)
        check_bytes(self.arena_size + sum(port.size for port in results.values()), "this call")
        generated = kernels_for(i.kernel for i in instructions if isinstance(i.kernel, Structure))
        self.kernels = [generated[i.kernel] if isinstance(i.kernel, Structure) else i.kernel for i in instructions]
        """Keeps their code loaded."""
        self.is_parallel = any(instruction.chunks > 1 for instruction in instructions)
        self._has_small_results = sum(port.size for port in results.values()) <= _SMALL_BYTES
        self._timing = Timing()
        self._failures: dict[int, Callable[[int], GradwireError]] = {}
        tape: list[int] = []
        state, commits = {port.base for port in inputs.values() if port.written}, []
        for instruction, kernel in zip(instructions, self.kernels, strict=True):
            assert kernel is not None
            words: list[int] = []
            for word in instruction.words:
                if isinstance(word, View):
                    base, start = word.buffer.base or ARENA, offsets.get(word.buffer, 0)
                    words += (base, start + word.offset * word.itemsize)
                else:
                    words.append(word)
            if any(view.buffer.base in state for view in instruction.writes):
                commits.append(len(tape))
            if instruction.failure:
                self._failures[len(tape)] = instruction.failure
            tape += (kernel.address, instruction.chunks, instruction.length, *words)
        self._tape = np.array(tape, np.int64)
        self._tape_words = address(self._tape), min(commits, default=len(tape)), len(tape)

    @property
    def is_quick(self) -> bool:
        """Whether a run takes less time than handing it to another thread would cost."""
        return self._has_small_results and self._timing.least < _QUICK_SECONDS

    @property
    def weight(self) -> int:
        """About how many bytes it holds."""
        return 4 * self._tape.nbytes

    def run(self, arrays: Mapping[Any, Array], team: Team | None = None) -> dict[ResultKey, Array]:
        results = {key: allocate(port.shape, port.dtype) for key, port in self.results.items()}
        _, error = self._execute(1, arrays, {}, results, team, None, pausing=False)
        if error:
            raise error
        return results

    def repeat(
        self,
        passes: int,
        arrays: Mapping[Any, Array],
        streams: Mapping[Any, Array],
        team: Team | None,
        threads: int | None = None,
        *,
        pausing: bool = False,
    ) -> Outcome:
        """Run up to `passes` times in one call to the runner. Each stream, and each result, has a row a pass.

        If `pausing`, the run ends early when the allowance asks for a pause.
        """
        results = {key: allocate((passes, *port.shape), port.dtype) for key, port in self.results.items()}
        done, error = self._execute(passes, arrays, streams, results, team, threads, pausing)
        return Outcome(done, results, error)

    def _execute(
        self,
        passes: int,
        arrays: Mapping[Any, Array],
        streams: Mapping[Any, Array],
        results: Mapping[ResultKey, Array],
        team: Team | None,
        threads: int | None,
        pausing: bool,
    ) -> tuple[int, GradwireError | Stopped | None]:
        slots, held = self._bases, []
        table = array.array("q", bytes(16 * slots))
        for slot, port in self.inputs.items():
            if slot in streams:
                given, shape, table[slots + port.base] = streams[slot], (passes, *port.shape), port.size
            else:
                given, shape = arrays[slot], port.shape
            if given.shape != shape or given.dtype != port.dtype:
                raise TypeError(f"{slot} must be {port.dtype}{shape}, got {given.dtype}{given.shape}")
            if not is_readable(given):
                assert not port.written, f"{slot} is changed in place, so it must come from allocate"
                held.append(given := copied(given))
            table[port.base] = address(given)
        for key, port in self.results.items():
            table[port.base], table[slots + port.base] = address(results[key]), results[key].nbytes // passes

        start, allowance = time.perf_counter(), current_allowance()
        helpers = team.seats(threads) if team and self.is_parallel and self._timing.wants_helpers() else _ALONE
        with workspace(self.arena_size) as space, helpers as (board, seats):
            table[ARENA], bases = space.arena, table.buffer_info()[0]
            tape, commit, end = self._tape_words
            stop, pause = allowance.stop_at, allowance.pause_at if pausing else 0
            done = runner.run(tape, commit, end, bases, slots, passes, stop, pause, board, seats, space.scratch)
            if done < 0:
                number, place = space.words[:2].tolist()
                return ~done, Stopped() if place == runner.STOPPED else self._failures[place](number)
        self._timing.record((time.perf_counter() - start) / done, seats > 1)
        return done, None
