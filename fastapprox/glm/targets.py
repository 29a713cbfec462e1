"""Regressions as a sampler sees them: with group effects, and with more columns than rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import principal_moves
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.ep import ep
from fastapprox.glm.laplace import laplace
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.glm.solvers.solver import Solved
from fastapprox.glm.solvers.subspace import SubspaceSolver, rows_spanned
from fastapprox.inference.settings import Settings
from fastapprox.inference.target import Points, Target, Whitened
from fastapprox.kernels.linalg import tiles
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import log_hyperprior
from fastapprox.priors.levels import Levels
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.terms import Correlated

_MOST_CONDITIONED = 200  # fixed effects on which the levels' variances are conditioned
_MOST_FOR_EP = 2000  # coefficients; beyond, its sweeps cost more than they save the sampler
_FARTHEST = 150.0  # an unconstrained hyperparameter whose powers float64 still holds


def starts_by_ep(objective: Regression) -> bool:
    """Whether EP's Gaussian is worth its cost, where `Hierarchical` or `Marginalised` fit none."""
    plain = not objective.hyperparameters and not is_wide(objective)
    return plain and objective.rows.in_memory and objective.dim <= _MOST_FOR_EP


def _settings() -> Settings:
    return Settings("auto", 0.05, 50, None, np.random.default_rng(0))


def _rough_fit(objective: Regression) -> Gaussian:
    """A Gaussian that is good enough to whiten by."""
    solver = choose_solver(objective, "laplace", _settings())
    by_ep = objective.predictors == 1 and objective.dim - objective.levels <= _MOST_FOR_EP
    fit = solver.run(ep if by_ep and solver.exact else laplace, objective, _settings(), None).fit
    return Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring)


class Marginalised(Whitened):
    """The data see only the span of the rows, so chains run there; the rest is the prior's."""

    def __init__(self, objective: Regression) -> None:
        def method(small: Regression, *rest: Any) -> Solved:
            solved = (ep if small.predictors == 1 else laplace)(small, *rest)
            Whitened.__init__(
                self, small, Gaussian._of(solved.fit.mean, solved.fit.form, Centring())
            )
            return solved

        self._lifted: Any = SubspaceSolver().run(method, objective, _settings(), None).fit
        self.size, self._predictors = objective.dim, objective.predictors

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """Lift each draw, and add an independent one of what the data cannot see."""
        fit, basis = self._lifted, self._lifted.form.basis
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


def _coupled_root(term: Any, predictors: int, values: Array) -> Array:
    """The root of the covariance of a level's effects in all the linear predictors."""
    root = (
        term.root(values)
        if isinstance(term, Correlated)
        else np.exp(values)[..., None] * np.eye(values.shape[-1])
    )
    return root if predictors == 1 else np.kron(np.linalg.cholesky(coupling(predictors)), root)


def _level_covariances(q: Gaussian, positions: Array, moves: Array) -> Array:
    """Given the fixed effects, whose uncertainty all levels share and no prior sd changes."""
    size = positions.shape[1]
    within = q._form.entries(positions.repeat(size, 1).ravel(), np.tile(positions, size).ravel())
    return within.reshape(-1, size, size) - moves[positions] @ moves[positions].mT


