import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.special import expit, softmax

import fastapprox as fa
from fastapprox.families import class_probabilities
from tests.results.fits import KINDS, arrays, curve, fitted, trial


@pytest.mark.parametrize("kind", KINDS)
def test_draws_agree_with_the_prediction_and_its_band(kind):
    post, X = fitted(kind)
    draws, band = post.predict_draws(X, 4000, seed=0), post.predict_band(X, 0.8)
    assert draws.shape == (4000, *band.shape[:-1])
    assert (abs(draws.mean(0) - post.predict(X)) < 0.15 * draws.std(0)).all()
    assert_allclose(((band[..., 0] < draws) & (draws < band[..., 1])).mean(0), 0.8, atol=0.06)


@pytest.mark.parametrize("kind", KINDS)
def test_simulated_responses_average_to_the_prediction(kind):
    post, X = fitted(kind)
    y, mean = post.simulate(X, 4000, seed=0), post.predict(X)
    assert y.shape == (4000, 20)
    if post.classes is not None:
        y = (y[..., None] == post.classes)[..., slice(None) if mean.ndim == 2 else -1]
    assert (abs(y.mean(0) - mean) < 0.1 * y.std(0) + 0.002).all()


@pytest.mark.parametrize("kind", ["dense", "mcmc", "softmax", "poisson", "network weight"])
def test_a_loaded_result_gives_the_same_draws(kind, tmp_path):
    post, X = fitted(kind)
    post.save(tmp_path / "post.npz")
    loaded = fa.load(tmp_path / "post.npz")
    assert_allclose(loaded.predict_draws(X, 5, seed=1), post.predict_draws(X, 5, seed=1))
    assert post.simulate(X, 5, seed=1).tolist() == loaded.simulate(X, 5, seed=1).tolist()


@pytest.mark.parametrize("kind", ["dense", "diagonal", "subspace", "sparse", "groups", "mcmc"])
def test_draws_are_joint(kind):
    post, X = fitted(kind)
    draws = post.predict_draws(X, 8000, seed=0)
    Z = post.design(X)
    expected = Z @ post.cov @ Z.T
    sd = np.sqrt(expected.diagonal())
    assert_allclose(
        (np.cov(np.log(draws / (1 - draws)).T) - expected) / np.outer(sd, sd), 0, atol=0.07
    )


def test_a_sampler_s_predictions_are_statistics_of_its_draws():
    post, X = fitted("mcmc")
    eta = post.design(X) @ post._points
    assert_allclose(post.linear_predictor(X), [eta.mean(1), eta.std(1)])
    assert_allclose(post.predict(X, offset=0.5), expit(eta + 0.5).mean(1))
    assert_allclose(post.predict_band(X, 0.9).T, np.quantile(expit(eta), [0.05, 0.95], axis=1))


def test_a_sampler_predicts_lazily():
    da = pytest.importorskip("dask.array")
    X, y = arrays(100, 2)
    post = fa.mcmc(fa.Poisson(X, y), ess=200)
    for call in (post.predict, post.predict_band, post.predict_interval):
        assert_allclose(call(da.from_array(X, (30, 2))).compute(), call(X))
    with pytest.raises(TypeError, match=r"X.compute\(\)"):
        post.simulate(da.from_array(X))


@pytest.mark.parametrize("kind", ["groups", "mcmc", "poisson"])
def test_rows_of_one_new_level_share_its_effect(kind):
    post = fitted(kind)[0]
    rows = {"age": 50, "drug": "low", "days": 1.0, "clinic": ["new", "other", "new", "c1"]}
    draws = post.predict_draws(rows, 6000, seed=0)
    eta = np.log(draws if kind == "poisson" else draws / (1 - draws))
    assert_allclose(eta[:, 0], eta[:, 2])
    assert abs(np.corrcoef(eta[:, 0], eta[:, 1])[0, 1]) < 0.3
    assert_allclose(eta.std(0), post.linear_predictor(rows)[1], rtol=0.06)
    assert np.ptp(post.predict_draws(rows, 3, seed=0, groups="zero"), axis=1).max() < 1e-12
    del rows["clinic"]
    apart = post.predict_draws([rows, rows], 3, seed=0, groups="new")
    assert (apart[:, 0] != apart[:, 1]).all()


def test_a_new_level_of_a_softmax_treats_the_classes_alike():
    post, X = fitted("softmax")
    draws = post.predict_draws(X[:2], 6000, seed=0, groups="new")
    eta = np.log(draws[..., 1:] / draws[..., :1])
    assert_allclose(eta.std(0), post.linear_predictor(X[:2], groups="new")[1], rtol=0.06)
    assert_allclose(draws.mean(0), post.predict(X[:2], groups="new"), atol=0.01)


