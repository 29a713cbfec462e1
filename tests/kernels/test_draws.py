import numpy as np
import pytest
from scipy import sparse

from fastapprox.design.blocks import read_block
from fastapprox.kernels.draws import add_losses, add_sparse_losses
from fastapprox.kernels.link import NOTHING
from tests.kernels.naive import FAMILIES, HEIGHTS, WIDTHS, assert_filled, given, output, terms


def compare(family, n, d, k, dtype=np.float64, plain=False):
    rng = np.random.default_rng([n, d, k])
    X, centre = rng.normal(size=(n, d)).astype(dtype), rng.normal(size=d)
    W, y = rng.normal(size=(d + 1, k)) / np.sqrt(d + 1), rng.random(n)
    weights = np.ones(n) if plain else rng.integers(3, size=n)
    offset = np.zeros(n) if plain else rng.normal(size=n)
    design = np.c_[np.ones(n), X - centre]
    losses, slopes, _ = weights * terms(family, (design @ W).T + offset, y)
    vectors = [NOTHING] * 2 if plain else [given(weights), given(offset)]
    data = FAMILIES[family].handle, given(y), *vectors
    for gradient in (None, output(np.ones((d + 1, k)))):
        loss = output(np.ones(k))
        add_losses(given(X, dtype), given(centre), W[0], W[1:], data, loss, gradient)
        assert_filled(loss, 1 + losses.sum(1))
    assert_filled(gradient, 1 + (slopes @ design).T)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("plain", [True, False])
def test_any_number_of_rows(family, plain):
    for n in HEIGHTS:
        compare(family, n, 5, 11, plain=plain)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("k", [1, 8, 9, 23, 25, 64, 95, 96, 97, 200])
def test_any_number_of_columns_and_draws(k, dtype):
    for d in WIDTHS:
        compare("logistic", 131, d, k, dtype)


def test_a_row_of_weight_zero_may_overflow():
    X, y, weights = given([[1e4], [1.0]]), given([1.0, 1.0]), given([0.0, 1.0])
    data = FAMILIES["poisson"].handle, y, weights, NOTHING
    loss, gradient = np.zeros(8), np.zeros((2, 8))
    add_losses(X, given([0.0]), np.zeros(8), np.ones((1, 8)), data, loss, gradient)
    np.testing.assert_allclose([loss, *gradient], np.e - 1)


@pytest.mark.parametrize("k", [1, 16, 23, 96, 112, 200])
def test_sparse_rows(k):
    rng = np.random.default_rng(k)
    for n in HEIGHTS:
        X = rng.normal(size=(n, 9)) * (rng.random((n, 9)) < 0.3)
        W, y, weights, offset = (
            rng.normal(size=(10, k)),
            rng.random(n),
            rng.integers(3, size=n),
            rng.normal(size=n),
        )
        design, apart = np.c_[np.ones(n), X], np.array([2, 7])
        rest = read_block(sparse.csr_array(X * ~np.isin(np.arange(9), apart)))
        arrays = *rest.arrays, given(X[:, apart]), apart
        losses, slopes, _ = weights * terms("logistic", (design @ W).T + offset, y)
        data = FAMILIES["logistic"].handle, given(y), given(weights), given(offset)
        for gradient in (None, output(np.ones((10, k)))):
            loss = output(np.ones(k))
            add_sparse_losses(arrays, W[0], W[1:], data, loss, gradient)
            assert_filled(loss, 1 + losses.sum(1))
        assert_filled(gradient, 1 + (slopes @ design).T)
