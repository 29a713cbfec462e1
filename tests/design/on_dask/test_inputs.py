"""Layouts, labels and frames that Dask may hold, and input that is refused."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sparse import COO
from xarray import DataArray

import fastapprox as fa
from tests.design.on_dask.cases import N, agree, alternating, blocks, table
from tests.oracles import simulate


def of_the_sparse_package(X):
    return blocks(X, convert=COO.from_numpy)


LAYOUTS = {
    "one block": lambda X: da.from_array(X, -1),
    "a deep tree": lambda X: da.from_array(X, (9, -1)),
    "split by column": lambda X: da.from_array(X, (250, 2)),
    "Fortran": lambda X: blocks(X, convert=np.asfortranarray),
    "CSR": lambda X: blocks(X, convert=sparse.csr_array),
    "COO matrix": lambda X: blocks(X, convert=sparse.coo_matrix),
    "sparse, split by column": lambda X: da.from_array(X, (250, 2)).map_blocks(sparse.csc_array),
    "dense and sparse": lambda X: blocks(X, convert=alternating()),
    "the sparse package": of_the_sparse_package,
    "unknown chunks": lambda X: (lazy := da.from_array(X, (250, -1)))[lazy[:, 0] < np.inf],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_change_the_posterior(layout):
    X, y = simulate("Logistic", N, 5)
    X[:, 1:3] *= X[:, 1:3] > 0.5
    X[:, 4] += 1.7e9
    lazy, local = fa.Logistic(LAYOUTS[layout](X), da.from_array(y, 77)), fa.Logistic(X, y)
    agree(fa.ep(lazy), expected := fa.ep(local))
    if layout != "a deep tree":
        agree(fa.vi(lazy, covariance="diagonal"), fa.vi(local, covariance="diagonal"))
    np.testing.assert_allclose(expected.predict(LAYOUTS[layout](X)), expected.predict(X), 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.int16, bool])
@pytest.mark.parametrize("shape", [(N,), (N, 2)])
def test_dtypes_and_a_single_column(dtype, shape):
    X, y = simulate("Logistic", N, 2)
    X = np.maximum(3 * (X[:, 0] if len(shape) == 1 else X), 0).astype(dtype)
    agree(fa.laplace(fa.Logistic(blocks(X), y)), fa.laplace(fa.Logistic(X, y)))


@pytest.mark.parametrize("store", [np.asarray, blocks, lambda v: da.from_array(v[:, None], 71)])
def test_weights_offset_and_trials(store):
    (X, _), rng = simulate("Logistic", N, 3), np.random.default_rng(1)
    trials, weights = rng.integers(0, 6, N), rng.integers(0, 4, N)
    weights[:151] = 0  # two whole blocks
    y, vectors = rng.binomial(trials, 0.3), {"weights": weights, "trials": trials}
    vectors["offset"] = rng.normal(size=N)
    lazy = fa.Logistic(blocks(X), store(y), **{key: store(v) for key, v in vectors.items()})
    for fit in (fa.laplace, fa.vi, fa.ep):
        agree(fit(lazy), fit(fa.Logistic(X, y, **vectors)))


def test_scalars_serve_all_rows_and_rows_in_memory_take_a_dask_y():
    X, y = simulate("Logistic", N, 3)
    options = {"weights": 2, "offset": -0.5, "trials": 3}
    expected = fa.laplace(fa.Logistic(X, y, **options))
    agree(fa.laplace(fa.Logistic(blocks(X), y, **options)), expected)
    agree(fa.laplace(fa.Logistic(X, blocks(y), **options)), expected)
    options |= {"weights": da.ones(2).sum(), "offset": dd.from_dict({"o": [0, -1]}, 1).o.mean()}
    agree(fa.laplace(fa.Logistic(blocks(X), y, **options)), expected)


@pytest.mark.parametrize(
    "dtype", ["U", "O", "str", "string[pyarrow]", "category", "Int64", "boolean", "int8[pyarrow]"]
)
def test_labels(dtype):
    X, y = simulate("Logistic", N, 2)
    labels = y if dtype in ("Int64", "boolean", "int8[pyarrow]") else np.array(["no", "yes"])[y]
    if dtype in ("U", "O"):
        lazy = blocks(labels := labels.astype(dtype))
    else:
        lazy = dd.from_pandas(labels := pd.Series(labels).astype(dtype), 4)
    post, expected = (fa.laplace(fa.Logistic(*data)) for data in ((blocks(X), lazy), (X, labels)))
    agree(post, expected)
    assert repr(post.classes) == repr(expected.classes)
    if dtype not in ("U", "O"):
        labels[431] = None
        with pytest.raises(ValueError, match=r"at row 431\. A label is missing"):
            fa.Logistic(blocks(X), dd.from_pandas(labels, 4))


def test_three_text_labels_each_in_a_block_of_its_own():
    X, y = simulate("Softmax", N, 2)
    X, labels = X[np.argsort(y)], np.array(["ash", "birch", "cedar"])[np.sort(y)]
    lazy = fa.Softmax(blocks(X), blocks(labels, tuple(np.bincount(y).tolist())))
    agree(fa.laplace(lazy), fa.laplace(fa.Softmax(X, labels)))


def test_a_filtered_frame_with_empty_partitions_and_named_vectors():
    whole = table().astype({"c": "Int64"}).assign(kept=np.arange(N) // 100 % 3 == 1)
    lazy = dd.from_pandas(whole, 6)
    lazy, local = lazy[lazy.kept].drop(columns="kept"), whole[whole.kept].drop(columns="kept")
    post, expected = (
        fa.vi(fa.Logistic(frame.drop(columns="y"), frame.y, weights="w", offset="o"))
        for frame in (lazy, local)
    )
    agree(post, expected)
    assert post.names[1:] == ["a", "b", "c"]
    scored = lazy.assign(p=post.predict(lazy[["o", "c", "a", "b"]])).compute()
    np.testing.assert_allclose(scored.p, post.predict(local), 1e-9)
    with pytest.raises(ValueError, match="lacks the columns 'b'"):
        post.predict(lazy[["a", "c", "o"]])


def test_parquet_whose_partitions_dask_regroups(tmp_path):
    whole = table().assign(**{f"unused{j}": float(j) for j in range(20)})
    dd.from_pandas(whole, 12).to_parquet(tmp_path)
    post, expected = (
        fa.laplace(fa.Logistic(frame[["a", "b", "c"]], frame.y, weights=frame.w))
        for frame in (dd.read_parquet(tmp_path), whole)
    )
    agree(post, expected)
    np.testing.assert_allclose(post.predict(dd.read_parquet(tmp_path)), post.predict(whole), 1e-9)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.ma.masked_invalid])
def test_a_nan_is_reported_by_its_row_in_the_whole_data(convert):
    X, y = simulate("Logistic", N, 3)
    post = fa.laplace(fa.Logistic(X, y))
    X[431, 2] = X[599, 0] = np.nan
    with pytest.raises(ValueError, match="X is NaN at row 431, column 2"):
        fa.Logistic(blocks(X, convert=convert), y)
    with pytest.raises(ValueError, match="X is NaN at row 431, column 2"):
        post.predict(blocks(X, convert=convert)).compute()


@pytest.mark.parametrize("column", ["a", "c", "y", "w", "o"])
def test_a_missing_value_in_a_frame(column):
    whole = table().astype({"c": "Int64", "y": float, "w": "Int64"})
    whole.loc[431, column] = None
    lazy = dd.from_pandas(whole, 4)
    name = {"y": "y", "w": "weights", "o": "offset"}.get(column, "X")
    place = f", column '{column}'" if name == "X" else ""
    with pytest.raises(ValueError, match=f"(?i){name} is nan at row 431{place}"):
        fa.Logistic(lazy.drop(columns="y"), lazy.y, weights="w", offset="o")


def test_bad_input_names_the_cause_and_the_remedy():
    (X, y), frame = simulate("Logistic", N, 3), dd.from_pandas(table(), 3)
    lazy, odd = blocks(X), np.where(np.arange(N) == 431, -1, y)
    masked = da.ma.masked_less(da.from_array(odd, 100), 0)
    wrong = lazy.map_blocks(lambda block: block[:200], meta=X[:0])
    for message, call in {
        "X has 600 rows but y has 599": lambda: fa.Logistic(lazy, da.from_array(y[1:])),
        "X has no rows": lambda: fa.Logistic(frame[frame.a > 99][["a"]], y[:0]),
        "weights is -1.0 at row 431": lambda: fa.Logistic(lazy, y, weights=blocks(odd)),
        "y is nan at row 431": lambda: fa.Logistic(lazy, masked),
        "y has a masked value at row 431": lambda: fa.Logistic(X, masked),
        "y has 3 labels": lambda: fa.Logistic(lazy, blocks(odd)),
        "X holds complex": lambda: fa.Logistic(lazy * 1j, y),
        "offset holds complex": lambda: fa.Logistic(lazy, y, offset=blocks(y * 1j)),
        "weights holds values": lambda: fa.Logistic(lazy, y, weights=blocks(y.astype(str))),
        "table of rows and columns": lambda: fa.Logistic(lazy[:, :, None], y),
        "one value for each row": lambda: fa.Logistic(lazy, frame[["y", "w"]]),
        "'a' has type.*from_formula": lambda: fa.Logistic(frame.astype({"a": str}), y),
        "more than one column named 'a'": lambda: fa.Logistic(frame[["a", "a"]], y),
        "from_delayed": lambda: fa.Logistic(dask.delayed(X), y),
        r"from row 151 has shape \(200, 3\)": lambda: fa.Logistic(wrong, y),
        'Dask X has no implicit.*covariance="diagonal"': lambda: fa.vi(
            fa.Logistic(lazy, y), covariance="implicit"
        ),
        "Pass a Dask data frame": lambda: fa.Logistic.from_formula("y ~ a", frame.a),
        r"Dask.*compute\(\)": lambda: fa.Network(lazy, y),
        "separation": lambda: fa.laplace(fa.Logistic(lazy, X[:, 0] > 0, prior=fa.Flat())),
        "collinear": lambda: fa.laplace(fa.Logistic(lazy[:, [0, 1, 1]], y, prior=fa.Flat())),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_rows_that_come_in_another_order_each_time_are_refused(convert):
    (X, y), rng = simulate("Logistic", N, 3), np.random.default_rng(0)
    shuffled = blocks(X).map_blocks(lambda block: convert(rng.permutation(block)), meta=X[:0])
    with pytest.raises(ValueError, match=r"differ from one pass to the next.*Persist"):
        fa.laplace(fa.Logistic(shuffled, y))


def test_xarray_in_memory_is_not_taken_for_dask():
    X, y = simulate("Logistic", N, 3)
    agree(fa.laplace(fa.Logistic(DataArray(X), DataArray(y))), fa.laplace(fa.Logistic(X, y)))
