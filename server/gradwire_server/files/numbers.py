"""A table's cells as numbers. Where a cell could mean two, the other cells decide, or it is refused."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np

from gradwire_engine.core.allowance import current_allowance
from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE, Array, DType
from gradwire_engine.core.errors import GraphError, quote
from gradwire_server.files.tables import Mark, Table

_GAPS = " \u00a0\u202f\u2009'\u2019"
_MISSING = {"", "-", "?", ".", "na", "n/a", "nan", "nat", "null", "none", "#n/a", "<na>"}
_WORDS = {"true": "1", "false": "0"}


def _grammar(mark: str, grouping: str) -> re.Pattern[str]:
    groups = "|".join(rf"(?:[{gap}]\d\d\d)+" for gap in (grouping, _GAPS))
    digits = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+−]?\d+)?|[1-9]\d?\d?(?:{groups})(?:[{mark}]\d*)?"
    return re.compile(rf"[-+−]?(?:{digits})|true|false", re.IGNORECASE | re.ASCII)


_NUMBER: dict[Mark, re.Pattern[str]] = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {".": str.maketrans("−", "-", f",{_GAPS}"), ",": str.maketrans("−,", "-.", f".{_GAPS}")}


def numbers_of(table: Table, dtypes: Mapping[int, DType]) -> dict[int, Array]:
    """Of the columns at these places, read together."""
    columns = {place: table.cells(place) for place in dtypes}
    texts = {place: cells for place, cells in columns.items() if not isinstance(cells, np.ndarray)}
    possible = {place: _possible_marks(table, place, cells) for place, cells in texts.items()}
    shown = {marks[0] for marks in possible.values() if len(marks) == 1}
    for place, marks in possible.items():
        mark = marks[0] if len(marks) == 1 else _settled(table, place, texts[place], shown)
        columns[place] = _parsed(texts[place], mark, dtypes[place])
    return {place: _fitted(table, place, np.asarray(columns[place]), dtype) for place, dtype in dtypes.items()}


def is_missing(cell: object) -> bool:
    return str(cell).casefold() in _MISSING


def missing(table: Table, place: int, row: int) -> GraphError:
    shown = f" ({quote(cell)})" if (cell := str(table.cells(place)[row])) else ""
    return table.bad_cell(place, row, f"the value is missing{shown}; fill it in, or remove the row")


def _first_misfit(cells: Sequence[str], *marks: Mark) -> int | None:
    current_allowance().check()
    first, last = _NUMBER[marks[0]].fullmatch, _NUMBER[marks[-1]].fullmatch
    return next((row for row, cell in enumerate(cells) if not (first(cell) or last(cell))), None)


def _possible_marks(table: Table, place: int, cells: Sequence[str]) -> list[Mark]:
    misfits = {mark: _first_misfit(cells, mark) for mark in table.marks}
    if marks := [mark for mark, row in misfits.items() if row is None]:
        return marks
    if (row := _first_misfit(cells, *table.marks)) is not None:
        stated = f" with the decimal mark {table.marks[0]!r}" * (len(table.marks) == 1)
        raise _misfit(table, place, row, f"a number{stated}")
    earlier, later = sorted(row or 0 for row in misfits.values())
    other = f"{quote(cells[earlier])} in row {table.row_name(earlier)}"
    raise table.bad_cell(place, later, f"{quote(cells[later])} has another decimal mark than {other}")


def _settled(table: Table, place: int, cells: Sequence[str], shown: set[Mark]) -> Mark:
    """For a column such as 1,200 and 950, which reads either way. `shown` are the marks of those that do not."""
    if len(shown) == 1:
        return next(iter(shown))
    marks = ",." if shown or table.usual_mark is None else ","
    for row, cell in enumerate(cells):
        if marks[0] in cell or marks[-1] in cell:
            meanings = " or ".join(f"{float(cell.translate(plain)):g}" for plain in _TO_PLAIN.values())
            raise table.bad_cell(
                place, row, f"{quote(cell)} could be {meanings}; say which the decimal mark is, with the option decimal"
            )
    return "."


def _parsed(cells: Sequence[str], mark: Mark, dtype: DType) -> Array:
    plain = "\n".join(cells).translate(_TO_PLAIN[mark]).lower()
    for word, number in _WORDS.items():
        plain = plain.replace(word, number)
    floats = np.array(list(map(float, texts := plain.split("\n") if cells else [])))
    if dtype == "int64" and (abs(floats) >= 2**53).any():  # a float would round these
        return np.array([_exact(text) for text in texts], object)
    return floats


def _exact(text: str) -> int | float:
    try:
        number = Decimal(text)
        return int(number) if abs(number) < 2**64 and number == int(number) else np.inf
    except ArithmeticError:
        return np.inf


def _fitted(table: Table, place: int, values: Array, dtype: DType) -> Array:
    if dtype in FLOATS:
        largest = float(np.finfo(dtype).max)
        fits, rule = (abs(values.astype(float)) <= largest), f"finite as a {dtype}"
    else:
        low, high = INTEGER_RANGE[dtype]
        with np.errstate(invalid="ignore"):
            numbers = values if values.dtype.kind != "b" else values.astype(np.int64)
            fits = np.asarray((numbers >= low) & (numbers < high + 1) & (numbers % 1 == 0), bool)
        rule = f"a whole number from {low} to {high}"
    if not fits.all():
        raise _misfit(table, place, int(np.argwhere(~fits)[0, 0]), rule)
    return values.astype(dtype, copy=False)


def _misfit(table: Table, place: int, row: int, rule: str) -> GraphError:
    cell = str(table.cells(place)[row])
    return (
        missing(table, place, row) if is_missing(cell) else table.bad_cell(place, row, f"{quote(cell)} is not {rule}")
    )
