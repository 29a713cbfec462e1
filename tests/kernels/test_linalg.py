import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastapprox.kernels import linalg
from fastapprox.kernels.runtime.threads import using_threads
from tests.kernels.naive import assert_filled, given, output

SIZES = [1, 2, 9, linalg.TILE, linalg.TILE + 1, 2 * linalg.TILE + 7]


def positive(size):
    A = np.random.default_rng(size).normal(size=(size + 20, size))
    return A.T @ A / size + np.eye(size)


def lower_only(A):
    """With other numbers above the diagonal, which no routine may use."""
    return np.where(np.tri(len(A)), A, 1e6)


@pytest.mark.parametrize("size", SIZES)
def test_inverse_cholesky_on_any_number_of_threads(size):
    A, results = positive(size), []
    for threads in (2, 3):
        with using_threads(threads):
            results.append(linalg.inverse_cholesky(lower_only(A), factor := np.zeros_like(A)))
        assert_allclose(factor, np.linalg.cholesky(A), 0, 1e-13)
    for inverse in (results[0], linalg.inverse_cholesky(lower_only(A))):
        assert_allclose(inverse, np.linalg.inv(np.linalg.cholesky(A)), 0, 1e-13)
    assert_array_equal(*results)


@pytest.mark.parametrize("bad", [-1.0, np.nan])
@pytest.mark.parametrize(("size", "at"), [(1, 0), (9, 3), (9, 8), (300, 3), (300, 299)])
def test_a_matrix_that_is_not_positive_definite_raises(size, at, bad):
    A = positive(size)
    A[at, at] = bad
    with using_threads(2), pytest.raises(np.linalg.LinAlgError):
        linalg.inverse_cholesky(A)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("size", SIZES)
def test_triangular_products(size, lower):
    T, V = (np.tril if lower else np.triu)(positive(size)), positive(size)[:, :3]
    with using_threads(2):
        assert_allclose(linalg.triangular_times(T, lower, V), T @ V, 0, 1e-13)
        assert_allclose(linalg.triangular_times(T, lower, V[:, 0]), T @ V[:, 0], 0, 1e-13)
        assert_allclose(np.tril(linalg.triangular_square(T, lower)), np.tril(T @ T.T), 0, 1e-13)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-13), (np.float32, 1e-5)])
@pytest.mark.parametrize("size", [1, 9, 4 * linalg.TILE + 3])
def test_add_square(size, dtype, tol):
    A, out = np.random.default_rng(0).normal(size=(5, size)), np.ones((size, size))
    linalg.add_square(A.astype(dtype), out)
    assert_allclose(np.tril(out), np.tril(1 + np.einsum("ij,ik", A, A)), 0, tol)


@pytest.mark.parametrize("size", SIZES)
def test_mirror(size):
    A = np.tril(positive(size))
    assert_array_equal(linalg.mirror(lower_only(A)), A + np.tril(A, -1).T)


@pytest.mark.parametrize("d", [0, 1, 7, 8, 9, 17])
def test_recentre(d):
    rng = np.random.default_rng(0)
    Z, shift = np.column_stack([np.ones(30), rng.normal(size=(30, d))]), rng.normal(size=d)
    linalg.recentre(out := output(np.tril(Z.T @ Z)), given(shift))
    Z[:, 1:] -= shift
    assert_filled(out, np.tril(Z.T @ Z))


def test_an_infinite_precision_raises():
    with pytest.raises(np.linalg.LinAlgError):
        linalg.inverse_cholesky(np.diag([1, np.inf, 1]))
