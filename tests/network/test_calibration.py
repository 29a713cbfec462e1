"""The default fit's intervals and probabilities, on new rows from a known truth."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import make_moons

import fastapprox as fa
from fastapprox.network.calibration import Forecast, left_out


def friedman(n, seed):
    """Ten inputs, of which five matter, and noise with an sd of 1."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, 10))
    a, b, c, d, e = X.T[:5]
    signal = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return X, signal + rng.normal(size=n)


def coverage(post, X, y):
    low, high = post.predict_interval(X).T
    return np.mean((low < y) & (y < high))


def regression(X, y, **options):
    return fa.Network(X, y, task="regression", **options)


def test_with_more_weights_than_rows_the_noise_is_not_fitted():
    post = fa.fit(regression(*friedman(200, 0), hidden=(50,)))
    assert (post.method, post.converged) == ("laplace", True)
    assert 0.92 < coverage(post, *friedman(2000, 1)) < 0.99
    assert 0.8 < post.hyper.mode[-1] < 1.6


def test_a_diagonal_is_calibrated_on_held_out_rows():
    post = fa.fit(regression(*friedman(400, 0), hidden=(8,)), covariance="diagonal")
    assert post.converged
    assert 0.9 < coverage(post, *friedman(2000, 1)) < 0.99


def test_pure_noise_is_taken_for_noise():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1100, 5))
    post = fa.fit(regression(X[:100], rng.normal(size=100)))
    assert post.hyper.mode[-1] == pytest.approx(1, rel=0.2)
    assert post.predict(X[100:]).std() < 0.3


def test_a_gap_in_two_columns_together_widens_the_band():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 300)
    X = np.c_[np.cos(angle), np.sin(angle)] * rng.uniform(2, 3, (300, 1))
    post = fa.fit(regression(X, np.sin(X[:, 0]) * np.cos(X[:, 1]) + 0.1 * rng.normal(size=300)))
    assert np.ptp(post.predict_band([[0.0, 0.0]])) > 3 * np.median(np.diff(post.predict_band(X)))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_one_row_of_an_update_hardly_moves_the_noise(covariance):
    x = np.linspace(-2, 2, 80)
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(0).normal(size=80)
    post = fa.fit(regression(x, y, hidden=(6,)), covariance=covariance)
    later = fa.fit(
        regression([0.5], post.predict([0.5]), hidden=(6,), prior=post), covariance=covariance
    )
    assert later.hyper.mode[-1] == pytest.approx(post.hyper.mode[-1], rel=0.1)


def test_fit_keeps_to_laplace_when_that_stops_short(monkeypatch):
    monkeypatch.setattr("fastapprox.network.laplace._MAX_ROUNDS", 1)
    with pytest.warns(fa.ConvergenceWarning):
        assert fa.fit(regression(*friedman(40, 0), hidden=(3,))).method == "laplace"


def test_leaving_a_row_out_is_refitting_the_linearised_network():
    model = regression(*friedman(30, 0), hidden=(3,), prior=fa.Normal(0, 0.5), noise_sd=2.0)
    post = fa.laplace(model, tol=1e-5)
    objective = model._objective
    net = objective.net
    steps = 1e-5 * np.eye(post.dim)
    above, below = (net.forward(post.mean + h, objective.X)[1][..., 0] for h in (steps, -steps))
    J = (above - below).T / 2e-5
    seen = Forecast(objective.y, *net.moments(post.mean, post._form, objective.X))
    found = left_out(objective, seen)

    offset = seen.mean[:, 0] - J @ post.mean
    for row in range(30):
        others = np.delete(J, row, 0) / objective.noise
        targets = np.delete(objective.y[:, 0] - offset, row) / objective.noise
        cov = np.linalg.inv(others.T @ others + np.diag(objective.precisions))
        mean = offset[row] + J[row] @ cov @ others.T @ targets
        assert found.mean[row, 0] == pytest.approx(mean, abs=1e-3)
        assert found.covariance[row, 0, 0] == pytest.approx(J[row] @ cov @ J[row], rel=1e-3)


def test_shrunk_logits_are_drawn_saved_and_updated_and_stay_wide_far_away(tmp_path):
    X, y = make_moons(300, noise=0.2, random_state=0)
    post = fa.fit(fa.Network(X, y))
    plain = replace(post._predictor, shrinkage=None)
    X_new, y_new = make_moons(2000, noise=0.2, random_state=1)

    def log_loss(p):
        return -np.log(np.where(y_new, p, 1 - p)).mean()

    assert log_loss(post.predict(X_new)) < log_loss(plain.predict(post, X_new, None, ""))
    rows = np.array([X[0], X[1], [8, 8], [-8, 8], [8, -8], [-8, -8]])
    kept = post.linear_predictor(rows)[1] / plain.linear_predictor(post, rows, None, "")[1]
    assert kept[:2].max() < 0.8
    assert kept[2:].max() > kept[:2].max() + 0.1
    assert_allclose(post.simulate(rows, 20_000, seed=0).mean(0), post.predict(rows), atol=0.015)

    post.save(tmp_path / "net.npz")
    assert_allclose(fa.load(tmp_path / "net.npz").predict(rows), post.predict(rows))
    later = fa.fit(fa.Network(X_new[:5], y_new[:5], prior=post))
    assert later._predictor.shrinkage == pytest.approx(post._predictor.shrinkage, rel=0.3)


def test_an_update_predicts_as_its_own_method_does():
    x = np.linspace(-1, 1, 30)
    first = fa.vi(regression(x, x**2, hidden=(2,)))
    second = fa.laplace(regression(x, x**2, hidden=(2,), prior=first))
    second.predict_interval([9.0])  # without VI's warning
    assert not fa.vi(regression(x, x**2, hidden=(2,), prior=second))._predictor.linearised
