"""The sizes of the errors that check reports, against exact answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import fastapprox as fa
from tests import hard_densities
from tests.oracles import Oracle, by_quadrature, simulate


def assert_tracks(result, post, mean, sd):
    """To within a factor of two, or 0.05."""
    truths = np.abs((post.mean - mean) / sd).max(), np.abs(post.sd / sd - 1).max()
    for found, truth in zip((result.mean_error, result.sd_error), truths, strict=True):
        assert abs(found - truth) < 0.05 or truth / 2 < found < 2 * truth


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize("signal", [1, 30])
def test_in_two_dimensions(method, signal):
    X, y = simulate("Logistic", 20, 1, signal=signal)
    model, truth = (
        fa.Logistic(X, y, prior=fa.Normal(0, 3)),
        by_quadrature(Oracle("Logistic", X, y, 3)),
    )
    post = method(model)
    assert_tracks(fa.check(model, post), post, truth.mean, truth.sd)


@pytest.mark.parametrize(("method", "grade"), [(fa.laplace, "Fair"), (fa.ep, "Good")])
def test_in_a_thousand_dimensions(method, grade):
    """Each coefficient has its own rows, so quadrature is exact. The last has no events."""
    counts, grid = np.r_[np.arange(999) % 3 + 25, 0], np.linspace(-9, 7, 1601)
    model = fa.Poisson(
        sparse.eye_array(1000, format="csr"), counts, prior=fa.Normal(0, 1.5), intercept=False
    )
    weights = special.softmax(counts[:, None] * grid - np.exp(grid) - grid**2 / 4.5, axis=1)
    mean, post = weights @ grid, method(model)
    result = fa.check(model, post, draws=400)
    assert_tracks(result, post, mean, np.sqrt(weights @ grid**2 - mean**2))
    assert str(result).startswith(grade) and not result.reliable
    assert grade == "Good" or "mean, of 'x999'" in str(result)


@pytest.mark.parametrize("seed", range(2))
def test_a_shelf_that_the_gaussian_never_reaches_is_found(seed):
    model = hard_densities.oxygen()
    post = fa.laplace(model)
    free = np.stack(np.meshgrid(np.linspace(-3, 8, 500), np.linspace(-7, 9, 500)), -1).reshape(
        -1, 2
    )
    logs = hard_densities.oxygen_log_density(post.constrain(free))
    weights = special.softmax(logs + (special.log_expit(free) + special.log_expit(-free)).sum(1))
    mean, result = weights @ free, fa.check(model, post, seed=seed)
    assert not result.reliable and str(result).startswith("Poor")
    assert_tracks(result, post, mean, np.sqrt(weights @ free**2 - mean**2))


def test_group_effects_are_judged_with_their_sd_uncertain():
    rng, groups = np.random.default_rng(1), np.arange(120) // 3
    data = pd.DataFrame(
        {"y": rng.logistic(size=120) < 2 * rng.normal(size=40)[groups], "g": groups}
    )
    model = fa.Logistic.from_formula("y ~ 1 + (1 | g)", data)
    post = fa.laplace(model)  # which is a third of an sd off, and so does not warn
    exact, result = fa.mcmc(model, start=post), fa.check(model, post)
    assert_tracks(result, post, exact.mean, exact.sd)
    assert np.isnan(result.log_evidence)


def test_easy_large_data_take_few_draws_and_keep_good_intervals():
    model = fa.Logistic(*simulate("Logistic", 20_000, 5))
    post = fa.vi(model)
    result = fa.check(model, post)
    assert result.reliable and result.ess < 400 and str(result).startswith("Good")
    assert (np.abs(result.interval() - post.interval()) < 0.15 * post.sd[:, None]).all()
    assert result.log_evidence == pytest.approx(post.log_evidence, abs=0.01)
