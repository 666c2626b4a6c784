"""A fit's curve and its bands at new rows."""

import numpy as np
from scipy import special

from gradwire_engine.core.dtypes import Array
from gradwire_engine.fitting.estimation import Solution
from gradwire_engine.fitting.model_graph import Columns, ModelGraph, Term
from gradwire_engine.fitting.roles import SIGMA
from gradwire_engine.fitting.schemas import FitPrediction
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.queries import forward
from gradwire_engine.solvers.search.inference import predict
from gradwire_engine.solvers.search.uncertainty import Uncertainty


def stack_bands(bands: list[FitPrediction]) -> FitPrediction:
    """With several responses, each array has one more leading axis."""
    if len(bands) == 1:
        return bands[0]
    names = [name for name, _ in bands[0] if name != "level" and all(getattr(x, name) is not None for x in bands)]
    stacked = {name: np.array(np.broadcast_arrays(*(getattr(x, name) for x in bands))) for name in names}
    return FitPrediction(level=bands[0].level, **stacked)


def knows_scatter(model: ModelGraph, columns: Columns) -> bool:
    """Return whether new rows have the columns that `sigma` needs."""
    needed = model.roles.columns_of(model.roles.sigma) if model.roles.sigma else [SIGMA] * model.has_sigma
    return all(name in columns.numbers or name in columns.codes for name in needed)


class Predictor:
    def __init__(self, model: ModelGraph, best: Solution, uncertainty: Uncertainty) -> None:
        self._model, self._search, self._uncertainty = model, best.search, uncertainty
        self._level = model.roles.settings.level

    def predict(self, columns: Columns) -> FitPrediction:
        return stack_bands([self.band(term, columns, for_new=True) for term in self._model.observations])

    def _compute(self, names: list[str], feed: Feed) -> list[Array]:
        found = forward(self._search.model, names, self._search.feed_at(self._search.best_point, feed))
        return [found[name] for name in names]

    def band(self, term: Term, columns: Columns, *, for_new: bool = False) -> FitPrediction:
        feed = Feed(inputs=self._search.model.graph.read_values(self._model.inputs(columns)))
        band = FitPrediction(**dict(predict(self._search, self._uncertainty, term.centre, feed, self._level)))
        centre, lower, upper = band.value, band.lower, band.upper
        if term.density:
            ends = [
                self._compute([term.arguments[x]], feed)[0] if isinstance(x, str) else x for x in term.density.support
            ]
            if term.density.support[0] == 0:
                lower, upper = _band_within(centre, upper - centre, ends[1])
        if not for_new or not knows_scatter(self._model, columns):
            return band.model_copy(update={"lower": lower, "upper": upper})

        if term.density is None:
            sigma = self._compute([SIGMA], feed)[0] if self._model.has_sigma else 1
            reach = self._uncertainty.critical_value(self._level) * np.sqrt(self._uncertainty.variance) * sigma
            new = [centre - np.hypot(reach, centre - lower), centre + np.hypot(reach, upper - centre)]
        elif term.density.distribution:
            from scipy import stats  # It takes a third of a second to load.

            distribution = term.density.distribution(stats, *self._compute(list(term.arguments.values()), feed))
            first, last = distribution.interval(self._level)
            # The scatter and the curve's error add in squares on each side, as in Zou and Donner's MOVER.
            new = [centre - np.hypot(centre - first, centre - lower), centre + np.hypot(last - centre, upper - centre)]
            new = [np.clip(np.rint(x) if term.density.is_discrete else x, ends[0], ends[1]) for x in new]
        else:
            return band
        arrays = zip(("lower", "upper", "new_lower", "new_upper"), (lower, upper, *new), strict=True)
        return band.model_copy(update={name: np.asarray(x) for name, x in arrays})


def _band_within(centre: Array, half_width: Array, high: Array | float) -> tuple[Array, Array]:
    """Return a band that is symmetric in the logarithm or the logit, and so stays between 0 and `high`."""
    if np.isinf(high).all():
        factor = np.exp(half_width / centre)
        ends = centre / factor, centre * factor
    else:
        share = centre / high
        reach = half_width / (centre * (1 - share))
        ends = high * special.expit(special.logit(share) - reach), high * special.expit(special.logit(share) + reach)
    is_inside = (centre > 0) & (centre < high)
    plain = np.clip(centre - half_width, 0, high), np.clip(centre + half_width, 0, high)
    return np.where(is_inside, ends[0], plain[0]), np.where(is_inside, ends[1], plain[1])
