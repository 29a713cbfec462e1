"""Running chains until they have converged, or show that they will not."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.diagnostics import Diagnostics, diagnose
from fastapprox.inference.hamiltonian import begin, transition
from fastapprox.inference.target import Target
from fastapprox.inference.warm_up import warm_up
from fastapprox.kernels.linalg import tiles

CHAINS = 16  # fill the kernels' vectors, and are few enough that each runs long
_MOST_HALVINGS = 4  # of the step, after a divergence or a chain's long wait
_STUCK = 20  # iterations
_STEPS_PER_EFFECTIVE_DRAW = 25  # allowed by default
_KEPT_VALUES = 2**27  # beyond this many, draws are thinned


class Run(NamedTuple):
    """What the chains found.

    Attributes
    ----------
    draws : ndarray of shape (quantities, chains, length)
    diagnostics : Diagnostics
    divergences : int
        Among the iterations that gave ``draws``.
    shortfalls : ndarray of shape (quantities,)
        How many times longer the chains would have to be; at most 1 where they have converged.
    """

    draws: Array
    diagnostics: Diagnostics
    divergences: int
    shortfalls: Array

    @property
    def converged(self) -> bool:
        """Whether the draws can be trusted."""
        return not self.divergences and bool(self.shortfalls.max() <= 1)


def _stacked(kept: list[Array]) -> Array:
    """Of shape (quantities, chains, length), with an even length."""
    length = len(kept) // 2 * 2
    draws = np.empty((*kept[0].shape, length))
    for part in tiles(length, step=16):
        draws[..., part] = np.array(kept[part]).transpose(1, 2, 0)
    return draws


def _judged(draws: Array, divergences: int, ess: int) -> Run:
    found = diagnose(draws)
    # R-hat's noise is about 16 / ess, so a small sample cannot be held to the usual 1.01.
    excess = np.clip(20 / ess, 0.01, 0.05)
    sizes = np.maximum(np.minimum(found.ess, 2 * found.spread_ess), 1e-9)
    return Run(draws, found, divergences, np.maximum(ess / sizes, (found.rhat - 1) / excess))


def sample(
    target: Target,
    ess: int,
    max_draws: int | None,
    rng: np.random.Generator,
    report: Callable[[float], None],
) -> Run:
    """Draw until each quantity has this effective sample size; ``report`` gets the error so far."""
    budget = _STEPS_PER_EFFECTIVE_DRAW * max(ess, 800)
    points, tuning = warm_up(
        target, begin(target, rng, CHAINS), rng, budget / 4, lambda: report(1.0)
    )
    longest = math.inf if max_draws is None else max_draws // CHAINS
    room = np.clip(
        _KEPT_VALUES // (CHAINS * target.size), max(256, 3 * ess // CHAINS), max(2048, ess)
    )
    wanted = min(max(64, math.ceil(1.3 * ess / CHAINS)), longest)
    efficiency = 1.0
    kept: list[Array] = []
    done = divergences = halvings = spent = 0
    thinning = 1
    waits = np.zeros(CHAINS, int)
    while True:
        points, acceptance, divergent, _, steps = transition(target, points, tuning, rng)
        waits = (waits + 1) * (acceptance < 0.1)
        done = done + 1
        spent = spent + steps
        divergences = divergences + int(np.count_nonzero(divergent))
        report(min((efficiency * CHAINS * done) ** -0.5, 1.0))
        if (divergences or waits.max() >= _STUCK) and halvings < _MOST_HALVINGS:
            # Some region is too steep for the step, and the draws so far may have shunned it.
            tuning = tuning._replace(angle=tuning.angle / 2, most_steps=max(tuning.most_steps, 128))
            kept = []
            done = 0
            divergences = 0
            halvings = halvings + 1
            thinning = 1
            waits[:] = 0
            continue
        if done % thinning == 0:
            kept.append(points.values)
            if len(kept) >= room + room % 2:
                kept = kept[1::2]
                thinning = 2 * thinning
        exhausted = max_draws is None and spent > budget and done >= 64
        if done < wanted and not exhausted:
            continue
        found = _judged(_stacked(kept), divergences, ess)
        to_come = (found.shortfalls.max() - 1) * done * tuning.steps
        hopeless = max_draws is None and done >= 512 and to_come > 2 * budget
        last = done >= longest or exhausted or hopeless or divergences
        if last or found.converged:
            if (draws := target.complete(found.draws, rng)) is not found.draws:
                found = _judged(draws, divergences, ess)
            if last or found.converged:
                return found
        shortfall = float(found.shortfalls.max())
        efficiency = max(found.diagnostics.ess.min(), 1.0) / (CHAINS * done)
        wanted = min(math.ceil(done * np.clip(1.15 * shortfall, 1.25, 4)), longest)
        del found  # its draws may fill much of the memory
