"""How far a Gaussian's means and sds are from the posterior's, as Markov chains find it.

Chains show each marginal's error in any dimension, and walk into tails that the Gaussian never
draws from. The gradient g of the loss has E[g] = 0 and E[(θ - μ) gᵀ] = I under the posterior, which
gives control variates. They take out nearly all the noise just where the errors are small.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.hamiltonian import begin, transition
from fastapprox.inference.sampler import CHAINS
from fastapprox.inference.target import Points, Target
from fastapprox.inference.warm_up import warm_up

_FALSE_ALARMS = 0.1  # the chance that noise alone takes some coefficient past its margin
_GROSS = 0.5  # an error that no longer search could excuse


class Estimates(NamedTuple):
    """The posterior's moments.

    Attributes
    ----------
    mean, sd : ndarray of shape (dim,)
    margins : ndarray of shape (2, dim)
        What noise may have added to each, in sds.
    """

    mean: Array
    sd: Array
    margins: Array

    def gaps(self, mean: Array, sd: Array) -> Array:
        """How far these means are in sds, and these sds as fractions, of shape (2, dim)."""
        return np.abs([(mean - self.mean) / self.sd, sd / self.sd - 1])

    def errors(self, mean: Array, sd: Array) -> Array:
        """The `gaps`, net of the noise."""
        return np.sqrt(np.maximum(self.gaps(mean, sd) ** 2 - self.margins**2, 0))

    def ceilings(self, q: Gaussian) -> Array:
        """The most that the worst mean and the worst sd of ``q`` may be off."""
        return (self.gaps(q.mean, q.sd) + self.margins).max(1)

    def resolves(self, q: Gaussian, slack: float = 0.05) -> bool:
        """Whether the worst errors of ``q`` are known to within a factor, or to ``slack``."""
        worst = self.errors(q.mean, q.sd).max(1)
        return bool((self.ceilings(q) <= np.maximum(1.6 * worst, worst + slack)).all())


def margin(se: Array, replicates: int) -> Array:
    """How far the noise may go in any one of these estimates, of shape (2, dim)."""
    from scipy.special import stdtrit  # which is slow to load

    return -stdtrit(replicates - 1, _FALSE_ALARMS / se.size) * se


class _Sums:
    """For each chain, sums of a draw's offset and its square, and of their control variates."""

    def __init__(self, q: Gaussian, centring: Centring) -> None:
        self._q = q
        self._between = centring.seen_from(q._centring)
        self._totals = np.zeros((2, 2, q.dim, CHAINS))
        self._products = np.zeros((2, 2, q.dim))
        self.count = 0

    def add(self, points: Points) -> None:
        q = self._q
        offsets = (points.values[: q.dim] - q.mean[:, None]) / q.sd[:, None]
        steps = q._centring.to_user(q._form.solve(self._between.gradient_to_user(points.pulls)))
        steps = steps / q.sd[:, None]
        terms = np.array([[offsets, offsets**2], [steps, offsets * steps - 1]])
        self._totals += terms
        self._products += np.einsum("tmjk,mjk->tmj", terms, terms[1])
        self.count += 1

    def estimates(self, controlled: bool) -> Estimates:
        """The identities behind the control variates fail where the density has a wall."""
        moments, controls = self._totals / self.count
        q = self._q
        means = self._totals.mean(-1) / self.count
        covariance, variance = self._products / (self.count * CHAINS) - means * means[1]
        gains = np.where(controlled & (variance > 1e-12), np.clip(covariance / variance, 0, 2), 0)
        first, second = moments - gains[..., None] * controls
        shift = first.mean(1)
        squares = second - 2 * shift[:, None] * first + shift[:, None] ** 2
        variance = squares.mean(1)
        ratio = np.sqrt(np.where(variance > 0, variance, means[0, 1] - means[0, 0] ** 2))
        spread = np.array([first.std(1, ddof=1), squares.std(1, ddof=1) / (2 * ratio**2)]) / ratio
        # An sd's error is q.sd / sd - 1, and so scales with 1 / ratio, as a mean's does.
        return Estimates(
            q.mean + shift * q.sd, ratio * q.sd, margin(spread / math.sqrt(CHAINS), CHAINS)
        )


@np.errstate(all="ignore")
def by_chains(
    target: Target,
    q: Gaussian,
    centring: Centring,
    least: int,
    most_steps: float,
    rng: np.random.Generator,
) -> tuple[Estimates, bool]:
    """The estimates, and whether they are precise. Small errors take ``least`` iterations.

    Chains that are cut short may have gone only part of the way, so they understate the errors.
    """
    points, tuning = warm_up(target, begin(target, rng, CHAINS), rng, most_steps / 4, lambda: None)
    sums = _Sums(q, centring)
    spent = 0
    walls = False
    due = min(least, 96)
    while True:
        points, _, divergent, blocked, steps = transition(target, points, tuning, rng)
        sums.add(points)
        spent = spent + steps
        walls = walls or bool((divergent | blocked).any())
        if (exhausted := spent > most_steps and sums.count >= 8) or sums.count >= due:
            found = sums.estimates(not walls)
            due = math.ceil(1.5 * due)
            long_enough = sums.count >= least or found.errors(q.mean, q.sd).max() > _GROSS
            if ((resolved := found.resolves(q)) and long_enough) or exhausted:
                return found, resolved
