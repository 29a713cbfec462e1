"""Group terms and offsets, against designs made by hand."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa
from fastapprox.design.inputs import read_design
from fastapprox.saving.encodings import ENCODING, RECORDS
from fastapprox.saving.fields import Store
from fastapprox.tabular.formula import read_formula


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "y": rng.integers(2, size=90),
            "x": rng.normal(size=90),
            "z": rng.uniform(1, 3, size=90),
            "g": rng.choice(["q", "p", "r"], size=90),
            "f": rng.choice(["u", "v"], size=90),
            "k": rng.choice([10, 9, 2], size=90),
        }
    )
    return frame[(frame.g != "p") | (frame.k != 9)].reset_index(drop=True)


def learn(terms, data, encoding=None, random=()):
    options = {"random": random, "missing": "raise", "columns": {}, "encoding": encoding}
    return read_formula(f"y ~ {terms}", data, **options).encoding


def dense(matrix):
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def by_hand(data, group, effects):
    """The names and columns of one group term."""
    keys, columns = group.split(":"), {}
    for level in sorted(set(data[keys].itertuples(index=False))):
        name, inside = (
            f"{group}[{':'.join(map(str, level))}]",
            (data[keys] == list(level)).all(axis=1),
        )
        for effect in effects:
            values = {
                "intercept": 1.0,
                "log(z)": np.log(data.z),
                "f[u]": data.f == "u",
                "f[v]": data.f == "v",
                "f[T.v]": data.f == "v",
                "x:f[T.v]": data.x * (data.f == "v"),
                "x": data.x,
            }[effect]
            columns[name if effect == "intercept" else f"{name}:{effect}"] = inside * values
    return pd.DataFrame(columns, dtype=float)


ONE, BOTH = ("intercept",), ("intercept", "x")
BARS = {
    "(1|g)": [("g", ONE, False)],
    "(1 + x | g)": [("g", BOTH, True)],
    "(x|g)": [("g", BOTH, True)],
    "(0+x|g)": [("g", ("x",), False)],
    "(-1+x|g)": [("g", ("x",), False)],
    "(x||g)": [("g", BOTH, False)],
    "(1|g/k)": [("g", ONE, False), ("g:k", ONE, False)],
    "(1|g/k/f)": [("g", ONE, False), ("g:k", ONE, False), ("g:k:f", ONE, False)],
    "(x|k:g)": [("k:g", BOTH, True)],
    "((1|C(k))) + (1|g) + (1||g)": [("k", ONE, False), ("g", ONE, False)],
    "(1|g) + (0+x|g)": [("g", ONE, False), ("g", ("x",), False)],
    "(log(z)|k)": [("k", ("intercept", "log(z)"), True)],
    "(0+f|g)": [("g", ("f[u]", "f[v]"), True)],
    "(x*f||g)": [("g", (*BOTH, "f[T.v]", "x:f[T.v]"), False)],
}


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("bars", BARS)
def test_bars_give_the_columns_made_by_hand(data, bars, convert):
    with warnings.catch_warnings(action="error"):
        encoding = learn(f"{bars} + z", convert(data))
    assert [(t.name, t.effects, t.correlated) for t in encoding.random] == BARS[bars]
    expected = pd.concat([data.z, *(by_hand(data, g, e) for g, e, _ in BARS[bars])], axis=1)
    store = Store(RECORDS)
    loaded = ENCODING.read(json.loads(json.dumps(ENCODING.write(encoding, store))), store)
    assert loaded == encoding and loaded.names == tuple(expected.columns)
    for rows in (slice(None), slice(4, 5), slice(0)):
        matrix, unseen, offset = loaded.transform(convert(data[rows]))
        assert_allclose(dense(matrix), expected[rows])
        assert offset is None and all((item.codes == -1).all() for item in unseen)
        assert [u.values.shape for u in unseen] == [
            (len(data[rows]), len(b[1])) for b in BARS[bars]
        ]


def test_random_is_a_bar_and_a_bar_in_a_call_is_logic(data):
    assert learn("x", data, random=["g"]) == learn("x + (1|g)", data, random="g")
    assert learn("x", data.rename(columns={"g": 7}), random=[7]).random[0].name == "7"
    encoding = learn("I((x > 0) | (f == 'u'))", data)
    assert_array_equal(encoding.transform(data).matrix[:, 0], (data.x > 0) | (data.f == "u"))
    assert learn(". + (x|g/k) + offset(log(z))", data).labels == ("x", "f")


def test_only_levels_that_occur_count_in_their_declared_order(data):
    data["g"] = pd.Categorical(data.g, ["r", "unused", "q", "p"])
    first, second = learn("(1|g/f)", data).random
    assert first.levels == ("r", "q", "p") and second.levels[:3] == (
        ("r", "u"),
        ("r", "v"),
        ("q", "u"),
    )


NEW = pd.DataFrame({"x": [1.0, 2, 3, 4], "g": ["s", "p", "t", "s"], "k": [2, 9, 2, 2]})


def test_new_levels_are_numbered_and_have_no_entries(data):
    encoding = learn("x + (x|g) + (1|g:k)", data)
    matrix, (first, second), _ = encoding.transform(NEW)
    assert first.codes.tolist() == [0, -1, 1, 0] and second.codes.tolist() == [0, 1, 2, 0]
    assert_array_equal(first.values, np.c_[np.ones(4), NEW.x])
    assert_array_equal(dense(matrix)[:, 1:3], [[0, 0], [1, 2], [0, 0], [0, 0]])
    assert not dense(matrix)[:, 3:].any()
    components = [term.components for term in encoding.random]
    assert encoding.names[0] == "x" and components == [("g", "x|g"), ("g:k",)]


@pytest.mark.parametrize("fixed", ["x", "1"])
@pytest.mark.parametrize(
    ("groups", "columns", "codes"),
    [("new", ["x", "g"], [1, 0, 2, 1]), ("new", ["x"], [0, 1, 2, 3]), ("zero", ["x"], [-1] * 4)],
)
def test_groups_may_all_be_new_or_zero(data, fixed, groups, columns, codes):
    encoding = learn(f"{fixed} + (x|g)", data)
    matrix, (unseen,), _ = read_design(NEW[columns], encoding, groups)
    assert unseen.codes.tolist() == codes and matrix.shape == (4, len(encoding.names))
    assert not dense(matrix)[:, -6:].any()
    with pytest.raises(ValueError, match=r"no column 'g'.*groups=\"new\""):
        encoding.transform(NEW[["x"]])
    with pytest.raises(ValueError, match="groups must be"):
        read_design(np.eye(2), None, "all")


def test_extending_appends_new_levels(data):
    encoding = learn("x + (x|g) + (1|g:k)", data)
    assert encoding.extended(data) is encoding
    wider = encoding.extended(NEW)
    assert wider.random[0].levels == ("p", "q", "r", "s", "t")
    assert wider.random[1].levels == (*encoding.random[1].levels, ("s", 2), ("p", 9), ("t", 2))
    assert all((unseen.codes == -1).all() for unseen in wider.transform(NEW).unseen)
    old = [wider.names.index(name) for name in encoding.names]
    assert_array_equal(
        dense(wider.transform(data).matrix)[:, old], dense(encoding.transform(data).matrix)
    )
    assert learn("(1|g:k) + x + (1+x|g)", data, wider) is wider
    with pytest.raises(ValueError, match=r"fitted with the terms 'x', '\(1 \+ x \| g\)'"):
        learn("x + (x||g) + (1|g:k)", data, wider)


@pytest.mark.parametrize(
    ("known", "new"),
    [("001", "1"), ("1", "001"), ("7", "7.0"), ("W 01", "w1"), ("north", "North "), ("0", "00")],
)
def test_a_new_level_that_looks_known_draws_a_warning(data, known, new):
    encoding = learn("(1|g:f)", data.assign(g=data.g.replace("p", known)))
    with pytest.warns(UserWarning, match=f"{new!r} in 'g:f'. It counts as new.*like {known!r}"):
        encoding.transform(data.assign(g=new))
    with warnings.catch_warnings(action="error"):
        encoding.transform(data.assign(g="10"))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("x + 1|g", "own brackets"),
        ("(1|)", "term is missing.*own brackets"),
        ("(|g)", "term is missing.*own brackets"),
        ("(1|g", "not closed"),
        ("(1|g|k)", "bar is out of place"),
        ("(1|||g)", "term is missing"),
        ("x:(1|g)", "bar is out of place"),
        ("x - (1|g)", "bar is out of place"),
        ("(1|1)", "grouping column must follow"),
        ("(0|g)", "no effect before"),
        ("(1|gg)", "no column 'gg'"),
        ("(offset(x)|g)", "only be added to the fixed"),
        ("(1|g) + (x|g)", "both give each level of 'g' the effect 'intercept'"),
        ("(x|g:k) + (0+x|k:g)", "the effect 'x'"),
        ("g + (1|g)", "both a fixed factor and a grouping factor"),
        ("(1|gap)", "missing value .* row 3, column 'gap'"),
        ("x:offset(z)", "only be added"),
        ("x - offset(z)", "only be added"),
        ("offset(g)", "one number for each row"),
        ("offset(x, z)", "with one argument"),
    ],
)
def test_mistakes_are_explained(data, terms, message):
    with pytest.raises(ValueError, match=message):
        learn(terms, data.assign(gap=data.g.mask(data.index == 3)))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(1|same)", "'same' of data has only the level 'a'"),
        ("(k|g:k)", "'k' is constant within every level of 'g:k'"),
        ("(1|g/same)", "'g' and 'g:same' divide the rows into the same groups"),
        ("(1|x)", "holds fractions"),
    ],
)
def test_what_the_rows_cannot_tell_draws_a_warning(data, terms, message):
    with pytest.warns(UserWarning, match=message):
        learn(terms, data.assign(same="a"))


def test_a_trend_may_stand_beside_its_own_groups(data):
    assert learn("k + (1|k)", data).names == ("k", "k[2]", "k[9]", "k[10]")


def test_offsets_are_summed_and_computed_again(data):
    encoding = learn("x + offset(log(z)) + offset(center(k) / 2)", data)
    store = Store(RECORDS)
    loaded = ENCODING.read(json.loads(json.dumps(ENCODING.write(encoding, store))), store)
    assert loaded.names == ("x",) and loaded.needs_frame
    expected = np.log(data.z) + (data.k - data.k.mean()) / 2
    for rows in (slice(None), slice(2, 4), slice(0)):
        assert_allclose(loaded.transform(data[rows]).offset, expected[rows])
    with pytest.raises(ValueError, match=r"not finite \(-inf\) in row 0, column 'offset\(log"):
        loaded.transform(data.assign(z=0))
    with pytest.raises(ValueError, match="prior was fitted with"):
        learn("x", data, encoding)


def test_random_factors_of_version_1_load_as_group_terms():
    post = fa.load(Path(__file__).parents[1] / "saving" / "version1" / "logistic_formula.npz")
    (term,) = post._predictor.encoding.random
    assert (term.name, term.levels, term.effects) == ("shop", tuple(range(7)), ONE)
    assert term.label == "1 | shop"


def test_a_file_of_version_2_keeps_its_terms(data):
    post = fa.load(Path(__file__).parents[1] / "saving" / "version2" / "groups.npz")
    learned = learn("x + offset(log(z)) + (x||g) + (1|g:f)", data)
    random = tuple(replace(term, utc=True) for term in learned.random)  # as version 2 held times
    assert post._predictor.encoding == replace(learned, random=random)


@pytest.mark.parametrize("term", ["(1 | wait)", "(1 | wait:site)", "C(wait)"])
@pytest.mark.parametrize("units", [("s", "ns"), ("ns", "ms")])
def test_durations_are_the_same_levels_in_any_unit(term, units):
    waits = np.array([60, 120, 86_400] * 2, "m8[s]")
    first, later = (
        pd.DataFrame({"y": 0, "wait": waits.astype(f"m8[{unit}]"), "site": list("aaabbb")})
        for unit in units
    )
    encoding = read_formula(f"y ~ {term}", first, random=(), missing="raise", columns={}).encoding
    found, expected = (encoding.transform(rows).matrix for rows in (later, first))
    assert abs(expected).sum() >= 4 and abs(found - expected).sum() == 0
    assert encoding.extended(later) is encoding


def test_a_duration_between_two_of_the_models_unit_is_a_new_level():
    first = pd.DataFrame({"y": 0, "wait": np.array([1, 2], "m8[s]")})
    read = read_formula("y ~ (1 | wait)", first, random=(), missing="raise", columns={})
    (unseen,) = read.encoding.transform({"wait": np.array([1500, 2000], "m8[ms]")}).unseen
    assert unseen.codes.tolist() == [0, -1]


def test_too_many_correlated_effects_are_refused():
    rows = pd.DataFrame({"y": 0, "f": np.arange(900) % 300, "g": np.arange(900) // 300})
    with pytest.raises(ValueError, match=r"300 correlated effects.*45,150 param.*\(1 \| g / f\)"):
        learn("(C(f) | g)", rows)
