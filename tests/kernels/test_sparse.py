import numpy as np
import pytest

from fastapprox.kernels import sparse
from fastapprox.kernels.link import NOTHING, NOWHERE
from fastapprox.kernels.runtime.jit import frozen
from tests.kernels.naive import FAMILIES, HEIGHTS, assert_filled, csr, given, output, terms


def cases(heights=HEIGHTS):
    """Rows from empty to full, which begin part of the way into their arrays, and their design."""
    rng = np.random.default_rng(0)
    for d in (0, 1, 2, 7, 8, 9, 17, 60):
        for n in heights:
            X = rng.normal(size=(n + 2, d)) * (
                rng.random((n + 2, d)) < rng.normal(0.4, 0.5, (n + 2, 1))
            )
            starts, columns, values = csr(X)
            yield rng, (frozen(starts[2:]), columns, values), np.column_stack([np.ones(n), X[2:]])
    for n in heights:  # rows of one length, as factors give, and one that breaks the run
        X = np.eye(9)[rng.integers(9, size=(n, 3))].reshape(n, 27) * rng.normal(size=(n, 1))
        X[256:257, :9] = 0
        yield rng, csr(X), np.column_stack([np.ones(n), X])


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradient(family):
    address = FAMILIES[family].handle
    for rng, rows, Z in cases():
        n, p = Z.shape
        w, y, plain = rng.normal(0, p**-0.5, p), rng.random(n), rng.random() < 0.5
        weights, offset = (1, 0) if plain else (rng.integers(3, size=n), rng.normal(size=n))
        expected = weights * terms(family, Z @ w + offset, y)
        vectors = (
            [NOTHING] * 2 if plain else [given(weights), given(offset + 1e200 * (weights == 0))]
        )
        for curvature in (NOWHERE, output(np.zeros(n))):
            gradient, point = output(np.ones(p)), (w[0], given(w[1:]), address)
            loss = sparse.loss_gradient(*rows, *point, given(y), *vectors, gradient, curvature)
            assert loss == pytest.approx(expected[0].sum(), 1e-12)
            assert_filled(gradient, 1 + Z.T @ expected[1])
        assert_filled(curvature, expected[2])


@pytest.mark.parametrize("k", [1, 2, 3, 7, 8, 9, 17])
def test_products_with_k_vectors(k):
    for rng, rows, Z in cases([0, 1, 9, 70]):
        factors, W = (rng.normal(size=(size, k)) for size in Z.shape)
        forward, back = output(factors), output(W)
        sparse.times(*rows, given(W[0]), given(W[1:]), forward)
        assert_filled(forward, Z @ W)
        sparse.transpose_times(*rows, given(factors), back)
        assert_filled(back, W + Z.T @ factors)


def test_gram():
    for rng, rows, Z in cases():
        tau, out = rng.random(len(Z)), output(np.ones((Z.shape[1],) * 2))
        sparse.add_gram(*rows, given(tau), out)
        assert_filled(out, 1 + np.tril((Z.T * tau) @ Z))


@pytest.mark.parametrize("skip", [0, 1])
def test_quadratic_forms_read_only_the_lower_triangle(skip):
    for rng, rows, Z in cases():
        A, out = rng.normal(size=(Z.shape[1],) * 2), output(np.zeros(len(Z)))
        A = A + A.T
        lower = np.where(np.tri(len(A)), A, np.nan)[skip:, skip:]
        sparse.quadratic_forms(*rows, output(A[0]), given(lower), out)
        assert_filled(out, np.einsum("ij,jk,ik->i", Z, A, Z))
