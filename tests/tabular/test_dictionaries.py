"""Dictionaries and Series, wherever a frame is taken."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa

RNG = np.random.default_rng(0)
N = 600  # more than count as few, so that the two ways of reading labels meet
DATA = pd.DataFrame(
    {
        "x": RNG.normal(size=N),
        "n": RNG.integers(1, 5, N),
        "flag": RNG.random(N) < 0.5,
        "arm": RNG.choice(list("abc"), N),
        "shop": RNG.integers(8, size=N),
    }
)
DATA["y"] = RNG.poisson(np.exp(DATA.n + DATA.shop / 4 - 3))
FORMULA = "y ~ scale(x) * arm + C(n) + I(flag & (arm == 'a')) + (1 | shop:arm)"
MODELS = {
    "numbers": lambda: fa.Poisson(DATA[["x", "n", "flag"]], DATA.y, offset="n"),
    "frame": lambda: fa.Poisson(DATA[["x", "arm"]], DATA.y),
    "formula": lambda: fa.Poisson.from_formula(FORMULA, DATA, offset="n"),
    "network": lambda: fa.Network(DATA[["x", "arm"]], DATA.flag, hidden=(2,)),
}


@pytest.fixture(scope="module", params=MODELS)
def post(request):
    return fa.laplace(MODELS[request.param]())


def test_dictionaries_predict_as_the_frame_does(post):
    expected, few = post.predict(DATA), DATA[:5]
    arrays = {name: few[name].to_numpy() for name in few}
    for rows in (few.to_dict("records"), few.to_dict("list"), few.to_dict(), dict(few), arrays):
        assert_allclose(post.predict(rows), expected[:5], rtol=1e-6)
    for rows in (DATA.to_dict("records"), pl.from_pandas(DATA), pa.Table.from_pandas(DATA)):
        assert_allclose(post.predict(rows), expected, rtol=1e-6)
    row = few.to_dict("records")[0]
    assert_allclose(post.predict(row), expected[:1], rtol=1e-6)
    candidates = {**row, "x": [0.0, 1.0]}
    assert_allclose(post.predict(candidates), post.predict(pd.DataFrame(candidates)))


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (None, ValueError, "missing value .* column 'x'"),
        (np.nan, ValueError, "missing value .* column 'x'"),
        (np.inf, ValueError, "not finite"),
        ("1.5", (TypeError, ValueError), "numbers"),
        (datetime.date(2020, 1, 1), (TypeError, ValueError), "numbers"),
        ([1.0, 2.0], (TypeError, ValueError), "numbers"),
    ],
)
def test_a_bad_value_in_one_row_is_named(post, value, error, message):
    first, second = DATA[:2].to_dict("records")
    with pytest.raises(error, match=message):
        post.predict([first, {**second, "x": value}])


def test_rows_and_columns_that_do_not_line_up_are_refused(post):
    first, second = DATA[:2].to_dict("records")
    del second["x"]
    with pytest.raises(ValueError, match=r"missing value .* row 1, column 'x'"):
        post.predict([first, second])
    with pytest.raises(ValueError, match="no column 'x'"):
        post.predict(second)
    with pytest.raises(ValueError, match="different lengths: 2 in 'x', 3 in 'n'"):
        post.predict({**first, "x": [1, 2], "n": [1, 2, 3]})
    with pytest.raises(TypeError, match="mixes dictionaries"):
        post.predict([first, [1, 2]])


def test_labels_are_checked_in_a_dictionary_too():
    post = fa.laplace(fa.Poisson(DATA[["x", "arm"]], DATA.y))
    with pytest.raises(ValueError, match=r"level 'A' in row 0.*If it is 'a'"):
        post.predict({"x": 0, "arm": "A"})
    for gap in (None, np.nan, " "):
        with pytest.raises(ValueError, match=r"missing value .* row 1, column 'arm'"):
            post.predict({"x": 0, "arm": ["a", gap]})


@pytest.mark.parametrize("series", [pd.Series, pl.from_pandas])
def test_a_series_is_matched_by_its_name(series):
    post = fa.laplace(fa.Poisson(series(DATA.x), DATA.y))
    with pytest.raises(ValueError, match="no column 'x'"):
        post.predict(series(DATA.n))
    expected = post.predict(DATA.n.to_numpy())
    assert_allclose(post.predict(series(DATA.n.rename(None))), expected)
    unnamed = fa.laplace(fa.Poisson(series(DATA.x.rename(None)), DATA.y))
    assert_allclose(unnamed.predict(series(DATA.n)), expected)


def test_a_row_of_a_frame_is_one_row():
    post = fa.laplace(fa.Poisson(DATA[["x", "arm"]], DATA.y))
    assert_allclose(post.predict(DATA.iloc[3]), post.predict(DATA[3:4]))


def test_the_order_of_keys_never_counts():
    post = fa.laplace(fa.Poisson(DATA[["x", "n"]].to_numpy(), DATA.y))
    assert_allclose(post.predict({"x1": 3, "x0": 0.5}), post.predict([[0.5, 3]]))
    with pytest.raises(ValueError, match="no column 'x0', 'x1'"):
        post.predict({"n": 3, "x": 0.5})


@pytest.mark.parametrize("columns", [["x"], ["x", "arm"]])
def test_a_later_batch_cannot_bring_a_predictor_that_would_be_ignored(columns):
    first = fa.laplace(fa.Poisson(DATA[columns], DATA.y))
    with pytest.raises(ValueError, match="columns 'n', for which prior has no coefficients"):
        fa.Poisson(DATA[[*columns, "n"]], DATA.y, prior=first)
    assert fa.Poisson(DATA[[*columns, "n"]], DATA.y, prior=first, weights="n").dim == first.dim
    assert fa.Poisson.from_formula(f"y ~ {' + '.join(columns)}", DATA, prior=first).dim == first.dim


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_time_is_the_same_level_in_a_dictionary(zone):
    data = DATA.assign(day=pd.Timestamp("2020-01-01", tz=zone) + pd.to_timedelta(DATA.n, "D"))
    post = fa.laplace(fa.Poisson.from_formula("y ~ C(day)", data))
    assert_allclose(post.predict(data[:3].to_dict("records")), post.predict(data[:3]))
