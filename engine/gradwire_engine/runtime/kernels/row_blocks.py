"""The kernel that takes one block of rows through several instructions, while the block is in the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import address_of, call, pointer
from gradwire_engine.runtime.kernels.matmul import PACKED_BYTES
from gradwire_engine.runtime.native import OK, SCRATCH_BYTES, WORD_BYTES, ArrayRef, FixedKernel, Pointer, locate
from gradwire_engine.runtime.runner import HEADER_WORDS, KERNEL, LENGTH

# A product keeps the first part of the scratch memory. Then come the base table, and the block's temporaries.
_TABLE = PACKED_BYTES + 4096 - PACKED_BYTES % 4096
MAX_ARRAYS = 512
_TEMPORARIES = _TABLE + MAX_ARRAYS * WORD_BYTES
TEMPORARY_BYTES = SCRATCH_BYTES - _TEMPORARIES


class BlockArray(NamedTuple):
    start: ArrayRef
    block_bytes: int
    """This is 0 for an ordinary array. Of a temporary, only the current block exists, at the offset of `start`."""


class RunBlockArgs(NamedTuple):
    instructions: int
    """How many instructions follow the arguments. They are all cut into the same chunks."""
    array_count: int
    arrays: Sequence[BlockArray]


@FixedKernel
def run_block(args: RunBlockArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    table = pointer(scratch + _TABLE, np.int64)
    for k in range(args.array_count):
        array = args.arrays[k]
        if array.block_bytes:  # A kernel adds the chunk's offset, which this cancels.
            table[k] = scratch + _TEMPORARIES + array.start.offset - chunk * array.block_bytes
        else:
            table[k] = locate(array.start, bases)
    instruction = address_of(args.arrays[args.array_count])
    for _ in range(args.instructions):
        header = pointer(instruction, np.int64)
        call(header[KERNEL], (instruction + WORD_BYTES * HEADER_WORDS, scratch + _TABLE, chunk, scratch))
        instruction += WORD_BYTES * header[LENGTH]
    return OK
