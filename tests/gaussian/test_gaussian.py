"""Every form of covariance behaves as the multivariate normal that it stands for."""

import pickle

import numpy as np
import pytest
from scipy import sparse, stats

import fastapprox as fa
from tests.oracles import Oracle, simulate

COV = np.array([[4.0, 1, 0], [1, 2, -0.5], [0, -0.5, 1]])


def fitted(family, shape, covariance, store=np.asarray):
    X, y = simulate(family, *shape)
    model = getattr(fa, family)(store(X), y, prior=fa.Normal())
    post = fa.laplace(model, covariance=covariance, tol=1e-8)
    return post, Oracle(family, X, y).laplace(covariance == "diagonal").cov


FORMS = {
    "cov": lambda: (fa.Gaussian([1, 2, 3], cov=COV), COV),
    "factor": lambda: (fa.Gaussian([1, 2, 3], scale=np.linalg.cholesky(COV)), COV),
    "sds": lambda: (fa.Gaussian([1, 2, 3], scale=[1, 2, 3]), np.diag([1.0, 4, 9])),
    "full": lambda: fitted("Logistic", (50, 3), "full"),
    "diagonal": lambda: fitted("Logistic", (50, 3), "diagonal"),
    "implicit": lambda: fitted("Logistic", (50, 3), "implicit"),
    "wide": lambda: fitted("Logistic", (10, 20), "full"),
    "wide, sparse": lambda: fitted("Logistic", (10, 20), "full", sparse.csr_array),
    "wide softmax": lambda: fitted("Softmax", (10, 20), "full"),
}


@pytest.mark.parametrize("form", FORMS)
def test_against_scipy(form):
    q, cov = FORMS[form]()
    q, normal = pickle.loads(pickle.dumps(q)), stats.multivariate_normal(q.mean, cov)
    slack = 4 * getattr(q, "log_evidence_se", 0) + 1e-5
    scale = q.scale if q.scale.ndim == 2 else np.diag(q.scale)
    np.testing.assert_allclose([q.cov, scale @ scale.T], [cov, cov], atol=1e-5)
    assert not np.triu(scale, 1).any()
    assert q.entropy() == pytest.approx(normal.entropy(), abs=slack)
    np.testing.assert_allclose(q.interval(0.8).T, stats.norm(q.mean, q.sd).interval(0.8))

    draws = q.sample(4000, seed=0)
    np.testing.assert_allclose(q.logpdf(draws[:9]), normal.logpdf(draws[:9]), atol=slack)
    white = np.linalg.solve(scale, (draws - q.mean).T)
    assert np.abs(white.mean(1)).max() < 0.07 and np.abs(np.cov(white) - np.eye(q.dim)).max() < 0.1
    assert np.array_equal(draws, q.sample(4000, seed=np.random.default_rng(0)))

    matrix = np.random.default_rng(0).normal(size=(2, q.dim))
    np.testing.assert_allclose(q.contrast(matrix).mean, matrix @ q.mean)
    np.testing.assert_allclose(q.contrast(matrix).cov, matrix @ cov @ matrix.T, atol=1e-4)
    np.testing.assert_allclose(q.marginal([2, 0]).cov, cov[np.ix_([2, 0], [2, 0])], atol=1e-5)


def test_it_is_immutable():
    mean = np.zeros(3)
    q = fa.Gaussian(mean, cov=COV)
    mean += 1
    assert not q.mean.any()
    with pytest.raises(AttributeError):
        q.mean = mean
    with pytest.raises(ValueError, match="read-only"):
        q.cov[0, 0] = 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"cov": COV, "scale": 1}, "exactly one"),
        ({"cov": -COV}, "positive definite"),
        ({"cov": np.tril(COV)}, "symmetric"),
        ({"scale": COV}, "lower-triangular"),
        ({"scale": [1, 0, 1]}, "position 1"),
        ({"scale": [1, 1]}, "shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fa.Gaussian(np.zeros(3), **arguments)
