"""Data frames, as tables."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gradwire_server.files.headers import places_of
from gradwire_server.files.rows import is_summary, summing_up
from gradwire_server.files.tables import Cells, Table


class Frame(Protocol):
    """A data frame of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def frame_table(frame: Any, names: Sequence[str]) -> Table:
    """`names` are the columns that will be read. The levels of a pandas index count as columns."""
    if not hasattr(frame, "__len__"):
        raise TypeError(f"a {type(frame).__name__} has no rows yet; collect it first")
    keys = list(getattr(frame, "column_names", frame.columns))
    index: Any = getattr(frame, "index", range(len(frame)))
    levels = [index.get_level_values(k) for k in range(getattr(index, "nlevels", 0))]
    headers = [*map(str, keys), *("" if level.name in (None, *keys) else str(level.name) for level in levels)]
    columns = [*(frame[key] for key in keys), *levels]
    used = {place for places in places_of(names, headers).values() for place in places}
    for place in sorted({*range(len(columns))} - used) if len(frame) > 1 else ():
        word = str(getattr(columns[place], "iloc", columns[place])[len(frame) - 1])
        is_margin = word == "All" and place >= len(keys)  # of a pivot table
        if (is_summary(word) or is_margin) and [*map(str, columns[place])].count(word) == 1:
            raise summing_up(index[-1], word)
    return Table(headers, lambda place: _cells_of(columns[place]), lambda row: index[row])


def _cells_of(column: Any) -> Cells:
    array = np.asarray(column)
    return array if array.dtype.kind in "biuf" else ["" if cell is None else str(cell).strip() for cell in array]


def lone_column(header: str, column: Any) -> Table:
    return Table([header], lambda _: _cells_of(column), lambda row: row)
