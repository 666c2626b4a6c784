"""Draws what `--plot` asks for: a fit with its bands and residuals, or a posterior's traces and densities."""

import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from gradwire._posteriors import Posterior
from gradwire_engine.core.errors import GraphError
from gradwire_engine.fitting.schemas import Plot, PlotSeries

_MAX_LEGEND_GROUPS = 20
_MAX_POSTERIOR_ROWS, _DENSITY_BINS = 12, 200
_COLORS = 10  # Matplotlib's cycle then repeats, so further groups get other markers.
_MARKERS = "os^Dv"
_TITLE_WIDTH, _MAX_TITLE_LINES = 70, 3
_STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def plot_fit(plot: Plot, formula: str, level: float, path: Path) -> None:
    if not plot.series:
        raise GraphError("--plot needs a response with one number in each row")
    statements = "; ".join(filter(None, (line.partition("#")[0].strip() for line in formula.splitlines())))
    title = textwrap.fill(statements.replace("`", ""), _TITLE_WIDTH, max_lines=_MAX_TITLE_LINES)
    with _figure(path, 5.5, [title, plot.x_title, plot.y_title, *(series.label for series in plot.series)]) as figure:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 1])
        if plot.is_logarithmic:  # The margins depend on the scale, so it comes before anything is drawn.
            _set_log_axis(top, np.concatenate([series.x for series in plot.series]))
        handles = [_draw_series(top, bottom, series, number) for number, series in enumerate(plot.series)]
        bottom.axhline(0, color="gray", linewidth=0.8)
        bottom.set(xlabel=plot.x_title, ylabel="residual" if plot.series[0].sigma is None else "residual / sigma")
        top.set(ylabel=plot.y_title, title=title)
        if len(handles) == 1:
            top.legend(handles[0], [plot.series[0].label or "data", f"{level * 100:g}% band"], frameon=False)
        elif len(handles) <= _MAX_LEGEND_GROUPS:
            labels = [series.label for series in plot.series]
            figure.legend([points for points, _ in handles], labels, frameon=False, loc="outside right center")


def plot_posterior(posterior: Posterior, path: Path) -> None:
    """Draw a row for each element, with each chain's density and trace. A tick marks each divergence."""
    finite = (
        (label, x) for label, x in posterior.elements(_MAX_POSTERIOR_ROWS) if np.isfinite(x).all() and np.ptp(1.0 * x)
    )
    # Every node gets a row before any gets its second.
    nodes = [list(group) for _, group in itertools.groupby(finite, lambda pair: pair[0].partition("[")[0])]
    share = max(
        (n for n in range(1, _MAX_POSTERIOR_ROWS + 1) if sum(len(x[:n]) for x in nodes) <= _MAX_POSTERIOR_ROWS),
        default=1,
    )
    shown = dict([pair for node in nodes for pair in node[:share]][:_MAX_POSTERIOR_ROWS])
    if not shown:
        raise GraphError("--plot needs a parameter whose draws vary")
    total, diverged = (
        sum(x.mean.size for x in posterior.summary.values()),
        posterior.statistics["diverging"].nonzero()[1],
    )
    with _figure(path, 0.6 + 1.3 * len(shown), shown) as figure:
        rows = figure.subplots(len(shown), 2, squeeze=False, width_ratios=[2, 3])
        for (label, draws), (density, trace) in zip(shown.items(), rows, strict=True):
            for chain in draws.astype(float):
                density.plot(*_estimate_density(chain), linewidth=1)
                trace.plot(chain, linewidth=0.4, alpha=0.7)
            trace.plot(diverged, np.zeros(len(diverged)), "|k", transform=trace.get_xaxis_transform())
            density.set(yticks=[], ylim=(0, None))
            density.set_title(label, loc="left")
        rows[-1, 1].set_xlabel("draw")
        if total > len(shown):
            figure.suptitle(f"{len(shown)} of {total:,} elements")


def _estimate_density(x: Any) -> tuple[Any, Any]:
    """Return a histogram that is smoothed at Scott's bandwidth. It is reflected at its ends, which may be bounds."""
    heights, edges = np.histogram(x, _DENSITY_BINS, density=True)
    width = max(x.std() * len(x) ** -0.2 / (edges[1] - edges[0]), 1)
    kernel = np.exp(-0.5 * (np.arange(-_DENSITY_BINS, _DENSITY_BINS + 1) / width) ** 2)
    return (edges[1:] + edges[:-1]) / 2, np.convolve(
        np.pad(heights, _DENSITY_BINS, "symmetric"), kernel / kernel.sum(), "valid"
    )


@contextmanager
def _figure(path: Path, height: float, texts: Iterable[str]) -> Iterator[Figure]:
    """Yield a figure whose fonts can show these texts, and then save it."""
    with matplotlib.rc_context(_STYLE | {"font.family": _find_fonts("".join(texts))}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `_find_fonts` has said so, once.
        yield (figure := Figure(figsize=(7, height), layout="constrained"))
        figure.savefig(path, dpi=150)


def _draw_series(top: Axes, bottom: Axes, series: PlotSeries, number: int) -> list[Any]:
    """Return the artists of the points and of the band."""
    color, x = f"C{number}", series.curve_x
    markers: Any = {
        "color": color,
        "marker": _MARKERS[number // _COLORS % len(_MARKERS)],
        "markersize": 4,
        "linestyle": "",
    }
    points = top.errorbar(series.x, series.observed, series.sigma, **markers)
    bottom.plot(series.x, (series.observed - series.fitted) / (1 if series.sigma is None else series.sigma), **markers)
    if np.ptp(x):
        top.plot(x, series.curve, color=color)
        return [points, top.fill_between(x, series.lower, series.upper, color=color, alpha=0.2, linewidth=0)]
    # A constant, such as a group's mean, has no width, so it is drawn as a wide tick.
    top.plot(x[0], series.curve[0], color=color, marker="_", markersize=24)
    return [points, top.vlines(x[0], series.lower[0], series.upper[0], color=color, alpha=0.2, linewidth=24)]


def _set_log_axis(axes: Axes, x: Any) -> None:
    if x.min() > 0:
        axes.set_xscale("log")
    else:  # linear from a control at zero to the lowest dose
        axes.set_xscale("symlog", linthresh=x[x > 0].min(), linscale=0.7)
    axes.xaxis.set_major_formatter("{x:g}")


def _find_fonts(text: str) -> list[str]:
    """Return the usual font, and then any of the system's that are needed for this text's characters."""
    families = list(matplotlib.rcParams["font.family"])
    usual = FT2Font(font_manager.findfont(font_manager.FontProperties()))
    lacking = {character for character in text if character.isprintable() and not usual.get_char_index(ord(character))}
    # Matplotlib's own list of fonts is cached, and would lack those that were installed since.
    paths = font_manager.findSystemFonts() if lacking else []
    for path in sorted(
        paths, key=lambda path: (any(word in path.lower() for word in ("bold", "italic", "oblique")), path)
    ):
        with suppress(
            OSError, RuntimeError, NotImplementedError
        ):  # FreeType cannot use some files, such as emoji bitmaps.
            font = FT2Font(path)
            if found := {character for character in lacking if font.get_char_index(ord(character))}:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.ttfFontProperty(font).name)
                lacking -= found
        if not lacking:
            break
    if lacking:
        warnings.warn(f"no font on this system has {''.join(sorted(lacking))}, so the plot shows boxes", stacklevel=2)
    return families
