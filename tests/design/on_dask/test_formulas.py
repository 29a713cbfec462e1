"""Formulas on a Dask data frame, against the same rows in memory."""

import gc
import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import fastapprox as fa
from fastapprox.design.dask_frames import DaskTable
from fastapprox.design.dask_rows import DaskRows
from fastapprox.tabular.matrix import MixedMatrix
from tests.design.on_dask.cases import N, agree

GROUPED = "y ~ x + site + (1 + x | g) + (1 | h)"


def visits(n=N, levels=12):
    """Sorted by g, so that no partition has all its levels."""
    rng = np.random.default_rng(0)
    g, h, x = np.sort(rng.integers(levels, size=n)), rng.integers(7, size=n), rng.normal(size=n)
    eta = 0.5 * x + rng.normal(size=levels)[g] * 0.7 + rng.normal(size=7)[h] * 0.5
    return pd.DataFrame(
        {
            "x": x,
            "z": 1e6 + rng.random(n),
            "site": np.array(["north", "east", "west"])[np.arange(n) // 7 % 3],
            "g": [f"clinic{level}" for level in g],
            "h": h,
            "days": rng.integers(1, 5, n),
            "w": np.arange(n) % 3,
            "y": rng.logistic(size=n) < eta,
            "count": rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, n)),
            "cost": np.exp(eta) * rng.gamma(3, 1 / 3, n),
            "kind": np.array(["ash", "birch", "cedar"])[rng.integers(3, size=n)],
        }
    )


def split(frame, edges=(150, 150, 151, 400)):
    """With an empty partition, and one of a single row."""
    parts = [frame.iloc[a:b] for a, b in zip((0, *edges), (*edges, None), strict=True)]
    return dd.from_map(lambda i: parts[i], range(len(parts)), meta=frame.iloc[:0])


def both(build, formula, frame=None, method=fa.laplace, **options):
    frame = visits() if frame is None else frame
    models = (build.from_formula(formula, data, **options) for data in (split(frame), frame))
    found, expected = map(method, models)
    agree(found, expected)
    return found, expected


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_correlated_and_crossed_group_terms(method):
    whole = visits()
    found, expected = (
        method(fa.Logistic.from_formula(GROUPED, data))
        for data in (dd.from_pandas(whole, 2).persist(), whole)
    )
    agree(found, expected)
    np.testing.assert_allclose(found.hyper.mean, expected.hyper.mean, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "formula", "options"),
    [
        ("Probit", "I(site == 'east') ~ x * C(h) - 1", {"weights": "w"}),
        ("Logistic", "w ~ x + site", {"trials": 2}),
        ("Logistic", "I(days // 2) ~ x + site", {"trials": "days"}),
        ("Poisson", "count ~ x + site + offset(log(days))", {"offset": "w"}),
        ("NegativeBinomial", "count ~ x + site", {}),
        ("Gamma", "cost ~ x + site", {}),
        ("Linear", "scale(cost) ~ . - g - z", {}),
        ("Softmax", "kind ~ x + site", {}),
    ],
)
def test_every_family(family, formula, options):
    both(getattr(fa, family), formula, **options)


@pytest.mark.parametrize(
    "terms",
    [
        "center(z) + scale(x) + standardize(cost) + scale(days, False, ddof=0)",
        "scale(center(z) ** 2) + C(scale(x) > 1) + scale(z, center=1e6, scale=2)",
        "poly(z, 3) + poly(x, 2, raw=True)",
        "bs(x, knots=[-1, 0.5]) + cr(cost, knots=[1, 2])",
        "C(site, contr.sum) + site.str.upper():x + x.clip(-1, 1)",
        "pd.cut(x, [-9, 0, 1, 9]) + (1 | site / h)",
    ],
)
def test_what_is_learned_from_partitions_is_what_all_the_rows_give(terms):
    whole = visits()
    found, expected = (
        fa.Logistic.from_formula(f"y ~ {terms}", data)._predictor.encoding
        for data in (split(whole), whole)
    )
    assert found.names == expected.names
    designs = [encoding.transform(whole).matrix for encoding in (found, expected)]
    designs = [each if isinstance(each, np.ndarray) else each.toarray() for each in designs]
    np.testing.assert_allclose(*designs, atol=1e-7)


