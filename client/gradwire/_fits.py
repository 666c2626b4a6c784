"""What the solvers return, and the graph of a curve fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradwire._document import Ref
from gradwire._requests import outgoing
from gradwire._results import Arrays, incoming
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, quote, suggestion, unknown
from gradwire_engine.core.sizes import mismatch, show
from gradwire_engine.formulas.parser import WORDS, Formula
from gradwire_engine.solvers.settings import FitResult, MinimizeResult
from gradwire_server.protocol.messages import NodeInfo

MODEL, RESPONSE, RESIDUALS, SIGMA = "fit.model", "fit.response", "fit.residuals", "fit.sigma"


@dataclass(frozen=True)
class _Solution:
    parameters: Arrays
    converged: bool
    reason: str
    iterations: int


@dataclass(frozen=True)
class Minimum(_Solution):
    loss: float

    @classmethod
    def of(cls, result: MinimizeResult, name_of: Callable[[Ref], str]) -> "Minimum":
        return cls(Arrays(result.parameters, name_of), result.converged, result.reason, result.iterations, result.loss)


@dataclass(frozen=True)
class Band:
    value: Array
    standard_error: Array
    lower: Array
    upper: Array


@dataclass(frozen=True, repr=False)
class Fit(_Solution):
    """It prints as a table."""

    standard_errors: Arrays
    names: Sequence[str]
    """Of the covariance's rows."""
    covariance: Array
    rss: float
    dof: int
    undetermined: Sequence[str]
    warnings: Sequence[str]
    _band: Band | None

    @classmethod
    def of(cls, result: FitResult, name_of: Callable[[Ref], str]) -> "Fit":
        band = result.prediction
        return cls(
            Arrays(result.parameters, name_of),
            result.converged,
            result.reason,
            result.iterations,
            Arrays(result.standard_errors, name_of),
            result.covariance.names,
            incoming(result.covariance.matrix),
            result.rss,
            result.dof,
            result.undetermined,
            result.warnings,
            Band(*map(incoming, (band.value, band.standard_error, band.lower, band.upper))) if band else None,
        )

    @property
    def prediction(self) -> Band:
        if self._band is None:
            raise AttributeError("a fit has a prediction only if it was asked for one, with predict")
        return self._band

    def __repr__(self) -> str:
        rows = [("parameter", "estimate", "std. error")]
        for name, values in self.parameters.items():
            for index, value in np.ndenumerate(values):
                label, error = name + (show(index) if index else ""), f"{self.standard_errors[name][index]:.3g}"
                rows.append(
                    (
                        label,
                        f"{value:.6g}",
                        "undetermined" if label in self.undetermined else error if label in self.names else "fixed",
                    )
                )
        name_width, width, error_width = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{name:<{name_width}}  {value:>{width}}  {error:>{error_width}}" for name, value, error in rows]
        lines.append(f"sum of squares {self.rss:.6g} on {self.dof} degrees of freedom")
        lines += [] if self.converged else [f"NOT CONVERGED: {self.reason}"]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


def curve_nodes(
    formula: str, data: Any, start: Mapping[str, ArrayLike], fixed: Sequence[str], sigma: str | ArrayLike | None
) -> list[dict[str, object]]:
    """Only the columns that the formula names are sent, so the others may hold anything."""
    response, tilde, model = (part.strip() for part in formula.partition("~"))
    if not (tilde and response and model):
        raise GraphError(f"expected a formula such as 'y ~ a * exp(-b * x)', got {quote(formula)}", code="bad_formula")
    fixed = [fixed] if isinstance(fixed, str) else fixed
    for name in set(fixed) - start.keys():
        raise unknown("parameter", name, start)
    if isinstance(sigma, str) and sigma not in data:
        raise unknown("column", sigma, map(str, data))
    used = dict.fromkeys(name.removesuffix(".T") for side in (response, model) for name in Formula(side).references())
    for name in start.keys() - used.keys():
        raise GraphError(f"start has {quote(name)}, which the formula does not use")
    columns = {name: data[name] for name in used if name in data and name not in start}
    for name in (name for name in used if name not in columns and name not in start and name not in WORDS):
        hint = suggestion(name, [*map(str, data), *start])
        raise GraphError(f"{quote(name)} is neither a column nor a parameter with a start{hint}", code="unknown_node")
    columns |= {} if sigma is None else {SIGMA: data[sigma] if isinstance(sigma, str) else sigma}
    nodes: list[dict[str, object]] = []
    for name, column in columns.items():
        value = np.asarray(outgoing(name, column))
        if name == SIGMA and not (value > 0).all():
            raise GraphError(f"sigma must be above 0, got {value[~(value > 0)][0]}")
        shape = ["rows", *value.shape[1:]] if value.ndim else []
        nodes.append({"name": name, "op": "input", "shape": shape, "value": value, "dtype": "float64"})
    nodes += [
        {"name": name, "op": "parameter", "value": outgoing(name, value), "requires_grad": name not in fixed}
        for name, value in start.items()
    ]
    difference = f"{MODEL} - {RESPONSE}"
    return [
        *nodes,
        {"name": MODEL, "expr": model},
        {"name": RESPONSE, "expr": response},
        {"name": RESIDUALS, "expr": difference if sigma is None else f"({difference}) / {SIGMA}"},
    ]


def check_pairing(nodes: Mapping[str, NodeInfo]) -> None:
    """A column of [n, 1] against one of [n] would broadcast into a fit of every pair of rows."""
    if len(nodes[RESIDUALS].shape) > len(nodes[RESPONSE].shape) > 0 or nodes[RESIDUALS].shape.count("rows") > 1:
        model, response = (show([size or "?" for size in nodes[name].shape]) for name in (MODEL, RESPONSE))
        raise mismatch(f"the model has shape {model} and the response {response}; give each column one axis")
