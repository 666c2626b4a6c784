"""What a fit reports about its estimates, once it knows their uncertainty: errors, warnings and confidence bands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.model.derivatives import jacobian
from gradwire_engine.model.feed import Feed
from gradwire_engine.solvers.least_squares import Prediction
from gradwire_engine.solvers.search.base import Search
from gradwire_engine.solvers.search.schemas import Covariance
from gradwire_engine.solvers.search.uncertainty import Uncertainty

DENSE_MATRICES = 12
"""About how many square matrices a dense fit holds at once, or a covariance takes on its way to the caller."""
_MAX_NAMED = 20


class Summary(NamedTuple):
    standard_errors: Array
    undetermined: list[str]
    warnings: list[str]


def summarize(search: Search[Any], uncertainty: Uncertainty, label: Callable[[int], str]) -> Summary:
    """`label` gives a variable's name by its index."""
    point, errors = search.best_point, uncertainty.standard_errors()
    # A variable is at a bound if its distance is mere rounding, or tiny beside its error.
    margin = np.maximum(1e-8 * np.nan_to_num(errors, posinf=0), 4 * search.eps * abs(point))
    at_bound = np.flatnonzero(np.minimum(point - search.low, search.high - point) <= margin).tolist()
    warnings = [f"{label(k)} is at a bound, so its standard error does not hold" for k in at_bound[:_MAX_NAMED]]
    if len(at_bound) > _MAX_NAMED:
        warnings.append(f"{len(at_bound) - _MAX_NAMED:,} more elements are at their bounds")
    undetermined = list(map(label, np.flatnonzero(uncertainty.is_undetermined).tolist()))
    if undetermined:
        more = f" and {len(undetermined) - _MAX_NAMED:,} more" if len(undetermined) > _MAX_NAMED else ""
        trouble = "cannot be told apart by" if len(undetermined) > 1 else "has no effect on"
        advice = "try another start, fix a parameter, or subtract a large offset from the data"
        warnings.append(f"{', '.join(undetermined[:_MAX_NAMED])}{more} {trouble} these data; {advice}")
    if uncertainty.dof == 0:
        warnings.append("there are no more observations than parameters, so the scatter is unknown")
    return Summary(errors, undetermined, warnings)


def report_covariance(search: Search[Any], compute: Callable[[], Array], is_wanted: bool) -> Covariance | None:
    if not (is_wanted and search.can_hold_dense_matrices(DENSE_MATRICES)):
        return None
    return Covariance(names=search.variables.labels(), matrix=compute())


def predict(search: Search[Any], uncertainty: Uncertainty, node: str, feed: Feed, level: float) -> Prediction:
    """Compute a node at the best point, with its confidence band by the delta method."""
    result = jacobian(search.model, node, search.variables.names, search.feed_at(search.best_point, feed))
    value = result.values[node]
    error = uncertainty.standard_errors(result.matrix[:, search.variables.is_free]).reshape(value.shape)
    error[np.isnan(value)] = np.nan
    half_width = uncertainty.critical_value(level) * error
    lower, upper = np.asarray(value - half_width), np.asarray(value + half_width)
    return Prediction(value=value, standard_error=error, lower=lower, upper=upper, level=level)