def test_offsets_enter_the_draws():
    post, X = fitted("poisson")
    plain = post.predict_draws(X, 4, seed=0)
    assert_allclose(post.predict_draws(X.assign(days=2 * X.days), 4, seed=0), 2 * plain)
    assert_allclose(post.predict_draws(X, 4, seed=0, offset=-np.log(X.days)), plain / X.days.values)


def test_trials_give_binomial_counts():
    post, X = fitted("groups")
    X = X.assign(n=np.arange(20) * 5)
    y = post.simulate(X, 4000, seed=0, trials="n")
    assert (y <= X.n.values).all()
    assert_allclose(y.mean(0), X.n * post.predict(X), rtol=0.05)
    with pytest.raises(ValueError, match="whole number"):
        post.simulate(X, trials=1.5)
    with pytest.raises(ValueError, match="two outcomes"):
        fitted("poisson")[0].simulate(X, trials=2)


@pytest.mark.parametrize("kind", ["dense", "softmax", "poisson", "mcmc", "network grade"])
def test_no_rows_give_no_draws(kind):
    post, X = fitted(kind)
    assert post.predict_draws(X[:0], 3).shape == (3, *post.predict(X[:0]).shape)
    assert post.simulate(X[:0], 3).shape == (3, 0)


def test_refusals():
    post, X = fitted("dense")
    with pytest.raises(ValueError, match="NaN at row 1, column 2"):
        post.predict_draws(np.where(X[1, 2] == X, np.nan, X))
    with pytest.raises(ValueError, match="fewer draws or rows"):
        post.simulate(X, 10**9)
    with pytest.raises(ValueError, match="draws must be at least 1"):
        post.predict_draws(X, 0)
    with pytest.raises(ValueError, match="Use predict_band"):
        post.predict_interval(X)
    with pytest.raises(TypeError, match="no rows to predict"):
        fa.laplace(fa.Density(lambda w: -w @ w, [1.0])).simulate(X)
    with pytest.raises(TypeError, match="no design matrix"):
        fitted("curve laplace")[0].design([1.0])
    with pytest.raises(ValueError, match="each training row"):
        fa.laplace(curve(noise_sd=np.linspace(0.2, 0.4, 40))).predict_interval([1.0])


@pytest.mark.parametrize("offset", [-6, -1, None, 2, 3.2, 6, 12])
def test_an_interval_for_a_count_is_that_of_the_exact_mixture(offset):
    post, X = fitted("poisson")
    mean, sd = post.linear_predictor(X, offset=offset)
    rates = np.exp(mean[:, None] + sd[:, None] * stats.norm.ppf((np.arange(2000) + 0.5) / 2000))
    ends = post.predict_interval(X, 0.9, offset=offset)
    for end, share in zip(ends.T, (0.05, 0.95), strict=True):
        assert_array_equal(end % 1, 0)
        assert (stats.poisson.cdf(end[:, None], rates).mean(1) > share - 0.002).all()
        assert (stats.poisson.cdf(end[:, None] - 1, rates).mean(1) < share + 0.002).all()
    assert_array_equal(post.predict_interval(X[3:5], 0.9, offset=offset), ends[3:5])


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_an_interval_under_known_noise_is_normal(level):
    post, t = fa.laplace(curve(noise_sd=0.3)), np.linspace(0, 4, 9)
    mean, sd = post.linear_predictor(t)
    expected = stats.norm.interval(level, mean, np.hypot(sd, 0.3))
    assert_allclose(post.predict_interval(t, level).T, expected, atol=0.01)


@pytest.mark.parametrize("method", [fa.laplace, fa.mcmc])
def test_an_interval_includes_the_uncertainty_of_the_noise(method):
    model, t = curve(10), np.array([3.0, 4.0])
    classical = fa.laplace(model)
    sd = classical.linear_predictor(t)[1]
    half = stats.t.ppf(0.975, 8) * np.hypot(sd, classical.hyper.mode[0])
    assert_allclose(np.diff(method(model).predict_interval(t)).ravel() / 2, half, rtol=0.04)


@pytest.mark.parametrize("n", [15, 600])
def test_a_linear_model_s_interval_is_that_of_least_squares(n):
    data = trial()[:n]
    post = fa.laplace(fa.Linear.from_formula("weight ~ age", data, prior=fa.Flat()))
    expected = smf.ols("weight ~ age", data).fit().get_prediction(data[:5]).conf_int(obs=True)
    assert_allclose(post.predict_interval(data[:5]), expected, atol=0.01 * np.diff(expected).min())
    y = post.simulate(data[:5], 20000, seed=0)
    assert_allclose(((expected[:, 0] < y) & (y < expected[:, 1])).mean(0), 0.95, atol=0.006)
    twice, weighted = (
        fa.laplace(fa.Linear.from_formula("weight ~ age", rows, prior=fa.Flat(), weights=weight))
        for rows, weight in ((pd.concat([data, data]), 1), (data, 2))
    )
    assert_allclose(
        weighted.predict_interval(data[:5]), twice.predict_interval(data[:5]), atol=2e-3
    )


