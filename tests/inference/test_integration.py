"""The rules that integrate over hyperparameters, on densities with known moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastapprox.inference.integration import Node, integrate


@pytest.mark.parametrize("axes", [1, 2, 3, 5, 13])
def test_a_standard_normal_is_exact(axes):
    mixture = integrate(lambda z, _: (Node(-z @ z / 2, z, z, True), None), axes)
    places = np.array([node.mean for node in mixture.nodes])
    assert mixture.log_integral == pytest.approx(axes * np.log(2 * np.pi) / 2, abs=1e-3)
    assert_allclose(places.T * mixture.weights @ places, np.eye(axes), atol=3e-3)
    assert_allclose(mixture.draws.std(0), 1, 0.01)


@pytest.mark.parametrize(("axes", "slack"), [(1, 0.01), (2, 0.015), (3, 0.06)])
def test_the_log_of_a_gamma_variable(axes, slack):
    """In sds of its mode's Gaussian, as a group sd with two or three levels would be."""

    def conditional(z, _):
        logs = z / 3**0.5
        return Node(3 * np.sum(logs - np.exp(logs)), np.exp(logs), z, True), None

    mixture = integrate(conditional, axes)
    assert mixture.log_integral / axes == pytest.approx(
        special.gammaln(3) - 2.5 * np.log(3), abs=slack
    )
    assert_allclose(mixture.weights @ [node.mean for node in mixture.nodes], 1, slack)
    values = np.exp(mixture.draws / 3**0.5)
    assert_allclose([values.mean(0), values.std(0) * 3**0.5], 1, 2 * slack)


@pytest.mark.parametrize(("coupling", "is_rough"), [(0.25, False), (0.7, True)])
def test_many_skewed_axes_take_more_points_or_say_that_they_are_too_few(coupling, is_rough):
    """Each of ten logs of a gamma variable sets the sd of one normal, as in a funnel."""

    def conditional(z, _):
        logs = z[:10] / 3**0.5
        widths = np.exp(coupling * z[:10])
        log_density = np.sum(3 * (logs - np.exp(logs)) - (z[10:] / widths) ** 2 / 2)
        return Node(log_density - np.log(widths).sum(), np.exp(logs), z, True), None

    mixture = integrate(conditional, 20)
    assert len(mixture.nodes) > 256
    assert mixture.is_rough == is_rough
    if not is_rough:
        assert_allclose(mixture.weights @ [node.mean for node in mixture.nodes], 1, 0.15)
