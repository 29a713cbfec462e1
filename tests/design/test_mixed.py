"""Dense columns beside sparse ones, against the same rows held dense."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastapprox.design.curvature import Curvature
from fastapprox.design.statistics import column_statistics
from fastapprox.families.logistic import LogisticFamily
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.tabular.matrix import MixedMatrix, TermColumns, assemble
from tests.gaussian.test_sparse import as_rows, centring_of, design, random_design, stored


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("dense", [1, 11])
def test_every_pass(intercept, dense):
    rng = np.random.default_rng(dense)
    X, full = random_design(rng, 700, 30, 2, dense)
    X[:, full[0]] += 1e6 * intercept
    centring, tau = centring_of(X, intercept), rng.random(700)
    rows, Z = as_rows(stored(X, full), centring), design(X, centring)
    V, curvature, P = rng.normal(size=(rows.p, 3)), Curvature(rows, tau), Z.T * tau @ Z
    assert_allclose(rows.times(V), Z @ V, atol=1e-9)
    assert_allclose(curvature.times(V), P @ V, atol=1e-8)
    assert_allclose(curvature.diagonal(), P.diagonal())
    assert_allclose(np.tril(curvature.matrix()), np.tril(P), atol=1e-9)
    variances = Dense.from_precision(P.copy()).row_variances(rows)
    assert_allclose(variances, np.einsum("ij,ji->i", Z, np.linalg.solve(P, Z.T)))

    y, (bias, slopes) = frozen(1.0 * (tau > 0.5)), rows.inward(V[:, 0])
    gradient, second = np.zeros((31, 1)), np.empty(700)
    point = bias[0], frozen(slopes[:, 0]), LogisticFamily().handle
    loss = rows.block.loss_gradient(*point, y, NOTHING, NOTHING, gradient[:, 0], second)
    eta = Z @ V[:, 0]
    p = 1 / (1 + np.exp(-eta))
    assert_allclose(loss, np.sum(np.logaddexp(0, eta) - y * eta))
    assert_allclose(rows.outward(gradient)[:, 0], Z.T @ (p - y), atol=1e-9)
    assert_allclose(second, p * (1 - p), atol=1e-12)


def test_column_statistics_and_bad_values():
    rng = np.random.default_rng(0)
    (X, full), weights = random_design(rng, 200, 30, 2, 3), frozen(rng.random(200))
    mixed, plain = (
        column_statistics(as_rows(m, Centring()), weights) for m in (stored(X, full), X)
    )
    for name, values in vars(plain).items():
        assert_allclose(getattr(mixed, name), values, atol=1e-12)
    X[7, full[1]] = np.inf
    assert as_rows(stored(X, full), Centring()).first_non_finite() == (7, full[1], np.inf)


def test_a_factor_is_one_index_a_row_beside_dense_columns():
    rng = np.random.default_rng(0)
    x, levels, sex = (
        rng.random((50, 2)),
        rng.integers(90, size=(50, 1)),
        rng.integers(2, size=(50, 1)),
    )
    ones = np.ones((50, 1))
    terms = TermColumns(ones, sex, 2), TermColumns(ones, levels, 90), TermColumns(x, None, 2)
    matrix, expected = (
        assemble(terms, 50, False),
        np.c_[np.eye(2)[sex[:, 0]], np.eye(90)[levels[:, 0]], x],
    )
    assert isinstance(matrix, MixedMatrix) and matrix.sparse.nnz == 50
    assert_array_equal(matrix.toarray(), expected)
    assert_array_equal(matrix.tocsr().toarray(), expected)
