import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastapprox.kernels import linalg
from fastapprox.kernels.vectors import cholesky, dots, eigen, inverse


@numba.njit
def decompositions(matrix):
    products = np.empty(len(matrix))
    dots(matrix[0], matrix, products)
    return eigen(matrix), cholesky(matrix), products


@pytest.mark.parametrize("size", [1, 2, 7, 30])
def test_small_decompositions_match_lapack(size):
    root = np.random.default_rng(size).normal(size=(size, size + 2))
    matrix = root @ root.T
    (values, vectors), upper, products = decompositions(matrix)
    assert_allclose(np.sort(values), np.linalg.eigvalsh(matrix), 1e-9)
    assert_allclose(vectors.T * values @ vectors, matrix, atol=1e-8)
    assert_allclose(upper.T, np.linalg.cholesky(matrix), atol=1e-10)
    assert_allclose(products, matrix @ matrix[0], atol=1e-10)
    assert_allclose(linalg.inverse_cholesky(np.tril(matrix)) @ upper.T, np.eye(size), atol=1e-10)


def test_an_indefinite_matrix_has_eigenvalues_but_no_factor():
    matrix = np.array([[0.0, 2.0], [2.0, 0.0]])
    (values, _), upper, _ = decompositions(matrix)
    assert_allclose(np.sort(values), [-2, 2])
    assert not np.isfinite(upper).all()
    with pytest.raises(np.linalg.LinAlgError):
        linalg.inverse_cholesky(matrix)


def test_leverages_keep_their_digits_beside_a_redundant_column():
    """Their sum is the rank. Gauss and Jordan's method gave it to the square of the condition."""
    X = np.random.default_rng(0).normal(size=(40, 12))
    X[:, 3] = X[:, :3].sum(1)
    X[:, 7] = X[:, 4:7].sum(1)
    precision = 1e8 * X.T @ X + np.eye(12)
    covariance, pivots = numba.njit(lambda matrix: inverse(matrix, 12))(precision)
    assert (covariance == covariance.T).all()
    assert 1e8 * np.vecdot(X @ covariance, X).sum() == pytest.approx(10, abs=1e-3)
    assert np.log(pivots).sum() == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-3)
