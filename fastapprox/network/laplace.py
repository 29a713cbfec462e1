"""Laplace's method with Gauss-Newton curvature, and the sds under which it predicts best.

A network's exact Hessian is indefinite away from a mode and nearly singular at one. The
Gauss-Newton matrix is the Hessian of the network linearised in its weights, and is neither.

The weights' sds are found by comparing fits. MacKay's fixed point would be cheaper, but it holds
the network's features still, and so widens the prior until the network fits the noise. A fit's
score is the mean of two that err in opposite ways. The leave-one-out log density favours too wide a
prior, since the features have seen the row that is left out. The evidence favours too narrow a one,
since it also scores the predictions from the first few rows. A diagonal covariance gives neither,
because it counts correlated weights many times over, so its fits are scored on held-out rows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.density.mode import laplace_evidence
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Rooted
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.network.calibration import Calibration, Forecast, calibrate, left_out
from fastapprox.network.descent import descend_weights
from fastapprox.network.objective import NetworkObjective

_MAX_ROUNDS = 300
_STEPS_A_ROUND = 200
# Past this size it does not pay to form the full curvature only to steer by, unless rows are many.
_STEERING_DIM = 500
# A trial of the sds: its first steps, its most rounds, and the step, in sds, that ends a descent.
_FIRST_STEPS = 150
_ROUNDS_A_TRIAL = 4
_TRIAL_AIM = 0.02
# In nats a row: the fall in the loss that a trial may leave, and the least gain in its score to
# count. A smaller gain may be only that of further descent.
_UNFINISHED = 0.03
_LEAST_GAIN = 0.01
_MOST_CALIBRATIONS = 10
# The most outputs, over all rows, that score a fit, and one row in how many may be held out.
_SCORED_OUTPUTS = 2**14
_HELD_OUT = 5
_SMOOTH_NOISE = 0.25


def gauss_newton_laplace(objective: NetworkObjective, settings: Settings) -> Fit:
    """Learn the sds, then alternate descent on the weights with updates of the curvature."""
    if objective.known_noise is None and objective.predictor.noise:  # An update goes on from it.
        objective = objective.at(np.log([objective.predictor.noise]))
    search = _Search(objective, settings)
    if objective.layer_scales:
        search.learn_sds()
    if objective.known_noise is None:
        search.learn_noise()
    predictor = objective.predictor
    notes: tuple[str, ...] = ()
    if predictor.shrinkage:
        predictor = search.best.calibration.objective.predictor
        notes = (f"Near the data, predictions take {predictor.shrinkage:.2f} of the logits' sds.",)
    finished = not search.exhausted or not objective.hyperparameters
    if search.best.objective.n_rows < objective.n_rows:
        search.polish(objective.at(search.best.objective.values))
    while search.best.distance >= settings.tol and not search.exhausted:
        search.polish(search.best.objective)
    best = search.best
    converged = finished and best.distance < settings.tol
    fit = Fit(best.theta, best.form, laplace_evidence(best.loss, best.form), converged, notes=notes)
    # A diagonal holds too little of the linearised network for an update to gain by keeping to it.
    if predictor.anchor is None and not search.diagonal:
        predictor = replace(predictor, anchor=best.theta)
    predictor = replace(predictor, seen_rows=predictor.seen_rows + objective.n_rows)
    return replace(best.objective, predictor=predictor).reported(fit, linearised=True)


@dataclass(frozen=True)
class _Round:
    """The Gaussian at the end of a descent, which is ``distance`` sds from the mode.

    ``scored`` has the inputs and targets that judge it: held out, if the form is diagonal.
    """

    objective: NetworkObjective
    theta: Array
    loss: float
    form: Rooted
    distance: float
    scored: tuple[Array, Array]

    @cached
    def calibration(self) -> Calibration:
        """The scale that predicts the scored rows best."""
        X, y = self.scored
        forecast = Forecast(y, *self.objective.net.moments(self.theta, self.form, X))
        if not self.form.independent:
            forecast = left_out(self.objective, forecast)
        return calibrate(self.objective, forecast)

    @cached
    def score(self) -> float:
        """After the calibration, in nats a row."""
        if self.form.independent:
            return self.calibration.log_density
        objective = self.objective
        log_factor = self.calibration.log_factor
        biases = np.delete(self.theta, np.r_[objective.net.weight_spans()])
        scaled_loss = self.loss - objective.constant - biases @ biases / 2
        evidence = laplace_evidence(self.loss, self.form)
        evidence -= objective.n_rows * log_factor + scaled_loss * math.expm1(-2 * log_factor)
        return float(self.calibration.log_density + evidence / objective.n_rows) / 2

    @cached
    def steering(self) -> Rooted | None:
        """The full curvature, if it is worth its cost as a preconditioner. A diagonal never is."""
        if not self.form.independent:
            return self.form
        if self.objective.dim > max(_STEERING_DIM, self.objective.n_rows / 10):
            return None
        return _curvature(self.objective, self.theta, False)


class _Search:
    """The round with the highest score so far, and the ways to better it."""

    def __init__(self, objective: NetworkObjective, settings: Settings) -> None:
        self.settings = settings
        self.diagonal = settings.covariance == "diagonal"
        self.rounds = 0
        self.first = objective.random_start(settings.rng)
        self.start = self.first if settings.start is None else settings.start
        order = np.random.default_rng(0).permutation(objective.n_rows)
        rows = order[: _SCORED_OUTPUTS // objective.y.shape[1]]
        fitted = objective
        if self.diagonal and (objective.hyperparameters or objective.predictor.shrinkage):
            rows = rows[: objective.n_rows // _HELD_OUT]
            fitted = objective.without(rows)
        self.scored = objective.X[rows], objective.y[rows]
        self.best = self._trial(fitted, self.start)

    @property
    def exhausted(self) -> bool:
        """Whether the limit on rounds is reached."""
        return self.rounds >= (self.settings.max_iter or _MAX_ROUNDS)

    def polish(self, objective: NetworkObjective) -> None:
        """Descend further, with the latest curvature."""
        self.best = self._further(self.best, objective, self.settings.tol / 3)

    def learn_sds(self) -> None:
        """Halve or double all the layers' sds, and then each later layer's, while that pays."""
        objective = self.best.objective
        layers = len(objective.layer_scales)
        if objective.predictor.regression:
            # The wide start finds sharp features, but fits the noise about a smooth function. That
            # needs many units to share the work, as under the narrowest prior on the last layer.
            sds = np.append(np.exp(objective.values[: layers - 1]), 0.0)
            self._try(objective.at(objective.unconstrained(sds, _SMOOTH_NOISE)), self.start)
        for step in math.log(2) * np.vstack([np.ones(layers), np.eye(layers)[1:]]):
            before = self.best
            for sign in (-1, 1):
                while self._try_sds(sign * step):
                    pass
                if self.best is not before:
                    break

    def learn_noise(self) -> None:
        """Refit with the calibrated sds, until they move by less than their standard error."""
        for _ in range(_MOST_CALIBRATIONS):
            if self.exhausted:
                return
            self.polish(self.best.calibration.objective)
            if 2 * len(self.scored[0]) * self.best.calibration.log_factor**2 < 1:
                return

    def _try_sds(self, log_factors: Array) -> bool:
        """Multiply the layers' calibrated sds, as far as their limits let them move."""
        calibrated = self.best.calibration.objective.values
        values = calibrated.copy()
        values[: len(log_factors)] += log_factors
        objective = self.best.objective.at(values)
        if np.allclose(objective.values, calibrated, 0, 0.2):
            return False
        # A unit that a narrower prior switched off has no gradient, until it is nudged.
        return self._try(objective, self.best.theta + 0.05 * self.first)

    def _try(self, objective: NetworkObjective, start: Array) -> bool:
        """Fit with these sds, and keep that fit if it gains enough."""
        if self.exhausted:
            return False
        trial = self._trial(objective, start)
        if trial.score > self.best.score + _LEAST_GAIN:
            self.best = trial
        return self.best is trial

    def _trial(self, objective: NetworkObjective, start: Array) -> _Round:
        """A fit that is near enough to its mode to be scored, or as near as a few rounds come."""
        found = self._round(objective, start, None, _TRIAL_AIM, _FIRST_STEPS)
        for _ in range(_ROUNDS_A_TRIAL - 1):
            if self.exhausted or found.distance**2 / 2 < _UNFINISHED * objective.n_rows:
                break
            found = self._further(found, objective, _TRIAL_AIM)
        return found

    def _further(self, found: _Round, objective: NetworkObjective, aim: float) -> _Round:
        if found.steering is None:  # Its steps' lengths are then not in sds, so all are taken.
            return self._round(objective, found.theta, None, 0.0, 3 * _STEPS_A_ROUND)
        return self._round(objective, found.theta, found.steering, aim, _STEPS_A_ROUND)

    def _round(
        self,
        objective: NetworkObjective,
        theta: Array,
        steering: Rooted | None,
        aim: float,
        steps: int,
    ) -> _Round:
        point = descend_weights(objective, objective.loss_and_gradient, theta, steering, aim, steps)
        form = _curvature(objective, point.x, self.diagonal)
        distance = float(np.sqrt(point.gradient @ form.solve(point.gradient)))
        self.rounds += 1
        self.settings.report(distance)
        return _Round(objective, point.x, point.loss, form, distance, self.scored)


def _curvature(objective: NetworkObjective, theta: Array, diagonal: bool) -> Rooted:
    precision = objective.gauss_newton(theta, diagonal)
    prior = objective.prior.precision
    if diagonal:
        return Diagonal((precision + prior.precision_diagonal()) ** -0.5)
    prior.add_precision(precision)
    return Dense.from_precision(precision)
