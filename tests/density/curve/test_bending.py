"""Laplace's estimate of its error for a curve, against the posterior mean on a grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastapprox as fa
from fastapprox._arguments import lazy_rng
from fastapprox.inference.settings import Settings

X = np.linspace(0.2, 4, 25)


def saturating(x, top, half):
    return top * x / (half + x)


def decay(x, size, rate):
    return size * np.exp(-rate * x)


def mode_of(model):
    return model._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))


@pytest.mark.parametrize("f", [saturating, decay])
@pytest.mark.parametrize("options", [{}, {"noise_sd": 0.1}, {"prior": fa.Normal(1.5, 0.5)}])
def test_the_shift_leads_to_the_mean(f, options):
    y = f(X, 2, 1) + 0.1 * np.random.default_rng(0).normal(size=len(X))
    model = fa.Curve(f, X, y, [2, 1], **options)
    fit = mode_of(model)
    sd = np.sqrt(fit.form.variances())
    axis = np.linspace(-6, 9, 120)
    grid = fit.mean + sd * np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    exact = special.softmax(-model._objective.at_draws(grid, False)[0]) @ grid - fit.mean
    assert abs(exact / sd).max() > 0.04
    assert_allclose(fit.mean_shift(0.25) / sd, exact / sd, rtol=0.25, atol=0.01)


def test_it_takes_one_value_for_each_pair_of_parameters():
    calls = []

    def counted(x, size, rate, floor):
        calls.append(1)
        return decay(x, size, rate) + floor

    y = decay(X, 2, 1) + 0.05 * np.random.default_rng(0).normal(size=len(X))
    fit = mode_of(fa.Curve(counted, X, y, [2, 1, 0]))
    calls.clear()
    fit.mean_shift(0.25)
    assert len(calls) == 6
