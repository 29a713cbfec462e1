import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastapprox.tabular.expressions import Python
from fastapprox.tabular.formula import read_formula

CUTOFF = 0.25


def cube(x):
    return x**3


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.integers(2, size=60),
            "x": rng.normal(size=60),
            "z": rng.uniform(1, 3, size=60),
            "a": rng.choice(["p", "q", "r"], size=60),
            "b": rng.choice(["u", "v"], size=60),
            "k": rng.integers(1, 5, size=60),
            "body mass": rng.uniform(1, 2, size=60),
        }
    )


def read(formula, data, random=(), missing="raise", encoding=None, **columns):
    return read_formula(
        formula, data, random=random, missing=missing, columns=columns, encoding=encoding
    )


def dense(encoding, frame):
    matrix = encoding.transform(frame).matrix
    return matrix.toarray() if sparse.issparse(matrix) else matrix


AS_DATA = [
    "1",
    "x + a + C(k)",
    "0 + a + b + x",
    "a * b * x",
    "a:b",
    "x:a + z - 1",
    "a / x + (x + z + b) ** 2",
    "log(z) + np.sqrt(z) + I(x**2 / (1 + z)) + {x - z} + np.clip(x, -1, None)",
    "I((x > CUTOFF) & ~(a == 'p')) + np.where(b == 'u', x, 0) + a.isin(['p', 'q'])",
    "`body mass` + log(`body mass`) + Q('body mass'):x",
    "center(x) + scale(log(z)) + standardize(k)",
    "poly(x, 3) * b + poly(z, degree=2, raw=True)",
    "bs(x, df=5) + cr(z, df=4, constraints='center') + cc(k, df=3, constraints='center')",
    "bs(z, knots=[1.5, 2], degree=2):a",
    "C(a, Treatment('q')) + C(k, contr.treatment(base=3)) + C(b, contr.SAS)",
    "C(a, contr.sum) * x + C(k, contr.poly) + C(b, levels=['v', 'u'])",
    "C(x > 0) + C(a, contrasts={'trend': [-1, 0, 1]})",
]
AS_PYTHON = ["cube(x)", "a.str.upper()", "scale(cube(z))", "pd.cut(z, [0, 2, 10])"]


@pytest.mark.parametrize("terms", AS_DATA + AS_PYTHON)
def test_designs_equal_those_of_formulaic(data, terms):
    expected = formulaic.model_matrix(terms, data)
    result = read(f"y ~ {terms}", data)
    assert result.intercept == ("Intercept" in expected)
    encoding = pickle.loads(pickle.dumps(result.encoding))
    expected = expected.drop(columns="Intercept", errors="ignore").astype(float)
    assert list(encoding.names) == list(expected.columns)
    assert any(isinstance(s, Python) for s in encoding.sources) == (terms in AS_PYTHON)
    # Few rows, so that anything learned anew from them would show.
    for rows in (slice(None), slice(3, 5), slice(0)):
        for frame in (data[rows], pl.from_pandas(data[rows]), pa.Table.from_pandas(data[rows])):
            assert_allclose(dense(encoding, frame), expected[rows], atol=1e-12)


def test_hashed_labels_stay_labels(data):
    encoding = read("y ~ 0 + hashed(k, levels=1000)", data).encoding
    matrix = dense(encoding, data)
    assert_array_equal(matrix @ matrix.T, np.equal.outer(*[data.k.to_numpy()] * 2))


def test_a_dot_leaves_out_columns_with_other_uses(data):
    result = read("y ~ . - `body mass`", data, random="a", weights="k")
    assert result.encoding.names == ("x", "z", "b[T.v]", "a[p]", "a[q]", "a[r]")
    assert_array_equal(result.columns["weights"], data.k)


def test_arithmetic_does_not_overflow_and_variables_do_not_hide_functions():
    C = scale = 3  # noqa: F841
    data = {"y": [0, 1], "age": np.array([20, 100], dtype=np.int8), "scale": [1.0, 3.0]}
    result = read("y ~ I(age * age) + center(scale) + C(age)", data)
    assert_array_equal(dense(result.encoding, result.frame), [[400, -1, 0], [10000, 1, 1]])


