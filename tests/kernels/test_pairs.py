import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.pairs import at_pairs
from tests.kernels.naive import FAMILIES, HEIGHTS, WIDTHS, given, terms


def compare(family, X, mean, offsets, dtype=np.float64):
    """Errors must be small beside the changes that the offsets make, however small those are."""
    rng, n = np.random.default_rng(0), len(X)
    X, centre = X.astype(dtype), 0.1 * X[:1].sum(0)
    y, weights, shift = rng.random(n), np.arange(1, n + 1) % 3, rng.normal(size=n)
    design = np.c_[np.ones(n), X - centre]
    eta, moves = design @ mean + shift, (design @ offsets).T
    above, below = (weights * terms(family, eta + sign * moves, y) for sign in (1, -1))
    data = FAMILIES[family].handle, given(y), given(weights), given(shift)
    found = at_pairs(given(X, dtype), given(centre), mean, offsets, data, True)
    change = np.abs(above - below).sum(2).max(1)
    assert_allclose(found.losses, [above[0].sum(1), below[0].sum(1)], 1e-12, 2e-6 * change[0])
    size = 1e-5 * change[1] * np.abs(design).max(0, initial=0)
    odd, even = (above[1] - below[1]) / 2 @ design, (above[1] + below[1]).mean(0) / 2 @ design
    assert (np.abs(found.odd_gradients.T - odd) <= size).all()
    assert (np.abs(found.mean_gradient - even) <= size).all()
    assert_array_equal(
        at_pairs(given(X, dtype), given(centre), mean, offsets, data, False).losses, found.losses
    )


def problem(n, d, k, spread):
    rng = np.random.default_rng([n, d, k])
    W = rng.normal(size=(d + 1, k + 1)) / np.sqrt(d + 1)
    return rng.normal(size=(n, d)), W[:, 0], spread * W[:, 1:]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("spread", [1e-6, 0.02, 0.25, 2])
def test_near_and_far_from_the_mean(family, spread):
    for n in HEIGHTS:
        compare(family, *problem(n, 5, 11, spread))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("k", [1, 8, 25, 32, 96, 97, 200])
def test_any_number_of_columns_and_pairs(k, dtype):
    for d in WIDTHS:
        compare("logistic", *problem(131, d, k, 0.2), dtype)


def test_units_beyond_float32():
    X, mean, offsets = problem(200, 2, 8, 0.2)
    units = np.array([1, 1e60, 1e-60])
    compare("poisson", X * units[1:], mean / units, offsets / units[:, None])


def test_terms_that_cancel_are_multiplied_in_float64():
    X, mean, offsets = problem(200, 2, 8, 0.2)
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    compare("logistic", X, mean, offsets + 1e5 * np.outer([0, 1, -1], offsets[1]))


def test_overflow_is_an_infinite_loss_unless_the_weight_is_zero():
    X, y, offsets = given([[1e4], [1.0]]), given([1.0, 1.0]), np.array([[0.0], [1.0]])
    for weights, expected in ([0.0, 1.0], np.e - 1), ([1.0, 1.0], np.inf):
        data = FAMILIES["poisson"].handle, y, given(weights), NOTHING
        found = at_pairs(X, given([0.0]), np.zeros(2), offsets, data, True)
        assert found.losses[0, 0] == pytest.approx(expected)
