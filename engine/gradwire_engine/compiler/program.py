"""A compiled program: a flat tape of integers over one planned arena."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.compiler.arena import plan_arena
from gradwire_engine.compiler.lowering import ARENA
from gradwire_engine.compiler.plan import ResultKey
from gradwire_engine.compiler.statements import Instruction, View
from gradwire_engine.core.dtypes import ITEMSIZE, Array, DType
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.memory import address, allocate, check_bytes, copied, is_readable
from gradwire_engine.runtime import runner
from gradwire_engine.runtime.team import Team
from gradwire_engine.runtime.workspace import workspace

_QUICK_SECONDS = 300e-6
_SMALL_BYTES = 64 << 10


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
    error: GradwireError | None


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
        self.kernels = [instruction.kernel for instruction in instructions]  # keeps their code loaded
        self.is_parallel = any(instruction.chunks > 1 for instruction in instructions)
        self._has_small_results = sum(port.size for port in results.values()) <= _SMALL_BYTES
        self.is_quick = False
        """Whether its latest run was over in less time than handing it to another thread would cost."""
        self._failures: dict[int, Callable[[int], GradwireError]] = {}
        tape: list[int] = []
        for instruction in instructions:
            assert instruction.kernel is not None
            words: list[int] = []
            for word in instruction.words:
                if isinstance(word, View):
                    base, start = word.buffer.base or ARENA, offsets.get(word.buffer, 0)
                    words += (base, start + word.offset * word.itemsize)
                else:
                    words.append(word)
            if instruction.failure:
                self._failures[len(tape)] = instruction.failure
            tape += (instruction.kernel.address, instruction.chunks, instruction.length, *words)
        self._tape = np.array(tape, np.int64)
        self._tape_address = address(self._tape)

    def run(self, arrays: Mapping[Any, Array], team: Team | None = None) -> dict[ResultKey, Array]:
        start = time.perf_counter()
        outcome = self.repeat(1, arrays, {}, team)
        self.is_quick = self._has_small_results and not outcome.error and time.perf_counter() - start < _QUICK_SECONDS
        if outcome.error:
            raise outcome.error
        return {key: result[0, ...] for key, result in outcome.results.items()}

    def repeat(
        self,
        passes: int,
        arrays: Mapping[Any, Array],
        streams: Mapping[Any, Array],
        team: Team | None,
        threads: int | None = None,
    ) -> Outcome:
        """Run up to `passes` times in one call to the runner. Each stream, and each result, has a row a pass."""
        results = {key: allocate((passes, *port.shape), port.dtype) for key, port in self.results.items()}
        table, held = [0] * (2 * self._bases), []
        for slot, port in self.inputs.items():
            streamed = slot in streams
            array = streams[slot] if streamed else arrays[slot]
            if array.shape != ((passes, *port.shape) if streamed else port.shape) or array.dtype != port.dtype:
                raise TypeError(f"{slot} must be {port.dtype}{port.shape}, got {array.dtype}{array.shape}")
            if not is_readable(array):
                assert not port.written, f"{slot} is changed in place, so it must come from allocate"
                held.append(array := copied(array))
            table[port.base], table[self._bases + port.base] = address(array), port.size * streamed
        for key, port in self.results.items():
            table[port.base], table[self._bases + port.base] = address(results[key]), port.size

        helpers = team.seats(threads) if team and self.is_parallel else nullcontext((0, 1))
        with workspace(self.arena_size) as space, helpers as (board, seats):
            table[ARENA] = space.arena
            bases = np.array(table, np.int64)
            done = runner.run(
                self._tape_address, len(self._tape), address(bases), self._bases, passes, board, seats, space.scratch
            )
            error = self._failures[int(space.words[1])](int(space.words[0])) if done < passes else None
        return Outcome(done, results, error)
