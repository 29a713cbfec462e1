import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fastapprox.tabular.columns import column, learn_encoding, without
from fastapprox.tabular.table import is_frame


def records(columns):
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows] or columns


MAKERS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "dict": dict,
    "records": records,
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def design(frame, intercept=True):
    encoding = learn_encoding(frame, intercept)
    return encoding.names, encoding.transform(frame).matrix


MIXED = {
    "flag": [True, False, True, False],
    "count": [1, 2, 3, 4],
    "site": ["b", "a", "c", "a"],
    "price": [decimal.Decimal(text) for text in ("1.5", "2.5", "0.5", "4.0")],
}


def test_only_frames_are_frames(make):
    assert is_frame(make(MIXED))
    assert not any(map(is_frame, [np.eye(2), [[1]], pd.Series([1]), sparse.eye(2).todok(), []]))


def test_mixed_columns_give_one_design_in_every_library(make):
    names, matrix = design(make(MIXED))
    assert names == ("flag", "count", "site[T.b]", "site[T.c]", "price")
    assert_array_equal(
        matrix, [[1, 1, 1, 0, 1.5], [0, 2, 0, 0, 2.5], [1, 3, 0, 1, 0.5], [0, 4, 0, 0, 4]]
    )


def test_without_an_intercept_only_the_first_factor_keeps_every_level():
    names, _ = design(pd.DataFrame({"a": list("xyxy"), "b": list("uuvv")}), intercept=False)
    assert names == ("a[x]", "a[y]", "b[T.v]")


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_types_are_read_and_their_gaps_found(backend):
    plain = pd.DataFrame({"flag": [True, False], "n": [1, 2], "x": [0.5, 2], "s": ["a", "b"]})
    frame = plain.convert_dtypes(dtype_backend=backend)
    encoding = learn_encoding(frame, True)
    assert_array_equal(encoding.transform(frame).matrix, design(plain)[1])
    for name in frame:
        broken = frame.copy()
        broken.loc[1, name] = pd.NA
        with pytest.raises(ValueError, match=f"X has a missing value .* row 1, column '{name}'"):
            encoding.transform(broken)


def test_declared_order_sets_the_reference_and_unused_categories_go():
    order, values = ["none", "low", "mid", "high"], ["high", "low", "mid", "low"]
    frame = pd.DataFrame({"dose": pd.Categorical(values, order, ordered=True)})
    enum = pl.DataFrame({"dose": pl.Series(values, dtype=pl.Enum(order))})
    for each in (frame, pa.Table.from_pandas(frame), enum):
        names, matrix = design(each)
        assert names == ("dose[T.mid]", "dose[T.high]")
        assert_array_equal(matrix, [[0, 1], [0, 0], [1, 0], [0, 0]])
    unordered = pl.DataFrame({"dose": pl.Series(values, dtype=pl.Categorical)})
    assert design(unordered)[0] == ("dose[T.low]", "dose[T.mid]")
    assert design(frame.assign(dose=frame.dose.cat.as_unordered()))[0] == names


@pytest.mark.parametrize("rows", [["b", "a", "c"], ["c", "b", "a"]])
def test_the_reference_of_an_unordered_arrow_dictionary_does_not_hang_on_the_rows(rows):
    table = pa.table({"site": pa.array(rows).dictionary_encode()})
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert design(frame)[0] == ("site[T.b]", "site[T.c]")


def test_a_gap_in_a_categorical_column_is_found():
    frame = pd.DataFrame({"dose": pd.Categorical(["low", None, "high"])})
    for each in (frame, pa.Table.from_pandas(frame), pl.from_pandas(frame)):
        with pytest.raises(ValueError, match=r"missing value .* row 1, column 'dose'"):
            design(each)


def test_categories_of_numbers_and_intervals():
    x = pd.Series([10, 2, 2, 30])
    frame = pd.DataFrame({"code": x.astype("category"), "bin": pd.cut(x, [0, 5, 50])})
    assert design(frame)[0] == ("code[T.10]", "code[T.30]", "bin[T.(5, 50]]")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_frame_of_floats_is_not_copied(dtype):
    array = np.random.default_rng(0).normal(size=(50, 3)).astype(dtype)
    frame = pd.DataFrame(array, copy=False)
    names, matrix = design(frame)
    assert names == ("0", "1", "2")
    assert np.shares_memory(matrix, array)
    assert not learn_encoding(frame, True).needs_frame


