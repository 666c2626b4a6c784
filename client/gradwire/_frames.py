"""Data frames, as tables."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gradwire_server.files.headers import places_of
from gradwire_server.files.rows import FOOTER_ROWS, refuse_summaries
from gradwire_server.files.tables import Cells, Table


class Frame(Protocol):
    """A data frame of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


def is_frame(data: object) -> bool:
    return hasattr(data, "columns")


def frame_table(frame: Any, names: Sequence[str]) -> Table:
    """`names` are the columns that will be read."""
    keys = list(getattr(frame, "column_names", frame.columns))
    headers, index = [str(key) for key in keys], getattr(frame, "index", range(len(frame)))

    def texts(start: int, stop: int) -> list[tuple[object, list[str]]]:
        part = getattr(frame, "iloc", frame)[start:stop]
        rows = zip(*(np.asarray(part[key]) for key in keys), index[start:stop], strict=True)
        return [(row[-1], [*map(str, row)]) for row in rows]

    for _, first in texts(0, 1):
        used = {place for places in places_of(names, headers).values() for place in places}
        refuse_summaries(first, texts(max(0, len(frame) - FOOTER_ROWS), len(frame)), used)
    return Table(headers, lambda place: _cells_of(frame[keys[place]]), lambda row: index[row])


def _cells_of(column: Any) -> Cells:
    array = np.asarray(column)
    return array if array.dtype.kind in "biuf" else ["" if cell is None else str(cell).strip() for cell in array]


def lone_column(header: str, column: Any) -> Table:
    return Table([header], lambda _: _cells_of(column), lambda row: row)
