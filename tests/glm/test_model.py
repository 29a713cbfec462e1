"""A regression's loss, and the priors in it."""

import warnings

import numpy as np
import pytest
from scipy import optimize, sparse

import fastapprox as fa
from fastapprox.glm.fitting.inflation import Inflation
from tests.oracles import Oracle, simulate


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("family", ["Logistic", "Probit", "Poisson", "Softmax"])
def test_loss_methods(family, store):
    X, y = simulate(family, 70, 4)
    model, oracle = getattr(fa, family)(store(X), y, prior=fa.Normal(0, 2)), Oracle(family, X, y, 2)
    w, v = np.random.default_rng(0).normal(0, 0.5, (2, model.dim))
    back = np.linalg.inv(oracle.shear)
    loss, gradient, hessian = oracle.derivatives(back @ w)
    gradient, hessian = back.T @ gradient, back.T @ hessian @ back
    assert model.loss(w) == pytest.approx(loss) == model.loss_and_gradient(w)[0]
    np.testing.assert_allclose(model.loss_gradient(w), gradient, rtol=1e-9)
    np.testing.assert_allclose(model.loss_hessian(w), hessian, rtol=1e-9)
    np.testing.assert_allclose(model.loss_hessian_vector(w, v), hessian @ v, rtol=1e-9)
    found = optimize.minimize(
        model.loss_and_gradient,
        0 * w,
        jac=True,
        hessp=model.loss_hessian_vector,
        method="trust-ncg",
    )
    np.testing.assert_allclose(fa.laplace(model).mean, found.x, atol=1e-3)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_each_kind_of_column_has_its_scale(store):
    rows = np.arange(100)
    X = np.c_[rows, 3 + 4 * (rows < 5), (rows < 2) * (rows + 3), 0 * rows]
    model = fa.Logistic(store(X), rows % 2, prior=fa.Normal(1, 2, autoscale=True))
    scales = np.array([rows.std(), 2, np.sqrt(12.5) / 2, 1])
    prior = fa.laplace(model).prior
    np.testing.assert_allclose([prior.mean, prior.sd], [1 / scales, 2 / scales])


@pytest.mark.parametrize(
    ("family", "n", "d", "sd"),
    [
        ("Logistic", 40, 4, 2.5),
        ("Logistic", 30, 20, 10 / 20**0.5),
        ("Poisson", 200, 4, 2.5),
        ("Poisson", 16, 16, 0.25),
    ],
)
def test_the_default_prior_narrows_with_many_columns(family, n, d, sd, monkeypatch):
    monkeypatch.setattr(Inflation, "of", lambda _: None)  # which narrows it more
    X, y = simulate(family, n, d)
    np.testing.assert_allclose(fa.laplace(getattr(fa, family)(X, y)).prior.sd, sd / X.std(0))


def test_a_flat_part_adds_nothing_and_leaves_no_evidence():
    X, y = simulate("Logistic", 50, 2)
    assert fa.Logistic(X, y, prior=fa.Flat()).loss(np.zeros(3)) == pytest.approx(50 * np.log(2))
    assert np.isnan(fa.vi(fa.Logistic(X, y, intercept_prior=fa.Flat())).log_evidence)


def test_a_constant_column_warns_beside_an_intercept_but_not_in_an_update():
    X, y = simulate("Logistic", 50, 2)
    X[:, 1] = 7
    with pytest.warns(UserWarning, match="constant columns.*x1"):
        post = fa.laplace(fa.Logistic(X, y))
    with warnings.catch_warnings(action="error"):
        fa.Logistic(X, y, prior=post), fa.Logistic(X, y, intercept=False)


@pytest.mark.parametrize("shape", [(100, 3), (20, 50)])
def test_renaming_classes_changes_no_prediction(shape):
    X, y = simulate("Softmax", *shape)
    first, second = (fa.laplace(fa.Softmax(X, y, classes=c)) for c in ([0, 1, 2], [2, 0, 1]))
    np.testing.assert_allclose(first.predict(X)[:, [2, 0, 1]], second.predict(X), atol=1e-3)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_a_softmax_of_two_classes_is_logistic(method):
    X, y = simulate("Logistic", 100, 3)
    post, expected = method(fa.Softmax(X, y)), method(fa.Logistic(X, y))
    np.testing.assert_allclose(post.cov, expected.cov)
    np.testing.assert_allclose(post.predict(X)[:, 1], expected.predict(X))
