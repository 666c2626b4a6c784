"""The compiler's input: the tensors that a program is to return, to check, and to write in place."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.transforms.sparse import SparseRows


class ResultKey(NamedTuple):
    """Names one of a program's results: its kind, such as "gradient", and the nodes that it belongs to."""

    kind: str
    node: str = ""
    second_node: str = ""


@dataclass(frozen=True)
class Guard:
    """A float64 scalar that must be finite. If it is not, the program stops before it has changed anything."""

    value: Tensor
    make_error: Callable[[], GradwireError]


@dataclass
class Plan:
    results: dict[ResultKey, Tensor] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    updates: dict[Tensor, Tensor | SparseRows] = field(default_factory=dict)
    """The new value, or the new rows, of each placeholder that is changed in place."""
    varying: Hashable = None
    """If compiled code will run the program again and again, the slot of the one input that it changes.

    The program is then compiled as a loop's body is, after a prologue that computes what does not depend on that input.
    """

    def tensors(self) -> list[Tensor]:
        """Return every tensor that the plan refers to."""
        tensors = [*self.results.values(), *(guard.value for guard in self.guards), *self.updates]
        for new in self.updates.values():
            tensors += new if isinstance(new, SparseRows) else [new]
        return tensors

    def transform(self, transform: Callable[[list[Tensor]], list[Tensor]]) -> "Plan":
        """Return the same plan on a transformed graph."""
        new = dict(zip(self.tensors(), transform(self.tensors()), strict=True))
        return Plan(
            {key: new[result] for key, result in self.results.items()},
            [Guard(new[guard.value], guard.make_error) for guard in self.guards],
            {
                new[old]: SparseRows(new[x.rows], new[x.values]) if isinstance(x, SparseRows) else new[x]
                for old, x in self.updates.items()
            },
            self.varying,
        )
