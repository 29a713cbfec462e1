import numpy as np
import pytest

from fastapprox.kernels import dense, gram
from fastapprox.kernels.link import NOTHING, NOWHERE
from tests.kernels.naive import FAMILIES, HEIGHTS, WIDTHS, assert_filled, given, output, terms

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def cases(dtype, heights=HEIGHTS):
    """Rows and their centre, with the design that they stand for; one column has a vast mean."""
    rng = np.random.default_rng(0)
    for d in WIDTHS:
        centre = rng.normal(size=d) + 1.7e9 * (np.arange(d) == 2) * (dtype == np.float64)
        for n in heights:
            X = given(rng.normal(size=(n, d)) + centre, dtype)
            yield rng, (X, given(centre)), np.column_stack([np.ones(n), X - centre])


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradient(dtype, family):
    address = FAMILIES[family].handle
    for rng, rows, Z in cases(dtype, HEIGHTS if family == "logistic" else [9, 257]):
        n, p = Z.shape
        w, y, plain = rng.normal(0, p**-0.5, p), rng.random(n), rng.random() < 0.5
        weights, offset = (1, 0) if plain else (rng.integers(3, size=n), rng.normal(size=n))
        expected = weights * terms(family, Z @ w + offset, y)
        # Rows of no weight count for nothing, even where their loss overflows.
        vectors = (
            [NOTHING] * 2 if plain else [given(weights), given(offset + 1e200 * (weights == 0))]
        )
        for curvature in (NOWHERE, output(np.zeros(n))):
            gradient, point = output(np.ones(p)), (w[0], given(w[1:]), address)
            loss = dense.loss_gradient(*rows, *point, given(y), *vectors, gradient, curvature)
            assert loss == pytest.approx(expected[0].sum(), 1e-12)
            assert_filled(gradient, 1 + Z.T @ expected[1])
        assert_filled(curvature, expected[2])


def test_products_with_a_vector(dtype):
    for rng, rows, Z in cases(dtype):
        factors, w = (rng.normal(size=size) for size in Z.shape)
        forward, back = output(factors), output(w)
        dense.times(*rows, w[0], given(w[1:]), forward)
        assert_filled(forward, Z @ w)
        dense.transpose_times(*rows, given(factors), back)
        assert_filled(back, w + Z.T @ factors)


@pytest.mark.parametrize(("result", "tol"), [(np.float64, 1e-15), (np.float32, 1e-7)])
def test_design(dtype, result, tol):
    for rng, rows, Z in cases(dtype, [0, 1, 9]):
        factors, out = rng.normal(size=len(Z)), output(0 * Z, result)
        dense.design(*rows, NOTHING, out)
        assert_filled(out, Z, tol)
        dense.design(*rows, given(factors), out)
        assert_filled(out, Z * factors[:, None], tol)


def test_transpose(dtype):
    for _, (X, _), _ in cases(dtype, [2, 9]):
        out = output(np.zeros((len(X) - 1, X.shape[1])), dtype)
        dense.transpose(given(X.T, dtype).T[1:], out)
        assert_filled(out, X[1:], 0)


@pytest.mark.parametrize(("arithmetic", "tol"), [(np.float64, 1e-14), (np.float32, 1e-6)])
def test_gram(dtype, arithmetic, tol):
    for rng, rows, Z in cases(dtype, [0, 1, 7, 127, 128, 129, 300]):
        tau = rng.random(len(Z)) * rng.choice([0, 1e-40, 1, 1], len(Z))
        out = output(np.ones((Z.shape[1],) * 2))
        gram.add_gram(*rows, given(tau.repeat(2))[::2], out, arithmetic)  # as EP's sites lie
        assert_filled(out, 1 + np.tril((Z.T * tau) @ Z), tol)


def test_a_float32_gram_does_not_lose_accuracy_with_many_rows(dtype):
    X = given(np.random.default_rng(0).random((200_000, 3)), dtype)
    Z, out = np.column_stack([np.ones(len(X)), X]), output(np.zeros((4, 4)))
    gram.add_gram(X, given(np.zeros(3)), given(np.ones(len(X))), out, np.float32)
    assert_filled(out, np.tril(Z.T @ Z), 1e-8)
