"""The search for the hyperparameters' mode."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.kernels.hyper.scoring import Scoring
from fastapprox.optimize.ascent import Limits, Trial, ascend

MOST_ITERATIONS = 200
_ROUGH = 30  # times tol: a search may stop this far off, if Newton's step is to follow
_NOISY = 20  # times tol, which is as near as trials that rest on draws can tell
_NEGLIGIBLE = 1e-4  # a prior variance over a level's sampling variance, that might as well be zero
_MOST_LOWERINGS = 3


class Mode(NamedTuple):
    """Where a search ended.

    Attributes
    ----------
    trial : Trial
    converged : bool
    spacing : float
        The step, in sds, by which its gradient is to be differenced.
    accuracy : float
        That of the trial, which suits such differences.
    """

    trial: Trial
    converged: bool
    spacing: float
    accuracy: float


def informed_shares(found: Scoring) -> Array:
    """For each sd, the typical share of a level's prior variance that the data remove.

    With a share h for each level, the information is 2 Σ h², and the informed count is Σ h.
    """
    return np.clip(found.information / np.maximum(2 * found.informed, 1e-300), 1e-300, 1)


def _spacing(evidence: Evidence, first: Trial) -> float:
    """More data make the curvature more level, and so allow a longer step."""
    if evidence.method != "laplace":  # VI's and EP's fits are too costly to take to many digits
        return 0.3
    most = first.state.scoring.information.max(initial=0)
    return min(max(1e-3 * math.sqrt(most), 0.01), 0.1)


def _lower_floors(evidence: Evidence, best: Trial) -> bool:
    """Lower each floor that the data can tell from zero, and say if the search must go on.

    A floor is first set by the spread of the linear predictor. But where the noise is a tiny part
    of that, as with huge counts, far smaller effects are well determined.
    """
    table = evidence.table
    found = best.state.scoring
    values = evidence.hyperparameters_in(best.x)
    # No share exceeds their sum. A correlated term's information also has the curvature of
    # turning, which would pass for a share and sink a floor until the covariance is singular.
    shares = np.minimum(informed_shares(found), found.informed)
    # h / (1 - h) is the prior variance over the sampling variance.
    at_floor = shares / np.maximum(1 - shares, 1e-12) * np.exp(2 * (table.low - values))
    lowered = (at_floor > _NEGLIGIBLE) & (found.informed > 1e-12)
    soft = (each.floor_stands_for_zero for each in evidence.objective.hyperparameters)
    lowered &= np.fromiter(soft, bool)
    if not lowered.any():
        return False
    stopped = lowered & (values <= table.low)
    table.low[lowered] -= np.log(100 * at_floor[lowered] / _NEGLIGIBLE) / 2
    return bool(stopped.any())


def find_mode(evidence: Evidence) -> Mode:
    """Search from the first guesses."""
    table = evidence.table
    tol = accuracy = evidence.settings.tol
    best = evidence.first()
    spacing = _spacing(evidence, best)
    if evidence.is_noisy(best):
        tol *= _NOISY
    elif evidence.smooth and not table.empirical.any():
        tol *= _ROUGH
        accuracy *= 10 * spacing

    def search(start: Trial) -> tuple[Trial, bool]:
        unbounded = np.full(len(evidence.held), np.inf)
        low = np.concatenate([-unbounded, table.low])
        high = np.concatenate([unbounded, table.high])
        most = evidence.settings.max_iter or MOST_ITERATIONS
        return ascend(evidence, start, Limits(low, high, tol, accuracy, most))

    best, converged = search(best)
    if other := evidence.other_start(best):
        best, converged = search(other)
    for _ in range(_MOST_LOWERINGS):
        if not (converged and _lower_floors(evidence, best)):
            break
        best, converged = search(evidence.evaluate(best.x, best, accuracy))
    return Mode(best, converged, spacing, accuracy)
