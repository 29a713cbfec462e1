"""A prior, as seen in a mean field's coordinates."""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.kronecker import Axes
from fastapprox.glm.mean_field.coordinates import Coordinates
from fastapprox.priors.prior import GaussianPrior

_UNCORRELATED = 1e-12  # the sum of one axis's squared correlations with all the others


@dataclass(frozen=True)
class FieldPrior:
    """The ``given`` prior, and the ``coordinates`` that lead from the field's to its own.

    ``log_det`` is that of the coefficients' precision. For an earlier mean field it is the field's
    own, so that the evidences of a chain of updates sum to that of one fit.
    """

    given: GaussianPrior
    coordinates: Coordinates
    log_det: float

    @classmethod
    def of(cls, prior: GaussianPrior, coordinates: Coordinates) -> "FieldPrior":
        """Stated along the axes if it can be, which spares each product two rotations."""
        log_det = prior.precision.without_solves().log_det
        if coordinates.axes and (rotated := _along(prior, coordinates.axes)):
            return cls(rotated, replace(coordinates, axes=None), log_det)
        return cls(prior, coordinates, log_det)

    @cached
    def precisions(self) -> Array:
        """That of each class's score along each coordinate, of shape (K, p)."""
        axes = self.coordinates.axes
        predictors = len(self.given.mean) // self.coordinates.rows.p
        return self.given.precision.class_precisions(predictors, axes.matrix if axes else None)

    def times(self, move: Array) -> Array:
        """The precision times a move."""
        product = self.given.precision.times(self.coordinates.to_coefficients(move))
        return self.coordinates.gradient_from_coefficients(product)

    def penalty(self, mean: Array) -> tuple[float, Array]:
        """Minus the log density, less its constant, and the gradient."""
        penalty, gradient = self.given.penalty(self.coordinates.to_coefficients(mean))
        return float(penalty), self.coordinates.gradient_from_coefficients(gradient)


def _along(prior: GaussianPrior, axes: Axes) -> GaussianPrior | None:
    """The prior of the coordinates, if it has mean zero and they are independent under it.

    The axes are those of the first prior. A learned scale changes all slopes alike, and the
    intercept of centred columns has an axis to itself, so they stay independent as a rule.
    """
    if not prior.independent or prior.sd is None or prior.flat.any() or prior.mean.any():
        return None
    # The coordinates' precision is M = Rᵀ diag(ratios) R. These are the diagonals of M and M².
    ratios = np.square(axes.units / prior.sd)
    precisions, squares = np.stack([ratios, ratios**2]) @ axes.squared_rotation
    if (squares > (1 + _UNCORRELATED) * precisions**2).any():
        return None
    return GaussianPrior.from_sds(prior.mean, precisions**-0.5)
