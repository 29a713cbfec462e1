"""What the linear, negative binomial, gamma and ordinal models owe to every regression."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastapprox as fa

SLOPES, CUTPOINTS = np.array([0.5, -0.3]), np.array([0.0, 1.0, 2.5])
# Each model's draws of y at a linear predictor, and the true value of its dispersion.
DRAWS = {
    fa.Linear: (lambda eta, rng: rng.normal(eta, 0.8), [0.8]),
    fa.Gamma: (lambda eta, rng: rng.gamma(3, np.exp(eta) / 3), [3]),
    fa.NegativeBinomial: (lambda eta, rng: rng.poisson(rng.gamma(2, np.exp(eta) / 2)), [2]),
    fa.Ordinal: (lambda eta, rng: np.searchsorted(CUTPOINTS, rng.logistic(eta)), []),
}
pytestmark = pytest.mark.parametrize("kind", DRAWS)


def frame(kind, n, levels=1, sd=0.0):
    rng = np.random.default_rng(3)
    X, g = rng.normal(size=(n, 2)) * [1, 1] + [1, 0], np.arange(n) % levels
    X[:, 1], days = X[:, 1] > 0.5, rng.uniform(0.5, 2, n)
    eta = 1 + X @ SLOPES + np.log(days) + sd * rng.normal(size=levels)[g]
    y = DRAWS[kind][0](eta, rng)
    return pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "days": days, "g": g, "y": y})


def arrays(kind, n):
    data = frame(kind, n)
    return data[["a", "b"]].to_numpy(), data["y"].to_numpy(), np.log(data["days"].to_numpy())


def assert_same(post, expected, off=3e-3):
    assert_allclose((post.mean - expected.mean) / expected.sd, 0, atol=off)
    assert_allclose(post.sd, expected.sd, rtol=off)
    assert_allclose(post.hyper.mean, expected.hyper.mean, rtol=off)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_a_weight_repeats_a_row(kind, method):
    (X, y, offset), weights = arrays(kind, 120), np.resize([2, 0, 1, 3], 120)
    rows = np.arange(120).repeat(weights)
    models = kind(X, y, offset=offset, weights=weights), kind(X[rows], y[rows], offset=offset[rows])
    post, expected = map(method, models)
    assert_same(post, expected)
    assert_allclose(post.log_evidence, expected.log_evidence, atol=0.01)
    assert_allclose(fa.loo(models[0], post).elpd, fa.loo(models[1], expected).elpd, atol=0.02)


@pytest.mark.parametrize("storage", ["sparse", "float32", "file", "dask", "sparse dask"])
def test_storage_changes_nothing(kind, storage, tmp_path):
    X, y, offset = arrays(kind, 300)
    np.save(tmp_path / "X.npy", X)
    stored = {
        "sparse": sparse.csc_array(X),
        "float32": X.astype(np.float32),
        "file": np.load(tmp_path / "X.npy", mmap_mode="r"),
        "dask": da.from_array(X, chunks=(170, 2)),
        "sparse dask": da.from_array(X, chunks=(170, 2)).map_blocks(sparse.csr_matrix),
    }[storage]
    models = [kind(each, y, offset=offset) for each in (stored, X)]
    post, expected = map(fa.laplace, models)
    assert_same(post, expected)
    assert_allclose(post.predict(stored, offset=0), expected.predict(X, offset=0), rtol=1e-3)
    assert_allclose(fa.loo(models[0], post).elpd, fa.loo(models[1], expected).elpd, atol=0.01)


def test_known_values_are_recovered_from_many_groups(kind):
    data = frame(kind, 20_000, 500, 0.6)
    post = fa.vi(kind.from_formula("y ~ a + b + offset(log(days)) + (1 | g)", data))
    truth = np.append(CUTPOINTS - 1 if kind is fa.Ordinal else 1, SLOPES)
    assert_allclose((post.mean[: len(truth)] - truth) / post.sd[: len(truth)], 0, atol=3.5)
    assert_allclose((post.hyper.mean - [0.6, *DRAWS[kind][1]]) / post.hyper.sd, 0, atol=3.5)


def test_known_values_are_recovered_from_many_rows(kind):
    X, y, offset = arrays(kind, 200_000)
    post = fa.laplace(kind(X, y, offset=offset))
    truth = np.append(CUTPOINTS - 1 if kind is fa.Ordinal else 1, SLOPES)
    assert_allclose((post.mean - truth) / post.sd, 0, atol=3.5)
    assert_allclose((post.hyper.mean - DRAWS[kind][1]) / post.hyper.sd, 0, atol=3.5)


def test_a_formulas_offset_is_computed_again(kind):
    data = frame(kind, 100)
    post = fa.laplace(kind.from_formula("y ~ a + b + offset(log(days))", data))
    expected = fa.laplace(kind.from_formula("y ~ a + b", data, offset=np.log(data["days"])))
    assert_same(post, expected)
    new = data.assign(days=7.0)
    assert_allclose(post.predict(new), expected.predict(new, offset=np.log(7)), rtol=1e-3)


@pytest.mark.parametrize("prior", [None, fa.Flat()])
def test_updating_comes_near_one_fit(kind, prior):
    X, y, offset = arrays(kind, 1500)
    post = prior
    for rows in np.split(np.arange(1500), [600, 601, 1000]):
        post = fa.laplace(kind(X[rows], y[rows], offset=offset[rows], prior=post)).without_rows()
    whole = fa.laplace(kind(X, y, offset=offset))
    assert_allclose((post.mean - whole.mean) / whole.sd, 0, atol=0.15)
    assert_allclose(post.sd, whole.sd, rtol=0.03)
    assert_allclose((post.hyper.mean - whole.hyper.mean) / whole.hyper.sd, 0, atol=0.3)
    # A flat prior's fit holds the dispersion at its mode, so its sd is carried on only roughly.
    assert_allclose(post.hyper.sd, whole.hyper.sd, rtol=0.1 if prior is None else 0.2)


def test_an_update_takes_new_levels_and_learns_their_sd(kind):
    data, formula = frame(kind, 400, 10, 0.7), "y ~ a + (1 | g)"
    first = fa.laplace(kind.from_formula(formula, data[data["g"] < 8]))
    model = kind.from_formula(formula, data[data["g"] >= 8], prior=first)
    post, whole = fa.laplace(model), fa.laplace(kind.from_formula(formula, data))
    assert (post.names, post.hyper.names) == (whole.names, whole.hyper.names)
    assert_allclose((post.hyper.mean - whole.hyper.mean) / whole.hyper.sd, 0, atol=0.3)
    assert_allclose((post.mean - whole.mean) / whole.sd, 0, atol=0.5)
    assert fa.loo(model, post).reliable


def test_a_wide_update_equals_a_direct_one(kind):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 90)) + 2, frame(kind, 30)["y"].to_numpy()
    dim = kind(X, y).dim
    mean = np.append(np.arange(dim - 90), np.zeros(90))
    diagonal, dense = (
        fa.Gaussian(mean, scale=np.full(dim, 0.1)),
        fa.Gaussian(mean, cov=np.eye(dim) / 100),
    )
    assert_same(*(fa.laplace(kind(X, y, prior=prior)) for prior in (diagonal, dense)), off=0.01)


def test_saving_keeps_predictions(kind, tmp_path):
    data = frame(kind, 150, 6, 0.5)
    known = {fa.Linear: {"noise_sd": 0.8}, fa.Gamma: {"shape": 3}}.get(kind, {})
    post = fa.laplace(kind.from_formula("y ~ a + offset(log(days)) + (1 | g)", data, **known))
    post.save(tmp_path / "post.npz")
    loaded, new = fa.load(tmp_path / "post.npz"), data.assign(g=data["g"] + 1)
    assert str(loaded) == str(post)
    assert_allclose(loaded.predict(new), post.predict(new))
    assert_array_equal(loaded.simulate(new, 5, seed=0), post.simulate(new, 5, seed=0))


def test_the_sampler_and_check_agree_with_ep(kind):
    X, y, offset = arrays(kind, 150)
    model = kind(X, y, offset=offset)
    post, exact = fa.ep(model), fa.mcmc(model)
    assert_same(exact, post, off=0.1)
    sd = post.predict_draws(X, offset=0, seed=0).std(0)
    assert_allclose((exact.predict(X, offset=0) - post.predict(X, offset=0)) / sd, 0, atol=0.1)
    assert_allclose(
        exact.linear_predictor(X, offset=0), post.linear_predictor(X, offset=0), atol=0.05
    )
    assert_allclose(fa.loo(model, exact).elpd, fa.loo(model, post).elpd, atol=1.5)
    assert fa.check(model, post).mean_error < 0.15


def test_forgetting_all_returns_to_the_prior(kind):
    post = fa.laplace(kind.from_formula("y ~ a + b + (1 | g)", frame(kind, 200, 5, 0.5)))
    assert_allclose(post.forget(0).sd[-7:], post.prior.sd, rtol=1e-6)
    assert (post.forget(0.5).sd > post.sd).all()


def test_a_spike_and_slab_finds_the_true_column(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6))
    post = fa.ep(kind(X, DRAWS[kind][0](1 + X[:, 2], rng), prior=fa.SpikeSlab(expected=1)))
    assert_array_equal(post.inclusion[-6:] > 0.5, np.arange(6) == 2)
    assert_array_equal(post.inclusion[:-6], 1)


def test_compare_prefers_the_true_columns(kind):
    data = frame(kind, 300)
    models = {f: kind.from_formula(f"y ~ {f} + offset(log(days))", data) for f in ("b", "a + b")}
    table = fa.compare({f: (model, fa.laplace(model)) for f, model in models.items()}).to_pandas()
    assert table.index[0] == "a + b"
    assert table.loc["b", "evidence_diff"] < -5


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
@pytest.mark.parametrize("covariance", ["diagonal", "implicit"])
def test_the_other_forms_find_the_same_mean(kind, covariance, method):
    X, y, offset = arrays(kind, 300)
    model = kind(X, y, offset=offset)
    post, full = method(model, covariance=covariance), method(model)
    assert_allclose((post.mean - full.mean) / full.sd, 0, atol=0.1)
    assert_allclose(post.hyper.mean, full.hyper.mean, rtol=0.05)