def test_random_factors_keep_every_level_and_mark_new_ones(data):
    encoding = read("y ~ x", data, random=["a", "k"]).encoding
    terms = [(term.components, len(term.levels)) for term in encoding.random]
    assert len(encoding.names) == 8 and terms == [(("a",), 3), (("k",), 4)]
    new = pd.DataFrame({"x": [5.0, 6.0], "a": ["new", "q"], "k": [4.0, 9.0]})
    matrix, unseen, _ = encoding.transform(new)
    assert_array_equal(matrix.toarray(), [[5, 0, 0, 0, 0, 0, 0, 1], [6, 0, 1, 0, 0, 0, 0, 0]])
    assert [rows.codes.tolist() for rows in unseen] == [[0, -1], [-1, 0]]
    assert encoding.transform(new[:0]).matrix.shape == (0, 8)
    with pytest.raises(TypeError, match=r"labels such as '4' in 'k'.*such as 1"):
        encoding.transform(new.assign(k=["4", "9"]))
    with pytest.warns(UserWarning, match="'Q' in 'a'. It counts as new"):
        encoding.transform(new.assign(a="Q"))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_dropping_equals_fitting_the_complete_rows(data, convert):
    data.loc[1, "z"] = data.loc[2, "x"] = data.loc[9, "body mass"] = np.nan
    data.loc[2, "b"], data.loc[3, "a"] = "only in a dropped row", None
    offset = np.where(np.arange(60) == 4, np.nan, np.arange(60))
    formula = "I(z > 2) ~ scale(x) + b"
    with pytest.raises(ValueError, match=r"row 1, column 'z'.*missing=\"drop\""):
        read(formula, convert(data))
    with pytest.warns(UserWarning, match="Dropped 4 of 60 rows"):
        result = read(formula, convert(data), "a", "drop", offset=offset, weights="k", trials=None)
    complete = data.drop(index=[1, 2, 3, 4])
    assert result.dropped == 4 and result.columns["trials"] is None
    assert result.encoding == read(formula, complete, "a").encoding
    assert_array_equal(result.y, complete.z > 2)
    assert_array_equal(result.columns["offset"], complete.index)
    assert_array_equal(result.columns["weights"], complete.k)
    with pytest.raises(ValueError, match=r"missing value .* row 2, column 'x'"):
        result.encoding.transform(convert(data))


def test_errors_after_dropping_count_rows_as_the_user_does(data):
    data.loc[0, "x"], data.loc[7, "z"] = np.nan, 0.0
    with pytest.warns(UserWarning), pytest.raises(ValueError, match=r"row 7, column 'log\(z\)'"):
        read("y ~ x + log(z)", pl.from_pandas(data), missing="drop")


def test_an_expression_may_fill_gaps_itself(data):
    data.loc[0, "x"] = np.nan
    result = read("y ~ x.fillna(7)", data)
    assert dense(result.encoding, data)[0, 0] == 7


def test_an_earlier_encoding_is_kept_for_the_same_formula_only(data):
    first = read("y ~ scale(x) + a", data).encoding
    assert read("y ~ scale(x) + a", data[data.a == "q"], encoding=first).encoding is first
    with pytest.raises(ValueError, match=r"prior was fitted with the terms 'scale\(x\)', 'a'"):
        read("y ~ x + a", data, encoding=first)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("x + z", {}, "y ~ terms"),
        ("y ~ x +", {}, "Cannot read the formula"),
        ("y + k ~ x", {}, "one response.*trials="),
        ("y ~ xx", {}, "no column 'xx'"),
        ("y ~ log(zz)", {}, "no column 'zz'"),
        ("y ~ I(x + offset(z))", {}, "offset is a term of its own"),
        ("y ~ I(k & 1)", {}, "join conditions"),
        ("y ~ np.log(z, x)", {}, "too many arguments"),
        ("C(b, levels=['v', 'u']) ~ x", {}, "Pass classes="),
        ("y ~ x + y", {}, "both the response and a predictor"),
        ("y ~ x", {"random": "y"}, "both the response and a predictor"),
        ("y ~ log(a)", {}, r"'log\(a\)'.*needs numbers"),
        ("y ~ I(k == '1')", {}, "compares text with numbers"),
        ("y ~ I(x - x.mean())", {}, "depends on the other rows"),
        ("y ~ I(x * np.arange(60))", {}, "array from outside data"),
        ("y ~ C(a, Treatment('zz'))", {}, "do not suit its levels, 'p', 'q', 'r'"),
        ("y ~ C(a, levels=['p', 'q'])", {}, "level 'r' in row"),
        ("y ~ C(a)", {"random": ["a"]}, "both a fixed factor and a grouping factor"),
        ("y ~ x", {"random": ["g"]}, "no column 'g', which random= needs"),
        ("y ~ x", {"missing": "omit"}, "missing must be"),
        ("y ~ x", {"weights": np.ones(3)}, "weights has 3 values, but data has 60"),
        ("y ~ x", {"offset": pd.Series(0.0, range(1, 61))}, "indexes of data and offset differ"),
    ],
)
def test_mistakes_are_explained(data, formula, options, message):
    with pytest.raises(ValueError, match=message):
        read(formula, data, **options)
