"""The ordinal likelihood, as the solvers see it."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows
from fastapprox.families.logistic import LogisticFamily
from fastapprox.glm.likelihoods.family import Responses, linear_predictor, response_column, weighted
from fastapprox.inference.noise import CLASSES
from fastapprox.kernels.families.ordinal import (
    many_classes,
    many_classes_derivatives,
    ordinal,
    ordinal_derivatives,
)
from fastapprox.kernels.link import Link

_LOGISTIC = LogisticFamily()
_BINS = 64


class OrdinalFamily(LogisticFamily):
    """A factor says whether y is above one cutpoint, or else stands for a gap between two."""

    name = "Ordinal"
    ratio_remarks = ("Each odds ratio is that of a higher class against a lower, at any cut.",)
    noise = CLASSES
    link = Link(ordinal, ordinal_derivatives)

    def tally(self, y: Array, weight: Array | None) -> Array:
        """Each class's weight, in a fixed number of bins, since a block may lack some classes."""
        return np.bincount(y.astype(np.intp) % _BINS, weight, _BINS)

    def response(self, eta: Array) -> Array:
        """The probability of being above a cutpoint."""
        return _LOGISTIC.response(eta)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """Its expectation."""
        return _LOGISTIC.predictive(mean, variance)

    def indispensable(self, y: Array) -> Array:
        """The gaps, without which nothing keeps the cutpoints in order."""
        return np.flatnonzero(response_column(y) < 0)


class ManyClassesFamily(OrdinalFamily):
    """With a factor (1 - exp(-gap)) ** (α - 1) in the prior, for each gap.

    The factor cancels a share of the gap's likelihood, which is the second column of ``y``. Under
    it a class of one row would have its mode at a gap of about zero. So a mode is taken in the
    coordinates in which the factor is flat, which leaves it out, and only integrals have it.
    """

    link = Link(many_classes, many_classes_derivatives, width=2, own=1)

    @property
    def own(self) -> tuple[float]:
        """How much of the prior's factor is counted: at a mode, none."""
        return (0.0,)

    @property
    def integrand(self) -> Array:
        """With all of the prior's factor."""
        return self.link.handle((1.0,))

    def log_jacobian(self, rows: Rows, data: Responses, theta: Array) -> float:
        """The log of the prior's factor."""
        bias, slopes = rows.inward(theta)

        def step(total: Array, block: Block, y: Array, weight: Array, offset: Array | None) -> None:
            eta = linear_predictor(block, bias, slopes, offset)
            total -= weighted(self.derivatives(eta, y)[4], weight).sum()

        return float(rows.scan(Pass(step, lambda: np.zeros(1), extra=8), *data)[0][0])

    def curvature_slope(self, mean: Array, variance: Array, data: Responses) -> Array:
        """A gap's part of the determinant is its log, of which the prior's factor leaves α."""
        assert data.weight is not None
        left = 1 - np.minimum(data.y[:, 1] * data.weight, 1)
        return super().curvature_slope(mean, variance * left, data)
