"""A likelihood at many draws, each of which has a dispersion of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.kernels import link


class AtDispersions:
    """The loss with its constant, for a family whose dispersion is sampled."""

    def __init__(self, likelihood: Likelihood) -> None:
        assert likelihood.dispersion is not None
        self._likelihood = likelihood
        self._limits = likelihood.dispersion.low, likelihood.dispersion.high
        self._losses = _scaled if likelihood.dispersed.scales_loss else _one_by_one

    def at(self, theta: Array, values: Array) -> tuple[Array, Array, Array]:
        """The loss at each column of ``theta``, and its gradients in that and in ``values``."""
        held = np.clip(values, *self._limits)  # nothing changes below, and nothing lies above
        loss, gradients, slope = self._losses(self._likelihood, theta, held)
        constants = np.array([self._likelihood.constant_at(value) for value in held.tolist()])
        loss = np.where(values > held, np.inf, loss + constants[:, 0])
        return loss, gradients, np.where(held == values, slope + constants[:, 1], 0.0)


def _scaled(likelihood: Likelihood, theta: Array, values: Array) -> tuple[Array, Array, Array]:
    """Where the dispersion only multiplies the loss, all draws share the fastest kernel."""
    loss, gradients = likelihood.at_draws(theta.T, True)
    assert gradients is not None
    factors = np.exp(-2 * (values - likelihood.dispersed.own[0]))
    return factors * loss, factors * gradients.T, -2 * factors * loss


def _one_by_one(likelihood: Likelihood, theta: Array, values: Array) -> tuple[Array, Array, Array]:
    rows = likelihood.rows
    family = likelihood.dispersed
    draws = len(values)
    bias, slopes = rows.inward(theta)
    own = np.ascontiguousarray(values[:, None])

    def step(total: Sums, block: Block, *data: Any) -> None:
        def to_slopes(eta: Array) -> None:
            link.at_own_draws(family.handle, own, eta, *Responses(*data).arrays, total[0])

        block.through(bias, slopes, to_slopes, total[1])

    work = Pass(
        step,
        lambda: Sums([np.zeros((draws, 2)), np.zeros((rows.d + 1, draws))]),
        cost=draws,
        total_size=rows.d * draws,
        least_rows=128,
        extra=draws,
    )
    sums, gradients = rows.scan(work, *likelihood.data)[0]
    return sums[:, 0], rows.outward(gradients), sums[:, 1]


class NoiseScaling:
    """Whitens a linear model's coefficients exactly, under each draw's own noise sd.

    With few rows to spare that sd is uncertain by a large factor, and so is the spread of all that
    the data determine. Along each principal direction, the data supply a share s of the reference
    precision; if the noise's precision is multiplied by r, the whole is by a = 1 + (r - 1) s.
    """

    def __init__(
        self, objective: Regression, theta: Array, color_transpose: Callable[[Array], Array]
    ) -> None:
        rows = objective.rows
        likelihood = objective.likelihood
        design = rows.transposed_times(np.diag(np.sqrt(likelihood.precisions())))
        self._axes, sizes, _ = np.linalg.svd(color_transpose(design), full_matrices=False)
        self._shares = np.minimum(sizes[:, None] ** 2, 1)
        self._pull = self._axes.T @ color_transpose(likelihood.evaluate(theta).gradient[:, None])

    def at(
        self, white: Array, change: Array
    ) -> tuple[Array, Array, Callable[[Array], tuple[Array, Array]]]:
        """The moved points, minus the log Jacobian, and the map of a gradient back through them.

        ``change`` is that in the log of the noise's sd, which is the second gradient's argument.
        """
        axes = self._axes
        shares = self._shares
        ratio = np.exp(-2 * change)
        along = axes.T @ white
        precision = (1 - shares) + ratio * shares
        sd = precision**-0.5
        moved = white + axes @ ((sd - 1) * along - (ratio - 1) * self._pull / precision)

        def pull_back(gradient: Array) -> tuple[Array, Array]:
            own = axes.T @ gradient
            by_ratio = shares * (1 - own * along * sd) / 2 - own * self._pull / precision
            return gradient + axes @ ((sd - 1) * own), -2 * ratio * (by_ratio / precision).sum(0)

        return moved, np.log(precision).sum(0) / 2, pull_back
