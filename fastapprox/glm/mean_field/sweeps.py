"""Mean-field VI or EP, in which the prior's scales move along with the Gaussian.

One sweep is a pass for the rows' expected loss, and then

    variances  ← those that match the curvature along each coordinate
    mean       ← a Newton step, by conjugate gradients that the variances precondition
    scales     ← a step on their score, which the mean and the variances follow.

The three feed one another, so plain sweeps converge slowly. Anderson's mixing speeds them up, and
a step that lowers the ELBO is shortened. With the rows' variances left out, the same sweeps find
the mode.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.scores import Scores
from fastapprox.glm.mean_field.passes import Passes
from fastapprox.glm.mean_field.point import Field, Point
from fastapprox.glm.mean_field.prior import FieldPrior
from fastapprox.glm.mean_field.scales import informed_share, next_scales
from fastapprox.glm.objective import Regression
from fastapprox.inference.settings import Settings
from fastapprox.optimize.anderson import Anderson
from fastapprox.priors.hyperparameters import limits

_SWEEPS_ON_FEW_POINTS = 20
_MOST_POINTS = 256
_MOST_HALVINGS = 30
_RATIO_RESIDUAL = 0.01
_RATIO_PRODUCTS = 40
_MIXED_SWEEPS = 4  # older ones come from too far away to help
# Where some rows hold a rare class Y times and expect it P times, its score should move by
# log(Y / P). Newton's step is Y / P - 1, which can be hundreds. With this share c of the observed
# classes in the curvature, the step is (Y - P) / ((1 - c) P + c Y), which is below 1 / c.
_MIXING = 0.15
_STALE = 0.25  # a change in a log sd, after which the share is measured again
# The fixed points put the means about this many times the default tol from those of exact averages.
_ERROR_PER_TOL = 40.0
_ROUNDING = 1e-5  # sds in each coordinate, from products in float32


class Outcome(NamedTuple):
    """The ``field`` at which the sweeps ended, and the last ``point`` that had a pass."""

    field: Field
    point: Point
    converged: bool


@dataclass(frozen=True)
class Sweeper:
    """The sweeps for one objective. Unless they are ``averaged`` they seek the mode.

    ``residual`` is the share of its squared residual that a Newton step may leave.
    """

    objective: Regression
    passes: Passes
    averaged: bool
    residual: float = 0.1

    def _prior_at(self, values: Array) -> FieldPrior:
        return FieldPrior.of(self.objective.prior_at(values), self.passes.coordinates)

    def evaluate(self, field: Field, share: float = 1.0, near: Point | None = None) -> Point:
        """One pass over the rows. EP's sites start from those of ``near``."""
        passes = self.passes.at(field.values)
        prior = self._prior_at(field.values)
        if self.averaged:
            scores = Scores(share * field.scores.score_variances)
            last = near.rows if near else None
            rows = passes.expected(field.mean, scores, prior.precisions, last)
        else:
            rows = passes.at_mean(field.mean)
        return Point(field, passes, rows, prior, share)

    def first(self, start: Array) -> Point:
        """At these coefficients, with the variances that the curvature there gives."""
        mean = self.passes.coordinates.from_coefficients(start)
        values = np.array([each.start for each in self.objective.hyperparameters])
        passes = self.passes.at(values)
        rows = passes.at_mean(mean)
        prior = self._prior_at(values)
        scores = Scores.matching(rows.precisions + prior.precisions)
        return Point(Field(mean, scores, values), passes, rows, prior)

    def log_evidence(self, point: Point) -> float:
        """The ELBO, or else Laplace's estimate."""
        loss = point.rows.loss + point.penalty[0]
        scores = point.field.scores
        if self.averaged:
            trace = float(np.vdot(point.prior.precisions, scores.score_variances))
            loss += point.share * (trace - scores.dim) / 2
        narrowing = self.passes.coordinates.form(scores).log_det - point.prior.log_det
        if not self.averaged:
            theta = self.passes.coordinates.to_coefficients(point.field.mean)
            loss -= point.passes.likelihood.log_jacobian(theta)
        flat = int(np.count_nonzero(point.prior.given.flat))
        return (flat * LOG_2PI - narrowing) / 2 - loss - point.passes.likelihood.constant

    def log_evidence_se(self, point: Point) -> float:
        """Roughly, the error of the fixed points, were all rows alike."""
        if not self.averaged or self.objective.predictors == 1:
            return 0.0
        return point.informed / math.sqrt(self.objective.rows.n * self.passes.points)

    def _height(self, point: Point) -> float:
        """What the sweeps maximise."""
        if not self.averaged:
            return -point.rows.loss - point.penalty[0]
        if point.share == 1:
            return self.log_evidence(point)
        # The variances' part of the divergence from the prior counts only by that share.
        narrowing = point.field.scores.log_det - point.prior.log_det
        return self.log_evidence(point) + (1 - point.share) * narrowing / 2

    def variance_ratio(self, point: Point) -> float:
        """The coefficients' variances under the whole Hessian over the field's, on average.

        One solve gives it, for their sum in sds with random signs. A solve that is slow to converge
        marks a poor field already, so it is cut short, and the ratio is then a lower bound.
        """
        form = self.passes.coordinates.form(point.conditional)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], form.dim)
        white = form.root_of(signs / np.sqrt(form.variances()))
        solved = point.solve(white, _RATIO_RESIDUAL, most=_RATIO_PRODUCTS)
        return float(white @ solved / (white @ white))

    def _proposal(self, point: Point, learns: bool) -> tuple[Field, float]:
        """The field that one sweep gives, and the length of its Newton step in sds."""
        white = -point.conditional.color_transpose(point.rows.gradient + point.penalty[1])
        solved = point.solve(white, self.residual, _MIXING)
        mean = point.field.mean + point.conditional.color(solved)
        length = math.sqrt(max(float(white @ solved), 0))
        if not (learns and len(point.field.values)):
            return Field(mean, point.matched, point.field.values), length
        return self.moved(point, mean, next_scales(self.objective, point, mean)), length

    def moved(self, point: Point, mean: Array, values: Array) -> Field:
        """The field at other hyperparameters, from the ``mean`` that suits those of ``point``."""
        prior = self._prior_at(values)
        factor = self.passes.at(values).loss_scale / point.passes.loss_scale
        scores = Scores.matching(factor * point.rows.precisions + prior.precisions)
        conditional = scores
        if point.rows.curvatures is not point.rows.precisions:
            conditional = Scores.matching(factor * point.rows.curvatures + prior.precisions)
        # The rows' gradient balanced the old prior's, and the dispersion has scaled it.
        mean = mean - conditional.solve(
            prior.penalty(mean)[1] - factor * point.prior.penalty(mean)[1]
        )
        return Field(mean, scores, values)

    def step(self, point: Point) -> tuple[Point, float]:
        """One sweep that leaves the hyperparameters, and the size of its change."""
        proposal, length = self._proposal(point, learns=False)
        here = _packed(point.field)
        target = _packed(proposal)
        reached = self._reached(point, target) or self._shortened(point, here, target)
        return reached or point, self._distance(point, proposal, length)

    def _distance(self, point: Point, proposal: Field, length: float) -> float:
        """The size of a sweep's change, in sds; for VI, that for each informed coefficient."""
        if not self.averaged:
            return length
        log_sds = (proposal.scores.log_variances - point.field.scores.log_variances) / 2
        largest = max(length, float(np.linalg.norm(log_sds))) / math.sqrt(point.informed)
        step = float(np.abs(proposal.values - point.field.values).max(initial=0))
        return max(largest, self.passes.steps_left(point.informed) * step)

    def _reached(self, point: Point, target: Array) -> Point | None:
        """The point at ``target``, unless it is lower than this one."""
        slack = 0.1 + self.passes.slack * point.informed if self.averaged else 0.1
        with np.errstate(over="ignore", invalid="ignore"):
            trial = self.evaluate(self._unpacked(target), point.share, point)
            return trial if self._height(trial) > self._height(point) - slack else None

    def _shortened(self, point: Point, here: Array, target: Array) -> Point | None:
        """The first point high enough on the way back from ``target``."""
        for halvings in range(1, _MOST_HALVINGS):
            if reached := self._reached(point, here + (target - here) / 2**halvings):
                return reached
        return None

    def _unpacked(self, vector: Array) -> Field:
        objective = self.objective
        last = len(vector) - len(objective.hyperparameters)
        variances = np.exp(vector[objective.dim : last]).reshape(-1, objective.rows.p)
        if objective.predictors == 1:
            variances = np.vstack([np.zeros_like(variances), variances])
        values = np.clip(vector[last:], *limits(objective.hyperparameters))
        return Field(vector[: objective.dim], Scores(variances), values)

    def tolerance(self, tol: float) -> float:
        """The size of a sweep's change at which to stop."""
        if self.averaged:
            return _ERROR_PER_TOL * tol
        return max(tol, _ROUNDING * math.sqrt(self.objective.dim))

    def run(self, start: Array, settings: Settings) -> Outcome:
        """Sweep from these coefficients until the field settles.

        In a very wide row the curvature is a spike that few points hit, so that the sweeps wander.
        If they are slow to settle, they go on with four times as many points.
        """
        sweeper = self
        point = self.first(start)
        left = settings.max_iter or self.passes.most_sweeps
        sampled = self.averaged and self.objective.predictors > 1
        while sampled and sweeper.passes.points < _MOST_POINTS and left > _SWEEPS_ON_FEW_POINTS:
            outcome = sweeper._settled(point, settings, _SWEEPS_ON_FEW_POINTS)
            if outcome.converged:
                return outcome
            left -= _SWEEPS_ON_FEW_POINTS
            sweeper = replace(self, passes=replace(self.passes, points=4 * sweeper.passes.points))
            point = sweeper.evaluate(outcome.field, outcome.point.share)
        return sweeper._settled(point, settings, left)

    def _settled(self, point: Point, settings: Settings, most: int) -> Outcome:
        history = None
        measured_at = np.full(len(point.field.values), np.inf)
        for sweep in range(most):
            moved = np.abs(point.field.values - measured_at).max(initial=0)
            if sweep > 1 and moved > _STALE and self.passes.takes_share:
                measured_at = point.field.values
                point = self.evaluate(point.field, informed_share(point))
                history = None
            # The first point says nothing of the scales, and its loss is not yet the averaged one.
            proposal, length = self._proposal(point, learns=0 < sweep < self.passes.most_learning)
            distance = self._distance(point, proposal, length)
            settings.report(distance)
            if sweep and distance <= self.tolerance(settings.tol):
                return self._last(point, proposal)

            latest = _packed(point.field), _packed(proposal)
            if history is None or sweep < 2 or not self.averaged:
                history = Anderson(latest)
            else:
                products = partial(_residual_products, _scales(point))
                history = Anderson(history.vectors[2 - 2 * _MIXED_SWEEPS :]).extended(
                    *latest, products
                )
            # With no damping, only the images have weight.
            reached = self._reached(point, history.weights()[1::2] @ history.vectors[1::2])
            if reached is None and len(history.vectors) > 2:
                history = Anderson(latest)
                reached = self._reached(point, latest[1])
            if reached is None:
                history = None
                # The first point's height left out the variances, and EP's lags behind its sites.
                if self.averaged:
                    point = self.evaluate(point.field, point.share, point)
                reached = self._shortened(point, *latest)
            if reached is None:
                break
            # Newton's step alone promises length² / 2. Mixing that gains far less has stalled.
            if self._height(reached) - self._height(point) < length**2 / 4:
                history = None
            point = reached
        return Outcome(point.field, point, False)

    def _last(self, point: Point, proposal: Field) -> Outcome:
        """Laplace's curvature needs a pass at the mode itself. VI's error is larger anyway."""
        if self.averaged:
            return Outcome(proposal, point, True)
        point = self.evaluate(proposal)
        field = proposal._replace(scores=point.matched)
        return Outcome(field, replace(point, field=field), True)


def _packed(field: Field) -> Array:
    return np.concatenate([field.mean, field.scores.log_variances, field.values])


def _scales(point: Point) -> Array:
    """For each entry of `_packed`, roughly the root of the ELBO's curvature in it."""
    return np.concatenate(
        [
            point.matched.variances() ** -0.5,
            np.full(point.field.scores.log_variances.size, 0.5),
            np.full(len(point.field.values), math.sqrt(point.informed)),
        ]
    )


def _residual_products(scales: Array, *vectors: Array) -> Array:
    residuals = np.empty((len(vectors) // 2, len(scales)))
    for residual, x, image in zip(residuals, vectors[::2], vectors[1::2], strict=True):
        np.subtract(image, x, out=residual)
    residuals *= scales
    return residuals @ residuals.T
