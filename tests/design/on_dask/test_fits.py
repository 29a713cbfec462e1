"""Fits on Dask give what they give in memory."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.solvers.dense import DenseSolver
from tests.design.on_dask.cases import FAMILIES, N, agree, blocks
from tests.oracles import Oracle, assert_close, simulate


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
    if (family, method) == ("Softmax", "vi"):  # on the same fixed points
        agree(post, fit(fa.Softmax(X, y, prior=fa.Normal()), covariance=covariance))
    else:
        options = {"diagonal": True} if covariance == "diagonal" else {}
        assert_close(post, getattr(Oracle(family, X, y), method)(**options))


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
    steering = DenseSolver().first_guess(objective, objective.start())[1]
    expected = fa.laplace(fa.Logistic(X, y)).sd ** 2
    np.testing.assert_allclose(steering.factor.variances[1:], expected[1:], 0.3)


def test_monte_carlo_vi():
    X, y = simulate("Logistic", N, 3)
    agree(fa.vi(fa.Logistic(blocks(X), y), draws=64), fa.vi(fa.Logistic(X, y), draws=64))
