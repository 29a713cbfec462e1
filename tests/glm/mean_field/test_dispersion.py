"""A mean field learns a dispersion together with the prior's scale."""

import numpy as np
import pytest
from scipy import optimize, sparse

import fastapprox as fa
from fastapprox.glm.fitting.tails import Tails
from fastapprox.glm.mean_field import costs

pytestmark = pytest.mark.usefixtures("impatient")


def words(n, width, seed=0):
    """Common and rare words, and the linear predictor that they make."""
    rng = np.random.default_rng(seed)
    X = 1.0 * (rng.random((n, width)) < 0.6 / np.arange(1, width + 1) ** 0.6)
    return sparse.csr_array(X), X @ np.random.default_rng(1).normal(0, 0.2, width)


def exact_linear(X, y, units):
    """The mode of the scale and the noise sd, from the evidence in the rows' space."""
    scaled = (X - X.mean(0)) * units
    eigenvalues, axes = np.linalg.eigh(scaled @ scaled.T + 100 * y.var())
    squares = (axes.T @ (y - y.mean()))[:-1] ** 2  # the last axis is the intercept's

    def loss(logs):
        scale, noise = np.exp(logs)
        variances = scale**2 * eigenvalues[:-1] + noise**2
        return np.sum(np.log(variances) + squares / variances) / 2 - logs[1] + noise / y.std()

    return np.exp(optimize.minimize(loss, [-2.0, -1.0]).x)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("width", [300, 1500])
def test_linear_finds_the_exact_mode_and_calibrated_predictions(width, dense):
    X, eta = words(800, width)
    X = X.toarray()[:, :400] if dense else X
    y = 1e8 + eta + np.random.default_rng(2).normal(0, 0.4, 800)
    post = fa.fit(fa.Linear(X[:500], y[:500]))
    assert post.method == "vi"
    fitted = sparse.csr_array(X[:500]).toarray()
    scale, noise = exact_linear(fitted, y[:500], post.prior.sd / post.hyper.mode[0])
    assert post.hyper.mode[0] == pytest.approx(scale, rel=0.05)
    assert post.hyper.mode[1] == pytest.approx(noise, abs=post.hyper.sd[1])
    mean, sd = post.linear_predictor(X[500:])
    variances = sd**2 + post.hyper.mode[1] ** 2
    assert np.mean((y[500:] - mean) ** 2 / variances) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("family", [fa.Gamma, fa.NegativeBinomial])
def test_a_shape_is_near_that_of_full_vi(family, monkeypatch):
    X, eta = words(800, 200)
    eta *= 2
    rng = np.random.default_rng(2)
    y = rng.gamma(3, np.exp(eta + 2) / 3)
    y = y if family is fa.Gamma else rng.poisson(y)
    post = fa.fit(family(X, y))
    monkeypatch.undo()
    monkeypatch.setattr(costs, "is_slow", lambda *_: False)
    monkeypatch.setattr(Tails, "of", lambda _: None)  # for the same prior as the implicit form has
    exact = fa.vi(family(X.toarray(), y), covariance="full")
    assert post.hyper.mode[0] == pytest.approx(exact.hyper.mode[0], rel=0.05)
    assert post.hyper.mean[-1] == pytest.approx(exact.hyper.mean[-1], abs=exact.hyper.sd[-1] / 2)
    assert post.hyper.sd[-1] == pytest.approx(exact.hyper.sd[-1], rel=0.25)
    assert np.abs((post.mean - exact.mean) / exact.sd).max() < 0.2


def test_an_update_without_rows_goes_on_learning_the_noise(tmp_path):
    X, eta = words(900, 300)
    y = eta + np.random.default_rng(2).normal(0, 0.4, 900)
    first = fa.fit(fa.Linear(X[:450], y[:450]))
    whole = fa.fit(fa.Linear(X, y, prior=first.prior))
    first.save(tmp_path / "first.npz")
    post = fa.fit(fa.Linear(X[450:], y[450:], prior=fa.load(tmp_path / "first.npz")))
    assert post.hyper.sd[-1] < first.hyper.sd[-1]
    assert post.hyper.mean[-1] == pytest.approx(whole.hyper.mean[-1], abs=whole.hyper.sd[-1])
    assert np.abs((post.mean - whole.mean) / whole.sd).max() < 0.3


def test_an_exact_fit_is_refused():
    X, eta = words(400, 150)
    with pytest.raises(fa.FitError, match="predict y exactly"):
        fa.fit(fa.Linear(X.toarray(), eta))


@pytest.mark.parametrize("dense", [False, True])
def test_repeated_rows_of_wide_data_hold_the_noise_at_a_floor(dense):
    X, eta = words(150, 400)
    X = X.toarray() if dense else X
    twice = np.tile(np.arange(100), 2)
    post = fa.fit(fa.Linear(X[twice], eta[twice]))
    assert post.converged and "held at its floor" in str(post)
    mean, sd = post.linear_predictor(X[100:])
    assert 0.5 < np.std((mean - eta[100:]) / sd) < 1.3
    assert post.predict(X[:100]) == pytest.approx(eta[:100], abs=0.01)
