"""Why a regression has no Gaussian approximation, in terms of its columns."""

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import FitError
from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Curvature
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.sparse import Sparse, pattern_of
from fastapprox.glm.objective import Regression
from fastapprox.inference.settings import AUTO_FULL

_FEW = 1000  # columns, whose dense Gram matrix is no burden
_REMEDY = "or use a proper prior such as the default"


def _named(objective: Regression, sizes: Array, share: float) -> str:
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= share * sizes.max())]
    return listing([objective.names[j] for j in order[:1000]])


def _dependence(lower: Array) -> Array:
    """Each column's variance inflation, capped near 1e10 so that a singular matrix has one too."""
    diagonal = lower.diagonal().copy()
    scale = np.where(diagonal > 0, diagonal, 1.0) ** -0.5
    lower *= scale * scale[:, None]
    lower.flat[:: len(lower) + 1] += 1e-10
    try:
        return Dense.from_precision(lower).variances()
    except np.linalg.LinAlgError:
        return np.full(len(lower), 1e10)


def _inflation(objective: Regression, present: PerRow) -> Array:
    """`_dependence` among one linear predictor's columns that have a flat prior; 0 for others."""
    rows = objective.rows
    flat = objective.prior.flat[: objective.rows.p]
    curvature = Curvature(rows, present)
    out = np.zeros(rows.p)
    if rows.sparse and rows.p > _FEW:
        diagonal = np.where((diagonal := curvature.diagonal()) > 0, diagonal, 1.0)
        # A prior that is this narrow takes the other columns out.
        prior = Diagonal((diagonal * np.where(flat, 1e-10, 1e20)) ** -0.5)
        if pattern := pattern_of(rows, prior):
            return diagonal * Sparse.from_curvature(pattern, rows, present, prior).variances()
    out[flat] = _dependence(curvature.matrix()[flat][:, flat])
    return out


def separation(objective: Regression, direction: Array) -> FitError:
    """The error for a likelihood that keeps rising along ``direction``."""
    sizes = np.abs(direction) * objective.extent * objective.prior.flat
    slopes = sizes.copy()
    slopes[:: objective.rows.p] *= not objective.rows.intercept
    if slopes.max() > 1e-3 * sizes.max():
        named = _named(objective, slopes, 0.05)
        cause = f"{named} can predict some outcomes perfectly. Drop such columns"
    else:
        cause = f"an outcome never occurs, so {_named(objective, sizes, 0.5)} grows. Add data"
    return FitError(f"There is no finite fit, because of separation: {cause}, {_REMEDY}.")


def singular(objective: Regression, theta: Array, direction: Array | None) -> FitError:
    """The error for a Hessian that is singular at ``theta``, reached by a step in ``direction``."""
    rows = objective.rows
    flat = objective.prior.flat[: objective.rows.p]
    if flat.any():
        data = objective.likelihood.data
        present = rows.map(lambda y, w: np.ones(len(y)) if w is None else w > 0, (), *data[:2])
        dependence = np.zeros(objective.dim)
        dependence[: rows.p] = _inflation(objective, present)
        if dependence.sum() > 1e8:  # a dependence among many columns gives each a small share
            return FitError(
                f"These columns are collinear with each other or the intercept, so a flat prior "
                f"leaves them undetermined: {_named(objective, dependence, 1e-4)}. Drop one, "
                f"{_REMEDY}."
            )
    which = "Some coefficients"
    is_separated = flat.sum() > rows.intercept
    if objective.dim <= AUTO_FULL and (objective.levels or not is_separated):
        dependence = _dependence(np.tril(objective.hessian(theta)))
        which = f"The coefficients {_named(objective, dependence, 1e-4)}"
        if dependence[objective.fixed_effects].sum() < 1e-4 * dependence.max():
            is_separated = False  # since only levels are at fault
    if is_separated:
        return separation(objective, theta if direction is None else direction)
    message = (
        f"{which} are collinear to working precision, and their prior is too wide to tell them "
        "apart. Centre any variable that is in a product, a power or a random slope, drop one of "
        "them, or use a narrower prior."
    )
    dispersion = objective.likelihood.dispersion
    if dispersion and dispersion.essential:  # As the noise falls, any prior comes to be too wide.
        message += " Or the columns predict y exactly, as a factor does if y is constant in levels."
    return FitError(message)


def saddle() -> FitError:
    """The error for a loss that is level where it is not convex."""
    return FitError(
        "The search ended on a saddle between modes, as when the data are symmetric about it. "
        "Pass a start near the mode that you want."
    )


def overflow() -> FitError:
    """The error for a loss that is not finite at any start."""
    return FitError(
        "The likelihood overflows at the start. Check that offset is on the log scale, and that "
        "weights and counts are of a sane size."
    )
