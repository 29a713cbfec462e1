import numpy as np
import pytest

import fastapprox as fa


@pytest.mark.parametrize("given", ["nothing", "grad", "hess", "both"])
@pytest.mark.parametrize("rho", [0.5, 1 - 1e-8])
def test_laplace_recovers_a_gaussian_and_its_log_z(given, rho):
    sd, mean = np.array([1e-3, 1.0, 50.0]), np.array([0.01, -4.0, 300.0])
    cov = (rho + (1 - rho) * np.eye(3)) * sd * sd[:, None]
    white = np.linalg.inv(np.linalg.cholesky(cov))
    model = fa.Density(
        lambda w, c: c - 0.5 * np.sum((white @ (w - mean)) ** 2),
        np.zeros(3),
        grad=(lambda w, c: white.T @ (white @ (mean - w))) if given in ("grad", "both") else None,
        hess=(lambda w, c: -white.T @ white) if given in ("hess", "both") else None,
        args=(7.0,),
    )
    post = fa.laplace(model)
    assert np.abs((post.mean - mean) / sd).max() < 1e-4
    np.testing.assert_allclose(post.cov, cov, rtol=1e-4)
    log_z = 7 + 0.5 * np.linalg.slogdet(2 * np.pi * cov)[1]
    assert post.log_evidence == pytest.approx(log_z, abs=1e-4)


@pytest.mark.parametrize("start", [[1e-6, 1e6], [3e-5, 1e4], [1.0, 1.0]])
@pytest.mark.parametrize("constant", [0.0, 1e7])
def test_parameters_of_very_different_size(start, constant):
    units = np.array([1e-6, 1e6])
    model = fa.Density(lambda w: constant + np.sum(9 * np.log(w / units) - 3 * w / units), start)
    post = fa.laplace(model)
    np.testing.assert_allclose(post.mean, 3 * units, rtol=1e-4)
    np.testing.assert_allclose(post.sd, units, rtol=1e-3)


def test_a_narrow_peak_far_from_zero():
    post = fa.laplace(fa.Density(lambda w: -np.log(np.cosh(w[0] - 1.7e9)), 1.7e9 + 5))
    assert post.mean[0] == pytest.approx(1.7e9, abs=1e-3)
    assert post.sd[0] == pytest.approx(1, rel=1e-3)


def two_modes(w):
    return np.logaddexp(-0.5 * (w[0] - 3) ** 2, -0.5 * (w[0] + 3) ** 2)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_start_selects_the_mode(method):
    for start, mode in [(-1.0, -3), (0.5, 3), (40.0, 3)]:
        assert method(fa.Density(two_modes, start)).mean[0] == pytest.approx(mode, abs=0.05)
    assert method(fa.Density(two_modes, 1.0), start=[-2.0]).mean[0] < 0


def test_a_start_midway_finds_a_mode_and_says_there_may_be_others():
    post = fa.laplace(fa.Density(two_modes, 0.0))
    assert abs(post.mean[0]) == pytest.approx(3, abs=1e-3)
    assert post.sd[0] == pytest.approx(1, abs=1e-3)
    assert "other modes" in " ".join(str(post).split())


@pytest.mark.parametrize("dim", [3, 600])
def test_diagonal_laplace(dim):
    a = np.linspace(2, 50, dim)
    model = fa.Density(
        lambda w: a @ w - np.exp(w).sum(), np.zeros(dim), grad=lambda w: a - np.exp(w)
    )
    post = fa.laplace(model, covariance="diagonal")
    np.testing.assert_allclose(post.mean, np.log(a), atol=1e-4)
    np.testing.assert_allclose(post.sd, a**-0.5, rtol=1e-4)
