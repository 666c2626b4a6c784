"""Finds the table in a text file: its separator, its header, its first row of data and its end.

Whatever is skipped on the way gets a note. A row that might be data is never skipped, so that reading it later fails.
"""

import csv
import itertools
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_server.files.headers import match_headers, mentions_any, position_of, used_columns
from gradwire_server.files.numbers import is_missing
from gradwire_server.files.records import RecordReader, line_end
from gradwire_server.files.times import TIME_PATTERN
from gradwire_server.protocol.codecs import Bytes

SEPARATORS = ",;\t| "  # in the order in which they win a tie
_NO_SEPARATOR = "\x1f"  # a control character that text files do not contain

_TOP_ROWS = 100  # Any of these may be the header. Further down, only a line without numbers may.
_TOP_BYTES, _TAIL_BYTES = 1 << 20, 1 << 18
_MAX_LINES_ABOVE_HEADER, _MAX_LOWER_CANDIDATES = 20_000, 200
_MAX_ROWS_UNDER_HEADER = 10
_SAMPLE_ROWS, _MAX_GUESSED_ROWS = 30, 1000

_WITHOUT_LETTERS = re.compile(r"[-+.,;|\d\s]*")
_NUMBER = r"[-+−]?(?:[.,]?\d+(?:[.,'\u00a0\u202f]\d+| \d\d\d)*\.?(?:[ed][-+−]?\d+)?|inf)"
# This includes readings such as "<0.5" and "12%". They are not numbers, but their rows are data.
_VALUE = re.compile(rf"\s*(?:[<>~]?\s*{_NUMBER}\s*[%*]?|{TIME_PATTERN}|true|false)\s*", re.IGNORECASE)
_NUMERIC_FIELD = re.compile(rb'(?:^|[,;\t| ])"?[-+]?[.,]?\d[\d.eE+-]*"?(?:$|[,;\t| ])')
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n|$)")
_ROW_LABEL = re.compile(r"[#%!;/*]+|[^\W\d][\w ]*[:=]")
_BRACKETED = re.compile(r"[(\[].*[)\]]")
_FENCE = re.compile(r"[-=*_~`<>]{3}|[#%!;/\[\x00\x1a]|\W*(?:end|eof|stop)(?![a-z])", re.IGNORECASE)


class Layout(NamedTuple):
    separator: str
    headers: list[str]
    start: int
    """The offset at which the data begins."""
    rows_above: int
    """How many rows precede that offset."""
    end: int
    notes: list[str]
    end_marker: str = ""
    """The row at `end`, if the text goes on."""


class _Row(NamedTuple):
    number: int
    start: int
    end: int
    cells: list[str]
    """Stripped, and without the empty ones at the end."""
    raw_width: int

    def __str__(self) -> str:
        return quote(" ".join(filter(None, self.cells)))

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def numeric(self) -> set[int]:
        return {index for index, cell in enumerate(self.cells) if _VALUE.fullmatch(cell)}

    @property
    def words(self) -> list[str]:
        return [cell for cell in self.cells if not _WITHOUT_LETTERS.fullmatch(cell)]


class _Header(NamedTuple):
    """A row, split at one separator, that might be the header. The fields are in the order of their weight."""

    names_required: bool
    has_data: bool
    matched_names: int
    numeric_columns: int
    is_not_spaced: bool
    """A title may repeat the header's words, so spaces are separators only if nothing else does as well."""
    width: int
    separator: str
    row: _Row
    headers: list[str]


def find_layout(
    text: Bytes, names: Sequence[str], required: Collection[str], separators: str, has_header: bool | None
) -> Layout:
    """Find the table that has the most of `names`, and preferably one of those that are `required`."""
    top = text[: line_end(text, _TOP_BYTES)]
    search = _HeaderSearch(top, names, required, separators)
    header = None if has_header is False else search.best()
    layout = None if has_header else _layout_by_position(top, names, separators, header)
    if layout is None:
        if header is None:
            raise search.error(has_header)
        layout = _layout_under(header, text, names)
    return _cut_at_end_marker(layout._replace(end=len(text)), text, names)


