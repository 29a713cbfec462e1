import os
import pickle
import signal
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.solvers.search import Search
from fastapprox.glm.solvers.subsample import sample_start
from tests.oracles import Oracle, assert_close, simulate

N = 600
SIZES = (150, 0, 1, 249, 200)
FAMILIES = ["Logistic", "Probit", "Poisson", "Softmax"]


def blocks(X, sizes=SIZES, convert=np.asarray):
    """Rows in chunks of these sizes. Its metadata says nothing of what `convert` makes."""
    starts, rest = np.cumsum((0, *sizes)), (0,) * (X.ndim - 1)
    name = uuid.uuid4().hex
    graph = {(name, i, *rest): convert(X[starts[i] : starts[i + 1]]) for i in range(len(sizes))}
    return da.Array(graph, name, (sizes, *zip(X.shape[1:])), dtype=X.dtype)


def agree(found, expected, tol=2e-3):
    """Each is within 1e-3 of the exact answer."""
    assert found.converged and found.names == expected.names and found.n_obs == expected.n_obs
    assert_close(found, expected, tol)


def table(n=N):
    X, y = simulate("Logistic", n, 3)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": np.rint(3 * X[:, 2]).astype(int)})
    return frame.assign(y=y, w=np.arange(n) % 3, o=np.sin(np.arange(n)))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("method", ["laplace", "vi", "ep"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_method_gives_the_exact_posterior(family, method, covariance):
    X, y = simulate(family, N, 3)
    model, fit = getattr(fa, family)(blocks(X), blocks(y), prior=fa.Normal()), getattr(fa, method)
    if method == "ep" and (family == "Softmax" or covariance == "diagonal"):
        with pytest.raises(ValueError, match=r"fa\.vi"):
            fit(model, covariance=covariance)
        return
    post = fit(model, covariance=covariance)
    if (family, method) == ("Softmax", "vi"):  # Monte Carlo, with the same draws
        agree(post, fit(fa.Softmax(X, y, prior=fa.Normal()), covariance=covariance))
    else:
        options = {"diagonal": True} if covariance == "diagonal" else {}
        assert_close(post, getattr(Oracle(family, X, y), method)(**options))


def alternating():
    kinds = iter([sparse.csr_array, np.asarray] * 3)
    return lambda part: next(kinds)(part)


def of_the_sparse_package(X):
    return blocks(X, convert=pytest.importorskip("sparse").COO.from_numpy)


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
    ("family", "method", "options"),
    [
        ("Logistic", "laplace", {"prior": fa.LearnedNormal()}),
        ("Poisson", "vi", {"prior": fa.LearnedNormal(groups=["a", "a", "b"])}),
        ("Probit", "ep", {"prior": fa.LearnedNormal()}),
        ("Softmax", "laplace", {"prior": fa.LearnedNormal()}),
        ("Poisson", "laplace", {"prior": fa.Flat()}),
        ("Logistic", "vi", {"intercept": False}),
        ("Logistic", "ep", {"prior": fa.Gaussian(np.ones(4), cov=np.eye(4) + 1)}),
    ],
)
def test_priors(family, method, options):
    (X, y), build, fit = simulate(family, N, 3), getattr(fa, family), getattr(fa, method)
    agree(fit(build(blocks(X), y, **options)), fit(build(X, y, **options)))


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_more_columns_than_rows(covariance):
    X, y = simulate("Logistic", 60, 320)
    lazy, local = fa.Logistic(blocks(X, (25, 35)), y), fa.Logistic(X, y)
    agree(fa.laplace(lazy, covariance=covariance), fa.laplace(local, covariance=covariance))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_sorted_rows_with_a_rare_outcome_and_feature_start_from_a_sample(convert):
    X, y = simulate("Logistic", 40_000, 4)
    y = np.sort(y * (np.arange(len(y)) % 40 == 0))
    X[:, 0] += 1.7e9 + y
    X[:, 1] = np.arange(len(y)) % 900 == 0  # and a rare feature
    lazy = fa.Logistic(blocks(X, (15_000, 3, 24_997), convert), y)
    agree(fa.laplace(lazy), fa.laplace(fa.Logistic(X, y)))


def test_a_sample_of_short_blocks_stands_for_all_rows():
    X, y = simulate("Logistic", 20_000, 12)
    objective = fa.Logistic(da.from_array(X, (64, -1)), y)._objective
    steering = sample_start(objective, objective.start(), Search(0.01))[1]
    expected = fa.laplace(fa.Logistic(X, y)).sd ** 2
    np.testing.assert_allclose(steering.factor.variances[1:], expected[1:], 0.3)


def test_monte_carlo_vi():
    X, y = simulate("Logistic", N, 3)
    agree(fa.vi(fa.Logistic(blocks(X), y), draws=64), fa.vi(fa.Logistic(X, y), draws=64))


def assert_same_assessment(lazy, local, post):
    elbos = [fa.elbo(model, post, draws=50, gradient=True) for model in (lazy, local)]
    checks = [fa.check(model, post, draws=500) for model in (lazy, local)]
    loos = [fa.loo(model, post) for model in (lazy, local)]
    assert isinstance(loos[0].pointwise, da.Array)
    for (found, expected), fields in (
        (elbos, ["value", "se", "grad_mean", "grad_scale"]),
        (checks, ["khat", "ess", "log_evidence", "mean", "sd"]),
        (loos, ["elpd", "se", "p_loo", "pointwise"]),
    ):
        for field in fields:
            np.testing.assert_allclose(getattr(found, field), getattr(expected, field), 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("family", "method"), list(zip(FAMILIES, ["ep", "laplace", "vi", "laplace"], strict=True))
)
def test_elbo_check_and_loo(family, method):
    (X, y), build, weights = simulate(family, N, 3), getattr(fa, family), np.arange(N) % 3
    lazy = build(blocks(X, convert=alternating()), y, weights=weights)
    assert_same_assessment(lazy, build(X, y, weights=weights), getattr(fa, method)(lazy))


def test_compare_pairs_rows_across_chunks_and_storage():
    X, y = simulate("Logistic", N, 3)

    def compared(*stores):
        models = [fa.Logistic(store(X[:, k:]), y) for k, store in enumerate(stores)]
        return fa.compare({k: (m, fa.laplace(m)) for k, m in enumerate(models)}).to_pandas()

    expected, split = compared(*[np.asarray] * 3), lambda X: da.from_array(X, 77)
    for stores in ([blocks, split, np.asarray], [np.asarray, blocks, split]):
        pd.testing.assert_frame_equal(compared(*stores), expected, atol=1e-2)


def test_loss_and_its_derivatives():
    (X, y), w = simulate("Softmax", N, 2), np.linspace(-1, 1, 6)
    lazy, local = fa.Softmax(blocks(X), y), fa.Softmax(X, y)
    for name in ("loss", "loss_gradient", "loss_hessian"):
        np.testing.assert_allclose(getattr(lazy, name)(w), getattr(local, name)(w), 1e-10)
    np.testing.assert_allclose(lazy.loss_hessian_vector(w, w), local.loss_hessian(w) @ w, 1e-10)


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


def counted(X, reads):
    return X.map_blocks(lambda block: reads.append(len(block)) or block, meta=np.empty((0, 0)))


@pytest.mark.parametrize("family", FAMILIES)
def test_predictions_are_lazy(family):
    (X, y), reads = simulate(family, N, 3), []
    post = fa.laplace(getattr(fa, family)(X, y))
    offset = None if family == "Softmax" else np.linspace(-1, 1, N)

    def predictions(X, offset):
        calls = post.predict, post.predict_band
        return *post.linear_predictor(X, offset=offset), *[f(X, offset=offset) for f in calls]

    lazy = predictions(
        counted(blocks(X), reads), None if offset is None else da.from_array(offset, 99)
    )
    assert not reads
    for found, expected in zip(lazy, predictions(X, offset), strict=True):
        assert isinstance(found, da.Array) and found.chunks[0] == SIZES
        assert found.shape == expected.shape
        np.testing.assert_allclose(found.compute(), expected, 1e-8)
    assert post.predict(blocks(X[:0], (0,))).compute().shape == (0, *lazy[2].shape[1:])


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
        "'a' has type.*get_dummies": lambda: fa.Logistic(frame.astype({"a": str}), y),
        "more than one column named 'a'": lambda: fa.Logistic(frame[["a", "a"]], y),
        "from_delayed": lambda: fa.Logistic(dask.delayed(X), y),
        r"from row 151 has shape \(200, 3\)": lambda: fa.Logistic(wrong, y),
        'Dask X has no implicit.*covariance="diagonal"': lambda: fa.vi(
            fa.Logistic(lazy, y), covariance="implicit"
        ),
        "Dask.*get_dummies": lambda: fa.Logistic.from_formula("y ~ a", frame),
        r"Dask.*compute\(\)": lambda: fa.Network(lazy, y),
        "map_partitions": lambda: fa.vi(fa.Logistic.from_formula("y ~ C(w)", table())).predict(
            frame
        ),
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
    wrap = pytest.importorskip("xarray").DataArray
    agree(fa.laplace(fa.Logistic(wrap(X), wrap(y))), fa.laplace(fa.Logistic(X, y)))


def test_the_scheduler_changes_no_bit_and_a_posterior_keeps_no_rows():
    X, y = simulate("Logistic", 5000, 3)
    model = fa.Logistic(da.from_array(X, (250, -1)), y)
    post = fa.ep(model)
    with dask.config.set(scheduler="synchronous"):
        np.testing.assert_array_equal(fa.ep(model).cov, post.cov)
    assert len(pickle.dumps(post)) < 5000


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    quick = {"distributed.worker.profile.enabled": False}
    with dask.config.set(quick), LocalCluster(n_workers=2, threads_per_worker=1, **options) as made:
        yield made


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.mark.parametrize(
    ("family", "method", "covariance", "convert"),
    [
        ("Probit", "laplace", "full", np.asarray),
        ("Poisson", "vi", "diagonal", sparse.csr_array),
        ("Softmax", "laplace", "full", sparse.csr_array),
    ],
)
def test_on_a_cluster(client, family, method, covariance, convert):
    (X, y), build, fit = simulate(family, 30_000, 3), getattr(fa, family), getattr(fa, method)
    lazy, weights = blocks(X, (9000, 0, 11_000, 10_000), convert).persist(), np.arange(len(y)) % 3
    post = fit(build(lazy, da.from_array(y, 7000), weights=weights), covariance=covariance)
    agree(post, fit(build(X, y, weights=weights), covariance=covariance))
    np.testing.assert_allclose(post.predict(lazy)[:50].compute(), post.predict(X[:50]), 1e-8)


def test_a_frame_on_a_cluster(client, tmp_path):
    whole = table().assign(y=lambda frame: np.array(["no", "yes"])[frame.y])
    whole.loc[431, "o"] = np.nan
    dd.from_pandas(whole, 4).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    post, expected = (
        fa.laplace(fa.Logistic(frame[["a", "c"]], frame.y)) for frame in (lazy, whole)
    )
    agree(post, expected)
    with pytest.raises(ValueError, match="X is NaN at row 431, column 'o'"):
        fa.Logistic(lazy[["a", "o"]], lazy.y)


def test_assessment_on_a_cluster(client):
    X, y = simulate("Logistic", N, 3)
    local = fa.Logistic(X, y)
    assert_same_assessment(fa.Logistic(blocks(X), y), local, fa.vi(local))


def test_a_worker_killed_in_the_middle_of_a_fit_changes_no_bit(client, tmp_path):
    X, y = simulate("Logistic", N, 3)
    reads, fuse = tmp_path / "reads", tmp_path / "fuse"
    reads.mkdir()

    def read(block):
        """Once lit, the fuse kills the worker that makes the read whose number it holds."""
        (reads / uuid.uuid4().hex).touch()
        try:
            if len(os.listdir(reads)) >= int(fuse.read_text()):
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        except FileNotFoundError:
            pass
        return block

    model = fa.Logistic(da.from_array(X, (200, -1)).map_blocks(read, meta=X[:0]), y)
    before, expected = len(os.listdir(reads)), fa.ep(model)
    after, workers = len(os.listdir(reads)), set(client.run(os.getpid).values())
    fuse.write_text(str(after + 3 * (after - before) // 4))  # when the workers hold EP's sites
    post = fa.ep(model)
    client.wait_for_workers(2)
    assert len(workers - set(client.run(os.getpid).values())) == 1
    np.testing.assert_array_equal(post.mean, expected.mean)
    np.testing.assert_array_equal(post.cov, expected.cov)
    agree(post, fa.ep(fa.Logistic(X, y)))
