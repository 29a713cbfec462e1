"""Lazy predictions."""

import dask.array as da
import numpy as np
import pytest

import fastapprox as fa
from tests.design.on_dask.cases import FAMILIES, SIZES, N, blocks
from tests.oracles import simulate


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
