import mpmath
import numpy as np
import pytest
from scipy import special

from fastapprox.kernels import link
from fastapprox.kernels.families.softmax import softmax_terms
from tests.kernels.naive import FAMILIES, HEIGHTS, assert_filled, given, output, terms


def exact_terms(family, eta, y):
    eta = mpmath.mpf(eta)
    if family == "poisson":
        return [mpmath.exp(eta) - y * eta, mpmath.exp(eta) - y, mpmath.exp(eta)]

    def success(x):
        if family == "logistic":
            odds = mpmath.exp(-x)
            return mpmath.log1p(odds), -odds / (1 + odds), odds / (1 + odds) ** 2
        hazard = mpmath.npdf(x) / mpmath.ncdf(x)
        loss = -mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else -mpmath.log(mpmath.ncdf(x))
        return loss, -hazard, hazard * (hazard + x)

    sides = zip(success(eta), success(-eta), (1, -1, 1), strict=True)
    return [y * won + sign * (1 - mpmath.mpf(y)) * lost for won, lost, sign in sides]


SIZES = np.concatenate([[0, 1e-300, 1e-9], np.arange(0.05, 40, 0.55), [100, 700, 1e3, 1e5, 1e8]])


@pytest.mark.parametrize("y", [0, 1, 0.3])
@pytest.mark.parametrize("family", FAMILIES)
def test_terms_keep_their_relative_accuracy_in_both_tails(family, y):
    eta = np.concatenate([-SIZES, SIZES[SIZES <= 700] if family == "poisson" else SIZES])
    with mpmath.workdps(70):
        exact = np.array([exact_terms(family, value, y) for value in eta.tolist()], float).T
    found = FAMILIES[family].terms(eta, np.full(len(eta), float(y)))
    # Rounding η²/2 alone costs the probit's far tail η² units in the last place.
    tol = 1e-13 + 2e-16 * np.minimum(eta**2, 1500) if family == "probit" else 2e-15
    allowed = tol * np.abs(exact) + 1e-306
    allowed[1] += tol * (y == 0.3 or (family, y) == ("poisson", 1))  # where the slope crosses zero
    assert (np.abs(found - exact) <= allowed).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_nan_gives_a_nan_loss_in_its_own_row_only(family):
    found = FAMILIES[family].terms(np.array([0.5, np.nan, -0.5]), np.ones(3))
    assert np.isnan(found[0]).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("family", "mean"), [("logistic", special.expit), ("probit", special.ndtr), ("poisson", np.exp)]
)
def test_the_response_and_its_inverse(family, mean):
    eta, family = np.linspace(-30, 30, 42).reshape(21, 2), FAMILIES[family]
    np.testing.assert_allclose(family.response(eta), mean(eta), 1e-12)
    assert mean(family.predictor_for(0.2, 1e9)) == pytest.approx(0.2)
    assert np.isfinite([family.predictor_for(s, mass) for s in (0, 1) for mass in (1, 1e20)]).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_any_number_of_rows_and_draws(family):
    rng, address = np.random.default_rng(0), FAMILIES[family].handle
    for n in HEIGHTS:
        eta, y, out = rng.normal(size=(3, n)), rng.random(n), output(np.zeros((3, n)))
        link.pointwise(address, given(eta[0]), given(y), out)
        assert_filled(out, terms(family, eta[0], y))
        for weights, offset in [(1, 0), (rng.integers(3, size=n), rng.normal(size=n))]:
            vectors = [given(v) if np.ndim(v) else link.NOTHING for v in (weights, offset)]
            slopes, loss = output(eta), output(np.ones(3))
            link.at_draws(address, slopes, given(y), *vectors, loss)
            expected = weights * terms(family, eta + offset, y)
            assert_filled(loss, 1 + expected[0].sum(1))
            assert_filled(slopes, expected[1])


@pytest.mark.parametrize("spread", [1, 1000])
@pytest.mark.parametrize("classes", [2, 3, 9])
def test_softmax(classes, spread):
    rng = np.random.default_rng(0)
    for n in HEIGHTS:
        eta, y = rng.normal(0, spread, (2, classes, n)), rng.integers(classes, size=n)
        eta[:, 0], weights = 0, rng.integers(3, size=n)
        slopes, loss = output(eta[:, 1:]), output(np.ones(2))
        shares = output(np.zeros((classes, n)))
        softmax_terms(slopes, given(y), given(weights), loss, shares)
        logs = special.log_softmax(eta, 1)
        assert_filled(loss, 1 - logs[:, y, np.arange(n)] @ weights)
        assert_filled(slopes, ((np.exp(logs) - np.eye(classes)[:, y]) * weights)[:, 1:])
        np.testing.assert_allclose(shares, np.exp(logs[-1]) * weights, 1e-12, 1e-306)
