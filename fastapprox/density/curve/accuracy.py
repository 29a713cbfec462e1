"""The error of Laplace's method for a curve, whose bounds cut its posterior off."""

import math

import numpy as np
from scipy.special import ndtr

from fastapprox.density.curve.objective import CurveObjective
from fastapprox.inference.accuracy import NO_ERROR, Accuracy, MeanError
from fastapprox.inference.model import Fit


class CurveAccuracy(Accuracy):
    """Adds what derivatives at the mode cannot see."""

    objective: CurveObjective

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """That of the curve's bending, or that of ignoring the nearest bound if it is larger."""
        cut = NO_ERROR
        room = math.inf
        if self.objective.function.is_bounded:
            low, high = self.objective.function.box
            rooms = np.minimum(fit.mean - low, high - fit.mean) / np.sqrt(fit.form.variances())
            room = float(rooms.min())
            # The mean of a standard normal that is cut off at -room.
            density = math.exp(-room * room / 2) / math.sqrt(2 * math.pi)
            cut = MeanError(density / float(ndtr(room)), int(rooms.argmin()))
        if cut.size > limit:
            return cut
        bending = super().laplace_error(fit, limit)
        if bending.size > limit:
            # At a kink the gradient jumps, so its second difference grows as the step shrinks.
            # A step of one sd gives the average under the Gaussian, which is what moves the mean.
            averaged = self._error_by_differences(fit, limit, min(1.0, room / 1.5))
            if averaged.size < bending.size:
                bending = averaged
        return bending if bending.size > cut.size else cut
