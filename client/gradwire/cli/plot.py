"""A fit as a figure: the data, the curve with its band, and the residuals."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradwire._client import Client
from gradwire._curves import RESPONSE, SIGMA, Curve
from gradwire._fits import Fit
from gradwire_engine.core.dtypes import Array

_POINTS = 200
_MOST_IN_LEGEND = 10
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def draw(client: Client, curve: Curve, fit: Fit, options: Mapping[str, Any], path: Path) -> None:
    """`fit` has its prediction at the data. Without one predictor to draw against, the fitted value is the axis."""
    observed = client.forward(RESPONSE, nodes=curve.nodes(), inputs=fit.parameters)[RESPONSE]
    fitted, sigma = np.broadcast_to(fit.prediction.value, observed.shape), curve.columns.get(SIGMA)
    numeric = [name for name in curve.predictors if name not in curve.labels]
    groups = _groups(curve, len(observed))
    bands = _along(client, curve, fit, options, numeric[0], groups) if len(numeric) == 1 else None
    x = curve.columns[numeric[0]] if bands else fitted
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(7, 5.5), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
        for number, (label, rows) in enumerate(groups.items()):
            style: Any = {"color": f"C{number}", "marker": "o", "markersize": 4, "linestyle": ""}
            top.errorbar(
                x[rows], observed[rows], None if sigma is None else sigma[rows], label=label or "data", **style
            )
            bottom.plot(x[rows], (observed - fitted)[rows] / (1 if sigma is None else sigma[rows]), **style)
            band = bands[number] if bands else _at_data(fit, observed.shape, rows)
            _curve(top, band, f"C{number}", f"{options['level'] * 100:g}% band" if len(groups) == 1 else None)
        bottom.axhline(0, color="gray", linewidth=0.8)
        bottom.set(xlabel=curve.titles[numeric[0]] if bands else "fitted value")
        bottom.set(ylabel="residual" if sigma is None else "residual / sigma")
        top.set(
            ylabel=curve.titles.get(curve.response, curve.formula.partition("~")[0]),
            title=curve.formula.replace("`", ""),
        )
        if bands and _is_logarithmic(x):
            top.set_xscale("log") if x.min() else top.set_xscale("symlog", linthresh=x[x > 0].min(), linscale=0.7)
            top.xaxis.set_major_formatter("{x:g}")
        if len(groups) <= _MOST_IN_LEGEND:
            top.legend(frameon=False)
        figure.savefig(path, dpi=150)


def _curve(axes: Axes, band: list[Array], colour: str, label: str | None) -> None:
    x, value, lower, upper = band
    if np.ptp(x):
        axes.plot(x, value, color=colour)
        axes.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0, label=label)
    else:  # a constant, such as a group's mean, has no width of its own
        axes.plot(x[0], value[0], color=colour, marker="_", markersize=24)
        axes.vlines(x[0], lower[0], upper[0], color=colour, alpha=0.2, linewidth=24, label=label or "")


def _is_logarithmic(x: Array) -> bool:
    """As doses are, with or without a control at 0."""
    return bool(x.min() >= 0 < x.max() and 100 * x[x > 0].min() <= x.max() > 10 * np.median(x[x > 0]))


def _grid(x: Array) -> Array:
    if not _is_logarithmic(x):
        return np.linspace(x.min(), x.max(), _POINTS)
    least = x[x > 0].min()
    return np.concatenate([np.linspace(x.min(), least, _POINTS // 10), np.geomspace(least, x.max(), _POINTS * 9 // 10)])


def _groups(curve: Curve, count: int) -> dict[str, Array]:
    """The rows of each combination of labels."""
    codes = np.column_stack([np.zeros(count, int), *(curve.columns[name] for name in curve.labels)])
    return {
        ", ".join(labels[code] for labels, code in zip(curve.labels.values(), group[1:], strict=True)): np.flatnonzero(
            (codes == group).all(axis=1)
        )
        for group in np.unique(codes, axis=0)
    }


def _at_data(fit: Fit, shape: tuple[int, ...], rows: Array) -> list[Array]:
    value, lower, upper = (
        np.broadcast_to(x, shape)[rows] for x in (fit.prediction.value, fit.prediction.lower, fit.prediction.upper)
    )
    return [x[np.argsort(value)] for x in (value, value, lower, upper)]


def _along(
    client: Client, curve: Curve, fit: Fit, options: Mapping[str, Any], name: str, groups: Mapping[str, Array]
) -> list[list[Array]] | None:
    """Each group's curve and band on a fine grid. None if the model at a row depends on other rows, as by `mean(x)`."""
    x, count = curve.columns[name], len(curve.columns[name])
    grids = [_grid(x[rows]) for rows in groups.values()]
    alike = np.r_[:count, np.repeat([rows[0] for rows in groups.values()], _POINTS), :count]
    at = {other: curve.columns[other][alike] for other in curve.predictors} | {name: np.concatenate([x, *grids, x])}
    band = client._fit(curve, at, options).prediction
    if band.value.shape != alike.shape:
        return None
    if not np.allclose([band.value[:count], band.value[-count:]], fit.prediction.value, 1e-9, 0):
        return None
    parts = (y[count:-count].reshape(-1, _POINTS) for y in (band.value, band.lower, band.upper))
    return [list(curves) for curves in zip(grids, *parts, strict=True)]
