"""The joint posterior of a regression's coefficients and hyperparameters, for a sampler."""

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.fitting.least_squares import condensed
from fastapprox.glm.mcmc.dispersion_draws import AtDispersions, NoiseScaling
from fastapprox.glm.mcmc.moves import moves_of
from fastapprox.glm.mcmc.targets import rough_fit
from fastapprox.glm.objective import Regression
from fastapprox.inference.target import Points, Target
from fastapprox.priors.dispersion import integrable
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import central_values, log_hyperprior, table_of

_FEW_SPARE = 10  # rows for each coefficient, below which the noise's sd is very uncertain
_MOST_WORK = 2e10  # in the singular value decomposition that then pays
_FARTHEST = 50.0  # from an unconstrained hyperparameter's reference, lest its powers overflow


class Joint(Target):
    """The coefficients, and after them those hyperparameters whose posterior is proper.

    The coefficients are whitened by a fit under the hyperparameters' mean. A `Move` for each term
    carries its group effects from there to a chain's own hyperparameters.
    """

    def __init__(self, objective: Regression, hyper: Hyper, rng: np.random.Generator) -> None:
        everything = objective.hyperparameters
        n = objective.rows.n
        self._sampled = np.array([integrable(each) for each in everything])
        self.hyper_names = tuple(each.name for each in everything if integrable(each))
        count = len(self.hyper_names)
        self.size = objective.dim + len(self.hyper_names)
        self._table = table_of(everything)
        draws = objective.unconstrained_draws(hyper)
        self._reference = central_values(self._table, draws)

        objective = condensed(objective) if objective.likelihood.family.quadratic else objective
        self._objective = given = objective.at(self._reference)
        self._q = q = rough_fit(given)
        self._whitening = q._form.whitening()
        self._between = given.centring.seen_from(q._centring)
        self._moves = list(moves_of(given, self._reference, q))
        self._terms = {term: own for term, own in given.terms.learned() if term.is_sampled}
        self._rest_of_prior = given.terms.apart_from_sampled(given.prior)
        dispersed = given.likelihood.dispersion and self._sampled[-1]
        self._dispersed = AtDispersions(given.likelihood) if dispersed else None
        self._scaling = None
        rows = given.rows
        few = n < _FEW_SPARE * q.dim and rows.in_memory and rows.n**2 * q.dim < _MOST_WORK
        if dispersed and few and given.likelihood.family.quadratic and not self._terms:
            theta = self._between.from_user(q._theta)
            self._scaling = NoiseScaling(given, theta, self._to_white)

        spread = np.cov(draws[:, self._sampled].T, ddof=0).reshape(count, count)
        # Where the fit gives no spread, that of a normal sample's log sd is a start.
        spread += np.diag(np.where(spread.diagonal() > 1e-20, 1e-3 * spread.diagonal(), 0.5 / n))
        self._hyper_root = np.eye(len(everything))[:, self._sampled] @ np.linalg.cholesky(spread)
        self._drift = np.zeros((q.dim, count))
        self._drift = self._measured_drift(rng)

    def _to_white(self, gradients: Array) -> Array:
        return self._whitening.color_transpose(self._between.gradient_to_user(gradients))

    def _likelihood_at(self, theta: Array, values: Array, by_values: Array) -> tuple[Array, Array]:
        """Its loss and gradient; that in a dispersion is added to ``by_values``."""
        if self._dispersed:
            loss, pulls, slope = self._dispersed.at(theta, values[-1])
            by_values[-1] += slope
            return loss, pulls
        loss, gradients = self._objective.likelihood.at_draws(theta.T, True)
        assert gradients is not None
        return loss, gradients.T

    @np.errstate(all="ignore")
    def _measured_drift(self, rng: np.random.Generator) -> Array:
        """How the whitened coefficients' mean moves with each hyperparameter."""
        white = self._whitening.draw(rng, 4)
        count = len(self.hyper_names)
        white = np.tile(np.hstack([white, -white]), 2)
        sides = np.repeat([0.5, -0.5], 8)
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
        objective = self._objective
        white = position[: self._q.dim]
        free = position[self._q.dim :]
        values = self._reference[:, None] + self._hyper_root @ free
        inside = np.abs(values - self._reference[:, None]).max(0) < _FARTHEST
        values = np.where(inside, values, self._reference[:, None])
        white = white + self._drift @ free
        if self._scaling:
            white, volume, unscale = self._scaling.at(white, values[-1] - self._reference[-1])
        theta = self._between.from_user(self._whitening.color(white) + self._q._theta[:, None])
        found = {term: term.weights_at(values[own].T) for term, own in self._terms.items()}
        parts = [move.apply(theta, found[move.term].weights) for move in self._moves]

        log_prior, slope, _ = log_hyperprior(self._table, values)
        penalties, prior_pulls, by_values = self._rest_of_prior(theta, values)
        by_values -= slope
        loss, pulls = self._likelihood_at(theta, values, by_values)
        loss = loss + penalties - log_prior.sum(0)
        pulls = np.add(pulls, prior_pulls, order="C")
        # Each term adds ½ Σ wₖ uᵀ Sₖ u - ½ log det Q, in every linear predictor.
        m = objective.predictors
        shape = m, objective.rows.p, -1
        by_weights = {}
        for term, own in self._terms.items():
            weights, log_det, _, log_det_rates = found[term]
            by_weights[term], pull = term.penalty(theta.reshape(shape)[:, term.index], weights)
            loss += np.vecdot(by_weights[term], weights) - m / 2 * log_det
            pulls.reshape(shape)[:, term.index] += pull
            by_values[own] -= m / 2 * log_det_rates.T

        by_theta = pulls.copy()
        for move, part in zip(self._moves[::-1], parts[::-1], strict=True):
            loss -= part.log_jacobian
            by_weights[move.term] += move.pull_back(part, by_theta)
        for term, own in self._terms.items():
            by_values[own] += np.einsum("cik,ck->ic", found[term].weight_rates, by_weights[term])

        by_white = self._to_white(by_theta)
        if self._scaling:
            by_white, by_noise = unscale(by_white)
            loss += volume
            by_values[-1] += by_noise
        gradient = np.vstack([by_white, self._hyper_root.T @ by_values + self._drift.T @ by_white])
        kept = np.vstack([objective.centring.to_user(theta), values[self._sampled]])
        return Points(position, np.where(inside, loss, np.inf), gradient, kept, pulls)

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """With the hyperparameters on their natural scale."""
        values = np.tile(self._reference, (*draws.shape[1:], 1))
        values[..., self._sampled] = np.moveaxis(draws[self._q.dim :], 0, -1)
        natural = self._objective.natural(values)[..., self._sampled]
        return np.concatenate([draws[: self._q.dim], np.moveaxis(natural, -1, 0)])
