import numpy as np
import pytest

from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.statistics import (
    FIELDS,
    FIRST,
    HIGH,
    LOW,
    ORIGIN,
    SECOND,
    dense_statistics,
    sparse_statistics,
)
from tests.kernels.naive import WIDTHS, assert_filled, csr, given, output


def cases(dtype=np.float64):
    """Columns of one, two, three and many values, with zeros; and weights, with zeros too."""
    rng = np.random.default_rng(0)
    for d in WIDTHS[1:-1]:
        for n in (1, 2, 3, 9, 300, 2100 // d):
            codes = rng.integers(rng.choice([1, 2, 3, 50], d), size=(n, d))
            X = (codes * rng.normal(size=d) + rng.choice([0, 0, -1, 1.7e9], d)).astype(dtype)
            yield X, np.ones(n), NOTHING
            weights = np.r_[2, rng.choice([0, 0.5, 3], n - 1)]
            yield X, weights, given(weights)


def fields(x, weights):
    """ORIGIN to NONZERO for one column."""
    x, weights = x[weights > 0].astype(float), weights[weights > 0]
    if not len(x):
        return [0] * 7
    sums = weights @ (x - x[0]), weights @ (x - x[0]) ** 2
    return [x[0], *sums, x.min(), x.max(), len(set(x)) > 2, weights[x != 0].sum()]


def of_dense(X, weights):
    out = output(np.zeros((FIELDS, X.shape[1])))
    out[[ORIGIN, LOW, HIGH]] = X[0]
    for rows in (slice(len(X) // 2), slice(len(X) // 2, None)):
        dense_statistics(given(X[rows], X.dtype), weights[rows], out)
    return out


def of_sparse(X, weights):
    out = output(np.zeros((X.shape[1], FIELDS)))
    sparse_statistics(*csr(X), weights, out)
    return out


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_dense(dtype):
    for X, weights, passed in cases(dtype):
        out, expected = of_dense(X, passed), np.transpose([[*fields(x, weights), 0] for x in X.T])
        assert_filled(out, expected)
        np.testing.assert_allclose(out, expected, 1e-12, 1e-10)


def test_sparse_counts_only_entries_that_are_not_zero():
    for X, weights, passed in cases():
        used = weights * (X.T != 0)
        expected = [[*fields(x, w), np.count_nonzero(w)] for x, w in zip(X.T, used, strict=True)]
        assert_filled(out := of_sparse(X, passed), expected)
        np.testing.assert_allclose(out, expected, 1e-12, 1e-10)


def test_sparse_skips_a_stored_zero():
    starts, columns, _ = csr(np.ones((3, 1)))
    out = output(np.zeros((1, FIELDS)))
    sparse_statistics(starts, columns, given([0, 5, 0]), NOTHING, out)
    assert_filled(out, [[5, 0, 0, 5, 5, 0, 1, 1]])


@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_value_spoils_its_own_column_whatever_its_weight(bad, weight):
    X, weights = np.ones((5, 9)), given([1, 1, 1, weight, 1])
    X[3, 7] = bad
    for out in (of_dense(X, weights), of_sparse(X, weights).T):
        assert np.flatnonzero(~np.isfinite(out[[FIRST, SECOND]]).all(0)).tolist() == [7]
