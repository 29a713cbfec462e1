"""The mode by quasi-Newton steps, steered by a factored Hessian that is seldom renewed.

A Hessian costs many gradient passes, so one from a sample of rows steers, and the exact one is
built once, in the pass that is expected to be the last.
"""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.glm import failures
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.glm.solvers.dense import Factor, factorise, gram_type, refresh_cost
from fastapprox.glm.solvers.search import (
    Mode,
    Search,
    backtrack,
    check_separation,
    first_point,
)
from fastapprox.glm.solvers.steering import Steering


def _factor_at(
    objective: Regression, point: Iterate, dtype: Any, tol: float, step: Array | None
) -> Factor:
    def again() -> Any:
        return objective.evaluate(point.theta, dtype=np.float64).hessian

    assert point.hessian is not None
    factor = factorise(objective, point.hessian, dtype, tol, again, point.mass)
    if factor is None or not (factor.sound or objective.proper):
        raise failures.singular(objective, point.theta, step)
    return factor


def _likely_drift(objective: Regression, step: Array, length: float, factor: Factor) -> float:
    """About how far a step moves the linear predictors, and so the sds, without a pass."""
    rare = float(np.max(np.abs(step) * objective.reach))
    return max(3 * length / math.sqrt(max(factor.mass, 1e-300)), rare)


def _hessian_holds(
    objective: Regression, step: Array, drift: float, limit: float, new: Factor, old: Factor | None
) -> bool:
    """Whether the Hessian at this step's end is within ``limit`` of the one at its start."""
    if np.abs(step) @ objective.reach <= limit:
        return True
    if drift > limit:
        return False
    # The estimate misses a direction that few rows inform; so would the earlier factor have.
    if old is not None and np.abs(np.log(new.variances / old.variances)).max() < 0.5:
        return True
    return objective.rows.largest_product(step, objective.predictors) <= limit


def find_mode(
    objective: Regression,
    theta: Array,
    guide: Steering | None,
    search: Search,
    keep_tau: bool = False,
    exact: bool = True,
) -> Mode:
    """Minimise from ``theta``. If ``exact``, the result's factor is of the Hessian there."""
    cost, tol = refresh_cost(objective), search.tol
    limit = 1.5 * tol  # on a linear predictor's drift, which moves an sd by at most half as much
    dtype = None if guide else gram_type(objective, None, tol)
    point = first_point(objective, theta, keep_tau, dtype)
    steering: Any = guide
    step, last, count, converged = None, math.inf, 0, False
    while True:
        fresh, old = point.hessian is not None, steering and steering.factor
        if fresh:
            steering = Steering(_factor_at(objective, point, dtype, tol, step))
        step, factor = steering.step(point.gradient), steering.factor
        length = math.sqrt(max(-float(step @ point.gradient), 0))
        drift = _likely_drift(objective, step, length, factor) if exact else length
        search.report(length)
        count += 1
        if not exact:
            converged = length <= tol
        elif fresh:
            check_separation(objective, step, length)
            converged = _hessian_holds(objective, step, drift, limit / max(length, 1), factor, old)
        # Rounding can leave a step that never shrinks, in a direction that changes nothing.
        if fresh and not converged and last / 2 < length < max(tol, 1e-6) and old:
            converged = np.abs(np.log(factor.variances / old.variances)).max() < max(tol, 1e-8)
        if converged or count >= search.most:
            break

        rate = min(length / last, 0.99) if last < math.inf and not fresh else 0.25
        needed = math.log(max(drift / tol, 1)) / -math.log(max(rate, 1e-3))
        final = exact and drift * min(1.5 * rate, 1) <= limit
        stale = steering.age >= max(1, min(cost / 2, 20)) and needed > cost + 2
        dtype = None
        if final or stale or (fresh and cost < 2):
            dtype = gram_type(objective, factor, tol)
        moved = backtrack(objective, point, step, keep_tau, dtype)
        if moved is None:
            if fresh:
                break
            moved, dtype = point, np.float64
        if dtype and moved.hessian is None and (moved is point or cost < 2 or stale):
            moved = objective.evaluate(moved.theta, keep_tau, dtype)
        if moved.hessian is None:
            steering.learn(point, moved)
        point, last = moved, length

    if exact and not fresh:
        point = objective.evaluate(point.theta, keep_tau, np.float64)
        factor = _factor_at(objective, point, np.float64, tol, step)
    if exact and converged and not factor.sound:
        raise failures.singular(objective, point.theta, step)
    if not converged:
        return Mode(point.theta, point.loss, point.tau, factor, False, count)
    loss = point.loss - length**2 / 2
    return Mode(point.theta + step, loss, point.tau, factor, True, count, steering)