def test_declared_categories_keep_their_order_through_parquet(tmp_path):
    order = pd.CategoricalDtype(["west", "unused", "north", "east"], ordered=True)
    whole = visits().astype({"site": order})
    dd.from_pandas(whole, 10).to_parquet(tmp_path)
    lazy, formula = dd.read_parquet(tmp_path), "y ~ x:site + I(site > 'west')"
    agree(*(fa.laplace(fa.Logistic.from_formula(formula, data)) for data in (lazy, whole)))


@pytest.mark.parametrize("convert", [np.asarray, lambda w: da.from_array(w, 77)])
def test_dropped_rows_take_their_weights_and_levels_along(convert):
    whole, weights = visits(), 1.0 + np.arange(N) % 2
    whole.loc[whole.g == "clinic3", "x"] = np.nan
    whole.loc[[150, 500], "site"], weights[7] = None, np.nan
    options = {"formula": "y ~ scale(x) + site + g", "missing": "drop"}
    with pytest.warns(UserWarning, match="Dropped") as said:
        lazy = fa.Logistic.from_formula(data=split(whole), weights=convert(weights), **options)
        local = fa.Logistic.from_formula(data=whole, weights=weights, **options)
    assert len({str(each.message) for each in said}) == 1
    post = fa.laplace(lazy)
    agree(post, fa.laplace(local))
    fa.compare({"lazy": (lazy, post), "again": (lazy, post)})


def said_by(formula, data):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            fa.Logistic.from_formula(formula, data)
        except (TypeError, ValueError) as error:
            return [repr(error)]
    return [str(each.message) for each in said]


@pytest.mark.parametrize(
    ("terms", "change"),
    [
        ("x", lambda t: t.assign(x=t.x.mask(t.index % 200 == 170))),
        ("x", lambda t: t.assign(x=t.x.mask(t.index == 431, np.inf))),
        ("scale(log(x))", lambda t: t.assign(x=t.z.mask(t.index == 431, -1))),
        ("(1 | g)", lambda t: t.assign(g=t.g.mask(t.index == 431))),
        ("site", lambda t: t.assign(site=t.site.mask(t.index == 431, "North"))),
        ("h", lambda t: t.assign(h=t.h.astype(str).mask(t.index == 431, "n/a"))),
        ("I(site == 'North')", lambda t: t.assign(site=t.site.mask(t.index > 10, "east"))),
        ("I(x - x.mean())", lambda t: t),
        ("scale(site)", lambda t: t.assign(site="north")),
        ("C(x)", lambda t: t),
        ("X", lambda t: t),
        ("x", lambda t: t[:0]),
        ("(1 + size | g)", lambda t: t.assign(size=t.g.str.len())),
        ("(1 | g) + (1 | twin)", lambda t: t.assign(twin=t.g + "!")),
    ],
)
def test_errors_and_warnings_are_those_in_memory(terms, change):
    whole = change(visits())
    expected = said_by(f"y ~ {terms}", whole)
    assert expected and said_by(f"y ~ {terms}", split(whole)) == expected


def test_a_slope_that_varies_only_between_partitions_is_not_called_constant():
    whole = visits().assign(late=np.arange(N) >= 400)
    assert not said_by("y ~ (1 + late | h) + (1 | site) + (1 | kind)", split(whole))


@pytest.mark.parametrize(
    ("terms", "remedy"),
    [
        ("bs(x, df=5)", "quantiles.*Give knots="),
        ("cr(x, 4)", "quantiles.*Give knots="),
        ("cr(x, knots=[0], constraints='center')", "Leave constraints out"),
        ("scale(x.fillna(0))", "as a column beforehand"),
    ],
)
def test_a_state_that_partitions_cannot_give_is_refused(terms, remedy):
    with pytest.raises(ValueError, match=remedy):
        fa.Logistic.from_formula(f"y ~ {terms}", split(visits()))


def test_weights_of_another_length_are_refused():
    with pytest.raises(ValueError, match="weights has 5 values, but data has 600 rows"):
        fa.Logistic.from_formula("y ~ x", split(visits()), weights=np.ones(5))


def test_a_shuffled_table_keeps_each_row_whole():
    whole, formula = visits(), "y ~ x + site + offset(w / 4)"
    lazy = dd.from_pandas(whole, 4).shuffle("h")
    expected = fa.laplace(fa.Logistic.from_formula(formula, whole, weights="days"))
    for weights in ("days", lazy.days):
        agree(fa.laplace(fa.Logistic.from_formula(formula, lazy, weights=weights)), expected)


