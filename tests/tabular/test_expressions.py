"""What the code inside a formula computes, and that it computes it row by row."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa
from fastapprox.tabular.formula import read_formula

KINDS = pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])


def read(terms, data, missing="raise"):
    data = {"y": 0, **data} if isinstance(data, dict) else data
    return read_formula(f"y ~ {terms}", data, random=(), missing=missing, columns={})


def design(encoding, rows):
    matrix = encoding.transform(rows).matrix
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def share(x):
    return x / x.max()


def above(x):
    return x > x.median()


def winsorised(x):
    return x.clip(upper=x.quantile(0.95))


def outlying(x):
    return x > x.mean() + 4 * x.std()


def common(g):
    return g.map(g.value_counts())


def cube(x):
    return x**3


def tied(seed, n=40):
    """Two equal halves of a few integers, so that any summary of one half is that of the whole."""
    rng = np.random.default_rng(seed)
    half = pd.DataFrame({"y": 0, "k": rng.integers(1, 5, n), "g": rng.choice(list("pqr"), n)})
    return pd.concat([half, half], ignore_index=True)


MIXING = [
    "I(k / k.max())",
    "I(k > k.median())",
    "I(k - k.min())",
    "I(k - np.mean(k))",
    "I(k / len(k))",
    "k.fillna(k.median())",
    "pd.cut(k, 3)",
    "pd.qcut(k, 2, labels=False, duplicates='drop')",
    "k.rank(method='dense')",
    "np.cumsum(k)",
    "k.shift(fill_value=0)",
    "k.groupby(g).transform('mean')",
    "g.astype('category').cat.codes",
    "g.duplicated()",
    "np.isin(k, k + 1)",
    "k.isin(k + 1)",
    "pd.get_dummies(g)",
    "share(k)",
    "above(k)",
    "winsorised(k)",
    "outlying(k)",
    "common(g)",
    "scale(share(k))",
    "(1 | above(k))",
    "offset(share(k))",
]
ROW_BY_ROW = [
    "cube(k)",
    "k.map(lambda v: max(v, 2))",
    "k.map({1: 0.5, 2: 3}).fillna(0)",
    "pd.cut(k, [0, 2, 9])",
    "np.interp(k, [0, 9], [0, 1])",
    "g.str.upper()",
    "C(k.astype(str)) + g.str.len():k",
    "scale(cube(k)) + poly(k, 2):g",
    "I(k % 2) + center(k) + cr(k, df=3)",
    "k.between(2, 3) + (k | g)",
]


@pytest.mark.parametrize("terms", MIXING)
def test_code_that_mixes_rows_is_refused_whatever_the_ties(terms):
    with pytest.raises(ValueError, match="depends on the other rows"):
        read(terms, tied(0))


@pytest.mark.parametrize("terms", ROW_BY_ROW)
def test_code_that_keeps_rows_apart_is_allowed(terms):
    data = tied(0)
    encoding = pickle.loads(pickle.dumps(read(terms, data).encoding))
    assert_allclose(design(encoding, data[3:4]), design(encoding, data)[3:4], atol=1e-12)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.sampled_from(MIXING + ROW_BY_ROW),
    st.integers(0, 1000),
    st.lists(st.integers(0, 79), min_size=1, max_size=6),
)
def test_a_rows_design_never_depends_on_the_other_rows(terms, seed, rows):
    data = tied(seed)
    try:
        encoding = read(terms, data).encoding
    except ValueError:
        assert terms in MIXING
        return
    part, whole = encoding.transform(data.iloc[rows]), encoding.transform(data)
    assert_allclose(design(encoding, data.iloc[rows]), design(encoding, data)[rows], atol=1e-12)
    assert whole.offset is None or np.allclose(part.offset, whole.offset[rows])


ORDER = ["low", "medium", "high"]
SEVERITY = pd.DataFrame({"y": 0, "sev": pd.Categorical(ORDER * 2, ORDER, ordered=True)})


def with_enum(frame):
    return pl.from_pandas(frame).cast({"sev": pl.Enum(ORDER)})


def arrow_backed(frame):
    return pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.parametrize("convert", [pd.DataFrame, with_enum, pa.Table.from_pandas, arrow_backed])
@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ('I(sev >= "medium")', [0, 1, 1]),
        ('I("medium" < sev)', [0, 0, 1]),
        ('np.where(sev < "high", 2, 0)', [2, 2, 0]),
        ('sev.between("low", "medium")', [1, 1, 0]),
        ('cube(1 * (sev > "low"))', [0, 1, 1]),
        ("I(sev.cat.codes)", [0, 1, 2]),
    ],
)
def test_ordered_categories_compare_as_declared_ever_after(convert, term, expected):
    encoding = read(term, convert(SEVERITY)).encoding
    for rows in (convert(SEVERITY[:3]), {"sev": ORDER}, {"sev": pd.Categorical(ORDER)}):
        assert_array_equal(design(encoding, rows)[:, 0], expected)
    with pytest.raises(ValueError, match="'fatal' is not among the ordered levels"):
        encoding.transform({"sev": "fatal"})


def test_other_orders_are_explained_and_a_declared_one_is_saved(tmp_path):
    with pytest.raises(ValueError, match="not declared as ordered"):
        read('I(sev >= "medium")', SEVERITY.assign(sev=SEVERITY.sev.cat.as_unordered()))
    with pytest.warns(UserWarning, match="by the alphabet"):
        read('I(sev >= "medium")', SEVERITY.astype({"sev": str}))
    ranks = pd.DataFrame({"y": 0, "k": pd.Categorical([3, 2, 1], [3, 2, 1], ordered=True)})
    assert design(read("I(k > 2)", ranks).encoding, ranks)[:, 0].tolist() == [0, 0, 1]
    data = SEVERITY.assign(y=[0, 1, 1, 0, 1, 0])
    fa.laplace(fa.Logistic.from_formula('y ~ I(sev >= "medium")', data)).save(tmp_path / "p.npz")
    low, medium, high = fa.load(tmp_path / "p.npz").predict({"sev": ORDER})
    assert low < medium == pytest.approx(high)


GAPS = pd.DataFrame({"y": 0, "a": [1, np.nan, 3, np.nan, 2], "b": [1, 2, np.nan, np.nan, -1]})


@KINDS
@pytest.mark.parametrize(
    ("term", "kept"),
    [
        ("I((a.fillna(0) > 0) & (b > 0))", [0, 1, 4]),
        ("I(a.isna() | (b > 0))", [0, 1, 4]),
        ("I((np.nan_to_num(a) > 0) & (b > 0))", [0, 1, 4]),
        ("I((a.fillna(0) > 0) & (a > 1))", [0, 2, 4]),
        ("I((b > 0).fillna(False))", [0, 1, 4]),
        ("I(a.fillna(b) > 0)", [0, 1, 2, 4]),
        ("I(np.where(a.isna(), b, a) > 0)", [0, 1, 2, 4]),
        ("I(a.where(a.notna(), b) > 0)", [0, 1, 2, 4]),
        ("np.where(pd.isna(a), 0, a * b)", [0, 1, 3, 4]),
        ("np.where(np.isnan(a), 0, a)", [0, 1, 2, 3, 4]),
        ("I(a.notna() & (a > 1))", [0, 1, 2, 3, 4]),
        ("I((a + b).fillna(0))", [0, 1, 2, 3, 4]),
    ],
)
def test_filling_one_gap_leaves_the_others(convert, term, kept):
    with warnings.catch_warnings(action="ignore"):
        result = read(term, convert(GAPS.assign(y=range(5))), "drop")
    assert result.y.tolist() == kept
    if len(kept) < 5:
        for attempt in (lambda: read(term, GAPS), lambda: result.encoding.transform(GAPS)):
            with pytest.raises(ValueError, match="missing value"):
                attempt()


@pytest.mark.parametrize("term", ["exp10(k)", "exp10(k.fillna(0))"])
def test_exp10_is_a_power_of_ten(term):
    rows = {"k": [-1, 2, 3]}
    assert_allclose(design(read(term, rows).encoding, rows)[:, 0], [0.1, 100, 1000])


@pytest.mark.parametrize(
    ("dtype", "start"),
    [(np.int64, 2**53), (np.int64, -(2**63)), (np.uint64, 2**64 - 9), (np.int8, 120)],
)
@pytest.mark.parametrize(
    "code",
    [
        "k % 2",
        "(k + 1) % 3",
        "k // 2 % 5",
        "(31 * k + 7) % 11",
        "k**2 % 7",
        "k - {0}",
        "k > {0}",
        "abs(k) % 2",
    ],
)
def test_integers_keep_every_digit(dtype, start, code):
    code, ids = code.format(start), [start + i for i in range(6)]
    rows = {"k": np.array(ids, dtype)}
    expected = [eval(code, {"k": k}) for k in ids]
    assert design(read(f"I({code})", rows).encoding, rows)[:, 0].tolist() == expected


def test_ids_stay_apart_and_small_integers_do_not_overflow_in_ones_own_code():
    rows = {"k": np.arange(4) + 2**60, "small": np.arange(100, 104, dtype=np.int8)}
    assert len(read("C(k + 1)", rows).encoding.names) == 3
    assert design(read("cube(small)", rows).encoding, rows)[0, 0] == 10**6
    with pytest.raises(ValueError, match="too large to keep every digit"):
        read("(1 | k)", {"k": [2.0**60, 2.0**61]})


@pytest.mark.parametrize("term", ["I(city == 'Oslo')", "city.isin(['Rome', 'Oslo'])"])
def test_a_label_that_misses_by_a_space_draws_a_warning(term):
    with pytest.warns(UserWarning, match="'Oslo' matches no row, though 'city' has ' Oslo'"):
        read(term, {"city": [" Oslo", "Rome"]})
    with warnings.catch_warnings(action="error"):
        read(term, {"city": ["Oslo", "Bern"]})


@pytest.mark.parametrize("term", ["np.where(a.isna(), 0, a * b)", "(a * b).where(a.notna(), 0)"])
def test_a_column_is_needed_only_in_the_rows_whose_branch_uses_it(term):
    rows = pd.DataFrame({"y": 0, "a": [2, np.nan, 3], "b": [5, np.nan, 7]})
    encoding = read(f"I({term})", rows).encoding
    assert design(encoding, rows)[:, 0].tolist() == [10, 0, 21]
    with pytest.raises(ValueError, match=r"missing value .* row 1, column 'b'"):
        encoding.transform(rows.fillna({"a": 1}))


def test_a_transform_names_the_row_that_would_spoil_its_mean():
    with pytest.raises(ValueError, match="not finite in row 2"):
        read("I(center(log(a)) > 0)", {"a": [1.0, 2.0, -1.0]})
