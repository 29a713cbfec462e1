"""The evidence of a regression in memory, as the search in `kernels.hyper` asks for it."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.curvature import held_curvature
from fastapprox.kernels.engine.design import Design, Prior, linear_predictors
from fastapprox.kernels.engine.factor import Factor, covariance, row_variances
from fastapprox.kernels.engine.laplace import (
    MOST_STEPS,
    WITH_DISPERSION,
    Fitted,
    Parabola,
    Plan,
    coefficient_mode,
    dispersion_score,
    laplace,
    point_alone,
    row_terms,
)
from fastapprox.kernels.engine.terms import Sums, Terms, prior_at, sums_of
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import Mode, Search, fit_tolerance, value_error
from fastapprox.kernels.hyper.peak import Rates, differences
from fastapprox.kernels.hyper.scoring import (
    Score,
    Scoring,
    dispersion_information,
    scored_step,
    with_hyperprior,
)
from fastapprox.kernels.link import OWN, constant_terms
from fastapprox.kernels.runtime.boxes import boxed, unboxed
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import (
    cholesky,
    dot,
    inverse,
    joined,
    matrix_times,
    sum_of_logs,
)

START_TOL = 0.03  # of the fit at the hyperparameters' first guesses
# Of the joint mode, whose search must fail under separation. A probit's steps then shrink as 1 / η,
# and would pass for converged at a looser one.
JOINT_TOL = 0.003


class Part(NamedTuple):
    """Rows, their family's `link.Link.handle`, and the prior of their coefficients.

    Large data are divided into parts that share no level, and whose `Sums` therefore add up.
    """

    design: Design
    link: Array
    terms: Terms
    plan: Plan


class Result(NamedTuple):
    """A part's fit, as in `Fitted`, and the prior that it had.

    ``sites`` is a `Parabola` after Laplace's method, and `Sites` after VI or EP.
    """

    sums: Sums
    sites: Any
    shift: Array
    prior: Prior
    factor: Factor


class Shared(NamedTuple):
    """What the evidence has besides its parts' sums.

    Attributes
    ----------
    search : Search
    responses, frequencies : ndarray
        If a dispersion is learned, a few responses that give the loss's constant. Else empty.
    levels : int
        As in `with_hyperprior`.
    """

    search: Search
    responses: Array
    frequencies: Array
    levels: int


class State(NamedTuple):
    """What a trial leaves.

    Attributes
    ----------
    scoring : Scoring
    held_covariance : ndarray
        That of the held coefficients, with the others following them.
    result : Result
        Python has a list here, with one for each part.
    """

    scoring: Scoring
    held_covariance: Array
    result: Any


@routine
def link_at(link: Array, dispersed: bool, values: Array) -> Array:
    """The family's handle, with the dispersion that these hyperparameters have."""
    link = link.copy()
    if dispersed:
        link[OWN] = values[-1]
    return link


@routine
def fit_by_laplace(part: Part, x: Array, near: Parabola, tol: float) -> Result:
    """For ``x``, which has the values of the held coefficients and then the hyperparameters."""
    held = part.plan.held
    values = x[held:]
    prior, log_constant = prior_at(part.design, part.terms, values)
    link = link_at(part.link, part.plan.dispersed, values)
    fitted = boxed(laplace(part.design, boxed(prior), link, part.plan, near, x[:held], tol))
    sums = sums_of(part.design, part.terms, values, fitted, log_constant)
    return Result(sums, unboxed(fitted.sites), fitted.shift, prior, unboxed(fitted.factor))


@routine
def restricted_sums(part: Part, x: Array, result: Result, core: Array) -> Sums:
    """REML's sums for a fit that held the whole core, given the core's covariance ``core``.

    That covariance depends on all parts, so `laplace` cannot give these sums for one part of
    several. The log evidence still lacks the core's determinant.
    """
    design = part.design
    values = x[part.plan.held :]
    factor = Factor(result.factor.panel, core, result.factor.log_det)
    covariances = covariance(factor)
    dispersion = 0.0, 0.0, 0.0
    if part.plan.dispersed:
        eta = linear_predictors(design, result.sites.w)
        terms = row_terms(design, link_at(part.link, True, values), eta, WITH_DISPERSION)[1]
        variances = row_variances(design, covariances)
        dispersion = dispersion_score(design, terms, result.shift, variances, 0.5)
    sums = result.sums
    fitted = Fitted(
        unboxed(result.sites),
        sums.log_evidence,
        factor,
        covariances,
        result.shift,
        sums.held_gradient,
        sums.held_precision,
        dispersion,
    )
    return sums_of(design, part.terms, values, boxed(fitted), sums.log_constant)


@routine
def curvature_at(part: Part, x: Array, result: Result, directions: Array) -> tuple[Array, Array]:
    """`held_curvature`, for the ``result`` of `fit_by_laplace` at ``x``."""
    link = link_at(part.link, part.plan.dispersed, x)
    return held_curvature(part.design, result.prior, link, result.sites, result.shift, directions)


