"""The joint posterior of a regression's coefficients and hyperparameters, for a sampler."""

import itertools
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.moves import moves_of
from fastapprox.glm.objective import Regression
from fastapprox.glm.targets import rough_fit
from fastapprox.inference.target import Points, Target
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import log_hyperprior
from fastapprox.priors.prior import GaussianPrior

_FARTHEST = 150.0  # an unconstrained hyperparameter whose powers float64 still holds


class Joint(Target):
    """The coefficients, and after them those hyperparameters that have a prior.

    The coefficients are whitened by a fit under the hyperparameters' mean. A `Move` for each term
    carries its group effects from there to a chain's own hyperparameters.
    """

    def __init__(self, objective: Regression, hyper: Hyper, rng: np.random.Generator) -> None:
        self._sampled = np.array([each.prior is not None for each in objective.hyperparameters])
        self.hyper_names = tuple(itertools.compress(hyper.names, self._sampled))
        count, self.size = len(self.hyper_names), objective.dim + len(self.hyper_names)

        self._reference = objective.unconstrained(hyper.mean)
        given = objective.at(self._reference)
        self._q = q = rough_fit(given)
        self._whitening, self._moves = (
            q._form.whitening(),
            list(moves_of(given, self._reference, q)),
        )
        if self._moves:  # which bring their own priors
            assert given.prior.sd is not None
            sd = np.tile(given.prior.sd, objective.predictors)
            for move in self._moves:
                sd[move.block] = np.inf
            given = replace(
                given, prior=GaussianPrior.from_sds(given.prior.mean, sd[: objective.rows.p])
            )
        self._objective = given

        draws = np.array(list(map(objective.unconstrained, hyper.sample(64 + 8 * count, rng))))
        spread = np.cov(draws[:, self._sampled].T).reshape(count, count)
        spread += np.diag(np.where(spread.diagonal() > 1e-20, 1e-3 * spread.diagonal(), 0.04))
        self._hyper_root = np.eye(len(self._sampled))[:, self._sampled] @ np.linalg.cholesky(spread)
        self._drift = np.zeros((q.dim, count))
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
        objective, (white, free) = self._objective, np.split(position, [self._q.dim])
        values = self._reference[:, None] + self._hyper_root @ free
        inside = np.abs(values).max(0) < _FARTHEST
        values = np.where(inside, values, self._reference[:, None])
        theta = self._whitening.color(white + self._drift @ free) + self._q._theta[:, None]
        parts = [move.apply(theta, values) for move in self._moves]

        log_prior, slope, _ = log_hyperprior(objective.hyperparameters, values)
        loss, gradients = objective.at_draws(theta.T, True)
        assert gradients is not None
        loss, by_values, pulls = loss - log_prior.sum(0), -slope, np.ascontiguousarray(gradients.T)
        for move, part in zip(self._moves, parts, strict=True):
            loss += part.loss
            pulls[move.block] += part.pull
        by_theta = pulls.copy()
        for move, part in zip(self._moves[::-1], parts[::-1], strict=True):
            move.pull_back(part, by_theta, by_values)

        by_white = self._whitening.color_transpose(by_theta)
        gradient = np.vstack([by_white, self._hyper_root.T @ by_values + self._drift.T @ by_white])
        kept = np.vstack([objective.centring.to_user(theta), values[self._sampled]])
        return Points(position, np.where(inside, loss, np.inf), gradient, kept, pulls)

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """With the hyperparameters on their natural scale."""
        values = np.tile(self._reference, (*draws.shape[1:], 1))
        values[..., self._sampled] = np.moveaxis(draws[self._q.dim :], 0, -1)
        natural = self._objective.natural(values)[..., self._sampled]
        return np.concatenate([draws[: self._q.dim], np.moveaxis(natural, -1, 0)])
