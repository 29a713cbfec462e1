"""Group effects as users meet them: prediction, arguments, other forms and odd data."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastapprox as fa
from tests.glm.groups.cases import simulated

DATA = simulated(12, 30, 0.7, intercept=1)
NEW = pd.DataFrame({"x": [2.0, 2.0], "g": [3, 99]})


@pytest.fixture(scope="module")
def post():
    return fa.ep(fa.Poisson.from_formula("k ~ x + (x | g)", DATA))


def test_groups_says_what_stands_for_a_level(post, tmp_path):
    post.save(tmp_path / "post.npz")
    typical = post.contrast({"intercept": 1, "x": 2})
    known = post.contrast({"intercept": 1, "x": 2, "g[3]": 1, "g[3]:x": 2})
    a, b, r = post.hyper.sample(200_000, seed=0).T
    new = np.sqrt(typical.sd[0] ** 2 + np.mean(a**2 + 4 * a * b * r + 4 * b**2))
    for each in post, fa.load(tmp_path / "post.npz"):
        expected = [[known.mean[0], typical.mean[0]], [known.sd[0], new]]
        assert_allclose(each.linear_predictor(NEW), expected, 0.005)
        for rows in NEW, NEW[["x"]]:
            assert_allclose(each.linear_predictor(rows, groups="new")[1], new, 0.005)
            assert_allclose(each.linear_predictor(rows, groups="zero")[1], typical.sd[0])
        assert str(each) == str(post)


def test_predictions_follow_the_linear_predictor(post):
    for groups in "fitted", "new", "zero":
        mean, sd = post.linear_predictor(NEW, groups=groups)
        assert_allclose(post.predict(NEW, groups=groups), np.exp(mean + sd**2 / 2))
        assert_allclose(post.predict_band(NEW, groups=groups)[:, 0], np.exp(mean - 1.959964 * sd))
    with pytest.raises(ValueError, match="groups must be"):
        post.predict(NEW, groups="none")


def test_random_means_a_bar():
    bar, random = (
        fa.laplace(fa.Poisson.from_formula(formula, DATA, random=names))
        for formula, names in (("k ~ x + (1 | g)", ()), ("k ~ x", ["g"]))
    )
    assert bar.names == random.names
    assert_allclose(bar.cov, random.cov)


def test_the_reported_prior_fixes_the_sds():
    learned = fa.ep(fa.Poisson.from_formula("k ~ x + (1 | g)", DATA))
    model = fa.Poisson.from_formula("k ~ x + (1 | g)", DATA, prior=learned.prior)
    for method in fa.laplace, fa.ep:
        post = method(model)
        assert not post.hyper.names and np.isfinite(model.loss(post.mean))
        assert_allclose((post.mean - learned.mean) / learned.sd, 0, atol=0.1)
        assert_allclose(post.predict(NEW), learned.predict(NEW), 0.02)


def test_learned_slopes_are_averaged_over_beside_groups():
    data = DATA.assign(z=np.sin(DATA.index))
    model = fa.Poisson.from_formula("k ~ x + z + (1 | g)", data, prior=fa.LearnedNormal())
    post = fa.laplace(model)
    assert post.hyper.names == ["sd(slopes)", "sd(g)"] and post.converged
    exact = fa.mcmc(model, ess=1000)
    assert_allclose((post.hyper.mean - exact.hyper.mean) / exact.hyper.sd, 0, atol=0.15)
    assert_allclose(post.hyper.sd, exact.hyper.sd, 0.2)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (fa.laplace, {"covariance": "implicit"}),
        (fa.vi, {"covariance": "implicit"}),
        (fa.vi, {"draws": 64}),
    ],
)
def test_a_fit_that_draws_still_allows_for_uncertain_sds(method, options):
    model = fa.Poisson.from_formula("k ~ x + (1 | g)", DATA)
    post, exact = method(model, **options), fa.ep(model)
    assert_allclose(post.hyper.interval(), exact.hyper.interval(), 0.1)
    assert post.hyper.mode[0] == pytest.approx(exact.hyper.mode[0], rel=0.05)
    assert_allclose((post.mean - exact.mean) / exact.sd, 0, atol=0.1)
    assert post.log_evidence == pytest.approx(exact.log_evidence, abs=0.7)


def test_the_implicit_form_allows_for_the_sd_of_four_levels():
    """At the sd's mode, the intercept's sd would be a third too small."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=400), "g": np.arange(400) % 4})
    data["y"] = data.x + np.array([-1, -0.3, 0.5, 1])[data.g] + rng.normal(size=400)
    model = fa.Linear.from_formula("y ~ x + (1 | g)", data)
    post = fa.laplace(model, covariance="implicit")
    exact = fa.laplace(model)
    assert_allclose(post.sd, exact.sd, 0.06)
    assert_allclose(post.hyper.interval()[0], exact.hyper.interval()[0], 0.06)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_softmax_learns_one_sd_for_all_classes(method):
    rng, data = np.random.default_rng(0), simulated(40, 15, 0)
    scores = rng.normal(0, 1.5 / 2**0.5, (40, 3))[data.g] + rng.gumbel(size=(len(data), 3))
    data = data.assign(y=scores.argmax(1))
    post = method(fa.Softmax.from_formula("y ~ x", data, random="g"), tol=0.01)
    assert post.converged and post.hyper.mean[0] == pytest.approx(1.5, rel=0.2)
    assert post.hyper.sd[0] == pytest.approx(0.2, rel=0.3)
    assert_allclose(post.predict(NEW).sum(1), 1)
    with pytest.raises(ValueError, match=r"Write \|\|"):
        fa.Softmax.from_formula("y ~ (x | g)", data)


