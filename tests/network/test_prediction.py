import numpy as np
import pytest
from sklearn.datasets import load_digits, make_circles, make_moons
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import fastapprox as fa

METHODS = [fa.laplace, fa.vi]


@pytest.mark.parametrize(
    "make",
    [
        lambda n, seed: make_moons(n, noise=0.2, random_state=seed),
        lambda n, seed: make_circles(n, noise=0.15, factor=0.5, random_state=seed),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_curved_classes_are_learned_as_well_as_by_a_tuned_mlp(make):
    (X, y), (X_new, y_new) = make(300, 0), make(2000, 1)
    options = {"activation": "tanh", "solver": "lbfgs", "max_iter": 300, "random_state": 0}
    peers = [MLPClassifier((32,), alpha=a, **options).fit(X, y) for a in (0.01, 0.1, 1)]
    for method in METHODS:
        p = method(fa.Network(X, y)).predict(X_new)
        assert np.mean((p > 0.5) == y_new) > max(m.score(X_new, y_new) for m in peers) - 0.015
        assert (
            log_loss(y_new, p) < min(log_loss(y_new, m.predict_proba(X_new)) for m in peers) + 0.06
        )


def test_diagonal_laplace_does_not_shrink_to_a_straight_line():
    X, y = make_moons(1300, noise=0.2, random_state=0)
    post = fa.laplace(fa.Network(X[:300], y[:300]), covariance="diagonal")
    assert np.mean((post.predict(X[300:]) > 0.5) == y[300:]) > 0.94
    x = np.linspace(-2, 2, 80)
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(0).normal(size=80)
    post = fa.laplace(fa.Network(x, y, task="regression"), covariance="diagonal")
    assert np.std(post.predict(x) - np.sin(2 * x)) < 0.06


@pytest.mark.parametrize("method", METHODS)
def test_digits(method):
    X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), random_state=0)
    p = method(fa.Network(X, y)).predict(X_new)
    assert np.mean(p.argmax(axis=1) == y_new) > 0.95
    # These classes separate, and by the evidence alone Laplace's prior widens until this is 0.9.
    assert log_loss(y_new, p) < 0.4


def test_the_laplace_band_widens_away_from_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 80)
    post = fa.laplace(fa.Network(x, np.sin(2 * x) + 0.1 * rng.normal(size=80), task="regression"))
    near = np.linspace(-1.8, 1.8, 20)
    assert np.abs(post.predict(near) - np.sin(2 * near)).max() < 0.12
    assert (
        np.diff(post.predict_band([-5.0, 5.0])).min() > 3 * np.diff(post.predict_band(near)).max()
    )
    assert post._predictor.noise * post._predictor.y_scale == pytest.approx(0.1, rel=0.2)
