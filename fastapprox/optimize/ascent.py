"""Quasi-Newton ascent within a box, for functions that are costly and known only roughly.

Each evaluation brings its own guess at the inverse Hessian, which L-BFGS corrects. There is no line
search, since noise would mislead one: a step that clearly loses is taken back and cut.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.optimize.lbfgs import InverseHessian
from fastapprox.optimize.line_search import Box, Point

S = TypeVar("S")
LONGEST = 1.5  # the furthest that a local model is trusted, in a bounded coordinate


@dataclass(frozen=True)
class Trial(Generic[S]):
    """The function at one point.

    Attributes
    ----------
    x, gradient : ndarray
    value, error : float
        The function, and how far off it may be.
    precondition : callable
        Turns a gradient into a step, as the inverse of minus the Hessian would.
    leverage : ndarray
        For each coordinate, the distance that a unit step counts for.
    state : object
        What the evaluation made, from which another nearby can start.
    """

    x: Array
    value: float
    error: float
    gradient: Array
    precondition: Callable[[Array], Array]
    leverage: Array
    state: S


# From a point, a trial nearby, and the distance by which the gradient may misplace the maximum.
Evaluate = Callable[[Array, Trial[S], float], Trial[S]]


def _step(best: Trial[S], inverse: InverseHessian, box: Box) -> tuple[Array, Array]:
    """The next step, and the coordinates that L-BFGS may learn from."""
    held = Point(best.x, -best.value, -best.gradient).blocked(box)
    plain = best.precondition(best.gradient * ~held) * ~held
    # A coordinate that is making for a limit has no root for secants to find.
    local = ~held & ((np.abs(plain) < LONGEST) | np.isinf(box[0]))
    inverse.precondition = best.precondition
    pull = best.gradient * local
    step = plain + (inverse.times(pull) - best.precondition(pull)) * local
    step = step if step @ best.gradient > 0 else plain
    return np.clip(step, box[0] - best.x, box[1] - best.x), local


def ascend(
    evaluate: Evaluate[S],
    best: Trial[S],
    box: Box,
    tol: float,
    accuracy: Callable[[Trial[S]], float],
    most: int,
    report: Callable[[float], None],
) -> tuple[Trial[S], bool]:
    """The highest trial, evaluated to its ``accuracy``, and whether it is within ``tol``."""
    inverse, bounded = InverseHessian(best.precondition, len(best.x)), np.isfinite(box[0])
    damping, asked, loosest = 1.0, np.inf, np.inf
    for left in reversed(range(most)):
        step, local = _step(best, inverse, box)
        # Leverage is a local rate, which says nothing of a long step.
        distance = 2 * float(np.max(np.abs(step) * np.maximum(best.leverage, abs(step) * bounded)))
        report(distance)
        if distance <= tol and asked <= 2 * accuracy(best):
            return best, True
        if not left:
            break
        loosest = 0 if distance < 50 * tol else loosest
        radius = LONGEST * (1 if asked == np.inf else 2)
        asked = max(min(distance / 300, loosest), accuracy(best))
        step *= damping * radius / np.abs(step[bounded]).max(initial=radius)
        try:
            trial = evaluate(np.clip(best.x + step, *box), best, asked)
        except FitError:  # the step went where the function cannot be evaluated
            damping /= 3
            continue
        fall, error = best.value - trial.value, max(best.error, trial.error)
        # A fall within the error counts only if the gradient shows an overshoot too.
        overshot = fall > error or (fall > 0 and trial.gradient @ step < 0)
        damping = damping / 3 if overshot else min(2 * damping, 1.0)
        loosest = asked / 3 if overshot else loosest
        # The curvature changes too much over a long step for its secant to tell of the rest.
        far = np.abs(step[bounded]).max(initial=0) > LONGEST / 2
        if far or overshot:
            inverse.forget()
        if not far:
            inverse.update((trial.x - best.x) * local, (best.gradient - trial.gradient) * local)
            inverse.scale = min(max(inverse.scale, 0.3), 2.0)
        best = best if fall > error or (overshot and fall > error / 30) else trial
    return best, False