class Hierarchical(Target):
    """The coefficients, and after them those hyperparameters that have a prior.

    The coefficients are whitened by a fit under the hyperparameters' mean, and `Levels` carries
    the group effects from there to a chain's own hyperparameters.
    """

    def __init__(self, objective: Regression, hyper: Hyper, rng: np.random.Generator) -> None:
        everything, m = objective.hyperparameters, objective.predictors
        self._sampled = np.array([each.prior is not None for each in everything])
        self._hyperparameters = [each for each in everything if each.prior is not None]
        self.hyper_names = tuple(each.name for each in self._hyperparameters)
        self.size = objective.dim + len(self.hyper_names)

        reference = objective.unconstrained(hyper.mean)
        self._reference, given = reference, objective.at(reference)
        self._q = q = _rough_fit(given)
        self._whitening, fixed = q._form.whitening(), objective.fixed_effects[:_MOST_CONDITIONED]
        moves = principal_moves(q._form, fixed) if len(fixed) else np.empty((q.dim, 0))
        assert given.prior.sd is not None
        sd, self._terms = given.prior.sd.copy(), []
        for term, own in objective.terms.split(np.arange(len(everything))):
            if len(own) and self._sampled[own].all():
                block = term.positions.reshape(-1, len(_coupled_root(term, 1, reference[own])))
                block = np.hstack([block + first for first in range(0, q.dim, q.dim // m)])
                moments = q._theta[block], _level_covariances(q, block, moves)
                levels = Levels(partial(_coupled_root, term, m), reference[own], *moments)
                self._terms.append((block.T, np.cumsum(self._sampled)[own] - 1, levels))
                sd[term.positions] = np.inf
        self._objective = replace(given, prior=GaussianPrior.from_sds(given.prior.mean, sd))

        count = len(self.hyper_names)
        draws = np.array(list(map(objective.unconstrained, hyper.sample(64 + 8 * count, rng))))
        spread = np.cov(draws[:, self._sampled].T).reshape(count, count)
        spread += np.diag(np.where(spread.diagonal() > 1e-20, 1e-3 * spread.diagonal(), 0.04))
        self._hyper_root, self._drift = np.linalg.cholesky(spread), np.zeros((q.dim, count))
        self._drift = self._measured_drift(rng)

    @np.errstate(all="ignore")
    def _measured_drift(self, rng: np.random.Generator) -> Array:
        """How the whitened coefficients' mean moves with each hyperparameter."""
        white, count = self._whitening.draw(rng, 4), len(self.hyper_names)
        white, sides = np.tile(np.hstack([white, -white]), 2), np.repeat([0.5, -0.5], 8)
        # The same points on both sides, so that their own gradients cancel.
        points = (self.at(np.vstack([white, np.outer(axis, sides)])) for axis in np.eye(count))
        slopes = np.column_stack([each.gradient[:-count] @ sides / 4 for each in points])
        return -np.where(np.isfinite(slopes), slopes, 0.0)

    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        """Positions drawn from the approximation."""
        hyper = rng.standard_normal((len(self.hyper_names), chains))
        return np.vstack([self._whitening.draw(rng, chains), hyper])

    def at(self, position: Array) -> Points:
        """Evaluate at each column."""
        white, free = position[: self._q.dim], position[self._q.dim :]
        values = self._reference[self._sampled, None] + self._hyper_root @ free
        inside = np.abs(values).max(0) < _FARTHEST
        values *= inside
        theta = self._whitening.color(white + self._drift @ free) + self._q._theta[:, None]
        parts = [levels.at(theta[block], values[own]) for block, own, levels in self._terms]
        for (block, _, _), part in zip(self._terms, parts, strict=True):
            theta[block] = part.values
        loss, gradients = self._objective.at_draws(theta.T, True)
        assert gradients is not None
        log_prior, slope, _ = log_hyperprior(self._hyperparameters, values)
        loss, by_values = loss - log_prior.sum(0), -slope
        pulls = np.ascontiguousarray(gradients.T)
        by_theta = pulls.copy()
        for (block, own, _), part in zip(self._terms, parts, strict=True):
            pulls[block], by_theta[block], by_own = part.pull_back(pulls[block])
            loss += part.loss
            by_values[own] += by_own
        by_white = self._whitening.color_transpose(by_theta)
        by_free = self._hyper_root.T @ by_values + self._drift.T @ by_white
        shown = np.vstack([self._objective.centring.to_user(theta), values])
        return Points(
            position, np.where(inside, loss, np.inf), np.vstack([by_white, by_free]), shown, pulls
        )

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """With the hyperparameters on their natural scale."""
        values = np.tile(self._reference, (*draws.shape[1:], 1))
        values[..., self._sampled] = np.moveaxis(draws[self._q.dim :], 0, -1)
        natural = self._objective.natural(values)[..., self._sampled]
        return np.concatenate([draws[: self._q.dim], np.moveaxis(natural, -1, 0)])
