"""Variances of which the data show little but the sum, against quadrature on a grid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastapprox as fa

pytestmark = pytest.mark.filterwarnings("error")

LEVELS = [0.025, 0.975]


def mostly_single(rng, rows, repeats):
    return np.r_[np.arange(rows - repeats), rng.choice(rows - repeats, repeats, replace=False)]


def assert_marginal(hyper, k, values, weights, power=1.0):
    """The mean is within 0.1 sd of the grid's, and each end of the interval within 0.25."""
    values, weights = (np.ravel(each) for each in np.broadcast_arrays(values, weights))
    mean = weights @ values
    sd = np.sqrt(weights @ (values - mean) ** 2)
    order = values.argsort()
    ends = np.interp(LEVELS, weights[order].cumsum() - weights[order] / 2, values[order])
    assert np.mean(hyper.sample(20_000, 0)[:, k] ** power) == pytest.approx(mean, abs=0.1 * sd)
    assert_allclose(np.sort(hyper.interval()[k] ** power), ends, atol=0.25 * sd)


def two_sds(y, g, means, known=0.0):
    """The posterior of the sds of g and of each row, under exponential priors, on a polar grid."""
    angle = (np.arange(300)[:, None] + 0.5) * np.pi / 600
    radius = np.sqrt(y.var() - known) * np.linspace(0.7, 1.3, 400)
    of_level, of_row = radius * np.cos(angle), radius * np.sin(angle)
    counts = np.bincount(g)
    averages = np.bincount(g, y) / counts
    noise = of_row**2 + known
    logs = np.log(radius) - of_level / means[0] - of_row / means[1]
    logs -= ((len(y) - len(counts)) * np.log(noise) + np.sum((y - averages[g]) ** 2) / noise) / 2
    for count in np.unique(counts):
        own = averages[counts == count]
        variance = noise + count * of_level**2
        logs -= (len(own) * np.log(variance) + count * (own @ own) / variance) / 2
    return of_level, of_row, special.softmax(logs)


@pytest.mark.parametrize(("rows", "repeats"), [(200, 0), (200, 10), (5000, 0), (5000, 20)])
@pytest.mark.parametrize("passes", [False, True])
def test_levels_of_one_row(rows, repeats, passes, request):
    if passes:
        request.getfixturevalue("by_passes")
    rng = np.random.default_rng(0)
    g = mostly_single(rng, rows, repeats)
    y = rng.normal(size=rows)[g] + rng.normal(size=rows)
    y -= y.mean()
    model = fa.Linear.from_formula("y ~ 0 + (1 | g)", {"y": y, "g": g}, group_prior=fa.GroupPrior())
    post = fa.fit(model)

    of_level, noise, weights = two_sds(y, g, [1.0, y.std()])
    assert post.converged
    assert_marginal(post.hyper, 0, of_level, weights)
    assert_marginal(post.hyper, 1, noise, weights)
    share = of_level**2 / (of_level**2 + noise**2)
    mean = np.sum(weights * share)
    is_single = np.bincount(g) == 1
    own = np.bincount(g, y)[is_single]
    spread = np.sum(weights * (share - mean) ** 2)
    sd = np.sqrt(np.sum(weights * share * noise**2) + spread * own**2)
    assert_allclose((post.mean[is_single] - mean * own) / sd, 0, atol=0.1)
    assert_allclose(post.sd[is_single], sd, rtol=0.15)


def test_two_factors_that_nearly_coincide():
    rng = np.random.default_rng(1)
    outer = mostly_single(rng, 400, 10)
    inner = np.arange(400).repeat(4)
    y = (rng.normal(size=400)[outer] + rng.normal(size=400))[inner] + rng.normal(size=1600)
    data = pd.DataFrame({"y": y, "a": outer[inner], "b": inner})
    formula = "y ~ 0 + (1 | a) + (1 | b)"
    post = fa.fit(fa.Linear.from_formula(formula, data, noise_sd=1, group_prior=fa.GroupPrior()))

    *sds, weights = two_sds(y.reshape(400, 4).mean(1), outer, [1.0, 1.0], known=1 / 4)
    for k, sd in enumerate(sds):
        assert_marginal(post.hyper, k, sd, weights)


def test_an_effect_for_each_count_beside_a_shape():
    rng = np.random.default_rng(2)
    y = rng.poisson(np.exp(2 + 0.4 * rng.normal(size=300)) * rng.gamma(6, 1 / 6, 300))
    data = {"y": y, "g": np.arange(300)}
    priors = {"intercept_prior": fa.Normal(0, 10), "group_prior": fa.GroupPrior()}
    with pytest.warns(UserWarning, match="too skewed"):  # a level's, as chains confirm
        post = fa.fit(fa.NegativeBinomial.from_formula("y ~ 1 + (1 | g)", data, **priors))

    sd, variation, log_mean = np.meshgrid(
        np.arange(0.007, 0.75, 0.014),
        np.arange(0.007, 0.75, 0.014),
        np.log(y.mean()) + np.linspace(-0.15, 0.15, 7),
        sparse=True,
    )
    nodes, masses = np.polynomial.hermite_e.hermegauss(24)
    means = np.exp((log_mean - sd**2 / 2)[..., None] + sd[..., None] * nodes)
    shape = variation[..., None] ** -2.0
    logs = -sd - variation - (log_mean - sd**2 / 2) ** 2 / 200
    for value, count in zip(*np.unique(y, return_counts=True), strict=True):
        logs += count * np.log(stats.nbinom.pmf(value, shape, shape / (shape + means)) @ masses)
    weights = special.softmax(logs)
    assert_marginal(post.hyper, 0, sd, weights)
    assert_marginal(post.hyper, 1, variation, weights, power=-0.5)
