"""Laplace's method with Gauss-Newton curvature, and the sds that maximise its evidence.

A network's exact Hessian is indefinite away from a mode and nearly singular at one. The
Gauss-Newton matrix is the Hessian of the network linearised in its weights, and is neither.

The weight sds are found by comparing evidences. MacKay's fixed point would be cheaper, but it holds
the network's features still, and so widens the prior until the network fits the noise. Where the
classes separate the evidence itself favours ever wider priors, under which the Gaussian spills far
over the decision boundaries. So a gain in evidence counts only if it also pays for any such spill.
A diagonal's evidence errs the other way, by charging for correlated weights many times over, so
there an sd may not move at the cost of the fit to the training rows.
"""

from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.density.mode import laplace_evidence
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.network.objective import NetworkObjective
from fastapprox.optimize.lbfgs import InverseHessian, descend
from fastapprox.optimize.line_search import LossAndGradient, Point

_MAX_ROUNDS = 300
_STEPS_A_ROUND = 200
# Past this size a solve with the full curvature costs many gradients, unless rows are many.
_STEERING_DIM = 500
# Trials of an sd: how near to their mode they come, in sds, and the least gain to count, in nats.
_TRIAL_TOL = 0.02
_LEAST_GAIN = 0.1


def gauss_newton_laplace(objective: NetworkObjective, settings: Settings) -> Fit:
    """Learn the sds, then alternate descent on the weights with updates of the curvature."""
    search = _Search(objective, settings)
    search.learn_noise()
    search.learn_sds()
    finished = not search.exhausted or not objective.hyperparameters
    while search.best.distance >= settings.tol and not search.exhausted:
        search.polish()
    best = search.best
    converged = finished and best.distance < settings.tol
    fit = Fit(best.theta, best.form, best.evidence, converged)
    return best.objective.reported(fit, linearised=True)


def descend_weights(
    objective: NetworkObjective,
    function: LossAndGradient,
    theta: Array,
    steering: Form | None,
    aim: float,
    steps: int,
) -> Point:
    """Take quasi-Newton steps down the objective's ``function``, until one is under ``aim`` sds.

    They are preconditioned by ``steering``, or else by the prior, which alone holds most weights.
    """
    variances = 1 / (objective.n_rows * objective.precisions)
    precondition = partial(np.multiply, variances) if steering is None else steering.solve
    point = Point.at(function, theta)
    inverse = InverseHessian(precondition, objective.dim)
    for new, length in islice(descend(function, point, inverse), steps):
        point = new
        if length < aim:
            break
    return point


@dataclass(frozen=True)
class _Round:
    """The Gaussian at the end of a descent, which is ``distance`` sds from the mode."""

    objective: NetworkObjective
    theta: Array
    form: Form
    evidence: float
    distance: float

    @cached
    def spill(self) -> float:
        """How much worse the Gaussian predicts the training rows than its mean does, in nats."""
        return self.objective.spill(self.theta, self.form)

    @property
    def misfit(self) -> float:
        """Minus the log likelihood of its predictions for the training rows."""
        objective = self.objective
        prior = self.objective.prior
        loss = objective.at_draws(self.theta[None], False)[0][0]
        return float(loss - prior.penalty(self.theta)[0] - prior.constant + self.spill)

    @cached
    def steering(self) -> Form | None:
        """The full curvature, if it is worth its cost as a preconditioner. A diagonal never is."""
        if self.objective.dim > max(_STEERING_DIM, self.objective.n_rows / 10):
            return None
        return _curvature(self.objective, self.theta, False) if self.form.independent else self.form


