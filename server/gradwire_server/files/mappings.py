"""Presents columns that are in memory, from a message or from a data frame, as a `Table`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.core.arrays import parse_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, errors_at, quote
from gradwire_server.files.headers import used_columns
from gradwire_server.files.tables import Cells, Table, table_error
from gradwire_server.files.text import column_class

_ROWS_PER_BLOCK = 1 << 16


class MappedTable(NamedTuple):
    table: Table
    arrays: Mapping[int, Array]
    """The columns that are numbers already, by index. One may be a single number, or have further axes."""


def table_of_columns(
    headers: Sequence[str], columns: Sequence[Any], rows: int, row_name: Callable[[int], object]
) -> Table:
    def blocks(positions: Sequence[int]) -> Iterator[list[Cells]]:
        arrays = [np.asarray(columns[position]) for position in positions]
        for start in range(0, rows, _ROWS_PER_BLOCK):
            yield [to_cells(array[start : start + _ROWS_PER_BLOCK]) for array in arrays]

    return Table(headers, rows, blocks, row_name)


def to_cells(array: Array) -> Cells:
    """Keep numbers as they are, turn durations into seconds, and convert anything else to text."""
    if array.dtype.kind in "biufm":
        return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array
    return column_class(array.nbytes).from_strings("" if cell is None else str(cell).strip() for cell in array)


def read_mapping(data: object, names: Sequence[str], row_names: object = None) -> MappedTable:
    """Read the columns that match `names` from `{column: values}`, or from a list of rows as R's data frames give."""
    if isinstance(data, list) and all(isinstance(row, dict) for row in data):
        headers = list(dict.fromkeys(itertools.chain(*data)))
        used = used_columns(names, list(map(str, headers)))
        data = {header: [row.get(header) for row in data] if k in used else [] for k, header in enumerate(headers)}
    if not isinstance(data, Mapping):
        raise table_error(f'expected {{column: values}}, a table\'s text, or {{"file": ...}}, got {quote(data)}')
    headers, values = list(map(str, data)), list(data.values())
    columns = {k: _read_column(headers[k], values[k]) for k in sorted(used_columns(names, headers))}
    lengths = {len(x): headers[k] for k, x in columns.items() if x.ndim}
    if len(lengths) > 1:
        listed = ", and ".join(f"{quote(header)} has {length:,}" for length, header in lengths.items())
        raise table_error(f"all columns must have as many rows, but {listed}")
    if (rows := next(iter(lengths), 1)) == 0:
        raise table_error("the columns have no rows")
    if not lengths:  # R writes a single row without brackets.
        columns = {k: x[None] for k, x in columns.items()}
    first_cells: list[Array | None] = [None] * len(headers)
    for k, x in columns.items():
        first_cells[k] = (
            x.reshape(rows, -1)[:, 0] if x.ndim and x.size else np.broadcast_to(x if x.size else np.nan, rows)
        )
    labels = range(rows) if row_names is None else _read_column("row_names", row_names).ravel()
    if len(labels) != rows:
        raise table_error(f"row_names has {len(labels):,} names, and the data has {rows:,} rows")
    table = table_of_columns(headers, first_cells, rows, lambda row: labels[row])
    return MappedTable(table, {k: x for k, x in columns.items() if x.dtype != object})


def _read_column(header: str, values: object) -> Array:
    """Return numbers, with NaN for null, if that is what the column holds, and otherwise its cells as objects."""
    cells = values if isinstance(values, list) else [values]
    if isinstance(values, Mapping) or (cells and all(isinstance(cell, list) for cell in cells)):
        with errors_at(header):
            return parse_array(values)
    if not all(isinstance(cell, str | int | float | None) for cell in cells):
        raise table_error(f"the column {quote(header)} must hold numbers or text")
    shape = (len(cells),) if cells is values else ()
    with suppress(GraphError):
        return parse_array([np.nan if cell is None else cell for cell in cells]).reshape(shape)
    return np.array(cells, object).reshape(shape)
