"""The error of Laplace's method for a curve, whose bounds cut its posterior off."""

import math

import numpy as np
from scipy.special import ndtr

from fastapprox.density.curve.objective import CurveObjective
from fastapprox.inference.accuracy import Accuracy, MeanError
from fastapprox.inference.model import Fit


class CurveAccuracy(Accuracy):
    """Adds what derivatives at the mode cannot see."""

    objective: CurveObjective

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """That of the curve's bending, or that of ignoring the nearest bound if it is larger."""
        low, high = self.objective.function.box
        room = np.minimum(fit.mean - low, high - fit.mean) / np.sqrt(fit.form.variances())
        nearest = int(room.argmin())
        sds = float(room[nearest])
        # The mean of a standard normal that is cut off at -sds.
        cut = math.exp(-sds * sds / 2) / math.sqrt(2 * math.pi) / float(ndtr(sds))
        if cut > limit:
            return MeanError(cut, nearest)
        bending = super().laplace_error(fit, limit)
        if bending.size > limit:
            # At a kink the gradient jumps, so its second difference grows as the step shrinks.
            # A step of one sd gives the average under the Gaussian, which is what moves the mean.
            averaged = self._error_by_differences(fit, limit, 1.0)
            if averaged.size < bending.size:
                bending = averaged
        return bending if bending.size > cut else MeanError(cut, nearest)
