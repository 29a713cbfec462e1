"""The sparse form, with its pattern and Gram matrix summed on the workers."""

import dask
import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian.sparse import Sparse
from fastapprox.glm.solvers import choice
from tests.design.on_dask.cases import N, agree, alternating, blocks
from tests.gaussian.test_sparse import random_design


def problem():
    rng = np.random.default_rng(0)
    X = random_design(rng, N, 700, 2)[0]
    X[:, 0] = 1e9 + 100 * rng.random(N)
    return X, X[:, 1] + rng.logistic(size=N) > 0


def test_on_a_cluster(client):
    X, y = problem()
    post = fa.laplace(fa.Logistic(blocks(X, convert=sparse.csr_array), y))
    assert isinstance(post._form, Sparse)
    local = fa.laplace(fa.Logistic(sparse.csr_array(X), y))
    agree(post, local, 1e-6)
    new = sparse.csr_array(X + np.roll(X, 1, 0) * (np.arange(700) > 0))
    found = post.predict(blocks(new, convert=sparse.csr_array)).compute()
    np.testing.assert_allclose(found, local.predict(new), atol=1e-6)


@pytest.mark.parametrize("method", [fa.vi, fa.ep])
def test_dense_blocks_among_sparse_ones(method, monkeypatch):
    monkeypatch.setattr(choice, "_SPARSE_OVERHEAD", -np.inf)
    X, y = problem()
    with dask.config.set(scheduler="synchronous"):
        post = method(
            fa.Logistic(blocks(X, convert=alternating()), y, prior=fa.Normal(autoscale=True))
        )
    assert isinstance(post._form, Sparse)
    agree(post, method(fa.Logistic(sparse.csr_array(X), y, prior=fa.Normal(autoscale=True))))
