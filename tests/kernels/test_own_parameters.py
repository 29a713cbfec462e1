"""Analytic derivatives in η and in a dispersion, against mpmath's of the log density."""

import mpmath
import numpy as np
import pytest

from fastapprox.families.gamma import GammaFamily
from fastapprox.families.linear import KnownSdsFamily, LinearFamily
from fastapprox.families.negative_binomial import NegativeBinomialFamily
from fastapprox.kernels import link, quadrature
from fastapprox.kernels.draws import add_losses
from fastapprox.kernels.pairs import at_pairs
from tests.kernels.naive import FAMILIES, HEIGHTS, given


def normal(eta, own, y):
    return (y - eta) ** 2 / (2 * mpmath.exp(2 * own)) + own + mpmath.log(2 * mpmath.pi) / 2


def gamma(eta, own, y):
    k = mpmath.exp(-2 * own)
    rate = k * mpmath.exp(-eta)
    return mpmath.loggamma(k) - k * mpmath.log(rate) - (k - 1) * mpmath.log(y) + rate * y


def negative_binomial(eta, own, y):
    k = mpmath.exp(-2 * own)
    mean = mpmath.exp(eta)
    ways = mpmath.loggamma(y + k) - mpmath.loggamma(k) - mpmath.loggamma(y + 1)
    return -ways - k * mpmath.log(k / (k + mean)) - y * mpmath.log(mean / (k + mean))


DISPERSED = {
    "linear": (LinearFamily(), normal, [-2.5, 0.0, 40.0]),
    "gamma": (GammaFamily(), gamma, [0.01, 1.0, 40.0]),
    "negative_binomial": (NegativeBinomialFamily(), negative_binomial, [0.0, 3.0, 4000.0]),
}
# The orders in η and in the own parameter of the rows of `derivatives`.
ORDERS = [(0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (2, 1), (0, 2)]


@pytest.mark.parametrize("own", [-6.0, -1.2, 0.3, 3.0])
@pytest.mark.parametrize("name", DISPERSED)
def test_the_loss_and_its_constant_have_the_densitys_derivatives(name, own):
    family, loss, responses = DISPERSED[name]
    family = family.at(own)
    eta = np.array([-3.0, 1.2, 8.0])
    y = np.array(responses)
    found = family.derivatives(eta, y)
    np.testing.assert_allclose(found[:3], family.terms(eta, y), 1e-13)
    found[[0, 4, 7]] += family.constant_terms(y)
    with mpmath.workdps(40):
        for i, row in enumerate(zip(eta.tolist(), responses, strict=True)):
            exact = [mpmath.diff(loss, (row[0], own, row[1]), (*order, 0)) for order in ORDERS]
            np.testing.assert_allclose(found[:, i], np.array(exact, float), 1e-10, 1e-10)


@pytest.mark.parametrize("y", [0, 1, 0.3])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_third_derivative(name, y):
    def loss(eta):
        if name == "poisson":
            return mpmath.exp(eta) - y * eta
        cdf = mpmath.ncdf if name == "probit" else mpmath.sigmoid
        return -y * mpmath.log(cdf(eta)) - (1 - y) * mpmath.log(cdf(-eta))

    eta = np.array([-500, -100, -12, -2.1, -0.3, 0, 0.7, 5, 30])
    with mpmath.workdps(40):
        exact = [float(mpmath.diff(loss, value, 3)) for value in eta.tolist()]
    found = FAMILIES[name].derivatives(eta, np.full(len(eta), float(y)))[3]
    np.testing.assert_allclose(found, exact, 1e-9, 1e-11)


@pytest.mark.parametrize("name", DISPERSED)
def test_merged_responses_have_the_same_summed_constant(name):
    family, _, responses = DISPERSED[name]
    rng = np.random.default_rng(0)
    for y in (rng.choice(responses, 500), rng.choice(responses, 20)):
        frequency = rng.integers(3, size=len(y)) / 2
        few, copies = family.merged(y, frequency)
        assert len(few) <= 3
        exact = family.constant_terms(y) @ frequency
        np.testing.assert_allclose(family.constant_terms(few) @ copies, exact, 1e-12)


@pytest.mark.parametrize("sd", [0.01, 0.2, 1.2, 3.0])
@pytest.mark.parametrize("name", DISPERSED)
def test_integrals_have_their_derivatives_in_the_own_parameter(name, sd):
    family, _, responses = DISPERSED[name]
    y = np.array(responses)
    row = np.array([-1.0, 1.2, 3.0]), np.full(3, sd**2), y
    for integral, extra in ((quadrature.expected, ()), (quadrature.tilted, (np.full(3, 0.7),))):
        below, middle, above = (
            integral(family.at(own).handle, *row, *extra, by_own=True)
            for own in (-0.4001, -0.4, -0.3999)
        )
        np.testing.assert_allclose(middle[3], (above[0] - below[0]) / 2e-4, 2e-5, 1e-6)
        np.testing.assert_allclose(middle[:3], integral(family.at(-0.4).handle, *row, *extra))


def test_further_values_reach_their_own_rows_in_every_kernel():
    family = KnownSdsFamily(1.0)
    rng = np.random.default_rng(0)
    for n in HEIGHTS[1:]:
        y = rng.normal(size=n)
        sd = rng.uniform(0.5, 2, n)
        both = given(np.column_stack([y, sd]))
        X = given(rng.normal(size=(n, 2)))
        points = rng.normal(size=(3, 9))
        exact = (((points[0] + X @ points[1:]).T - y) ** 2 / (2 * sd**2)).sum(1)
        terms = family.handle, both.ravel(), link.NOTHING, link.NOTHING

        loss = np.zeros(9)
        add_losses(X, given([0, 0]), points[0], points[1:], terms, loss, None)
        np.testing.assert_allclose(loss, exact)
        pairs = at_pairs(X, given([0, 0]), np.zeros(3), points, terms, False, single=False)
        np.testing.assert_allclose(pairs.losses[0], exact)

        row = X[:, 0].copy(), rng.uniform(0, 3, n) ** 2, both
        found = quadrature.expected(family.handle, *row)
        np.testing.assert_allclose(found, family.expected(*row), 1e-8, 1e-8)
        found = quadrature.tilted(family.handle, *row, np.ones(n))
        np.testing.assert_allclose(found, family.tilted(*row, np.ones(n)), 1e-5, 1e-6)
