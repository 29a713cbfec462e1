"""How a method's evidence depends on the dispersion.

Each method's evidence is a sum of one term for each row, and of others that hold no dispersion.
VI's and EP's are stationary in what the fit chose, and Laplace's is once the tilt is counted. So a
difference of those terms, with the fit held, gives the derivative.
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

STEP = 1e-3  # in the log dispersion; it misplaces the mode by about STEP² / 3


class Held(NamedTuple):
    """What a fit says of a block's rows. ``tilt`` is in their linear predictors."""

    variance: Array
    tilt: Array
    sites: Any
    frequency: Array | None


# From the family, the kernel's η, y and power, and the fit: the loss of one copy of each row.
RowLoss = Callable[[Dispersed, Array, Array, float, Held], Array]


def at_mode(family: Dispersed, eta: Array, y: Array, power: float, held: Held) -> Array:
    """Laplace's: the loss, and its part in the determinant, directly and by moving the mode."""
    loss, slope, curvature = family.terms(eta, y)
    return power * (loss + curvature * held.variance / 2 - slope * held.tilt)


def on_average(family: Dispersed, eta: Array, y: Array, power: float, held: Held) -> Array:
    """VI's: the expected loss."""
    return power * family.expected(eta, held.variance, y)[0]


def over_cavity(family: Dispersed, eta: Array, y: Array, power: float, held: Held) -> Array:
    """EP's: minus the log of the tilted integral."""
    count = np.ones(len(y)) if held.frequency is None else held.frequency
    part = np.minimum(count, 1)
    gap, spread = cavity(held.variance, *(held.sites.T / np.maximum(count, 1)))
    return -family.tilted(eta + gap, spread, y, power * part)[0] / part


def dispersion_score(
    likelihood: Likelihood,
    value: float,
    row_loss: RowLoss,
    moves: Array,
    variances: PerRow,
    sites: PerRow | None,
) -> Score:
    """The evidence's dependence on the dispersion; ``moves`` has the mean and tilt as columns."""
    rows, family, dispersion = likelihood.rows, likelihood.dispersed, likelihood.dispersion
    assert dispersion is not None and likelihood.observed is not None
    bias, slopes = rows.inward(moves)
    sides = np.exp(dispersion.exponent * (value + np.array([STEP, -STEP]))).tolist()

    def step(total: Array, block: Block, v: Array, sites: Any, *observed: Any) -> None:
        (y, frequency, offset), (eta, tilt) = observed, block.times(bias, slopes).T.copy()
        held, losses = Held(v, tilt, sites, frequency), []
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            for side in sides:
                (z, shift), power = family.standardised(y, offset, side), family.power(side)
                at = eta if shift is None else eta + shift
                losses.append(row_loss(family, at, z, power, held) + family.constants(z, power))
            leverage = power * family.terms(at, z)[2] * v
            information = 2 * family.noise_share(at) ** 2 * np.maximum(1 - leverage, 1e-4)
            parts = (losses[1] - losses[0]) / (2 * STEP), information, leverage
            total += [weighted(part, frequency).sum() for part in parts]

    work = Pass(step, lambda: np.zeros(3), cost=4, extra=20)
    gradient, information, informed = rows.scan(work, variances, sites, *likelihood.observed)[0]
    # Where the evidence is linear in a small variance, this is its curvature in the log.
    information = max(information, -2 * gradient)
    return Score(*np.array([[gradient], [information], [1.0], [informed]]))
