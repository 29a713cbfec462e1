"""How far a curve's bending moves the posterior mean from the least-squares fit.

In coordinates where the fit is standard normal, let Jₐ and Hₐᵦ be the first and second derivatives
of the scaled residuals. Leaving out terms in the residuals themselves, as Gauss and Newton's method
does, the shift of `inference.accuracy` is

    -½ Σᵦ (Jₐ · Hᵦᵦ + 2 Jᵦ · Hₐᵦ).

That takes one value of the curve for each pair of parameters, and no further Jacobian.
"""

from functools import cache

import numpy as np

from fastapprox._types import Array
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.kernels.linalg import tiles
from fastapprox.optimize.least_squares import Linearised

MOST_PARAMETERS = 16  # beyond, the pairs cost more than a few gradients at random points
_MOST_VALUES = 2**15  # of the curve, that are held at once


@cache
def _differences(dim: int) -> tuple[Array, Array]:
    """Steps of one unit, as rows; and the weights, (dim, steps × dim), that give the shift.

    They apply to Jₖ · (what the linear model leaves at each step), for every k.
    """
    firsts, seconds = np.triu_indices(dim)
    axes = np.eye(dim)
    steps = np.maximum(axes[firsts], axes[seconds])
    # A step along a and b leaves (Hₐₐ + Hᵦᵦ) / 2 + Hₐᵦ, and one along a alone leaves Hₐₐ / 2.
    # So Hₐᵦ is a weighted sum over the steps, and these arrays have the axes (a, b, step).
    picks = np.zeros((dim, dim, len(steps)))
    picks[firsts, seconds] = picks[seconds, firsts] = np.eye(len(steps))
    alone = np.einsum("aas->as", picks)
    hessian = np.where(axes[:, :, None], 2 * picks, picks - alone[:, None] - alone)
    of_trace = np.einsum("bbs,ak->ask", hessian, axes)
    return steps, -(of_trace + 2 * hessian.transpose(0, 2, 1)).reshape(dim, -1) / 2


@np.errstate(all="ignore")
def mean_shift(objective: CurveObjective, found: Linearised, noise: Array, step: float) -> Array:
    """The mean less the mode, from differences over ``step`` sds along each of two axes.

    It is not finite if the curve is undefined there.
    """
    units, weights = _differences(objective.dim)
    steps = step * units
    n = len(noise)
    slopes = found.slopes[:n] @ found.root
    on_values = slopes / noise[:, None]
    points = found.x + steps @ found.root.T
    changes = np.empty(steps.shape)
    for part in tiles(len(points), step=1 + _MOST_VALUES // n):
        changes[part] = (objective.function.at_draws(points[part]) - objective.y) @ on_values
    changes -= found.residuals[:n] @ slopes + steps @ (slopes.T @ slopes)
    return found.root @ (weights @ changes.ravel()) / step**2
