"""Opens CSV as people and instruments save it."""

import codecs
from collections.abc import Collection, Sequence

from bs4.dammit import UnicodeDammit

from gradwire_engine.core.errors import quote
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.files.blocks import BlockReader
from gradwire_server.files.headers import used_columns
from gradwire_server.files.layout import SEPARATORS, find_layout
from gradwire_server.files.rows import RowChecker
from gradwire_server.files.tables import DecimalMark, Table, table_error
from gradwire_server.protocol.codecs import Bytes, strip_bom
from gradwire_server.protocol.problems import UnreadableError

_DECODING_MEMORY_PER_BYTE = 3  # a copy as bytes, the string, and its UTF-8
_REJECTED_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "utf-7")  # slow, or not real text


def to_utf8(content: str | Bytes, charset: str | None) -> Bytes:
    """Decode by the stated charset or a byte order mark, and otherwise as UTF-8 or as Windows-1252."""
    if isinstance(content, str):
        return content.removeprefix("\ufeff").encode(errors="replace")
    stated = [_check_charset(charset)] if charset else []
    if not content:
        return b""  # The decoder would log that it had failed.
    with MemoryReservation(_DECODING_MEMORY_PER_BYTE * len(content)):
        decoded = UnicodeDammit(bytes(content), stated, user_encodings=["utf-8", "windows-1252"])
        # A second copy of a large file would stay in memory for as long as it is read.
        return strip_bom(content) if decoded.original_encoding == "utf-8" else (decoded.unicode_markup or "").encode()


def _check_charset(charset: str) -> str:
    try:
        if codecs.lookup(charset).name not in _REJECTED_CODECS and "".encode(charset) is not None:
            return charset
    except (LookupError, ValueError):
        pass
    raise UnreadableError(f"unknown charset {quote(charset)}")


def read_csv(
    text: str | Bytes,
    names: Sequence[str],
    decimal: DecimalMark | None = None,
    *,
    required: Collection[str] = (),
    has_header: bool | None = None,
    separators: str = SEPARATORS,
) -> Table:
    """Return a table from which the columns that match `names` can be read. Bytes must come from `to_utf8`."""
    text = to_utf8(text, None) if isinstance(text, str) else text
    layout = find_layout(text, names, required, separators, has_header)
    used = used_columns(names, layout.headers)
    checker = RowChecker(layout.headers, used, layout.separator)
    blocks = BlockReader(memoryview(text)[: layout.end], layout.start, layout.rows_above, layout.separator, checker)
    if not blocks.rows:
        raise table_error(f"there are no rows under the header in row {layout.rows_above}")
    checker.check_footer()
    notes = layout.notes
    if layout.end_marker:
        notes.append(f"row {blocks.last_row + 1}, {layout.end_marker}, and any rows below it were skipped")
    marks: Sequence[DecimalMark] = [decimal] if decimal else (".", ",")
    point_is_usual = bool(decimal) or layout.separator != ";"
    return Table(layout.headers, blocks.rows, blocks.columns, blocks.row_number, marks, point_is_usual, notes)
