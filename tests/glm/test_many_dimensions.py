"""The implicit and n x n forms at sizes where they matter, and the size limits."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian import implicit
from tests.oracles import simulate


def one_hot(n, d, per_row=20):
    rng = np.random.default_rng(0)
    columns = (d * rng.random(n * per_row) ** 3).astype(int)
    X = sparse.csr_array((np.ones(n * per_row), (np.arange(n).repeat(per_row), columns)), (n, d))
    return X, X @ rng.normal(0, 0.4, d) + rng.logistic(size=n) > 0


@pytest.mark.parametrize(("method", "tol"), [(fa.laplace, 1e-3), (fa.vi, 0.05)])
def test_implicit_against_full(method, tol):
    X, y = one_hot(20_000, 2_000)
    model = fa.Logistic(X, y, prior=fa.Normal())
    full, post = method(model), method(model, covariance="implicit")
    assert post.converged and (full.covariance, post.covariance) == ("full", "implicit")
    assert np.abs((post.mean - full.mean) / full.sd).max() < tol
    assert np.quantile(np.abs(post.sd / full.sd - 1), 0.95) < 0.05
    assert np.std((post.sd - full.sd)[1:] / post.sd_se[1:]) == pytest.approx(1, abs=0.2)
    assert abs(post.log_evidence - full.log_evidence) < 3 * post.log_evidence_se
    some = [0, 1, 50, 2000]
    np.testing.assert_allclose(post.marginal(some).sd, full.sd[some], rtol=0.01)
    np.testing.assert_allclose(post.predict(X[:500]), full.predict(X[:500]), atol=0.01)


def peak_bytes(call):
    call()  # compile first
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize("shape", [(200_000, 5), (100, 200_000)])
def test_nothing_is_quadratic_in_the_longer_side(method, shape):
    X = np.random.default_rng(0).standard_normal(shape, np.float32)

    def use():
        model = fa.Logistic(X, X[:, 0] + X[::-1, 0] > 0)
        post = method(model)
        post.sd, post.sample(2), post.predict(X[:5]), post.marginal([0, 3]), fa.loo(model, post)
        return post

    post, peak = peak_bytes(use)
    assert post.converged and post.covariance == "full" and peak < 5e8  # a square: 3e11
    if shape[1] > shape[0]:
        for name in "cov", "scale":
            with pytest.raises(ValueError, match=r"200,001 x 200,001 array of 320.0 GB.*marginal"):
                getattr(post, name)


@pytest.mark.parametrize("covariance", ["auto", "diagonal"])
def test_a_large_sparse_problem_takes_memory_in_step_with_its_entries(covariance):
    X, y = one_hot(40_000, 50_000, 8)
    model = fa.Logistic(X, y)
    post, peak = peak_bytes(lambda: fa.laplace(model, covariance=covariance))
    assert post.converged and peak < 5e8
    assert post.covariance == ("implicit" if covariance == "auto" else "diagonal")
    with pytest.raises(ValueError, match=r"GB.*implicit"):
        fa.laplace(model, covariance="full")
    with pytest.raises(ValueError, match=r"fa\.laplace"):
        fa.ep(model)


@pytest.mark.parametrize("covariance", ["full", "implicit"])
@pytest.mark.parametrize("store", [np.array, sparse.csr_array])
def test_a_posterior_that_keeps_rows_is_safe_from_later_changes(covariance, store):
    X, y = simulate("Logistic", 20, 60)
    held = store(X)
    post = fa.laplace(fa.Logistic(held, y), covariance=covariance)
    before = post.marginal([1, 2]).cov
    held *= 0
    assert np.array_equal(post.marginal([1, 2]).cov, before)


def test_the_fewest_draws_give_the_sds_of_rows_and_of_fixed_effects(monkeypatch, tmp_path):
    monkeypatch.setattr(implicit, "draw_count", lambda *_: 16)
    rng = np.random.default_rng(0)
    data = {"a": rng.integers(150, size=2000), "b": rng.integers(100, size=2000)}
    data["w"] = rng.normal(size=150)[data["a"]]
    effects = rng.normal(size=150)[data["a"]] + rng.normal(size=100)[data["b"]]
    data["y"] = data["w"] + effects + rng.logistic(size=2000) > 0
    model = fa.Logistic.from_formula("y ~ w + (1 | a) + (1 | b)", data)
    fa.laplace(model, covariance="implicit").save(tmp_path / "post.npz")
    post = fa.load(tmp_path / "post.npz")
    assert_allclose(post.sd[:2], post.marginal([0, 1]).sd, rtol=1e-3)
    rows = {name: values[:50] for name, values in data.items()}
    errors = post.linear_predictor(rows)[1] / post.contrast(post.design(rows)).sd - 1
    assert np.sqrt(np.mean(errors**2)) < 0.06  # the draws alone give 0.18
