"""The results of sampling, how they print, and their conversion to ArviZ's form."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwire._dependencies import optional_imports
from gradwire._display import align_columns, format_estimate, html_table
from gradwire._fits import Band, ModelResult
from gradwire._results import Arrays, from_wire_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.fitting.schemas import PosteriorReport, labels_by_axis
from gradwire_engine.solvers.base import Draws
from gradwire_engine.solvers.sample import SampleResult
from gradwire_engine.solvers.search.schemas import label_element
from gradwire_server.protocol.serialization import Ref

_MAX_PRINTED_ELEMENTS = 30  # of each node


@dataclass(frozen=True)
class Marginal:
    """Statistics of a node's draws, each in the node's shape."""

    mean: Array
    sd: Array
    q05: Array
    q50: Array
    q95: Array
    ess: Array
    """The bulk effective sample size."""
    ess_tail: Array
    r_hat: Array
    """Rank-normalised and split. It is near 1 if the chains agree, and NaN for a constant."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Posterior:
    """The result of `sample`. It prints as a table. Read its `warnings` before you rely on it."""

    draws: Arrays
    """For each parameter and output, an array `[chain, draw, ...]`."""
    statistics: Arrays
    """The sampler's own record of each draw, such as `lp` and `diverging`."""
    summary: Mapping[str, Marginal]
    converged: bool
    """Whether the sampler's diagnostics found no fault."""
    divergences: int
    saturated: int
    """How many iterations were stopped by `max_depth`."""
    warnings: Sequence[str]
    groups: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For `a` in `a[group]`, the label of each element. With two groups, a list of labels for each axis."""

    @classmethod
    def of(cls, result: SampleResult, drawn: Draws, name_of: Callable[[Ref], str]) -> "Posterior":
        """Build the result from the server's replies."""
        return cls(
            draws=Arrays(drawn.draws, name_of),
            statistics=Arrays(drawn.statistics),
            summary={
                name: Marginal(**{key: from_wire_array(getattr(x, key)) for key in Marginal.__dataclass_fields__})
                for name, x in result.summary.items()
            },
            converged=result.converged,
            divergences=result.divergences,
            saturated=result.saturated,
            warnings=result.warnings,
        )

    def to_arviz(self) -> Any:
        """Return the draws as ArviZ's `InferenceData`, or from its release 1.0 on as the `DataTree` that it uses."""
        with optional_imports("to_arviz", package="arviz"):
            import arviz

        axes = {name: labels_by_axis(labels) for name, labels in self.groups.items() if name in self.draws}
        dims = {name: [f"{name}_dim_{k}" for k in range(len(labels))] for name, labels in axes.items()}
        coords = {dim: list(x) for name, labels in axes.items() for dim, x in zip(dims[name], labels, strict=True)}
        groups = {"posterior": dict(self.draws), "sample_stats": dict(self.statistics)}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups, coords=coords, dims=dims)
        return arviz.from_dict(groups, coords=coords, dims=dims)

    def elements(self, limit: int | None = None) -> Iterator[tuple[str, Array]]:
        """Yield the name of each element, such as `k[drug]`, with its draws; or only each node's first `limit`."""
        for name, index, label in self._elements(limit):
            yield label, np.moveaxis(self.draws[name], (0, 1), (-2, -1))[index]

    def __repr__(self) -> str:
        return "\n".join([*align_columns(self._table_rows()), *self._table_notes()])

    def _repr_html_(self) -> str:
        return html_table("Posterior", self._table_rows(), self._table_notes())

    def _elements(self, limit: int | None) -> Iterator[tuple[str, tuple[int, ...], str]]:
        for name, marginal in self.summary.items():
            for index in itertools.islice(np.ndindex(marginal.mean.shape), limit):
                yield name, index, label_element(name, index, labels_by_axis(self.groups.get(name, ())))

    def _table_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("", "mean", "sd", "5%", "50%", "95%", "ess", "r_hat")]
        for name, index, label in self._elements(_MAX_PRINTED_ELEMENTS):
            x = self.summary[name]
            sd, r_hat = float(x.sd[index]), float(x.r_hat[index])
            mean, *quantiles = (format_estimate(values[index], sd) for values in (x.mean, x.q05, x.q50, x.q95))
            checks = ("", "") if math.isnan(r_hat) else (f"{x.ess[index]:.0f}", f"{r_hat:.3f}")
            rows.append((label, mean, f"{sd:.3g}", *quantiles, *checks))
        return rows

    def _table_notes(self) -> list[str]:
        hidden = sum(max(x.mean.size - _MAX_PRINTED_ELEMENTS, 0) for x in self.summary.values())
        notes = [f"{hidden:,} more elements are in the summary"] if hidden else []
        return [*notes, *self._describe(), *(f"warning: {warning}" for warning in self.warnings)]

    def _describe(self) -> Iterator[str]:
        chains, count = self.statistics["lp"].shape
        yield f"{chains} chain{'s' * (chains > 1)} of {count:,} draws, {self.divergences:,} divergent"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelPosterior(Posterior, ModelResult):
    """The result of sampling a model that is written as text."""

    seed: int
    """The seed with which the same call gives the same draws."""
    flat_priors: Sequence[str]
    """The parameters that have no prior, and so a flat one."""
    prediction: Band | None
    """With `predict`, the curve's posterior mean and its bands."""

    @classmethod
    def of_report(cls, report: PosteriorReport) -> "ModelPosterior":
        """Build the result from the server's reply."""
        base = vars(Posterior.of(report, Draws(draws=report.draws or {}, statistics=report.statistics or {}), str))
        fields = base | cls._read_report(report, base)
        fields["prediction"] = Band.of(report.prediction) if report.prediction else None
        return cls(**fields)

    def _describe(self) -> Iterator[str]:
        yield f"{next(super()._describe())}, on {self.rows:,} rows, with seed {self.seed}"
        if self.flat_priors:
            yield f"flat priors: {', '.join(self.flat_priors)}"
        if band := self.prediction:
            for index in itertools.islice(np.ndindex(band.value.shape), _MAX_PRINTED_ELEMENTS):
                value, low, high = (
                    format_estimate(x[index], float(band.standard_error[index]))
                    for x in (band.value, band.lower, band.upper)
                )
                yield f"{label_element('predicted', index)} {value}, {100 * self.level:g}% from {low} to {high}"
