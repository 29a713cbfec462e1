"""How a method's evidence depends on the dispersion.

Each method's evidence is a sum of one term for each row, and of others that hold no dispersion.
VI's and EP's are stationary in what the fit chose, and Laplace's is once the tilt is counted. So
the derivative is that of those terms, with the fit held.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import cavity
from fastapprox.priors.hyperparameters import Score


class Held(NamedTuple):
    """What a fit says of a block's rows. ``tilt`` is in their linear predictors."""

    variance: Array
    tilt: Array
    sites: Any
    frequency: Array | None


# From the family, η, y and the fit: for one copy of each row, its loss's derivative.
RowLoss = Callable[[Dispersed, Array, Array, Held], Array]


def at_mode(family: Dispersed, eta: Array, y: Array, held: Held) -> Array:
    """Laplace's: the loss, and its part in the determinant, directly and by moving the mode."""
    loss, slope, curvature = family.derivatives(eta, y)[4:7]
    return loss + curvature * held.variance / 2 - slope * held.tilt


def on_average(family: Dispersed, eta: Array, y: Array, held: Held) -> Array:
    """VI's: the expected loss."""
    return family.expected_by_own(eta, held.variance, y)


def over_cavity(family: Dispersed, eta: Array, y: Array, held: Held) -> Array:
    """EP's: minus the log of the tilted integral."""
    count = np.ones(len(y)) if held.frequency is None else held.frequency
    part = np.minimum(count, 1)
    gap, spread = cavity(held.variance, *(held.sites.T / np.maximum(count, 1)))
    return -family.tilted_by_own(eta + gap, spread, y, part) / part


def dispersion_score(
    likelihood: Likelihood,
    value: float,
    row_loss: RowLoss,
    moves: Array,
    variances: PerRow,
    sites: PerRow | None,
) -> Score:
    """The evidence's dependence on the dispersion; ``moves`` has the mean and tilt as columns."""
    likelihood = likelihood.at(value)
    rows = likelihood.rows
    family = likelihood.dispersed
    bias, slopes = rows.inward(moves)

    def step(total: Array, block: Block, v: Array, sites: Any, *data: Any) -> None:
        y, frequency, offset = data
        eta, tilt = block.times(bias, slopes).T.copy()
        if offset is not None:
            eta += offset
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            slope = row_loss(family, eta, y, Held(v, tilt, sites, frequency))
            leverage = family.terms(eta, y)[2] * v
            information = 2 * family.noise_share(eta) ** 2 * np.maximum(1 - leverage, 1e-4)
            total += [weighted(part, frequency).sum() for part in (slope, information, leverage)]

    work = Pass(step, lambda: np.zeros(3), cost=4, extra=20)
    slope, information, informed = rows.scan(work, variances, sites, *likelihood.data)[0]
    gradient = -slope - likelihood.constant_at(family.own[0])[1]
    # Where the evidence is linear in a small variance, this is its curvature in the log.
    information = max(information, -2 * gradient)
    return Score(*np.array([[gradient], [information], [1.0], [informed]]))