def guess_names(text: Bytes, separators: str, has_header: bool | None) -> list[str]:
    """Return names with which `find_layout` finds the most likely table, for a caller who knows of no column.

    The data are the rows of the commonest form among those with numbers. Their header is the first of the rows of words
    that stand above them and are about as wide. The names are its cells, or else the columns' positions.
    """

    def guess(separator: str) -> tuple[tuple[float, ...], list[str]]:
        rows = list(itertools.islice(read_rows(text[: line_end(text, _TOP_BYTES)], separator), _MAX_GUESSED_ROWS))
        forms = [(len(row.cells), frozenset(row.numeric)) for row in rows]
        if not any(numeric for _, numeric in forms):
            return (), []
        width, numeric = statistics.mode(form for form in reversed(forms) if form[1])
        header: list[str] = []
        for row in reversed(rows[: forms.index((width, numeric))] if has_header is not False else ()):
            cells = _join_units(row.cells) if separator == " " else row.cells
            is_header = len(cells) >= width and any(not is_missing(row.cell(k)) for k in numeric - row.numeric)
            if header and (not is_header or len(cells) > len(header)):  # This row is a title or a remark.
                break
            header = cells if is_header else header
        header = header or (rows[0].cells if has_header else [])
        rank = bool(header) and width > 1, len(numeric), bool(header), len(numeric) / width, separator != " "
        return rank, list(filter(None, header)) or [str(column + 1) for column in range(width)]

    return max(map(guess, separators), key=lambda guessed: guessed[0])[1]


def is_value(cell: str) -> bool:
    """Return whether a cell looks like a number, a time or a boolean."""
    return bool(_VALUE.fullmatch(cell))


def read_rows(text: Bytes, separator: str, start: int = 0, rows_above: int = 0) -> Iterator[_Row]:
    """Yield the rows that are not empty, for as long as they can be parsed."""
    reader = RecordReader(text, separator, start)
    with suppress(csv.Error):
        for number, raw in enumerate(reader, rows_above + 1):
            safepoint()
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(number, start, reader.position, cells, len(raw))
            start = reader.position


def _rows_under(row: _Row, text: Bytes, separator: str, count: int) -> list[_Row]:
    return list(itertools.islice(read_rows(text, separator, row.end, row.number), count))


# The header


class _HeaderSearch:
    def __init__(self, top: Bytes, names: Sequence[str], required: Collection[str], separators: str) -> None:
        self._top, self._names, self._required, self._separators = top, names, required, separators
        self._most_words: list[str] = []
        self._doubt = ""

    def best(self) -> _Header | None:
        starts = list(itertools.islice(self._lower_lines(), _MAX_LOWER_CANDIDATES))
        found = []
        for separator in self._separators:
            alone = (read_rows(self._top[: line_end(self._top, start)], separator, start, n) for start, n in starts)
            for row in itertools.chain(self._top_rows(separator), *alone):
                if len(row.words) > len(self._most_words) and separator != " ":
                    self._most_words = row.words
                found.append(self._rate(row, separator))
        return max(filter(None, found), key=lambda header: header[: _Header._fields.index("separator")], default=None)

    def error(self, has_header: bool | None) -> GraphError:
        if has_header is False:
            return GraphError("without a header, name columns by position, as `1` and `2`", code="unknown_column")
        names = list(self._required or self._names)
        listed, hint = ", ".join(map(quote, names[:8])), suggestion(names[0], self._most_words)
        hint = hint or "; if it has no header, name columns by position, as `1` and `2`"
        return GraphError(f"no row of the file names a column of {listed}{self._doubt}{hint}", code="unknown_column")

    def _lower_lines(self) -> Iterator[tuple[int, int]]:
        """Yield the offset of each lower line that may be the header, and the number of lines above it."""
        lines = itertools.islice(enumerate(_LINE.finditer(self._top)), _TOP_ROWS, _MAX_LINES_ABOVE_HEADER)
        for above, line in lines:
            if not _NUMERIC_FIELD.search(line[1]) and mentions_any(
                str(line[1], "utf-8"), self._required or self._names
            ):
                yield line.start(), above

    def _top_rows(self, separator: str) -> Iterator[_Row]:
        """Yield the first rows, but none that continues a table and matches a name such as "450" only by a number."""
        is_under_numbers, width_above, number_above = False, 0, 0
        for row in itertools.islice(read_rows(self._top, separator), _TOP_ROWS):
            width_above *= row.number == number_above + 1
            may_be_data = is_under_numbers or len(row.cells) <= width_above
            if may_be_data and match_headers(self._names, row.cells) and not match_headers(self._names, row.words):
                doubt = f" (row {row.number} seems to be data; if it is the header, remove those above it)"
                self._doubt = self._doubt or doubt
            else:
                yield row
            is_under_numbers = 2 * len(row.words) < sum(map(bool, row.cells))
            width_above, number_above = max(len(row.cells), width_above), row.number

    def _rate(self, row: _Row, separator: str) -> _Header | None:
        headers = _join_units(row.cells) if separator == " " else list(row.cells)
        if (label := _ROW_LABEL.match(headers[0])) and (rest := headers[0][label.end() :].strip()):
            # The label shares a cell with the first header, as in "Data: x,y".
            unlabelled = [rest, *headers[1:]]
            if len(match_headers(self._names, unlabelled)) > len(match_headers(self._names, headers)):
                headers = unlabelled
        if not match_headers(self._names, headers):
            return None
        below = _rows_under(row, self._top, separator, _MAX_ROWS_UNDER_HEADER + 1)
        data = [other for other in below if other.numeric]
        is_narrower = data and all(other.raw_width < len(headers) for other in data[-3:])
        if _ROW_LABEL.fullmatch(headers[0]) and (is_narrower or (separator, headers[0]) == (" ", "#")):
            headers = headers[1:]
        matches = match_headers(self._names, headers)
        used = set(itertools.chain(*matches.values()))
        fitting = [other for other in data if len(other.cells) <= max(len(headers), row.raw_width * (separator != " "))]
        numeric = max((len(other.numeric & used) for other in fitting), default=0)
        is_required = not matches.keys().isdisjoint(self._required)
        ranks = is_required, numeric > 0, len(matches), numeric, separator != " ", row.raw_width
        padding = [""] * (row.raw_width - len(row.cells))
        return _Header(*ranks, separator, row, headers + padding) if matches else None


