import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import as_rows
from fastapprox.design.statistics import column_statistics, product_statistics
from fastapprox.kernels import tables
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.tabular.factorizing import factorize
from fastapprox.tabular.matrix import TermColumns, assemble

LARGEST = np.iinfo(np.int64).max


@pytest.mark.parametrize(
    "pool", [[3], [-2, 0, 1], [5, 9, 4000], [LARGEST - 2, LARGEST], [-LARGEST - 1, 0, LARGEST]]
)
def test_integers_are_ranked_as_by_sorting(pool):
    values = np.random.default_rng(0).choice(pool, 40)
    labels, codes = np.unique(values, return_inverse=True)
    found = factorize(values)
    assert_array_equal(found.labels, labels)
    assert_array_equal(found.codes, codes)


def test_a_column_is_constant_within_levels_unless_any_one_row_differs():
    codes = np.array([2, 0, 2, 1, 0, 1, 2], np.intp)
    values = np.c_[np.arange(7.0), np.array([0.0, -1.5, 4])[codes]]
    assert tables.constant_within(codes, values, 1, np.zeros(3))
    for row in range(7):
        changed = values.copy()
        changed[row, 1] += 1
        assert not tables.constant_within(codes, changed, 1, np.zeros(3))


def test_an_assembled_design_stores_no_zero_and_gives_its_columns_back():
    rng = np.random.default_rng(1)
    x = rng.integers(3, size=(30, 2)).astype(float)
    indices = 2 * rng.integers(8, size=(30, 1)) + np.arange(2)
    expected = np.c_[x, np.zeros((30, 16))]
    np.put_along_axis(expected, 2 + indices, x, 1)
    matrix = assemble([TermColumns(x, None, 2), TermColumns(x, indices, 16)], 30, True)
    assert matrix.sparse.nnz == np.count_nonzero(x)
    assert_array_equal(matrix.tocsr().toarray(), expected)
    for wanted in ([], [1], [0, 5, 17], list(range(18))):
        taken = read_block(matrix).ready(slice(3, 30)).take(np.array(wanted, int))
        assert_array_equal(taken, expected[3:, wanted])


@pytest.mark.parametrize("store", [np.array, sparse.csr_array])
def test_statistics_of_parts_merge_to_those_of_the_whole(store):
    rng = np.random.default_rng(2)
    X = rng.integers(np.arange(1, 7), size=(12, 6)) + np.array([0, 0, 1e6, 0, -1, 0])
    weights = frozen(np.r_[0, 0, rng.random(10)])
    mean = np.average(X, 0, weights)
    varied = [len(set(column)) > 2 for column in X[2:].T]
    moments = mean, weights @ (X - mean) ** 2
    expected = [*moments, X[2:].min(0), X[2:].max(0), varied, weights @ (X != 0)]
    for cut in range(1, 12):
        first = column_statistics(as_rows(store(X[:cut])), weights[:cut])
        second = column_statistics(as_rows(store(X[cut:])), weights[cut:])
        assert_allclose(first.merged(second).table, expected, atol=1e-8)
    products = product_statistics(as_rows(store(X)), weights, np.eye(6))
    assert_allclose(products.table, expected, atol=1e-8)
