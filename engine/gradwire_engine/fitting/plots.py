"""The points and the curves with which to draw a fit or a posterior."""

from collections.abc import Callable

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import unknown_name_error
from gradwire_engine.fitting.model_graph import Columns, ModelGraph, Term
from gradwire_engine.fitting.roles import TIME_NAMES
from gradwire_engine.fitting.schemas import FitPrediction, Plot, PlotSeries
from gradwire_engine.graph.graph import Graph

_POINTS_PER_CURVE = 200
_MAX_IMPLIED_GROUPS = 12
_MIN_ROWS_PER_IMPLIED_GROUP = 3
_MAX_CURVES = 100
_CURVE_FIELDS = "curve_x", "curve", "lower", "upper"


class Plotter:
    def __init__(self, model: ModelGraph, graph: Graph, band: Callable[[Term, Columns], FitPrediction]) -> None:
        """`band` gives a response's curve and its band at some rows."""
        self._model, self._graph, self._band = model, graph, band

    def plot(self, observed: list[Array], fitted: list[Array], sigma: Array | None) -> Plot:
        """The horizontal axis is the predictor that varies within the groups, or else the fitted value."""
        model, roles, columns = self._model, self._model.roles, self._model.columns
        axis, groups = self._arrange()
        if len(groups) > _MAX_CURVES or not model.has_independent_rows(self._graph):
            axis = None
        has_grids, axis = axis is not None, axis or self._chosen_axis()
        responses = [roles.title(relation.left) for relation in roles.observations]
        series = []
        for term, response, seen, expected in zip(model.observations, responses, observed, fitted, strict=True):
            if seen.shape != (columns.rows,):
                continue
            x = expected if axis is None else columns.numbers[axis]
            curves = (
                self._curves_on_grids(term, axis, groups)
                if axis and has_grids
                else self._curves_at_rows(term, x, groups)
            )
            for (label, rows), curve in zip(groups.items(), curves, strict=True):
                points = {"rows": rows, "x": x[rows], "observed": seen[rows], "fitted": expected[rows]}
                points |= {} if sigma is None else {"sigma": np.broadcast_to(sigma, seen.shape)[rows]}
                points |= zip(_CURVE_FIELDS, curve, strict=True)
                label = ", ".join(filter(None, [response if len(responses) > 1 else "", label]))
                series.append(PlotSeries(label=label, response=response, **points))
        return Plot(
            x_title="fitted value" if axis is None else roles.titles[axis],
            y_title=", ".join(responses),
            is_logarithmic=axis is not None and axis != roles.time and _suits_log_axis(columns.numbers[axis]),
            series=series,
        )

    def _curve(self, term: Term, x: Array, at: Columns) -> Array:
        """Return a row for each of `_CURVE_FIELDS`."""
        band = self._band(term, at)
        return np.array(np.broadcast_arrays(x, band.value, band.lower, band.upper))

    def _curves_at_rows(self, term: Term, x: Array, groups: dict[str, Array]) -> list[Array]:
        curve = self._curve(term, x, self._model.columns)
        return [curve[:, rows[np.argsort(x[rows])]] for rows in groups.values()]

    def _curves_on_grids(self, term: Term, axis: str, groups: dict[str, Array]) -> list[Array]:
        """Each point of a grid takes its other columns from the first row of its group."""
        columns = self._model.columns
        grids = np.concatenate([_make_grid(columns.numbers[axis][rows]) for rows in groups.values()])
        at = columns.take(np.repeat([rows[0] for rows in groups.values()], _POINTS_PER_CURVE))
        return np.split(self._curve(term, grids, at._replace(numbers={**at.numbers, axis: grids})), len(groups), axis=1)

    def _chosen_axis(self) -> str | None:
        roles, numbers = self._model.roles, self._model.columns.numbers
        if not isinstance(chosen := roles.settings.plot, str):
            return None
        names = [name for name in roles.predictors if np.ndim(numbers.get(name, 0)) == 1]
        by_spelling = {roles.titles[name]: name for name in names} | {x: x for x in names if x.isidentifier()}
        if (name := by_spelling.get(chosen.strip("`"))) is None:
            raise unknown_name_error("predictor to plot along", chosen, by_spelling)
        return name

    def _arrange(self) -> tuple[str | None, dict[str, Array]]:
        """Return the predictor to draw along, and the rows of each group. Other predictors may imply a few groups."""
        roles, columns = self._model.roles, self._model.columns
        labelled = {
            name: np.array(columns.labels[name])[columns.codes[name]]
            for name in roles.predictors
            if name in columns.codes
        }
        numeric = {name: columns.numbers[name] for name in roles.predictors if np.ndim(columns.numbers.get(name, 0))}
        if not numeric or any(x.ndim > 1 for x in numeric.values()):
            return None, _group_rows(labelled, columns.rows)
        axis = self._chosen_axis() or roles.time
        axis = axis or max(numeric, key=lambda name: (name.lower() in TIME_NAMES, len(np.unique(numeric[name]))))
        others = {name: x for name, x in numeric.items() if name != axis and name not in labelled and np.ptp(x)}
        plain = _group_rows(labelled, columns.rows)
        if all(np.ptp(x[rows]) == 0 for x in others.values() for rows in plain.values()):
            return axis, plain
        if all(len(np.unique(x)) <= _MAX_IMPLIED_GROUPS for x in others.values()):
            named = {name: np.char.add(f"{roles.titles[name]} ", np.char.mod("%.15g", x)) for name, x in others.items()}
            groups = _group_rows(labelled | named, columns.rows)
            if len(groups) <= min(_MAX_IMPLIED_GROUPS, columns.rows // _MIN_ROWS_PER_IMPLIED_GROUP):
                return axis, groups
        return None, plain


def _group_rows(labelled: dict[str, Array], count: int) -> dict[str, Array]:
    """Return the rows of each combination of labels, in the order of their first rows."""
    groups: dict[str, list[int]] = {}
    for row, *labels in zip(range(count), *labelled.values(), strict=True):
        groups.setdefault(", ".join(labels), []).append(row)
    return {label: np.array(rows) for label, rows in groups.items()}


def _suits_log_axis(x: Array) -> bool:
    """Return whether the values are spaced as doses are: over two decades or more, and mostly near the low end."""
    if not x.min() >= 0 < x.max():
        return False
    positive = x[x > 0]  # a control at zero is allowed
    return bool(x.max() >= 100 * positive.min() and x.max() > 10 * np.median(positive))


def _make_grid(x: Array) -> Array:
    """Return points that cover the range of `x`, evenly spaced on the axis that suits it."""
    if not _suits_log_axis(x):
        return np.linspace(x.min(), x.max(), _POINTS_PER_CURVE)
    lowest = x[x > 0].min()
    linear = np.linspace(x.min(), lowest, _POINTS_PER_CURVE // 10)
    return np.concatenate([linear, np.geomspace(lowest, x.max(), _POINTS_PER_CURVE - len(linear))])
