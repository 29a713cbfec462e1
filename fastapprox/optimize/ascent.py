"""Quasi-Newton ascent within a box, for functions that are costly and known only roughly.

Each evaluation brings its own guess at the inverse Hessian, which L-BFGS corrects. There is no line
search, since noise would mislead one: a step that clearly loses is taken back, and the next is cut.
"""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.optimize.lbfgs import InverseHessian

_LONGEST = 1.5  # the furthest that a local model is trusted, in a bounded coordinate


class Trial(NamedTuple):
    """The function at one point.

    Attributes
    ----------
    x, gradient : ndarray
    value, error : float
        The function, and how far off it may be. The value is NaN where there is none.
    accuracy : float
        The distance by which the gradient may misplace the maximum.
    leverage : ndarray
        For each coordinate, the distance that a unit step counts for.
    state : object
        What the evaluation made, from which another nearby can start.
    """

    x: Array
    value: float
    error: float
    accuracy: float
    gradient: Array
    leverage: Array
    state: Any


class Function(Protocol):
    """What is maximised."""

    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """The trial at ``x``, with this accuracy."""

    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """A new vector: the guess at minus the inverse Hessian, times ``gradient``."""

    def report(self, distance: float) -> None:
        """Hear how far off the maximum seems, once an iteration."""


class Limits(NamedTuple):
    """Where a search may go, and when it ends.

    Attributes
    ----------
    low, high : ndarray
        The box. Both are infinite in a coordinate that is not bounded.
    tol : float
        The distance from the maximum that will do.
    accuracy : float
        The finest that is asked of a trial. The last must have it.
    most : int
        Iterations.
    """

    low: Array
    high: Array
    tol: float
    accuracy: float
    most: int


def _step(
    best: Trial, inverse: InverseHessian, limits: Limits, bounded: Array
) -> tuple[Array, Array]:
    """The quasi-Newton step, and the coordinates that L-BFGS may learn from."""
    room = np.where(best.gradient > 0, limits.high - best.x, best.x - limits.low)
    free = room > 0
    step = plain = inverse.precondition(best.gradient * free) * free
    # A coordinate that is making for a limit has no root for secants to find.
    local = free & ~(bounded & (abs(plain) >= _LONGEST))
    if inverse.pairs:
        gradient = best.gradient * local
        step = plain + (inverse.times(gradient) - inverse.precondition(gradient)) * local
        if not step @ best.gradient > 0:
            step = plain
    return np.minimum(np.maximum(step, limits.low - best.x), limits.high - best.x), local


def _moved(x: Array, step: Array, limits: Limits) -> Array:
    """The point after a step. One that reaches a limit lands on it exactly, despite rounding."""
    x = x + step
    x = np.where(x < limits.low + 1e-12, limits.low, x)
    return np.where(x > limits.high - 1e-12, limits.high, x)


def ascend(function: Function, best: Trial, limits: Limits) -> tuple[Trial, bool]:
    """From a first trial to the highest, and whether that is within ``tol`` of the maximum."""
    inverse = InverseHessian(partial(function.precondition, best), len(best.x))
    bounded = np.isfinite(limits.low)
    damping = 1.0
    stretch = 1.0
    radius = _LONGEST
    loosest = math.inf  # accuracy. Far from the maximum, a rough evaluation will do.
    for left in reversed(range(limits.most)):
        step, local = _step(best, inverse, limits, bounded)
        longest = float(abs(step).max(where=bounded, initial=0))
        # Leverage is a local rate, which says nothing of a long step.
        distance = 2 * max(float((abs(step) * best.leverage).max()), longest**2)
        function.report(distance)
        if distance <= limits.tol and best.accuracy <= 2 * limits.accuracy:
            return best, True
        if not left:
            break

        if distance < 50 * limits.tol:
            loosest = 0.0
        accuracy = max(min(distance / 300, loosest), limits.accuracy)
        share = damping * stretch * radius / max(stretch * longest, radius)
        radius = 2 * _LONGEST
        trial = function.evaluate(_moved(best.x, share * step, limits), best, accuracy)
        if not math.isfinite(trial.value):
            damping /= 3
            continue

        fall = best.value - trial.value
        error = max(best.error, trial.error)
        # A fall within the error counts only if the gradient shows an overshoot too.
        overshot = fall > error or (fall > 0 and trial.gradient @ step < 0)
        if overshot:
            damping /= 3
            loosest = accuracy / 3
        else:
            damping = min(2 * damping, 1.0)
        # Where the function is convex, secants are of no use and the guessed steps would crawl.
        convex = fall < 0 and (trial.gradient - best.gradient) @ step >= 0
        stretch = 2 * stretch if convex else 1.0

        # The curvature changes too much over a long step for its secant to tell of the rest.
        far = share * longest > _LONGEST / 2
        if far or overshot:
            inverse.forget()
        if not far:
            inverse.update((trial.x - best.x) * local, (best.gradient - trial.gradient) * local)
            inverse.scale = min(max(inverse.scale, 0.3), 2.0)
        if not (overshot and fall > error / 30):
            best = trial
            inverse.precondition = partial(function.precondition, best)
    return best, False
