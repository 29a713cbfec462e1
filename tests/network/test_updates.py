"""Updates by Laplace's method, which keep to the network linearised at the first fit's mode."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.datasets import load_iris

import fastapprox as fa
from tests.network.test_calibration import regression
from tests.network.test_oracle import NOISE, Small, differences


def sine(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, n)
    return x, np.sin(2 * x) + 0.1 * rng.normal(size=n)


@pytest.fixture(scope="module")
def curve():
    return fa.fit(regression(*sine(200, 0), hidden=(16,)))


def test_batches_equal_one_regression_on_the_first_fits_jacobian():
    small = Small("real", n=160)
    first = fa.laplace(small.model, tol=1e-5)
    y = small.y + np.random.default_rng(1).normal(0, 2, len(small.y))
    post = first
    for rows in np.array_split(np.arange(len(y)), 4):
        batch = regression(small.X[rows], y[rows], hidden=(3, 2), prior=post)
        post = fa.laplace(batch, tol=1e-5)

    J = differences(small.outputs, first.mean)[..., 0].T
    fitted = small.outputs(first.mean)[:, 0]
    cov = np.linalg.inv(np.linalg.inv(first.cov) + J.T @ J / NOISE**2)
    move = cov @ J.T @ (y - fitted) / NOISE**2
    assert_allclose(post.mean, first.mean + move, atol=1e-4)
    mean, sd = post.linear_predictor(small.X)
    assert_allclose(mean, fitted + J @ move, atol=1e-4)
    assert_allclose(sd**2, np.diag(J @ cov @ J.T), rtol=1e-4)


def test_small_batches_do_not_spoil_a_curve(curve):
    post = curve
    for seed in range(1, 21):
        post = fa.fit(regression(*sine(10, seed), hidden=(16,), prior=post))
    grid = np.linspace(-3, 3, 200)
    before, after = (np.std(each.predict(grid) - np.sin(2 * grid)) for each in (curve, post))
    assert after < before
    assert post.hyper.mode[-1] == pytest.approx(0.1, rel=0.15)


def test_small_batches_keep_the_rate_of_a_rare_event():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    risk = expit(-4.5 + X[:, 0] + X[:, 1] * X[:, 2] / 2)
    y = rng.random(3000) < risk
    post = fa.fit(fa.Network(X[:1500], y[:1500]))
    for rows in np.array_split(np.arange(1500, 3000), 30):
        post = fa.fit(fa.Network(X[rows], y[rows], prior=post))
    assert post.predict(X).mean() == pytest.approx(risk.mean(), rel=0.3)


def test_hidden_units_are_not_fixed_by_the_first_few_rows():
    post = first = fa.fit(regression(*sine(20, 0), hidden=(4,)))
    anchors = []
    for seed in range(1, 11):
        post = fa.fit(regression(*sine(20, seed), hidden=(4,), prior=post))
        anchors.append(post._predictor.anchor)
    assert not np.allclose(anchors[0], first.mean)
    assert_allclose(anchors[-1], anchors[-3])


def test_a_chain_may_start_without_one_of_its_classes():
    X, y = load_iris(return_X_y=True)
    first = fa.fit(fa.Network(X[30:70], y[30:70], hidden=(4,), classes=[2, 1, 0]))
    post = fa.fit(fa.Network(X, y, hidden=(4,), prior=first))
    assert np.mean(post.classes[post.predict(X).argmax(axis=1)] == y) > 0.9
    assert post.classes.tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="classes of prior are 2, 1, 0"):
        fa.Network(X, y, hidden=(4,), prior=first, classes=[0, 1, 2])
    with pytest.raises(ValueError, match="classes does not apply"):
        regression(X, y, classes=[0, 1, 2])


def test_forgetting_widens_the_band_about_the_same_curve(curve):
    grid = np.linspace(-3, 3, 50)
    lighter = curve.forget(0.3)
    mean, sd = curve.linear_predictor(grid)
    assert np.abs(lighter.predict(grid) - mean).max() < 0.1
    assert np.median(lighter.linear_predictor(grid)[1] / sd) == pytest.approx(0.3**-0.5, rel=0.1)


def test_a_saved_update_predicts_and_goes_on_as_before(curve, tmp_path):
    post = fa.fit(regression(*sine(50, 1), hidden=(16,), prior=curve)).forget(0.9)
    post.save(tmp_path / "net.npz")
    loaded = fa.load(tmp_path / "net.npz")
    grid = np.linspace(-4, 4, 20)
    assert_allclose(loaded.predict_interval(grid), post.predict_interval(grid))
    one, other = (fa.fit(regression(*sine(9, 2), hidden=(16,), prior=p)) for p in (loaded, post))
    assert_allclose(one.predict_interval(grid), other.predict_interval(grid), atol=1e-3)


def test_a_batch_that_outnumbers_the_earlier_rows_shapes_the_hidden_units():
    x, y = sine(400, 0)
    middle = np.abs(x) < 0.5
    first = fa.fit(regression(x[middle], y[middle], hidden=(16,)))
    post = fa.fit(regression(x[~middle], y[~middle], hidden=(16,), prior=first))
    grid = np.linspace(-3, 3, 200)
    assert np.std(post.predict(grid) - np.sin(2 * grid)) < 0.1


def test_vi_goes_on_with_the_network_itself(curve):
    post = fa.vi(regression(*sine(100, 1), hidden=(16,), prior=curve))
    assert (post._predictor.anchor, post._predictor.seen_rows) == (None, 0)
    grid = np.linspace(-3, 3, 200)
    assert np.std(post.predict(grid) - np.sin(2 * grid)) < 0.1


@pytest.mark.parametrize(
    ("x_shift", "y_shift", "y_factor", "name"), [(0, 10, 1, "y"), (0, 0, 30, "y"), (10, 0, 1, "X")]
)
def test_a_drift_that_fixed_units_cannot_follow_is_refused(curve, x_shift, y_shift, y_factor, name):
    """Such chains ended with ten times the error of one fit, and bands that covered 5 to 65%."""
    x, y = sine(50, 1)
    with pytest.raises(ValueError, match=f"{name} is over 3 sds"):
        regression(x + x_shift, y * y_factor + y_shift, hidden=(16,), prior=curve.forget(0.9))


def test_a_batch_of_one_rare_level_is_no_drift():
    x, y = sine(200, 0)
    X = np.column_stack([x, 1 + (np.arange(200) < 10)])
    first = fa.fit(regression(X, y, hidden=(4,)))
    assert fa.fit(regression(X[:10], y[:10], hidden=(4,), prior=first)).converged
