"""Levels of a few rows each, with several classes or a given sd, against a grid for each level."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastapprox as fa
from fastapprox._arguments import lazy_rng
from fastapprox.glm.diagnosing.level_error import integral_error
from fastapprox.inference.settings import Settings

GRID = np.linspace(-6, 6, 49)


def choices(levels, size, sd, intercepts):
    rng = np.random.default_rng(0)
    g = np.arange(levels).repeat(size)
    scores = rng.normal(intercepts, sd / np.sqrt(2), (levels, len(intercepts)))[g]
    return pd.DataFrame({"g": g, "y": (scores + rng.gumbel(size=scores.shape)).argmax(1)})


def moments(values, logs):
    weights = special.softmax(logs)
    mean = weights @ values
    return mean, np.sqrt(weights @ (values - mean) ** 2)


def exact_sd(data):
    """The mean and sd of the group sd of three classes, under the prior `GroupPrior(1)`."""
    counts, copies = np.unique(pd.crosstab(data.g, data.y), axis=0, return_counts=True)
    normal = np.stack(np.meshgrid(GRID, GRID)).reshape(2, -1)
    contrasts = np.linalg.cholesky([[1, 0.5], [0.5, 1]]) @ normal
    sds = np.linspace(0.02, 5, 150)
    logs = []
    for sd in sds:
        shares = special.log_softmax(np.insert(sd * contrasts, 0, 0, axis=0), axis=0)
        logs.append(copies @ special.logsumexp(counts @ shares - (normal**2).sum(0) / 2, axis=1))
    return moments(sds, logs - sds)


def of_integral(model):
    fit = model._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))
    return integral_error(model._objective, model._objective.likelihood, fit, "laplace", 0.0)


def classes_model(data):
    return fa.Softmax.from_formula("y ~ 0 + (1 | g)", data, group_prior=fa.GroupPrior(1))


def test_fit_finds_the_group_sd_of_several_classes():
    data = choices(200, 3, 2.0, [0, 0, 0])
    mean, sd = exact_sd(data)
    post = fa.fit(classes_model(data), tol=0.01)
    assert post.method == "vi"
    assert abs(post.hyper.mean[0] - mean) < 0.15 * sd
    assert_allclose(post.hyper.sd[0], sd, rtol=0.1)


def test_laplace_knows_how_far_off_that_sd_is():
    data = choices(300, 2, 1.2, [0, 0, 0])
    mean, sd = exact_sd(data)
    model = classes_model(data)
    with pytest.warns(UserWarning, match="biased"):
        post = fa.laplace(model)
    assert_allclose(of_integral(model), abs(post.hyper.mean[0] - mean) / sd, rtol=0.3)


def test_under_a_given_sd_fit_sees_the_error_of_many_small_levels():
    data = choices(3000, 2, 1.0, [1, -1])
    options = {"prior": {"g": fa.Normal(0, 1)}, "intercept_prior": fa.Normal(0, 10)}
    model = fa.Logistic.from_formula("y ~ (1 | g)", data, **options)
    copies = np.bincount(data.groupby("g").y.sum())
    intercepts = np.linspace(-2.5, -1.5, 201)
    eta = intercepts[:, None, None] + GRID
    logs = np.arange(3)[:, None] * eta - 2 * np.logaddexp(0, eta) - GRID**2 / 2
    mean, sd = moments(intercepts, special.logsumexp(logs, axis=2) @ copies - intercepts**2 / 200)

    gap = abs(fa.laplace(model).mean[0] - mean) / sd
    assert gap > 0.25
    assert_allclose(of_integral(model), gap, rtol=0.3)
    assert abs(fa.fit(model).mean[0] - mean) < 0.1 * sd


def test_the_estimate_is_the_same_on_dask_and_for_weighted_rows():
    data = choices(60, 4, 1.5, [0, 0, 0])
    model = classes_model(data)
    fit = model._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))
    counted = data.value_counts(sort=False).reset_index()
    for rows, options in (dd.from_pandas(data, 2), {}), (counted, {"weights": "count"}):
        objective = fa.Softmax.from_formula("y ~ 0 + (1 | g)", rows, **options)._objective
        error = integral_error(objective, objective.likelihood, fit, "laplace", 0.0)
        assert_allclose(error, of_integral(model), rtol=1e-6)
