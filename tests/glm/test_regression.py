"""Every model, method, form and storage in memory, against the NumPy oracles."""

from functools import cache

import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from tests import real
from tests.oracles import Oracle, assert_close, by_quadrature, simulate

FAMILIES = ["Logistic", "Probit", "Poisson", "Softmax"]
SHAPES = {"tall": (200, 5, 1.0), "wide": (20, 45, 0.3)}


@cache
def answer(family, method, diagonal, shape):
    n, d, sd = SHAPES[shape]
    oracle = Oracle(family, *simulate(family, n, d), sd)
    return oracle.ep() if method == "ep" else getattr(oracle, method)(diagonal)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("covariance", ["full", "diagonal", "implicit"])
@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_cell_is_right_or_names_an_alternative(family, method, covariance, shape, storage):
    n, d, sd = SHAPES[shape]
    X, y = simulate(family, n, d)
    model = getattr(fa, family)(storage(X), y, prior=fa.Normal(0, sd))
    sampled = (family, method) == ("Softmax", "vi")
    if (method == "ep" and (family == "Softmax" or covariance != "full")) or (
        sampled and covariance == "implicit"
    ):
        with pytest.raises(ValueError, match=r"Use (fa\.|covariance=)"):
            getattr(fa, method)(model, covariance=covariance)
        return
    post = getattr(fa, method)(model, covariance=covariance)
    assert post.converged and (post.method, post.covariance) == (method, covariance)
    if sampled:  # At the optimum, the gradient in the mean vanishes.
        result = fa.elbo(model, post, draws=10_000, gradient=True)
        assert np.abs(post.cov @ result.grad_mean / post.sd).max() < 0.15
        assert abs(result.value - post.log_evidence) < 4 * np.hypot(result.se, post.log_evidence_se)
        return
    expected = answer(family, method, covariance == "diagonal", shape)
    if covariance != "implicit":
        assert_close(post, expected)
        np.testing.assert_allclose(
            post.cov / np.outer(post.sd, post.sd),
            expected.cov / np.outer(expected.sd, expected.sd),
            atol=2e-3,
        )
        return
    tol = 1e-3 if method == "laplace" else 0.05
    assert np.abs((post.mean - expected.mean) / expected.sd).max() < tol
    assert np.all(np.abs(post.sd - expected.sd) < 4 * post.sd_se + tol * expected.sd)
    assert abs(post.log_evidence - expected.log_evidence) < 4 * post.log_evidence_se + 0.005


@pytest.mark.parametrize(
    ("extra", "tau", "published"),
    [([], 0.01, -257.26), (["age"], 0.01, -259.89), ([], 1, -247.33), (["age"], 1, -247.59)],
)
def test_pima_laplace_evidences(extra, tau, published):
    post = fa.laplace(real.pima(real.PIMA_M1 + extra, tau))
    assert post.log_evidence == pytest.approx(published, abs=0.015)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_ep_is_near_the_exact_posterior(family):
    X, y = simulate(family, 30, 1, signal=6)
    post = fa.ep(getattr(fa, family)(X, y, prior=fa.Normal(0, 2)))
    exact = by_quadrature(Oracle(family, X, y, 2.0))
    assert np.abs((post.mean - exact.mean) / exact.sd).max() < 0.01
    assert_close(post, exact, 0.08, 0.05)


@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
@pytest.mark.parametrize("family", FAMILIES[:3])
def test_offset(family, method):
    X, y = simulate(family, 100, 3)
    offset = np.random.default_rng(1).normal(1, 0.5, 100)
    post = getattr(fa, method)(getattr(fa, family)(X, y, prior=fa.Normal(), offset=offset))
    assert_close(post, getattr(Oracle(family, X, y, offset=offset), method)())


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("n", "d"), [(60_000, 30), (9_000, 450)])
def test_the_large_data_path(n, d, dtype):
    """A sample steers, several threads share the rows, and the Gram matrix may be float32."""
    X, y = simulate("Logistic", n, d, correlation=0.9)
    X = X.astype(dtype)
    post = fa.laplace(fa.Logistic(X, y, prior=fa.Normal()))
    oracle = Oracle("Logistic", X.astype(float), y)
    loss, gradient, hessian = oracle.derivatives(np.linalg.solve(oracle.shear, post.mean))
    cov = np.linalg.inv(hessian)
    assert gradient @ cov @ gradient < 1e-6
    np.testing.assert_allclose(post.sd**2, np.diag(oracle.shear @ cov @ oracle.shear.T), rtol=2e-3)
    evidence = np.linalg.slogdet(2 * np.pi * cov)[1] / 2 - loss
    assert post.log_evidence == pytest.approx(evidence, abs=0.02)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_a_tight_tolerance_is_met_and_bits_repeat(method):
    X, y = simulate("Logistic", 200, 5)
    model = fa.Logistic(X, y, prior=fa.Normal())
    post = method(model, tol=1e-7)
    assert_close(post, answer("Logistic", method.__name__, False, "tall"), 2e-6, 1e-5)
    assert np.array_equal(post.cov, method(model, tol=1e-7).cov)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance": "dense"}, "covariance"),
        ({"tol": 0}, "tol"),
        ({"max_iter": 0}, "max_iter"),
        ({"start": [0.0]}, "start"),
        ({"threads": 0}, "threads"),
        ({"seed": "a"}, "seed"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fa.laplace(fa.Logistic(*simulate("Logistic", 30, 2)), **arguments)
