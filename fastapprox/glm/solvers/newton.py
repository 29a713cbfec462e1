"""Solvers that factor the precision, and their search for the mode.

Each step is -H⁻¹ g. A Hessian costs many gradient passes, so an old one steers, with L-BFGS
corrections, and it is renewed only where that pays: at the latest in the pass that is expected to
be the last, since the posterior needs the exact one.
"""

import itertools
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.gaussian.form import Form
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.glm.solvers import newton_cg
from fastapprox.glm.solvers.search import advance, check_separation, first_point, steering_curvature
from fastapprox.glm.solvers.solver import Factorisation, Mode, Search, Solver, Steering

_DRIFT = 1.5  # a linear predictor may move by this many tols, as an sd moves by at most half
_PRODUCTS_FIRST = 150  # where a factor costs more passes than this, products find the mode
_SLOW = 600  # passes


class Factoring(Solver):
    """A solver whose form is a factor of the precision, which can steer a search."""

    @abstractmethod
    def refresh_cost(self, objective: Regression) -> float:
        """What a new Hessian and its factor cost, in gradient passes."""

    @abstractmethod
    def gram(self, objective: Regression, near: Factorisation | None, tol: float) -> Any:
        """How a pass is to sum the rows' part of the precision: a `Gram` or its like."""

    @abstractmethod
    def factor_at(self, objective: Regression, point: Iterate, tol: float) -> Factorisation | None:
        """Factor the precision at a point that has a Gram matrix; None if it is singular."""

    @abstractmethod
    def factor(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> Factorisation | None:
        """Factor the precision that these curvatures give; None if it is singular."""

    def factors_slowly(self, objective: Regression) -> bool:
        """Whether many passes over the rows are worth spending to save one factorisation."""
        return self.refresh_cost(objective) > _SLOW

    def first_guess(self, objective: Regression, theta: Array) -> tuple[Array, Steering | None]:
        """A better start than ``theta`` and steering from there, where either comes cheaply."""
        return theta, None

    def mode(
        self, objective: Regression, theta: Array, search: Search, near: Factorisation | None = None
    ) -> tuple[Mode, Form]:
        """The mode, and the form of the curvature there. ``near`` suits a similar problem."""
        cost = self.refresh_cost(objective)
        steering = Steering(near) if near else None
        if cost > _PRODUCTS_FIRST and search.most > 1 and not search.close:
            first = search._replace(tol=10 * search.tol, most=search.most - 1)
            start = newton_cg.find_mode(objective, theta, first, 2 * cost)
            theta = start.theta
            steering = None
            search = search._replace(most=search.most - start.steps)
        elif near is None:
            theta, steering = self.first_guess(objective, theta)
        if objective.rows.work < 1e5 and cost < 2:
            search = search._replace(tol=search.tol / 10)  # a step more costs next to nothing
        mode = self.search(objective, theta, steering, search, with_hessian=True)
        assert mode.factor is not None
        return mode, mode.factor.form

    def refine(
        self, objective: Regression, theta: Array, near: Factorisation | None, tol: float
    ) -> Mode:
        """The mode and the rows' curvatures, from a point nearby, with no new form."""
        steering = Steering(near) if near else None
        search = Search(tol, 100, keep_tau=True)
        return self.search(objective, theta, steering, search, with_hessian=False)

    def invert(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> tuple[Form, Factorisation] | None:
        """The form for these curvatures, and its factor; None if it is singular."""
        factor = self.factor(objective, tau, near, tol)
        return (factor.form, factor) if factor and factor.sound else None

    def _renewed(self, objective: Regression, point: Iterate, tol: float, step: Any) -> Steering:
        factor = self.factor_at(objective, point, tol)
        if not (objective.likelihood.family.convex or (factor and factor.sound)):
            # Away from a mode the Hessian may be indefinite. A positive one then only steers.
            tau = steering_curvature(objective, objective.evaluate(point.x, keep_tau=True).tau)
            if (factor := self.factor(objective, tau, None, tol)) and factor.sound:
                return Steering(replace(factor, sound=False))
        if factor is None or not (factor.sound or objective.proper):
            raise failures.singular(objective, point.x, step)
        return Steering(factor)

    @np.errstate(over="ignore", invalid="ignore")  # a step that overflows is taken back
    def search(
        self,
        objective: Regression,
        theta: Array,
        guide: Steering | None,
        search: Search,
        with_hessian: bool,
    ) -> Mode:
        """Minimise from ``theta``. If ``with_hessian``, the last factor is of the Hessian there."""
        cost = self.refresh_cost(objective)
        tol = search.tol
        keep_tau = search.keep_tau
        near = guide.factor if guide else None
        gram = None if guide and not search.close else self.gram(objective, near, tol)
        point = first_point(objective, theta, keep_tau, gram)
        steering: Any = guide
        step = None
        last = math.inf
        age = 0
        converged = False
        for count in itertools.count(1):
            old = steering.factor if steering else None
            if fresh := point.gram is not None:
                steering = self._renewed(objective, point, tol, step)
                age = 0
            step = -steering.times(point.gradient)
            factor = steering.factor
            length = math.sqrt(max(-float(step @ point.gradient), 0))
            search.report(length)

            drift = _likely_drift(objective, step, length, factor) if with_hessian else length
            if not with_hessian:
                converged = length <= tol
            elif fresh:
                check_separation(objective, step, length, last)
                converged = _hessian_holds(
                    objective, step, drift, tol / max(length, 1), factor, old
                )
                # A heavy tail may bend within far less than a unit of the linear predictor.
                if not objective.likelihood.family.convex:
                    converged = converged and length <= tol
            converged = converged or (fresh and _stalled(objective, length, last, tol, factor, old))
            if converged or count >= search.most:
                break

            rate = min(length / last, 0.99) if 0 < last < math.inf and not fresh else 0.25
            passes_left = math.log(max(drift / tol, 1)) / -math.log(max(rate, 1e-3))
            pays = (age >= max(1, min(cost / 2, 20)) and passes_left > cost + 2) or (
                fresh and cost < 2
            )
            ending = with_hessian and drift * min(rate, 1 / _DRIFT) <= tol
            gram = self.gram(objective, factor, tol) if pays or ending else None
            moved = advance(objective, point, step, keep_tau, gram)
            if moved is None and fresh:
                check_separation(objective, step, length, length)
                break
            if moved is None:  # the steering is at fault
                moved = objective.evaluate(point.x, keep_tau, self.gram(objective, factor, 0))
            elif gram and not moved.gram and (pays or cost < 2):
                moved = objective.evaluate(moved.x, keep_tau, gram)
            if not moved.gram:
                steering.update(moved.x - point.x, moved.gradient - point.gradient)
            point = moved
            last = length
            age = age + 1

        if with_hessian and not fresh:
            point = objective.evaluate(point.x, keep_tau, self.gram(objective, factor, 0))
            steering = self._renewed(objective, point, tol, step)
        if not converged:
            return Mode(point.x, point.loss, point.tau, steering, False, count)
        if with_hessian and not steering.factor.sound:
            if not objective.likelihood.family.convex:
                raise failures.saddle()
            raise failures.singular(objective, point.x, step)
        return Mode(point.x + step, point.loss - length**2 / 2, point.tau, steering, True, count)


def _likely_drift(
    objective: Regression, step: Array, length: float, factor: Factorisation
) -> float:
    """About how far a step moves the linear predictors, and so the sds, without a pass."""
    rare = float((np.abs(step) * objective.extent).max())
    return max(3 * length / math.sqrt(max(factor.curvature, 1e-300)), rare)


def _change(objective: Regression, new: Factorisation, old: Factorisation | None) -> float:
    """The largest change in a free coefficient's log variance."""
    if old is None:
        return math.inf
    after, before = np.delete([new.variances, old.variances], objective.prior.held, 1)
    return float(np.abs(np.log(after / before)).max())


def _hessian_holds(
    objective: Regression,
    step: Array,
    drift: float,
    tol: float,
    new: Factorisation,
    old: Factorisation | None,
) -> bool:
    """Whether the sds at this step's end are within ``tol`` of those at its start."""
    limit = _DRIFT * tol
    if np.abs(step) @ objective.extent <= limit:
        return True
    if not drift <= limit:
        return False

    # The estimate misses a direction that few rows inform; so would the earlier factor have.
    def factors_agree() -> bool:
        return _change(objective, new, old) < 0.5

    def rows_agree() -> bool:
        return objective.rows.largest_product(step, objective.predictors) <= limit

    if new.form.growing_cost > objective.rows.work:  # the variances cost more than a pass
        return rows_agree() or factors_agree()
    return factors_agree() or rows_agree()


def _stalled(
    objective: Regression,
    length: float,
    last: float,
    tol: float,
    new: Factorisation,
    old: Factorisation | None,
) -> bool:
    """Rounding can leave a step that never shrinks, in a direction that changes nothing."""
    return last / 2 < length < max(tol, 1e-6) and _change(objective, new, old) < max(tol, 1e-8)
