"""The No-U-Turn sampler (Hoffman and Gelman 2014), which runs a gradient's bytecode without returning to Python.

This is Stan's form of it: multinomial draws from the trajectory (Betancourt 2017), with the U-turn criterion also
applied across the seam of every two subtrees. The tree is built leaf by leaf, with a stack in place of recursion.

Momenta are whitened. The inverse mass matrix is `A @ A.T`, where the `metric` A is one row of scales or a lower
triangle, so a momentum is standard normal. Random numbers depend only on the chain's key and the iteration, so a chain
gives the same draws however it is cut into calls.
"""

import math

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.runtime import runner
from gradwire_engine.runtime.intrinsics import atomic_load
from gradwire_engine.runtime.kernels.random import splitmix64
from gradwire_engine.runtime.native import array_entry_point, native

STATISTICS = "lp", "acceptance_rate", "energy", "diverging", "tree_depth", "n_steps", "step_size"
"""What is recorded with each draw, by ArviZ's names."""
_LP, _ACCEPTANCE, _ENERGY, _DIVERGING, _DEPTH, _STEPS, _USED_STEP_SIZE = range(len(STATISTICS))
_BYTECODE, _START, _END, _BASES, _BASE_COUNT, _CANCEL_FLAG, _SCRATCH = range(7)  # of `Execution.native_call`

# A chain's scalars: the step size, and the settings and the state of dual averaging.
SCALARS = 8
STEP_SIZE, TARGET_ACCEPT, MAX_TARGET, LOG_CENTRE, SHRINKAGE, ADAPTED, MEAN_ERROR, MEAN_LOG_STEP = range(SCALARS)

# The rows of the working memory. A phase point takes three: its position, its momentum, and its whitened gradient.
_ENDS = 0
_DRAW, _CANDIDATE = 6, 8  # Each is a position, and then its gradient.
_TREE, _SUBTREE = 10, 13  # Each is a sum of momenta, the first momentum, and the last.
_STACK = 16

_MAX_ENERGY_ERROR = 1000.0
_MAX_LOG_WEIGHT = 600.0  # Only a chain that is far from its typical set meets this limit, which prevents overflow.


def work_rows(max_depth: int) -> int:
    return _STACK + 3 * max_depth


@native
def _uniform(stream: np.uint64, counter: int) -> float:
    return float((np.int64(splitmix64(stream, counter) >> np.uint64(11)) + 0.5) * 2.0**-53)


@native
def _copy(target: Array, source: Array) -> None:
    for k in range(len(target)):
        target[k] = source[k]


@native
def _whiten(target: Array, metric: Array, gradient: Array) -> None:
    """Compute `A.T @ gradient`."""
    is_diagonal = len(metric) == 1
    for k in range(len(target)):
        target[k] = metric[0, k] * gradient[k] if is_diagonal else 0
    for row in range(0 if is_diagonal else len(metric)):
        for k in range(row + 1):
            target[k] += metric[row, k] * gradient[row]


@native
def _log_density(call: Array, value: Array) -> float:
    """Run the program. A point at which it fails, as a differential equation may, has no density."""
    code, end, flag = call[_BYTECODE], call[_END], call[_CANCEL_FLAG]
    status = runner.run(code, call[_START], end, end, call[_BASES], call[_BASE_COUNT], 1, flag, 0, 0, 1, call[_SCRATCH])
    return float(value[0]) if status > 0 else -math.inf


@native
def _merge(work: Array, left: int, right: int) -> bool:
    """Extend the subtree at `right` by the one before it, and return whether the whole has made no U-turn."""
    a = b = c = d = e = f = 0.0
    for k in range(work.shape[1]):
        left_sum, left_first, left_last = work[left, k], work[left + 1, k], work[left + 2, k]
        right_sum, right_first, right_last = work[right, k], work[right + 1, k], work[right + 2, k]
        whole, left_and_one, right_and_one = left_sum + right_sum, left_sum + right_first, right_sum + left_last
        a, b = a + whole * left_first, b + whole * right_last
        c, d = c + left_and_one * left_first, d + left_and_one * right_first
        e, f = e + right_and_one * left_last, f + right_and_one * right_last
        work[right, k], work[right + 1, k] = whole, left_first
    return a > 0 and b > 0 and c > 0 and d > 0 and e > 0 and f > 0


