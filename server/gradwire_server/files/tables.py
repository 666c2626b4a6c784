"""The common form of a CSV file and a data frame: columns under headers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_server.files.headers import match_columns
from gradwire_server.files.text import TextColumn

DecimalMark: TypeAlias = Literal[".", ","]
Cells: TypeAlias = TextColumn | Array
"""Consecutive rows of one column: stripped text, or a data frame's numbers."""


@dataclass(frozen=True)
class Table:
    """A table whose columns are addressed by index, and read a block of rows at a time."""

    headers: Sequence[str]
    rows: int
    blocks: Callable[[Sequence[int]], Iterable[Sequence[Cells]]]
    """A function that yields the columns with the given distinct indices, block by block. Each call is one pass."""
    row_name: Callable[[int], object]
    """A function that gives a row's name for messages: its number in a spreadsheet, or its label in a frame."""
    marks: Sequence[DecimalMark] = (".", ",")
    """The decimal marks that the table may use."""
    point_is_usual: bool = True
    """Whether a point may pass as the decimal mark if no cell shows which one is used."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user about what was skipped or assumed. Reading a column may add to them."""

    def find_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Return the index of each name's column. A name with no column is left out, and an ambiguous one raises."""
        matches = match_columns(names, self.headers)
        for name, indices in matches.items():
            if len(indices) > 1:
                first, second = (f"{index + 1} ({quote(self.headers[index])})" for index in indices[:2])
                raise table_error(f"{quote(name)} could be column {first} or column {second}; rename one")
        return {name: matches[name][0] for name in names if name in matches}

    def note_inexact_names(self, columns: Mapping[str, int]) -> None:
        """Say which column each name is read from, unless its header is that very name."""
        for name, index in columns.items():
            if self.headers[index] != name:
                self.notes.append(f"{quote(name)} was read from the column {quote(self.headers[index])}")

    def select_rows(self, is_kept: Array) -> "Table":
        """Return a table of the rows in a mask, which keep their names."""
        kept = np.flatnonzero(is_kept)

        def blocks(columns: Sequence[int]) -> Iterator[list[Cells]]:
            for rows, block in self.scan(columns):
                if (mask := is_kept[rows]).any():
                    yield [
                        x[mask] if isinstance(x, np.ndarray) else x.filter(mask)
                        for x in map(block.__getitem__, columns)
                    ]

        return replace(self, rows=len(kept), blocks=blocks, row_name=lambda row: self.row_name(int(kept[row])))

    def scan(self, columns: Iterable[int]) -> Iterator[tuple[slice, dict[int, Cells]]]:
        """Yield each block's range of rows, and its cells by column index."""
        columns = sorted(set(columns))
        if not columns:
            return
        start = 0
        for block in self.blocks(columns):
            safepoint()
            stop = start + len(block[0])
            yield slice(start, stop), dict(zip(columns, block, strict=True))
            start = stop

    def cell(self, column: int, row: int) -> str:
        """Return one cell's text. This scans the table, so use it only for error messages."""
        return next(str(cells[column][row - rows.start]) for rows, cells in self.scan([column]) if row < rows.stop)

    def cell_error(self, column: int, row: int, reason: str) -> GraphError:
        return table_error(f"row {self.row_name(row)}, column {quote(self.headers[column])}: {reason}")

    def unknown_column_error(self, name: str, remedy: str = "") -> GraphError:
        hint = suggestion(name, filter(None, self.headers))
        return GraphError(f"there is no column {quote(name)}{remedy}{hint}", code="unknown_column")


def table_error(detail: str) -> GraphError:
    return GraphError(detail, code="bad_table")
