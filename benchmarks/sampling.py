"""Measures effective draws a second, for the worst parameter, beside nutpie. Neither one's compiling counts."""

import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from harness import fresh_client, print_heading, print_row
from posteriors import DATA, RUNS, TITLES

import gradwire as gw

PEER = Path(__file__).parents[1] / ".venv" / "nutpie" / "bin" / "python", Path(__file__).with_name("with_nutpie.py")
POSITIVE = "tau", "s", "gap", "height", "length", "noise"
MODELS = {
    "hierarchy": (
        {"mu": 0, "tau": 1, "eta": np.zeros(8)},
        "normal_logpdf(mu, 0, 5) + cauchy_logpdf(tau, 0, 5)"
        " + sum(normal_logpdf(eta, 0, 1) + normal_logpdf(y, mu + tau * eta, sigma))",
    ),
    "regression": (
        {"w": np.zeros(5), "s": 1},
        "sum(normal_logpdf(w, 0, 10)) + normal_logpdf(s, 0, 10) + sum(normal_logpdf(y, X @ w, s))",
    ),
    "logistic": ({"w": np.zeros(20)}, "sum(normal_logpdf(w, 0, 10)) - sum(softplus((1 - 2 * y) * (X @ w)))"),
    "counts": (
        {"mu": 0, "tau": 1, "a": np.zeros(100)},
        "normal_logpdf(mu, 0, 5) + normal_logpdf(tau, 0, 1) + sum(normal_logpdf(a, mu, tau))"
        " + sum(poisson_logpmf(y, exp(a[group])))",
    ),
    "mixture": (
        {"low": -2, "gap": 4, "share": 0.5},
        "normal_logpdf(low, -2, 1) + normal_logpdf(gap, 0, 5) + sum(logaddexp(log(share) + normal_logpdf(y, low, 1),"
        " log(1 - share) + normal_logpdf(y, low + gap, 1)))",
    ),
    "process": (
        {"height": 1, "length": 1, "noise": 1},
        "sum(normal_logpdf([height, length, noise], 0, 2))"
        " + multivariate_normal_logpdf(y, 0 * y, height^2 * exp(-D / (2 * length^2)) + noise^2 * eye(n=30))",
    ),
}


def rate(client: gw.Client, name: str) -> float:
    start, density = MODELS[name]
    nodes = [{"name": key, "op": "parameter", "value": x} for key, x in start.items()]
    nodes += [{"name": key, "op": "input", "value": x, "dtype": x.dtype.name} for key, x in DATA[name].items()]
    bounds = {key: (0, 1 if key == "share" else None) for key in start if key in (*POSITIVE, "share")}
    rates = []
    with client.session(nodes, {"name": "density", "expr": density}) as session:
        for seed in range(RUNS + 1):
            begin = time.perf_counter()
            summary = session.sample("density", bounds=bounds, seed=seed).summary
            rates.append(min(x.ess.min() for x in summary.values()) / (time.perf_counter() - begin))
    return statistics.median(rates[1:])


def main() -> None:
    print_heading(["Effective draws a second", "gradwire", "nutpie", "Lead"])
    leads = []
    with fresh_client() as client:
        for name, title in TITLES.items():
            ours, theirs = rate(client, name), float(subprocess.check_output([*PEER, name], stderr=subprocess.DEVNULL))
            leads.append(ours / theirs)
            print_row(title, ours, theirs, leads[-1])
    print_row("Geometric mean", "", "", statistics.geometric_mean(leads))


if __name__ == "__main__":
    main()
