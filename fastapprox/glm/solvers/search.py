"""What both searches for a mode share: the first point, the step and the test for separation."""

from typing import Any

from fastapprox._types import Array
from fastapprox.design.curvature import Gram
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.optimize.line_search import line_search

_MOVED = 0.02  # in a linear predictor


def first_point(
    objective: Regression, theta: Array, keep_tau: bool, gram: Gram | None = None
) -> Iterate:
    """The evaluation at ``theta``; or if that overflows, at the baseline."""
    point = objective.evaluate(theta, keep_tau, gram)
    if not point.finite and objective.likelihood.variances is None:
        point = objective.evaluate(objective.baseline(), keep_tau, gram)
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

    return line_search(evaluate, point, step, convex=True)


def check_separation(objective: Regression, step: Array, length: float) -> None:
    """Under a flat prior, a step that is tiny in sds yet moves predictions means separation."""
    if objective.proper or length > 1e-6 or abs(step) @ objective.extent <= _MOVED:
        return
    if objective.rows.largest_product(step, objective.predictors) > _MOVED:
        raise failures.separation(objective, step)
