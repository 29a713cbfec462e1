"""Summaries of per-row vectors, against NumPy."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa
from fastapprox.design.extremes import extremes
from fastapprox.tabular.labels import encode_labels


@pytest.mark.parametrize("store", [np.array, lambda values: da.from_array(np.array(values), 2)])
@pytest.mark.parametrize(
    "values",
    [[3.0], [2.0, -1, 7], [0, 1, 2.5], [1, 2, np.nan, 4], [1, 2, -np.inf], [1e300, 2.0**53, 0]],
)
def test_extremes_are_those_of_numpy_in_any_storage(store, values):
    expected = np.min(values), np.max(values), np.array_equal(np.rint(values), values)
    assert_array_equal(extremes(store(values)), expected)


@pytest.mark.parametrize("dtype", [np.int64, np.float64, np.float16, ">i4"])
@pytest.mark.parametrize("labels", [[5, 3], [3, 3, 3, 5], [5, 3, 3, 5, 4], [4, 4, 3, 5, 3]])
def test_labels_are_found_wherever_they_first_occur(labels, dtype):
    y = np.array(labels, dtype).repeat(2)[::2]
    classes, codes = np.unique(labels, return_inverse=True)
    found = encode_labels(y, None, binary=False)
    assert_array_equal(found[0], codes)
    assert_array_equal(found[1], classes)


@pytest.mark.parametrize("y", [[np.nan, 1, 1], [1, np.nan, 1], [0, 1, np.nan], [np.inf, 1, 1]])
def test_a_missing_label_is_not_one_of_two(y):
    with pytest.raises(ValueError, match="A label is missing"):
        encode_labels(np.array(y), None, binary=True)


@pytest.mark.parametrize("n", [7, 40_000])
@pytest.mark.parametrize("origin", [0.0, 1e12])
def test_a_linear_models_units_keep_their_digits_far_from_zero(n, origin):
    rng = np.random.default_rng(0)
    gaps = np.round(rng.normal(size=n) * 64) / 64
    weights = rng.random(n)
    offset = rng.integers(5, size=n)
    model = fa.Linear(np.empty((n, 0)), origin + gaps + offset, weights=weights, offset=offset)
    mean = np.average(gaps, weights=weights)
    likelihood = model._objective.likelihood
    assert_allclose(likelihood.location, origin + mean, rtol=1e-15, atol=1e-14)
    assert_allclose(likelihood.unit**2, np.average((gaps - mean) ** 2, weights=weights), rtol=1e-9)


def test_a_constant_response_is_its_own_unit_however_its_sum_rounds():
    model = fa.Linear(np.empty((30_000, 0)), np.full(30_000, 0.1))
    assert_allclose(model._objective.likelihood.unit, 0.1, rtol=1e-15)


def test_rows_of_one_class_have_all_the_share_under_fractional_weights():
    weights = np.random.default_rng(1).random(500)
    model = fa.Logistic(np.empty((500, 0)), np.ones(500), weights=weights)
    assert model._objective.likelihood.share.tolist() == [1.0]
