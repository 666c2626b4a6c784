"""Joins neighbouring kernels into pipelines, which take one block of rows through all of them before the next.

A softmax or a layer norm is several kernels, and each would be a pass over memory and a meeting of the threads. In a
pipeline a block stays in one core's cache, and a value that no other kernel uses exists for only that block.

Kernels can share a pipeline if each block of one depends only on the same block of the others. That holds if every
buffer that they pass on falls into equal parts, of which a block uses its own share.
"""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gradwire_engine.compiler.arena import plan_arena
from gradwire_engine.compiler.chunks import USUAL_BLOCKS, count_chunks
from gradwire_engine.compiler.statements import Access, Barrier, ControlStatement, Cut, DivisibleKernel, Instruction
from gradwire_engine.compiler.views import Buffer, View
from gradwire_engine.runtime.kernels import row_blocks as kernels
from gradwire_engine.runtime.runner import ARENA_BASE

Step: TypeAlias = DivisibleKernel | Instruction | Barrier | ControlStatement

_MIN_WORK, _MIN_BYTES = 20_000, 4 << 10
_BLOCK_BYTES, _MAX_BLOCK_BYTES = 128 << 10, 512 << 10  # of the data that one kernel uses
_MAX_KERNELS, _MAX_DELAYED = 64, 12


def join_pipelines(steps: Sequence[Step], live_out: Sequence[View]) -> Iterator[Instruction | ControlStatement]:
    """Cut each kernel into chunks, by itself or with its neighbours. `live_out` is read after the steps."""
    users: Counter[Buffer] | None = None
    waiting = deque(steps)
    while waiting:
        step = waiting.popleft()
        if isinstance(step, DivisibleKernel) and _starts_pipeline(step):
            if users is None:
                users = Counter(buffer for other in steps for buffer in _buffers(other))
                users.update(view.buffer for view in live_out)
            pipeline = _Pipeline(step)
            for earlier in pipeline.extend(waiting):
                yield from _alone(earlier)
            yield from pipeline.instructions(users) if len(pipeline.kernels) > 1 else _alone(step)
        else:
            yield from _alone(step)


def _alone(step: Step) -> Sequence[Instruction | ControlStatement]:
    if isinstance(step, DivisibleKernel):
        before, main, after = step.cut(None)
        return [*before, main, *after]
    return [] if isinstance(step, Barrier) else [step]


def _buffers(step: Step) -> set[Buffer]:
    return {view.buffer for view in (*step.reads, *step.writes)}


def _count_parts(access: Access) -> int:
    """Return into how many equal parts a buffer falls, such that each share of the rows uses only its own part."""
    view, parts = access.view, 1
    if view.picked_rows or min(view.strides, default=0) < 0:
        return 1
    span = view.buffer.size // view.itemsize
    last = view.offset + sum(stride * (size - 1) for size, stride in zip(view.shape, view.strides, strict=True))
    for size, stride in zip(view.shape[: access.leading_axes], view.strides, strict=False):
        if size > 1:
            last -= stride * (size - 1)
            if stride * size != span or last >= stride:
                break
            parts, span = parts * size, stride
    return parts


class _Uses:
    """The buffers that some steps read and write."""

    def __init__(self) -> None:
        self.used: set[Buffer] = set()
        self.written: set[Buffer] = set()

    def add(self, step: Step) -> None:
        self.used |= _buffers(step)
        self.written |= {view.buffer for view in step.writes}

    def conflicts(self, step: Step) -> set[Buffer]:
        """Return the buffers because of which a step must keep its order with these."""
        read_later = {view.buffer for view in step.reads if view.buffer in self.written}
        return read_later | {view.buffer for view in step.writes if view.buffer in self.used}


