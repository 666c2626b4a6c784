"""Turns the arguments of `fit` and `sample` into a request. Only the columns that the model may use are sent."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradwire._frames import frame_to_table, is_frame
from gradwire._requests import to_wire_array
from gradwire_engine.core.errors import GraphError
from gradwire_engine.fitting.roles import ColumnQuery
from gradwire_engine.fitting.schemas import FitSettings
from gradwire_server.files.headers import used_columns
from gradwire_server.files.mappings import to_cells


def build_fit_request(
    formula: str | os.PathLike[str], data: Any, predict: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    body = {name: value for name, value in options.items() if value is not None}
    body["formula"] = formula if isinstance(formula, str) else read_model(Path(formula))
    for field in ("start", "starts", "fixed"):
        if isinstance(values := body.get(field), Mapping):
            body[field] = {name: x if isinstance(x, Mapping) else to_wire_array(name, x) for name, x in values.items()}
    if not isinstance(body.get("fixed", ""), str | Mapping):
        body["fixed"] = list(body["fixed"])
    if not isinstance(body.get("sigma", ""), str):
        body["sigma"] = to_wire_array("sigma", body["sigma"])
    wanted = ColumnQuery(FitSettings.read({k: v for k, v in body.items() if k in FitSettings.model_fields})).wanted
    body["data"] = _to_wire_table(data, wanted)
    index = getattr(data, "index", None) if is_frame(data) else None
    if index is not None and not np.array_equal(index, np.arange(len(index))):
        body["row_names"] = _to_wire_column("index", index)
    if predict is not None:
        body["predict"] = _to_wire_table(predict, wanted)
    return body


def read_model(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GraphError(f"save the model {path.name} as UTF-8 text", code="bad_formula") from None


def to_wire_file(data: str | os.PathLike[str]) -> object:
    """A string of several lines is a table's text, and any other is a path."""
    return data if isinstance(data, str) and "\n" in data else {"file": Path(data).read_bytes()}


def _to_wire_table(data: Any, wanted: Sequence[str]) -> object:
    """An unused column is sent empty, so that the server can still suggest it for a misspelt name."""
    if isinstance(data, str | os.PathLike):
        return to_wire_file(data)
    if is_frame(data):
        table = frame_to_table(data, wanted)
        used = sorted(set(table.find_columns(wanted).values()))
        blocks = [cells for _, cells in table.scan(used)]
        columns = {k: np.concatenate([_to_array(block[k]) for block in blocks] or [[]]) for k in used}
        data = {header: [] for header in table.headers if header} | {table.headers[k]: columns[k] for k in used}
    if not hasattr(data, "keys"):
        raise TypeError(f"data is a mapping of columns, a data frame or a file's path, not a {type(data).__name__}")
    keys = {str(key): key for key in data.keys()}  # noqa: SIM118, since a pandas Series iterates over its values
    positions = used_columns(wanted, list(keys))
    return {
        header: _to_wire_column(header, data[keys[header]]) if k in positions else [] for k, header in enumerate(keys)
    }


def _to_array(cells: Any) -> Any:
    return cells if isinstance(cells, np.ndarray) else np.array(cells.tolist(), object)


def _to_wire_column(header: str, values: Any) -> object:
    if np.ma.isMaskedArray(values):
        values = values.tolist()  # This has None for each masked element.
    try:
        array = np.asarray(values)
    except ValueError:
        return to_wire_array(header, values)  # This explains why the lists are no array.
    if array.dtype.kind in "biuf" or array.ndim > 1:
        return to_wire_array(header, array)
    cells = to_cells(array.reshape(-1))
    return cells if isinstance(cells, np.ndarray) else cells.tolist() if array.ndim else cells[0]
