"""A look for a second mode of the evidence, at another sd than the first mode has.

If a column's effect within levels is not its effect between them, the evidence has a mode for each.
In one the slope is that between levels, and the noise or a finer term takes up the misfit. In the
other it is that within levels, and large group effects take it up. A search from a large noise sd
falls into the first, though that may be hundreds of nats the lower.

So sds are probed, each by one trial at which its effects are all but free. With one mode, that
leaves everything else where it was, as in Hausman's test. If it does not, a search starts there.
More rarely the first search ends at the large sd, so one that has stayed large is probed at a small
value too.
"""

import math
from typing import Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.hyper.ascent import Function, Limits, Trial, ascend
from fastapprox.kernels.hyper.scoring import Table, log_prior
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot

_MOST_ALONE = 4  # sds that have a probe of their own
_WIDER = 3  # in a log sd: how far over its first guess a probe lies
_LARGE = 1.0  # how far over it the freed effects must spread, to be worth a search
_COLLAPSED = 0.5  # and how far under it an sd has collapsed
_NARROWER = 2.0  # how far under it the probe of a large sd lies
_LEAST_GAIN = 2.0  # nats
_IN_REACH = 15.0  # nats under the mode, from which a search at small sds may still come near it
_UNDERSTATED = 3.0  # how many times one step may understate the gain of far held coefficients
_ROUGH = 1.0  # sds
_MOST_ROUGH_STEPS = 10
_DISTINCT = 1.0  # in an unconstrained hyperparameter
_LEAST_RISE = 0.01  # nats, within which two points may lie on one level ridge
_STOPPED_SHORT = 1.0  # nats, by which a search with a loose tolerance may end under its mode
_NEARLY_AS_HIGH = 3.0  # nats

MOST_ASCENTS = (_MOST_ALONE + 1) * (_WIDER + 1) + 2


class Probed(Function, Protocol):
    """An evidence, as `highest_mode` uses it."""

    def probe(self, x: Array, best: Trial) -> Trial:
        """A trial far from the mode, of which a rough gradient will do."""


@routine
def _has_dispersion(table: Table) -> bool:
    """It comes after the group sds, and unlike theirs its floor does not stand for zero."""
    return table.is_scale[-1] > table.floor_is_zero[-1]


@routine
def _probes(table: Table, values: Array) -> Array:
    """Rows that mark the sds to free: each suspect alone, and then all, as correlated ones need.

    With no dispersion to take up the misfit, the lower mode shows as an sd that collapses.
    """
    marks = np.zeros((_MOST_ALONE + 1, len(values)))
    count = 0
    for k in range(len(values)):
        has_collapsed = values[k] < table.start[k] - _COLLAPSED
        is_suspect = values[k] < table.start[k] + _WIDER and _has_dispersion(table)
        if table.floor_is_zero[k] and (has_collapsed or is_suspect) and count < _MOST_ALONE:
            marks[count, k] = 1.0
            count += 1
    if count < 2 or not _has_dispersion(table):
        return marks[:count]
    for k in range(count):
        add_multiple(marks[count], 1.0, marks[k])
    return marks[: count + 1]


@routine
def _variance_ratio(gradient: float, freedom: float) -> float:
    """A variance's estimate over its value, r, where the gradient in its log sd is f (r - 1)."""
    return max(1 + gradient / max(freedom, 1e-12), 1e-3)


@routine
def _gain(evidence: Probed, table: Table, probe: Trial, freed: Array) -> float:
    """The nats that the probe would gain as the held coefficients moved and the other sds fell."""
    held = len(probe.x) - len(table.start)
    in_held = probe.gradient.copy()
    in_held[held:].fill(0.0)
    gain = dot(in_held, evidence.precondition(probe, in_held)) / 2
    for k in range(len(table.start)):
        if table.is_scale[k] and not freed[k]:
            freedom = probe.state.scoring.information[k] / 2
            ratio = _variance_ratio(min(probe.gradient[held + k], 0.0), freedom)
            gain += freedom * (ratio - 1 - math.log(ratio)) / 2
    return gain


@routine
def _is_promising(evidence: Probed, table: Table, probe: Trial, freed: Array) -> bool:
    """Whether the rest would move, or the freed effects are far larger than was guessed."""
    held = len(probe.x) - len(table.start)
    informed = probe.state.scoring.informed
    least_gain = _LEAST_GAIN
    large = _LARGE
    if not _has_dispersion(table):
        # Free effects run far in levels whose outcomes are all alike. That makes every coefficient
        # larger, and gains up to a nat for each effect.
        least_gain += dot(informed, freed)
        large += 0.5
    if _gain(evidence, table, probe, freed) > least_gain:
        return True
    for k in range(len(freed)):
        gradient = probe.gradient[held + k] - log_prior(table, k, probe.x[held + k])[1]
        spread = _WIDER + math.log(_variance_ratio(gradient, informed[k])) / 2
        if freed[k] and informed[k] > 1 and spread > large:
            return True
    return False


@routine
def _roughly(low: Array, high: Array, limits: Limits) -> Limits:
    return Limits(low, high, _ROUGH, _ROUGH, min(limits.most, _MOST_ROUGH_STEPS))


