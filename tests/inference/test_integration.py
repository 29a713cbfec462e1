"""The rules that integrate over hyperparameters, on densities with known moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastapprox.inference.integration.marginal_chains import bridged_log_integral
from fastapprox.inference.integration.nodes import Node
from fastapprox.inference.integration.rules import integrate


class Integrand:
    """From a function that gives the node at a place. Its state is that place."""

    def __init__(self, node_at):
        self.node_at = node_at

    def at(self, place, near):
        return self.node_at(place), place

    def gradient(self, place):
        here = self.node_at(place).log_density
        moved = [self.node_at(z).log_density for z in place + 1e-6 * np.eye(len(place))]
        return (np.array(moved) - here) / 1e-6


@pytest.mark.parametrize("axes", [1, 2, 3, 5, 13])
def test_a_standard_normal_is_exact(axes):
    mixture = integrate(Integrand(lambda z: Node(-z @ z / 2, z, z, True)), axes)
    places = np.array([node.mean for node in mixture.nodes])
    assert mixture.log_integral == pytest.approx(axes * np.log(2 * np.pi) / 2, abs=1e-3)
    assert_allclose(places.T * mixture.weights @ places, np.eye(axes), atol=3e-3)
    assert_allclose(mixture.draws.std(0), 1, 0.01)


@pytest.mark.parametrize(("axes", "slack"), [(1, 0.01), (2, 0.015), (3, 0.06)])
def test_the_log_of_a_gamma_variable(axes, slack):
    """In sds of its mode's Gaussian, as a group sd with two or three levels would be."""

    def conditional(z):
        logs = z / 3**0.5
        return Node(3 * np.sum(logs - np.exp(logs)), np.exp(logs), z, True)

    mixture = integrate(Integrand(conditional), axes)
    assert mixture.log_integral / axes == pytest.approx(
        special.gammaln(3) - 2.5 * np.log(3), abs=slack
    )
    assert_allclose(mixture.weights @ [node.mean for node in mixture.nodes], 1, slack)
    values = np.exp(mixture.draws / 3**0.5)
    assert_allclose([values.mean(0), values.std(0) * 3**0.5], 1, 2 * slack)


@pytest.mark.parametrize("coupling", [0.25, 0.4])
def test_many_skewed_axes_take_more_points_or_chains(coupling):
    mixture = integrate(funnels(coupling), 20)
    assert len(mixture.nodes) > 256
    assert not mixture.is_rough
    assert_allclose(mixture.weights @ [node.mean for node in mixture.nodes], 1, 0.15)
    each = special.gammaln(3) - 2.5 * np.log(3) + np.log(2 * np.pi) / 2
    assert mixture.log_integral == pytest.approx(10 * each, abs=0.3)


def test_chains_do_not_go_on_from_a_fit_that_failed():
    """Here a fit fails far out, and so does every fit that starts from one that failed."""

    class Fragile(Integrand):
        def at(self, place, near):
            if abs(place).max() > 8 or (near is not None and abs(near).max() > 8):
                return Node(-1e7, np.zeros(10), place, False), np.full(20, 9.0)
            return super().at(place, near)

    mixture = integrate(Fragile(funnels(0.5).node_at), 20)
    assert not mixture.is_rough
    assert_allclose(mixture.weights @ [node.mean for node in mixture.nodes], 1, 0.2)


def test_chains_that_do_not_mix_say_so():
    assert integrate(funnels(3.0), 20).is_rough


@pytest.mark.parametrize("depth", [1e3, 1e27, 1e300])
def test_proposals_far_out_in_a_tail_leave_the_integral_right(depth):
    """The density is e³ times the proposal's on half of its mass, and next to zero on the rest."""
    found = bridged_log_integral(np.repeat([3, -depth], 128), np.full(512, 3.0))
    assert found == pytest.approx(3 - np.log(2))


def funnels(coupling):
    """Each of ten logs of a gamma variable sets the sd of one normal."""

    def conditional(z):
        logs = z[:10] / 3**0.5
        widths = np.exp(coupling * z[:10])
        log_density = np.sum(3 * (logs - np.exp(logs)) - (z[10:] / widths) ** 2 / 2)
        return Node(log_density - np.log(widths).sum(), np.exp(logs), z, True)

    return Integrand(conditional)
