"""The sampler, on distributions whose answers are known."""

import numpy as np
import pytest
from scipy import signal, stats

from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import GradwireError, LimitError
from gradwire_engine.core.limits import Limits
from gradwire_engine.solvers.sample import Sample
from gradwire_engine.solvers.sampling.diagnostics import summarize
from support.graphs import assert_close, node, run_job


def sample(density, start, data=None, nodes=(), **options):
    return run_job(Sample(log_density="lp", **{"seed": 1, **options}), start, data, nodes, lp=density)


def assert_follows(draws, distribution):
    """Thinned draws are nearly independent, so the Kolmogorov-Smirnov test applies."""
    assert stats.kstest(draws[:, ::5].ravel(), distribution.cdf).pvalue > 1e-3


def test_every_kind_of_bound_in_one_parameter():
    low, high = np.array([-np.inf, 1, -np.inf, -1, 0.5]), np.array([np.inf, np.inf, -2, 3, 0.5])
    result, _, drawn = sample("-sum(x^2) / 2", {"x": np.zeros(5)}, bounds={"x": (low, high)}, draws=10_000)
    for k in range(4):
        assert_follows(drawn.draws["x"][..., k], stats.truncnorm(low[k], high[k]))
    assert (drawn.draws["x"][..., 4] == 0.5).all()
    assert np.nanmax(result.summary["x"].r_hat) < 1.005


@pytest.mark.parametrize("mass", ["diagonal", "dense"])
def test_scales_and_offsets_that_differ_by_many_decades(mass):
    means, deviations = np.array([2459123.4, 1e-7, -300]), np.array([1e-2, 1e-8, 1e4])
    data = {"m": means, "s": deviations}
    result, _, drawn = sample("sum(normal_logpdf(x, m, s))", {"x": [2459000.0, 0, 0]}, data, mass=mass, draws=5000)
    assert (result.converged, result.warnings) == (True, [])
    assert_follows((drawn.draws["x"] - means) / deviations, stats.norm)


def test_a_dense_mass_matrix_learns_correlations():
    covariance = 0.999 ** abs(np.arange(6) - np.arange(6)[:, None])
    data = {"P": np.linalg.inv(covariance)}
    diagonal, dense = (sample("-x @ P @ x / 2", {"x": np.zeros(6)}, data, mass=mass) for mass in ("diagonal", "dense"))
    assert dense.draws.statistics["n_steps"].mean() < diagonal.draws.statistics["n_steps"].mean() / 10
    assert_close(np.cov(dense.draws.draws["x"].reshape(-1, 6).T), covariance, 0.06)


def test_the_draws_depend_on_the_seed_and_not_on_the_rounds(monkeypatch):
    def draws(seed):
        return sample("-sum(x^4)", {"x": np.zeros(3)}, warmup=150, draws=50, seed=seed, mass="dense").draws.draws["x"]

    whole = draws(1)
    monkeypatch.setattr("gradwire_engine.solvers.sampling.sampler._LOCAL_ROUND_SECONDS", 0)
    np.testing.assert_array_equal(draws(1), whole)
    assert len({chain.tobytes() for chain in (*whole, *draws(2))}) == 8


def test_outputs_are_computed_at_each_draw_with_fresh_random_numbers():
    nodes = [
        {"name": "square", "expr": "x^2"},
        {"name": "new", "expr": "x + randn()"},
        {"name": "up", "expr": "x > 0"},
    ]
    result, _, drawn = sample("-x^2 / 2", {"x": 0}, nodes=nodes, outputs=["square", "new", "up"], draws=4000)
    assert_close(drawn.draws["square"], drawn.draws["x"] ** 2)
    assert_follows(drawn.draws["new"], stats.norm(0, 2**0.5))
    assert result.summary["up"].mean == pytest.approx(0.5, abs=0.03)


def test_a_point_at_which_the_graph_fails_is_left_and_counted():
    root = node("R", "root", unknowns={"z": 1}, residuals={"z": "e"}, body=[{"name": "e", "expr": "z^2 - x"}])
    result, _, drawn = sample("-x^2 / 2 + 0 * R.z", {"x": 1}, nodes=[root], warmup=100, draws=100)
    assert (drawn.draws["x"] >= 0).all()
    assert result.divergences == drawn.statistics["diverging"].sum() > 0


@pytest.mark.parametrize(
    ("density", "options", "words"),
    [
        ("normal_logpdf(v, 0, 3) + sum(normal_logpdf(x, 0, exp(v / 2)))", {}, "eta"),
        ("0 * v - sum(x^2)", {"draws": 200, "warmup": 200}, "improper"),
        ("-20 * (v^2 - 1)^2 - sum(x^2)", {"chains": 8}, "several modes"),
        ("-v^2 - sum(x^2) - 1e4 * (v - x[0])^2", {"max_depth": 3}, "tree depth"),
        ("-v^2 - sum(x^2)", {"draws": 30}, "more draws"),
        ("-v^2 - sum(x^2)", {"draws": 1, "warmup": 0, "chains": 1}, "fewer than"),
    ],
)
def test_trouble_comes_with_advice(density, options, words):
    result = sample(density, {"v": 0, "x": np.zeros(9)}, **options).result
    assert not result.converged
    assert words in " ".join(result.warnings)


def test_a_distant_bound_does_no_harm_or_is_reported():
    result, _, drawn = sample("-(x + 3)^2 / 2", {"x": -1}, bounds={"x": (-1e20, 0)}, draws=5000)
    assert_follows(drawn.draws["x"], stats.truncnorm(-np.inf, 3, loc=-3))
    result = sample("-(x - 3)^2 / 2", {"x": 0}, bounds={"x": (-3e15, 3e15)}).result
    assert (result.converged, "lies far away" in result.warnings[0]) == (False, True)


def test_bad_requests_are_refused_at_once():
    for density, words in (("x", "one number"), ("sum(log(x))", "'lp'"), ("-sum((x - randn())^2)", "random")):
        with pytest.raises(GradwireError, match=words):
            sample(density, {"x": [-1, 1]})
    with DEFAULT_CONTEXT.derive(limits=Limits(model_bytes=1 << 20)), pytest.raises(LimitError, match="session would"):
        sample("-sum(x^2)", {"x": np.zeros(100)})


def test_the_effective_size_of_an_autoregression(rng):
    draws = signal.lfilter([1], [1, -0.8], rng.standard_normal((4, 100_000)))
    shifted = draws + np.arange(4)[:, None]
    summary = summarize({"x": draws, "heavy": draws**9, "shifted": shifted, "constant": 0 * draws})
    assert summary["x"].ess == summary["heavy"].ess == pytest.approx(400_000 * 0.2 / 1.8, rel=0.07)
    assert summary["x"].r_hat < 1.002 < 1.1 < summary["shifted"].r_hat
    assert np.isnan(summary["constant"].r_hat)
