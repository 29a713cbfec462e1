"""Quasi-Newton ascent within a box, for functions that are costly and known only roughly.

Each evaluation brings its own guess at the inverse Hessian, which L-BFGS corrects. There is no line
search, since noise would mislead one: a step that clearly loses is taken back, and the next is cut.
"""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot, largest, plus, product

_LONGEST = 1.5  # the furthest that a local model is trusted, in a bounded coordinate
_MEMORY = 20  # secants
_MOST_OVERRULED = 20  # times tol: the guessed distance at which secants may still end a search
_LEAST_DAMPING = 1e-6  # at which a search is up against points that have no value


class Trial(NamedTuple):
    """The function at one point.

    Attributes
    ----------
    x, gradient : ndarray
    value, error : float
        The function, and how far off it may be. The value is NaN where there is none.
    accuracy : float
        The distance by which the gradient may misplace the maximum.
    sds_per_unit : ndarray
        For each coordinate, the distance that a unit step counts for.
    state : object
        What the evaluation made, from which another nearby can start.
    """

    x: Array
    value: float
    error: float
    accuracy: float
    gradient: Array
    sds_per_unit: Array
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


class _Secants(NamedTuple):
    """What L-BFGS remembers.

    Attributes
    ----------
    pairs : ndarray of shape (_MEMORY, 2, size)
        Steps, each with the fall in the gradient over it. A new one takes the oldest's place.
    known : int
        How many there have been.
    scale : float
        By which the function's own guess is multiplied.
    """

    pairs: Array
    known: int
    scale: float


