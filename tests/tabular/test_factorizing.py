"""Codes and labels, against NumPy's; and the names that are made from them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastapprox.tabular.factorizing import factorize
from fastapprox.tabular.formula import read_formula


@pytest.mark.parametrize(
    "values",
    [
        np.array([127, -128, 0, 127], np.int8),
        np.array([3, 1, 2, 1]),
        np.array([2**63 - 1, 2**63 - 5]),
        np.array([2**63 - 1, -(2**63)]),
        np.array([2**64 - 1, 0], np.uint64),
        np.array([], int),
        np.array([True, False]),
        np.array(["b", "a", "b"]),
        pd.array(["b", "a", "b"], "string"),
        pd.Categorical(["c", "a", "c"], ["a", "b", "c"]),
    ],
)
def test_labels_are_sorted_and_codes_point_at_them(values):
    labels, codes = np.unique(np.asarray(values), return_inverse=True)
    found = factorize(values)
    assert found.labels.tolist() == labels.tolist()
    assert_array_equal(found.codes, codes)


def encoding(terms, **columns):
    data = pd.DataFrame({"y": 0, **columns})
    return read_formula(f"y ~ {terms}", data, random=(), missing="raise", columns={}).encoding


def test_the_names_of_group_effects_act_as_their_tuple():
    names = encoding("x + (1 | g)", x=[1.0, 2, 4], g=[7, 5, 7]).names
    assert "g[5]" in names and "x" in names and "g" not in names
    assert names == ("x", "g[5]", "g[7]") and hash(names) == hash(tuple(names))
    assert (len(names), names[0], names[-1], names[1:]) == (3, "x", "g[7]", ("g[5]", "g[7]"))


@pytest.mark.filterwarnings("ignore:.*differ only")
@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("`g[1]` + (1 | g)", {"g[1]": [0.5, 1.5], "g": [1, 2]}),
        ("(1 | g)", {"g": [1, "1"]}),
        ("(1 | a:b)", {"a": ["p:q", "p"], "b": ["r", "q:r"]}),
    ],
)
def test_group_effects_with_one_name_are_refused(terms, columns):
    with pytest.raises(ValueError, match="Two coefficients would be named"):
        encoding(terms, **columns)