def test_many_dummies_are_sparse():
    frame = pd.DataFrame({"x": np.arange(400.0), "g": [f"g{i % 100:02}" for i in range(400)]})
    _, matrix = design(frame)
    assert matrix.sparse.nnz == 396 and matrix.dense.shape == (400, 1)
    assert_array_equal(matrix.toarray(), pd.get_dummies(frame, drop_first=True, dtype=float))


@pytest.mark.parametrize("columns", [MIXED, {"flag": [1.0, 0.0], "count": [3.0, 4.0]}])
def test_prediction_matches_columns_by_name(make, columns):
    encoding = pickle.loads(pickle.dumps(learn_encoding(pd.DataFrame(columns), True)))
    expected = design(make(columns))[1]
    shuffled = make({"extra": [None] * len(expected), **dict(reversed(columns.items()))})
    assert_array_equal(encoding.transform(shuffled).matrix, expected)
    second = make({name: values[1:2] for name, values in columns.items()})
    assert_array_equal(encoding.transform(second).matrix, expected[1:2])
    for empty in (pd.DataFrame(columns)[:0], make({name: [] for name in columns})):
        assert encoding.transform(empty).matrix.shape == (0, expected.shape[1])
    renamed = {name.replace("count", "Count "): values for name, values in columns.items()}
    with pytest.raises(ValueError, match=r"X has no column 'count'.*Is 'Count ' meant"):
        encoding.transform(make(renamed))


def test_prediction_refuses_new_levels_and_changed_types(make):
    encoding = learn_encoding(make(MIXED), True)
    with pytest.raises(ValueError, match=r"level 'z' in row 2 of 'site'.*'a', 'b', 'c'"):
        encoding.transform(make(MIXED | {"site": ["a", "b", "z", "c"]}))
    with pytest.raises(TypeError, match=r"'count' of X must hold numbers, but row 1 is 'two'"):
        encoding.transform(make(MIXED | {"count": ["1", "two", "3", "4"]}))


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1.0, None, 2.0], ValueError, "missing value .* row 1, column 'v'"),
        ([1.0, np.nan, 2.0], ValueError, "missing value .* row 1, column 'v'"),
        ([1, 2, None], ValueError, "missing value .* row 2, column 'v'"),
        ([True, None, False], ValueError, "missing value .* row 1, column 'v'"),
        (["a", None, "b"], ValueError, "missing value .* row 1, column 'v'"),
        (["a", "b", " "], ValueError, "missing value .* row 2, column 'v'"),
        ([None, None, None], ValueError, "missing value .* row 0, column 'v', and in 2 more"),
        ([1.0, 2.0, -np.inf], ValueError, r"not finite \(-inf\) in row 2, column 'v'"),
        (["1.5", "2", "3"], TypeError, "'v' of X holds numbers as text"),
        (["1,5", "$1,200", "45%"], TypeError, "'v' of X holds numbers as text"),
        (["1.5", "n/a", "3"], TypeError, "numbers as text: row 1 is 'n/a'"),
        (["2024-01-05", "2024-02-01", "1/3/24"], TypeError, "'v' of X holds dates"),
        ([datetime.date(2024, 1, d) for d in (1, 2, 3)], TypeError, "'v' of X holds dates"),
        ([datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)] * 3, TypeError, "holds dates"),
        ([datetime.timedelta(d) for d in (1, 2, 3)], TypeError, "'v' of X holds dates or dur"),
        (["Yes", "no", "yes"], ValueError, "'Yes' and 'yes', which differ only by case"),
        (["a", "a ", "b"], ValueError, "'a' and 'a ', which differ only by case, spacing"),
        (["Zürich", "Zu\u0308rich", "b"], ValueError, "differ only by case, spacing or form"),
        (["Oslo", "Oslo.", "b"], ValueError, "'Oslo' and 'Oslo.', which differ only"),
        (["Oslo", "Oslo\u200b", "b"], ValueError, "differ only by case, spacing or form"),
        (["1.5", "2", "(3)"], TypeError, r"numbers as text: row 2 is '\(3\)'"),
        ([[1], [2, 3], [4]], TypeError, "'v' of X holds nested values"),
    ],
)
def test_doubtful_columns_are_named(make, values, error, message):
    with pytest.raises(error, match=message):
        design(make({"x": [0.1, 0.2, 0.3], "v": values}))


