"""What both searches for a mode share: the first point, the step and the test for separation."""

from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Gram
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.optimize.line_search import line_search

_MOVED = 0.02  # in a linear predictor's unit
# Lengths of steps in sds: near a mode, where rounding may keep them from shrinking, and nothing.
_NEAR = 1e-3
_SHORT = 1e-6
_SETTLED = 1e-9


def _is_swamped(objective: Regression, point: Iterate) -> bool:
    """Whether the rows' slopes are so steep that a few of the rows may be far up an exponential.

    A start from a sample can put an outlier there. Its curvature then hides all other rows', and
    Newton's steps lower its linear predictor by only 1 each.
    """
    likelihood = objective.likelihood
    if likelihood.family.quadratic:
        return False
    steepest = likelihood.total * likelihood.family.loss_scale * objective.extent
    steep = np.count_nonzero(np.abs(point.gradient) > steepest)
    return bool(steep and np.count_nonzero(point.x) > objective.predictors)


def first_point(
    objective: Regression, theta: Array, keep_tau: bool, gram: Gram | None = None
) -> Iterate:
    """The evaluation at ``theta``; or if that overflows or all but does, at the baseline."""
    point = objective.evaluate(theta, keep_tau, gram)
    if objective.likelihood.variances is None and (
        not point.finite or _is_swamped(objective, point)
    ):
        plain = objective.baseline()
        plain[objective.prior.held] = theta[objective.prior.held]
        baseline = objective.evaluate(plain, keep_tau, gram)
        if not point.finite or baseline.loss < point.loss:
            point = baseline
    if not point.finite:
        raise failures.overflow()
    return point


def advance(
    objective: Regression, point: Iterate, step: Array, keep_tau: bool, gram: Gram | None = None
) -> Iterate | None:
    """The first acceptable point along ``step``. Only a whole step carries the Gram matrix."""
    grams = iter([gram])

    def evaluate(theta: Array) -> tuple[Any, ...]:
        return objective.terms_at(theta, keep_tau, next(grams, None))

    # Any loss is convex near a mode, where only its slope shows a fall that rounding hides.
    convex = objective.likelihood.family.convex or -float(step @ point.gradient) < _NEAR**2
    return line_search(evaluate, point, step, convex=convex)


def steering_curvature(objective: Regression, tau: PerRow) -> PerRow:
    """Positive curvatures, which make every step lead downhill.

    A row's own is negative where its loss is concave. Its size is then the natural substitute: far
    in a polynomial tail, that is the weight of iteratively reweighted least squares.
    """
    return tau if objective.likelihood.family.convex else objective.rows.map(np.abs, (), tau)


def check_separation(objective: Regression, step: Array, length: float, last: float) -> None:
    """Under a flat prior, a step that is tiny in sds yet moves predictions means separation.

    An outlier's linear predictor runs off in the same way, but only until its curvature has fallen
    to that of the other rows. So the search goes on while each step is shorter than the ``last``.
    """
    stalled = 0.9 * last < length <= _SHORT
    # Near a true mode steps shrink far faster, and may still move an outlier whose loss is level.
    endless = 0.1 * last < length <= _SETTLED
    if objective.proper or not (stalled or endless):
        return
    moved = _MOVED * objective.likelihood.unit
    if abs(step) @ objective.extent <= moved:
        return
    if objective.rows.largest_product(step, objective.predictors) > moved:
        raise failures.separation(objective, step)
