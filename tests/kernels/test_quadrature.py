"""Against Gauss-Legendre rules on hundreds of panels, graded towards the peak and the bend."""

import numpy as np
import pytest
from scipy import optimize, special

from fastapprox.kernels import quadrature
from tests.kernels.naive import FAMILIES, terms

NODES, WEIGHTS = np.polynomial.legendre.leggauss(12)
# Powers of ten, and the widest row that each Gauss-Hermite rule serves.
SDS = [*10.0 ** np.arange(-8, 4), 0.004, 0.035, 0.25, 0.5, 0.8, 1.1, 1.5, 1.51, 2.5, 5, 17, 40, 300]
SDS += [0.37, 0.6, 0.95, 1.3]
MEANS = [-300, -30, -8, -2.5, -0.7, 0, 0.3, 1.5, 4, 12, 100]


def rule(centre, width, reach):
    """Nodes, as distances from ``centre``, and weights."""
    graded = np.r_[np.arange(0, 12, 0.5), 12 * 1.2 ** np.arange(90)]
    graded = np.r_[-graded, graded]
    edges = np.unique(np.clip(np.r_[width * graded, graded / 2 - centre], -reach, reach))
    middles, halves = (edges[1:] + edges[:-1])[:, None] / 2, np.diff(edges)[:, None] / 2
    return (middles + halves * NODES).ravel(), (halves * WEIGHTS).ravel()


