"""The search for the hyperparameters' mode."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.hyper import second_mode
from fastapprox.kernels.hyper.ascent import Limits, Trial, ascend
from fastapprox.kernels.hyper.scoring import Table
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import largest

_MOST_LOWERINGS = 3  # of the floors, after each of which the search goes on
MOST_ASCENTS = 2 + second_mode.MOST_ASCENTS + _MOST_LOWERINGS
MOST_MEASURED = 250  # hyperparameters, each of which takes a fit to measure and several to average
# The steps, in sds, by which the curvature is measured: in VI or EP, and at the least by Laplace.
SWEEP_SPACING = 0.3
LAPLACE_SPACING = 0.01
_ROUGH = 30  # times tol: a search may stop this far off, if Newton's step is to follow
_ROUGH_PER_ROOT = 5  # the same for sweeps, and for each unit of the information's root
_ROUGHEST = 1.0  # sds, past which that step may be taken back
_NOISY = 20  # times tol, which is as near as trials that rest on draws can tell
_NEGLIGIBLE = 1e-4  # a prior variance over a level's sampling variance, that might as well be zero


class Search(NamedTuple):
    """What a search is to find, and how closely.

    Its x has the values of the held coefficients, and then the hyperparameters.

    Attributes
    ----------
    table : Table
        Of the hyperparameters. The search may lower the floors in it.
    extent : ndarray
        The largest value in the column of each held coefficient.
    tol : float
    most : int
        Iterations.
    by_sweeps : bool
        Whether a trial is a fit by VI or EP, which are too costly to take to many digits.
    probes : bool
        Whether to look for a second mode.
    """

    table: Table
    extent: Array
    tol: float
    most: int
    by_sweeps: bool
    probes: bool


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
    second_mode : ndarray
        The hyperparameters at another mode that is nearly as high; empty if none was found.
    is_sole : bool
        Whether no other was found at any height, nor sought at large sds, where methods differ.
    """

    trial: Trial
    converged: bool
    spacing: float
    accuracy: float
    second_mode: Array
    is_sole: bool


class Searchable(second_mode.Probed, Protocol):
    """An evidence, as `find_mode` uses it. `glm.hierarchy.evidence.Evidence` has the details."""

    @property
    def search(self) -> Search:
        """What is to be found."""

    @property
    def smooth(self) -> bool:
        """Whether differences of the gradient give the curvature in the hyperparameters."""

    def first(self) -> Trial:
        """The trial at the hyperparameters' first guesses."""

    def is_noisy(self, trial: Trial) -> bool:
        """Whether a trial's fit rests on random draws."""

    def other_start(self, best: Trial) -> Trial:
        """The mode ``best``, or a higher trial where a second mode is to be expected."""


@routine
def fit_tolerance(near: Trial, accuracy: float) -> float:
    """How precise a fit must be, for this accuracy in the hyperparameters."""
    return min(max(accuracy / near.state.scoring.sensitivity, 1e-8), 0.03)


@routine
def value_error(accuracy: float, tol: float) -> float:
    """How many nats a trial's value may be off, when it was asked for this accuracy."""
    return 30 * max(min(accuracy, 0.1), tol)


@routine
def informed_share(information: float, informed: float) -> float:
    """For an sd, the typical share of a level's prior variance that the data remove.

    With a share h for each level, the information is 2 Σ h², and the informed count is Σ h.
    """
    return min(max(information / max(2 * informed, 1e-300), 1e-300), 1.0)


@routine
def _lower_floors(search: Search, best: Trial) -> bool:
    """Lower each floor that the data can tell from zero, and say if the search must go on.

    A floor is first set by the spread of the linear predictor. But where the noise is a tiny part
    of that, as with huge counts, far smaller effects are well determined.
    """
    low = search.table.low
    information = best.state.scoring.information
    informed = best.state.scoring.informed
    values = best.x[len(search.extent) :]
    was_on_floor = False
    for k in range(len(values)):
        # No share exceeds their sum. A correlated term's information also has the second-order
        # part of `level_score`, which would inflate the share and lower a floor until the
        # covariance is singular.
        share = min(informed_share(information[k], informed[k]), informed[k])
        # h / (1 - h) is the prior variance over the sampling variance.
        ratio_at_floor = share / max(1 - share, 1e-12) * math.exp(2 * (low[k] - values[k]))
        if search.table.floor_is_zero[k] and ratio_at_floor > _NEGLIGIBLE and informed[k] > 1e-12:
            was_on_floor = was_on_floor or values[k] <= low[k]
            low[k] -= math.log(100 * ratio_at_floor / _NEGLIGIBLE) / 2
    return was_on_floor


@routine
def _limits(search: Search, tol: float, accuracy: float) -> Limits:
    """The held coefficients have no bounds."""
    held = len(search.extent)
    low = np.empty(held + len(search.table.low))
    high = np.empty(len(low))
    for k in range(len(low)):
        low[k] = -math.inf if k < held else search.table.low[k - held]
        high[k] = math.inf if k < held else search.table.high[k - held]
    return Limits(low, high, tol, accuracy, search.most)


@routine
def _least_root_information(trial: Trial) -> float:
    least = math.inf
    for information in trial.state.scoring.information:
        least = min(least, information)
    return math.sqrt(least)


@routine
def fineness(evidence: Searchable, first: Trial) -> tuple[float, float, float]:
    """A search's `Mode.spacing`, and the ``tol`` and ``accuracy`` of its `Limits`."""
    search = evidence.search
    spacing = SWEEP_SPACING
    if not search.by_sweeps:  # with more data the curvature varies less: a longer step will do
        spacing = 1e-3 * math.sqrt(largest(first.state.scoring.information))
        spacing = min(max(spacing, LAPLACE_SPACING), 0.1)
    is_measured = len(search.table.low) <= MOST_MEASURED and not largest(search.table.empirical)
    if evidence.is_noisy(first):
        return spacing, _NOISY * search.tol, search.tol
    if not (evidence.smooth and is_measured):
        return spacing, search.tol, search.tol
    tol = _ROUGH * search.tol
    if search.by_sweeps:  # Newton's step misses by about its length over this root
        on_large_data = _ROUGH_PER_ROOT * search.tol * _least_root_information(first)
        tol = max(tol, min(on_large_data, _ROUGHEST))
    return spacing, tol, 10 * spacing * search.tol


@routine
def find_mode(evidence: Searchable) -> Mode:
    """Search from the first trial."""
    search = evidence.search
    best = evidence.first()
    spacing, tol, accuracy = fineness(evidence, best)
    limits = _limits(search, tol, accuracy)
    best, converged = ascend(evidence, best, limits)
    other = evidence.other_start(best)
    if other.value > best.value:
        best, converged = ascend(evidence, other, limits)
    runner_up = np.empty(0)
    is_sole = False
    if converged and search.probes:
        found = second_mode.highest_mode(evidence, search.table, best, limits)
        best, converged, runner_up, is_sole = found
    for _ in range(_MOST_LOWERINGS):
        if not (converged and _lower_floors(search, best)):
            break
        start = evidence.evaluate(best.x, best, accuracy)
        best, converged = ascend(evidence, start, _limits(search, tol, accuracy))
    return Mode(best, converged, spacing, accuracy, runner_up, is_sole)
