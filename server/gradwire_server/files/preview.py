"""Describes the table in a user's file, for someone who has yet to write a model for it."""

import itertools
from collections.abc import Sequence

from gradwire_engine.formulas.parser import NAMED_LITERALS
from gradwire_server.files.blocks import BlockReader
from gradwire_server.files.layout import SEPARATORS, find_layout, guess_names, is_value, read_rows
from gradwire_server.files.numbers import is_missing
from gradwire_server.files.opening import as_text, file_content, find_sheet
from gradwire_server.files.tables import table_error
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.messages import ColumnInfo, TablePreview, TableRequest
from gradwire_server.subprocesses.workbooks import is_workbook, read_sheets

_SHOWN_ROWS, _INSPECTED_ROWS = 5, 100


def preview(options: TableRequest) -> TablePreview:
    """No cell is checked, since a fit needs only the columns that it uses to be sound."""
    if (content := file_content(options.data)) is None:
        raise table_error('data is a table\'s text, or {"file": ...}')
    if isinstance(content, str) or not is_workbook(content):
        return _preview_text(as_text(content, options.charset, options), SEPARATORS, options.header)
    sheets = {name: text.encode() for name, text in read_sheets(content).items()}
    with_table = (name for name, text in sheets.items() if guess_names(text, ",", options.header))
    name = find_sheet(sheets, next(with_table, 1) if options.sheet is None else options.sheet)
    return _preview_text(sheets[name], ",", options.header).model_copy(update={"sheet": name, "sheets": list(sheets)})


def _preview_text(text: Bytes, separators: str, has_header: bool | None) -> TablePreview:
    if not (names := guess_names(text, separators, has_header)):
        raise table_error("no table with numbers was found")
    layout = find_layout(text, names, (), separators, has_header)
    body = memoryview(text)[: layout.end]
    first = list(itertools.islice(read_rows(body, layout.separator, layout.start), _INSPECTED_ROWS))
    columns = []
    for k, header in enumerate(layout.headers):
        cells = [row.cell(k) for row in first]
        values = [is_value(cell) for cell in cells if not is_missing(cell)]
        if header or values:
            fields = {"is_numeric": 2 * sum(values) > len(values), "cells": cells[:_SHOWN_ROWS]}
            columns.append(ColumnInfo.read({"header": header, "name": _name_in_model(layout.headers, k), **fields}))
    ending = [f"{layout.end_marker} and any rows below it were skipped"] if layout.end_marker else []
    rows = BlockReader(body, layout.start, layout.rows_above, layout.separator, None).rows
    return TablePreview(columns=columns, rows=rows, warnings=[*layout.notes, *ending])


def _name_in_model(headers: Sequence[str], index: int) -> str:
    header = headers[index]
    if not header or "`" in header or "\n" in header or headers.count(header) > 1:
        return f"`{index + 1}`"
    return header if header.isidentifier() and header not in NAMED_LITERALS else f"`{header}`"