def _join_units(cells: Sequence[str]) -> list[str]:
    """Between spaces, "x (nm)" falls into two cells."""
    joined = list(cells[:1])
    for cell in cells[1:]:
        if _BRACKETED.fullmatch(cell):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _layout_under(header: _Header, text: Bytes, names: Sequence[str]) -> Layout:
    # A file with one column has no separator, so a comma in it belongs to a number.
    separator = header.separator if len(header.headers) > 1 else _NO_SEPARATOR
    last, notes = header.row, _note_preamble(text, header.row, "header")
    if not last.words and all(0 <= position_of(name) < header.width for name in match_headers(names, last.cells)):
        notes.append(f"row {last.number} was read as the header; if it is data, set the option header to false")
    rows = _rows_under(last, text, separator, _SAMPLE_ROWS)
    used = used_columns(names, header.headers)
    data = [row for row in rows if row.numeric & used and not _ROW_LABEL.fullmatch(row.cells[0])]
    for row in rows[:_MAX_ROWS_UNDER_HEADER] if data else ():
        if not _is_annotation(row, data):
            break
        notes.append(f"row {row.number}, {row}, was skipped as units or settings")
        last = row
    return Layout(separator, header.headers, last.end, last.number, len(text), notes)


def _note_preamble(text: Bytes, first: _Row, noun: str) -> list[str]:
    if not bytes(text[: first.start]).strip(b',;|" \t\r\n'):
        return []
    rows = "row 1" if first.number == 2 else f"rows 1 to {first.number - 1}"
    return [f"skipped {rows}, above the {noun}"]


def _is_annotation(row: _Row, data: Sequence[_Row]) -> bool:
    """Return whether a row under the header has words where the data has numbers, and resembles it in no column."""
    numeric = data[0].numeric
    if _ROW_LABEL.fullmatch(row.cells[0]) and (0 in numeric or len(row.cells) < len(data[0].cells)):
        return row.number < data[0].number
    if row.numeric & numeric or all(is_missing(row.cell(column)) for column in numeric):
        return False
    labels = {(column, re.sub(r"\d+", "0", cell)) for other in data for column, cell in enumerate(other.cells) if cell}
    return not any(
        (column, re.sub(r"\d+", "0", cell)) in labels for column, cell in enumerate(row.cells) if column not in numeric
    )


