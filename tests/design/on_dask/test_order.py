"""Every part of a row comes from one computation, whatever order Dask gives the rows."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import fastapprox as fa
from tests.design.on_dask.cases import N, agree, table

pytestmark = pytest.mark.filterwarnings("error:.*Dask merge")
LOOKUP = pd.DataFrame({"key": np.arange(40), "d": np.cos(np.arange(40))})
STEPS = {
    "merge": lambda t, other: t.merge(other, on="key", broadcast=False),
    "broadcast": lambda t, other: t.merge(other, on="key", broadcast=True),
    "sort": lambda t, other: t.sort_values("key"),
    "set_index": lambda t, other: t.set_index("key"),
    "shuffle": lambda t, other: t.shuffle("key"),
    "drop_duplicates": lambda t, other: t.drop_duplicates("a", split_out=3),
    "more steps": lambda t, other: t.merge(other, on="key").dropna().query("d < 2").fillna(0),
}


@pytest.fixture(scope="module")
def whole():
    """Its unused columns make Dask regroup the files, differently for X and for y."""
    return table().assign(key=np.arange(N) * 7 % 40, **{f"unused{j}": 0.0 for j in range(20)})


@pytest.fixture(scope="module")
def stored(whole, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(whole, 6).to_parquet(folder)
    return dd.read_parquet(folder)


def merged(stored):
    return STEPS["merge"](stored, dd.from_pandas(LOOKUP, 3))


def fit(frame):
    return fa.laplace(fa.Logistic(frame[["a", "c", "o"]], frame.y > 0, weights=frame.w, offset="o"))


@pytest.mark.parametrize(
    ("step", "method"), [*((step, "disk") for step in STEPS), ("merge", "tasks"), ("sort", "tasks")]
)
def test_a_fit_after_a_shuffle(whole, stored, step, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        agree(fit(STEPS[step](stored, dd.from_pandas(LOOKUP, 3))), fit(whole))


@pytest.mark.parametrize("step", ["merge", "sort"])
def test_a_fit_after_a_shuffle_on_a_cluster(client, whole, stored, step):
    agree(fit(STEPS[step](stored, dd.from_pandas(LOOKUP, 3))), fit(whole))


def test_slices_of_one_shuffled_array(whole, stored):
    both = merged(stored)[["a", "y"]].to_dask_array()
    found = fa.laplace(fa.Logistic(both[:, 0], both[:, 1]))
    agree(found, fa.laplace(fa.Logistic(whole.a.to_numpy(), whole.y)))


@pytest.mark.parametrize(
    "parts",
    [
        lambda s: (s[["a", "c"]].to_dask_array(), s.y.to_dask_array()),
        lambda s: (s[["a", "c"]], s.y.compute()),
        lambda s: (s[["a", "c"]].compute(), s.y),
    ],
)
def test_parts_that_were_already_taken_apart_are_refused(whole, stored, parts):
    with pytest.raises(ValueError, match=r"Dask merge.*may not correspond. Persist"):
        fa.Logistic(*parts(merged(stored)))
    post = fa.laplace(fa.Logistic(*parts(merged(stored).persist())))
    agree(post, fa.laplace(fa.Logistic(*parts(dd.from_pandas(whole, 1)))))


def test_a_table_without_a_shuffle_is_not_kept_in_memory(stored):
    reads = []
    counted = stored.map_partitions(lambda part: reads.append(1) or part, meta=stored._meta)
    model = fa.Logistic(counted[["a", "c"]], counted.y)
    reads.clear()
    fa.laplace(model)
    assert reads


def test_predictions_can_be_assigned_to_their_table(whole, stored):
    post = fit(whole)
    for frame in (stored, stored[stored.a > 0], merged(stored).persist()):
        scored = frame.assign(p=post.predict(frame)).compute()
        assert len(scored) == len(frame)
        np.testing.assert_allclose(scored.p, post.predict(scored), 1e-9)


def test_predictions_from_a_shuffled_table_keep_their_offsets_and_warn_of_the_order(whole, stored):
    post = fit(whole)
    with pytest.warns(UserWarning, match="may not line up.*map_partitions"):
        found = post.predict(merged(stored)).compute()
    np.testing.assert_allclose(np.sort(found), np.sort(post.predict(whole)), 1e-9)
    scored = merged(stored).map_partitions(lambda part: part.assign(p=post.predict(part))).compute()
    np.testing.assert_allclose(scored.p, post.predict(scored), 1e-9)
