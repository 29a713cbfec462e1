"""Classes' probabilities, from the log odds of being above each cutpoint."""

from typing import NamedTuple, cast

import numpy as np
from scipy.special import expit

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.local import LocalRows
from fastapprox.families.class_probabilities import many_points
from fastapprox.families.logistic import LogisticFamily
from fastapprox.families.ordinal.design import at_no_cutpoint
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import Form, units
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import run

_LOGISTIC = LogisticFamily()


def centred_rows(block: Block, centring: Centring, count: int) -> LocalRows:
    """Rows that take coefficients in these coordinates to the centred linear predictor."""
    means = np.zeros(block.shape[1]) if centring.centre is None else -centring.centre
    return at_no_cutpoint(block, means, count)


def of_logits(logits: Array) -> Array:
    """Each class's probability, on the second axis. Cutpoints out of order count as equal."""
    return _differences(expit(logits))


def _differences(above: Array) -> Array:
    return -np.diff(np.minimum.accumulate(above, 1), axis=1, prepend=1, append=0) + 0.0


def between(
    lower: tuple[Array, Array], upper: tuple[Array, Array], first: Array, last: Array
) -> Array:
    """E σ(lower) - E σ(upper), from means and variances; but the first and last class lack one."""
    sign = np.where(last | (~first & (lower[0] + upper[0] < 0)), 1.0, -1.0)  # for the small tails
    low, high = (_LOGISTIC.predictive(sign * mean, variance) for mean, variance in (lower, upper))
    return sign * (low * ~first - high * ~last)


class Logits(NamedTuple):
    """Gaussian log odds.

    Attributes
    ----------
    mean, variance : ndarray of shape (n, cutpoints)
    gap_variance : ndarray of shape (cutpoints - 1,)
        That of the difference between neighbours, which is the same in every row.
    """

    mean: Array
    variance: Array
    gap_variance: Array

    def expected(self) -> Array:
        """Each class's expected probability."""
        above = _LOGISTIC.predictive(self.mean.ravel(), self.variance.ravel())
        return _differences(above.reshape(self.mean.shape))

    def band(self, level: float) -> Array:
        """A central interval for each class's probability, of shape (n, classes, 2)."""
        n, count = self.mean.shape
        sd = np.sqrt(self.variance)
        common, own = many_points(2)
        out = np.empty((n, count + 1, 2))
        out[:, 0] = _LOGISTIC.band(-self.mean[:, 0], self.variance[:, 0], level)
        out[:, -1] = _LOGISTIC.band(self.mean[:, -1], self.variance[:, -1], level)
        covariance = (self.variance[:, :-1] + self.variance[:, 1:] - self.gap_variance) / 2
        shared = covariance / np.maximum(sd[:, :-1], 1e-300)
        rest = np.sqrt(np.maximum(self.variance[:, 1:] - shared**2, 0))

        def inner(rows: slice) -> None:
            lower = self.mean[rows, :-1, None] + sd[rows, :-1, None] * common
            upper = (
                self.mean[rows, 1:, None]
                + shared[rows, :, None] * common
                + rest[rows, :, None] * own
            )
            shares = np.maximum(expit(lower) - expit(upper), 0)
            ends = np.quantile(shares, [0.5 - level / 2, 0.5 + level / 2], -1)
            out[rows, 1:-1] = np.moveaxis(ends, 0, -1)

        run(inner, tiles(n * (count > 1), step=1 + 32 // count))
        return out


class Cutpoints(NamedTuple):
    """A Gaussian's cutpoints: their means, and their covariances with every coefficient."""

    mean: Array
    columns: Array

    @classmethod
    def of(cls, q: Gaussian, count: int) -> "Cutpoints":
        """The first so many coefficients, in the Gaussian's own coordinates."""
        # Beside rows' variances from a mean field, only that field's covariances are consistent.
        form = cast(Form, q._form.without_solves())
        return cls(q._theta[:count], form.solve(units(q.dim, np.arange(count))))

    def logits(self, rows: LocalRows, mean: Array, variance: Array) -> Logits:
        """From `centred_rows`, and the moments of their linear predictors."""
        own = self.columns[: len(self.mean)]
        variances = variance[:, None] - 2 * rows.times(self.columns) + own.diagonal()
        gaps = own.diagonal()[1:] + own.diagonal()[:-1] - 2 * own.diagonal(1)
        return Logits(mean[:, None] - self.mean, np.maximum(variances, 0), np.maximum(gaps, 0))
