"""A formula's text is parsed once, and nothing that the data said is kept with it."""

import numpy as np
import pandas as pd
import pytest

from fastapprox.tabular.formula import read_formula
from fastapprox.tabular.table import Table


def read(formula, **columns):
    data = pd.DataFrame({"y": [0.0, 1, 2, 3], **columns})
    return read_formula(formula, data, random=(), missing="raise", columns={})


def test_one_formula_is_learned_anew_from_each_frame():
    formula = "y ~ x + (1 | g)"
    first = read(formula, x=[1.0, 2, 3, 5], g=[2, 1, 2, 1]).encoding
    second = read(formula, x=list("abba"), g=list("qpqr")).encoding
    assert first.names == ("x", "g[1]", "g[2]")
    assert second.names == ("x[T.b]", "g[p]", "g[q]", "g[r]")
    with pytest.raises(ValueError, match="no column 'g', which the formula needs"):
        read(formula, x=[1.0, 2, 3, 5])
    with pytest.raises(ValueError, match=r"missing value \(NaN\) in row 2, column 'x'"):
        read(formula, x=[1.0, 2, np.nan, 5], g=[2, 1, 2, 1])


def test_a_dot_and_a_transform_are_read_anew_for_each_frame():
    assert read("y ~ .", a=[1.0, 2, 3, 5]).encoding.names == ("a",)
    assert read("y ~ .", b=[1.0, 2, 3, 5]).encoding.names == ("b",)
    for x in ([1.0, 2, 3, 6], [10.0, 20, 30, 60]):
        encoding = read("y ~ center(x)", x=x).encoding
        assert encoding.transform({"x": 0.0}).matrix.item() == -np.mean(x)


def test_a_warning_is_given_each_time():
    for _ in range(2):
        with pytest.warns(UserWarning, match="looks like a saved index"):
            read("y ~ `Unnamed: 0`", **{"Unnamed: 0": range(4)})


@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]"])
@pytest.mark.parametrize("labels", [["a", "b"], ["a", np.nan]])
def test_columns_are_named_as_pandas_spells_them(labels, dtype):
    frame = pd.DataFrame([[1, 2]], columns=pd.Index(labels, dtype=dtype))
    table = Table(frame, "X")
    assert table.names == tuple(map(str, frame.columns))
    assert [table.values(name).item() for name in table.names] == [1, 2]