class _Pipeline:
    def __init__(self, first: DivisibleKernel) -> None:
        self.kernels: list[DivisibleKernel] = []
        self._uses = _Uses()
        self._parts_of: dict[Buffer, int] = {}
        self._parts = first.rows
        """A block is a whole number of this many equal parts of each kernel's rows."""
        self._max_chunks, self._work, self._bytes = first.max_chunks, 0.0, 0
        self._try_to_add(first)

    def extend(self, waiting: deque[Step]) -> list[Step]:
        """Take the kernels that can join from the front of `waiting`. Return the steps that must run first.

        A step that cannot join moves ahead of the pipeline if it is independent of it, and otherwise waits behind it.
        """
        earlier: list[Step] = []
        delayed, delayed_uses = list[Step](), _Uses()
        moved = 0
        while waiting and moved < _MAX_DELAYED and len(self.kernels) < _MAX_KERNELS and _may_move(step := waiting[0]):
            is_free = not delayed_uses.conflicts(step)
            if is_free and isinstance(step, DivisibleKernel) and self._try_to_add(step):
                moved = 0
            elif is_free and not self._uses.conflicts(step) and not _starts_pipeline(step):
                earlier.append(step)
            elif isinstance(step, Instruction) and step.make_error:
                break  # Nothing may pass a check, since it may rely on it.
            else:
                delayed.append(step)
                delayed_uses.add(step)
                moved += 1
            waiting.popleft()
        waiting.extendleft(reversed(delayed))
        return earlier

    def _try_to_add(self, kernel: DivisibleKernel) -> bool:
        """Add the kernel if the pipeline can then still be cut into enough blocks, and return whether it was added."""
        if self.kernels and (kernel.max_chunks < 2 or self._uses.used.isdisjoint(_buffers(kernel))):
            return False
        own_parts: dict[Buffer, int] = {}
        for access in (*kernel.loads, *kernel.stores):
            own_parts[access.view.buffer] = math.gcd(_count_parts(access), own_parts.get(access.view.buffer, 0))
        parts_of = {buffer: math.gcd(parts, self._parts_of.get(buffer, 0)) for buffer, parts in own_parts.items()}
        # This is what makes a pipeline right: no block cuts through a part of a buffer that orders its kernels.
        parts = math.gcd(self._parts, kernel.rows, *(parts_of[buffer] for buffer in self._uses.conflicts(kernel)))

        # The rest is whether it pays. It must not take away the threads' work, nor make a block outgrow the cache.
        divided = [x for x in (*kernel.reads, *kernel.writes) if own_parts[x.buffer] > 1]
        size = max(self._bytes, sum({x.buffer: min(x.buffer.size, x.elements * x.itemsize) for x in divided}.values()))
        max_chunks = min(self._max_chunks, kernel.max_chunks)
        for_threads = count_chunks(max(x.work for x in (*self.kernels, kernel)) / 4, USUAL_BLOCKS)
        has_blocks = min(parts, max_chunks) >= max(2, for_threads, size / _MAX_BLOCK_BYTES)
        shares_data = any(self._parts_of.get(x.buffer, 1) > 1 for x in divided)
        # Half of the table is kept for the buffers that cutting adds, such as partial sums and packed operands.
        has_room = len(self._parts_of) + 2 * len(parts_of) < kernels.MAX_ARRAYS // 2
        if self.kernels and not (shares_data and has_blocks and has_room):
            return False
        self.kernels.append(kernel)
        self._uses.add(kernel)
        self._parts_of |= parts_of
        self._parts, self._max_chunks, self._work, self._bytes = parts, max_chunks, self._work + kernel.work, size
        return True

    def _choose_block(self) -> int:
        """Return how many parts a block takes."""
        limit = min(self._parts, self._max_chunks)
        for_cache = 1 << math.ceil(math.log2(max(1, self._bytes / _BLOCK_BYTES)))
        chunks = max(count_chunks(self._work, limit, USUAL_BLOCKS), for_cache)
        if chunks > self._max_chunks:
            chunks = 1 << (self._max_chunks.bit_length() - 1)
        return math.ceil(self._parts / chunks)

    def instructions(self, users: Counter[Buffer]) -> list[Instruction]:
        """`users` counts the steps that use each buffer, and has one more for each that outlives them."""
        block = self._choose_block()
        cuts = [kernel.cut(kernel.rows // self._parts * block) for kernel in self.kernels]
        before, after = [x for cut in cuts for x in cut.before], [x for cut in cuts for x in cut.after]
        body = [cut.main for cut in cuts]
        offsets = self._place_temporaries(cuts, users, block)

        def describe(buffer: Buffer) -> kernels.BlockArray:
            if buffer in offsets:
                # The kernel reads only the offset of a temporary, so any base will do.
                start = View(Buffer(0, ARENA_BASE), "uint8", (), (), offsets[buffer])
                return kernels.BlockArray(start, buffer.size // self._parts * block)
            return kernels.BlockArray(View(buffer, "uint8", (), ()), 0)

        buffers = list(dict.fromkeys(view.buffer for instruction in body for view in instruction.reads))
        pipeline = Instruction(
            kernels.run_block,
            kernels.RunBlockArgs(len(body), len(buffers), list(map(describe, buffers))),
            writes=[view for instruction in body for view in instruction.writes if view.buffer not in offsets],
            chunks=math.ceil(self._parts / block),
            body=body,
            body_bases={buffer: k for k, buffer in enumerate(buffers)},
        )
        return [*before, pipeline, *after]

    def _place_temporaries(self, cuts: Sequence[Cut], users: Counter[Buffer], block: int) -> dict[Buffer, int]:
        """Return a place in a thread's scratch memory for each buffer that only the pipeline uses, if it has room."""
        inside = Counter(buffer for kernel in self.kernels for buffer in _buffers(kernel))
        outside = {buffer for cut in cuts for x in (*cut.before, *cut.after) for buffer in _buffers(x)}
        sizes = {
            buffer: buffer.size // self._parts * block
            for buffer in self._uses.written - outside
            if buffer.base is None and inside[buffer] == users[buffer] and self._parts_of[buffer] % self._parts == 0
        }
        while sizes:
            offsets, size = plan_arena([cut.main for cut in cuts], sizes)
            if size <= kernels.TEMPORARY_BYTES:
                return offsets
            sizes = {buffer: size for buffer, size in sizes.items() if size < max(sizes.values())}
        return {}


def _starts_pipeline(step: Step) -> bool:
    if not (isinstance(step, DivisibleKernel) and step.work >= _MIN_WORK and step.max_chunks > 1):
        return False
    return any(view.buffer.size >= _MIN_BYTES for view in (*step.reads, *step.writes))


def _may_move(step: Step) -> bool:
    """Nothing passes a jump, a loop, or the barrier before the writes to the state."""
    if isinstance(step, Instruction):
        return step.target is None
    return isinstance(step, DivisibleKernel)
