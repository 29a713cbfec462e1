"""Fits through the sparse form, against the dense form on the same numbers."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian.sparse import Sparse
from fastapprox.glm import engine
from fastapprox.glm.building import narrowing
from fastapprox.glm.solvers import choice, newton
from tests.gaussian.test_sparse import random_design
from tests.glm.test_many_dimensions import one_hot, peak_bytes

METHODS = [fa.laplace, fa.vi, fa.ep]


@pytest.fixture(autouse=True, scope="module")
def sparse_however_small():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "_SPARSE_OVERHEAD", -np.inf)
        patch.setattr(engine, "fit_compiled", lambda *_: None)
        yield


def is_sparse_form(post):
    form = getattr(post._form, "base", post._form)  # an average over hyperparameters wraps it
    return isinstance(form, Sparse) and post.covariance == "full" and post.converged


def assert_same(post, dense, tol=1e-4):
    assert is_sparse_form(post) and not is_sparse_form(dense)
    assert_allclose((post.mean - dense.mean) / dense.sd, 0, atol=tol)
    assert_allclose(post.sd, dense.sd, rtol=tol)
    assert_allclose(post.log_evidence, dense.log_evidence, atol=100 * tol)


def both(family, X, y, method=fa.laplace, **options):
    return [method(family(held, y, **options), tol=1e-6) for held in (sparse.csr_array(X), X)]


def problem(n=300, d=120, each=3, seed=0):
    rng = np.random.default_rng(seed)
    X = random_design(rng, n, d, each)[0] / 2
    return X, X @ rng.normal(size=d) + rng.logistic(size=n) > 0


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.integers(0, 2**30),
    st.sampled_from(METHODS),
    st.sampled_from([fa.Logistic, fa.Probit, fa.Poisson]),
    st.booleans(),
    st.sampled_from(["", "dense row", "timestamp", "weights"]),
)
def test_random_patterns_with_empty_rows_and_columns(seed, method, family, intercept, hardship):
    rng = np.random.default_rng(seed)
    X, y = problem(rng.integers(40, 200), rng.integers(2, 150), rng.integers(1, 4), seed)
    X[-1], X[:, -1], options = 0, 0, {"intercept": intercept, "prior": fa.Normal(0.1, 0.7)}
    if hardship == "dense row":
        X[0] = 0.1
    elif hardship == "timestamp" and intercept:
        X[:, 0], options["prior"] = 1.7e9 + 1e3 * rng.random(len(X)), None
    elif hardship == "weights":
        options.update(weights=rng.integers(3, size=len(X)), offset=rng.normal(0, 0.3, len(X)))
    assert_same(*both(family, X, 1 * y, method, **options))


def test_everything_after_the_fit(tmp_path):
    (X, y), (new, _) = problem(), problem(50, seed=1)
    post, dense = both(fa.Logistic, X, y, fa.ep)
    post.save(tmp_path / "post.npz")
    for copy in (post, fa.load(tmp_path / "post.npz"), pickle.loads(pickle.dumps(post))):
        assert_same(copy, dense)
        for rows in (new, sparse.csr_array(new), sparse.csr_array(new[:1]), sparse.csr_array(X)):
            assert_allclose(copy.predict_band(rows), dense.predict_band(rows), atol=1e-5)
        assert_allclose(copy.sample(2, seed=0), post.sample(2, seed=0), atol=1e-12)
    assert_allclose(post.cov, dense.cov, atol=1e-4)
    assert_allclose(post.marginal([0, 7]).cov, dense.marginal([0, 7]).cov, atol=1e-5)
    assert_allclose(post.contrast(np.ones(121)).sd, dense.contrast(np.ones(121)).sd, rtol=1e-5)
    assert_allclose(post.logpdf(post.mean + post.sd), dense.logpdf(post.mean + post.sd), rtol=1e-4)
    white = np.linalg.solve(dense.scale, (post.sample(4000, seed=0) - dense.mean).T)
    assert np.abs(np.cov(white) - np.eye(121)).max() < 0.1
    model, dense_model = fa.Logistic(sparse.csr_array(X), y), fa.Logistic(X, y)
    assert_allclose(fa.loo(model, post).pointwise, fa.loo(dense_model, dense).pointwise, atol=1e-5)
    ours, theirs = fa.elbo(model, post), fa.elbo(dense_model, dense)
    assert abs(ours.value - theirs.value) < 4 * np.hypot(ours.se, theirs.se)


def test_check_finds_an_accurate_fit_so():
    rng = np.random.default_rng(0)
    X = sparse.csr_array(np.eye(12)[np.arange(600) % 12])
    model = fa.Poisson(X, rng.poisson(5, 600), prior=fa.Normal())
    post = fa.ep(model)
    assert is_sparse_form(post) and fa.check(model, post).mean_error < 0.15


@pytest.mark.parametrize("method", METHODS)
def test_a_learned_prior(method):
    X, y = problem(d=220)  # up to 200 coefficients, the mixture's covariance is held whole
    assert_same(*both(fa.Logistic, X, y, method, prior=fa.LearnedNormal()), 2e-3)


def test_softmax():
    X, _ = problem(d=60)
    y = np.argmax(X[:, :4] + np.random.default_rng(0).gumbel(size=(300, 4)), 1)
    post, dense = both(fa.Softmax, X, y)
    assert_same(post, dense)
    assert_allclose(
        post.linear_predictor(X[:9] + X[9:18]), dense.linear_predictor(X[:9] + X[9:18]), atol=1e-4
    )
    assert is_sparse_form(fa.laplace(fa.Softmax(sparse.csr_array(X[:99]), y[:99], prior=post)))


def levels(count, each, seed=0):
    rng = np.random.default_rng(seed)
    codes, x = np.arange(count * each) % count, rng.normal(size=count * each)
    y = 0.5 * x + rng.normal(0, 0.5, count)[codes] + rng.logistic(size=len(x)) > 0
    return pd.DataFrame({"x": x, "g": pd.Categorical(codes), "y": y})


def test_a_flat_prior_on_a_frame():
    frame = levels(80, 60)
    dummies = pd.get_dummies(frame[["x", "g"]], drop_first=True, dtype=float).to_numpy()
    fits = [
        fa.laplace(fa.Logistic(X, frame.y, prior=fa.Flat()), tol=1e-6)
        for X in (frame[["x", "g"]], dummies)
    ]
    assert_same(*fits)


@pytest.mark.parametrize("count", [80, 25_000])
def test_duplicates_and_separation_under_a_flat_prior_are_named(count):
    codes = np.arange(3 * count) % count
    X = sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
    y = np.arange(len(codes)) < count
    with pytest.raises(
        fa.FitError, match=rf"collinear.*: '(x6', 'x{count - 1}|x{count - 1}', 'x6)'\."
    ):
        fa.laplace(fa.Logistic(sparse.hstack([X[:, 1:], X[:, [7]]]), y, prior=fa.Flat()))
    with pytest.raises(fa.FitError, match=r"collinear.*intercept"):
        fa.laplace(fa.Logistic(X, y, prior=fa.Flat()))
    with pytest.raises(fa.FitError, match=r"separation: 'x6' can"):
        fa.laplace(fa.Logistic(X[:, 1:], y | (codes == 7), prior=fa.Flat()))


@pytest.mark.parametrize("method", METHODS)
def test_many_levels_are_exact_in_linear_memory(method, tmp_path):
    frame = levels(30_000, 4)
    model = fa.Logistic(frame[["x", "g"]], frame.y, prior=fa.Normal(0, 0.5))
    post, peak = peak_bytes(lambda: method(model))
    assert is_sparse_form(post) and peak < 1e8
    assert abs(post.mean[1] - 0.5) < 4 * post.sd[1] + 0.02
    post.save(tmp_path / "post.npz")
    assert (tmp_path / "post.npz").stat().st_size < 200 * post.dim


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("as_many_rows")
@pytest.mark.usefixtures("uncorrected")
def test_a_chain_of_updates_keeps_a_precision_and_no_rows(method):
    X, y = problem(360, 200, 2)
    post, dense = fa.Normal(0, 1), fa.Normal(0, 1)
    for rows in np.split(np.arange(360), [150, 151, 300]):
        post = method(fa.Poisson(sparse.csr_array(X[rows]), 1 * y[rows], prior=post), tol=1e-6)
        dense = method(fa.Poisson(X[rows], 1 * y[rows], prior=dense), tol=1e-6)
        assert_same(post, dense)
    assert len(post._form.pattern.rows) < 3 * np.count_nonzero(X.T @ X)


def test_untouched_columns_add_nothing_to_the_factor():
    X, y = one_hot(200, 500, 3)
    post = fa.laplace(
        fa.Logistic(sparse.hstack([X, sparse.csr_array((200, 2**17))]), y, prior=fa.Normal(0, 2))
    )
    assert is_sparse_form(post._narrow) and len(post._narrow._form.values) < 5_000
    assert_allclose(post.sd[501:], 2)


@pytest.mark.usefixtures("as_many_rows")
def test_a_chain_that_grows_says_so_once_and_the_diagonal_one_stays_level(monkeypatch):
    monkeypatch.setattr(choice, "_SLOW_UPDATE", 3e7)
    monkeypatch.setattr(narrowing, "FEWEST_EMPTY", 3_000)  # or the first batches would be smaller
    X, y = one_hot(1_800, 3_000, 6)
    full, diagonal, sizes = fa.Normal(), fa.Normal(), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in np.split(np.arange(1_800), 9):
            full = fa.laplace(fa.Logistic(X[rows], y[rows], prior=full))
            diagonal = fa.laplace(
                fa.Logistic(X[rows], y[rows], prior=diagonal), covariance="diagonal"
            )
            sizes.append(len(pickle.dumps(diagonal)))
    (warning,) = (each for each in caught if "is biased" not in str(each.message))
    assert 'covariance="diagonal"' in str(warning.message) and is_sparse_form(full)
    assert max(sizes[2:]) < 1.01 * sizes[2]  # by then it holds its last prior and its first


def test_too_many_columns_are_refused_at_once():
    X = sparse.csr_array(([1.0, 1.0], [5, 2**30 - 1], [0, 1, 2]), (2, 2**30))

    def build():
        with pytest.raises(ValueError, match=r"1,073,741,824 columns.*GB.*Hash"):
            fa.Logistic(X, [0, 1])

    assert peak_bytes(build)[1] < 1e6


@pytest.mark.parametrize(("covariance", "per_row"), [("full", 5), ("full", 3_000), ("diagonal", 5)])
def test_one_row_is_predicted_without_an_array_for_each_column(covariance, per_row, monkeypatch):
    monkeypatch.setattr(choice, "_SPARSE_OVERHEAD", 0)  # so that long rows go to the n x n form
    X, y = one_hot(61, 2**15, per_row)
    post, row = fa.laplace(fa.Logistic(X[:60], y[:60]), covariance=covariance), X[[60]]
    row = sparse.csr_array((row.data[:5], row.indices[:5], [0, 5]), row.shape)
    band, peak = peak_bytes(lambda: post.linear_predictor(row))
    assert peak < 2**15
    assert_allclose(band, post.linear_predictor(row.toarray()), rtol=1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("intercept", [False, True])
def test_mostly_empty_columns_in_a_chain(method, intercept):
    X, y = problem(60, 400, 2)
    post = dense = fa.Normal(0.1, np.linspace(0.5, 2, 400))
    for rows in (slice(30), slice(30, 60)):
        models = (
            fa.Logistic(held, y[rows], prior=prior, intercept=intercept)
            for held, prior in ((sparse.csr_array(X[rows]), post), (X[rows], dense))
        )
        post, dense = (method(model, tol=1e-6) for model in models)
        assert_same(post, dense)
        assert len(post._form.apart) > 200
        assert_allclose(post.predict(sparse.csr_array(X)), dense.predict(X), atol=1e-5)


def test_batches_of_one_row_fill_nothing():
    X, y = one_hot(420, 2_000, 3)
    post = fa.laplace(fa.Logistic(X[:400], y[:400], prior=fa.Normal()))
    before = len(post._narrow._form.pattern.rows)
    for row in range(400, 420):
        post = fa.laplace(fa.Logistic(X[[row]], y[[row]], prior=post))
    assert len(post._narrow._form.pattern.rows) < before + 600


@pytest.mark.parametrize("field", ["order", "starts", "rows", "values"])
def test_a_damaged_pattern_does_not_load(field, tmp_path):
    X, y = problem()
    fa.laplace(fa.Logistic(sparse.csr_array(X), y)).save(tmp_path / "post.npz")
    with np.load(tmp_path / "post.npz") as file:
        arrays = dict(file)
    name = json.loads(arrays["header"].tobytes())["posterior"]["form"][field]
    arrays[name] = arrays[name][1:] if field == "values" else arrays[name] + 1
    np.savez(tmp_path / "post.npz", **arrays)
    with pytest.raises(ValueError, match="do not fit together"):
        fa.load(tmp_path / "post.npz")


@pytest.mark.parametrize(("family", "sd"), [(fa.Logistic, 1), (fa.Logistic, 3), (fa.Poisson, 1)])
def test_vi_saves_sweeps_where_a_factor_is_slow(family, sd, monkeypatch):
    X, y = one_hot(300, 300, 5)
    model = family(X, 1 * y, prior=fa.Normal(0, sd))
    plain = fa.vi(model, tol=1e-5)
    monkeypatch.setattr(newton, "_SLOW", 0)
    post = fa.vi(model, tol=1e-5)
    assert post.converged and post.n_iter < plain.n_iter
    assert_allclose((post.mean - plain.mean) / plain.sd, 0, atol=1e-4)
    assert_allclose(post.sd, plain.sd, rtol=1e-4)
