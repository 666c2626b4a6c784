"""Sampling from Python: a session's density, and models that are written as text."""

import numpy as np
import pytest
from scipy import stats

import gradwire as gw

X = np.arange(12.0)
Y = 1 + 0.5 * X + np.random.default_rng(0).normal(0, 0.3, 12)


def test_a_sessions_density_and_the_job_that_keeps_its_draws(client):
    rate = gw.parameter("rate", 1)
    density, mean = gw.gamma_logpdf(rate, 5, 2), 1 / rate
    with client.session(density) as session:
        posterior = session.sample(density, bounds={rate: (0, None)}, outputs=[mean], seed=1)
        assert (posterior.converged, posterior.summary["rate"].mean) == (True, pytest.approx(2.5, abs=0.1))
        np.testing.assert_allclose(posterior.draws[mean], 1 / posterior.draws[rate])
        assert "4 chains of 1,000 draws" in str(posterior)
        job = session.start_job("sample", log_density=density, bounds={rate: (0, None)}, seed=1)
        np.testing.assert_array_equal(job.result().draws[rate], posterior.draws[rate])
        job.delete_draws()
        with pytest.raises(gw.GradwireError, match="no draws"):
            job.result()
        assert session.tensors()[rate] == 1


def test_a_line_with_no_priors_has_the_intervals_of_its_fit(client):
    arguments = "y ~ a + b * x; zero = -a / b", {"x": X, "y": Y}
    fit = client.fit(*arguments, predict={"x": [20]}, level=0.9)
    posterior = client.sample(*arguments, predict={"x": [20]}, level=0.9, draws=10_000, seed=1)
    assert (posterior.flat_priors, list(posterior.summary)) == (["a", "b"], ["a", "b", "residual_sd", "zero"])
    for name in "ab":
        np.testing.assert_allclose(posterior.intervals[name], fit.intervals[name], atol=0.1 * fit.standard_errors[name])
    for end in ("value", "lower", "upper", "new_lower", "new_upper"):
        np.testing.assert_allclose(getattr(posterior.prediction, end), getattr(fit.prediction, end), atol=0.03)


def test_groups_with_a_prior_and_a_missing_value(client):
    data = {"arm": ["b", "a", "b", "a"], "count": [3, 9, 5, None]}
    posterior = client.sample("rate[arm] ~ gamma(2, 1); count ~ poisson(rate[arm])", data, draws=4000)
    assert (posterior.groups, posterior.dropped) == ({"rate": ["a", "b"]}, 1)
    np.testing.assert_allclose(
        posterior.summary["rate"].q50, stats.gamma([11, 10], scale=[1 / 2, 1 / 3]).median(), rtol=0.04
    )
    assert "rate[a]" in str(posterior)
    again = client.sample("rate[arm] ~ gamma(2, 1); count ~ poisson(rate[arm])", data, draws=4000, seed=posterior.seed)
    np.testing.assert_array_equal(again.draws["rate"], posterior.draws["rate"])


def test_a_hierarchy_starts_away_from_its_funnel(client, rng):
    group = np.repeat(np.arange(20), 8)
    data = {"g": group, "y": rng.normal(rng.normal(500, 30, 20)[group], 10)}
    posterior = client.sample(
        "y ~ normal(a[g], s); a[g] ~ normal(mu, tau); tau ~ exponential(0.01); s ~ exponential(0.01)", data, seed=1
    )
    assert posterior.converged, posterior.warnings
    assert [posterior.summary[name].q50 for name in ("mu", "tau", "s")] == pytest.approx([500, 30, 10], rel=0.25)


def test_a_missed_mode_and_a_prior_on_a_formula_are_reported(client):
    data = {"x": X, "y": 4 * X + (-1) ** X / 9}
    assert "never reached a mode" in " ".join(client.sample("y ~ (a - 1)^2 * x + 0.01 * a", data, seed=1).warnings)
    mirrored = client.sample("y ~ normal(abs(m), 1); m ~ normal(0.5, 1)", {"y": [1, 2, 3, 2, 4, 0]}, seed=1)
    assert (mirrored.converged, "m = -1.64" in mirrored.warnings[0]) == (False, True)
    warnings = client.sample("y ~ k * x; log(k) ~ normal(0, 1)", data, bounds={"k": (0, None)}, seed=1).warnings
    assert "no Jacobian" in " ".join(warnings)


def test_a_support_that_moves_comes_with_advice(client):
    model, data = "y ~ k * x; k ~ uniform(0, top); top ~ exponential(0.1)", {"x": X, "y": 4 * X + Y / 9}
    assert "depends on other parameters" in " ".join(client.sample(model, data, {"k": 4, "top": 9}, seed=1).warnings)
    with pytest.raises(gw.NonFiniteError, match="depends on other parameters"):
        client.sample(model, data)
