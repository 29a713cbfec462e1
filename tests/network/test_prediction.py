import re
import warnings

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


@pytest.mark.parametrize("seed", [1, 2])
def test_diagonal_laplace_converges_in_few_rounds(seed):
    """Steered by the prior alone, it could crawl for hundreds."""
    x = np.linspace(-2, 2, 80)
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(seed).normal(size=80)
    model = fa.Network(x, y, task="regression")
    assert fa.laplace(model, covariance="diagonal", max_iter=60).converged


def test_diagonal_laplace_does_not_shrink_to_a_straight_line():
    X, y = make_moons(1300, noise=0.2, random_state=0)
    post = fa.laplace(fa.Network(X[:300], y[:300]), covariance="diagonal")
    assert np.mean((post.predict(X[300:]) > 0.5) == y[300:]) > 0.94
    x = np.linspace(-2, 2, 80)
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(0).normal(size=80)
    post = fa.laplace(fa.Network(x, y, task="regression"), covariance="diagonal")
    assert np.std(post.predict(x) - np.sin(2 * x)) < 0.06


@pytest.mark.parametrize(("method", "most"), [(fa.laplace, 0.16), (fa.vi, 0.4)])
def test_digits(method, most):
    X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), random_state=0)
    p = method(fa.Network(X, y)).predict(X_new)
    assert np.mean(p.argmax(axis=1) == y_new) > 0.95
    # These classes separate, and with the mode's own sds Laplace's loss is 0.3 or more.
    assert log_loss(y_new, p) < most


def test_the_laplace_band_widens_away_from_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 80)
    post = fa.laplace(fa.Network(x, np.sin(2 * x) + 0.1 * rng.normal(size=80), task="regression"))
    near = np.linspace(-1.8, 1.8, 20)
    assert np.abs(post.predict(near) - np.sin(2 * near)).max() < 0.12
    assert (
        np.diff(post.predict_band([-5.0, 5.0])).min() > 3 * np.diff(post.predict_band(near)).max()
    )
    assert post.hyper.mode[-1] == pytest.approx(0.1, rel=0.2)


def test_in_a_gap_laplaces_band_widens_and_vi_says_that_its_own_does_not(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 120) * rng.choice([-1, 1], 120)
    model = fa.Network(x, np.sin(2 * x) + 0.1 * rng.normal(size=120), task="regression")
    laplace, vi, gap = fa.laplace(model), fa.vi(model), np.array([-0.3, 0.0, 0.3])
    with warnings.catch_warnings(action="error"):
        low, high = laplace.predict_band(gap).T
        vi.predict_band(x)
    assert ((low < np.sin(2 * gap)) & (np.sin(2 * gap) < high)).all()
    assert (high - low).min() > 3 * np.median(np.diff(laplace.predict_band(x)))

    assert re.search("gap.*cannot be trusted.*fa.laplace", " ".join(str(vi).split()))
    vi.save(tmp_path / "vi.npz")
    for post in (vi, fa.load(tmp_path / "vi.npz")):
        with pytest.warns(UserWarning, match="3 of these rows, first row 1.*fa.laplace"):
            post.predict_band([2.0, 0.0, -5.0, 5.0])


@pytest.mark.parametrize("method", METHODS)
def test_the_learned_sds_are_hyperparameters(method):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 2000)
    y = 100 * np.tanh(2 * x) + 30 * rng.normal(size=len(x))
    post = method(fa.Network(x, y, hidden=(4,), task="regression"))
    assert post.hyper.names == ["sd(W1)", "sd(W2)", "noise_sd"]
    assert post.hyper.mode[2] == pytest.approx(30, rel=0.05)
    np.testing.assert_allclose(post.hyper.mode[:2], post.prior.sd[[0, -1]])
    known = {"hidden": (4,), "task": "regression", "prior": post.prior}
    assert method(fa.Network(x[:50], y[:50], **known)).hyper.names == ["noise_sd"]
    assert not method(fa.Network(x[:50], y[:50], noise_sd=30, **known)).hyper.names
