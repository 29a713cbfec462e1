"""Whether the curvature at a density's mode tells its width."""

import math

import numpy as np

from fastapprox.gaussian.form import units
from fastapprox.inference.accuracy import Accuracy
from fastapprox.inference.model import Fit

_NODE = math.sqrt(3)  # in sds: that of Gauss and Hermite's rule with three points
_MOST_DIRECTIONS = 256
_MOST_ERROR = 0.1  # as a share of an sd


class DensityAccuracy(Accuracy):
    """A density may be symmetric, so that its mode is its mean, and yet far from Gaussian."""

    @np.errstate(all="ignore")
    def keeps_widths(self, laplace: Fit) -> bool:
        """Whether the loss rises on both sides together as Laplace's Gaussian has it."""
        dim = self.objective.dim
        chosen = np.arange(0, dim, math.ceil(dim / _MOST_DIRECTIONS))
        steps = _NODE * laplace.form.whitening().color(units(dim, chosen)).T
        points = np.vstack([laplace.mean, laplace.mean + steps, laplace.mean - steps])
        losses = self.objective.at_draws(points, False)[0]
        rises = (losses[1:] - losses[0]).reshape(2, -1).sum(0)
        return bool((abs(_NODE / np.sqrt(rises) - 1) < _MOST_ERROR).all())
