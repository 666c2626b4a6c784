"""Shows a plan at three stages of the compiler, for debugging. `model.execution.explain` uses it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradwire_engine.codegen.machine import VectorUnit, host_vectors
from gradwire_engine.compiler.assembler import assemble
from gradwire_engine.compiler.fusion import Group, fuse
from gradwire_engine.compiler.plan import Plan
from gradwire_engine.compiler.program import Program
from gradwire_engine.compiler.stages import FusedList, fuse_parts, lower_plan, select_routines
from gradwire_engine.compiler.statements import ArrayAssignment, ControlStatement, DivisibleKernel, Instruction, Label
from gradwire_engine.compiler.views import Buffer, Source, View
from gradwire_engine.core.sizes import format_shape
from gradwire_engine.primitives.base import Literal, Placeholder
from gradwire_engine.primitives.function import close
from gradwire_engine.runtime.native import Address, FixedKernel
from gradwire_engine.runtime.runner import ARENA_BASE, HEADER_WORDS, InstructionHeader
from gradwire_engine.transforms.simplify import simplify
from gradwire_engine.transforms.sparse import SparseRows

_MAX_DECIMAL = 1 << 48  # A larger word is a bit pattern, and is shown in hexadecimal.


class StageListings(NamedTuple):
    primitives: str
    """The simplified graph, with one line for each primitive."""
    groups: str
    """The statements, as fusion has grouped them."""
    bytecode: str
    """The disassembled program. Each instruction starts with its position."""


def format_stages(plan: Plan, vectors: VectorUnit | None = None) -> StageListings:
    """Compile a plan as `compile_plan` does, and return its stages as text."""
    vectors = vectors or host_vectors()
    plan = plan.transform(simplify)
    lowered = lower_plan(plan, vectors)
    groups = fuse(lowered.statements)
    routines = select_routines(lowered, groups, vectors)
    instructions = [x for routine in routines for x in routine if isinstance(x, Instruction)]
    program = assemble(routines, lowered.inputs, lowered.results, lowered.base_count)

    bases = {base: f"base{base}" for base in range(program.base_count)} | {ARENA_BASE: "arena"}
    bases |= {array.base: _format_key(key) for key, array in [*program.inputs.items(), *program.results.items()]}
    subroutines: list[Group] = [[code] for code in lowered.subroutines]
    return StageListings(
        primitives="\n".join(_plan_lines(plan)),
        groups="\n".join(_GroupPrinter(bases).group_lines(subroutines + groups)),
        bytecode="\n".join(_disassemble(program, instructions, bases)),
    )


def _format_key(key: object) -> str:
    """Write an input's slot or a result's key as, for example, `gradient:w`."""
    return ":".join(str(part) for part in key if part) if isinstance(key, tuple) else str(key)


def _indent(lines: Iterator[str]) -> list[str]:
    return ["  " + line for line in lines]


def _plan_lines(plan: Plan) -> Iterator[str]:
    tensors = plan.tensors()
    function, placeholders = close((), tensors, hoist="none", since=0)
    name = {x: function.mention([value]) for x, value in zip(tensors, function.results, strict=True)}
    for k, x in enumerate(placeholders):
        yield f"{function.declare([k])} = input {_format_key(x.node.op_as(Placeholder).slot)}"
    yield from function.equation_lines(set())
    for key, result in plan.results.items():
        yield f"return {_format_key(key)} = {name[result]}"
    for guard in plan.guards:
        yield f"require_finite {name[guard.value]}"
    for old, new in plan.updates.items():
        if isinstance(new, SparseRows):
            yield f"update {name[old]}[{name[new.rows]}] = {name[new.values]}"
        else:
            yield f"update {name[old]} = {name[new]}"


class _GroupPrinter:
    def __init__(self, bases: Mapping[int, str]) -> None:
        self._bases = bases
        self._numbers: defaultdict[Buffer, int] = defaultdict(lambda: len(self._numbers))

    def group_lines(self, groups: Sequence[Group]) -> Iterator[str]:
        for group in groups:
            match group[0]:
                case ArrayAssignment(is_unrolled=True):
                    yield "unrolled:"
                    yield from _indent(self._assignment(x) for x in group if isinstance(x, ArrayAssignment))
                case ArrayAssignment(target=target):
                    yield f"fused over {format_shape(target.shape)}:"
                    yield from _indent(self._assignment(x) for x in group if isinstance(x, ArrayAssignment))
                case Instruction(kernel=FixedKernel(name=name), reads=views):
                    yield f"{name}({self._sources(views)})"
                case DivisibleKernel(name=name) as kernel:
                    yield f"{name}({self._sources([*kernel.writes, *kernel.reads])})"
                case ControlStatement() as statement:
                    yield f"{statement.name}:"
                    for part in fuse_parts(statement):
                        if not isinstance(part, Label):
                            yield from _indent(
                                self.group_lines(part.groups if isinstance(part, FusedList) else [[part]])
                            )

    def _assignment(self, assignment: ArrayAssignment) -> str:
        target, value = self._source(assignment.target), self._sources(assignment.sources)
        if assignment.function != "cast":
            value = f"{assignment.function}({value})"
        elif assignment.sources[0].dtype != assignment.target.dtype:
            value = f"{assignment.target.dtype}({value})"
        if assignment.accumulates:
            return f"{target} += {value}"
        return f"{target} = reduce_{assignment.combiner}({value})" if assignment.combiner else f"{target} = {value}"

    def _sources(self, sources: Sequence[Source]) -> str:
        return ", ".join(map(self._source, sources))

    def _source(self, source: Source) -> str:
        """Name a view by its buffer, and give its layout only if that is not the buffer's own or a scalar's."""
        if isinstance(source, Literal):
            return str(source.value)
        buffer = source.buffer
        name = self._bases[buffer.base] if buffer.base else f"t{self._numbers[buffer]}"
        if source.picked_rows:
            return f"{name}[{self._source(source.picked_rows.indices)}]"
        if source.is_whole_buffer or buffer.size == source.itemsize:
            return name
        return f"{name}<offset={source.offset}, strides={list(source.strides)}>"


def _is_record(argument: object) -> bool:
    return hasattr(argument, "_fields") and not isinstance(argument, View)


def _disassemble(program: Program, instructions: Sequence[Instruction], bases: Mapping[int, str]) -> Iterator[str]:
    """Decode the program's own words. The instructions supply only the names of the kernels and their arguments."""
    words = iter(program.bytecode.tolist())

    names = bases

    def decode_fields(record: Any) -> Iterator[str]:
        for (name, annotation), value in zip(type(record).__annotations__.items(), record, strict=True):
            yield decode(value) if _is_record(value) else f"{name}={decode(value, annotation)}"

    def decode(argument: Any, annotation: object = None) -> str:
        if isinstance(argument, View):
            return f"{names[next(words)]}+{next(words)}"
        if _is_record(argument):
            return " ".join(decode_fields(argument))
        if isinstance(argument, list | tuple):
            if argument and _is_record(argument[0]):
                return "[" + "".join(f"\n        {decode(item)}" for item in argument) + "\n      ]"
            return f"[{', '.join(map(decode, argument))}]"
        word = next(words)
        if word and annotation == Address:
            return "<address>"
        return str(word) if abs(word) < _MAX_DECIMAL else hex(word % 2**64)

    def describe(instruction: Instruction) -> tuple[str, InstructionHeader]:
        header = InstructionHeader(*(next(words) for _ in range(HEADER_WORDS)))
        name = instruction.kernel.name if isinstance(instruction.kernel, FixedKernel) else "fused"
        chunks = f" (in {header.chunks} chunks)" if header.chunks > 1 else ""
        return f"{name}{chunks} {decode(instruction.arguments)}", header

    position = 0
    for instruction in instructions:
        if position == program.update_start:
            yield "update:"
        names = bases
        text, header = describe(instruction)
        yield f"{position:4}  {text}"
        names = {k: f"arrays[{k}]" for k in instruction.body_bases.values()}
        yield from (f"   |  {describe(inner)[0]}" for inner in instruction.body)
        position += header.length
