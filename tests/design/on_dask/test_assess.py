"""Assessments on Dask give what they give in memory."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import fastapprox as fa
from tests.design.on_dask.cases import FAMILIES, N, alternating, assert_same_assessment, blocks
from tests.oracles import simulate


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