@routine
def _descended(evidence: Probed, start: Trial, freed: Array, limits: Limits) -> tuple[Trial, bool]:
    """A search in which the freed sds fall by steps, so that it passes over no mode."""
    held = len(start.x) - len(freed)
    wide = start.x
    low = limits.low.copy()
    roughly = _roughly(low, limits.high, limits)
    for fall in range(_WIDER):
        for k in range(len(freed)):
            if freed[k]:
                low[held + k] = max(wide[held + k] - fall, limits.low[held + k])
        start = ascend(evidence, start, roughly)[0]
    return ascend(evidence, start, limits)


@routine
def _from_probe(
    evidence: Probed, table: Table, best: Trial, freed: Array, limits: Limits
) -> tuple[Trial, bool]:
    """Where a search from this probe ends; ``best`` if none is worth making."""
    held = len(best.x) - len(freed)
    wide = best.x.copy()
    for k in range(len(freed)):
        if freed[k]:
            wide[held + k] = min(table.start[k] + _WIDER, table.high[k])
    probe = evidence.probe(wide, best)
    if not (math.isfinite(probe.value) and _is_promising(evidence, table, probe, freed)):
        return best, True
    return _descended(evidence, evidence.evaluate(wide, best, math.inf), freed, limits)


@routine
def _largest_sd(table: Table, values: Array) -> int:
    """The position of the sd that is furthest over its first guess; -1 if all have collapsed."""
    largest = -1
    excess = -_COLLAPSED
    for k in range(len(values)):
        if table.floor_is_zero[k] and values[k] - table.start[k] > excess:
            largest = k
            excess = values[k] - table.start[k]
    return largest


@routine
def _from_small_sd(
    evidence: Probed, table: Table, best: Trial, limits: Limits
) -> tuple[Trial, bool]:
    """The same from a probe at which the largest sd is small, and any dispersion takes it up."""
    held = len(best.x) - len(table.start)
    k = _largest_sd(table, best.x[held:])
    if k < 0:
        return best, True
    narrow = best.x.copy()
    narrow[held + k] = max(table.start[k] - _NARROWER, table.low[k])
    if _has_dispersion(table):
        together = math.log(math.exp(2 * best.x[held + k]) + math.exp(2 * best.x[-1])) / 2
        narrow[-1] = max(min(together, table.start[-1]), best.x[-1])
    probe = evidence.probe(narrow, best)
    if not math.isfinite(probe.value):
        return best, True
    gain = _gain(evidence, table, probe, np.zeros(len(table.start)))
    if held:
        gain *= _UNDERSTATED
    if probe.value + gain < best.value - _IN_REACH:
        return best, True
    # The sd stays small until the rest has moved, or their misfit would drive it back up.
    high = limits.high.copy()
    high[held + k] = narrow[held + k]
    roughly = _roughly(limits.low, high, limits)
    start = ascend(evidence, evidence.evaluate(narrow, best, math.inf), roughly)[0]
    if start.value < best.value - _IN_REACH:
        return best, True
    return ascend(evidence, start, limits)


@routine
def _are_distinct(table: Table, first: Trial, second: Trial) -> bool:
    held = len(first.x) - len(table.start)
    for k in range(len(table.start)):
        is_seen = max(first.state.scoring.informed[k], second.state.scoring.informed[k]) > 1
        if is_seen and abs(first.x[held + k] - second.x[held + k]) > _DISTINCT:
            return True
    return False


@routine
def _rise(table: Table, first: Trial, second: Trial) -> float:
    """How much higher the second is.

    With no dispersion, Laplace's evidence is too high for a level whose few outcomes are all alike,
    under a large sd. That can make a mode which the exact evidence lacks.
    """
    rise = second.value - first.value
    if len(first.x) == len(table.start) or _has_dispersion(table):
        return rise
    return rise - dot(second.state.scoring.informed, table.floor_is_zero) / 2


@routine
def highest_mode(
    evidence: Probed, table: Table, best: Trial, limits: Limits
) -> tuple[Trial, bool, Array, bool]:
    """The mode ``best``, or a higher trial and whether its search converged.

    Then come `Mode.second_mode` and `Mode.is_sole`.
    """
    held = len(best.x) - len(table.start)
    runner_up = np.empty(0)
    is_sole = True
    probes = _probes(table, best.x[held:])
    for k in range(len(probes) + 1):
        if k < len(probes):
            other, converged = _from_probe(evidence, table, best, probes[k], limits)
            is_sole = is_sole and other.value == best.value  # as it is if no search was made
        else:
            other, converged = _from_small_sd(evidence, table, best, limits)
        if not math.isfinite(other.value):
            continue
        if not _are_distinct(table, best, other):
            if converged and other.value > best.value + _STOPPED_SHORT:
                best = other
            continue
        is_sole = False
        rise = _rise(table, best, other)
        if rise > _LEAST_RISE:
            best, other = other, best
            runner_up = np.empty(0)
            if not converged:
                return best, False, runner_up, False
        if converged and abs(rise) < _NEARLY_AS_HIGH:
            runner_up = other.x[held:].copy()
    return best, True, runner_up, is_sole
