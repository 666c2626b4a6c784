"""Parses a table's cells as numbers. If a cell such as 1,200 is ambiguous, other cells decide or it is an error."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal

import numpy as np

from gradwire_engine.core.dtypes import DTYPE_NAMES, FLOATS, INTEGER_RANGE, Array, DType
from gradwire_engine.core.errors import GraphError, quote
from gradwire_server.files.tables import Cells, DecimalMark, Table
from gradwire_server.files.text import TextColumn
from gradwire_server.files.times import is_time, read_times

_GROUP_SEPARATORS = " \u00a0\u202f\u2009'\u2019"  # besides the point or the comma
_MISSING = {"", "-", "?", ".", "na", "n/a", "nan", "nat", "null", "none", "#n/a", "<na>"}
_CONTROL_LABELS = {"none", "-"}  # these look like missing values, but are usual names for a control group
_BOOLEANS = {"true": "1", "false": "0"}
_PLAIN_CHARACTERS = b"0123456789+-eE"


def _number_pattern(mark: str, other_mark: str) -> str:
    """Return a pattern for a stripped, lower-case cell that has this decimal mark."""
    groups = "|".join(rf"(?:[{separators}]\d\d\d)+" for separators in (other_mark, _GROUP_SEPARATORS))
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[ed][-+−]?\d+)?"
    grouped = rf"[1-9]\d?\d?(?:{groups})(?:[{mark}]\d*)?"
    return rf"^(?:[-+−]?(?:{ungrouped}|{grouped})|true|false)$"


_NUMBER_PATTERNS: dict[DecimalMark, str] = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
# For each decimal mark, the replacements that turn a number into Python's notation. Fortran writes d for e.
_TO_PLAIN: dict[DecimalMark, dict[str, str]] = {
    ".": dict.fromkeys(f",{_GROUP_SEPARATORS}", "") | {"−": "-", "d": "e"},
    ",": dict.fromkeys(f".{_GROUP_SEPARATORS}", "") | {"−": "-", "d": "e", ",": "."},
}


class _ColumnParser:
    """Fills an array from a column's blocks, using the first decimal mark that suits every cell so far."""

    def __init__(self, column: int, values: Array, marks: Sequence[DecimalMark]) -> None:
        self.column = column
        self.values = values
        self.marks = list(marks)
        """The decimal marks that suit every cell so far."""
        self.assumed_marks: set[DecimalMark] = set()
        """The decimal marks with which cells that contain a point or a comma were parsed."""
        self.seen_marks: set[DecimalMark] = set()
        """Which of the point and the comma occur in the cells."""
        self.first_unrepresentable: int | None = None
        """The first row whose number the array's type cannot hold."""

    def add(self, rows: slice, cells: Cells) -> None:
        numbers = cells if isinstance(cells, np.ndarray) else self._parse(cells)
        if numbers is None:
            return
        is_representable = _is_representable(numbers, DTYPE_NAMES[self.values.dtype])
        if is_representable.all():
            self.values[rows] = numbers
        elif self.first_unrepresentable is None:
            self.first_unrepresentable = rows.start + int(is_representable.argmin())

    def _parse(self, cells: TextColumn) -> Array | None:
        """Narrow the possible decimal marks, and parse the cells. Return None once no mark suits the column."""
        others = cells.tobytes().translate(None, _PLAIN_CHARACTERS)
        present = {mark for mark in _NUMBER_PATTERNS if mark.encode() in others}
        self.seen_marks |= present
        # On digits, signs, exponents and one mark, `parse` accepts just what the pattern does, and is far faster.
        plain_marks = [mark for mark in self.marks if not others.translate(None, mark.encode())]
        numbers = self._parse_plain(cells.replace({",": "."})) if plain_marks else None

        def suits(mark: DecimalMark) -> bool:
            return numbers is not None if mark in plain_marks else bool(_is_number(cells, mark).all())

        self.marks = list(filter(suits, self.marks))
        if not self.marks:
            return None
        mark = self.marks[0]
        if present:
            self.assumed_marks.add(mark)
        return numbers if mark in plain_marks else self._parse_plain(cells.lower().replace(_TO_PLAIN[mark] | _BOOLEANS))

    def _parse_plain(self, cells: TextColumn) -> Array | None:
        """Parse cells that are in Python's notation."""
        floats = cells.parse("float64")
        if floats is not None and self.values.dtype == np.int64 and (abs(floats) >= 2**53).any():  # floats round these
            integers = cells.parse("int64")
            return np.array([_exact_integer(cell) for cell in cells.tolist()], object) if integers is None else integers
        return floats


def read_numbers(table: Table, targets: Sequence[tuple[int, Array]]) -> None:
    """Fill each array from the column with that index. One column can show which decimal mark another one uses."""
    parsers = [_ColumnParser(column, values, table.marks) for column, values in targets]
    _run_parsers(table, parsers)
    for parser in parsers:
        if not parser.marks:
            if not is_time(table.cell(parser.column, 0)):
                raise _no_suitable_mark_error(table, parser.column)
            parser.add(slice(0, table.rows), read_times(table, parser.column))
    certain_marks = {parser.marks[0] for parser in parsers if len(parser.marks) == 1}
    # A column whose first blocks were parsed with the wrong mark gets a second pass.
    retries = []
    for index, parser in enumerate(parsers):
        if not parser.marks:
            continue
        mark = parser.marks[0] if len(parser.marks) == 1 else _resolve_ambiguous_mark(table, parser, certain_marks)
        if parser.assumed_marks - {mark}:
            parsers[index] = _ColumnParser(parser.column, parser.values, [mark])
            retries.append(parsers[index])
    _run_parsers(table, retries)
    for parser in parsers:
        if parser.first_unrepresentable is not None:
            expected = _describe_range(DTYPE_NAMES[parser.values.dtype])
            raise _bad_value_error(table, parser.column, parser.first_unrepresentable, expected)