@routine
def _inverse_hessian_times(
    function: Function, best: Trial, secants: _Secants, gradient: Array
) -> Array:
    """By the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    kept = min(secants.known, _MEMORY)
    weights = np.empty(kept)
    rest = gradient.copy()
    for age in range(kept):
        pair = secants.pairs[(secants.known - 1 - age) % _MEMORY]
        weights[age] = dot(pair[0], rest) / dot(pair[0], pair[1])
        add_multiple(rest, -weights[age], pair[1])
    out = plus(np.zeros(len(rest)), secants.scale, function.precondition(best, rest))
    for age in range(kept - 1, -1, -1):
        pair = secants.pairs[(secants.known - 1 - age) % _MEMORY]
        add_multiple(out, weights[age] - dot(pair[1], out) / dot(pair[0], pair[1]), pair[0])
    return out


@routine
def _learned(
    function: Function, best: Trial, trial: Trial, secant_mask: Array, secants: _Secants
) -> _Secants:
    """With the secant from ``best`` to ``trial`` in the masked coordinates, if it curves down."""
    step = product(plus(trial.x, -1.0, best.x), secant_mask)
    change = product(plus(best.gradient, -1.0, trial.gradient), secant_mask)
    curvature = dot(step, change)
    if not 1e-300 < curvature < math.inf:
        return secants
    pair = secants.pairs[secants.known % _MEMORY]
    pair.fill(0.0)
    add_multiple(pair[0], 1.0, step)
    add_multiple(pair[1], 1.0, change)
    guessed = dot(change, function.precondition(best, change))
    scale = min(max(curvature / guessed, 0.3), 2.0) if guessed else 1.0
    return _Secants(secants.pairs, secants.known + 1, scale)


@routine
def _within(step: Array, x: Array, limits: Limits) -> Array:
    """The step from ``x``, cut in place wherever it would pass a limit."""
    for k in range(len(x)):
        step[k] = min(max(step[k], limits.low[k] - x[k]), limits.high[k] - x[k])
    return step


@routine
def _step(
    function: Function, best: Trial, secants: _Secants, limits: Limits
) -> tuple[Array, Array]:
    """The quasi-Newton step, and a 1 for each coordinate that L-BFGS may learn from."""
    x = best.x
    gradient = best.gradient
    secant_mask = np.zeros(len(x))
    for k in range(len(x)):
        room = limits.high[k] - x[k] if gradient[k] > 0 else x[k] - limits.low[k]
        if room > 0:
            secant_mask[k] = 1.0
    step = product(function.precondition(best, product(gradient, secant_mask)), secant_mask)
    # A coordinate that is heading for a limit has no root for secants to find.
    for k in range(len(x)):
        if limits.low[k] > -math.inf and abs(step[k]) >= _LONGEST:
            secant_mask[k] = 0.0
    if secants.known:
        inner = product(gradient, secant_mask)
        by_secants = _inverse_hessian_times(function, best, secants, inner)
        correction = plus(by_secants, -1.0, function.precondition(best, inner))
        corrected = plus(step, 1.0, product(correction, secant_mask))
        # A step along a ridge may lead downhill once a limit has cut one of its coordinates.
        corrected = _within(corrected, x, limits)
        if dot(corrected, gradient) > 0:
            return corrected, secant_mask
    return _within(step, x, limits), secant_mask


@routine
def _longest_bounded(step: Array, limits: Limits) -> float:
    longest = 0.0
    for k in range(len(step)):
        if limits.low[k] > -math.inf:
            longest = max(longest, abs(step[k]))
    return longest


@routine
def _distance(best: Trial, step: Array, limits: Limits) -> float:
    """``sds_per_unit`` holds only locally, so a long step also counts by its squared length."""
    return 2 * max(largest(product(step, best.sds_per_unit)), _longest_bounded(step, limits) ** 2)


@routine
def _moved(x: Array, share: float, step: Array, limits: Limits) -> Array:
    """After a share of the step. One that reaches a limit lands on it exactly, despite rounding."""
    moved = plus(x, share, step)
    for k in range(len(x)):
        if moved[k] < limits.low[k] + 1e-12:
            moved[k] = limits.low[k]
        elif moved[k] > limits.high[k] - 1e-12:
            moved[k] = limits.high[k]
    return moved


@routine
def ascend(function: Function, best: Trial, limits: Limits) -> tuple[Trial, bool]:
    """From a first trial to the highest, and whether that is within ``tol`` of the maximum."""
    no_secants = _Secants(np.empty((_MEMORY, 2, len(best.x))), 0, 1.0)
    secants = no_secants
    damping = 1.0  # shortens the steps after one that failed or overshot
    stretch = 1.0  # lengthens them while the function is convex
    radius = _LONGEST
    loosest = math.inf  # accuracy. Far from the maximum, a rough evaluation will do.
    for iteration in range(limits.most):
        step, secant_mask = _step(function, best, secants, limits)
        if secants.known and _distance(best, step, limits) <= limits.tol:
            # A secant that shows only rounding could pass any point for the maximum.
            guessed = _step(function, best, no_secants, limits)[0]
            if _distance(best, guessed, limits) > _MOST_OVERRULED * limits.tol:
                step = guessed
                secants = no_secants
        longest = _longest_bounded(step, limits)
        distance = _distance(best, step, limits)
        function.report(distance)
        if not math.isfinite(best.value + dot(step, best.gradient)):
            break
        if distance <= limits.tol and best.accuracy <= 2 * limits.accuracy:
            return best, True
        if iteration == limits.most - 1:
            break

        if distance < 50 * limits.tol:
            loosest = 0.0
        accuracy = max(min(distance / 300, loosest), limits.accuracy)
        share = damping * stretch * radius / max(stretch * longest, radius)
        radius = 2 * _LONGEST
        trial = function.evaluate(_moved(best.x, share, step, limits), best, accuracy)
        if not math.isfinite(trial.value):
            damping /= 3
            if damping < _LEAST_DAMPING:
                break
            continue

        fall = best.value - trial.value
        error = max(best.error, trial.error)
        end_slope = dot(trial.gradient, step)
        # A fall within the error counts only if the gradient shows an overshoot too.
        overshot = fall > error or (fall > 0 and end_slope < 0)
        if overshot:
            damping /= 3
            loosest = accuracy / 3
        else:
            damping = min(2 * damping, 1.0)
        # Where the function is convex, secants are of no use and the guessed steps would crawl.
        convex = fall < 0 and end_slope >= dot(best.gradient, step)
        stretch = 2 * stretch if convex else 1.0

        # The curvature changes too much over a long step for its secant to tell of the rest.
        far = share * longest > _LONGEST / 2
        if far or overshot:
            secants = no_secants
        if not far:
            secants = _learned(function, best, trial, secant_mask, secants)
        if not (overshot and fall > error / 30):
            best = trial
    return best, False