@pytest.mark.parametrize("method", [fa.laplace, fa.mcmc])
@pytest.mark.parametrize(("model", "y"), [(fa.Gamma, "cost"), (fa.NegativeBinomial, "visits")])
def test_an_interval_has_the_dispersion_s_uncertainty(model, y, method):
    data = trial()[:25]
    post = method(model.from_formula(f"{y} ~ age", data))
    mean = post.predict_draws(data[:4], 20000, seed=0)
    shape = post.hyper.sample(20000, seed=1)
    gamma = model is fa.Gamma
    y = (
        stats.gamma(shape, scale=mean / shape)
        if gamma
        else stats.nbinom(shape, shape / (shape + mean))
    )
    low, high = post.predict_interval(data[:4], 0.9).T
    for end, share in ((low, 0.05), (high, 0.95)):
        assert (y.cdf(end).mean(0) > share - 0.005).all()
        assert (y.cdf(end - (not gamma)).mean(0) < share + 0.005).all()
    simulated = post.simulate(data[:4], 20000, seed=2)
    assert_allclose((simulated <= high).mean(0), y.cdf(high).mean(0), atol=0.006)


@pytest.mark.parametrize("spread", [0.5, 3, 8])
def test_the_probabilities_of_many_classes(spread):
    rng = np.random.default_rng(0)
    mean = rng.normal(0, spread, (6, 20))
    roots = rng.normal(size=(6, 20, 20)) * np.geomspace(0.01, 0.1, 6)[:, None, None]
    white = rng.normal(size=(20, 5000))
    white = np.linalg.solve(np.linalg.cholesky(white @ white.T / 5000), white)
    logits = np.insert(mean[..., None] + roots @ np.c_[white, -white], 0, 0, axis=1)
    found = class_probabilities.expected(mean, roots @ roots.mT)
    assert_allclose(found, softmax(logits, axis=1).mean(2), atol=3e-4)


def test_intervals_cover_new_counts_in_new_clinics():
    data = trial(12000, 400)
    old = data.clinic.isin(data.clinic.unique()[:200])
    formula = "visits ~ age + drug + smokes + offset(log(days)) + (1 | clinic)"
    post, new = fa.laplace(fa.Poisson.from_formula(formula, data[old])), data[~old][:1500]
    low, high = post.predict_interval(new, 0.8).T
    assert ((low < new.visits) & (new.visits < high)).mean() < 0.8
    assert 0.8 < ((low <= new.visits) & (new.visits <= high)).mean() < 0.95


def test_a_network_s_interval_is_in_the_units_of_y():
    post, X = fitted("network weight")
    y = post.simulate(X, 20000, seed=0)
    assert_allclose(post.predict_interval(X, 0.8).T, np.quantile(y, [0.1, 0.9], axis=0), atol=0.06)
    assert 0.6 < y.std(0).mean() < 1.5


@pytest.mark.parametrize("kind", ["dense", "sparse", "groups", "mcmc", "softmax", "two classes"])
def test_the_design_times_the_mean_is_the_linear_predictor(kind):
    post, X = fitted(kind)
    assert sparse.issparse(post.design(X)) == (kind == "sparse")
    for groups in ("fitted", "zero"):
        expected = post.linear_predictor(X, groups=groups)[0]
        assert_allclose(post.design(X, groups=groups) @ post.mean, expected, atol=1e-10)


def test_the_design_of_many_levels_is_sparse_and_has_no_offset():
    data = pd.DataFrame({"id": np.arange(2400) // 2, "y": np.arange(2400) % 3, "t": 2.0})
    post = fa.laplace(fa.Poisson.from_formula("y ~ C(id) + offset(t) - 1", data))
    Z = post.design(data[:5])
    assert sparse.issparse(Z)
    assert_allclose(Z @ post.mean + 2, post.linear_predictor(data[:5])[0])


def test_many_classes_are_predicted_in_blocks_of_rows(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1))
    post = fa.laplace(fa.Softmax(X, rng.integers(30, size=3000)))
    whole = np.hstack([post.linear_predictor(part) for part in np.split(X, 2)])
    monkeypatch.setattr("fastapprox.glm.predicting.predictor._HELD", 2**15)
    tracemalloc.start()
    parts = post.linear_predictor(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(parts, whole)
    assert peak < 3000 * 29**2 * 8 / 4
    logits = np.insert(post.design(X[:50]) @ post.sample(4000, 0).T, 0, 0, axis=1)
    assert_allclose(post.predict(X[:50]), softmax(logits, axis=1).mean(2), rtol=0.02)
    X[2000] = np.nan
    with pytest.raises(ValueError, match="row 2000"):
        post.linear_predictor(X)
