"""Data in Dask's forms, and comparisons with the same data in memory."""

import uuid

import dask.array as da
import numpy as np
import pandas as pd
from scipy import sparse

import fastapprox as fa
from tests.oracles import assert_close, simulate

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


def alternating():
    kinds = iter([sparse.csr_array, np.asarray] * 3)
    return lambda part: next(kinds)(part)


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
