"""Reads the rows under a CSV file's header in blocks of about a megabyte.

Python's `csv` module defines what the text means, and can read any block. In a large file, Arrow's parser reads the
blocks on which the two cannot differ, which are nearly all.
"""

import bisect
import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.files.records import MEMORY_PER_BYTE, RecordReader, line_end
from gradwire_server.files.rows import RowChecker
from gradwire_server.files.tables import table_error
from gradwire_server.files.text import TextColumn, column_class, use_arrow
from gradwire_server.protocol.codecs import Bytes

BLOCK_BYTES = 1 << 20
# Each column of a block has a fixed cost, so a wide file gets longer blocks, up to a limit.
_COLUMNS_PER_BLOCK = 128
_MAX_BLOCK_MULTIPLE = 8
_MAX_LINES_PER_CELL = 100


class _Block(NamedTuple):
    """A range of the file's bytes that holds whole rows."""

    start: int
    end: int
    rows_above: int
    """How many rows of the file precede the block, empty ones included."""
    is_filled: Array
    """For each row of the block, whether it has any text."""
    columns: dict[int, TextColumn]
    """The used columns that have not been handed out yet, by index."""


class BlockReader:
    """The data rows of a CSV file. The constructor parses and checks all of them.

    A block's cells are dropped as they are handed out, so that their numbers take their place in memory. Asking for
    them again, as an error message does, parses the block again.
    """

    def __init__(self, text: Bytes, start: int, rows_above: int, separator: str, checker: RowChecker | None) -> None:
        """Without a checker, the rows are only counted."""
        self._text = text
        self._separator = separator
        self._used = checker.used if checker else ()
        self._uses_arrow = use_arrow(len(text))
        self._blocks: list[_Block] = []
        self._first_rows: list[int] = []
        self._reservation = MemoryReservation()
        self.rows = 0
        """The number of rows that are not empty."""
        size = BLOCK_BYTES * min(1 + len(checker.headers if checker else ()) // _COLUMNS_PER_BLOCK, _MAX_BLOCK_MULTIPLE)
        while start < len(text):
            block = self._parse(start, self._guess_row_end(start, start + size), rows_above, checker)
            if filled := int(np.count_nonzero(block.is_filled)):
                self._reservation.add(sum(column.nbytes for column in block.columns.values()))
                self._blocks.append(block)
                self._first_rows.append(self.rows)
                self.rows += filled
            start = block.end
            rows_above += len(block.is_filled)
        self.last_row = rows_above
        """The number of the text's last row, which may be empty."""

    def row_number(self, row: int) -> int:
        """Convert an index among the non-empty data rows to the number that a spreadsheet shows."""
        index = bisect.bisect(self._first_rows, row) - 1
        block = self._blocks[index]
        return block.rows_above + int(np.flatnonzero(block.is_filled)[row - self._first_rows[index]]) + 1

    def columns(self, indices: Sequence[int]) -> Iterator[list[TextColumn]]:
        """Yield the stripped cells of these columns, a block at a time."""
        for block in self._blocks:
            if not block.columns.keys() >= set(indices):
                block = self._parse(block.start, block.end, block.rows_above, None)
            yield [block.columns.pop(index) for index in indices]
            if self._uses_arrow:
                from gradwire_server.files import arrow

                arrow.release_memory()

    def _parse(self, start: int, end: int, rows_above: int, checker: RowChecker | None) -> _Block:
        safepoint()
        with MemoryReservation(MEMORY_PER_BYTE * (end - start)):
            block = self._parse_with_arrow(start, end, rows_above, checker) if self._uses_arrow else None
            return block or self._parse_with_python(start, end, rows_above, checker)

    def _parse_with_arrow(self, start: int, end: int, rows_above: int, checker: RowChecker | None) -> _Block | None:
        """Parse a block, or return None if it is too irregular for Arrow."""
        from gradwire_server.files import arrow

        columns = arrow.parse_block(bytes(self._text[start:end]), self._separator)
        if columns is None:
            return None
        columns, is_filled = arrow.drop_empty_rows(columns)
        if not is_filled.any():
            return _Block(start, end, rows_above, is_filled, {})
        if checker:
            arrow.check_rows(columns, rows_above + 1 + np.flatnonzero(is_filled), checker)
        return _Block(start, end, rows_above, is_filled, {index: columns[index].strip() for index in self._used})

    def _parse_with_python(self, start: int, end: int, rows_above: int, checker: RowChecker | None) -> _Block:
        """Parse any block. The result extends past `end` if that offset lies inside a quoted cell."""
        reader = RecordReader(self._text, self._separator, start, strict=True)
        is_filled: list[bool] = []
        rows = []
        try:
            for number, row in enumerate(reader, rows_above + 1):
                is_filled.append(bool("".join(row).strip()))
                if is_filled[-1]:
                    rows.append(row)
                    if checker:
                        checker.check(number, row)
                if reader.position >= end:
                    break
        except csv.Error as error:
            number = rows_above + len(is_filled) + 1
            raise table_error(f"row {number} has a stray or unclosed quote, or is not CSV: {error}") from None
        make_column = column_class(len(self._text)).from_strings
        columns = {index: make_column(row[index].strip() for row in rows) for index in self._used}
        return _Block(start, reader.position, rows_above, np.array(is_filled), columns)

    def _guess_row_end(self, start: int, position: int) -> int:
        """Return the first line end after `position` that seems to be outside quotes.

        A wrong guess only sends the block to the slower parser.
        """
        first_end = end = line_end(self._text, position)
        quotes = 0
        for _ in range(_MAX_LINES_PER_CELL):
            quotes += int(np.count_nonzero(np.frombuffer(self._text, np.uint8)[start:end] == ord('"')))
            if quotes % 2 == 0:
                return end
            start, end = end, line_end(self._text, end)
        return first_end
