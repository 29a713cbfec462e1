"""The evidence where each trial would invert a large dense core, as crossed factors leave.

A rough evidence, which has no ties between the core's levels, leads the search to near the mode.
The exact gradient there shows the rough one's bias, which changes so slowly that it can be
subtracted as a constant. The ordinary search goes on from the corrected mode, and so exact trials
alone decide where it ends. Where the bias is small, the rough gradient is also differenced for the
curvature, and rough fits train an emulator.
"""

from contextlib import suppress

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.design.pattern import Pattern, core_cost
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.hierarchy.evidence import held_effects
from fastapprox.glm.hierarchy.marginal import MarginalEvidence
from fastapprox.glm.hierarchy.passes import EvidenceByPasses
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.large_core import SparingSolver
from fastapprox.glm.solvers.solver import Method, Solver
from fastapprox.glm.solvers.sparse import SparseSolver
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.hyper.ascent import Limits, Trial, ascend
from fastapprox.kernels.hyper.mode import fineness

# The least cost of a core that repays the rough trials, in the multiply-adds of BLAS: for their
# time in Python, and for each entry of a pass.
_ROUGH_OVERHEAD = 2e8
_ROUGH_ENTRY = 500
# The bias in a gradient is a few units however many levels there are, so it can swamp the gradient
# of a hyperparameter with fewer informed coefficients than this. The exact search moves those.
_LEAST_INFORMED = 50
_MOST_ROUGH_STEPS = 20
_FINER = 6  # than the ordinary search, which should stop at once
# The curvature's relative error is about the bias over the information in a hyperparameter, and a
# thirtieth of the bias in sds in a held coefficient. These limits on them are in units of tol.
_SMALL_BIAS = 1
_SMALL_BIAS_IN_SWEEPS = 10  # whose differences are no better than that
_SMALL_HELD_BIAS = 60


def _pays(objective: Regression, pattern: Pattern) -> bool:
    """Whether the rough evidence is near enough, and the core costly enough, to save time."""
    family = objective.likelihood.family
    if not (objective.levels and objective.hyperparameters and objective.rows.in_memory):
        return False
    if family.predictors > 1 or not family.convex or objective.terms.spiked:
        return False
    pairs = max(len(objective.hyperparameters) // 2, 1)  # with more, it spares more exact trials
    return pairs * core_cost(pattern.core) > _ROUGH_OVERHEAD + _ROUGH_ENTRY * objective.rows.work


class _Corrected:
    """The rough evidence, plus the linear term that gives it an exact trial's gradient."""

    def __init__(self, rough: EvidenceByPasses, trial: Trial, exact: Trial) -> None:
        self._rough = rough
        self._bias = exact.gradient - trial.gradient
        self._origin = exact.x
        self.precondition = rough.precondition
        self.report = rough.report

    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        trial = self._rough.evaluate(x, near, accuracy)
        value = trial.value + float(self._bias @ (x - self._origin))
        return trial._replace(value=value, gradient=trial.gradient + self._bias)


class Steered(EvidenceByPasses):
    """The exact evidence, but for its first trial, its probe, its differences and any emulator."""

    solver: SparingSolver
    _latest: Trial | None = None  # of the rough evidence; None if that failed

    @cached
    def _rough(self) -> EvidenceByPasses:
        rough = EvidenceByPasses(
            self.objective, self.solver.decoupled, self.function, self.settings
        )
        rough.continuation = self.continuation.rougher()
        return rough

    def _limits(self, first: Trial, tol: float, accuracy: float) -> Limits:
        """Hyperparameters that few coefficients inform are pinned where they are."""
        values = self.hyperparameters_in(first.x)
        found = first.state.scoring
        # A correlation has no informed count, but near zero its information is about as large.
        free = np.where(self.table.is_scale, found.informed, found.information) >= _LEAST_INFORMED
        unbounded = np.full(len(self.held), np.inf)
        low = np.concatenate([-unbounded, np.where(free, self.table.low, values)])
        high = np.concatenate([unbounded, np.where(free, self.table.high, values)])
        return Limits(low, high, tol / _FINER, accuracy, _MOST_ROUGH_STEPS)

    def _steered_first(self) -> Trial:
        start = self._rough.first()
        _, tol, accuracy = fineness(self, start)
        limits = self._limits(start, tol, accuracy)
        top = self._latest = ascend(self._rough, start, limits)[0]
        exact = self._evaluate(top.x, top, accuracy)
        distance = (abs(self._rough.precondition(top, exact.gradient)) * exact.sds_per_unit).max()
        if 2 * distance <= tol or (limits.low == limits.high).any():
            return exact
        corrected = _Corrected(self._rough, top, exact)
        top = ascend(corrected, top._replace(gradient=exact.gradient), limits)[0]
        return self._evaluate(top.x, top, accuracy)

    def first(self) -> Trial:
        """The exact trial at the rough mode. If there is none, the usual start names the cause."""
        with suppress(FitError):
            return self._steered_first()
        self._latest = None
        return super().first()

    def probe(self, x: Array, best: Trial) -> Trial:
        """By the rough evidence."""
        if self._latest is None:
            return super().probe(x, best)
        return self._rough.probe(x, self._latest)

    def rough_at(self, top: Trial) -> tuple[EvidenceByPasses, Trial] | None:
        """None if the rough evidence fails."""
        if self._latest is None:
            return None
        trial = self._rough.evaluate(top.x, self._latest, self.settings.tol)
        return (self._rough, trial) if np.isfinite(trial.value) else None

    def displaced(self, x: Array, best: Trial, accuracy: float) -> tuple[Trial, Trial]:
        """By the rough evidence, unless its bias would show in the curvature."""
        if (origin := self._latest) is None:
            return super().displaced(x, best, accuracy)
        if (origin.x != best.x).any():
            origin = self._latest = self._rough.evaluate(best.x, origin, accuracy)

        first = len(self.held)
        bias = abs(best.gradient - origin.gradient) / self.settings.tol
        if (x[first:] == best.x[first:]).all():
            small = bias[:first] <= _SMALL_HELD_BIAS * best.sds_per_unit[:first]
        else:
            limit = _SMALL_BIAS_IN_SWEEPS if self.search.by_sweeps else _SMALL_BIAS
            small = bias[first:] <= limit * (1 + best.state.scoring.information)
        if small.all() and np.isfinite(origin.value):
            return origin, self._rough.evaluate(x, origin, accuracy)
        return super().displaced(x, best, accuracy)


class _SteeredMarginal(Steered, MarginalEvidence):
    """The same with the fixed effects held."""

    @cached
    def _rough(self) -> MarginalEvidence:
        return MarginalEvidence(self.objective, self.solver.decoupled, self.settings, self.held)

    @cached
    def _joint_mode(self) -> Fit:
        with suppress(FitError):
            return self._rough._joint_mode
        return super()._joint_mode


def steered_evidence(
    objective: Regression, solver: Solver, method: Method, settings: Settings
) -> Steered | None:
    """None unless steering is predicted to pay."""
    if settings.draws is not None or not isinstance(solver, SparseSolver):
        return None
    if not _pays(objective, solver.pattern):
        return None
    sparing = SparingSolver(solver.pattern)
    if method is laplace and len(held := held_effects(objective)):
        return _SteeredMarginal(objective, sparing, settings, held)
    return Steered(objective, sparing, method, settings)
