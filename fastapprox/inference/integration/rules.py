"""The choice among the rules whose every node is a fit."""

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.integration.nodes import Integrand, Mixture, Node, visit
from fastapprox.inference.integration.quadrature import LATTICES, composite, lattice, star
from fastapprox.inference.integration.sampling import sampled

_FALLS = 0.25, 50.0  # over two sds of a half axis, which hold its width within 0.2 and 2.8 sds
# The composite design leaves out how one axis bends another. On real tables that moved means by
# 0.1 sd or more once the axes' two sides differed in width by this many sds, as a length.
_MOST_ASYMMETRY = 0.3


def integrate(integrand: Integrand, axes: int) -> Mixture:
    """Nodes and weights over this many wide axes."""
    if axes in LATTICES:
        return lattice(integrand, axes)
    centre, mode = integrand.at(np.zeros(axes), None)

    def from_mode(place: Array) -> Node:
        return visit(integrand, place, mode)[0]

    # Each half axis has the sd of the Gaussian that falls as far as the density does in two steps.
    falls = [centre.log_density - from_mode(end).log_density for end in 2 * star(axes)]
    up, down = np.sqrt(2 / np.clip(falls, *_FALLS)).reshape(2, axes)
    if np.linalg.norm(up - down) < _MOST_ASYMMETRY:
        return composite(from_mode, centre, up, down)
    return sampled(integrand, mode, up, down)
