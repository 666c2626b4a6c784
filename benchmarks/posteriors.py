"""The simulated data of the sampling benchmark. The peer's environment imports this too, so it needs only NumPy."""

import numpy as np

_rng = np.random.default_rng(0)
_X, _W = _rng.normal(size=(2000, 20)), _rng.normal(0, 0.5, 20)
_group = _rng.integers(100, size=1000)
_times = np.linspace(0, 10, 30)

DATA = {
    "hierarchy": {"y": _rng.normal(5, 12, 8), "sigma": _rng.uniform(9, 18, 8)},
    "regression": {"X": _X[:500, :5], "y": _X[:500, :5] @ _W[:5] + _rng.normal(size=500)},
    "logistic": {"X": _X, "y": 1.0 * (_rng.logistic(size=2000) < _X @ _W)},
    "counts": {"group": _group, "y": 1.0 * _rng.poisson(np.exp(1 + _rng.normal(0, 0.5, 100)[_group]))},
    "mixture": {"y": _rng.normal(np.where(_rng.random(1000) < 0.4, -2, 2), 1)},
    "process": {"D": (_times[:, None] - _times) ** 2, "y": np.sin(_times) + _rng.normal(0, 0.3, 30)},
}
TITLES = {
    "hierarchy": "A hierarchy of 8 means",
    "regression": "Linear regression, 500 × 5",
    "logistic": "Logistic regression, 2,000 × 20",
    "counts": "1,000 counts in 100 groups",
    "mixture": "A mixture of two, 1,000 points",
    "process": "A Gaussian process, 30 points",
}
RUNS = 5
