"""The results of `minimize`, `least_squares` and `fit`, and how they print."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradwire._display import ERROR_DIGITS, align_columns, format_estimate, html_table
from gradwire._results import Arrays, emit_warnings, from_wire_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.validation import ReplySchema
from gradwire_engine.fitting.schemas import FitReport, Plot, PlotSeries, PosteriorReport, labels_by_axis
from gradwire_engine.solvers.least_squares import FitResult
from gradwire_engine.solvers.minimize import MinimizeResult
from gradwire_engine.solvers.search.schemas import label_element
from gradwire_server.protocol.serialization import Ref

_NOTABLE_CORRELATION, _MAX_CORRELATIONS = 0.9, 6
_MAX_PRINTED_ROWS = 2000
_MAX_PRINTED_ELEMENTS = 20  # of a derived quantity or a prediction


@dataclass(frozen=True)
class _Solution:
    parameters: Arrays
    """The best point that the search found."""
    converged: bool
    """Whether that point passed the tests for a local minimum."""
    reason: str
    """Why the search ended, in words."""
    iterations: int
    start_losses: Sequence[float] = field(default=(), kw_only=True)
    """With `starts`, the loss that the search from each start reached."""


@dataclass(frozen=True)
class Minimum(_Solution):
    """The result of `minimize`. Check `converged` before you rely on it."""

    loss: float
    violation: float = field(default=0.0, kw_only=True)
    """The greatest distance of a constraint's element from its range."""
    multipliers: Arrays = field(default_factory=lambda: Arrays({}), kw_only=True)
    """By constraint. The loss's gradient plus these times the constraints' gradients is zero, except at a bound."""
    standard_errors: Arrays = field(default_factory=lambda: Arrays({}), kw_only=True)
    """Empty unless the call had `likelihood=True`, as are the fields that follow."""
    names: Sequence[str] = field(default=(), kw_only=True)
    """The fitted elements, in the order of the covariance's rows."""
    covariance: Array = field(default_factory=lambda: np.empty((0, 0)), kw_only=True)
    undetermined: Sequence[str] = field(default=(), kw_only=True)
    warnings: Sequence[str] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, result: MinimizeResult, name_of: Callable[[Ref], str]) -> "Minimum":
        """Build the result from the server's reply."""
        return cls(
            **_shared_fields(result, name_of),
            loss=result.loss,
            violation=result.violation or 0.0,
            multipliers=Arrays(result.multipliers or {}, name_of),
        )

    def _repr_html_(self) -> str:
        columns = {"value": self.parameters} | ({"std. error": self.standard_errors} if self.standard_errors else {})
        rows = [
            (name, *(np.array2string(arrays[name], precision=12, threshold=12) for arrays in columns.values()))
            for name in self.parameters
        ]
        outcome = "converged" if self.converged else "NOT CONVERGED"
        notes = [f"{outcome} after {self.iterations} iterations: {self.reason}"]
        notes += [f"violation {self.violation:.3g}"] if self.multipliers else []
        notes += [f"warning: {warning}" for warning in self.warnings]
        return html_table(f"Minimum of {format_estimate(self.loss)}", [("parameter", *columns), *rows], notes)


def _shared_fields(result: MinimizeResult | FitResult, name_of: Callable[[Ref], str]) -> dict[str, Any]:
    return {
        "parameters": Arrays(result.parameters, name_of),
        "converged": result.converged,
        "reason": result.reason,
        "iterations": result.iterations,
        "start_losses": result.start_losses or (),
        "standard_errors": Arrays(result.standard_errors or {}, name_of),
        "names": result.covariance.names if result.covariance else (),
        "covariance": from_wire_array(result.covariance.matrix) if result.covariance else np.empty((0, 0)),
        "undetermined": result.undetermined or [],
        "warnings": result.warnings or [],
    }


@dataclass(frozen=True)
class Band:
    """A fitted curve or a derived quantity, with its confidence band."""

    value: Array
    standard_error: Array
    lower: Array
    upper: Array
    new_lower: Array | None = None
    """The wider band for new observations. Only a model from text has one, and only if their scatter is known."""
    new_upper: Array | None = None

    @classmethod
    def of(cls, reply: ReplySchema) -> "Band":
        arrays = {name: getattr(reply, name, None) for name in cls.__dataclass_fields__}
        return cls(**{name: from_wire_array(x) for name, x in arrays.items() if x is not None})