@routine
def judged(
    shared: Shared, link: Array, x: Array, sums: Sums
) -> tuple[float, Array, Array, Scoring, Array]:
    """Add the likelihood's constant and the hyperprior to the ``sums`` of all parts at ``x``.

    Returns a trial's value, gradient and ``sds_per_unit``, and the first two fields of its `State`.
    The value lacks a constant: that of the prior and of the likelihood at the first guesses.
    """
    held = len(shared.search.extent)
    values = x[held:]
    value = sums.log_evidence + sums.log_constant
    gradient = sums.gradient.copy()
    information = sums.information.copy()
    if len(shared.responses):
        constants = constant_terms(link_at(link, True, values), shared.responses)
        value -= dot(constants[0], shared.frequencies)
        gradient[-1] -= dot(constants[1], shared.frequencies)
        information[-1] = dispersion_information(information[-1], gradient[-1])
    ones = np.empty(len(values))
    ones.fill(1.0)
    score = boxed(Score(gradient, information, ones, sums.informed, sums.coupling))
    scoring = with_hyperprior(shared.search.table, values, score, shared.levels)

    held_covariance, pivots = inverse(sums.held_precision, held)
    if math.isnan(sum_of_logs(pivots)):
        value = math.nan
    sds_per_unit = joined(np.empty(held), scoring.sds_per_unit)
    for k in range(held):
        sds_per_unit[k] = 1 / math.sqrt(held_covariance[k, k])
    gradient = joined(sums.held_gradient, scoring.gradient)
    return value + scoring.log_prior, gradient, sds_per_unit, scoring, held_covariance


@routine
def preconditioned(trial: Trial, gradient: Array) -> Array:
    """Newton's step in the held coefficients, and Fisher's in the hyperparameters."""
    held_covariance = trial.state.held_covariance
    step = scored_step(trial.state.scoring, gradient[len(held_covariance) :])
    return joined(matrix_times(held_covariance, gradient), step)


class LaplaceEvidence(NamedTuple):
    """Laplace's evidence on one part. `glm.hierarchy.evidence.Evidence` describes its methods.

    Attributes
    ----------
    part : Part
    shared : Shared
    search : Search
        That of ``shared``.
    start : ndarray
        Of the coefficients.
    distances : ndarray
        Receives each iteration's distance from the maximum. Its first entry counts them.
    smooth : bool
        Whether the gradient is exact enough to be differenced.
    """

    part: Part
    shared: Shared
    search: Search
    start: Array
    distances: Array
    smooth: bool

    @routine
    def trial_at(self, x: Array, near: Parabola, tol: float, accuracy: float) -> Trial:
        """From a fit whose start is predicted from ``near``, the parabola of an earlier fit."""
        result = fit_by_laplace(self.part, x, near, tol)
        value, gradient, sds_per_unit, scoring, held_covariance = judged(
            self.shared, self.part.link, x, boxed(result.sums)
        )
        error = value_error(accuracy, self.search.tol)
        state = State(scoring, held_covariance, result)
        return boxed(Trial(x, value, error, accuracy, gradient, sds_per_unit, state))

    @routine
    def first(self) -> Trial:
        """At the joint mode. Under separation or collinearity there is none, and so no value."""
        part = self.part
        values = self.search.table.start
        if not part.plan.held:  # the fit itself then finds that mode
            return self.trial_at(values, boxed(point_alone(self.start)), START_TOL, math.inf)
        prior = boxed(prior_at(part.design, part.terms, values)[0])
        link = link_at(part.link, part.plan.dispersed, values)
        plan = boxed(Plan(0, False, False, part.plan.quadratic, False))  # nothing is held
        lengths = np.empty(MOST_STEPS)
        w, _, steps = coefficient_mode(
            part.design, prior, link, plan, self.start, JOINT_TOL, lengths
        )
        if not steps:
            w.fill(math.nan)
        x = joined(w[len(w) - part.plan.held :], values)
        return self.trial_at(x, boxed(point_alone(w)), START_TOL, math.inf)

    @routine
    def evaluate(self, x: Array, near: Trial, accuracy: float) -> Trial:
        """The trial at ``x``, from a fit that is just precise enough for this accuracy."""
        return self.trial_at(x, near.state.result.sites, fit_tolerance(near, accuracy), accuracy)

    @routine
    def probe(self, x: Array, best: Trial) -> Trial:
        """As any other trial, with the least accuracy."""
        return self.evaluate(x, best, math.inf)

    @routine
    def displaced(self, x: Array, best: Trial, accuracy: float) -> tuple[Trial, Trial]:
        """As any other trials."""
        return best, self.evaluate(x, best, accuracy)

    @routine
    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """The parabola of ``near`` gives a better start than the guess."""
        return self.trial_at(x, near.state.result.sites, tol, 0.0)

    @routine
    def precondition(self, trial: Trial, gradient: Array) -> Array:
        """See `preconditioned`."""
        return preconditioned(trial, gradient)

    @routine
    def report(self, distance: float) -> None:
        """Keep the distance for Python to report."""
        self.distances[0] += 1
        self.distances[int(self.distances[0])] = distance

    @routine
    def mean(self, trial: Trial) -> Array:
        """The mode of the coefficients, in the part's order."""
        return trial.state.result.sites.w

    @routine
    def held_directions(self, trial: Trial) -> Array:
        """One for each held coefficient: the rows of a Cholesky factor of their covariance."""
        return cholesky(trial.state.held_covariance)

    @routine
    def rates(self, mode: Mode, directions: Array) -> Rates:
        """By `held_curvature` along the held directions, and by a trial along each other one."""
        best = mode.trial
        excess = np.empty((0, 0))
        mean_rates = np.empty((0, 0))
        if self.part.plan.held:
            held = self.held_directions(best)
            excess, mean_rates = curvature_at(self.part, best.x, best.state.result, held)
        return differences(self, mode, directions, excess, mean_rates)

    @routine
    def is_noisy(self, trial: Trial) -> bool:
        """Laplace's method takes no random draws."""
        return False

    @routine
    def other_start(self, best: Trial) -> Trial:
        """Only a spike and slab has one."""
        return best

    @routine
    def correction(self, trial: Trial) -> float:
        """Laplace's evidence has none."""
        return 0.0
