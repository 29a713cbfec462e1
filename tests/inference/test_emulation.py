"""The emulator of a log density, on densities with known moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastapprox.inference.integration.emulation import Shape, by_emulation
from fastapprox.inference.integration.kriging import Kriging
from fastapprox.inference.integration.nodes import Node
from fastapprox.inference.integration.points import resampled, sobol_points
from tests.inference.test_integration import Integrand

SHAPE = 10


def shape_at(places):
    logs = places / SHAPE**0.5
    return Shape(np.zeros(len(places)), np.exp(logs), logs / 2, np.exp(-logs))


def gammas(extra=lambda z: 0.0, converged=True):
    """The logs of gamma variables with a mean of 1, in sds. A node's mean has the variables."""

    def conditional(z):
        logs = z / SHAPE**0.5
        return Node(SHAPE * np.sum(logs - np.exp(logs)) + extra(z), np.exp(logs), z, converged)

    return Integrand(conditional)


@pytest.mark.parametrize("axes", [2, 6, 13])
def test_the_moments_and_the_integral(axes):
    mixture = by_emulation(gammas(), shape_at, axes)
    assert len(mixture.nodes) < 50
    each = special.gammaln(SHAPE) - (SHAPE - 0.5) * np.log(SHAPE)
    assert mixture.log_integral == pytest.approx(axes * each, abs=0.01)
    means = np.array([node.mean for node in mixture.nodes])
    assert_allclose(mixture.weights @ means, 1, 0.02)
    spread = mixture.deviations @ (means - mixture.weights @ means)
    assert_allclose(SHAPE * spread.T @ spread, np.eye(axes), atol=0.1)


def test_what_the_trends_lack_is_learned():
    def coupling(z):
        return 0.3 * np.tanh(z[0] / 2) * z[1]

    grid = np.array(np.meshgrid(*[np.linspace(-8, 6, 141)] * 2)).reshape(2, -1).T
    weights = np.exp([gammas(coupling).node_at(z).log_density for z in grid])
    mixture = by_emulation(gammas(coupling), shape_at, 2)
    assert mixture.log_integral == pytest.approx(np.log(weights.sum() / 100), abs=0.02)
    assert_allclose(np.cov(mixture.draws.T), np.cov(grid.T, aweights=weights), atol=0.06)


def test_a_density_that_it_cannot_predict_is_left_to_other_rules():
    assert by_emulation(gammas(lambda z: np.sin(9 * z).sum()), shape_at, 4) is None
    assert by_emulation(gammas(converged=False), shape_at, 4) is None


def test_kriging_has_the_values_and_slopes_that_it_was_given():
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(6, 3))
    directions = rng.normal(size=(6, 2, 3))
    values = np.sin(nodes).sum(1)
    slopes = np.vecdot(directions, np.cos(nodes)[:, None])
    constant = np.tile([[1.0], [0], [0]], (6, 1, 1))
    points = np.concatenate([nodes[:, None], directions], 1)
    kriging = Kriging(points, constant, np.c_[values, slopes], np.full(3, 1e-6))
    ones = np.ones((6, 1))
    assert_allclose(kriging.at(nodes, ones), values, atol=1e-8)
    moved = kriging.at(nodes + 1e-6 * directions[:, 1], ones)
    assert_allclose((moved - values) / 1e-6, slopes[:, 1], atol=1e-3)


@pytest.mark.parametrize("count", [2**13, 2**14])
def test_resampling_does_not_resonate_with_sobols_points(count):
    points = sobol_points(3, count, 0)
    draws = resampled(points, 1 + 1e-4 * np.sin(points.sum(1)))
    assert_allclose(draws.mean(0), 0.5, atol=0.02)
    assert_allclose(draws[:1024].mean(0), 0.5, atol=0.04)
