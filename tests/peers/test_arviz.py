"""The sampler's diagnostics beside ArviZ's, and the conversion to its form."""

import warnings

import numpy as np
import pytest
from scipy import signal

from gradwire_engine.solvers.sampling.diagnostics import summarize

with warnings.catch_warnings(action="ignore"):  # It announces its next release.
    import arviz


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (3, 9), (8, 4)])
@pytest.mark.parametrize("memory", [-0.7, 0, 0.9, 0.999])
def test_r_hat_and_effective_sizes_agree(shape, memory, rng):
    smooth = signal.lfilter([1], [1, -memory], rng.standard_t(3, shape))
    for draws in (smooth, smooth.round(), smooth * np.arange(1, shape[0] + 1)[:, None]):
        found = summarize({"x": draws})["x"]
        expected = arviz.rhat(draws), arviz.ess(draws), arviz.ess(draws, method="tail")
        np.testing.assert_allclose([found.r_hat, found.ess, found.ess_tail], expected, rtol=1e-9)


def test_a_posterior_converts_with_its_labels(client):
    posterior = client.sample(
        "n ~ poisson(rate[arm]); rate[arm] ~ gamma(2, 1)", {"arm": ["b", "a"], "n": [3, 9]}, seed=1
    )
    converted = posterior.to_arviz()
    table = arviz.summary(converted, round_to="none")
    assert list(table.index) == ["rate[a]", "rate[b]"]
    np.testing.assert_allclose(table["ess_bulk"], posterior.summary["rate"].ess)
    assert converted.sample_stats["diverging"].sum() == posterior.divergences
    assert (arviz.bfmi(converted) > 0.3).all()
