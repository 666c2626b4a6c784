"""One chain: where it starts, how its mass matrix adapts during the warm-up, and a stretch of its iterations.

The warm-up is a series of growing windows. After each, the metric is set from the window's positions and from their
gradients, as nutpie does (Seyboldt 2022). For a normal distribution that is exact after a few draws, even far from the
mode, so the first windows can be short.
"""

import copy
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.context import current_context
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.memory import allocate
from gradwire_engine.runtime import nuts
from gradwire_engine.solvers.sample import SamplerOptions
from gradwire_engine.solvers.sampling.target import Density, Target

_FIRST_WINDOW, _WINDOW_GROWTH = 8, 1.6
_FINAL_SHARE = 0.15
"""The part of the warm-up, at its end, in which only the step size adapts."""
_MIN_DENSE_WINDOW = 20
_SETTLING_ITERATIONS = 80
_EARLY_SHARE, _EARLY_MAX_DEPTH = 0.05, 6
"""At first the metric is so poor that long trajectories would be wasted."""
_MAX_BLOCK_ELEMENTS = 1 << 20
_MAX_START_TRIALS = 40


@dataclass
class Chain:
    """All that a chain needs to go on. The fields' names are stored."""

    key: int
    iteration: int
    position: Array
    metric: Array
    scalars: Array
    window: Array
    """The positions and the gradients so far in the present window, or every few of them."""


class Stretch(NamedTuple):
    chain: Chain
    positions: Array
    """The new draws, apart from those of the warm-up."""
    statistics: Array


def start_chain(density: Density, centre: Array, key: int, options: SamplerOptions) -> Chain:
    """Start at a random position near the centre: up to 1 away in each coordinate, unless the density falls steeply."""
    rng, lowest = np.random.default_rng(key), density.at(centre) - 20 - 2 * len(centre)
    for trial in range(_MAX_START_TRIALS + 1):
        position = centre + rng.uniform(-1, 1, len(centre)) * 0.5**trial * (trial < _MAX_START_TRIALS)
        if density.at(position) >= lowest:
            break
    scales = np.maximum(abs(density.gradient), 1) ** -0.5
    chain = Chain(key, 0, position, scales[None], np.zeros(nuts.SCALARS), np.empty((0, 2, len(centre))))
    chain.scalars[nuts.TARGET_ACCEPT] = options.target_accept if options.warmup else 0
    _restart_step_size(chain, 0.5 * len(centre) ** -0.25, options)
    return chain


