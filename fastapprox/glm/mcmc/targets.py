"""The rough fits that whiten a regression for a sampler, and the targets of small and wide ones."""

from typing import Any

import numpy as np

from fastapprox._arguments import lazy_rng
from fastapprox._types import Array
from fastapprox.design.blocks import TILED_COLUMNS
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.least_squares import condensed
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.glm.solvers.solver import Solved
from fastapprox.glm.solvers.subspace import SubspaceSolver, rows_spanned
from fastapprox.inference.sampler import CHAINS
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Points, Target, Whitened
from fastapprox.kernels.draws import ROWS, packed_losses, zeros_for
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.tiles import TALL, padded

_MOST_PACKED = 2**17  # entries; with more, a general pass can share them among threads
_MOST_FOR_EP = 2000  # coefficients; beyond, its sweeps cost more than they save the sampler


def starts_by_ep(objective: Regression) -> bool:
    """Whether EP's Gaussian is worth its cost, where the target fits none of its own."""
    plain = not objective.hyperparameters and not is_wide(objective)
    return plain and objective.rows.in_memory and objective.dim <= _MOST_FOR_EP


def rough_settings(start: Array | None = None) -> Settings:
    """For a fit that need only come near."""
    return Settings("auto", 0.05, 50, start, lazy_rng(0))


def rough_fit(objective: Regression) -> Gaussian:
    """A Gaussian that is good enough to whiten by."""
    solver = choose_solver(objective, "laplace", rough_settings())
    by_ep = objective.predictors == 1 and objective.dim - objective.levels <= _MOST_FOR_EP
    fit = solver.run(
        ep if by_ep and solver.exact else laplace, objective, rough_settings(), None
    ).fit
    return Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring)


class Packed(Whitened):
    """A small regression with the whitening multiplied into its rows, so a step is one kernel call.

    A general pass over so few rows would spend most of its time in Python. It gives no pulls.
    """

    def __init__(self, objective: Regression, q: Gaussian) -> None:
        super().__init__(objective, q)
        rows = objective.rows
        likelihood = objective.likelihood
        root = self._whitening.color(np.eye(q.dim))
        self._user = q._centring.to_user(root), q.mean[:, None]
        mean = self._between.from_user(q._theta)
        root = self._between.from_user(root)
        self._prior = root.T @ objective.prior.precision.times(root)
        self._pull = root.T @ objective.prior.penalty(mean)[1][:, None]
        stride = padded(max(q.dim + TALL, CHAINS))
        height = max(ROWS, q.dim + TALL)
        self._packed = zeros_for((1, rows.n + TALL, stride))[0]
        self._space = zeros_for((3, height, stride))
        self._packed[: rows.n, : q.dim] = rows.times(root)
        y, weight, offset = likelihood.data.arrays
        offset = frozen(rows.times(mean)[:, 0] + (offset if offset.size else 0))
        self._terms = likelihood.pointwise.integrand, y, weight, offset

    def at(self, position: Array) -> Points:
        """Evaluate at each of the sampler's chains."""
        position = np.ascontiguousarray(position)
        assert position.shape == (self.size, CHAINS)
        pull = self._prior @ position + self._pull
        loss = np.einsum("ij,ij->j", position, pull + self._pull) / 2
        gradient = np.empty(pull.shape)
        packed_losses(self._packed, self._terms, position, self._space, loss, gradient)
        return Points(
            position, loss, gradient + pull, self._user[0] @ position + self._user[1], pull[:0]
        )


def _whitened(objective: Regression, q: Gaussian) -> Whitened:
    rows = objective.rows
    small = (
        rows.in_memory
        and q.dim <= TILED_COLUMNS
        and rows.n * q.dim <= min(_MOST_PACKED, 4 * rows.work)
    )
    return (Packed if small and objective.predictors == 1 else Whitened)(objective, q)


def quickest_target(objective: Regression, q: Gaussian) -> Target:
    """For a regression whose hyperparameters, if it has any, are held."""
    objective = condensed(objective) if objective.likelihood.family.quadratic else objective
    return Marginalised(objective) if is_wide(objective) else _whitened(objective, q)


class Marginalised(Target):
    """The data see only the span of the rows, so chains run there; the rest is the prior's."""

    def __init__(self, objective: Regression) -> None:
        def method(small: Regression, *rest: Any) -> Solved:
            solved = (ep if small.predictors == 1 else laplace)(small, *rest)
            self._q = Gaussian._of(solved.fit.mean, solved.fit.form, Centring())
            self._small = _whitened(small, self._q)
            return solved

        self._lifted: Any = SubspaceSolver().run(method, objective, rough_settings(), None).fit
        self.size = objective.dim
        self._predictors = objective.predictors

    def at(self, position: Array) -> Points:
        """Evaluate the small problem at each column."""
        return self._small.at(position)

    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        """Positions drawn from its approximation."""
        return self._small.draw(rng, chains)

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """Lift each draw, and add an independent one of what the data cannot see."""
        fit = self._lifted
        basis = self._lifted.form.basis
        columns = draws.reshape(len(draws), -1) - self._q._theta[:, None]
        unseen = Subspace(basis, Dense(np.zeros((len(draws), len(draws))), True))
        lifted = np.empty((self.size, columns.shape[1]))
        for part in tiles(columns.shape[1], step=max(64, 2**18 // self.size)):
            theta = unseen.draw(rng, part.stop - part.start) + fit.mean[:, None]
            theta += basis.lift(columns[:, part], basis.sd**2, self._predictors)
            lifted[:, part] = fit.centring.to_user(theta)
        return lifted.reshape(self.size, *draws.shape[1:])


def is_wide(objective: Regression) -> bool:
    """Whether `Marginalised` would save much."""
    spanned = None if objective.flat_slopes else rows_spanned(objective)
    return spanned is not None and 2 * spanned <= objective.rows.d and spanned <= _MOST_FOR_EP