def test_an_update_adds_the_new_levels():
    whole, formula = visits(), "y ~ scale(x) + site + (1 + x | g) + (1 | h:site)"
    prior = fa.laplace(fa.Logistic.from_formula(formula, whole[:200]))
    found, _ = both(fa.Logistic, formula, whole[200:], prior=prior)
    assert found.dim > prior.dim


@pytest.mark.parametrize("groups", ["fitted", "new", "zero"])
def test_predictions_are_lazy_and_line_up_with_their_table(groups):
    whole, formula = visits(), "count ~ scale(x) + site + offset(log(days)) + (1 + x | g)"
    post = fa.laplace(fa.Poisson.from_formula(formula, whole[:400], offset="w"))
    whole = whole if groups == "fitted" else whole.drop(columns="g")
    lazy = split(whole)
    for call, offset in ((post.predict, None), (post.predict_band, 0.5), (post.predict, whole.x)):
        found = call(lazy, offset=offset, groups=groups)
        assert isinstance(found, da.Array) and found.chunks[0] == (150, 0, 1, 249, 200)
        np.testing.assert_allclose(found.compute(), call(whole, offset=offset, groups=groups), 1e-8)
    scored = lazy.assign(p=post.predict(lazy, groups=groups)).compute()
    np.testing.assert_allclose(scored.p, post.predict(whole, groups=groups), 1e-8)


def test_predictions_from_files_that_dask_regroups_and_their_errors(tmp_path):
    whole = visits()
    post = fa.laplace(fa.Logistic.from_formula("y ~ x + site", whole))
    dd.from_pandas(whole, 12).to_parquet(tmp_path)
    stored = dd.read_parquet(tmp_path)
    for lazy in (stored, stored[stored.x > 0]):
        scored = lazy.assign(p=post.predict(lazy)).compute()
        np.testing.assert_allclose(scored.p, post.predict(scored), 1e-9)
    with pytest.raises(ValueError, match="X has no column 'site'"):
        post.predict(stored[["x"]])
    whole.loc[431, "site"] = "south"
    with pytest.raises(ValueError, match="'south' in row 431"):
        post.predict(split(whole)).compute()


def test_only_levels_and_sums_reach_the_client(monkeypatch):
    whole, held, sums = visits(6000, 300), [], []
    hold, scan = DaskTable._hold, DaskRows.scan
    monkeypatch.setattr(DaskTable, "_hold", lambda s, *a: held.append(len(a[0])) or hold(s, *a))
    lazy = dd.from_pandas(whole, 2).persist()
    model = fa.Logistic.from_formula("y ~ x + site + (1 | g) + (1 | h)", lazy)
    assert 300 <= max(held) < 320
    block = model._objective.rows._X.to_delayed().ravel()[0].compute()
    assert isinstance(block, MixedMatrix) and block.sparse.nnz <= 3 * 3000

    def measured(rows, *arguments):
        total, kept = scan(rows, *arguments)
        sums.append(len(pickle.dumps(total)))
        return total, kept

    monkeypatch.setattr(DaskRows, "scan", measured)
    post = fa.laplace(model)
    assert post.converged and post.covariance == "full"
    assert max(sums) < 8 * post.dim**2 / 10  # the Gram matrices are summed sparse


def test_group_terms_on_a_cluster(client):
    """An update with known group sds, which takes few passes: Dask's cost for each is high here."""
    whole, formula = visits(), "y ~ scale(x) + site + (1 + x | g) + (1 | h)"
    known = {"g": fa.Normal(0, 0.7), "h": fa.Normal(0, 0.7)}
    first = fa.laplace(fa.Logistic.from_formula(formula, whole[:300], prior=known))
    options = {"prior": first, "weights": "w"}
    model = fa.Logistic.from_formula(formula, dd.from_pandas(whole, 2).persist(), **options)
    gc.collect()
    post = fa.laplace(model)
    agree(post, fa.laplace(fa.Logistic.from_formula(formula, whole, **options)))
    found = post.predict(dd.from_pandas(whole, 3).persist())
    gc.collect()
    np.testing.assert_allclose(found.compute(), post.predict(whole), 1e-8)
