"""Columns under headers, from a file or a data frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_server.files.headers import places_of

Mark: TypeAlias = Literal[".", ","]
Cells: TypeAlias = Sequence[str] | Array


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    cells: Callable[[int], Cells]
    """Of a column, by its place: text with no space around it, or a data frame's numbers."""
    row_name: Callable[[int], object]
    """What its owner calls a row."""
    marks: Sequence[Mark] = (".", ",")
    """The decimal marks that it may have."""
    usual_mark: Mark | None = "."
    """The one to take where nothing shows which it has."""

    def places(self, names: Sequence[str]) -> dict[str, int]:
        """Of those names that it has."""
        found = places_of(names, self.headers)
        for name, places in found.items():
            if len(places) > 1:
                first, second = (f"{place + 1} ({quote(self.headers[place])})" for place in places[:2])
                raise bad_table(f"{quote(name)} could be column {first} or column {second}; rename one")
        return {name: found[name][0] for name in names if name in found}

    def bad_cell(self, place: int, row: int, reason: str) -> GraphError:
        return bad_table(f"row {self.row_name(row)}, column {quote(self.headers[place])}: {reason}")

    def no_column(self, name: str, remedy: str = "") -> GraphError:
        hint = suggestion(name, filter(None, self.headers))
        return GraphError(f"there is no column {quote(name)}{remedy}{hint}", code="unknown_column")


def bad_table(detail: str) -> GraphError:
    return GraphError(detail, code="bad_table")
