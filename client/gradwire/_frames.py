"""Presents a data frame as a `Table`, so that it is read by the same rules as a CSV file.

Frames are recognized by their attributes, so the client imports neither pandas, Polars nor Arrow.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from gradwire_engine.core.errors import quote
from gradwire_server.files.headers import match_headers, used_columns
from gradwire_server.files.mappings import table_of_columns
from gradwire_server.files.rows import FOOTER_ROWS, is_summary_label, summary_row_error
from gradwire_server.files.tables import Table, table_error


class DataFrame(Protocol):
    """A data frame of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def frame_to_table(frame: Any, names: Sequence[str]) -> Table:
    """Wrap a frame from which the columns `names` will be read. A level of a pandas index can supply a missing one."""
    if not hasattr(frame, "__len__"):
        raise TypeError(f"a {type(frame).__name__} has no rows yet; collect it first")
    keys = list(getattr(frame, "column_names", frame.columns))
    index: Any = getattr(frame, "index", range(len(frame)))
    levels = [index.get_level_values(level) for level in range(getattr(index, "nlevels", 0))]
    columns = [*(frame[key] for key in keys), *levels]
    headers = [str(key) for key in keys]
    headers += _index_headers([str(level.name or "") for level in levels], names, headers)
    used = used_columns(names, headers)
    for position, column in enumerate(columns):
        if position not in used:
            _reject_summary_rows(getattr(column, "iloc", column), index, is_index=position >= len(keys))
    return table_of_columns(headers, columns, len(frame), lambda row: index[row])


def _index_headers(levels: list[str], names: Sequence[str], headers: list[str]) -> list[str]:
    """Return a header for each level of the index: its name if it supplies a missing column, and otherwise ""."""
    in_columns = match_headers(names, headers)
    anywhere = match_headers(names, headers + levels)
    for name, (position, *_) in in_columns.items():
        if position not in anywhere[name]:
            raise table_error(f"{quote(name)} could be the index or column {quote(headers[position])}; rename one")
    missing = set(names) - in_columns.keys()
    return [level if match_headers(missing, [level]) else "" for level in levels]


def _reject_summary_rows(column: Any, index: Any, *, is_index: bool) -> None:
    """Raise an error if one of the last cells is a label such as "Total", whose row would be mistaken for data."""

    def label(row: int) -> str:
        cell = str(column[row])
        return "total" if is_index and cell == "All" else cell  # "All" is the margin of a pandas pivot table

    for row in range(len(index))[-FOOTER_ROWS:]:
        if is_summary_label(label(row), label(0)):
            raise summary_row_error(index[row], str(column[row]))
