"""The evidence by kernels: each trial is one call for each part of the rows."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.compiled.forms import form_of
from fastapprox.glm.compiled.layout import Layout, Structure
from fastapprox.glm.compiled.plain import swept
from fastapprox.glm.hierarchy.evidence import NONE_HELD, Evidence, held_effects
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Warm
from fastapprox.inference.model import Fit, LevelSkew
from fastapprox.inference.settings import Settings
from fastapprox.kernels.engine import entries
from fastapprox.kernels.engine.entries import Part, Result
from fastapprox.kernels.engine.factor import Blocks
from fastapprox.kernels.engine.laplace import Plan, Sites
from fastapprox.kernels.engine.terms import Sums
from fastapprox.kernels.hyper.scoring import (
    Score,
    Scoring,
    dispersion_information,
    scored_step,
    scoring,
)
from fastapprox.kernels.linalg import inverse_cholesky
from fastapprox.kernels.runtime.threads import run
from fastapprox.optimize.ascent import Trial

_START_TOL = 0.03


class _State(NamedTuple):
    """What a trial leaves: a result for each part, and R with the held covariance Rᵀ R."""

    scoring: Scoring
    results: Sequence[Result]
    held_root: Array
    solved: Callable[[], Solved]


def _flat_sites(part: Part, w: Array) -> Sites:
    """A start that knows nothing of the rows."""
    zeros = np.zeros(len(part.design.levels))
    return Sites(w, zeros, zeros, zeros)


def _joint_mode(part: Part, values: Array, start: Array) -> Sites | None:
    """The mode with nothing held; None under separation or collinearity."""
    free = part._replace(plan=part.plan._replace(held=0, restricted=False))
    result = entries.by_laplace(free, values, _flat_sites(part, start), _START_TOL)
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
        joint = at_mode and not objective.terms.hyperparameters and not self.table.density.any()
        self.maximises_jointly |= joint
        dispersed = objective.likelihood.dispersion is not None
        plan = Plan(len(self.held), self.restricted, joint, quadratic, dispersed)
        self._whole = Layout.whole(objective, structure, plan)
        self._layout = self._whole.divided()
        self._constant = math.nan  # what the kernels leave out of the log evidence

    def _start(self) -> tuple[Array, list[Sites]]:
        """The joint mode, and each part's sites there."""
        parts = self._layout.parts
        positions = self._layout.positions
        start = self.settings.start_or(self.objective.start).copy()
        # What is neither separated nor collinear in one part is not so in all of them.
        for layout in dict.fromkeys([self._layout, self._whole]):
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
        results, sums = self._fit(x, sites, _START_TOL)
        # The objective's prior is that for these hyperparameters, and has the constant in full.
        self._constant = self.objective.dim * LOG_2PI / 2 - self.objective.prior.constant
        self._constant -= sums.log_constant
        return self._succeeded(self._trial(x, results, sums, 0.1))._replace(accuracy=math.inf)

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
        likelihood = self.objective.likelihood
        values = self.hyperparameters_in(x)
        value = sums.log_evidence + sums.log_constant + self._constant
        gradient = sums.gradient
        information = sums.information
        if likelihood.dispersion:
            constant, slope, _ = likelihood.constant_at(values[-1])
            value -= constant
            gradient[-1] -= slope
            information[-1] = dispersion_information(information[-1], gradient[-1])
        else:
            value -= likelihood.constant
        score = Score(gradient, information, np.ones(len(values)), sums.informed, sums.coupling)
        found = scoring(self.table, values, score, self.objective.levels if len(self.held) else 0)

        root = sums.held_precision
        try:
            root = inverse_cholesky(root) if len(root) else root
        except np.linalg.LinAlgError:
            value = math.nan
        state = _State(found, results, root, cache(lambda: self._solved(results, value)))
        return Trial(
            x,
            value + found.log_prior,
            self.value_error(accuracy),
            accuracy,
            np.concatenate([sums.held_gradient, found.gradient]),
            np.concatenate([np.vecdot(root.T, root.T) ** -0.5, found.leverage]),
            state,
        )

    @staticmethod
    def _succeeded(trial: Trial) -> Trial:
        if not math.isfinite(trial.value):
            raise FitError("The kernels found no fit.")
        return trial

    def _from(self, x: Array, near: Trial, tol: float, accuracy: float) -> Trial:
        x = np.ascontiguousarray(x)
        sites = [result.sites for result in near.state.results]
        return self._trial(x, *self._fit(x, sites, tol), accuracy)

    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """See `ascent.Function`."""
        return self._from(x, near, self.fit_tolerance(near, accuracy), accuracy)

    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """The sites of ``near`` are a better start than the guess."""
        return self._succeeded(self._from(x, near, tol, 0.0))

    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """Newton's step in the held coefficients, and Fisher's in the hyperparameters."""
        root = trial.state.held_root
        step = scored_step(trial.state.scoring, gradient[len(root) :])
        if not len(root):
            return step
        return np.concatenate([root.dot(gradient[: len(root)]).dot(root), step])

    def mean(self, trial: Trial) -> Array:
        """That of a trial's fit."""
        return self._layout.gathered([result.sites.w for result in trial.state.results])

    def _solved(self, results: Sequence[Result], log_evidence: float) -> Solved:
        layout = self._layout

        def blocks_of(k: int) -> Blocks:
            return entries.precision(layout.parts[k].design, results[k].prior, results[k].sites.tau)

        def row_sites() -> Array:
            out = np.empty((self.objective.rows.n, 2))
            for rows, result in zip(layout.rows, results, strict=True):
                out[rows] = np.column_stack([result.sites.tau, result.sites.slope])
            return out

        panels, cores = zip(*run(blocks_of, range(len(results))), strict=True)
        blocks = Blocks(np.concatenate(panels, 2), np.sum(cores, 0))
        form = form_of(blocks, layout.leading, layout.core, self.objective.rows.shift)
        mean = layout.gathered([result.sites.w for result in results])
        skew = None
        if len(self.held):
            shift = layout.gathered([result.shift for result in results])
            summed = sum(result.sums.summed_variance for result in results)
            skew = LevelSkew(shift, summed / self.objective.rows.n)
        return Solved(Fit(mean, form, log_evidence, True, level_skew=skew), Warm(None, row_sites))

    def solved(self, trial: Trial) -> Solved:
        """A trial's fit, in the regression's own order of rows and coefficients."""
        return trial.state.solved()

    def converged(self, trial: Trial) -> bool:
        """A fit that did not has no value."""
        return True

    def inclusion(self, trial: Trial) -> None:
        """No coefficient can be zero."""

    def covariance_times(self, trial: Trial, vector: Array) -> Array:
        """The covariance of `solved` times a vector."""
        if len(self.held) and not self.restricted:  # the kernels' factor lacks the held ones
            return super().covariance_times(trial, vector)
        product = entries.solve(trial.state.results[0].factor, vector[self._layout.positions[0]])
        return self._layout.gathered([product])

    def covariance(self, trial: Trial, positions: Array) -> Array:
        """Its block for some of the fixed effects, which are the held ones if there are any."""
        if len(self.held):
            return trial.state.held_root.T @ trial.state.held_root
        places = self._layout.core.argsort()[positions]
        return trial.state.results[0].factor.core[places[:, None], places]

    def held_directions(self, trial: Trial) -> Array:
        """All of them."""
        return np.linalg.cholesky(trial.state.held_root.T @ trial.state.held_root)
