"""The bytecode interpreter, and the work queue through which it shares large instructions with other threads.

Bytecode is a flat array of 64-bit words. An instruction is an `InstructionHeader`, followed by its kernel's arguments.

The thread that runs the bytecode is worker 0, the leader. It puts one instruction at a time on the work queue. Each
worker has its own range of the instruction's chunks, so that it tends to get the same rows in one instruction after
another, and finds them in its cache. A worker that has finished its range steals from the others'. The leader waits
for chunks, never for threads, so a worker that is asleep or descheduled delays nothing.
"""

from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import atomic_add, atomic_load, atomic_store, call, pointer, sched_yield
from gradwire_engine.runtime.native import FAILED, OK, WORD_BYTES, entry_point, native


class InstructionHeader(NamedTuple):
    kernel: int
    """The address of the kernel's machine code."""
    chunks: int
    length: int
    """The length of the whole instruction, in words."""


HEADER_WORDS = len(InstructionHeader._fields)
KERNEL, _CHUNKS, LENGTH = map(InstructionHeader._fields.index, ("kernel", "chunks", "length"))

# The base table starts with the addresses of the arena and of the cancel flag. A kernel that runs a program needs that.
ARENA_BASE, CANCEL_BASE, FIRST_FREE_BASE = range(3)

# `run` reports in the first words of its scratch memory. A kernel that fails writes the first of them.
FAILURE_DETAIL, POSITION = range(2)
CANCELLED = -1
"""The position that is reported for a run that was cancelled."""

# The work queue's layout, as offsets in bytes. Words that different threads write have cache lines of their own.
_CACHE_LINE = 128
_INSTRUCTION, _BASES, _CANCEL_FLAG = 0, 8, 16
_FINISHED_CHUNKS = _CACHE_LINE  # It counts the chunks of all workers but the leader.
ACTIVE_WORKERS = 2 * _CACHE_LINE
_RANGES = 3 * _CACHE_LINE  # Each worker's range takes a line, which holds these two words:
_CHUNKS_LEFT, _RANGE_END = 0, 8

# A run ignores pauses until it has done this much, so that it makes progress however often it is asked to pause.
# An instruction's effort is the square of its number of chunks.
_MIN_EFFORT_BEFORE_PAUSE = 500
_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_SLEEPING = 2000


def queue_bytes(workers: int) -> int:
    return _RANGES + workers * _CACHE_LINE


@native
def _is_set(flag: int) -> bool:
    """A flag is passed as the address of a word, or as 0 if there is none to watch."""
    return flag != 0 and atomic_load(flag) != 0


@native
def _run_chunks(queue: int, workers: int, worker: int, scratch: int) -> int:
    """Claim and run chunks, from this worker's own range first, until none is left. Return how many were claimed."""
    finished = 0
    for distance in range(workers):
        chunk_range = queue + _RANGES + (worker + distance) % workers * _CACHE_LINE
        while atomic_load(chunk_range + _CHUNKS_LEFT) > 0:
            left = atomic_add(chunk_range + _CHUNKS_LEFT, -1)
            if left > 0:
                # These are read only after the claim, since the queue cannot move on while a chunk is unfinished.
                instruction, bases = atomic_load(queue + _INSTRUCTION), atomic_load(queue + _BASES)
                chunk = atomic_load(chunk_range + _RANGE_END) - left
                if not _is_set(atomic_load(queue + _CANCEL_FLAG)):
                    arguments = instruction + WORD_BYTES * HEADER_WORDS
                    call(pointer(instruction, np.int64)[KERNEL], (arguments, bases, chunk, scratch))
                finished += 1
    return finished


@native
def _run_in_parallel(
    queue: int, workers: int, instruction: int, chunks: int, bases: int, cancel_flag: int, scratch: int
) -> None:
    """Put an instruction on the queue, work on it as the leader, and wait until all of its chunks are finished."""
    atomic_store(queue + _CANCEL_FLAG, cancel_flag)
    atomic_store(queue + _INSTRUCTION, instruction)
    atomic_store(queue + _BASES, bases)
    atomic_store(queue + _FINISHED_CHUNKS, 0)
    for worker in range(workers - 1, -1, -1):
        first, end = (chunks * worker + workers - 1) // workers, (chunks * (worker + 1) + workers - 1) // workers
        chunk_range = queue + _RANGES + worker * _CACHE_LINE
        atomic_store(chunk_range + _RANGE_END, end)
        atomic_store(chunk_range + _CHUNKS_LEFT, end - first)
    claimed_by_others = chunks - _run_chunks(queue, workers, 0, scratch)
    spins = 0
    while atomic_load(queue + _FINISHED_CHUNKS) < claimed_by_others:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:
            sched_yield()


@entry_point
def work_until_idle(queue: int, workers: int, worker: int, scratch: int) -> int:
    """Run chunks as one of the pool's threads. Return once the queue has no leader, and has been empty for a while."""
    idle_polls = 0
    while idle_polls < _SPINS_BEFORE_YIELDING + _YIELDS_BEFORE_SLEEPING or atomic_load(queue + ACTIVE_WORKERS):
        finished = _run_chunks(queue, workers, worker, scratch) if worker < atomic_load(queue + ACTIVE_WORKERS) else 0
        if finished:
            atomic_add(queue + _FINISHED_CHUNKS, finished)
            idle_polls = 0
        else:
            idle_polls += 1
            if idle_polls > _SPINS_BEFORE_YIELDING:
                sched_yield()
    return 0


@entry_point
def run(
    bytecode: int,
    position: int,
    update_start: int,
    end: int,
    bases: int,
    base_count: int,
    passes: int,
    cancel_flag: int,
    pause_flag: int,
    queue: int,
    workers: int,
    scratch: int,
) -> int:
    """Run the bytecode `passes` times, starting the first pass at `position`. Positions count words.

    `bases` holds `base_count` addresses, followed by the number of bytes by which each advances after a pass.

    State is written only from `update_start` on, and that part is never interrupted. Before it, the run can be
    cancelled between any two chunks, and paused between any two instructions.

    Return the number of completed passes, and report the POSITION to resume from. If the run failed or was cancelled,
    return that number's bitwise complement, and report the failed instruction's POSITION, or CANCELLED.
    """
    words, table, report = pointer(bytecode, np.int64), pointer(bases, np.int64), pointer(scratch, np.int64)
    table[CANCEL_BASE], effort = cancel_flag, 0
    for completed in range(passes):
        while position < end:
            if position < update_start and (completed > 0 or effort > _MIN_EFFORT_BEFORE_PAUSE) and _is_set(pause_flag):
                report[POSITION] = position
                return completed
            chunks = words[position + _CHUNKS]
            arguments = bytecode + WORD_BYTES * (position + HEADER_WORDS)
            cancel = cancel_flag if position < update_start else 0
            status = OK
            if chunks == 1:
                status = call(words[position + KERNEL], (arguments, bases, 0, scratch))
            elif workers > 1:
                _run_in_parallel(queue, workers, bytecode + WORD_BYTES * position, chunks, bases, cancel, scratch)
            else:
                for chunk in range(chunks):
                    if not _is_set(cancel):
                        call(words[position + KERNEL], (arguments, bases, chunk, scratch))
            if status == FAILED or _is_set(cancel):
                report[POSITION] = position if status == FAILED else CANCELLED
                return ~completed
            position += words[position + LENGTH] + status
            effort += chunks * chunks
        position = 0
        for base in range(base_count):
            if table[base_count + base]:
                table[base] += table[base_count + base]
    report[POSITION] = 0
    return passes
