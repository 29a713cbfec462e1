"""Prior variances for slopes of which a few are far larger than the rest, by empirical Bayes.

One normal for all would shrink the large ones by many sds. So the slopes are taken to come from a
contaminated normal: most have the variance σ², and a share w has a larger one. Each slope has an
estimate b ~ N(β, e), from the data and the other slopes' priors, and these tell σ and w.

A fit needs a Gaussian prior. So each slope gets the variance v under which its posterior has the
same second moment as under that mixture. Its posterior mean is then k b, with k = v / (v + e).
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.linalg import tiles

_STEP = 0.25  # between the log variances of the grid
_COMMONS = np.arange(-24, 9)  # the grid of log σ², in steps from a first guess
_MOST_SHARE = 0.7  # of w, whose grid begins at one slope among all
_SHARES = 8  # points in that grid
_TAIL = 0.25  # the larger variances have the density v^-_TAIL in log v: heavier than Cauchy's
_LEAST_LOG = -600.0  # of a likelihood ratio, so that none underflows
_REPRESENTATIVES = 1024
_DIFFERENCE = 0.01  # in log b


class Estimates(NamedTuple):
    """What the data say of each slope, apart from its own prior.

    Attributes
    ----------
    squares, errors : ndarray
        b² and e, averaged over the linear predictors.
    predictors : int
        How many share each slope's prior variance.
    """

    squares: Array
    errors: Array
    predictors: int

    def taken(self, at: Array | slice) -> "Estimates":
        """Those of some slopes."""
        return Estimates(self.squares[at], self.errors[at], self.predictors)

    def log_likelihoods(self, variances: Array) -> Array:
        """Of each slope (rows) under each prior variance."""
        totals = self.errors[:, None] + variances
        return -self.predictors / 2 * (np.log(totals) + self.squares[:, None] / totals)

    def largest_move(self, old: Array, new: Array) -> float:
        """Of a posterior mean in its sds, between two sets of prior variances."""
        before = old / (old + self.errors)
        after = new / (new + self.errors)
        variances = self.errors * np.maximum(before, after)
        return float((abs(after - before) * np.sqrt(self.squares / variances)).max())


def _relative(log_likelihoods: Array) -> tuple[Array, Array]:
    """Each row's likelihoods over its largest, and the log of that."""
    largest = log_likelihoods.max(1)
    return np.exp(np.maximum(log_likelihoods - largest[:, None], _LEAST_LOG)), largest


class Mixture(NamedTuple):
    """A fitted one.

    Attributes
    ----------
    grid, weights : ndarray
        The variances of its normals, and their probabilities.
    common : float
        σ².
    gain : float
        Its log likelihood, less that of the best single normal.
    """

    grid: Array
    weights: Array
    common: float
    gain: float

    def _kept(self, estimates: Estimates) -> Array:
        """Each slope's k. The second moment k² b² + k e makes that a quadratic equation."""
        second = np.empty(len(estimates.errors))
        for part in tiles(len(second), step=_REPRESENTATIVES):
            squares, errors, _ = own = estimates.taken(part)
            probabilities = _relative(own.log_likelihoods(self.grid))[0] * self.weights
            k = self.grid / (self.grid + errors[:, None])
            moments = k * (k * squares[:, None] + errors[:, None])
            second[part] = np.vecdot(probabilities, moments) / probabilities.sum(1)
        squares, errors, _ = estimates
        return 2 * second / (errors + np.sqrt(errors**2 + 4 * squares * second))

    def variances(self, estimates: Estimates) -> Array:
        """The prior variance of each slope that stands for the mixture."""
        k = self._kept(estimates)
        variances = estimates.errors * k / np.maximum(1 - k, 1e-300)
        return np.clip(variances, self.grid[0], self.grid[-1])

    def optimism(self, estimates: Estimates, variances: Array) -> float:
        """The log likelihood under a variance for each slope, less that under the mixture."""
        own = estimates.log_likelihoods(variances[:, None]).sum()
        mixed = 0.0
        for part in tiles(len(variances), step=_REPRESENTATIVES):
            likelihoods, largest = _relative(estimates.taken(part).log_likelihoods(self.grid))
            mixed += np.sum(np.log(likelihoods @ self.weights) + largest)
        return float(own - mixed)

    def freedom(self, estimates: Estimates) -> Array:
        """The degrees of freedom that each of those variances takes, as it follows the data.

        By Stein's formula a mean k b has d(k b) / db of them, which is k + dk / d log b. A fit
        under a fixed variance has k.
        """
        larger = estimates._replace(squares=estimates.squares * math.exp(2 * _DIFFERENCE))
        return (self._kept(larger) - self._kept(estimates)) / _DIFFERENCE


def _representatives(estimates: Estimates, variance: float) -> tuple[Estimates, Array]:
    """The slopes that stand out most, and evenly spaced ranks of the rest; and their counts."""
    order = np.argsort(-estimates.squares / (estimates.errors + variance))
    rest = order[_REPRESENTATIVES:]
    step = len(rest) // _REPRESENTATIVES + 1
    chosen = np.append(order[:_REPRESENTATIVES], rest[step // 2 :: step])
    counts = np.where(np.arange(len(chosen)) < _REPRESENTATIVES, 1, step)
    return estimates.taken(chosen), counts


def fitted_mixture(
    estimates: Estimates, guess: float, limits: tuple[float, float], widest: float
) -> Mixture:
    """Averaged over a grid of σ and w, so that it moves smoothly with the data.

    The arguments are log sds: a guess at σ, its limits, and the largest that any slope may have.
    """
    estimates, counts = _representatives(estimates, math.exp(2 * guess))
    low, high = 2 * limits[0], 2 * limits[1]
    commons = np.unique(np.clip(2 * guess + _STEP * _COMMONS, low, high))
    larger = np.arange(commons[-1], 2 * widest + 2 * _STEP, _STEP)[1:]
    logs = np.append(commons, larger)
    log_likelihoods = estimates.log_likelihoods(np.exp(logs))
    likelihoods, largest = _relative(log_likelihoods)

    above = logs - commons[:, None]
    tails = np.where(above > 0, np.exp(-_TAIL * above), 0)
    tails /= tails.sum(1, keepdims=True)
    shares = np.geomspace(min(1 / counts.sum(), _MOST_SHARE), _MOST_SHARE, _SHARES)
    in_tail = likelihoods @ tails.T
    in_core = likelihoods[:, : len(commons)]
    evidences = np.array([counts @ np.log((1 - w) * in_core + w * in_tail) for w in shares])

    # With many slopes, a single normal that is half a step off would lose several nats.
    nearest = commons[(counts @ log_likelihoods[:, : len(commons)]).argmax()]
    finer = np.clip(nearest + _STEP * np.linspace(-0.5, 0.5, 9), low, high)
    single = (counts @ estimates.log_likelihoods(np.exp(finer))).max()
    gain = evidences.max() + counts @ largest - single

    posterior = np.exp(evidences - evidences.max())
    posterior /= posterior.sum()
    weights = shares @ posterior @ tails
    weights[: len(commons)] += (1 - shares) @ posterior
    return Mixture(np.exp(logs), weights, math.exp(posterior.sum(0) @ commons), float(gain))