@pytest.mark.parametrize("method", [fa.laplace, fa.ep])
def test_one_level_leaves_the_sd_near_its_prior(method):
    with pytest.warns(UserWarning, match="only the level"):
        model = fa.Poisson.from_formula("k ~ x + (1 | g)", DATA.assign(g=0))
    post, plain = method(model), method(fa.Poisson.from_formula("k ~ x", DATA))
    assert_allclose([post.hyper.mean[0], post.hyper.sd[0]], 1, atol=0.07)
    assert_allclose(post.linear_predictor(NEW.assign(g=0)), plain.linear_predictor(NEW), 0.02)


@pytest.mark.parametrize("prior", [None, fa.Flat()])
def test_a_slope_that_is_constant_within_groups_is_named_and_fits(prior):
    with pytest.warns(UserWarning, match="constant within every level"):
        model = fa.Poisson.from_formula("k ~ x + (z | g)", DATA.assign(z=DATA.g % 2), prior=prior)
    post = fa.laplace(model)
    assert post.converged and post.mean[1] == pytest.approx(0.5, abs=3 * post.sd[1])


def test_groups_need_no_fixed_effect():
    post = fa.laplace(fa.Poisson.from_formula("k ~ 0 + (1 | g)", DATA))
    assert_allclose(post.mean, np.log(DATA.groupby("g").k.mean()), atol=0.06)


def test_stopping_short_warns():
    with pytest.warns(fa.ConvergenceWarning):
        assert not fa.laplace(
            fa.Poisson.from_formula("k ~ x + (x | g)", DATA), max_iter=2
        ).converged


@pytest.mark.parametrize(
    ("formula", "options", "error", "message"),
    [
        ("k ~ x", {"group_prior": fa.GroupPrior()}, ValueError, "nothing to apply to"),
        ("k ~ (1 | g)", {"group_prior": fa.Normal()}, TypeError, "fa.GroupPrior or fa.Flat"),
        ("k ~ (1 | g)", {"group_prior": fa.GroupPrior}, TypeError, "parentheses"),
    ],
)
def test_a_misplaced_group_prior_is_refused(formula, options, error, message):
    with pytest.raises(error, match=message):
        fa.Poisson.from_formula(formula, DATA, **options)


@pytest.mark.parametrize(
    "options", [{"scale": 0}, {"lkj": -1}, {"scale": [1, 2]}, {"scale": np.inf}]
)
def test_a_group_prior_takes_positive_numbers(options):
    with pytest.raises(ValueError, match="one positive number"):
        fa.GroupPrior(**options)


@pytest.mark.parametrize("seed", range(4))
def test_groups_that_do_not_differ_converge(seed):
    post = fa.laplace(fa.Poisson.from_formula("k ~ x + (1 | g)", simulated(8, 75, 0, seed, 0.7)))
    assert post.converged and post.n_iter < 20 and post.hyper.mean[0] < 0.1


def test_the_example_finds_a_new_herd_the_less_certain():
    bands = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "herds.py"))["bands"]
    assert np.ptp(bands["new"]) > 1.3 * np.ptp(bands["fitted"])
