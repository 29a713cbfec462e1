from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special

import fastapprox as fa
from tests.oracles import assert_same, simulate

CELLS = [
    (family, method, covariance)
    for family in ("Logistic", "Probit", "Poisson", "Softmax")
    for method in (fa.laplace, fa.vi, fa.ep)
    for covariance in ("full", "diagonal")
    if not (method is fa.ep and covariance == "diagonal")
    and (family != "Softmax" or method is fa.laplace)
]


@pytest.mark.parametrize("shape", [(300, 12), (50, 120)])
@pytest.mark.parametrize(("family", "method", "covariance"), CELLS)
def test_the_sds_mode_is_that_of_the_methods_own_evidence(family, method, covariance, shape):
    X, y = simulate(family, *shape, correlation=0.1, signal=2.5)

    def fit(prior):
        return method(getattr(fa, family)(X, y, prior=prior), covariance=covariance)

    post = fit(fa.LearnedNormal())
    assert post.converged and post.prior.sd.shape == (shape[1],)
    densities = [log_density(fit, X, factor * post.hyper.mode[0]) for factor in (1, 0.93, 1.07)]
    assert max(densities[1:]) < densities[0] + 1e-3


def log_density(fit, X, sd):
    """Of the log sd, whose exponential prior has the mean that spreads η by 2.5."""
    ratio = sd * np.linalg.norm(X.std(0)) / 2.5
    return fit(fa.Normal(0, sd)).log_evidence + np.log(ratio) - ratio


@pytest.mark.parametrize("shape", [(300, 3), (50, 120)])
@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_the_posterior_is_the_average_over_the_sd(method, shape):
    X, y = simulate("Poisson", *shape, signal=1.0)

    @cache
    def fit(sd):
        return method(fa.Poisson(X, y, prior=fa.Normal(0, sd)))

    post = method(fa.Poisson(X, y, prior=fa.LearnedNormal()))
    sds = post.hyper.mode[0] * np.exp(np.linspace(-3, 3, 41))
    logs = np.array([log_density(lambda prior: fit(prior.sd), X, sd) for sd in sds])
    weights = special.softmax(logs)
    means, spreads = np.transpose([(fit(sd).mean, fit(sd).sd) for sd in sds], (1, 0, 2))
    mean = weights @ means
    assert post.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(0.15), abs=0.02)
    assert_allclose((post.mean - mean) / post.sd, 0, atol=0.01)
    assert_allclose(post.sd, np.sqrt(weights @ (spreads**2 + (means - mean) ** 2)), 0.01)


def test_intervals_cover_with_three_dummies():
    """Held at its likeliest value, the sd was often zero, and they covered 66%."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        X, truth = np.eye(4)[rng.integers(4, size=200), 1:], rng.normal(0, 0.3, 3)
        y = X @ truth + rng.logistic(size=200) > 0
        low, high = fa.laplace(fa.Logistic(X, y, prior=fa.LearnedNormal())).interval()[1:].T
        covered.extend((low < truth) & (truth < high))
    assert 0.93 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize(
    ("method", "covariance"),
    [
        (fa.laplace, "full"),
        (fa.vi, "full"),
        (fa.ep, "full"),
        (fa.vi, "implicit"),
        (fa.laplace, "implicit"),
    ],
)
def test_two_groups_are_recovered(method, covariance):
    rng = np.random.default_rng(0)
    X = sparse.random_array(
        (12_000, 161), density=0.1, random_state=rng, data_sampler=rng.standard_normal
    )
    truth = np.r_[rng.normal(0, 0.5, 80), rng.normal(0, 0.1, 80), 1.0]
    y = X @ truth + rng.logistic(size=12_000) > 0
    prior = fa.LearnedNormal(groups=["wide"] * 80 + ["narrow"] * 80 + [None])
    sd = method(fa.Logistic(X, y, prior=prior), covariance=covariance).prior.sd
    assert sd[0] == pytest.approx(0.5, rel=0.2) and sd[80] == pytest.approx(0.1, rel=0.25)
    assert sd[-1] == fa.laplace(fa.Logistic(X, y)).prior.sd[-1]


@pytest.mark.parametrize("family", ["Logistic", "Softmax"])
def test_monte_carlo_vi_learns_too(family):
    model = getattr(fa, family)(*simulate(family, 400, 6, signal=2), prior=fa.LearnedNormal())
    post = fa.vi(model, draws=32)
    assert post.converged
    assert post.hyper.mode[0] == pytest.approx(fa.laplace(model).hyper.mode[0], rel=0.1)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
def test_an_sd_for_each_column_prunes_pure_noise_with_a_note(method):
    X = simulate("Logistic", 200, 10)[0]
    prior = fa.LearnedNormal(groups=range(10))
    model = fa.Logistic(np.vstack([X, X]), np.repeat([0, 1], 200), prior=prior)
    post = method(model)
    assert post.converged and (post.prior.sd * X.std(0)).max() < 1.001e-3 and "floor" in str(post)


def test_loss_waits_for_a_fixed_prior_but_assessment_does_not():
    X, y = simulate("Logistic", 200, 5, signal=2)
    model = fa.Logistic(X, y, prior=fa.LearnedNormal())
    with pytest.raises(ValueError, match=r"prior=post\.prior"):
        model.loss(np.zeros(6))
    post = fa.vi(model)
    fixed = fa.Logistic(X, y, prior=fa.Normal(0, post.hyper.mean[0]))
    assert fa.elbo(model, post).value == pytest.approx(fa.elbo(fixed, post).value)
    assert fa.loo(model, post).elpd == pytest.approx(fa.loo(fixed, post).elpd)


def test_autoscale_ignores_a_columns_units():
    X, y = simulate("Logistic", 200, 5, signal=2)
    prior = fa.LearnedNormal(autoscale=True)
    plain, scaled = (fa.laplace(fa.Logistic(X * s, y, prior=prior)) for s in (1, [1e6, 1, 1, 1, 1]))
    assert plain.log_evidence == pytest.approx(scaled.log_evidence, abs=1e-4)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
@pytest.mark.parametrize(
    ("n", "correlation", "signal", "groups"),
    [(1000, 0.9999, 0.3, 1), (200, 0.9999, 5, 3), (300, 0.5, 1, 9), (50_000, 0, 0.02, 1)],
    ids=["overshoots", "collinear groups", "some at the floor", "starts far too wide"],
)
def test_awkward_searches_end_where_a_tight_one_does(
    n, correlation, signal, groups, method, covariance
):
    X, y = simulate("Logistic", n, 9, correlation=correlation, signal=signal)
    prior = fa.LearnedNormal(groups=np.arange(9) % groups)
    model = fa.Logistic(X, y, prior=prior, weights=np.full(n, 100 if n > 1000 else 1))
    assert_same(
        method(model, covariance=covariance), method(model, covariance=covariance, tol=1e-5)
    )


def test_ep_learns_on_wide_data_whose_largest_columns_come_and_go():
    X, y = simulate("Probit", 8, 30, signal=20)
    X[:, :3] *= 50
    assert fa.ep(fa.Probit(X, y, prior=fa.LearnedNormal(groups=[0] * 3 + [1] * 27))).converged
