"""Samples one posterior with nutpie, and prints its effective draws a second. `sampling.py` runs this.

PyMC needs an older numba than gradwire's, so this script has an environment of its own.
"""

import statistics
import sys
import time

import arviz
import numpy as np
import nutpie
import pymc as pm
from posteriors import DATA, RUNS


def build(name: str, data: dict[str, np.ndarray]) -> None:
    y = data["y"]
    match name:
        case "hierarchy":
            means = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("eta", shape=8)
            pm.Normal("y", means, data["sigma"], observed=y)
        case "regression":
            pm.Normal("y", data["X"] @ pm.Normal("w", 0, 10, shape=5), pm.HalfNormal("s", 10), observed=y)
        case "logistic":
            pm.Bernoulli("y", logit_p=data["X"] @ pm.Normal("w", 0, 10, shape=20), observed=y)
        case "counts":
            effects = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 1), shape=100)
            pm.Poisson("y", pm.math.exp(effects[data["group"]]), observed=y)
        case "mixture":
            low, share = pm.Normal("low", -2, 1), pm.Uniform("share")
            parts = [pm.Normal.dist(mean, 1) for mean in (low, low + pm.HalfNormal("gap", 5))]
            pm.Potential(
                "y",
                pm.math.logaddexp(
                    pm.math.log(share) + pm.logp(parts[0], y), pm.math.log(1 - share) + pm.logp(parts[1], y)
                ),
            )
        case "process":
            height, length, noise = (pm.HalfNormal(part, 2) for part in ("height", "length", "noise"))
            covariance = height**2 * pm.math.exp(-data["D"] / (2 * length**2)) + noise**2 * np.eye(30)
            pm.MvNormal("y", np.zeros(30), covariance, observed=y)


def main(name: str) -> None:
    with pm.Model() as model:
        build(name, DATA[name])
    compiled, rates = nutpie.compile_pymc_model(model), []
    for seed in range(RUNS + 1):
        start = time.perf_counter()
        trace = nutpie.sample(
            compiled, draws=1000, tune=1000, chains=4, seed=seed, progress_bar=False, save_warmup=False
        )
        seconds = time.perf_counter() - start
        sizes = arviz.ess(trace, var_names=[variable.name for variable in model.free_RVs])
        rates.append(min(float(size.min()) for size in sizes.values()) / seconds)
    print(statistics.median(rates[1:]))


if __name__ == "__main__":
    main(sys.argv[1])
