"""What differs between the covariance forms: how to find a mode, and how to hold a precision."""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.implicit import Implicit, estimate
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers import matrix_free as newton_cg
from fastapprox.glm.solvers import newton
from fastapprox.glm.solvers.dense import Factor, factor_of, refresh_cost
from fastapprox.glm.solvers.search import Mode, Search
from fastapprox.glm.solvers.steering import Steering
from fastapprox.glm.solvers.subsample import sample_start

_ALWAYS_FACTOR = 300  # with so few coefficients, a factor steers the search under any form
_PRODUCTS_FIRST = 150  # where a factor costs more passes than this, products find the mode


@dataclass(frozen=True)
class Solver:
    """One covariance form; ``seed`` fixes the implicit form's draws for a whole fit."""

    covariance: str
    seed: int

    def _factors(self, objective: Regression) -> bool:
        flat_slopes = objective.prior.flat.sum() > objective.predictors * objective.rows.intercept
        return self.covariance == "full" or objective.dim <= _ALWAYS_FACTOR or bool(flat_slopes)

    def _tightened(self, search: Search) -> Search:
        """Searches measure in the full posterior's sds, which can far exceed the diagonal ones."""
        return replace(search, tol=search.tol / 100) if self.covariance == "diagonal" else search

    def mode(
        self,
        objective: Regression,
        theta: Array,
        search: Search,
        near: Factor | None,
        keep_tau: bool,
    ) -> Mode:
        """The mode, with the curvature there: as a factor, or if asked or needed row by row.

        ``near`` is the factor of a similar problem whose mode is ``theta``.
        """
        if not self._factors(objective):
            return newton_cg.find_mode(objective, theta, self._tightened(search))
        cost, guide = refresh_cost(objective), Steering(near) if near else None
        if cost > _PRODUCTS_FIRST and search.most > 1:
            first = replace(search, tol=10 * search.tol, most=search.most - 1)
            start = newton_cg.find_mode(objective, theta, first, 2 * cost)
            theta, search = start.theta, replace(search, most=search.most - start.steps)
            guide = None
        elif near is None:
            lengths: list[float] = []
            theta, guide = sample_start(objective, theta, replace(search, report=lengths.append))
            for length in lengths:
                search.report(length)
            search = replace(search, most=search.most - len(lengths))
        if objective.rows.work < 1e5 and cost < 2:
            search = replace(search, tol=search.tol / 10)  # a step more costs next to nothing
        keep_tau |= self.covariance != "full"
        return newton.find_mode(objective, theta, guide, search, keep_tau)

    def refine(self, objective: Regression, theta: Array, guide: Factor | None, tol: float) -> Mode:
        """The mode and per-row curvature, from a nearby point and perhaps a factor there."""
        search = self._tightened(Search(tol, 100))
        if guide is None:
            return newton_cg.find_mode(objective, theta, search)
        return newton.find_mode(
            objective, theta, Steering(guide), search, keep_tau=True, exact=False
        )

    def form(
        self, objective: Regression, tau: PerRow, earlier: Factor | None, tol: float
    ) -> tuple[Form | None, Factor | None]:
        """The form for these curvatures (None if singular), and a factor to steer by."""
        if self.covariance == "full":
            factor = factor_of(objective, tau, earlier, tol)
            return factor.form if factor else None, factor
        operator = objective.operator(tau)
        if self.covariance == "diagonal":
            return Diagonal(operator.diagonal**-0.5), earlier
        return Implicit(operator, estimate(operator, self.seed)), earlier


def evidence(objective: Regression, loss: float, form: Form) -> float:
    """The log integral of a Gaussian bump of this form, whose least loss is ``loss``."""
    return (objective.dim * LOG_2PI - form.log_det) / 2 - loss - objective.constant


def evidence_error(form: Form) -> float:
    """The standard error of `evidence`."""
    return form.log_det_se / 2


def is_solved(form: Form) -> bool:
    """False if a solve behind the form's estimates gave up."""
    return form.estimates.solved if isinstance(form, Implicit) else bool(np.isfinite(form.log_det))