@native
def _transition(
    call: Array,
    point: Array,
    value: Array,
    gradient: Array,
    metric: Array,
    work: Array,
    statistics: Array,
    stream: np.uint64,
    max_depth: int,
) -> None:
    """Replace the draw in `work` by the next. `statistics` comes in with its log density and the step size."""
    size, step_size, kinetic = len(point), statistics[_USED_STEP_SIZE], 0.0
    for k in range(size):
        momentum = math.sqrt(-2 * math.log(_uniform(stream, 2 * k))) * math.cos(
            2 * math.pi * _uniform(stream, 2 * k + 1)
        )
        work[_ENDS + 1, k] = work[_ENDS + 4, k] = work[_TREE, k] = momentum
        work[_ENDS, k] = work[_ENDS + 3, k] = work[_DRAW, k]
        kinetic += momentum * momentum / 2
    _whiten(work[_ENDS + 2], metric, work[_DRAW + 1])
    _copy(work[_ENDS + 5], work[_ENDS + 2])
    first_energy = statistics[_ENERGY] = kinetic - statistics[_LP]
    counter, steps, depth, weight, accepted = 2 * size, 0, 0, 1.0, 0.0
    is_growing, has_diverged = True, False

    while is_growing and depth < max_depth:
        is_forward = _uniform(stream, counter) < 0.5
        end, step = _ENDS + 3 * is_forward, step_size if is_forward else -step_size
        _copy(work[_TREE + 1], work[_ENDS + 3 * (not is_forward) + 1])
        _copy(work[_TREE + 2], work[end + 1])
        subtree_weight = candidate_density = candidate_energy = 0.0
        for leaf in range(1 << depth):
            # One leapfrog step.
            for k in range(size):
                work[end + 1, k] += step / 2 * work[end + 2, k]
            for row in range(size):
                velocity = metric[0, row] * work[end + 1, row] if len(metric) == 1 else 0.0
                for k in range(row + 1 if len(metric) > 1 else 0):
                    velocity += metric[row, k] * work[end + 1, k]
                point[row] = work[end, row] = work[end, row] + step * velocity
            density, kinetic = _log_density(call, value), 0.0
            _whiten(work[end + 2], metric, gradient)
            for k in range(size):
                momentum = work[end + 1, k] = work[end + 1, k] + step / 2 * work[end + 2, k]
                work[_SUBTREE, k] = work[_SUBTREE + 1, k] = work[_SUBTREE + 2, k] = momentum
                kinetic += momentum * momentum / 2
            steps, energy = steps + 1, kinetic - density
            if not -math.inf < energy < first_energy + _MAX_ENERGY_ERROR:
                is_growing, has_diverged = False, True
                break

            leaf_weight = math.exp(min(first_energy - energy, _MAX_LOG_WEIGHT))
            accepted, subtree_weight = accepted + min(leaf_weight, 1), subtree_weight + leaf_weight
            if _uniform(stream, counter + 2 + leaf) * subtree_weight <= leaf_weight:
                _copy(work[_CANDIDATE], point)
                _copy(work[_CANDIDATE + 1], gradient)
                candidate_density, candidate_energy = density, energy

            # The leaf's number says, as a binary counter does, how many finished subtrees it completes.
            level = 0
            while is_growing and leaf >> level & 1:
                is_growing, level = _merge(work, _STACK + 3 * level, _SUBTREE), level + 1
            if not is_growing:
                break
            for row in range(3):
                _copy(work[_STACK + 3 * level + row], work[_SUBTREE + row])
        if not is_growing:
            break
        if _uniform(stream, counter + 1) * weight < subtree_weight:
            for row in range(2):
                _copy(work[_DRAW + row], work[_CANDIDATE + row])
            statistics[_LP], statistics[_ENERGY] = candidate_density, candidate_energy
        is_growing = _merge(work, _TREE, _SUBTREE)
        _copy(work[_TREE], work[_SUBTREE])
        counter, weight, depth = counter + 2 + (1 << depth), weight + subtree_weight, depth + 1
    statistics[_ACCEPTANCE], statistics[_DIVERGING], statistics[_DEPTH], statistics[_STEPS] = (
        accepted / steps,
        has_diverged,
        depth,
        steps,
    )


@native
def _adapt_step_size(scalars: Array, error: float) -> None:
    """Nesterov's dual averaging, as Hoffman and Gelman apply it."""
    count = scalars[ADAPTED] = scalars[ADAPTED] + 1
    scalars[MEAN_ERROR] += (error - scalars[MEAN_ERROR]) / (count + 10)
    log_step = min(max(scalars[LOG_CENTRE] - math.sqrt(count) / scalars[SHRINKAGE] * scalars[MEAN_ERROR], -200.0), 10.0)
    scalars[MEAN_LOG_STEP] += (log_step - scalars[MEAN_LOG_STEP]) * count**-0.75
    scalars[STEP_SIZE] = math.exp(log_step)


@array_entry_point(
    "i8(i8[::1], f8[::1], f8[::1], f8[::1], f8[:, ::1], f8[:, ::1], f8[::1], f8[:, :, ::1], f8[:, ::1], i8, i8, i8)"
)
def run_chain(
    call: Array,
    point: Array,
    value: Array,
    gradient: Array,
    metric: Array,
    work: Array,
    scalars: Array,
    draws: Array,
    statistics: Array,
    key: int,
    iteration: int,
    max_steps: int,
) -> int:
    """Go on from `point`, and fill `draws` with positions and their gradients. Return how many were filled.

    `call` is what `Execution.native_call` gives for a program that reads `point`, and writes `value` and `gradient`.
    The run ends early once it has taken `max_steps` leapfrog steps, or is cancelled. While the scalar TARGET_ACCEPT is
    above 0, the step size adapts.
    """
    density, max_depth = _log_density(call, value), (len(work) - _STACK) // 3
    _copy(work[_DRAW], point)
    _copy(work[_DRAW + 1], gradient)
    for done in range(len(draws)):
        if max_steps <= 0:
            return done
        row = statistics[done]
        row[_LP], row[_USED_STEP_SIZE] = density, scalars[STEP_SIZE]
        _transition(
            call, point, value, gradient, metric, work, row, splitmix64(np.uint64(key), iteration + done), max_depth
        )
        if atomic_load(
            call[_CANCEL_FLAG]
        ):  # The program's runs have failed since then, so this transition does not count.
            return done
        density, max_steps = row[_LP], max_steps - int(row[_STEPS])
        for part in range(2):
            _copy(draws[done, part], work[_DRAW + part])
        if scalars[TARGET_ACCEPT] > 0:
            _adapt_step_size(scalars, scalars[TARGET_ACCEPT] - row[_ACCEPTANCE])
            scalars[TARGET_ACCEPT] += row[_DIVERGING] * (scalars[MAX_TARGET] - scalars[TARGET_ACCEPT]) / 4
    return len(draws)
