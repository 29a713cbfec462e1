"""The dense solver, which multiplies in the cheapest arithmetic that meets the tolerance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Gram
from fastapprox.gaussian.conditional import DenseGiven
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Factorisation, Steering, is_sound
from fastapprox.glm.solvers.subsample import sample_start, sampling_stride

_OVERHEAD = 60_000  # what a pass costs in Python, in entries
_SINGLE_ERROR = 3e-8  # a float32 Gram matrix's effect on an sd, for each unit of summed inflation


class DenseSolver(Factoring):
    """A triangular root of the whole covariance."""

    def _factor_cost(self, objective: Regression) -> float:
        work = objective.predictors * objective.rows.work + _OVERHEAD
        return (objective.dim**3 / 45 + _OVERHEAD) / work

    def refresh_cost(self, objective: Regression) -> float:
        """What a new Hessian and its factor cost, in gradient passes."""
        rows = objective.rows
        m = objective.predictors
        gram = rows.work * (rows.gram_cost - 1) * m * (m + 1) / 2
        return gram / (m * rows.work + _OVERHEAD) + self._factor_cost(objective)

    def gram(self, objective: Regression, near: Factorisation | None, tol: float) -> Gram:
        """In float32 where that is worth having, and ``tol`` or ``near`` shows that it will do."""
        rows = objective.rows
        single = False
        if not rows.sparse and rows.entries * rows.d >= 2e7 and rows.d >= 12:
            likelihood = objective.likelihood
            extent = objective.extent[objective.extent > 0]
            single = (
                extent.min(initial=1) > 1e-6
                and extent.max(initial=1) < 1e10
                and 1e-6 < likelihood.total * likelihood.family.loss_scale / rows.n < 1e10
                and 2 * _SINGLE_ERROR * (near.inflation if near else 1e6) < tol
            )
        return Gram(rows.d, objective.predictors, np.float32 if single else np.float64)

    def first_guess(self, objective: Regression, theta: Array) -> tuple[Array, Steering | None]:
        """From a sample of the rows if that is much cheaper than all."""
        cost = self.refresh_cost(objective)
        if self._factor_cost(objective) <= cost / 2 and (stride := sampling_stride(objective)):
            return sample_start(self, objective, theta, stride)
        return theta, None

    def factor_at(self, objective: Regression, point: Iterate, tol: float) -> Factorisation | None:
        """Factor the precision at a point that has a Gram matrix; None if it is singular."""
        assert point.gram is not None
        curvature = float(point.sums[0, 0, 0])
        lower = objective.precision_at(point)
        again = partial(objective.hessian, point.x)
        return _factorise(objective, lower, point.gram.dtype, tol, again, curvature)

    def factor(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> Factorisation | None:
        """Factor the precision that these curvatures give; None if it is singular."""
        dtype = self.gram(objective, near, tol).dtype
        precision = partial(objective.precision, tau)
        return _factorise(objective, precision(dtype), dtype, tol, precision, 0.0)


def _attempt(objective: Regression, lower: Array, curvature: float) -> Factorisation | None:
    diagonal = lower.diagonal().copy()
    try:
        form = DenseGiven.of(lower, objective.prior.held)
    except np.linalg.LinAlgError:
        return None
    inflation = form.variances() * diagonal
    sound = is_sound(objective, form, float(inflation.max()))
    return Factorisation(form, float(inflation.sum()), sound, curvature)


def _factorise(
    objective: Regression,
    lower: Array,
    dtype: Any,
    tol: float,
    again: Callable[[], Array],
    curvature: float,
) -> Factorisation | None:
    """Factor ``lower``, overwriting it; ``again`` remakes it in float64."""
    factor = _attempt(objective, lower, curvature)
    if dtype == np.float32:
        if factor and (error := _SINGLE_ERROR * factor.inflation) < tol:
            return replace(factor, log_det_error=error)
        factor = _attempt(objective, again(), curvature)
    if factor is None and objective.proper:
        # Far from the mode a few rows can swamp the prior; a search may still get past that.
        lower = again()
        lower.flat[:: len(lower) + 1] *= 1 + 1e-10
        if factor := _attempt(objective, lower, curvature):
            return Factorisation(factor.form, np.inf, False, curvature)
    return factor
