import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastapprox.kernels import linalg
from fastapprox.kernels.vectors import cholesky, dots, eigen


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