def parse_columns(table: Table, dtypes: Mapping[int, DType]) -> dict[int, Array]:
    """Return a new array of numbers for each column index in `dtypes`."""
    arrays: dict[int, Array] = {column: np.empty(table.rows, dtype) for column, dtype in dtypes.items()}
    read_numbers(table, list(arrays.items()))
    return arrays


def is_missing(cell: object, *, is_label: bool = False) -> bool:
    return str(cell).casefold() in (_MISSING - _CONTROL_LABELS if is_label else _MISSING)


def find_missing(
    table: Table, columns: Collection[int], label_columns: Collection[int], markers: Collection[str]
) -> dict[int, Array]:
    """Return, for each column, a mask of the rows that have no value in it, or one of the user's own markers."""
    masks = {column: np.zeros(table.rows, bool) for column in columns}
    for rows, block in table.scan(columns):
        for column, cells in block.items():
            if isinstance(cells, np.ndarray):
                masks[column][rows] = cells != cells
                continue
            words = (word for word in _MISSING if is_missing(word, is_label=column in label_columns))
            masks[column][rows] = cells.lower().matches(f"^(?:{'|'.join(map(re.escape, words))})$")
            if markers:
                distinct, indices = cells.factorize()
                masks[column][rows] |= np.array([cell in markers for cell in distinct])[indices]
    return masks


def missing_value_error(table: Table, column: int, row: int) -> GraphError:
    cell = table.cell(column, row)
    shown = f" ({quote(cell)})" if cell else ""
    return table.cell_error(column, row, f"the value is missing{shown}; fill it in, or remove the row")


def _run_parsers(table: Table, parsers: Sequence[_ColumnParser]) -> None:
    for rows, cells in table.scan(parser.column for parser in parsers):
        for parser in parsers:
            parser.add(rows, cells[parser.column])


def _is_number(cells: TextColumn, *marks: DecimalMark) -> Array:
    """Return which cells are numbers with any of these decimal marks."""
    return cells.lower().matches("|".join(_NUMBER_PATTERNS[mark] for mark in marks))


def _find_row(table: Table, column: int, predicate: Callable[[TextColumn], Array]) -> int | None:
    """Return the first row of a text column for which `predicate` holds."""
    for rows, block in table.scan([column]):
        cells = block[column]
        if isinstance(cells, TextColumn) and (found := predicate(cells)).any():
            return int(rows.start + found.argmax())
    return None


def _no_suitable_mark_error(table: Table, column: int) -> GraphError:
    """Name a cell that is no number at all, or else two cells with different decimal marks."""

    def first_non_number(*marks: DecimalMark) -> int | None:
        return _find_row(table, column, lambda cells: ~_is_number(cells, *marks))

    if (row := first_non_number(*table.marks)) is not None:
        stated = f" with the decimal mark {table.marks[0]!r}" if len(table.marks) == 1 else ""
        return _bad_value_error(table, column, row, f"a number{stated}")
    earlier, later = sorted(first_non_number(mark) or 0 for mark in table.marks)
    other = f"{quote(table.cell(column, earlier))} in row {table.row_name(earlier)}"
    return table.cell_error(column, later, f"{quote(table.cell(column, later))} has another decimal mark than {other}")


def _resolve_ambiguous_mark(table: Table, parser: _ColumnParser, certain_marks: set[DecimalMark]) -> DecimalMark:
    """Choose the mark for a column such as 1,200 and 950, which parses with either.

    `certain_marks` are the marks of the columns that parse with only one.
    """
    if len(certain_marks) == 1:
        return next(iter(certain_marks))
    # A point passes as the decimal mark only if that is the table's default and the other columns do not disagree.
    doubtful = ",." if certain_marks or not table.point_is_usual else ","
    if parser.seen_marks.isdisjoint(doubtful):
        return "."
    row = _find_row(table, parser.column, lambda cells: cells.matches(f"[{doubtful}]")) or 0
    cell = table.cell(parser.column, row)
    meanings = " or ".join(f"{float(cell.translate(str.maketrans(plain))):g}" for plain in _TO_PLAIN.values())
    reason = f"{quote(cell)} could be {meanings}; say which the decimal mark is, with the option decimal"
    raise table.cell_error(parser.column, row, reason)


def _exact_integer(text: str) -> int | float:
    """Parse an integer such as 1e18 without rounding. Anything else gives infinity, which no integer type holds."""
    try:
        number = Decimal(text)
        return int(number) if abs(number) < 2**64 and number == int(number) else np.inf
    except ArithmeticError:
        return np.inf


def _is_representable(values: Array, dtype: DType) -> Array:
    if dtype in FLOATS:
        return np.asarray(abs(values.astype(float, copy=False)) <= float(np.finfo(dtype).max))
    low, high = INTEGER_RANGE[dtype]
    with np.errstate(invalid="ignore"):
        numbers = values if values.dtype.kind != "b" else values.astype(np.int64)
        is_integer = np.trunc(numbers) == numbers if numbers.dtype.kind == "f" else numbers % 1 == 0
        return np.asarray((numbers >= low) & (numbers < high + 1) & is_integer, bool)


def _describe_range(dtype: DType) -> str:
    if dtype in FLOATS:
        return f"finite as a {dtype}"
    low, high = INTEGER_RANGE[dtype]
    return f"a whole number from {low} to {high}"


def _bad_value_error(table: Table, column: int, row: int, expected: str) -> GraphError:
    cell = table.cell(column, row)
    if is_missing(cell):
        return missing_value_error(table, column, row)
    return table.cell_error(column, row, f"{quote(cell)} is not {expected}")
