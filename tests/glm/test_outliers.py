"""A code for a missing value, left in a column, is no separation."""

import warnings

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

import fastapprox as fa


def coded(family, n, code, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    eta = X @ np.random.default_rng(seed + 99).normal(0, 0.3, 4)
    y = rng.poisson(np.exp(eta)) if family is fa.Poisson else rng.random(n) < expit(eta)
    for j in range(4):
        X[rng.integers(n), j] = code
    return X, y


@pytest.mark.parametrize(
    ("family", "n", "code", "seed", "store"),
    [
        (fa.Poisson, 150_000, 9999, 15, np.asarray),  # a sample's start puts a row at exp(300)
        (fa.Poisson, 150_000, 9999, 0, np.asarray),
        (fa.Poisson, 30_000, 9999, 1, sparse.csr_array),
        (fa.Poisson, 150_000, 1e9, 0, np.asarray),  # a row runs off for 30 steps
        (fa.Poisson, 300, 1e9, 19, np.asarray),  # the column's mean is far from all but one row
        (fa.Poisson, 300, 1e9, 4, np.asarray),
        (fa.Logistic, 300, -1e9, 2, np.asarray),
        (fa.Logistic, 300, 1e9, 1, sparse.csr_array),
    ],
)
def test_a_flat_prior_gives_the_finite_fit(family, n, code, seed, store):
    X, y = coded(family, n, code, seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Laplace's approximation is biased")
        post = fa.laplace(family(store(X), y, prior=fa.Flat()), tol=1e-5)
    Z = np.column_stack([np.ones(n), X])
    mean = np.exp(Z @ post.mean) if family is fa.Poisson else expit(Z @ post.mean)
    curvature = mean if family is fa.Poisson else mean * (1 - mean)
    covariance = np.linalg.inv(Z.T * curvature @ Z)
    assert post.converged
    np.testing.assert_allclose(covariance @ (Z.T @ (mean - y)) / post.sd, 0, atol=1e-3)
    np.testing.assert_allclose(post.sd, np.sqrt(covariance.diagonal()), 1e-2)