def advance(target: Target, common: tuple[SamplerOptions, float], chain: Chain) -> Stretch:
    """Run a chain for some seconds, or until it ends or is cancelled. The signature suits `RemoteExecutor.map`."""
    (options, seconds), chain, density = common, copy.deepcopy(chain), Density(target)
    begin, token, size = time.perf_counter(), current_context().token, target.size
    ends, total = _window_ends(options.warmup), options.warmup + options.draws
    work = allocate([nuts.work_rows(options.max_depth), size], "float64")
    positions, statistics = [np.empty((0, size))], [np.empty((0, len(nuts.STATISTICS)))]
    steps, max_steps = 0, 1
    while chain.iteration < total and not token.is_cancelled:
        first = max(end for end in (0, *ends) if end <= chain.iteration)
        last = min(end for end in (*ends, options.warmup, total) if end > chain.iteration)
        is_early, is_warmup = last <= _EARLY_SHARE * options.warmup, last <= options.warmup
        count = min(last - chain.iteration, max(1, _MAX_BLOCK_ELEMENTS // size))
        draws, rows = np.empty((count, 2, size)), np.empty((count, len(nuts.STATISTICS)))
        density.point[:] = chain.position
        done = nuts.run_chain(
            density.call,
            density.point,
            density.value,
            density.gradient,
            chain.metric,
            work[: nuts.work_rows(_EARLY_MAX_DEPTH)] if is_early else work,
            chain.scalars,
            draws,
            rows,
            chain.key,
            chain.iteration,
            max_steps,
        )
        if not done:
            break
        chain.iteration, chain.position = chain.iteration + done, draws[done - 1, 0].copy()
        if not is_warmup:
            positions.append(draws[:done, 0].copy())
            statistics.append(rows[:done])
        elif last in ends:
            stride = math.ceil((last - first) / _window_capacity(size, options))
            is_kept = np.arange(chain.iteration - done, chain.iteration) % stride == 0
            chain.window = np.concatenate([chain.window, draws[:done][is_kept]])
        if chain.iteration == last and is_warmup:
            _end_window(chain, options)
        steps += int(rows[:done, nuts.STATISTICS.index("n_steps")].sum())
        if (elapsed := time.perf_counter() - begin) >= seconds:
            break
        max_steps = math.ceil(steps * min((seconds - elapsed) / elapsed, 100))
    return Stretch(chain, np.concatenate(positions), np.concatenate(statistics))


def chain_bytes(size: int, options: SamplerOptions) -> int:
    """Return about how much memory a chain holds while it adapts."""
    rows = 2 * min(_window_capacity(size, options), options.warmup) + (8 * size if options.mass == "dense" else 0)
    return 8 * size * (rows + nuts.work_rows(options.max_depth))


def _window_capacity(size: int, options: SamplerOptions) -> int:
    return max(_MAX_BLOCK_ELEMENTS // size, 4 * size if options.mass == "dense" else 50)


def _window_ends(warmup: int) -> list[int]:
    """The last window takes what would be too short for another."""
    ends: list[int] = []
    end, length, last = 0, float(_FIRST_WINDOW), round(warmup * (1 - _FINAL_SHARE))
    while end + length * (1 + _WINDOW_GROWTH) <= last:
        ends.append(end := end + round(length))
        length *= _WINDOW_GROWTH
    return [*ends, last] if last >= _FIRST_WINDOW else []


def _end_window(chain: Chain, options: SamplerOptions) -> None:
    scalars = chain.scalars
    step_size = math.exp(scalars[nuts.MEAN_LOG_STEP])
    if chain.iteration == options.warmup:
        scalars[nuts.STEP_SIZE], scalars[nuts.TARGET_ACCEPT] = step_size, 0
        return
    earlier = _marginal_scales(chain.metric)
    with np.errstate(all="ignore"):
        chain.metric = _estimate_metric(chain.window, earlier, is_dense=options.mass == "dense")
    chain.window = chain.window[:0]
    # The new step moves no coordinate farther than the old step did under the old metric.
    step_size = min(step_size / float((_marginal_scales(chain.metric) / earlier).max()), 1)
    _restart_step_size(chain, step_size, options)


def _restart_step_size(chain: Chain, step_size: float, options: SamplerOptions) -> None:
    scalars, is_settled = chain.scalars, chain.iteration >= _SETTLING_ITERATIONS
    scalars[[nuts.STEP_SIZE, nuts.ADAPTED, nuts.MEAN_ERROR]] = step_size, 0, 0
    scalars[[nuts.LOG_CENTRE, nuts.MEAN_LOG_STEP]] = math.log(step_size)
    # Once the step is about right it moves gently, since wide swings would leave its average too short.
    scalars[nuts.SHRINKAGE] = 0.25 if is_settled else 0.05
    # From then on, each divergence raises the target. No step prevents those at a jump, so the target has a limit.
    scalars[nuts.MAX_TARGET] = 1 - (1 - options.target_accept) / (4 if is_settled else 1)


def _marginal_scales(metric: Array) -> Array:
    return np.asarray(np.linalg.norm(metric, axis=0 if len(metric) == 1 else 1))


def _estimate_metric(window: Array, earlier: Array, *, is_dense: bool) -> Array:
    """Return a root of the geometric mean of the positions' covariance and the inverse of the gradients'."""
    centred = window - window.mean(axis=0)
    spread, slope = np.sqrt((centred**2).mean(axis=0))
    scales = np.where(slope > 0, np.sqrt(spread / slope), spread)
    scales = np.where((scales > 0) & np.isfinite(scales), scales, earlier).clip(1e-100, 1e100)
    positions, gradients = centred[:, 0] / scales, centred[:, 1] * scales
    if not is_dense or len(window) < _MIN_DENSE_WINDOW or not np.isfinite([positions, gradients]).all():
        return np.asarray(scales[None])
    # The ridge leaves the diagonal estimate in the directions that too few draws have explored.
    ridge = np.eye(len(scales)) * (1e-8 if len(window) > 2 * len(scales) else len(scales) / len(window) / 10)
    covariance, precision = (x.T @ x / len(window) + ridge for x in (positions, gradients))
    root, inverse_root = _power(precision, 0.5), _power(precision, -0.5)
    factor = inverse_root @ _power(root @ covariance @ root, 0.25)
    return np.ascontiguousarray(scales[:, None] * np.linalg.qr(factor.T).R.T)


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(values, 1e-16 * values[-1]) ** exponent @ vectors.T)
