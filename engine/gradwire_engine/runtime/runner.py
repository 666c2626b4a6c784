"""Walks a tape, and shares its large instructions' chunks with helper threads.

An instruction is `kernel address, chunks, length in words`, then the kernel's words.

The board is how threads meet. Each seat has its own run of an instruction's chunks, so that a thread tends to get the
same rows in one instruction after another, and finds them in its cache. A thread that is done claims from the other
seats. The leader waits for chunks, never for threads, so a helper that is asleep or descheduled delays nothing.
"""

import numpy as np

from gradwire_engine.runtime.intrinsics import atomic_add, atomic_load, atomic_store, call, pointer, sched_yield
from gradwire_engine.runtime.native import OK, entry_point, native

HEADER = 3
STOPPED = -1
"""In place of a failed instruction's position."""

# Byte offsets on the board. Words that different threads write have cache lines of their own.
LINE = 128
_INSTRUCTION, _BASES, _STOP = 0, 8, 16
_FINISHED = LINE
IN_USE = 2 * LINE  # how many seats
SEATS = 3 * LINE  # a line each: how many chunks are left, and where the seat's run ends

_LEAST_EFFORT = 500  # in squares of chunks, before a pause; so that a run gets on, however many ask for one
_SPINS = 2000
_IDLE_YIELDS = 2000


@native
def _is_set(signal: int) -> bool:
    """A signal is the address of a word, or 0 if there is none."""
    return signal != 0 and atomic_load(signal) != 0


@native
def _work(board: int, seats: int, seat: int, scratch: int) -> int:
    """Run chunks while any are unclaimed, and return how many."""
    finished = 0
    for turn in range(seats):
        counter = board + SEATS + (seat + turn) % seats * LINE
        while atomic_load(counter) > 0:
            left = atomic_add(counter, -1)
            if left > 0:
                # Read only now: the board cannot move on while a claimed chunk is unfinished.
                instruction, bases = atomic_load(board + _INSTRUCTION), atomic_load(board + _BASES)
                chunk = atomic_load(counter + 8) - left
                if not _is_set(atomic_load(board + _STOP)):
                    call(pointer(instruction, np.int64)[0], (instruction + 8 * HEADER, bases, chunk, scratch))
                finished += 1
    return finished


@native
def _lead(board: int, seats: int, instruction: int, chunks: int, bases: int, stop: int, scratch: int) -> None:
    atomic_store(board + _STOP, stop)
    atomic_store(board + _INSTRUCTION, instruction)
    atomic_store(board + _BASES, bases)
    atomic_store(board + _FINISHED, 0)
    for seat in range(seats - 1, -1, -1):
        first, end = (chunks * seat + seats - 1) // seats, (chunks * (seat + 1) + seats - 1) // seats
        atomic_store(board + SEATS + seat * LINE + 8, end)
        atomic_store(board + SEATS + seat * LINE, end - first)
    others = chunks - _work(board, seats, 0, scratch)
    spins = 0
    while atomic_load(board + _FINISHED) < others:
        spins += 1
        if spins > _SPINS:
            sched_yield()


@entry_point(4)
def assist(board: int, seats: int, seat: int, scratch: int) -> int:
    """Help whoever leads, until the board has been quiet for a while."""
    quiet = 0
    while quiet < _SPINS + _IDLE_YIELDS or atomic_load(board + IN_USE):
        finished = _work(board, seats, seat, scratch) if seat < atomic_load(board + IN_USE) else 0
        if finished:
            atomic_add(board + _FINISHED, finished)
            quiet = 0
        else:
            quiet += 1
            if quiet > _SPINS:
                sched_yield()
    return 0


@entry_point(12)
def run(
    tape: int,
    at: int,
    commit: int,
    end: int,
    bases: int,
    slots: int,
    passes: int,
    stop: int,
    pause: int,
    board: int,
    seats: int,
    scratch: int,
) -> int:
    """Run a tape `passes` times, the first from the position `at`, and return how many passes were completed.

    `bases` holds `slots` addresses, then what each advances by after a pass. State is written from `commit`
    on. Before that, the signal `stop` is heeded between any two chunks, and `pause` between instructions. Scratch's
    second word is left with the position to go on from; or, if the result is complemented, with that of the failure.
    """
    words, table, report = pointer(tape, np.int64), pointer(bases, np.int64), pointer(scratch, np.int64)
    effort = 0
    for done in range(passes):
        while at < end:
            if at < commit and (done > 0 or effort > _LEAST_EFFORT) and _is_set(pause):
                report[1] = at
                return done
            chunks, status, heeded = words[at + 1], OK, stop if at < commit else 0
            if chunks == 1:
                status = call(words[at], (tape + 8 * (at + HEADER), bases, 0, scratch))
            elif seats > 1:
                _lead(board, seats, tape + 8 * at, chunks, bases, heeded, scratch)
            else:
                for chunk in range(chunks):
                    if not _is_set(heeded):
                        call(words[at], (tape + 8 * (at + HEADER), bases, chunk, scratch))
            if status < 0 or _is_set(heeded):
                report[1] = at if status < 0 else STOPPED
                return ~done
            at, effort = at + words[at + 2] - status, effort + chunks * chunks
        at = 0
        for slot in range(slots):
            if table[slots + slot]:
                table[slot] += table[slots + slot]
    report[1] = 0
    return passes
