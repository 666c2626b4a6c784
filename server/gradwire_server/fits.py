"""Reads the data for a model that is written as text, leaves out the rows that lack a value, and fits or samples."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from gradwire_engine.core.arrays import parse_array
from gradwire_engine.core.cancellation import CancelToken
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, NonFiniteError, errors_at, quote, unknown_name_error
from gradwire_engine.fitting import report
from gradwire_engine.fitting.model_graph import Columns, ModelGraph
from gradwire_engine.fitting.roles import SIGMA, ColumnQuery, Roles
from gradwire_engine.fitting.schemas import FitReport, ModelReport, PosteriorReport
from gradwire_engine.model.model import Backend
from gradwire_engine.runtime.thread_pool import ThreadPool
from gradwire_server.files.headers import find_near_miss
from gradwire_server.files.labels import encode_column, find_categories, find_code
from gradwire_server.files.mappings import MappedTable, read_mapping
from gradwire_server.files.numbers import find_missing, missing_value_error, parse_columns
from gradwire_server.files.opening import file_content, open_table
from gradwire_server.protocol.messages import FitRequest, SampleRequest
from gradwire_server.protocol.problems import problem_for, too_slow_error
from gradwire_server.settings import Settings

R = TypeVar("R", bound=ModelReport)

_MAX_NAMED_ROWS = 8


def fit(request: FitRequest, backend: Backend) -> FitReport:
    return _with_data(request, lambda model, new_rows: report.fit(model, new_rows, backend), is_posterior=False)


def fit_without_server(request: FitRequest) -> FitReport:
    """Fit within the limits of a private server. The work has its own thread, so an interrupt need not wait for it."""
    settings, token = Settings.private(), CancelToken()

    def work() -> FitReport:
        with settings.new_context().derive(token=token):
            return fit(request, Backend(ThreadPool(settings.threads)))

    with ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(work).result(settings.max_call_seconds)
        except TimeoutError:
            raise too_slow_error(settings.max_call_seconds) from None
        except (MemoryError, RecursionError) as error:
            raise problem_for(error).error() from None
        finally:
            token.cancel()


def sample(request: SampleRequest, backend: Backend) -> PosteriorReport:
    from gradwire_engine.fitting import posterior  # A fit should not wait for the sampler to load.

    shared = FitRequest.model_construct(**{name: x for name, x in request if name in FitRequest.model_fields})
    return _with_data(shared, lambda model, rows: posterior.sample(model, rows, request, backend), is_posterior=True)


def _with_data(request: FitRequest, compute: Callable[[ModelGraph, Columns | None], R], *, is_posterior: bool) -> R:
    query = ColumnQuery(request)
    data = _open(request.data, request, query.wanted, query.responses, request.row_names)
    found = data.table.find_columns(query.wanted)
    positions = {name: found[header] for name, header in query.headers.items() if header in found}
    roles = Roles(query, {name: data.table.headers[k] for name, k in positions.items()}, data.table.headers)
    positions = {name: positions[name] for name in roles.titles}
    _refuse_near_misses(roles, [header for k, header in enumerate(data.table.headers) if k not in positions.values()])
    data.table.note_inexact_names({query.headers[name]: k for name, k in positions.items()})

    reader = _ColumnReader(roles, data, positions)
    sigma = None if isinstance(request.sigma, str | None) else _read_sigma(request.sigma, data.table.rows)
    dropped = reader.drop_missing(sigma, request.na, is_allowed=request.missing == "drop")
    columns = reader.read()
    new_rows = None if request.predict is None else _read_new_rows(request, query, roles, columns, data.table.notes)
    result = compute(ModelGraph(roles, columns, find_code, is_posterior=is_posterior), new_rows)
    warnings = [*result.warnings, *dict.fromkeys(data.table.notes)]
    return result.model_copy(update={"warnings": warnings, "dropped": len(dropped), "dropped_rows": dropped})


def _open(
    data: object, request: FitRequest, names: Sequence[str], required: Collection[str], row_names: object = None
) -> MappedTable:
    if (content := file_content(data)) is not None:
        return MappedTable(open_table(content, request.charset, request, names, required), {})
    return read_mapping(data, names, row_names)


def _refuse_near_misses(roles: Roles, unused_headers: Sequence[str]) -> None:
    for name in roles.guessed:
        if header := find_near_miss(name, unused_headers):
            detail = (
                f"{quote(name)} is not a column; did you mean {quote(header)}? If it is a parameter, give it a start"
            )
            raise roles.error_at(name, detail, "unknown_column")


def _read_sigma(value: object, rows: int) -> Array:
    with errors_at("sigma"):
        sigma = parse_array([np.nan if x is None else x for x in value] if isinstance(value, list) else value)
    if sigma.shape[:1] not in ((), (rows,)):
        raise GraphError(f"sigma has {len(sigma):,} values, and the data has {rows:,} rows", code="bad_table")
    return sigma.astype(float)


class _ColumnReader:
    """Reads the columns at these positions, each as numbers, as labels, or as both."""

    def __init__(self, roles: Roles, data: MappedTable, positions: Mapping[str, int]) -> None:
        self._roles, self._table, self._positions = roles, data.table, positions
        self._arrays = {name: data.arrays[k] for name, k in positions.items() if k in data.arrays}
        """The columns that are numbers already."""

    def drop_missing(self, sigma: Array | None, markers: Sequence[str], *, is_allowed: bool) -> Array:
        """Leave out each row that lacks a value, and return their positions."""
        table, positions = self._table, self._positions
        self._arrays |= {} if sigma is None else {SIGMA: sigma}
        only_labels = [k for name, k in positions.items() if name not in self._roles.number_columns]
        in_text = find_missing(
            table, [k for name, k in positions.items() if name not in self._arrays], only_labels, markers
        )
        masks = {name: in_text[k] for name, k in positions.items() if k in in_text}
        for name, x in self._arrays.items():
            masks[name] = np.broadcast_to(np.isnan(x).any(axis=tuple(range(1, x.ndim))), table.rows)
        masks = {name: mask for name, mask in masks.items() if mask.any()}
        if not masks:
            return np.empty(0, np.int64)
        dropped = np.flatnonzero(np.logical_or.reduce(list(masks.values())))
        first = next(name for name, mask in masks.items() if mask[dropped[0]])
        titles = ", ".join(quote(self._roles.titles.get(name, "sigma")) for name in masks)
        if not is_allowed and first in positions:
            raise missing_value_error(table, positions[first], int(dropped[0]))
        if not is_allowed:
            raise GraphError(f"row {table.row_name(int(dropped[0]))}: sigma is missing", code="bad_table")
        if len(dropped) == table.rows:
            raise NonFiniteError(f"every row lacks a value in {titles}", node=first)
        names = ", ".join(str(table.row_name(int(row))) for row in dropped[:_MAX_NAMED_ROWS])
        names += ", ..." * (len(dropped) > _MAX_NAMED_ROWS)
        count = f"{len(dropped):,} of {table.rows:,} rows {'was' if len(dropped) == 1 else 'were'} left out"
        table.notes.append(f"{count} for a missing value in {titles}: row{'s' * (len(dropped) > 1)} {names}")
        is_kept = np.ones(table.rows, bool)
        is_kept[dropped] = False
        self._table = table.select_rows(is_kept)
        self._arrays = {name: x[is_kept] if x.ndim else x for name, x in self._arrays.items()}
        return dropped

    def read(self, labels: Mapping[str, Sequence[str]] | None = None) -> Columns:
        """New rows must be given the labels of the data that was fitted."""
        roles, table, positions = self._roles, self._table, self._positions
        in_text = {
            name: k for name, k in positions.items() if name in roles.number_columns and name not in self._arrays
        }
        parsed = parse_columns(table, dict.fromkeys(in_text.values(), "float64"))
        numbers = {name: x for name, x in self._arrays.items() if name in roles.number_columns or name == SIGMA}
        numbers |= {name: parsed[k] for name, k in in_text.items()}
        if SIGMA in positions and (is_invalid := numbers[SIGMA] <= 0).any():
            raise table.cell_error(
                positions[SIGMA], int(np.argwhere(np.atleast_1d(is_invalid))[0, 0]), "sigma must be above 0"
            )
        labelled = {name: k for name, k in positions.items() if name in roles.label_columns}
        labels = labels or {name: find_categories(table, k) for name, k in labelled.items()}
        codes = {name: encode_column(table, k, labels[name]) for name, k in labelled.items()}
        return Columns({name: x.astype(float, copy=False) for name, x in numbers.items()}, codes, labels)


def _read_new_rows(request: FitRequest, query: ColumnQuery, roles: Roles, fitted: Columns, notes: list[str]) -> Columns:
    """Read `predict`. A column may go by the model's name for it or by the data's header."""
    spellings = {name: [query.headers[name], header] for name, header in roles.titles.items()}
    wanted = list(dict.fromkeys(spelling for both in spellings.values() for spelling in both))
    data = _open(request.predict, request, wanted, ())
    table = data.table
    found = table.find_columns(wanted)
    positions = {name: found[x] for name, both in spellings.items() for x in both if x in found}
    absent = [name for name in roles.predictors if name not in positions]
    unknown = [header for k, header in enumerate(table.headers) if header and k not in positions.values()]
    if absent and unknown:
        raise unknown_name_error("column", unknown[0], (query.headers[name] for name in roles.predictors))
    if unknown:
        notes.append(f"in predict, the model does not use {', '.join(map(quote, unknown))}")
    for name in absent:
        if name in fitted.codes or fitted.numbers[name].ndim:
            if positions and table.rows != fitted.rows:
                raise GraphError(f"predict also needs the column {quote(query.headers[name])}", code="unknown_column")
            notes.append(f"predict has no column {quote(query.headers[name])}, so that of the data was used")

    new = _ColumnReader(roles, data, positions).read(fitted.labels)
    numbers = {name: x for name, x in fitted.numbers.items() if name in absent or not x.ndim}
    codes = {name: x for name, x in fitted.codes.items() if name in absent}
    for name, x in new.numbers.items():
        numbers[name] = np.full(table.rows, x) if fitted.numbers[name].ndim and not x.ndim else x
        if not fitted.numbers[name].ndim and x.size == 1:
            numbers[name] = x.reshape(())
    return Columns(numbers, codes | dict(new.codes), fitted.labels)
