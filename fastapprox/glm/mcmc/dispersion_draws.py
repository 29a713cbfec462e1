"""A likelihood at many draws, each of which has a dispersion of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.family import Responses, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression

_DEGREE = 14  # on an interval of length 1, which leaves an error near rounding
_STEP = 1e-6  # of a forward difference. Its error costs the sampler some speed, and no exactness.


class AtDispersions:
    """The loss with its constant, for a family whose dispersion is sampled."""

    def __init__(self, likelihood: Likelihood) -> None:
        assert likelihood.dispersion is not None and likelihood.observed is not None
        self._own, self._observed = likelihood.dispersion, likelihood.observed
        self._likelihood, self._family = likelihood, likelihood.dispersed
        self._pieces: dict[int, tuple[Array, Array]] = {}
        y, _, offset = one = Responses(np.ones(1))
        self._only_power = self._family.standardised(y, offset, 2.0)[0] is one.y
        self._unit = likelihood.given(1.0)

    def _piece(self, index: int) -> tuple[Array, Array]:
        """The constant and its slope as Chebyshev series, which spares each draw a pass."""
        if index not in self._pieces:
            middle = self._own.low + index + 0.5
            nodes = chebyshev.chebpts1(_DEGREE + 1)
            constants = [self._likelihood.at(middle + x / 2).constant for x in nodes]
            series = chebyshev.chebfit(nodes, constants, _DEGREE)
            self._pieces[index] = series, np.append(2 * chebyshev.chebder(series), 0)
        return self._pieces[index]

    def _constants(self, values: Array) -> Array:
        """Each draw's constant and its slope, of shape (2, draws)."""
        indices, within = np.divmod(values - self._own.low, 1)
        series = np.array([self._piece(index) for index in indices.astype(int).tolist()])
        polynomials = np.cos(np.outer(np.arccos(2 * within - 1), np.arange(_DEGREE + 1)))
        return np.einsum("ktd,kd->tk", series, polynomials)

    def at(self, theta: Array, values: Array) -> tuple[Array, Array, Array]:
        """The loss at each column of ``theta``, and its gradients in that and in ``values``."""
        own, family = self._own, self._family
        held = np.clip(values, own.low, own.high)  # nothing changes below, and nothing lies above
        dispersions = own.natural(held + np.array([[0], [_STEP]]))
        if self._only_power:
            loss, pulls = self._unit.at_draws(theta.T, True)
            assert pulls is not None
            losses, pulls = np.array([loss, loss]), pulls.T
        else:
            losses, pulls = self._standardised(theta, dispersions)
        powers, (constant, slope) = family.power(dispersions), self._constants(held)
        losses *= powers
        slope += (losses[1] - losses[0]) / _STEP
        return (
            np.where(values > held, np.inf, losses[0] + constant),
            pulls * powers[0],
            slope * (held == values),
        )

    def _standardised(self, theta: Array, dispersions: Array) -> tuple[Array, Array]:
        """The kernel's loss under both rows of ``dispersions``, and its gradient under one."""
        rows, family, draws = self._likelihood.rows, self._family, theta.shape[1]
        bias, slopes = rows.inward(theta)

        def step(total: Sums, block: Block, y: Array, frequency: Any, offset: Any) -> None:
            eta, offset = block.times(bias, slopes).T, 0 * y if offset is None else offset
            for side, dispersion in enumerate(dispersions[:, :, None]):
                z, shift = family.standardised(y, offset, dispersion)
                terms = family.terms((eta + shift).ravel(), z.ravel())[:2].reshape(2, draws, -1)
                loss, slope = weighted(terms, frequency)
                total[0][side] += loss.sum(1)
                if not side:
                    block.add_transposed(slope.T, total[1])

        work = Pass(
            step,
            lambda: Sums([np.zeros((2, draws)), np.zeros((rows.d + 1, draws))]),
            cost=draws,
            total_size=rows.d * draws,
            least_rows=128,
            extra=4 * draws,
        )
        losses, sums = rows.scan(work, *self._observed)[0]
        return losses, rows.outward(sums)


class NoiseScaling:
    """Whitens a linear model's coefficients exactly, under each draw's own noise sd.

    With few rows to spare that sd is uncertain by a large factor, and so is the spread of all that
    the data determine. Along each principal direction, the data supply a share s of the reference
    precision; if the noise's precision is multiplied by r, the whole is by a = 1 + (r - 1) s.
    """

    def __init__(
        self, objective: Regression, theta: Array, color_transpose: Callable[[Array], Array]
    ) -> None:
        rows, likelihood = objective.rows, objective.likelihood
        precisions: Any = likelihood.data.weight
        design = rows.transposed_times(np.diag(np.sqrt(precisions)))
        self._axes, sizes, _ = np.linalg.svd(color_transpose(design), full_matrices=False)
        self._shares = np.minimum(sizes[:, None] ** 2, 1)
        self._pull = self._axes.T @ color_transpose(likelihood.evaluate(theta).gradient[:, None])

    def at(
        self, white: Array, change: Array
    ) -> tuple[Array, Array, Callable[[Array], tuple[Array, Array]]]:
        """The moved points, minus the log Jacobian, and the map of a gradient back through them.

        ``change`` is that in the log of the noise's sd, which is the second gradient's argument.
        """
        axes, shares, ratio = self._axes, self._shares, np.exp(-2 * change)
        along, precision = axes.T @ white, (1 - shares) + ratio * shares
        sd = precision**-0.5
        moved = white + axes @ ((sd - 1) * along - (ratio - 1) * self._pull / precision)

        def pull_back(gradient: Array) -> tuple[Array, Array]:
            own = axes.T @ gradient
            by_ratio = shares * (1 - own * along * sd) / 2 - own * self._pull / precision
            return gradient + axes @ ((sd - 1) * own), -2 * ratio * (by_ratio / precision).sum(0)

        return moved, np.log(precision).sum(0) / 2, pull_back
