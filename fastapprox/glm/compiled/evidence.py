"""The evidence by kernels: each trial is one call for each part of the rows.

On few rows Python would take most of a trial's time, so there Laplace's whole search is one call.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastapprox._errors import FitError
from fastapprox._later import Later, unread
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.compiled.forms import form_of
from fastapprox.glm.compiled.layout import Layout
from fastapprox.glm.compiled.plain import swept
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.hierarchy.evidence import NONE_HELD, Evidence, held_effects
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.engine import entries
from fastapprox.kernels.engine.evidence import (
    START_TOL,
    Part,
    Result,
    Shared,
    State,
    preconditioned,
)
from fastapprox.kernels.engine.factor import Blocks
from fastapprox.kernels.engine.laplace import Plan, Sites
from fastapprox.kernels.engine.terms import Sums
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import MOST_LOWERINGS
from fastapprox.kernels.hyper.peak import Peak
from fastapprox.kernels.linalg import cholesky
from fastapprox.kernels.runtime.threads import run
from fastapprox.priors.prior import GaussianPrior

_MOST_IN_ONE_CALL = 16_000  # rows, and iterations: a kernel shows no progress and ignores Ctrl-C
_NO_RESPONSES = np.empty((2, 0))


def _log_constant(prior: GaussianPrior, rest: float) -> float:
    return len(prior.mean) * LOG_2PI / 2 - prior.constant + rest


def _flat_sites(part: Part, w: Array) -> Sites:
    """A start that knows nothing of the rows."""
    zeros = np.zeros(len(part.design.levels))
    return Sites(w, zeros, zeros, zeros)


def _joint_mode(part: Part, values: Array, start: Array) -> Sites | None:
    """The mode with nothing held; None under separation or collinearity."""
    free = part._replace(plan=part.plan._replace(held=0, restricted=False))
    result = entries.by_laplace(free, values, _flat_sites(part, start), START_TOL)
    return result.sites if math.isfinite(result.sums.log_evidence) else None


class CompiledEvidence(Evidence):
    """Where the kernels fail, it raises `FitError` without a diagnosis."""

    def __init__(
        self, objective: Regression, structure: Structure, method: str, settings: Settings
    ) -> None:
        quadratic = objective.likelihood.family.quadratic
        at_mode = method == "laplace" and not quadratic
        super().__init__(
            objective, method, settings, held_effects(objective) if at_mode else NONE_HELD
        )
        # With nothing else to learn, a flat prior on the dispersion asks for maximum likelihood.
        joint = at_mode and not objective.terms.hyperparameters and not self.has_hyperprior
        self.maximises_jointly |= joint
        dispersed = objective.likelihood.dispersion is not None
        plan = Plan(len(self.held), self.restricted, joint, quadratic, dispersed)
        self._whole = Layout.whole(objective, structure, plan)
        self._layout = self._whole.divided()
        merged = objective.likelihood.merged if dispersed else _NO_RESPONSES
        assert merged is not None
        levels = objective.levels if len(self.held) else 0
        self._shared = Shared(self.search, merged[0], merged[1], levels)
        self._latest: tuple[Trial, Solved] | None = None

    @property
    def is_small(self) -> bool:
        """Whether `peak_in_one_call` serves."""
        part, *others = self._layout.parts
        size = max(len(part.design.levels), self.search.most)
        return self.method == "laplace" and not others and size < _MOST_IN_ONE_CALL

    def _note_constant(self, log_constant: float) -> None:
        """From the kernels' for the first guesses, whose prior the objective has in full."""
        if not self.objective.proper:  # then there is no evidence to report
            return
        likelihood = self.objective.likelihood
        rest = -log_constant if likelihood.dispersion else -log_constant - likelihood.constant
        self.constant = Later(_log_constant, unread(self.objective, "prior"), rest)

    def peak_in_one_call(self) -> tuple[Peak, Trial]:
        """What `find_peak` gives, from the same search as compiled."""
        (part,) = self._layout.parts
        (positions,) = self._layout.positions
        start = self.settings.start_or(self.objective.start)[positions]
        distances = np.zeros(1 + (1 + MOST_LOWERINGS) * self.search.most)
        peak, top, log_constant = entries.laplace_peak(part, self._shared, start, distances)
        if math.isfinite(peak.value):
            for distance in distances[1 : 1 + int(distances[0])].tolist():
                self.settings.report(distance)
        self._note_constant(log_constant)
        order = positions.argsort()
        peak = peak._replace(mean=peak.mean[order], mean_rates=peak.mean_rates.take(order, 1))
        scoring, covariance, result = top.state
        return peak, top._replace(state=State(scoring, covariance, [result]))

    def _start(self) -> tuple[Array, list[Sites]]:
        """The joint mode, and each part's sites there."""
        parts = self._layout.parts
        positions = self._layout.positions
        start = self.settings.start_or(self.objective.start).copy()
        # The first part is tried before all the rows: what is neither separated nor collinear in it
        # is not so in them.
        for layout in [self._layout, self._whole] if len(parts) > 1 else [self._whole]:
            if mode := _joint_mode(layout.parts[0], self.table.start, start[layout.positions[0]]):
                start[layout.positions[0]] = mode.w
                if len(parts) == 1:
                    return start, [mode]
                return start, list(map(_flat_sites, parts, (start[at] for at in positions)))
        raise FitError("The kernels found no mode.")

    def first(self) -> Trial:
        """The trial at the joint mode, for the hyperparameters' first guesses."""
        start, sites = self._start()
        x = np.concatenate([start[self.held], self.table.start])
        results, sums = self._fit(x, sites, START_TOL)
        self._note_constant(sums.log_constant)
        return self._succeeded(self._trial(x, results, sums, math.inf))

    def _fit(self, x: Array, near: Sequence[Sites], tol: float) -> tuple[Sequence[Result], Sums]:
        parts = self._layout.parts
        if self.method != "laplace":
            results = [swept(parts[0], x, near[0], tol, self.method)[0]]
        else:
            results = run(
                lambda k: entries.by_laplace(parts[k], x, near[k], tol), range(len(parts))
            )
        if len(results) == 1:
            return results, results[0].sums
        by_field = zip(*(result.sums for result in results), strict=True)
        return results, Sums._make(map(sum, by_field))

    def _trial(self, x: Array, results: Sequence[Result], sums: Sums, accuracy: float) -> Trial:
        link = self._layout.parts[0].link
        value, gradient, sds_per_unit, scoring, covariance = entries.judge(
            self._shared, link, x, sums
        )
        error = self.value_error(accuracy)
        state = State(scoring, covariance, results)
        return Trial(x, value, error, accuracy, gradient, sds_per_unit, state)

    @staticmethod
    def _succeeded(trial: Trial) -> Trial:
        if not math.isfinite(trial.value):
            raise FitError("The kernels found no fit.")
        return trial

    def _from(self, x: Array, near: Trial, tol: float, accuracy: float) -> Trial:
        x = np.ascontiguousarray(x)
        sites = [result.sites for result in near.state.result]
        return self._trial(x, *self._fit(x, sites, tol), accuracy)

    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """See `ascent.Function`."""
        return self._from(x, near, self.fit_tolerance(near, accuracy), accuracy)

    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """The sites of ``near`` are a better start than the guess."""
        return self._succeeded(self._from(x, near, tol, 0.0))

    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """Newton's step in the held coefficients, and Fisher's in the hyperparameters."""
        return preconditioned(trial, gradient)

    def mean(self, trial: Trial) -> Array:
        """That of a trial's fit."""
        return self._layout.gathered([result.sites.w for result in trial.state.result])

    def _solved(self, results: Sequence[Result]) -> Solved:
        layout = self._layout

        def blocks_of(k: int) -> Blocks:
            return entries.precision(layout.parts[k].design, results[k].prior, results[k].sites.tau)

        def row_sites() -> Array:
            out = np.empty((self.objective.rows.n, 2))
            for rows, result in zip(layout.rows, results, strict=True):
                out[rows] = np.column_stack([result.sites.tau, result.sites.slope])
            return out

        blocks, *others = run(blocks_of, range(len(results)))
        if others:
            panels, cores = zip(blocks, *others, strict=True)
            blocks = Blocks(np.concatenate(panels, 2), np.sum(cores, 0))
        form = form_of(blocks, layout.structure, self.objective.rows.shift)
        mean = layout.gathered([result.sites.w for result in results])
        skew = layout.gathered([result.shift for result in results]) if len(self.held) else None
        return Solved(Fit(mean, form, math.nan, True, level_skew=skew), Warm(None, row_sites))

    def solved(self, trial: Trial) -> Solved:
        """A trial's fit, in the regression's own order of rows and coefficients."""
        if not (self._latest and self._latest[0] is trial):
            self._latest = trial, self._solved(trial.state.result)
        return self._latest[1]

    def converged(self, trial: Trial) -> bool:
        """A fit that did not has no value."""
        return True

    def inclusion(self, trial: Trial) -> None:
        """No coefficient can be zero."""

    def covariance_times(self, trial: Trial, vector: Array) -> Array:
        """The covariance of `solved` times a vector."""
        if len(self.held) and not self.restricted:  # the kernels' factor lacks the held ones
            return super().covariance_times(trial, vector)
        product = entries.solve(trial.state.result[0].factor, vector[self._layout.positions[0]])
        return self._layout.gathered([product])

    def covariance(self, trial: Trial, positions: Array) -> Array:
        """Its block for some of the fixed effects, which are the held ones if there are any."""
        if len(self.held):
            return trial.state.held_covariance
        places = self._layout.structure.core.argsort()[positions]
        return trial.state.result[0].factor.core[places[:, None], places]

    def held_directions(self, trial: Trial) -> Array:
        """All of them."""
        return cholesky(trial.state.held_covariance).T
