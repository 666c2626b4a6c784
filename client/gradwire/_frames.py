"""Data frames, as tables."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gradwire_server.files.headers import places_of
from gradwire_server.files.rows import FOOTER_ROWS, is_summary, summing_up
from gradwire_server.files.tables import Cells, Table


class Frame(Protocol):
    """A data frame of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def frame_table(frame: Any, names: Sequence[str]) -> Table:
    """`names` are the columns that will be read. A level of a pandas index stands in for one that is lacking."""
    if not hasattr(frame, "__len__"):
        raise TypeError(f"a {type(frame).__name__} has no rows yet; collect it first")
    keys = list(getattr(frame, "column_names", frame.columns))
    index: Any = getattr(frame, "index", range(len(frame)))
    levels = [index.get_level_values(k) for k in range(getattr(index, "nlevels", 0))]
    headers, columns = [*map(str, keys)], [*(frame[key] for key in keys), *levels]
    lacking = set(names) - places_of(names, headers).keys()
    headers += [str(level.name) if level.name and places_of(lacking, [str(level.name)]) else "" for level in levels]
    used = {place for places in places_of(names, headers).values() for place in places}
    for place, column in enumerate(columns):
        if place not in used:
            _refuse_summaries(getattr(column, "iloc", column), index, is_index=place >= len(keys))
    return Table(headers, lambda place: _cells_of(columns[place]), lambda row: index[row])


def _refuse_summaries(column: Any, index: Any, *, is_index: bool) -> None:
    """A word that the first row has, or any above the footer, is data. pandas calls a pivot table's margin All."""
    footer = max(1, len(index) - FOOTER_ROWS)
    for row in range(footer, len(index)):
        word = str(column[row])
        if (is_summary(word) or (is_index and word == "All")) and word not in map(str, column[:footer]):
            raise summing_up(index[row], word)


def _cells_of(column: Any) -> Cells:
    array = np.asarray(column)
    return array if array.dtype.kind in "biuf" else ["" if cell is None else str(cell).strip() for cell in array]


def lone_column(header: str, column: Any) -> Table:
    return Table([header], lambda _: _cells_of(column), lambda row: row)
