"""Sampling group effects together with their hyperparameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastapprox as fa
from fastapprox.priors.hyperparameters import log_hyperprior, table_of
from fastapprox.sampling import _approximation

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=48), "a": np.arange(48) // 16, "b": np.arange(48) // 8})
DATA = DATA.assign(
    z=RNG.normal(size=48),
    count=RNG.poisson(np.exp(2 + RNG.normal(size=6)[DATA.b])),
    label=RNG.integers(3, size=48),
)
PRIORS = {"prior": fa.Normal(), "intercept_prior": fa.Normal(), "group_prior": fa.GroupPrior()}
MODELS = {
    "nested": (fa.Poisson, "count ~ x + (1 | a) + (1 | b)"),
    "correlated": (fa.Poisson, "count ~ x + (1 + x + z | a) + (1 | b)"),
    "noise": (fa.Linear, "z ~ x + (1 + x | a)"),
    "wide": (fa.Linear, "z ~ C(b) * poly(x, 9)"),
    "counts": (fa.NegativeBinomial, "count ~ x + offset(z) + (1 | b)"),
    "learned": (fa.Poisson, "count ~ x + z + C(a)"),
    "amounts": (fa.Gamma, "I(count + 1) ~ x"),
    "classes": (fa.Softmax, "label ~ x + (1 + x || a)"),
}


def target_of(case):
    family, formula = MODELS[case]
    priors = PRIORS if "|" in formula else {}
    if case == "learned":
        priors = {"prior": fa.LearnedNormal(groups=list("aabb"), autoscale=True)}
    model, rng = family.from_formula(formula, DATA, **priors), np.random.default_rng(0)
    return model, model._target(_approximation(model, rng), rng, True), rng


@pytest.mark.parametrize("case", MODELS)
def test_the_change_of_variables_keeps_the_density_and_has_this_gradient(case):
    model, target, rng = target_of(case)
    objective, gaps = model._objective, []
    for point in target.draw(rng, 3).T:
        steps = 1e-5 * np.eye(len(point))
        here, above, below = (target.at(point[:, None] + s) for s in (0.0, steps, -steps))
        assert_allclose(here.gradient[:, 0], (above.loss - below.loss) / 2e-5, atol=1e-3)
        log_jacobian = np.linalg.slogdet(above.values - below.values)[1]
        values = target._reference.copy()  # at which the default prior's scale is held
        w, values[target._sampled] = np.split(here.values[:, 0], [model.dim])
        loss, pull = objective.at(values).loss_and_gradient(objective.centring.from_user(w))
        assert_allclose(here.pulls[:, 0], pull, atol=1e-6)
        loss -= log_hyperprior(table_of(objective.hyperparameters), values)[0].sum()
        gaps.append(here.loss[0] - (loss - log_jacobian))
    assert np.ptp(gaps) < 1e-5


def test_a_change_of_scale_does_not_fight_the_data_on_nested_factors():
    assert np.linalg.norm(target_of("nested")[1]._drift) < 3


def test_groups_of_three_binary_rows_match_quadrature():
    rng, groups = np.random.default_rng(1), np.arange(120) // 3
    y = rng.logistic(size=120) < 1.5 * rng.normal(size=40)[groups] - 1
    model = fa.Logistic.from_formula(
        "y ~ 1 + (1 | g)", pd.DataFrame({"y": y, "g": groups}), **PRIORS
    )
    post = fa.mcmc(model, ess=1000)

    level, sd = np.meshgrid(np.linspace(-4, 2, 80), np.arange(0.025, 7, 0.05))
    nodes, weights = special.roots_hermitenorm(60)
    chances = special.expit(level[..., None] + sd[..., None] * nodes)
    logs = -(level**2) / 2 - sd
    for count, times in enumerate(np.bincount(y.reshape(40, 3).sum(1))):
        logs += times * np.log(stats.binom.pmf(count, 3, chances) @ weights)
    grid, weights = np.c_[level.ravel(), sd.ravel()], special.softmax(logs.ravel())
    mean = weights @ grid
    spread = np.sqrt(weights @ (grid - mean) ** 2)
    assert post.converged and post.hyper.names == ["sd(g)"]
    assert (np.abs([post.mean[0], post.hyper.mean[0]] - mean) < 4 * spread / 1000**0.5).all()
    assert_allclose([post.sd[0], post.hyper.sd[0]], spread, rtol=0.08)
    assert post.to_xarray()["hyper"].shape == (*post._chains.shape[1:], 1)


def test_an_sd_with_no_prior_stays_at_its_mode():
    model = fa.Poisson.from_formula("count ~ x + (1 | b)", DATA, group_prior=fa.Flat())
    post, laplace = fa.mcmc(model, ess=200), fa.laplace(model)
    assert post.converged and not post.hyper.sd.any() and "held at its mode" in str(post)
    assert_allclose(post.prior.sd, laplace.prior.sd, rtol=0.1)


def test_least_squares_under_flat_priors_is_students_t():
    X, y = DATA[["x"]][:9], DATA.z[:9]
    post, design = fa.mcmc(fa.Linear(X, y, prior=fa.Flat()), ess=4000), np.c_[np.ones(9), X]
    fit, (squares,), *_ = np.linalg.lstsq(design, y)
    scale = np.sqrt(np.linalg.inv(design.T @ design).diagonal() * squares / 7)
    ends = (post.interval(0.9) - fit[:, None]) / scale[:, None]
    assert post.converged
    assert_allclose(ends, [stats.t(7).interval(0.9)] * 2, atol=0.15)
    assert_allclose(
        post.hyper.interval(0.5)[0] ** -2 * squares, stats.chi2(7).isf([0.25, 0.75]), 0.06
    )
