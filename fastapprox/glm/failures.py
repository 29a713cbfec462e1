"""Why a regression has no Gaussian approximation, in terms of its columns."""

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.design.curvature import Curvature
from fastapprox.gaussian.dense import Dense
from fastapprox.glm.objective import Regression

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
    rows, flat = objective.rows, objective.prior.flat[: objective.rows.p]
    if flat.any():
        data = objective.likelihood.data
        present = rows.map(lambda y, w: np.ones(len(y)) if w is None else w > 0, (), *data[:2])
        dependence = np.zeros(objective.dim)
        dependence[: rows.p][flat] = _dependence(Curvature(rows, present).matrix()[flat][:, flat])
        if dependence.max() > 1e8:
            return FitError(
                f"These columns are collinear with each other or the intercept, so a flat prior "
                f"leaves them undetermined: {_named(objective, dependence, 1e-4)}. Drop one, "
                f"{_REMEDY}."
            )
        if flat.sum() > rows.intercept:
            return separation(objective, theta if direction is None else direction)
    hessian = np.tril(objective.hessian(theta))
    return FitError(
        f"The coefficients {_named(objective, _dependence(hessian), 1e-4)} are collinear to "
        "working precision, and their prior is too wide to tell them apart. Drop one, rescale "
        "them, or use a narrower prior."
    )


def overflow() -> FitError:
    """The error for a loss that is not finite at any start."""
    return FitError(
        "The likelihood overflows at the start. Check that offset is on the log scale, and that "
        "weights and counts are of a sane size."
    )
