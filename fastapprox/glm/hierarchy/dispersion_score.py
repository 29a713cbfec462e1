"""How a method's evidence depends on the dispersion.

Each method's evidence is a sum of one term for each row, and of others that hold no dispersion.
VI's and EP's are stationary in what the fit chose, and Laplace's is once the mode's move is
counted. So the derivative is that of those terms, with the fit held.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import cavity
from fastapprox.inference.model import Fit
from fastapprox.kernels.hyper.scoring import Score, dispersion_information


class _Rows(NamedTuple):
    """A block's rows, and what a fit says of their linear predictors."""

    y: Array
    frequency: Array | None
    eta: Array
    variance: Array
    shift: Array
    sites: Array


def _at_mode(family: Dispersed, rows: _Rows) -> Array:
    """Laplace's: the loss, and its part in the determinant, directly and by moving the mode."""
    loss, slope, curvature = family.derivatives(rows.eta, rows.y)[4:7]
    return loss + curvature * rows.variance / 2 - slope * rows.shift


def _on_average(family: Dispersed, rows: _Rows) -> Array:
    """VI's: the expected loss."""
    return family.expected_by_own(rows.eta, rows.variance, rows.y)


def _over_cavity(family: Dispersed, rows: _Rows) -> Array:
    """EP's: minus the log of the tilted integral."""
    count = np.ones(len(rows.y)) if rows.frequency is None else rows.frequency
    power = np.minimum(count, 1)
    gap, variance = cavity(rows.variance, *(rows.sites.T / np.maximum(count, 1)))
    return -family.tilted_by_own(rows.eta + gap, variance, rows.y, power) / power


# For one copy of each row, the derivative of its term in minus the log evidence.
_DERIVATIVES = {"laplace": _at_mode, "vi": _on_average, "ep": _over_cavity}


def dispersion_score(
    likelihood: Likelihood, method: str, fit: Fit, shift: Array, sites: PerRow | None
) -> Score:
    """For a fit under this likelihood; ``shift`` is as for `EvidenceByPasses.scored`."""
    rows = likelihood.rows
    family = likelihood.dispersed
    derivative = _DERIVATIVES[method]
    bias, slopes = rows.inward(np.column_stack(np.broadcast_arrays(fit.mean, shift)))

    def step(total: Array, block: Block, variance: Array, sites: Array, *data: PerRow) -> None:
        y, frequency, offset = data
        eta, shift = block.times(bias, slopes).T.copy()
        if offset is not None:
            eta += offset
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            slope = derivative(family, _Rows(y, frequency, eta, variance, shift, sites))
            leverage = family.terms(eta, y)[2] * variance
            information = 2 * family.noise_share(eta) ** 2 * np.maximum(1 - leverage, 1e-4)
            total[:2] += [weighted(part, frequency).sum() for part in (slope, information)]
            if sites is None:
                total[2] += weighted(leverage, frequency).sum()
            else:
                total[2] += sites.reshape(len(y), -1)[:, 0] @ variance

    work = Pass(step, lambda: np.zeros(3), cost=4, extra=20)
    variances = fit.form.row_variances(rows)
    slope, information, informed = rows.scan(work, variances, sites, *likelihood.data)[0]
    gradient = -slope - likelihood.constant_at(family.own[0])[1]
    information = dispersion_information(information, gradient)
    return Score(*np.array([[gradient], [information], [1.0], [informed]]))
