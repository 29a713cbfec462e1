"""VI on minibatches, for objectives that are sums over rows.

Adam moves the means and log sds of independent Gaussians. The learned sds have closed-form optima,
and follow. After each window of steps the window's average is scored on all rows, always with the
same random numbers, so that small gains are not lost in noise. A window that gains less than
``tol`` nats a parameter lowers the learning rate, and at the lowest rate ends the fit.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.model import Fit
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import Settings
from fastapprox.network.laplace import descend_weights
from fastapprox.network.protocols import Layered

_BATCH = 256
_WINDOW = 100
_MAX_WINDOWS = 500
_RATES = (0.1, 0.03, 0.01, 0.003)
_SCORED_ROWS = 4096
_POOL_USES = 200
_MOST_REACH = 2.0
# No single weight matters, and placing each to the usual error would take minutes.
_FULL_TOL_FACTOR = 5
# Each idle unit costs the ELBO the log of the last layer's sd, and most units are idle. Left free,
# that sd shrinks until the rest are idle too: a straight line through two moons.
_LAST_SD_FLOOR = 1.0


def minibatch_vi(objective: Layered, settings: Settings) -> Fit:
    """Maximise the ELBO. A full covariance is refined from the diagonal fit, with its sds."""
    rng, n = settings.rng, objective.n_rows
    state = _first_state(objective, settings)
    adam, gradient, pool = _Adam(state), np.empty_like(state), _Pool(rng)
    learns = objective.learned or objective.learns_noise
    draws = max(settings.draws or 1, _BATCH // n)
    batches = _batches(n, _BATCH, draws, rng)
    window = max(_WINDOW, min(2 * n // (_BATCH * draws), 10 * _WINDOW))
    seed, passes = int(rng.integers(2**63)), -(-_SCORED_ROWS // n)
    rates, best = list(_RATES), -np.inf
    for _ in range(settings.max_iter or _MAX_WINDOWS):
        average, squared_error = np.zeros_like(state), 0.0
        # Adam's steps have no units, so the prior lends the means its own.
        reach = np.minimum(objective.prior.precisions**-0.5, _MOST_REACH)
        for step in range(1, window + 1):
            mean, variance = state[0], np.exp(2 * state[1])
            rows, prior = next(batches), objective.prior
            by_mean, by_variance, error = objective.expected_gradients(mean, variance, rows, pool)
            weight = n / len(rows)
            gradient[0] = weight * by_mean + prior.form.times(mean - prior.mean)
            gradient[1] = (2 * weight * by_variance + prior.precisions) * variance - 1
            move = adam.step(gradient, rates[0])
            move[0] *= reach
            state -= move
            average += state
            squared_error += error / len(rows)
            if learns and step % 10 == 0:
                objective = _learn(objective, state, np.sqrt(squared_error / 10))
                squared_error = 0.0
        average /= window
        values, noise = _elbo(objective, average, passes, np.random.default_rng(seed))
        scored = _learn(objective, average, noise)
        gain, best = (values.mean() - best) / objective.dim, max(best, values.mean())
        settings.report(float(np.sqrt(min(abs(gain), 1.0))))
        if gain < settings.tol:
            rates.pop(0)
            if not rates:
                break

    mean, sd = average[0], np.exp(average[1])
    prior_used, predictor, notes = scored.outcome(linearised=False)
    if settings.covariance == "full":
        rough = replace(settings, tol=_FULL_TOL_FACTOR * settings.tol)
        fit = monte_carlo_vi(scored, mean, Dense(np.diag(sd), True), rough)
    else:
        values = _elbo(scored, average, max(4 * passes, 8), rng)[0]
        se = float(values.std(ddof=1) / np.sqrt(len(values)))
        fit = Fit(mean, Diagonal(sd), float(values.mean()), True, se)
    return replace(
        fit,
        converged=fit.converged and not rates,
        notes=notes + fit.notes,
        prior=prior_used,
        predictor=predictor,
    )


class _Adam:
    def __init__(self, like: Array) -> None:
        self.first, self.second, self.count = np.zeros_like(like), np.zeros_like(like), 0

    def step(self, gradient: Array, rate: float) -> Array:
        self.count += 1
        self.first += 0.1 * (gradient - self.first)
        self.second += 0.01 * (gradient * gradient - self.second)
        unbias = (1 - 0.99**self.count) ** 0.5 / (1 - 0.9**self.count)
        return rate * unbias * self.first / np.sqrt(self.second + 1e-16)


class _Pool:
    """Normal numbers for steps, cut from a stock: drawing each anew would double a step's cost."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.stock, self.uses = rng, np.empty(0, np.float32), 0

    def __call__(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        self.uses += 1
        if len(self.stock) < 8 * size or self.uses % _POOL_USES == 0:
            self.stock = self.rng.standard_normal(max(8 * size, len(self.stock)), np.float32)
        start = int(self.rng.random() * (len(self.stock) - size))
        return self.stock[start : start + size].reshape(shape)


def _first_state(objective: Layered, settings: Settings) -> Array:
    """Means and log sds. Noise from the outset would drown the units before they found a use."""
    mean = settings.start
    if mean is None:
        mean = objective.random_start(settings.rng)
        if objective.n_rows <= _SCORED_ROWS:
            mean = descend_weights(objective, mean, None, 1e-2, 50).x
    precision = objective.gauss_newton(mean, diagonal=True) + objective.prior.precisions
    return np.array([mean, np.log(0.3) - 0.5 * np.log(precision)])


def _batches(n: int, size: int, draws: int, rng: np.random.Generator) -> Iterator[Array]:
    """Shuffled rows, in batches of nearly equal size, each row ``draws`` times."""
    while True:
        order, count = rng.permutation(n), -(-n // size)
        for first in range(count):
            yield order[first::count].repeat(draws)


def _learn(objective: Layered, state: Array, noise: float) -> Layered:
    """The objective whose learned sds maximise the ELBO of ``state``."""
    squares = state[0] ** 2 + np.exp(2 * state[1])
    sds = [np.sqrt(squares[span].mean()) for span in objective.learned]
    return objective.with_sds([*sds[:-1], *np.maximum(sds[-1:], _LAST_SD_FLOOR)], noise)


def _elbo(
    objective: Layered, state: Array, passes: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """An unbiased ELBO from each pass over the rows, and the root mean squared error."""
    mean, variance, n = state[0], np.exp(2 * state[1]), objective.n_rows
    losses, squared_error = np.zeros(passes), 0.0
    for i in range(passes):
        for rows in np.array_split(np.arange(n), -(-n // 512)):
            loss, error = objective.expected_loss(mean, variance, rows, rng.standard_normal)
            losses[i] += loss
            squared_error += error
    prior = objective.prior
    cross_entropy = prior.loss_and_gradient(mean)[0] + 0.5 * prior.precisions @ variance
    entropy = state[1].sum() + 0.5 * objective.dim * (1 + LOG_2PI)
    return entropy - cross_entropy - losses, float(np.sqrt(squared_error / (passes * n)))
