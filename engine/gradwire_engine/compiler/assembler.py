"""The last stage: places the buffers, generates the fused kernels, and encodes the instructions as bytecode."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradwire_engine.codegen.kernel_cache import Spec, get_kernels
from gradwire_engine.compiler.arena import plan_arena
from gradwire_engine.compiler.plan import ResultKey
from gradwire_engine.compiler.program import ExternalArray, Program
from gradwire_engine.compiler.statements import Instruction, Label, Routine
from gradwire_engine.compiler.views import Buffer, View
from gradwire_engine.core.memory import check_bytes
from gradwire_engine.runtime.native import FixedKernel
from gradwire_engine.runtime.runner import ARENA_BASE, HEADER_WORDS, InstructionHeader


def assemble(
    routines: Sequence[Routine],
    inputs: Mapping[Any, ExternalArray],
    results: Mapping[ResultKey, ExternalArray],
    base_count: int,
) -> Program:
    # A subroutine runs while its callers' temporaries are alive, so each routine has its own part of the arena.
    offsets: dict[Buffer, int] = {}
    arena_size = 0
    for routine in routines:
        own_offsets, own_size = plan_arena(routine)
        offsets |= {buffer: arena_size + offset for buffer, offset in own_offsets.items()}
        arena_size += own_size
    instructions: list[Instruction] = []
    label_positions: dict[Label, int] = {}
    length = 0
    for entry in itertools.chain(*routines):
        if isinstance(entry, Label):
            label_positions[entry] = length
        else:
            instructions.append(entry)
            length += entry.length
    check_bytes(arena_size + sum(result.size for result in results.values()), "this call")
    everything = [inner for instruction in instructions for inner in (instruction, *instruction.body)]
    generated = get_kernels(i.kernel for i in everything if isinstance(i.kernel, Spec))
    kernels = {i: generated[i.kernel] if isinstance(i.kernel, Spec) else i.kernel for i in everything}
    bytecode: list[int] = []

    def encode(instruction: Instruction, bases: Mapping[Buffer, int]) -> None:
        kernel = kernels[instruction]
        address = kernel.load() if isinstance(kernel, FixedKernel) else kernel.address
        bytecode.extend(InstructionHeader(address, instruction.chunks, instruction.length))
        for value in instruction.flat_arguments:
            if not isinstance(value, View):
                bytecode.append(value)
            elif bases:
                bytecode.extend((bases[value.buffer], value.offset * value.itemsize))
            else:
                offset = offsets.get(value.buffer, 0) + value.offset * value.itemsize
                bytecode.extend((value.buffer.base or ARENA_BASE, offset))
        for inner in instruction.body:
            encode(inner, instruction.body_bases)

    state_bases = {array.base for array in inputs.values() if array.written}
    state_writes, failures = [], {}
    for instruction in instructions:
        position = len(bytecode)
        if any(view.buffer.base in state_bases for view in instruction.writes):
            state_writes.append(position)
        if instruction.make_error:
            failures[position] = instruction.make_error
        encode(instruction, {})
        if instruction.target:
            bytecode[position + HEADER_WORDS] = label_positions[instruction.target] - len(bytecode)

    return Program(
        bytecode=np.array(bytecode, np.int64),
        update_start=min(state_writes, default=len(bytecode)),
        repeat_start=next((position for label, position in label_positions.items() if label.is_repeat_start), 0),
        failures=failures,
        kernels=[*kernels.values(), *(instruction.program for instruction in instructions if instruction.program)],
        inputs=inputs,
        results=results,
        base_count=base_count,
        arena_size=arena_size,
        is_parallel=any(instruction.chunks > 1 for instruction in instructions),
    )
