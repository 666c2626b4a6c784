"""Summarises draws, and says when they should not be trusted.

R-hat and the effective sizes are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), with ArviZ's choices
where the paper leaves any. Arrays have the axes `[element, chain, draw]`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from statistics import NormalDist

import numpy as np

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.sample import Marginal, SamplerOptions

_MAX_BLOCK_ELEMENTS = 1 << 18
_MIN_DRAWS = 4
_MAX_R_HAT, _MIN_ESS_PER_CHAIN, _MIN_BFMI = 1.01, 100, 0.3
_MIN_RESOLVED_SD = 1000
_MAX_NAMED = 3
_MAX_CACHED_SCORES = 1 << 16
WORKING_BYTES_PER_DRAW = 160
"""What `summarize` needs for each draw of one element."""


def summarize(draws: Mapping[str, Array]) -> dict[str, Marginal]:
    """Each array is `[chain, draw, ...]`."""
    summary = {}
    for name, x in draws.items():
        chains, count, *shape = x.shape
        elements = np.moveaxis(x.reshape(chains, count, math.prod(shape)), 2, 0)
        columns, block = (
            np.empty((len(Marginal.model_fields), len(elements))),
            _MAX_BLOCK_ELEMENTS // (chains * count) + 1,
        )
        for first in range(0, len(elements), block):
            safepoint()
            with np.errstate(all="ignore"):
                columns[:, first : first + block] = _statistics(
                    np.ascontiguousarray(elements[first : first + block], float)
                )
        summary[name] = Marginal(
            **{field: row.reshape(shape) for field, row in zip(Marginal.model_fields, columns, strict=True)}
        )
    return summary


def _statistics(x: Array) -> list[Array]:
    """Return a row for each field of `Marginal`."""
    pooled = x.reshape(len(x), -1)
    mean, quantiles = pooled.mean(axis=1), np.quantile(pooled, [0.05, 0.5, 0.95], axis=1)
    sd = np.sqrt(((pooled - mean[:, None]) ** 2).sum(axis=1) / (pooled.shape[1] - 1))
    diagnostics = np.full((3, len(x)), math.nan)
    if x.shape[2] >= _MIN_DRAWS:
        half = x.shape[2] // 2
        split = np.concatenate([x[..., :half], x[..., -half:]], axis=1)
        normal, folded = (
            _rank_normalize(split),
            _rank_normalize(abs(split - np.median(split, axis=(1, 2), keepdims=True))),
        )
        tails = [_effective_size(1.0 * (split <= end[:, None, None])) for end in quantiles[::2]]
        diagnostics[:] = _effective_size(normal), np.minimum(*tails), np.fmax(_r_hat(normal), _r_hat(folded))
        diagnostics[:, np.isnan(pooled).any(axis=1)] = math.nan
    return [mean, sd, *quantiles, *diagnostics]


def _rank_normalize(x: Array) -> Array:
    """Replace each draw by the normal quantile of its rank. Equal draws share the mean of their ranks."""
    pooled = x.reshape(len(x), -1)
    count, order = pooled.shape[1], np.argsort(pooled, axis=1)
    ordered, places = np.take_along_axis(pooled, order, axis=1), np.arange(count)
    is_new = np.ones((len(x), count + 1), bool)
    is_new[:, 1:-1] = ordered[:, 1:] != ordered[:, :-1]
    first = np.maximum.accumulate(np.where(is_new[:, :-1], places, 0), axis=1)
    last = np.minimum.accumulate(np.where(is_new[:, 1:], places, count)[:, ::-1], axis=1)[:, ::-1]
    result = np.empty_like(pooled)
    if count <= _MAX_CACHED_SCORES:
        scores = _normal_scores(count)[first + last]
    else:
        from scipy.special import ndtri

        scores = ndtri(_blom_levels(first + last, count))
    safepoint()
    np.put_along_axis(result, order, scores, axis=1)
    return result.reshape(x.shape)


@functools.lru_cache(maxsize=2)
def _normal_scores(count: int) -> Array:
    """Return Blom's score for each whole and half rank. SciPy's quantile function takes longer to load than a run."""
    return np.array(list(map(NormalDist().inv_cdf, _blom_levels(np.arange(2 * count - 1), count).tolist())))


def _blom_levels(doubled_ranks: Array, count: int) -> Array:
    return (doubled_ranks / 2 + 5 / 8) / (count + 1 / 4)


def _r_hat(x: Array) -> Array:
    count = x.shape[2]
    between, within = x.mean(axis=2).var(axis=1, ddof=1), x.var(axis=2, ddof=1).mean(axis=1)
    return np.asarray(np.sqrt(between / within + (count - 1) / count))


def _effective_size(x: Array) -> Array:
    """The autocorrelations are summed in pairs for as long as those are positive and falling (Geyer 1992)."""
    safepoint()
    _, chains, count = x.shape
    means, length = x.mean(axis=2, keepdims=True), 2 << (count - 1).bit_length()
    spectra = np.fft.rfft(x - means, length)
    covariances = np.fft.irfft((spectra.real**2 + spectra.imag**2).mean(axis=1), length)[:, :count] / count
    variance = covariances[:, :1]
    correlations = 1 - (variance * count / (count - 1) - covariances) / (variance + means.var(axis=1, ddof=1))
    correlations[:, 0] = 1
    pair_count = max((count - 3) // 2, 0) + 1
    evens = correlations[:, : 2 * pair_count : 2]
    pairs = evens + correlations[:, 1 : 2 * pair_count : 2]
    is_summed = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    last = np.arange(len(x)), is_summed.sum(axis=1)
    rest = np.where((evens[last] > 0) | (pairs[last] >= 0), evens[last], 0)
    time = 2 * (np.minimum.accumulate(pairs[:, :-1], axis=1) * is_summed).sum(axis=1) - 1 + rest
    total = chains * count
    return np.asarray(total / np.where(np.ptp(x, axis=(1, 2)) > 0, np.maximum(time, 1 / math.log10(total)), 1))


def count_saturated(statistics: Mapping[str, Array], options: SamplerOptions) -> int:
    return int(np.count_nonzero(statistics["tree_depth"] >= options.max_depth))


def find_warnings(
    summary: Mapping[str, Marginal],
    statistics: Mapping[str, Array],
    options: SamplerOptions,
    resolution: Mapping[str, Array],
    label: Callable[[str, tuple[int, ...]], str],
) -> Iterator[str]:
    """`resolution` is that of `Target`, and `label` names an element of a node."""
    energy = statistics["energy"]
    chains, count = energy.shape

    def worst(badness: Callable[[Marginal], Array], summary: Mapping[str, Marginal] = summary) -> str:
        """Name the elements whose badness is above 0, the worst first."""
        found = [
            (-values[index], label(name, index))
            for name, marginal in summary.items()
            for values in [np.asarray(badness(marginal), float)]
            for index in map(tuple, np.argwhere(values > 0).tolist())
        ]
        more = f" and {len(found) - _MAX_NAMED:,} more" if len(found) > _MAX_NAMED else ""
        return ", ".join(name for _, name in sorted(found)[:_MAX_NAMED]) + more

    if count >= _MIN_DRAWS:
        with np.errstate(all="ignore"):
            spreads = {k: summary[k].model_copy(update={"sd": summary[k].sd / x}) for k, x in resolution.items()}
        if names := worst(lambda x: _MIN_RESOLVED_SD - x.sd, spreads):
            yield f"the draws of {names} vary too little for their rounding error; leave out a bound that lies far away"
    if divergences := int(statistics["diverging"].sum()):
        yield (
            f"{divergences:,} of {energy.size:,} iterations diverged, so the draws may miss part of the distribution; "
            f"try target_accept {1 - (1 - options.target_accept) / 4:.4g}, give bounds wherever the density is not "
            "finite, or write a hierarchy as mu + tau * eta with a standard normal eta"
        )
    if (saturated := count_saturated(statistics, options)) > energy.size / 100:
        advice = "a higher max_depth" if options.mass == "dense" else 'mass "dense"'
        yield (
            f"{saturated:,} of {energy.size:,} iterations stopped at the greatest tree depth; try {advice}, or centre "
            "the predictors, and check that every parameter has a prior or is determined by the data"
        )
    if names := worst(lambda x: x.r_hat - _MAX_R_HAT):
        r_hat = max(np.nanmax(x.r_hat, initial=0) for x in summary.values())
        advice = "try more warmup and draws"
        if r_hat > 1.1:
            advice = f"the distribution may have several modes, or be improper; add priors or bounds, or {advice}"
        parts = "chains" if chains > 1 else "halves of the chain"
        yield f"the {parts} disagree on {names}, with R-hat up to {r_hat:.3f}; {advice}"
    if names := worst(lambda x: _MIN_ESS_PER_CHAIN * chains - np.minimum(x.ess, x.ess_tail)):
        yield f"the effective size is under {_MIN_ESS_PER_CHAIN * chains} for {names}; take more draws"
    if names := worst(lambda x: ~np.isfinite(x.sd) & (count * chains > 1)):
        yield f"some draws of {names} are not finite"
    if count < _MIN_DRAWS:
        yield f"with fewer than {_MIN_DRAWS} draws a chain, nothing shows whether the chains have converged"
    elif (bfmi := np.min((np.diff(energy) ** 2).mean(axis=1) / np.maximum(energy.var(axis=1), 1e-300))) < _MIN_BFMI:
        yield (
            f"a chain explores the energy slowly (E-BFMI {bfmi:.2f}), as in a funnel or a heavy tail; write a "
            "hierarchy as mu + tau * eta, or use a prior with lighter tails"
        )
