"""Opens a user's file as a table, whether it is text or a workbook."""

import base64
import binascii
from collections.abc import Collection, Mapping, Sequence

from gradwire_engine.core.errors import GraphError, quote, unknown_name_error
from gradwire_server.files.delimited import read_csv, to_utf8
from gradwire_server.files.layout import SEPARATORS
from gradwire_server.files.tables import Table, table_error
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.messages import TableOptions
from gradwire_server.subprocesses.workbooks import is_workbook, read_sheets


def file_content(data: object) -> str | bytes | None:
    """Return the text or the bytes that a request's `data` holds, or None if it has another form."""
    if isinstance(data, Mapping) and data.keys() == {"file"} and isinstance(content := data["file"], str | bytes):
        try:
            return content if isinstance(content, bytes) else base64.b64decode("".join(content.split()), validate=True)
        except (binascii.Error, ValueError):
            raise GraphError("file is not base64; a table's text can be the value of data itself") from None
    if isinstance(data, str) and "\n" not in data and "\r" not in data:
        raise table_error(f"data as text is a table's content, and not a file's name; got {quote(data)}")
    return data if isinstance(data, str | bytes) else None


def open_table(
    content: str | Bytes,
    charset: str | None,
    options: TableOptions,
    names: Sequence[str],
    required: Collection[str] = (),
) -> Table:
    """Return the table that has the most of `names`, and preferably one of those that are `required`."""

    def read(text: str | Bytes, separators: str = SEPARATORS) -> Table:
        return read_csv(
            text, names, options.decimal, required=required, has_header=options.header, separators=separators
        )

    if isinstance(content, str) or not is_workbook(content):
        return read(as_text(content, charset, options))

    sheets = read_sheets(content)
    tables: dict[str, Table] = {}
    errors: list[GraphError] = []
    for name in [find_sheet(sheets, options.sheet)] if options.sheet is not None else sheets:
        try:
            tables[name] = read(sheets[name], ",")
        except GraphError as error:
            error.detail = f"in the sheet {quote(name)}, {error.detail}" if len(sheets) > 1 else error.detail
            errors.append(error)
    # A sheet that has the columns but a faulty row is not passed over for another.
    faults = [error for error in errors if error.code != "unknown_column"]
    if faults or not tables:
        raise next(iter(faults + errors), GraphError("the workbook has no sheets", code="bad_table"))
    counts = {name: len(table.find_columns(names)) for name, table in tables.items()}
    best, *others = [name for name, count in counts.items() if count == max(counts.values())]
    if others:
        listed = ", ".join(map(quote, others))
        tables[best].notes.insert(0, f"the sheet {quote(best)} was read; {listed} would fit too, by the option sheet")
    return tables[best]


def as_text(content: str | Bytes, charset: str | None, options: TableOptions) -> Bytes:
    """Return the UTF-8 of a table that is no workbook."""
    if options.sheet is not None:
        raise GraphError("sheet is for a workbook, and this file is text")
    return to_utf8(content, charset)


def find_sheet(sheets: Collection[str], sheet: str | int) -> str:
    """A name wins over a position, which counts from 1."""
    by_position = {str(position): name for position, name in enumerate(sheets, 1)}
    name = str(sheet) if str(sheet) in sheets else by_position.get(str(sheet))
    if name is None:
        raise unknown_name_error("sheet", str(sheet), sheets)
    return name
