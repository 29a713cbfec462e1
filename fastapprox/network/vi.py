"""VI for a network, on minibatches.

Adam moves the means and log sds of independent Gaussians. The learned sds have closed-form optima,
and follow. After each window of steps the window's average is scored on all rows, always with the
same random numbers, so that small gains are not lost in noise. A window that gains less than
``tol`` nats a parameter lowers the learning rate, and at the lowest rate ends the fit.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.model import Fit
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import Settings
from fastapprox.kernels.perceptron import Batches, Examples, Penalty, adam_steps, expected_loss
from fastapprox.network.descent import descend_weights
from fastapprox.network.objective import NetworkObjective
from fastapprox.network.predictor import coverage_of

_BATCH = 256
_WINDOW = 100
_MAX_WINDOWS = 500
_RATES = (0.1, 0.025, 0.006)
# The first descent: its most rows and steps, and the step, in sds, that ends it.
_FIRST_ROWS = 4096
_FIRST_STEPS = 50
_FIRST_AIM = 0.3
_STEPS_TO_LEARN = 10
# The least rows that score a window, and that give the final ELBO.
_SCORED_ROWS = 2000
_FINAL_ROWS = 16_000
# Drawing each normal number anew would treble a step's cost, so steps cut theirs from a stock.
_STOCK = 2**16
_LONGEST_UNIT = 2.0
# No single weight matters, and placing each to the usual error would take minutes.
_FULL_TOL_FACTOR = 5
# Each idle unit costs the ELBO the log of the last layer's sd, and most units are idle. Left free,
# that sd shrinks until the rest are idle too: a straight line through two moons.
_LAST_SD_FLOOR = 1.0
_NARROW = (
    "VI's bands do not widen in a gap between the inputs or beyond them, so they cannot be trusted "
    "there. Those of fa.laplace, with a full covariance, do."
)


def minibatch_vi(objective: NetworkObjective, settings: Settings) -> Fit:
    """Maximise the ELBO. A full covariance is refined from the diagonal fit, with its sds."""
    n = objective.n_rows
    sampler = _Sampler(objective, settings)
    adam = _Adam(sampler, _first_state(objective, sampler, settings))
    window = max(_WINDOW, min(2 * n // sampler.size, 10 * _WINDOW))
    passes = -(-_SCORED_ROWS // n)
    fixed_draws = sampler.every_row(passes, sampler.stock)
    rates = list(_RATES)
    best = -np.inf
    for _ in range(settings.max_iter or _MAX_WINDOWS):
        average, objective = adam.window(objective, window, rates[0])
        loss = sampler.loss(average, fixed_draws) / passes
        value = _elbo(objective, average, loss)
        scored = _learn(objective, average, loss / n)
        gain = (value - best) / objective.dim
        best = max(best, value)
        settings.report(float(np.sqrt(min(abs(gain), 1.0))))
        if gain < settings.tol:
            rates.pop(0)
            if not rates:
                break

    mean = average[0]
    sd = np.exp(average[1])
    if settings.covariance == "full":
        rough = replace(settings, tol=_FULL_TOL_FACTOR * settings.tol)
        fit = monte_carlo_vi(scored, mean, Dense(np.diag(sd), True), rough)
    else:
        values = _elbo(scored, average, sampler.independent_losses(average))
        se = float(values.std(ddof=1) / np.sqrt(len(values)))
        fit = Fit(mean, Diagonal(sd), float(values.mean()), True, se)
    fit = replace(fit, converged=fit.converged and not rates, notes=(*fit.notes, _NARROW))
    return scored.reported(fit, coverage=coverage_of(objective.X[:, 1:]))


class _Sampler:
    """The data as the kernels take them, in batches, with noise for each unit and row."""

    def __init__(self, objective: NetworkObjective, settings: Settings) -> None:
        sizes = objective.net.sizes
        self.rng = settings.rng
        self.n = objective.n_rows
        X, y = (part.astype(np.float32) for part in (objective.X, objective.y))
        self.data = Examples(np.array(sizes), objective.likelihood.link, X, y)
        # Half a batch does for a small classifier, whose gradient has little noise.
        small = objective.dim <= _BATCH < self.n and not objective.predictor.regression
        rows = _BATCH // 2 if small else min(self.n, _BATCH)
        self.repeats = max(settings.draws or 1, _BATCH // self.n)
        self.size = rows * self.repeats
        self.units = sum(sizes[1:])
        shape = self.size, max(2 * sum(sizes), _WINDOW)
        check_size(shape, "Each step of fa.vi", "Use fewer draws, or fewer units.")
        self.coupling = np.empty((0, 0))
        if not objective.prior.independent:
            self.coupling = objective.prior.precision.times(np.eye(objective.dim)).copy("C")
            np.fill_diagonal(self.coupling, 0)
        self.stock = self.normals(_STOCK // self.units)

    def normals(self, rows: int) -> Array:
        """Fresh numbers for this many rows, or at least for two batches."""
        return self.rng.standard_normal(max(rows, 2 * self.size) * self.units, np.float32)

    def shuffled(self, steps: int) -> Batches:
        """Batches for this many steps. Within them, no row comes again until all have come."""
        count = steps * self.size // self.repeats
        order = self.rng.choice(self.n, min(count, self.n), replace=False)
        rows = np.resize(order.repeat(self.repeats), steps * self.size)
        return self._batches(rows.reshape(steps, -1), self.stock)

    def every_row(self, times: int, normals: Array) -> list[Batches]:
        """Whole batches, and one of the rows that are left."""
        rows = np.tile(np.arange(self.n), times)
        size = min(self.size, times * self.n)
        whole, rest = np.split(rows, [len(rows) - len(rows) % size])
        parts = whole.reshape(-1, size), rest[None]
        return [self._batches(part, normals) for part in parts if part.size]

    def loss(self, state: Array, batches: list[Batches], gradient: Array | None = None) -> float:
        """An unbiased estimate of their loss with unit noise. Its gradient adds to ``gradient``."""
        gradient = np.empty(0) if gradient is None else gradient
        return sum(expected_loss(self.data, state, each, gradient) for each in batches)

    def independent_losses(self, state: Array) -> Array:
        """Several estimates of all the rows' loss, each from fresh numbers."""
        times = max(_BATCH // self.n, 1)
        losses = np.empty(max(_FINAL_ROWS // (times * self.n), 8))
        for i in range(len(losses)):
            normals = self.normals(min(self.n // 4, _FINAL_ROWS))
            losses[i] = self.loss(state, self.every_row(times, normals)) / times
        return losses

    def _batches(self, rows: Array, normals: Array) -> Batches:
        last = len(normals) - rows.shape[1] * self.units
        return Batches(rows, normals, (self.rng.random(len(rows)) * last).astype(np.intp))


class _Adam:
    """The means and log sds, and the running averages of their gradients."""

    def __init__(self, sampler: _Sampler, state: Array) -> None:
        self.sampler = sampler
        self.state = state
        self.moments = np.zeros((2, state.size))
        self.steps = 0

    def window(
        self, objective: NetworkObjective, steps: int, rate: float
    ) -> tuple[Array, NetworkObjective]:
        """Take some steps. Return the average state, and the objective that they learned."""
        sampler = self.sampler
        total = np.zeros_like(self.state)
        # Adam's steps have no units, so the prior lends the means its own.
        units = np.minimum(objective.precisions**-0.5, _LONGEST_UNIT)
        rates = rate * np.array([units, np.ones(objective.dim)])
        rows, normals, starts = sampler.shuffled(steps)
        learns = objective.hyperparameters
        stride = _STEPS_TO_LEARN if learns else steps
        for first in range(0, steps, stride):
            some = Batches(rows[first : first + stride], normals, starts[first : first + stride])
            weight = sampler.n / sampler.size / objective.noise**2
            prior = Penalty(objective.prior.mean, objective.precisions, sampler.coupling)
            loss = adam_steps(
                sampler.data,
                some,
                weight,
                prior,
                rates,
                self.steps,
                self.state,
                self.moments,
                total,
            )
            self.steps += len(some.rows)
            objective = _learn(objective, self.state, loss / some.rows.size)
        return total / steps, objective


def _first_state(objective: NetworkObjective, sampler: _Sampler, settings: Settings) -> Array:
    """Means and log sds. Noise from the outset would drown the units before they found a use."""
    mean = settings.start
    if mean is None:
        mean = objective.random_start(settings.rng)
        if objective.n_rows <= _FIRST_ROWS:
            function = partial(_rough_loss, objective, sampler, sampler.every_row(1, sampler.stock))
            mean = descend_weights(objective, function, mean, None, _FIRST_AIM, _FIRST_STEPS).x
    precision = objective.gauss_newton(mean, diagonal=True) + objective.precisions
    return np.array([mean, np.log(0.3) - 0.5 * np.log(precision)])


def _rough_loss(
    objective: NetworkObjective, sampler: _Sampler, batches: list[Batches], theta: Array
) -> tuple[float, Array]:
    """The loss less its constant, and its gradient, from the kernel with sds of next to nothing."""
    gradient = np.zeros(len(theta))
    penalty, pull = objective.prior.penalty(theta)
    loss = sampler.loss(np.array([theta, np.full(len(theta), -20.0)]), batches, gradient)
    return loss / objective.noise**2 + penalty, gradient / objective.noise**2 + pull


def _learn(objective: NetworkObjective, state: Array, row_loss: float) -> NetworkObjective:
    """The objective whose learned sds maximise the ELBO, given a row's loss with unit noise."""
    if not objective.hyperparameters:
        return objective
    squares = state[0] ** 2 + np.exp(2 * state[1])
    sds = [math.sqrt(squares[span].mean()) for span in objective.net.weight_spans()]
    sds[-1] = max(sds[-1], _LAST_SD_FLOOR)
    return objective.at(objective.unconstrained(sds, math.sqrt(2 * row_loss)))


def _elbo(objective: NetworkObjective, state: Array, loss: Any) -> Any:
    """The ELBO, from one or more estimates of all the rows' loss with unit noise."""
    prior = objective.prior
    variance = np.exp(2 * state[1])
    cross_entropy = prior.penalty(state[0])[0] + 0.5 * objective.precisions @ variance
    entropy = state[1].sum() + 0.5 * objective.dim * (1 + LOG_2PI)
    return entropy - cross_entropy - loss / objective.noise**2 - objective.constant
