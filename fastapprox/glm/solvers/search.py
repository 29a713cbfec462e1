"""What both searches for a mode share: the first point, the line search and the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapprox._types import Array, PerRow
from fastapprox.glm import failures
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.glm.solvers.dense import Factor
from fastapprox.glm.solvers.steering import Steering

MOST_STEPS = 500


@dataclass(frozen=True)
class Search:
    """How far to search.

    Attributes
    ----------
    tol : float
        In posterior sds.
    most : int
        Steps allowed.
    report : callable
        Gets each step's length in posterior sds.
    """

    tol: float
    most: int = MOST_STEPS
    report: Callable[[float], None] = lambda distance: None


@dataclass(frozen=True)
class Mode:
    """Where a search ended. ``loss`` leaves out the objective's constant."""

    theta: Array
    loss: float
    tau: PerRow | None
    factor: Factor | None
    converged: bool
    steps: int
    steering: Steering | None = None


def is_finite(point: Iterate) -> bool:
    """Whether nothing overflowed."""
    return bool(abs(point.loss) < 1e250 and abs(point.gradient).max() < 1e250)


def first_point(objective: Regression, theta: Array, keep_tau: bool, dtype: Any = None) -> Iterate:
    """The evaluation at ``theta``; or if that overflows, at the baseline."""
    point = objective.evaluate(theta, keep_tau, dtype)
    if not is_finite(point) and not objective.likelihood.variances:
        point = objective.evaluate(objective.baseline(), keep_tau, dtype)
    if not is_finite(point):
        raise failures.overflow()
    return point


def backtrack(
    objective: Regression, point: Iterate, step: Array, keep_tau: bool, dtype: Any = None
) -> Iterate | None:
    """The first acceptable point along ``step``, which only a whole step evaluates in ``dtype``."""
    slope, size = float(step @ point.gradient), 1.0
    rounding = 1e-12 * abs(point.loss)
    for _ in range(100):
        trial = objective.evaluate(point.theta + size * step, keep_tau, dtype)
        if not is_finite(trial):
            size, dtype = size / 16, None
            continue
        rise, end_slope = trial.loss - point.loss, float(step @ trial.gradient)
        # The loss is convex, so where rounding hides its fall the slope still tells.
        if (
            rise <= 1e-4 * size * slope
            or end_slope <= 0
            or (rise <= rounding and end_slope < -slope)
        ):
            return trial
        fraction = -size * slope / (2 * max(rise - size * slope, 1e-300))
        size, dtype = size * min(max(fraction, 0.1), 0.5), None
    return None


def check_separation(objective: Regression, step: Array, length: float) -> None:
    """Under a flat prior, a step that is tiny in sds yet moves predictions means separation."""
    if objective.proper or length > 1e-6:
        return
    if objective.rows.largest_product(step, objective.predictors) > 0.02:
        raise failures.separation(objective, step)
