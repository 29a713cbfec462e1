"""The scheduler, and the loss of a worker, change nothing."""

import gc
import os
import pickle
import signal
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from tests.design.on_dask.cases import (
    N,
    agree,
    assert_same_assessment,
    blocks,
    table,
)
from tests.oracles import simulate


def test_the_scheduler_changes_no_bit_and_a_posterior_keeps_no_rows():
    X, y = simulate("Logistic", 5000, 3)
    model = fa.Logistic(da.from_array(X, (250, -1)), y)
    post = fa.ep(model)
    with dask.config.set(scheduler="synchronous"):
        np.testing.assert_array_equal(fa.ep(model).cov, post.cov)
    assert len(pickle.dumps(post)) < 5000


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


def test_persisted_rows_live_as_long_as_the_model_or_the_prediction(client):
    X, y = simulate("Logistic", N, 3)
    model, post = fa.Logistic(blocks(X).persist(), y), fa.laplace(fa.Logistic(X, y))
    lazy = post.predict(blocks(X).persist())
    gc.collect()
    agree(fa.laplace(model), post)
    np.testing.assert_allclose(lazy.compute(), post.predict(X), 1e-8)


def test_a_samplers_result_is_assessed_and_predicts_on_a_cluster(client):
    X, y = simulate("Poisson", N, 2)
    post, lazy = fa.mcmc(fa.Poisson(X, y), ess=100), blocks(X)
    assert fa.loo(fa.Poisson(lazy, y), post).elpd == pytest.approx(
        fa.loo(fa.Poisson(X, y), post).elpd
    )
    np.testing.assert_allclose(post.predict(lazy).compute(), post.predict(X))