class _Search:
    """The round with the highest evidence so far, and the ways to better it."""

    def __init__(self, objective: NetworkObjective, settings: Settings) -> None:
        self.settings = settings
        self.rounds = 0
        self.first = objective.random_start(settings.rng)
        theta = self.first if settings.start is None else settings.start
        self.best = self._round(objective, theta, None)

    @property
    def exhausted(self) -> bool:
        """Whether the limit on rounds is reached."""
        return self.rounds >= (self.settings.max_iter or _MAX_ROUNDS)

    def polish(self) -> None:
        """Descend further, with the latest curvature."""
        best = self.best
        self.best = self._round(best.objective, best.theta, best.steering, self.settings.tol / 10)

    def learn_sds(self) -> None:
        """Double or halve one layer's sd at a time while that pays, then interpolate."""
        layers = len(self.best.objective.layer_scales)
        steps = np.full(layers, np.log(2))
        fine = np.zeros(layers)
        layer = settled = 0
        while settled < layers:
            axis = np.arange(layers) == layer
            gains = []
            for sign in (1, -1):
                before = self.best
                while (gain := self._try_sds(sign * steps * axis)) > _LEAST_GAIN:
                    self.learn_noise()
                gains.append(gain)
                if self.best is not before:
                    steps[layer] *= sign
                    break
            settled = settled + 1 if self.best is before else 1
            if self.best is before and -np.inf < sum(gains) < 0:  # The vertex of the parabola.
                fine[layer] = steps[layer] * np.clip((gains[1] - gains[0]) / sum(gains), -1, 1) / 2
            else:
                fine[layer] = 0
            layer = (layer + 1) % layers
        if self._try_sds(fine) > _LEAST_GAIN:
            self.learn_noise()

    def learn_noise(self) -> None:
        """Set the noise variance to the squared error over its degrees of freedom, if that pays."""
        while self.best.objective.known_noise is None:
            best = self.best
            objective = best.objective
            n = best.objective.n_rows
            # A diagonal counts correlated weights many times over, and so can exceed the rows.
            freedom = max(n - _determined(best), n / 2 if best.form.independent else 1.0)
            ratio = np.sqrt(objective.squared_error(best.theta) / freedom) / objective.noise
            if freedom * np.log(max(ratio, 1e-3)) ** 2 < _LEAST_GAIN:
                return
            values = objective.values.copy()
            values[-1] += np.log(np.clip(ratio, 0.5, 2))
            if self._try(objective.at(values)) <= _LEAST_GAIN:
                return

    def _try_sds(self, log_factors: Array) -> float:
        values = self.best.objective.values.copy()
        values[: len(log_factors)] += log_factors
        return self._try(self.best.objective.at(values))

    def _try(self, objective: NetworkObjective) -> float:
        """The gain in evidence with these sds, which are kept if it counts."""
        best = self.best
        if self.exhausted or np.allclose(objective.values, best.objective.values, 0, 0.01):
            return -np.inf
        # A unit that a narrower prior switched off has no gradient, until it is nudged.
        trial = self._round(objective, best.theta + 0.05 * self.first, best.steering)
        gain = trial.evidence - best.evidence
        if gain > _LEAST_GAIN:
            gain -= max(trial.spill - best.spill, 0.0)
            if trial.form.independent and trial.misfit > best.misfit + 1:
                gain = -np.inf
        if gain > _LEAST_GAIN:
            self.best = trial
        return gain

    def _round(
        self,
        objective: NetworkObjective,
        theta: Array,
        steering: Form | None,
        aim: float = _TRIAL_TOL,
    ) -> _Round:
        steps = _STEPS_A_ROUND * (3 if steering is None else 1)
        point = descend_weights(objective, objective.loss_and_gradient, theta, steering, aim, steps)
        form = _curvature(objective, point.x, self.settings.covariance == "diagonal")
        distance = float(np.sqrt(point.gradient @ form.solve(point.gradient)))
        self.rounds += 1
        self.settings.report(distance)
        return _Round(objective, point.x, form, laplace_evidence(point.loss, form), distance)


def _curvature(objective: NetworkObjective, theta: Array, diagonal: bool) -> Form:
    precision = objective.gauss_newton(theta, diagonal)
    prior = objective.prior.precision
    if diagonal:
        return Diagonal((precision + prior.precision_diagonal()) ** -0.5)
    prior.add_precision(precision)
    return Dense.from_precision(precision)


def _determined(found: _Round) -> float:
    """How many directions the data fix, as against the prior."""
    prior = found.objective.prior.precision
    form = found.form
    if isinstance(prior, Dense) and isinstance(form, Dense):
        return form.dim - float(np.vdot(form.root, prior.times(form.root)))
    return form.dim - float(form.variances() @ prior.precision_diagonal())