def expected(family, mean, sd, y):
    gaps, weights = rule(mean, sd, 38 * sd)
    weights = weights * np.exp(-((gaps / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi))
    return terms(family, mean + gaps, y) @ weights


def tilted(family, mean, sd, y, power):
    def at(eta):
        return power * terms(family, np.minimum(eta, 300) if family == "poisson" else eta, y)

    shift = optimize.brentq(
        lambda g: at(mean + g)[1] + g / sd**2, -1e6, 1e6, xtol=1e-14, maxiter=999
    )
    gaps, weights = rule(mean + shift, (at(mean + shift)[2] + sd**-2) ** -0.5, 10 * sd)
    loss, slope, curvature = at(mean + shift + gaps)
    logs = np.log(weights / (sd * np.sqrt(2 * np.pi))) - loss - ((shift + gaps) / sd) ** 2 / 2
    shares = special.softmax(logs)
    variance = shares @ (gaps - shares @ gaps) ** 2
    if variance < sd**2 / 2:
        pull, precision = -(shift + shares @ gaps) / sd**2, 1 / variance - sd**-2
    else:  # where those would cancel, the same by Stein's identity
        pull = shares @ slope
        precision = (shares @ curvature - shares @ (slope - pull) ** 2) * sd**2 / variance
    return special.logsumexp(logs), pull, precision


def row_by_row(call, *columns):
    """Alone, a row gets the coarsest rule that claims to serve it."""
    return np.hstack([call(*np.array(row, float)[:, None]) for row in zip(*columns, strict=True)])


def grid(sds=SDS, means=MEANS):
    mean, sd = (axis.ravel() for axis in np.meshgrid(means, sds))
    order = np.random.default_rng(0).permutation(len(mean))
    return mean[order], sd[order]


def worst(errors, mean, sd):
    term, row = np.unravel_index(np.argmax(errors), errors.shape)
    return f"term {term} is off by {errors.max():.2g} at mean {mean[row]}, sd {sd[row]}"


@pytest.mark.parametrize("y", [0, 1, 0.3])
@pytest.mark.parametrize("family", FAMILIES)
def test_expected_terms(family, y):
    mean, sd = grid([sd for sd in SDS if sd <= 10] if family == "poisson" else SDS)
    exact = np.transpose([expected(family, *row, y) for row in zip(mean, sd, strict=True)])
    call, columns = FAMILIES[family].expected, (mean, sd**2, np.full(len(sd), float(y)))
    for found in (call(*columns), row_by_row(call, *columns)):
        errors = np.abs(found - exact) / np.maximum(np.abs(exact), 1)
        assert errors.max() < 1e-8, worst(errors, mean, sd)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_predictive_mean_keeps_its_relative_accuracy(family):
    mean, sd = grid([sd for sd in SDS if sd <= 10 or family != "poisson"], [-30, -8, -1, 0, 3])
    response = {"logistic": special.expit, "probit": special.ndtr, "poisson": np.exp}[family]
    exact = []
    for centre, width in zip(mean, sd, strict=True):
        gaps, weights = rule(centre, width, 38 * width)
        density = np.exp(-((gaps / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))
        exact.append((weights * density) @ response(centre + gaps))
    np.testing.assert_allclose(row_by_row(FAMILIES[family].predictive, mean, sd**2), exact, 1e-7)


@pytest.mark.parametrize(
    ("family", "y", "power"),
    [
        *[(family, y, 1) for family in FAMILIES for y in (0, 1)],
        *[(family, 1, 0.05) for family in FAMILIES],
        *[(family, 0.3, 1000) for family in ("logistic", "probit")],
        ("logistic", 0, 1000),
        ("probit", 0, 1000),
        ("poisson", 7, 1),
        ("poisson", 5000, 1),
    ],
)
def test_tilted_moments(family, y, power):
    mean, sd = grid(means=MEANS[:-1] if family == "poisson" else MEANS)
    exact = np.transpose([tilted(family, *row, y, power) for row in zip(mean, sd, strict=True)])
    columns = mean, sd**2, np.full(len(sd), float(y)), np.full(len(sd), float(power))
    # A pull matters by how many sds it moves the mean; a precision, as a share of the whole.
    whole = exact[2] + np.minimum(sd**-2, power + exact[1] ** 2)
    scales = np.maximum(
        np.abs(exact), [np.ones(len(sd)), np.minimum(whole**-0.5 / sd**2, power), whole]
    )
    call = FAMILIES[family].tilted
    for found in (call(*columns), row_by_row(call, *columns)):
        errors = np.abs(found - exact) / scales
        assert errors.max() < 1e-6, worst(errors, mean, sd)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_width_gives_the_terms_and_no_power_changes_nothing(family):
    eta, y, zeros = np.linspace(-5, 5, 67), np.arange(67.0) % 2, np.zeros(67)
    exact, family = terms(family, eta, y), FAMILIES[family]
    np.testing.assert_allclose(family.expected(eta, zeros, y), exact, 1e-12)
    np.testing.assert_allclose(
        family.tilted(eta, zeros, y, zeros + 2), exact * [[-2], [2], [2]], 1e-12
    )
    np.testing.assert_allclose(family.tilted(eta, np.geomspace(0.1, 99, 67), y, zeros), 0, 0, 1e-8)
    assert (
        family.expected(*[zeros[:0]] * 3).shape == family.tilted(*[zeros[:0]] * 4).shape == (3, 0)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_of_every_rule_are_accurate_and_do_not_depend_on_their_neighbours(family):
    rng = np.random.default_rng(0)
    n = 300
    mean = rng.normal(0, 3, n)
    sd = np.exp(rng.uniform(-5, 1.3, n))
    y = rng.choice([0, 1, 7 if family == "poisson" else 0.3], n).astype(float)
    power = np.where(rng.random(n) < 0.5, 1, np.exp(rng.uniform(-3, 6, n)))
    columns = mean, sd**2, y, power
    found = FAMILIES[family].tilted(*columns)
    np.testing.assert_array_equal(found, row_by_row(FAMILIES[family].tilted, *columns))
    exact = np.transpose([tilted(family, *row) for row in zip(mean, sd, y, power, strict=True)])
    whole = exact[2] + np.minimum(sd**-2, power)
    scales = np.maximum(abs(exact), [np.ones(n), whole**-0.5 / sd**2, whole])
    for error in (1e-6, 1e-5, 1e-4, 1e-3):
        found = quadrature.tilted(FAMILIES[family].handle, *columns, error=error)
        errors = abs(found - exact) / scales
        assert errors.max() < 2 * error, worst(errors, mean, sd)


@pytest.mark.parametrize("leverage", [1e-6, 1e-2, 1e3])
@pytest.mark.parametrize("count", [1e9, 1e13])
def test_a_huge_count_keeps_its_precision_though_its_loss_is_rounded(count, leverage):
    """Its likelihood is Gaussian to within one over the root of the count."""
    variance = np.full(9, leverage / count)
    mean = np.log(count) + np.linspace(-2, 2, 9) * np.sqrt(variance + 1 / count)
    found = FAMILIES["poisson"].tilted(mean, variance, np.full(9, count), np.ones(9))
    np.testing.assert_allclose(found[2], count, 2e-4)
    pull = (mean - np.log(count)) / (variance + 1 / count)
    np.testing.assert_allclose(found[1], pull, 0, 2e-4 * abs(pull).max())


def test_a_steep_wall_is_seen_from_a_cavity_where_the_loss_is_flat():
    """So many probit trials leave no slope at the cavity's mean, but a wall 1.5 sds away."""
    found = row_by_row(FAMILIES["probit"].tilted, [-5.4], [0.98], [0], [4e4])[:, 0]
    np.testing.assert_allclose(found, tilted("probit", -5.4, 0.98**0.5, 0, 4e4), 1e-5)
