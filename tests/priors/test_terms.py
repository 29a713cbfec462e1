"""The terms of a prior: their gradients, their transforms and their hyperpriors."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, linalg, stats

from fastapprox.gaussian.dense import Dense
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.hyperparameters import Scale, log_hyperprior, table_of
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.prior import Prior
from fastapprox.priors.shared import SharedScales
from fastapprox.priors.terms import Fixed, Moments

SCALES = tuple(Scale.around(name, 1.0, 0.7) for name in "abc")
CORRELATED = Correlated.with_lkj(np.arange(6, 15), SCALES, "def", 2.0, np.eye(3), np.eye(3))
SHEAR = np.array([[1, -2], [0, 0.5]])
PRIOR = Prior(
    (
        Fixed(np.arange(2), np.zeros(2), np.ones(2)),
        SharedScales(np.arange(2, 6), SCALES[:2], np.array([0, 1, 1, 0]), np.arange(1.0, 5)),
        CORRELATED,
        Correlated.flat(np.arange(15, 19), "ghi", SHEAR, np.linalg.inv(SHEAR)),
    )
)


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(st.integers(0, 2**32))
def test_the_score_is_the_gradient_of_a_linear_models_evidence(seed):
    rng = np.random.default_rng(seed)
    Z, y, values = rng.normal(size=(25, 19)), rng.normal(0, 3, 25), rng.normal(0, 0.7, 11)

    def precision(values):
        return PRIOR.at(values).precision.times(np.eye(19))

    def evidence(values):
        return stats.multivariate_normal(
            cov=Z @ linalg.inv(precision(values)) @ Z.T + np.eye(25)
        ).logpdf(y)

    form = Dense.from_precision(precision(values) + Z.T @ Z)
    mean = form.solve(Z.T @ y)
    differences = [(evidence(values + h) - evidence(values - h)) / 2e-5 for h in 1e-5 * np.eye(11)]
    assert_allclose(
        PRIOR.score(values, Moments(mean, form, mean, 1, 25)).gradient, differences, atol=1e-5
    )
    assert PRIOR.at(values).precision.log_det == pytest.approx(
        np.linalg.slogdet(precision(values))[1]
    )
    assert_allclose(PRIOR.unconstrained(PRIOR.natural(values)), values, atol=1e-9)


@pytest.mark.parametrize("hyperparameter", CORRELATED.hyperparameters[2:])
def test_a_hyperprior_is_a_density_with_these_derivatives(hyperparameter):
    grid = np.linspace(-25, 8, 33_001)
    log_density, slope, bend = log_hyperprior(table_of([hyperparameter]), grid[None])[:, 0]
    assert integrate.trapezoid(np.exp(log_density), grid) == pytest.approx(1)
    assert_allclose(np.gradient(log_density, grid)[1:-1], slope[1:-1], 1e-5, 1e-5)
    assert_allclose(np.gradient(slope, grid)[1:-1], -bend[1:-1], 1e-5, 1e-5)


def test_every_correlation_has_the_lkj_marginal():
    """In three dimensions, LKJ(2) gives each the variance 1 / 6."""
    rng = np.random.default_rng(0)
    pairs = CORRELATED.hyperparameters[3:]
    partial = [2 * rng.beta(each.prior, each.prior, 50_000) - 1 for each in pairs]
    values = np.c_[np.zeros((50_000, 3)), np.arctanh(partial).T]
    assert_allclose(CORRELATED.natural(values)[:, 3:].var(0), 1 / 6, 0.02)


@pytest.mark.parametrize("term", PRIOR.terms[1:])
def test_closed_forms_agree_with_the_weights_and_matrices(term):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.7, len(term.hyperparameters))
    weights, log_det = term.weights(values)
    Q = np.tensordot(weights, term.matrices.times(np.eye(len(term.positions))), 1)
    alone = Prior((replace(term, positions=np.arange(len(Q))),)).at(values)
    assert_allclose(Q, alone.precision.times(np.eye(len(Q))), atol=1e-12)
    assert log_det == pytest.approx(np.linalg.slogdet(Q)[1])

    mean, corrected = rng.normal(size=(2, 19))
    Z = rng.normal(size=(25, 19))
    precision = Z.T @ Z
    precision[np.ix_(term.positions, term.positions)] += Q
    moments = Moments(mean, Dense.from_precision(precision), corrected, 1, 25)
    general = LearnedTerm.score(term, values, moments)
    assert_allclose(general.gradient, term.score(values, moments).gradient)
    assert_allclose(general.informed, term.score(values, moments).informed)
