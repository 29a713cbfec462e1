"""The evidence by kernels: each trial is one call for each part of the rows.

On few rows Python would take most of a trial's time, so there Laplace's whole search is one call.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._errors import FitError
from fastapprox._later import Later, unread
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.eliminated import Eliminated
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.glm.compiled.layout import Layout
from fastapprox.glm.compiled.plain import swept
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.hierarchy.evidence import NONE_HELD, Evidence, held_effects
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.engine import blocked, entries
from fastapprox.kernels.engine.evidence import (
    JOINT_TOL,
    START_TOL,
    Part,
    Result,
    Shared,
    State,
    preconditioned,
)
from fastapprox.kernels.engine.factor import Blocks
from fastapprox.kernels.engine.laplace import Plan, Sites, point_alone
from fastapprox.kernels.engine.terms import Sums
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import MOST_ASCENTS, Mode
from fastapprox.kernels.hyper.peak import Peak, Rates, differences
from fastapprox.kernels.linalg import cholesky, inverse_cholesky
from fastapprox.kernels.link import NOWHERE
from fastapprox.kernels.runtime.threads import run
from fastapprox.priors.prior import GaussianPrior

_MOST_IN_ONE_CALL = 16_000  # rows, and iterations: a kernel shows no progress and ignores Ctrl-C
_NO_RESPONSES = np.empty((2, 0))


def _log_constant(prior: GaussianPrior, rest: float) -> float:
    return len(prior.mean) * LOG_2PI / 2 - prior.constant + rest


def _joint_mode(layout: Layout, values: Array, start: Array) -> Array | None:
    """The start, with the first part at its mode; None under separation or collinearity."""
    part = layout.parts[0]
    positions = layout.positions[0]
    free = part._replace(plan=part.plan._replace(held=0, restricted=False))
    result = entries.by_laplace(free, values, point_alone(start[positions]), JOINT_TOL)
    if not math.isfinite(result.sums.log_evidence):
        return None
    start = start.copy()
    start[positions] = result.sites.w
    return start


def _added(sums: Sequence[Sums]) -> Sums:
    return sums[0] if len(sums) == 1 else Sums._make(map(sum, zip(*sums, strict=True)))


def _restricted(parts: Sequence[Part], x: Array, results: Sequence[Result], sums: Sums) -> Sums:
    """From the parts' added ``sums``, to those with the held coefficients integrated out."""
    try:
        root = inverse_cholesky(sums.held_precision.copy())
    except np.linalg.LinAlgError:
        return sums._replace(log_evidence=math.nan)
    core = root.T @ root
    own = run(lambda k: entries.restricted(parts[k], x, results[k], core), range(len(parts)))
    log_evidence = sums.log_evidence + float(np.log(root.diagonal()).sum())
    return _added(own)._replace(log_evidence=log_evidence)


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
        self._layout = Layout.of(objective, structure, plan)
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
        """From the kernels' for the hyperparameters at `start`, and the whole prior there."""
        likelihood = self.objective.likelihood
        rest = -log_constant if likelihood.dispersion else -log_constant - likelihood.constant
        prior = unread(self.objective, "prior")
        if self.objective.terms.hyperparameters:
            prior = Later(self.objective.terms.at, self.start)
        self.constant = Later(_log_constant, prior, rest)

    def peak_in_one_call(self) -> tuple[Peak, Trial]:
        """What `find_peak` gives, from the same search as compiled."""
        (part,) = self._layout.parts
        (positions,) = self._layout.positions
        start = self.settings.start_or(self.objective.start)[positions]
        distances = np.zeros(1 + MOST_ASCENTS * self.search.most)
        peak, top, log_constant = entries.laplace_peak(part, self._shared, start, distances)
        if math.isfinite(peak.value):
            for distance in distances[1 : 1 + int(distances[0])].tolist():
                self.settings.report(distance)
        self._note_constant(log_constant)
        order = positions.argsort()
        peak = peak._replace(
            mean=peak.mean[order],
            conditional_mean=peak.conditional_mean[order],
            mean_rates=peak.mean_rates.take(order, 1),
        )
        scoring, covariance, result = top.state
        return peak, top._replace(state=State(scoring, covariance, [result]))

    def _start(self) -> Array:
        """The joint mode, of the first part if that has one.

        What is neither separated nor collinear in a part is not so in all the rows.
        """
        layout = self._layout
        start = self.settings.start_or(self.objective.start)
        mode = _joint_mode(layout, self.start, start)
        if mode is None and len(layout.parts) > 1:
            whole = Layout.whole(self.objective, layout.structure, layout.parts[0].plan)
            mode = _joint_mode(whole, self.start, start)
        if mode is None:
            raise FitError("The kernels found no mode.")
        return mode

    def first(self) -> Trial:
        """The trial at the joint mode, for the hyperparameters at `start`."""
        start = self._start()
        x = np.concatenate([start[self.held], self.start])
        points = [start[positions] for positions in self._layout.positions]
        sites: Sequence[Any]
        if self.method == "laplace":
            sites = [point_alone(w) for w in points]
        else:
            sites = [Sites(w, NOWHERE, NOWHERE, NOWHERE) for w in points]
        results, sums = self._fit(x, sites, START_TOL)
        self._note_constant(sums.log_constant)
        return self._succeeded(self._trial(x, results, sums, math.inf))

    def _fit(self, x: Array, near: Sequence[Any], tol: float) -> tuple[Sequence[Result], Sums]:
        parts = self._layout.parts
        if self.method != "laplace":
            results = [swept(parts[0], x, near[0], tol, self.method)[0]]
        else:
            results = run(
                lambda k: entries.by_laplace(parts[k], x, near[k], tol), range(len(parts))
            )
        sums = _added([result.sums for result in results])
        if self.restricted and not parts[0].plan.restricted:
            sums = _restricted(parts, x, results, sums)
        return results, sums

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

    def probe(self, x: Array, best: Trial) -> Trial:
        """By Laplace's method, since sweeps converge slowly under a wide prior."""
        if self.method == "laplace":
            return super().probe(x, best)
        (part,) = self._layout.parts
        start = point_alone(best.state.result[0].sites.w)
        result = entries.by_laplace(part, x, start, START_TOL)
        return self._trial(x, [result], result.sums, math.inf)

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
            sites = results[k].sites
            if self.method == "laplace":
                return entries.precision(sites.gram, results[k].prior)
            return entries.precision(
                entries.gram(layout.parts[k].design, sites.tau), results[k].prior
            )

        def row_sites() -> Array:
            return np.column_stack([results[0].sites.tau, results[0].sites.slope])

        blocks, *others = run(blocks_of, range(len(results)))
        if others:
            panels, cores = zip(blocks, *others, strict=True)
            blocks = Blocks(np.concatenate(panels, 2), np.sum(cores, 0))
        form: Form
        if layout.structure.is_dense:
            form = Dense.from_precision(blocked.as_matrix(blocks, layout.structure.order))
        else:
            form = Eliminated(blocks, layout.structure.order, self.objective.rows.shift)
        mean = layout.gathered([result.sites.w for result in results])
        skew = layout.gathered([result.shift for result in results]) if len(self.held) else None
        warm = Warm(None) if self.method == "laplace" else Warm(None, row_sites)
        return Solved(Fit(mean, form, math.nan, True, level_skew=skew), warm)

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

    @property
    def _has_whole_factor(self) -> bool:
        """Whether the kernels' factor is over all coefficients, and not just the free ones."""
        plan = self._layout.parts[0].plan
        return plan.restricted or not plan.held

    def covariance_times(self, trial: Trial, vector: Array) -> Array:
        """The covariance of `solved` times a vector."""
        if not self._has_whole_factor:
            return super().covariance_times(trial, vector)
        factor = trial.state.result[0].factor
        return blocked.solved(factor, self._layout.positions[0], vector[:, None].copy())[:, 0]

    def row_variances(self, trial: Trial) -> Array:
        """Sweeps have one part, whose rows are in their own order."""
        return entries.row_variances(self._layout.parts[0].design, trial.state.result[0])

    def covariance(self, trial: Trial, positions: Array) -> Array:
        """Its block at these positions, which begin with any held coefficients."""
        if len(positions) == len(self.held):
            return trial.state.held_covariance
        if not self._has_whole_factor:
            return super().covariance(trial, positions)
        return blocked.covariance_among(trial.state.result[0].factor, self._places[positions])

    @cached
    def _places(self) -> Array:
        """Where each of the regression's coefficients lies among the kernels'."""
        return self._layout.structure.order.argsort()

    def held_directions(self, trial: Trial) -> Array:
        """All of them."""
        return cholesky(trial.state.held_covariance).T

    def rates(self, mode: Mode, directions: Array) -> Rates:
        """Only the hyperparameters' directions take a trial."""
        count = len(self.held)
        if not count:
            return super().rates(mode, directions)
        parts = self._layout.parts
        best = mode.trial
        held = directions[:count, :count].copy()
        mean_rates = np.empty((count, self.objective.dim))

        def excess_of(k: int) -> Array:
            excess, own_rates = entries.curvature(parts[k], best.x, best.state.result[k], held)
            mean_rates[:, self._layout.positions[k]] = own_rates
            return excess

        excess = np.sum(run(excess_of, range(len(parts))), 0)
        return differences(self, mode, directions, excess, mean_rates)