# A table without a header


def _layout_by_position(top: Bytes, names: Sequence[str], separators: str, header: _Header | None) -> Layout | None:
    """Return the layout in which names such as "2" are positions, unless a header explains the names as well."""
    numbers = [name for name in names if position_of(name) >= 0]
    if not numbers or (header and header.has_data and match_headers(names, header.row.words)):
        return None
    if header and match_headers(numbers, header.headers).keys() == set(numbers):
        return None
    used = set(map(position_of, numbers))

    def rate(separator: str) -> tuple[int, float]:
        sample = read_rows(top, separator, line_end(top, len(top) - (1 << 14)) if len(top) > 1 << 15 else 0)
        rows = [row for row in sample if len(row.cells) > max(used) and row.numeric & used]
        return sum(len(row.numeric & used) for row in rows), sum(len(row.numeric) / len(row.cells) for row in rows)

    ratings = {separator: rate(separator) for separator in separators}
    separator = max(ratings, key=ratings.__getitem__)
    if not ratings[separator][0]:
        return None
    rows = list(itertools.islice(read_rows(top, separator), _MAX_LINES_ABOVE_HEADER))
    forms = [(len(row.cells), frozenset(row.numeric & used)) for row in rows if row.numeric & used]
    if not forms:
        return None
    width, numeric = statistics.mode(forms)

    def may_be_data(row: _Row) -> bool:
        cells = [row.cell(column) for column in numeric]
        has_digits = [bool(re.match(r"\W*\d", cell)) or is_missing(cell) for cell in cells]
        return len(row.cells) <= width <= row.raw_width + (separator != " ") and all(has_digits) and bool(row.numeric)

    first = next(filter(may_be_data, rows))
    headers = [str(column + 1) for column in range(max(width, max(used) + 1))]
    return Layout(separator, headers, first.start, first.number - 1, len(top), _note_preamble(top, first, "data"))


# The end of the table


def _cut_at_end_marker(layout: Layout, text: Bytes, names: Sequence[str]) -> Layout:
    """End the table at a marker or a remark, if no more of its data follows."""
    tail_start = line_end(text, len(text) - _TAIL_BYTES) if len(text) - layout.start > _TAIL_BYTES else layout.start
    used = used_columns(names, layout.headers)
    sample = list(itertools.islice(read_rows(text, layout.separator, layout.start), _SAMPLE_ROWS))
    first = max(sample, key=lambda row: len(row.numeric), default=None)
    if first is None:
        return layout
    numeric = first.numeric & used

    def is_data(row: _Row) -> bool:
        return len(row.cells) > max(used, default=0) and all(is_value(row.cells[column]) for column in numeric)

    def is_marker(row: _Row) -> bool:
        if any(is_value(row.cell(column)) for column in used) or re.match(r"[-+−.]?\d", row.cells[0]):
            return False
        if is_missing(row.cells[0]) or (not numeric and len(row.cells) > max(used, default=0)):
            return False
        is_label = 0 not in first.numeric and row.raw_width > 1  # This may be a row whose values are all missing.
        if _FENCE.match(row.cells[0]):
            return not is_label or not any(map(is_missing, row.cells[1:]))
        is_sentence = layout.separator == " " and len(row.cells) != len(first.cells) and not is_label
        return is_sentence or (len(row.cells) == 1 < len(layout.headers) and not is_label)

    rows = read_rows(text, layout.separator, tail_start)
    marker = next(filter(is_marker, rows), None)
    if marker is None or marker.start <= first.start:
        return layout
    if tail_start > layout.start and np.count_nonzero(np.frombuffer(text[:tail_start], np.uint8) == ord('"')) % 2:
        return layout  # The tail may begin inside a quoted cell.
    rest = list(rows)
    remarks = list(itertools.takewhile(lambda row: not is_data(row), rest))
    if len(remarks) < len(rest):
        headers = [row for row in remarks if len(row.words) > 1 and not row.numeric and not is_marker(row)]
        wanted = match_headers(names, layout.headers).keys()
        if not headers or any(match_headers(names, row.cells).keys() >= wanted for row in rest):
            return layout
    return layout._replace(end=marker.start, end_marker=str(marker))
