"""A column of group labels as the numbers 0, 1..."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import quote, suggestion
from gradwire_server.files.numbers import is_missing, missing
from gradwire_server.files.tables import Table


def _label(cell: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(cell)).split())


def _folded(cell: object) -> str | float:
    """So that a data frame's 1.0 is the label 1."""
    with suppress(ValueError):
        if np.isfinite(number := float(_label(cell))):
            return number
    return _label(cell).casefold()


def _cells(table: Table, place: int) -> Sequence[object]:
    return cells.tolist() if isinstance(cells := table.cells(place), np.ndarray) else cells


def codes_of(table: Table, place: int, categories: Sequence[object]) -> Array:
    """Letter case counts only where it tells two categories apart."""
    exact = {_label(category): code for code, category in enumerate(categories)}
    loose: dict[str | float, int | None] = {}
    for code, category in enumerate(categories):
        loose[_folded(category)] = None if _folded(category) in loose else code
    cells = _cells(table, place)
    codes = {cell: exact.get(_label(cell), loose.get(_folded(cell))) for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, code in codes.items() if code is None):
        if is_missing(cell):
            raise missing(table, place, cells.index(cell))
        hint = suggestion(str(cell), map(str, categories))
        raise table.bad_cell(place, cells.index(cell), f"{quote(cell)} is not one of the categories{hint}")
    return np.array([codes[cell] for cell in cells], np.int64)


def categories_of(table: Table, place: int) -> list[str]:
    """The labels that it has, in order. Two that differ only in letter case may be a slip, so they are refused."""
    cells, labels = _cells(table, place), dict[str | float, str]()
    for cell in dict.fromkeys(cells):
        if is_missing(cell) and str(cell).casefold() not in ("none", "-"):  # which are usual names for a control
            raise missing(table, place, cells.index(cell))
        label = _label(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
        if labels.setdefault(key := _folded(cell), label) != label and isinstance(key, str):
            reason = f"{quote(label)} differs from {quote(labels[key])} only in letter case; spell them alike, or apart"
            raise table.bad_cell(place, cells.index(cell), reason)
    return [labels[key] for key in sorted(labels, key=lambda key: (isinstance(key, str), key))]
