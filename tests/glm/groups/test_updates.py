"""Group sds go on being learned along a chain of updates, from kept rows or from Gaussians."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm

import fastapprox as fa

pytestmark = pytest.mark.filterwarnings("ignore:.*(is biased|too skewed)")


def visits(n, levels, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": rng.integers(levels, size=n), "x": rng.normal(size=n)})
    eta = 0.5 * data.x + rng.normal(0, 1.5, levels)[data.g]
    data["ill"] = eta + rng.logistic(size=n) > 0
    data["grade"] = np.digitize(eta + rng.logistic(size=n), [-1, 1])
    data["y"] = eta + rng.normal(size=n)
    data["slope"] = data.y + data.x * rng.normal(0, 0.7, levels)[data.g]
    return data


def without_rows(method):
    return lambda model: method(model).without_rows()


laplace = without_rows(fa.laplace)


def chained(method, build, formula, data, size, **first):
    post = method(build.from_formula(formula, data[:size], **first))
    for start in range(size, len(data), size):
        post = method(build.from_formula(formula, data[start : start + size], prior=post))
    return post


def assert_hyper_near(post, whole, sds):
    assert post.hyper.names == whole.hyper.names
    assert_allclose((post.hyper.mean - whole.hyper.mean) / whole.hyper.sd, 0, atol=sds)


# With half a row a level in each batch Laplace's method is biased, and says so.
@pytest.mark.parametrize(("method", "sds"), [(fa.laplace, 2.5), (fa.fit, 1.0)])
def test_sixteen_thin_batches_end_near_the_one_fit(method, sds):
    data, formula = visits(3200, 400), "ill ~ x + (1 | g)"
    post = chained(without_rows(method), fa.Logistic, formula, data, 200)
    whole = fa.ep(fa.Logistic.from_formula(formula, data))
    assert_hyper_near(post, whole, sds)
    assert post.hyper.sd[0] < 1.6 * whole.hyper.sd[0]
    new = post.linear_predictor({"x": [0], "g": [-1]})[1]
    assert_allclose(new, post.hyper.mean, rtol=0.02)


@pytest.mark.parametrize(
    ("build", "formula", "options"),
    [
        (fa.Linear, "slope ~ x + (x | g)", {}),
        (fa.Linear, "slope ~ x + (x || g)", {"prior": fa.Flat()}),
        (fa.Ordinal, "grade ~ x + (1 | g)", {}),
        (fa.Softmax, "grade ~ x + (1 | g)", {}),
    ],
)
def test_new_levels_inform_the_sds_of_any_term(build, formula, options):
    data = visits(900, 60).sort_values("g")
    post = chained(laplace, build, formula, data, 300, **options)
    whole = fa.laplace(build.from_formula(formula, data))
    assert_hyper_near(post, whole, 0.6)
    assert_allclose(post.hyper.sd, whole.hyper.sd, rtol=0.25)


@pytest.mark.parametrize(
    ("build", "formula"), [(fa.Logistic, "ill ~ x + (1 | g)"), (fa.Linear, "slope ~ x + (x | g)")]
)
def test_a_short_chain_is_the_one_fit(build, formula):
    data = visits(400, 100)
    post = chained(fa.laplace, build, formula, data, 100)
    whole = fa.laplace(build.from_formula(formula, data))
    assert_allclose((post.marginal(whole.names).mean - whole.mean) / whole.sd, 0, atol=0.02)
    assert_hyper_near(post, whole, 0.05)


def test_an_update_is_bayes_rule_under_the_earlier_posterior(tmp_path):
    """Against quadrature over the log sd, with the exact Gaussian given each value."""
    data, formula = visits(120, 30), "y ~ (1 | g)"
    priors = {"intercept_prior": fa.Normal(0, 3), "noise_sd": 1.0}
    fa.laplace(fa.Linear.from_formula(formula, data[:40], **priors)).save(tmp_path / "post.npz")
    first = fa.load(tmp_path / "post.npz")
    post = fa.laplace(fa.Linear.from_formula(formula, data[40:], prior=first))

    logs = np.log(first.hyper._draws._points[0])
    grid = logs.mean() + logs.std() * np.linspace(-6, 6, 49)
    same = np.equal.outer(*[data.g.to_numpy()] * 2)
    weights = norm.logpdf(grid, logs.mean(), logs.std())
    for k, variance in enumerate(np.exp(2 * grid)):
        cov = 9 + variance * same + np.eye(120)
        weights[k] += multivariate_normal.logpdf(data.y, cov=cov)
        weights[k] -= multivariate_normal.logpdf(data.y[:40], cov=cov[:40, :40])
    weights = np.exp(weights)
    assert post.log_evidence == pytest.approx(np.log(weights.sum() * np.diff(grid)[0]), abs=0.05)
    assert_allclose(post.hyper.mean, np.average(np.exp(grid), weights=weights), rtol=0.015)


def test_a_batch_of_no_weight_changes_nothing():
    data, formula = visits(600, 100), "ill ~ x + (1 | g)"
    post = first = laplace(fa.Logistic.from_formula(formula, data))
    for _ in range(5):
        post = fa.laplace(fa.Logistic.from_formula(formula, data[:9], prior=post, weights=1e-9))
    assert_hyper_near(post, first, 0.1)
    assert_allclose(post.hyper.sd, first.hyper.sd, rtol=0.1)
    assert_allclose((post.mean - first.mean) / first.sd, 0, atol=0.1)


@pytest.mark.parametrize(
    ("term", "seed"), [("(1 | g)", 0), ("(x | g)", 0), ("(x | g)", 1), ("(x | g)", 5)]
)
def test_an_sd_that_ended_at_zero_can_leave_it(term, seed):
    data, formula = visits(900, 60, seed).sort_values("g"), f"slope ~ x + {term}"
    data.iloc[:60, data.columns.get_loc("slope")] = np.tile([-1.0, 1.0], 30)
    first = laplace(fa.Linear.from_formula(formula, data[:60], prior=fa.Flat()))
    assert first.hyper.mode[0] < 0.05
    post = fa.laplace(fa.Linear.from_formula(formula, data[60:], prior=first))
    assert_hyper_near(post, fa.laplace(fa.Linear.from_formula(formula, data)), 2.0)


def test_forgetting_lets_the_sd_drift():
    data, formula = visits(1200, 120).sort_values("g"), "y ~ x + (1 | g)"
    level = data.groupby("g").y.transform("mean")
    data["y"] -= np.where(data.g >= 20, level * 2 / 3, 0)
    post = fa.laplace(fa.Linear.from_formula(formula, data[data.g < 20], noise_sd=1.0))
    for start in range(20, 120, 20):
        batch = data[data.g.between(start, start + 19)]
        post = fa.laplace(fa.Linear.from_formula(formula, batch, prior=post.forget(0.3)))
    weights = 0.3 ** (5 - data.g // 20)
    weighed = fa.laplace(fa.Linear.from_formula(formula, data, noise_sd=1.0, weights=weights))
    assert_hyper_near(post, weighed, 1.0)
    assert_allclose(post.forget(0).sd[2:], np.hypot(post.hyper.mean[0], post.hyper.sd[0]), 1e-3)


def test_steady_forgetting_does_not_inflate_the_sd():
    data, formula = visits(5000, 30), "y ~ x + (1 | g)"
    post = fa.laplace(fa.Linear.from_formula(formula, data[:200], noise_sd=1.0))
    for start in range(200, 5000, 200):
        batch = data[start : start + 200]
        post = fa.laplace(fa.Linear.from_formula(formula, batch, prior=post.forget(0.5)))
    assert_hyper_near(post, fa.laplace(fa.Linear.from_formula(formula, data, noise_sd=1.0)), 0.5)


def test_the_update_can_be_checked_and_sampled():
    data, formula = visits(300, 20), "ill ~ x + (1 | g)"
    first = fa.ep(fa.Logistic.from_formula(formula, data[:100])).without_rows()
    model = fa.Logistic.from_formula(formula, data[100:], prior=first)
    post, sample = fa.ep(model), fa.mcmc(model, ess=400)
    assert fa.loo(model, post).reliable
    assert_allclose((sample.mean - post.mean) / post.sd, 0, atol=0.25)
    assert_hyper_near(sample, post, 0.3)
