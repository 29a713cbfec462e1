import numpy as np
import pytest
from scipy.special import log_expit

import fastapprox as fa


def bishop(z):
    return -0.5 * z**2 + log_expit(20 * z + 4)


def eight_schools():
    """Rubin's data, non-centred, with mu ~ N(0, 5²) and tau ~ half-Cauchy(5)."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(w):
        mu, tau, z = w[:, :1], w[:, 1:2], w[:, 2:]
        rows = -0.5 * ((y - mu - tau * z) / sigma) ** 2 - 0.5 * z**2 - np.log(2 * np.pi * sigma)
        prior = -(mu**2) / 50 - np.log1p((tau / 5) ** 2) + np.log(2 / (25 * np.pi))
        return rows.sum(axis=1) + prior[:, 0] - 0.5 * np.log(2 * np.pi)

    names = ["mu", "tau", *(f"z{i}" for i in range(8))]
    bounds = [(None, None), (0, None)] + [(None, None)] * 8
    return fa.Density(log_density, np.ones(10), bounds=bounds, names=names, vectorized=True)


def test_bishops_example():
    model = fa.Density(bishop, 0.0)
    laplace, vi = fa.laplace(model), fa.vi(model)
    assert laplace.mean[0] == pytest.approx(0.077480, abs=1e-6)
    assert laplace.sd[0] ** -2 == pytest.approx(2.543589, rel=1e-5)
    assert laplace.log_evidence == pytest.approx(0.445268, abs=1e-5)
    assert vi.mean[0] == pytest.approx(0.7071, abs=0.04 * 0.4937)
    assert vi.sd[0] == pytest.approx(0.4937, rel=0.04)
    assert vi.log_evidence == pytest.approx(0.2004, abs=4 * vi.log_evidence_se)


def test_eight_schools():
    model = eight_schools()
    laplace, vi = fa.laplace(model), fa.vi(model)
    assert laplace.mean[1] == pytest.approx(3.37, abs=0.01)
    assert laplace.log_evidence == pytest.approx(-37.08, abs=0.01)
    # posteriordb's reference draws have mu 4.41 ± 3.31 and log tau 0.81 ± 1.17.
    assert np.abs((vi.mean[:2] - [4.41, 0.81]) / [3.31, 1.17]).max() < 0.1
    assert vi.log_evidence == pytest.approx(-31.53, abs=0.04)
    verdict = fa.check(model, laplace)
    assert not verdict.reliable
    assert "fa.vi" in str(verdict)
    assert fa.check(model, vi).log_evidence == pytest.approx(-31.31, abs=0.08)
    found = fa.elbo(model, vi)
    assert found.value == pytest.approx(-31.53, abs=4 * found.se)
