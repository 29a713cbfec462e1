"""The result of mcmc answers from its draws."""

import pickle
from pathlib import Path

import arviz
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import special

import fastapprox as fa
from fastapprox import plot
from fastapprox.assess.pareto import smooth
from tests import hard_densities
from tests.oracles import simulate

X, Y = simulate("Logistic", 40, 2, signal=3)
MODEL = fa.Logistic(X, Y)


@pytest.fixture(scope="module")
def post():
    return fa.mcmc(MODEL, ess=1000)


@pytest.fixture(scope="module")
def draws(post):
    return post.to_xarray()["w"].to_numpy().reshape(-1, 3)


def test_its_figures_are_those_of_its_chains(post, draws):
    chains = post.to_xarray()["w"].to_numpy().transpose(2, 0, 1)
    assert chains.shape[1] == 16 and post.to_xarray(160)["w"].shape == (16, 10, 3)
    assert_allclose(post.ess, [float(arviz.ess(each)) for each in chains])
    assert_allclose(post.rhat, [float(arviz.rhat(each)) for each in chains], atol=1e-4)
    ends = np.quantile(draws, [0.1, 0.9], 0).T
    assert_allclose(post.summary(0.8).to_pandas(), np.c_[draws.mean(0), draws.std(0), ends])
    assert_allclose(post.cov, np.cov(draws.T, bias=True))
    assert_allclose(post.marginal("x1").interval(0.8), ends[2:])
    assert_allclose(post.contrast({"x0": 1, "x1": -1}).sd, np.std(draws[:, 1] - draws[:, 2]))
    assert np.isin(post.sample(10_000, seed=0), draws).all()
    assert np.isnan(post.log_evidence) and "evidence" not in str(post) and "R-hat" in str(post)


def test_predictions(post, draws):
    eta = draws @ np.c_[np.ones(5), X[:5]].T
    assert_allclose(post.linear_predictor(X[:5]), [eta.mean(0), eta.std(0)], atol=0.03)
    assert_allclose(post.predict(X[:5]), special.expit(eta).mean(0), atol=0.005)
    ends = np.quantile(special.expit(eta), [0.1, 0.9], 0).T
    assert_allclose(post.predict_band(X[:5], 0.8), ends, atol=0.02)


def test_a_forest_plot_shows_its_quantiles(post):
    ax = plot.coefficients(post, level=0.8, ax=Figure().subplots())
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], post.interval(0.8)[1:])


def test_it_is_saved_and_pickled(post, tmp_path):
    post.save(tmp_path / "post.npz")
    for copy in fa.load(tmp_path / "post.npz"), pickle.loads(pickle.dumps(post)):
        assert str(copy) == str(post) and copy.to_xarray().identical(post.to_xarray())
    kept = fa.load(Path(__file__).parents[1] / "saving" / "version2" / "sample.npz")
    assert kept.method == "mcmc" and kept.mean[1] > 1 and kept.ess.shape == (2,)


def test_loo_and_compare(post, draws):
    logs = special.log_expit((2 * Y - 1)[:, None] * (np.c_[np.ones(40), X] @ draws.T))
    expected = [special.logsumexp(special.log_softmax(smooth(-row)[0]) + row) for row in logs]
    result = fa.loo(MODEL, post)
    assert_allclose(result.pointwise, expected, atol=0.01)
    assert result.elpd == pytest.approx(fa.loo(MODEL, fa.ep(MODEL)).elpd, abs=0.3)
    smaller = fa.Logistic(X[:, :1], Y)
    table = fa.compare({"two": (MODEL, post), "one": (smaller, fa.mcmc(smaller, ess=200))})
    assert table.to_pandas().loc["two", "elpd"] == result.elpd


def test_loo_of_classes_with_weights():
    X, y = simulate("Softmax", 90, 2)
    model = fa.Softmax(X, y, weights=np.arange(90) % 3)
    found, expected = (fa.loo(model, fit) for fit in (fa.mcmc(model, ess=1000), fa.laplace(model)))
    assert found.elpd == pytest.approx(expected.elpd, abs=1)


def test_bounded_parameters_are_shown_on_their_own_scale():
    gamma = hard_densities.density(
        lambda w: 2 * np.log(w[:, 0]) - w[:, 0], 1.0, bounds=[(0, None)], names=["r"]
    )
    row = fa.mcmc(gamma).summary().to_pandas().loc["r"]
    assert_allclose(row, [3, 3**0.5, 0.619, 7.225], rtol=0.12)


def test_a_small_network_and_a_curve_predict():
    network = fa.Network(X, Y, hidden=[2], prior=fa.Normal(0, 0.5))
    post = fa.mcmc(network, ess=200)
    assert post.converged and np.corrcoef(post.predict(X), Y)[0, 1] > 0.5
    x = np.linspace(0, 1, 12)
    post = fa.mcmc(fa.Curve(lambda x, slope: slope * x, x, y := x + np.sin(99 * x), [1]), ess=1000)
    slope = x @ y / (x @ x)  # and the posterior is Student's t with 11 degrees of freedom
    assert_allclose(post.sd, np.linalg.norm(y - slope * x) / np.sqrt(9 * x @ x), rtol=0.1)
    assert post.hyper.names == ["noise_sd"]
    assert_allclose(post.predict([2.0]), 2 * slope, atol=0.3 * post.sd[0])