def test_a_categorical_dtype_settles_the_doubt():
    assert design(pd.DataFrame({"zip": pd.Categorical(["02139", "10001"])}))[0] == ("zip[T.10001]",)
    with pytest.warns(UserWarning, match="'AA' and 'Aa'.*separate levels"):
        assert design(pd.DataFrame({"gene": pd.Categorical(["AA", "Aa"])}))[0] == ("gene[T.Aa]",)


def test_ids_and_lone_levels_draw_a_warning(make):
    with pytest.warns(UserWarning, match="'id' of X has 20 levels in 20 rows"):
        design(make({"id": [f"p{i}" for i in range(20)]}))
    with pytest.warns(UserWarning, match="'site' of X has only the level 'a'"):
        assert_array_equal(design(make({"site": ["a", "a"], "x": [1, 2]}))[1], [[1], [2]])


def test_errors_give_the_index_label_too():
    with pytest.raises(ValueError, match=r"row 1 \(index bob\), column 'x'"):
        design(pd.DataFrame({"x": [1, np.nan]}, index=["ann", "bob"]))


@pytest.mark.parametrize(
    ("frame", "error", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "more than one column named 'a'"),
        (pd.DataFrame([[1, 2]], columns=[1, "1"]), ValueError, "more than one column named '1'"),
        (pd.DataFrame({"a": []}), ValueError, "X has no rows"),
        (pd.DataFrame({"a": [1j]}), TypeError, "'a' of X holds complex"),
        (pd.DataFrame({"a": ["x", "y", 3]}), TypeError, "'a' of X holds 3, which is not text"),
        (pl.LazyFrame({"a": [1]}), TypeError, r"X.collect\(\)"),
    ],
)
def test_bad_frames(frame, error, message):
    with pytest.raises(error, match=message):
        design(frame)


def test_names_need_not_be_strings():
    frame = pd.DataFrame({5: [1.0, 2.0], 0: pd.Categorical(["a", "b"]), ("p", "q"): [3, 4]})
    names, matrix = design(frame)
    assert names == ("5", "0[T.b]", "('p', 'q')")
    assert_array_equal(matrix, [[1, 0, 3], [2, 1, 4]])


def test_named_columns_are_split_off(make):
    frame = make({"x": [1.0, 2.0], "w": [3, None]})
    assert_array_equal(column(frame, "w", "weights"), [3, np.nan])
    assert design(without(frame, ["w"]))[0] == ("x",)
    with pytest.raises(ValueError, match="no column 'n', which trials='n' needs"):
        column(frame, "n", "trials")


@pytest.mark.parametrize(
    "bands",
    [
        ["<=20", "20-40", ">40"],
        ["<65", ">=65"],
        ["0", "1", "2 to 5", ">5"],
        ["<$5", "$5-$9", ">$9"],
        ["0", "1", "2", "3+"],
    ],
)
def test_bands_are_labels_but_a_detection_limit_is_not(bands):
    assert len(design({"band": bands * 3})[0]) == len(bands) - 1
    with pytest.raises(TypeError, match="numbers as text"):
        design({"dose": ["<5", "7.2", ">100"]})


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("labels", [["low", "high"], [2, 1]])
def test_arrow_backed_categoricals(labels, rows):
    plain = pd.DataFrame({"dose": pd.Categorical(labels[::-1] * rows, labels, ordered=True)})
    frame = pa.Table.from_pandas(plain).to_pandas(types_mapper=pd.ArrowDtype)
    names, matrix = design(frame)
    assert names == (f"dose[T.{labels[1]}]",) and matrix[:2, 0].tolist() == [1, 0]
    plain.loc[1, "dose"] = None
    with pytest.raises(ValueError, match=r"missing value .* row 1"):
        design(pa.Table.from_pandas(plain).to_pandas(types_mapper=pd.ArrowDtype))


@pytest.mark.parametrize("gap", [None, "", " "])
def test_a_gap_in_much_text_is_found(make, gap):
    values = ["b", "a"] * 300
    assert design(make({"v": values}))[1][:, 0].tolist() == [1, 0] * 300
    with pytest.raises(ValueError, match=r"missing value .* row 600, column 'v'"):
        design(make({"v": [*values, gap]}))
