"""Loops. A cursor is an entry of `bases` that moves along a sequence, a slice a round."""

from gradwire_engine.runtime.native import OK, Pointer, kernel


@kernel
def begin_loop(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """the counter's entry, rounds, cursors; for each: its first slice, its entry, its stride"""
    bases[words[0]] = words[1]
    for at in range(3, 3 + 4 * words[2], 4):
        bases[words[at + 2]] = bases[words[at]] + words[at + 1]
    return OK


@kernel
def end_round(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """how far to jump back, then the words of `begin_loop`"""
    bases[words[1]] -= 1
    for at in range(4, 4 + 4 * words[3], 4):
        bases[words[at + 2]] += words[at + 3]
    distance: int = words[0]
    return distance if bases[words[1]] else OK
