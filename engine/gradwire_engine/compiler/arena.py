"""Plans a program's memory: gives each temporary buffer a place in one arena, and reuses it once the buffer is dead."""

import bisect
from collections import Counter
from collections.abc import Hashable, Mapping, Set

from gradwire_engine.codegen.loop_nest import KernelSpec
from gradwire_engine.compiler.statements import Instruction, Label, Routine
from gradwire_engine.compiler.views import Buffer, View
from gradwire_engine.core.memory import ALIGNMENT


def plan_arena(instructions: Routine, sizes: Mapping[Buffer, int] | None = None) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset in the arena, and the arena's size. With `sizes`, place just so much of those."""
    uses = [[view.buffer for view in (*x.writes, *x.reads) if view.buffer.base is None] for x in instructions]
    if sizes is not None:
        uses = [[buffer for buffer in buffers if buffer in sizes] for buffers in uses]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    aligned = {buffer: _align(buffer.size if sizes is None else sizes[buffer]) for buffer in last_use}
    offsets: dict[Buffer, int] = {}
    allocator = _BestFitAllocator()
    for index, (instruction, buffers) in enumerate(zip(instructions, uses, strict=True)):
        dying = dict.fromkeys(buffer for buffer in buffers if last_use[buffer] == index)
        reusable = _reusable_in_place(instruction, {buffer for buffer in dying if buffer in offsets})
        for view in instruction.writes:
            is_new = view.buffer in aligned and view.buffer not in offsets
            if reusable and is_new and (operand := reusable.pop(_layout(view), None)):
                offsets[view.buffer] = offsets[operand]
                del dying[operand]
        for buffer in buffers:
            if buffer not in offsets:
                offsets[buffer] = allocator.allocate(aligned[buffer])
        for buffer in dying:
            allocator.free(offsets[buffer], aligned[buffer])
    return offsets, allocator.size


def _reusable_in_place(instruction: Instruction | Label, dying: Set[Buffer]) -> dict[Hashable, Buffer]:
    """Return, by layout, the dying operands whose place a result with the same layout can take.

    That is safe in a generated kernel, because it loads each element before it stores it.
    """
    if not dying or isinstance(instruction, Label) or not isinstance(instruction.kernel, KernelSpec):
        return {}
    uses = Counter(view.buffer for view in instruction.reads)
    last = (view for view in instruction.reads if view.buffer in dying and uses[view.buffer] == 1)
    return {_layout(view): view.buffer for view in last if view.is_whole_buffer and view not in instruction.writes}


def _layout(view: View) -> Hashable:
    return view.buffer.size, view.itemsize, view.shape, view.strides, view.offset


def _align(size: int) -> int:
    return max(1, (size + ALIGNMENT - 1) // ALIGNMENT) * ALIGNMENT


class _BestFitAllocator:
    """Takes the smallest gap that fits, or else grows the arena. A freed block merges with the gaps beside it."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []
        """The size and the start of each gap, in sorted order."""
        self._end_by_start: dict[int, int] = {}
        self._start_by_end: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        index = bisect.bisect_left(self._gaps, (size, 0))
        if index < len(self._gaps):
            _, start = self._gaps[index]
            end = self._remove_gap(start)
            if end > start + size:
                self._add_gap(start + size, end)
            return start
        start = self._start_by_end.get(self.size, self.size)  # A gap at the arena's end is extended.
        if start < self.size:
            self._remove_gap(start)
        self.size = start + size
        return start

    def free(self, start: int, size: int) -> None:
        end = start + size
        if end in self._end_by_start:
            end = self._remove_gap(end)
        if start in self._start_by_end:
            start = self._start_by_end[start]
            self._remove_gap(start)
        self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._end_by_start[start] = end
        self._start_by_end[end] = start

    def _remove_gap(self, start: int) -> int:
        """Remove the gap that starts here, and return its end."""
        end = self._end_by_start.pop(start)
        del self._start_by_end[end]
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
