"""Factoring a regression's precision, in the cheapest arithmetic that meets the tolerance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Curvature
from fastapprox.gaussian.dense import Dense
from fastapprox.glm.objective import Regression

_OVERHEAD = 60_000  # what a pass costs in Python, in entries
_SINGLE_ERROR = 3e-8  # a float32 Gram matrix's effect on an sd, for each unit of summed inflation


@dataclass(frozen=True)
class Factor:
    """A covariance, and what tells how far to trust it.

    Attributes
    ----------
    form : Dense
    variances : ndarray
    inflation : float
        The sum over coefficients of Σᵢᵢ Pᵢᵢ, which bounds the growth of rounding errors.
    sound : bool
        False if the matrix was singular to working precision; ``form`` then only steers.
    mass : float
        The rows' summed curvature, where known.
    """

    form: Dense
    variances: Array
    inflation: float
    sound: bool
    mass: float = 0.0


def factor_cost(objective: Regression) -> float:
    """What factoring a Hessian costs, in gradient passes."""
    work = objective.predictors * objective.rows.work + _OVERHEAD
    return (objective.dim**3 / 45 + _OVERHEAD) / work


def refresh_cost(objective: Regression) -> float:
    """What a new Hessian and its factor cost, in gradient passes."""
    rows, m = objective.rows, objective.predictors
    gram = rows.work * (rows.gram_cost - 1) * m * (m + 1) / 2
    return gram / (m * rows.work + _OVERHEAD) + factor_cost(objective)


def gram_type(objective: Regression, earlier: Factor | None, tol: float) -> Any:
    """float32 where it is worth having, and ``tol`` or an earlier factor shows that it will do."""
    rows = objective.rows
    inflation = 1e6 if earlier is None else earlier.inflation
    if rows.sparse or rows.entries * rows.d < 2e7 or rows.d < 12:
        return np.float64
    reach = objective.reach[objective.reach > 0]
    in_range = reach.min(initial=1) > 1e-6 and reach.max(initial=1) < 1e10
    in_range &= 1e-6 < objective.likelihood.total / rows.n < 1e10
    return np.float32 if in_range and 2 * _SINGLE_ERROR * inflation < tol else np.float64


def _attempt(objective: Regression, hessian: Array, mass: float) -> Factor | None:
    diagonal = hessian.diagonal().copy()
    try:
        form = Dense.from_precision(hessian)
    except np.linalg.LinAlgError:
        return None
    variances = form.variances()
    inflation = variances * diagonal
    # Sparse sums run over all rows in one line, and so round more.
    limit = 1e10 if objective.rows.sparse and not objective.proper else 1e12
    return Factor(form, variances, float(inflation.sum()), bool(inflation.max() < limit), mass)


def factorise(
    objective: Regression,
    hessian: Array,
    dtype: Any,
    tol: float,
    again: Callable[[], Any],
    mass: float = 0.0,
) -> Factor | None:
    """Factor ``hessian``, overwriting it; ``again`` remakes it in float64. None if singular."""
    factor = _attempt(objective, hessian, mass)
    if dtype == np.float32 and not (factor and _SINGLE_ERROR * factor.inflation < tol):
        factor = _attempt(objective, again(), mass)
    if factor is None and objective.proper:
        # Far from the mode a few rows can swamp the prior; a search may still get past that.
        hessian = again()
        hessian.flat[:: len(hessian) + 1] *= 1 + 1e-10
        if factor := _attempt(objective, hessian, mass):
            return Factor(factor.form, factor.variances, np.inf, False, mass)
    return factor


def precision_of(objective: Regression, tau: PerRow, dtype: Any = np.float64) -> Array:
    """The lower triangle of the precision that these per-row curvatures give."""
    hessian = Curvature(objective.rows, tau).matrix(dtype)
    objective.prior.precision.add_precision(hessian)
    return hessian


def factor_of(
    objective: Regression, tau: PerRow, earlier: Factor | None, tol: float
) -> Factor | None:
    """The factor for these per-row curvatures; None unless it is sound."""
    dtype = gram_type(objective, earlier, tol)
    hessian = precision_of(objective, tau, dtype)
    factor = factorise(objective, hessian, dtype, tol, lambda: precision_of(objective, tau))
    return factor if factor and factor.sound else None
