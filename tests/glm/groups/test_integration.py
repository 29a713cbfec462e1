"""Integration over the hyperparameters, against NUTS, exact quadrature and the prior itself."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastapprox as fa
from tests.glm.groups.cases import public, simulated

PRIORS = {"prior": fa.Normal(0, 2.5), "group_prior": fa.GroupPrior()}
# Means and sds of the fixed effects, then the hyperparameters, under PRIORS: 8,000 to 12,000 draws
# of NumPyro's NUTS on the non-centred model.
NUTS = {
    "ohio": ([-3.1083, -0.1757, 0.3949, 2.172], [0.2179, 0.0674, 0.2713, 0.1858]),
    "cbpp": ([-1.4243, -0.9774, -1.113, -1.5752, 0.7164], [0.2517, 0.3074, 0.3277, 0.4294, 0.2081]),
    "Contraception": (
        [-0.7173, 0.0094, 0.7153, 0.5787, 0.7834, -0.6488],
        [0.1032, 0.0054, 0.1708, 0.0975, 0.2031, 0.1679],
    ),
    "VerbAgg": (
        [0.1594, 0.0582, 0.3228, -1.0287, -2.0711, -1.0461, 1.3584, 0.5769],
        [0.4394, 0.0172, 0.1973, 0.2922, 0.2986, 0.2408, 0.0688, 0.1042],
    ),
}


@pytest.mark.parametrize("name", NUTS)
def test_ep_is_near_a_long_nuts_run(name):
    post, (mean, sd) = fa.ep(public(name, **PRIORS)), np.array(NUTS[name])
    fixed = len(mean) - len(post.hyper)
    assert post.converged
    assert_allclose((post.mean[:fixed] - mean[:fixed]) / sd[:fixed], 0, atol=0.25)
    assert_allclose(post.sd[:fixed], sd[:fixed], 0.1)
    assert_allclose((post.hyper.mean - mean[fixed:]) / sd[fixed:], 0, atol=0.6)
    assert_allclose(post.hyper.sd, sd[fixed:], 0.2)


def exact(counts, trials):
    """An intercept N(0, 1) and a level for each count, on a grid: evidence, and three moments."""
    a, sd = np.linspace(-4, 4, 81)[:, None, None], np.linspace(0.0125, 4.9875, 200)[:, None]
    z = np.linspace(-6, 6, 121)
    shares, prior = special.expit(a + sd * z), stats.norm.pdf(z) * 0.1
    joint = np.array(
        [special.comb(trials, k) * shares**k * (1 - shares) ** (trials - k) * prior for k in counts]
    )
    density = joint.sum(-1).prod(0) * (stats.norm.pdf(a) * np.exp(-sd))[..., 0] * 0.1 * 0.025
    weights = (density / density.sum())[..., None] * joint[0] / joint[0].sum(-1, keepdims=True)
    moments = np.array([[(weights * v**k).sum() for k in (1, 2)] for v in (a, sd * z, sd)])
    return np.log(density.sum()), moments[:, 0], np.sqrt(moments[:, 1] - moments[:, 0] ** 2)


@pytest.mark.parametrize("counts", [(22, 17, 20, 18, 21), (30, 12, 20, 25, 16)])
def test_five_levels_match_exact_integration(counts):
    """In the first case the likeliest sd is zero."""
    data = pd.DataFrame({"y": counts, "g": range(5)})
    model = fa.Logistic.from_formula("y ~ (1 | g)", data, trials=40, intercept_prior=fa.Normal())
    log_evidence, mean, sd = exact(counts, 40)
    for method in fa.laplace, fa.vi, fa.ep:
        post = method(model)
        assert post.log_evidence == pytest.approx(log_evidence, abs=0.05)
        assert_allclose((np.r_[post.mean[:2], post.hyper.mean] - mean) / sd, 0, atol=0.04)
        assert_allclose(np.r_[post.sd[0], post.hyper.sd], sd[[0, 2]], 0.03)
        assert post.sd[1] == pytest.approx(sd[1], rel=0.08)


def test_intervals_cover_with_six_groups():
    rng, fixed, levels = np.random.default_rng(0), [], []
    priors = {"prior": fa.Normal(), "intercept_prior": fa.Normal(), "group_prior": fa.GroupPrior()}
    for seed in range(100):
        truth = rng.normal(size=2)
        data = simulated(6, 20, rng.exponential(), seed, *truth)
        low, high = (
            fa.ep(fa.Logistic.from_formula("y ~ x + (1 | g)", data, **priors), tol=0.01)
            .interval()
            .T
        )
        truth = np.r_[truth, data.u[::20]]
        inside = (low < truth) & (truth < high)
        fixed.extend(inside[:2]), levels.extend(inside[2:])
    assert np.mean(fixed) >= 0.92 and np.mean(levels) >= 0.92


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_known_correlated_effects_are_recovered(method):
    rng, data = np.random.default_rng(0), simulated(1000, 20, 0.0)
    u = rng.multivariate_normal([1, 0.3], [[0.25, -0.09], [-0.09, 0.09]], 1000)[data.g]
    data["k"] = rng.poisson(np.exp(u[:, 0] + u[:, 1] * data.x))
    post = method(fa.Poisson.from_formula("k ~ x + (x | g)", data))
    assert (abs(post.mean[:2] - [1, 0.3]) < 3 * post.sd[:2]).all()
    assert (abs(post.hyper.mean - [0.5, 0.3, -0.6]) < 3 * post.hyper.sd).all()
    assert_allclose(post.hyper.sd, [0.5 / 2000**0.5, 0.3 / 2000**0.5, 0.64 / 1000**0.5], 0.25)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_few_binary_rows_in_a_group_draw_a_warning(method):
    with pytest.warns(UserWarning, match="biased here.*fa.(ep|fit)"):
        post = method(public("ohio"))
    assert "biased here" in str(post)
    with warnings.catch_warnings(action="error"):
        method(public("cbpp")), method(public("Contraception"))


def test_the_default_prior_ignores_a_slopes_units():
    data = simulated(12, 30, 0.7)
    plain, scaled = (
        fa.ep(fa.Poisson.from_formula("k ~ x + (x | g)", data.assign(x=data.x * unit)))
        for unit in (1, 1e4)
    )
    assert scaled.log_evidence == pytest.approx(plain.log_evidence, abs=0.01)
    assert_allclose(scaled.hyper.mean * [1, 1e4, 1], plain.hyper.mean, atol=0.005)
