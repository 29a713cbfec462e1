"""A covariance with a change of low rank, against the same matrix held whole."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastapprox.design.inputs import as_rows
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.low_rank import updated, with_marginal

RNG = np.random.default_rng(0)
BASE = Dense.from_factor(RNG.normal(size=(6, 12)))
COV = BASE.root @ BASE.root.T


def test_every_operation_is_that_of_the_sum():
    W, middle = BASE.root @ np.eye(6)[:, [0, 1, 1, 4]], np.diag([-0.7, 1, 2, 0.0])
    form, cov, X = updated(BASE, W, middle), COV + W @ middle @ W.T, RNG.normal(size=(5, 6))
    assert len(form.change) == 2
    assert_allclose(form.solve(np.eye(6)), cov)
    assert_allclose(form.times(cov), np.eye(6), atol=1e-12)
    assert_allclose(form.log_det, -np.linalg.slogdet(cov)[1])
    assert_allclose(form.variances(), cov.diagonal())
    assert_allclose(form.precision_diagonal(), np.linalg.inv(cov).diagonal())
    assert_allclose(form.row_variances(as_rows(X)), (X @ cov @ X.T).diagonal())
    root = form.whitening().color(np.eye(6))
    assert_allclose(root @ root.T, cov)
    assert_allclose(form.whitening().color_transpose(np.eye(6)), root.T, atol=1e-12)
    assert_allclose(np.cov(np.linalg.solve(root, form.draw(RNG, 50_000))), np.eye(6), atol=0.03)


def test_a_new_marginal_leaves_the_others_conditional_alone():
    marginal, rest = np.array([[2.0, 1], [1, 30]]), [1, 2, 4, 5]
    form = with_marginal(BASE, np.array([0, 3]), marginal, np.empty((6, 0)))
    assert_allclose(form.solve(np.eye(6))[np.ix_([0, 3], [0, 3])], marginal)
    assert_allclose(form.times(np.eye(6))[rest], np.linalg.inv(COV)[rest])


@pytest.mark.parametrize("positions", [[], [4], [5, 0, 2]])
def test_a_small_root_is_made_anew_with_the_same_covariance(positions):
    positions = np.array(positions, int)
    block = np.ix_(positions, positions)
    marginal = 3 * COV[block] + np.eye(len(positions))
    spread = RNG.normal(size=(6, 2))
    following = np.linalg.solve(COV[block], COV[positions]).T
    expected = COV + following @ (marginal - COV[block]) @ following.T + spread @ spread.T

    form = with_marginal(Dense.from_precision(np.linalg.inv(COV)), positions, marginal, spread)
    assert isinstance(form, Dense)
    assert_allclose(form.root @ form.root.T, expected)
    assert_allclose(form.times(expected), np.eye(6), atol=1e-10)


def test_a_marginal_of_all_the_coefficients_may_come_in_any_order():
    order = RNG.permutation(70)
    root, spread = RNG.normal(size=(70, 100)), RNG.normal(size=(70, 3))
    base = Dense.from_precision(np.eye(70))
    form = with_marginal(base, order, root[order] @ root[order].T, spread)
    assert_allclose(form.root, np.triu(form.root))
    assert_allclose(form.root @ form.root.T, root @ root.T + spread @ spread.T, atol=1e-10)


def test_a_new_marginal_of_nearly_collinear_coefficients_keeps_its_narrow_directions():
    axes = np.linalg.qr(RNG.normal(size=(4, 4)))[0]
    base = Dense.from_precision(axes * [1, 1e3, 1e7, 1e10] @ axes.T)
    form = with_marginal(base, np.arange(4), 2 * base.root @ base.root.T, np.empty((4, 0)))
    assert_allclose(np.linalg.solve(base.root, form.root), np.sqrt(2) * np.eye(4), atol=1e-3)
