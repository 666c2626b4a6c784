"""The compiler's intermediate form: statements that read and write views of buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gradwire_engine.codegen.kernel_cache import Spec
from gradwire_engine.compiler.program import Program
from gradwire_engine.compiler.views import Buffer, Source, View
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.runtime.native import FixedKernel
from gradwire_engine.runtime.runner import HEADER_WORDS


@dataclass(eq=False, slots=True)
class ArrayAssignment:
    """`target = function(*sources)`, element by element. All the views have one shape, with no axis of size 1.

    This is the only kind of statement that fuses. A copy is a "cast" to the same type.
    """

    function: str
    target: View
    sources: Sequence[Source]
    combiner: str | None = None
    """For a reduction, the function that combines elements along the axes where the target's stride is 0."""
    accumulates: bool = False
    """Whether the result is added to what the target already holds."""
    is_disjoint_part: bool = False
    """Whether the target is a part of its buffer that no other part writes, so that the parts need no order."""
    is_unrolled: bool = False
    """Whether it becomes scalar code. Then it fuses with others of its kind, whatever their shapes and views."""
    reads: list[View] = field(init=False)
    writes: list[View] = field(init=False)
    row_indices: list[View] = field(init=False)
    """The indices by which its views pick rows. They must be in memory before the kernel starts."""

    def __post_init__(self) -> None:
        views = [source for source in self.sources if isinstance(source, View)]
        self.writes = [self.target]
        self.row_indices = [view.picked_rows.indices for view in views + self.writes if view.picked_rows]
        self.reads = views + self.row_indices


@dataclass(eq=False)
class Instruction:
    """A call to a kernel. Every view among its arguments counts as read."""

    kernel: FixedKernel | Spec
    arguments: NamedTuple
    writes: Sequence[View] = ()
    chunks: int = 1
    make_error: Callable[[int], GradwireError] | None = None
    """For a kernel that can fail, a function from the number that it reports to the error."""
    target: Label | None = None
    """For a kernel that can jump, where to. The assembler writes the distance into the first argument."""
    program: Program | None = None
    """For a kernel that runs a program of its own, that program."""
    body: Sequence[Instruction] = ()
    """For a pipeline, the instructions that follow it in the bytecode, and that it runs itself."""
    body_bases: Mapping[Buffer, int] = field(default_factory=dict)
    """Where those find each buffer in the base table that the pipeline gives them."""
    flat_arguments: list[View | int] = field(init=False)
    reads: Sequence[View] = field(init=False)
    length: int = field(init=False)
    """The instruction's length in the bytecode, where a view takes two words and an integer one."""

    def __post_init__(self) -> None:
        if isinstance(self.kernel, FixedKernel) and not isinstance(
            self.arguments, expected := self.kernel.arguments_type
        ):
            raise TypeError(f"the kernel takes {expected.__name__}, got {type(self.arguments).__name__}")
        self.flat_arguments = _flatten(self.arguments)
        self.reads = [value for value in self.flat_arguments if isinstance(value, View)]
        self.length = HEADER_WORDS + len(self.flat_arguments) + len(self.reads) + sum(x.length for x in self.body)


def _flatten(values: Iterable[Any]) -> list[View | int]:
    flat: list[View | int] = []
    for value in values:
        if type(value) is int or isinstance(value, View) or not isinstance(value, (tuple, list)):
            flat.append(value)
        else:
            flat += _flatten(value)
    return flat


class Access(NamedTuple):
    """A view that a kernel uses. Its first `leading_axes` together count the kernel's rows, or groups of them."""

    view: View
    leading_axes: int


class Cut(NamedTuple):
    """A kernel's instruction for one size of chunk, with those that must run before all its chunks, and after them."""

    before: Sequence[Instruction]
    main: Instruction
    after: Sequence[Instruction]


@dataclass(eq=False)
class DivisibleKernel:
    """A kernel whose rows are independent, and which is not yet cut into chunks. So it can be part of a pipeline."""

    name: str
    loads: Sequence[Access]
    stores: Sequence[Access]
    rows: int
    work: float
    max_chunks: int
    """The most chunks that suit it in a pipeline."""
    cut: Callable[[int | None], Cut]
    """Takes the rows of a chunk, or None to let the kernel choose."""

    def __post_init__(self) -> None:
        self.reads = [access.view for access in self.loads]
        self.writes = [access.view for access in self.stores]


@dataclass(eq=False)
class Barrier:
    """A statement that does nothing, and leaves no instruction. Its reads and writes only order other statements."""

    reads: Sequence[View] = ()
    writes: Sequence[View] = ()


@dataclass(eq=False)
class Label:
    """A place in the bytecode that an instruction can jump to. It takes no words."""

    reads: Sequence[View] = ()
    """Views whose memory must not be reused before this place."""
    writes: Sequence[View] = ()
    is_repeat_start: bool = False


@dataclass(eq=False)
class ControlStatement:
    """A loop, a branch or a subroutine: jumps and labels, with lists of statements between them.

    Each list is fused by itself. To the statements around it, the whole is one step that reads and writes some views.
    """

    name: str
    parts: Sequence[Part]
    captured: Sequence[View]
    """The views from outside that the lists read."""
    writes: Sequence[View]

    @property
    def reads(self) -> list[View]:
        return [*(view for part in self.parts if isinstance(part, Instruction) for view in part.reads), *self.captured]


Statement: TypeAlias = ArrayAssignment | Instruction | DivisibleKernel | Barrier | ControlStatement
Part: TypeAlias = Instruction | Label | list[Statement]
Routine: TypeAlias = Sequence[Instruction | Label]
"""The main program or a subroutine, ready to be assembled."""