@dataclass(frozen=True, repr=False)
class Fit(_Solution):
    """The result of `least_squares`, which that of `fit` extends. It prints as a table of estimates with errors."""

    standard_errors: Arrays
    names: Sequence[str]
    """The fitted elements, such as `k` and `w[0]`, in the order of the covariance's rows."""
    covariance: Array
    """This and `names` are empty if the matrix was not wanted, or would be too large."""
    rss: float
    """The residual sum of squares, without any robust penalty."""
    dof: int
    """The degrees of freedom: the observations, less the parameters that they determine."""
    undetermined: Sequence[str]
    """The elements that the data cannot tell apart. Their standard errors are infinite."""
    warnings: Sequence[str]
    _band: Band | None
    groups: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For `a` in `a[group]`, the label of each element. With two groups, a list of labels for each axis."""

    @classmethod
    def of(cls, result: FitResult, name_of: Callable[[Ref], str]) -> "Fit":
        """Build the result from the server's reply."""
        band = Band.of(result.prediction) if result.prediction else None
        return cls(**_shared_fields(result, name_of), rss=result.rss, dof=result.dof, _band=band)

    @property
    def prediction(self) -> Band:
        """The curve and its confidence band. It exists only if the call had `predict`."""
        if self._band is None:
            raise AttributeError("a fit has a prediction only if it was asked for one, with predict")
        return self._band

    def __repr__(self) -> str:
        return "\n".join([*align_columns(self._table_rows()), *self._table_notes()])

    def _repr_html_(self) -> str:
        return html_table("Least squares", self._table_rows(), self._table_notes())

    def _elements(self) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """Yield each element's parameter, its index, and its name with any labels of groups."""
        for name, values in self.parameters.items():
            for index in np.ndindex(values.shape):
                yield name, index, label_element(name, index, labels_by_axis(self.groups.get(name, ())))

    def _table_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("parameter", "estimate", "std. error")]
        fitted, undetermined = set(self.names), set(self.undetermined)
        for name, index, label in itertools.islice(self._elements(), _MAX_PRINTED_ROWS):
            element, error = label_element(name, index), float(self.standard_errors[name][index])
            error_text = _format_error(error) if element in fitted or (error and not fitted) else "fixed"
            error_text = "undetermined" if element in undetermined else error_text
            rows.append((label, format_estimate(self.parameters[name][index], error), error_text))
        return rows

    def _table_notes(self) -> list[str]:
        notes = [*self._describe_fit(), *([] if self.converged else [f"NOT CONVERGED: {self.reason}"])]
        if (hidden := sum(x.size for x in self.parameters.values()) - _MAX_PRINTED_ROWS) > 0:
            notes.insert(0, f"and {hidden:,} more elements")
        return notes + [f"warning: {warning}" for warning in self.warnings]

    def _describe_fit(self) -> Iterator[str]:
        yield f"sum of squares {self.rss:.6g} on {self.dof} degrees of freedom"


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelResult:
    """What fitting and sampling both report for a model that is written as text."""

    level: float
    intervals: Arrays
    """The low and the high end of each confidence or central credible interval, along a new first axis."""
    rows: int
    dropped: int
    """How many rows were left out for a missing value."""
    dropped_rows: Array
    """Their positions among the data's rows."""
    columns: Mapping[str, str]
    """The header of the column that each name was read from."""
    plot: Plot | None

    @classmethod
    def _read_report(cls, report: FitReport | PosteriorReport, known: Container[str]) -> dict[str, Any]:
        """Return the fields that are not yet `known`, and pass on the warnings about deprecated spellings."""
        emit_warnings({"warnings": report.deprecations})
        fields = {name: getattr(report, name) for name in cls.__dataclass_fields__ if name not in known}
        arrays = {"intervals": Arrays(report.intervals), "dropped_rows": from_wire_array(report.dropped_rows)}
        return fields | arrays | {"plot": _decode_plot(report.plot), "groups": report.groups}


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelFit(Fit, ModelResult):
    """The result of `fit`. It prints as a report."""

    method: str
    """One of "least squares", "maximum likelihood" and "maximum a posteriori"."""
    p_values: Arrays
    """Two-sided, for the hypothesis that the parameter is 0."""
    correlations: Array
    """A matrix in the order of `names`."""
    derived: Mapping[str, Band]
    """Each definition that uses no column."""
    log_likelihood: float | None
    """Like `aic` and `bic`, this is None if the fit is robust or did not converge."""
    aic: float | None
    bic: float | None
    residual_sd: float | None
    reduced_chi_squared: float | None
    r_squared: float
    fitted: Array
    """A value for each row that was used. With several responses, there is one such vector for each."""
    residuals: Array
    """The observed values less the fitted ones."""
    rivals: Sequence[Arrays]
    """The parameters at each other local minimum that fits as well."""

    @classmethod
    def of_report(cls, report: FitReport) -> "ModelFit":
        """Build the result from the server's reply."""
        base = replace(Fit.of(report, str), groups=report.groups)
        by_index = {label: label_element(name, index) for name, index, label in base._elements()}
        fields = cls._read_report(report, vars(base))
        fields["p_values"] = Arrays(report.p_values)
        fields |= {name: from_wire_array(fields[name]) for name in ("correlations", "fitted", "residuals")}
        fields |= {name: [by_index.get(x, x) for x in getattr(base, name)] for name in ("names", "undetermined")}
        fields["derived"] = {name: Band.of(derived) for name, derived in report.derived.items()}
        fields["rivals"] = [Arrays(rival.parameters) for rival in report.rivals]
        return cls(**vars(base) | fields)

    def _repr_html_(self) -> str:
        return html_table(self.method.capitalize(), self._table_rows(), self._table_notes())

    def _table_rows(self) -> list[tuple[str, ...]]:
        heading, *estimates = super()._table_rows()
        percent = f"{100 * self.level:g}%"
        rows = [(*heading, f"{percent} low", f"{percent} high", "p")]
        for row, (name, index, _) in zip(estimates, self._elements(), strict=False):
            error, p = float(self.standard_errors[name][index]), self.p_values[name][index]
            ends = [format_estimate(end[index], error) for end in self.intervals[name]]
            if not np.isnan(self.parameters[name][index]):  # No row has this pair of labels.
                rows.append((*row, *(["", "", ""] if np.isnan(p) or np.isinf(error) else [*ends, _format_p(p)])))
        bands = {**self.derived, **({"predicted": self._band} if self._band else {})}
        for name, band in bands.items():
            for index in itertools.islice(np.ndindex(band.value.shape), _MAX_PRINTED_ELEMENTS):
                error = float(band.standard_error[index])
                value, *ends = (format_estimate(x[index], error) for x in (band.value, band.lower, band.upper))
                rows.append(
                    (label_element(name, index), value, *([_format_error(error), *ends] if error else ["", "", ""]), "")
                )
        return rows

    def _describe_fit(self) -> Iterator[str]:
        measures = {"log-likelihood": self.log_likelihood, "AIC": self.aic, "BIC": self.bic}
        scatter = {"residual SD": self.residual_sd}
        if self.method == "least squares":
            yield from super()._describe_fit()
            scatter = scatter if self.reduced_chi_squared is None else {"reduced chi-squared": self.reduced_chi_squared}
            scatter["R-squared"] = self.r_squared
        else:
            yield f"{self.method} on {self.rows} rows"
        for group in (scatter, measures):
            if shown := [f"{name} {value:.6g}" for name, value in group.items() if value is not None]:
                yield ", ".join(shown)
        labels = {label_element(name, index): label for name, index, label in self._elements()}
        upper = np.triu(np.nan_to_num(self.correlations), 1)
        pairs = sorted(np.argwhere(abs(upper) >= _NOTABLE_CORRELATION).tolist(), key=lambda ij: -abs(upper[*ij]))
        if shown := [
            f"{labels[self.names[i]]} and {labels[self.names[j]]} {upper[i, j]:.3f}"
            for i, j in pairs[:_MAX_CORRELATIONS]
        ]:
            yield f"strong correlations: {', '.join(shown)}"


def _decode_plot(plot: Plot | None) -> Plot | None:
    return plot and plot.model_copy(update={"series": list(map(_decode_series, plot.series))})


def _decode_series(series: PlotSeries) -> PlotSeries:
    return series.model_copy(update={name: from_wire_array(x) for name, x in series if not isinstance(x, str | None)})


def _format_error(error: float) -> str:
    return f"{error:.{ERROR_DIGITS}g}"


def _format_p(p: float) -> str:
    return f"{p:.2g}" if p >= 1e-15 else "<1e-15"
