"""A network's loss, on standardised inputs and targets."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.model import Fit, Objective
from fastapprox.network.outputs import Likelihood
from fastapprox.network.perceptron import Perceptron
from fastapprox.network.predictor import NetworkPredictor
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, Scale, limits
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.stated import Normal

# Activations are computed this many at a time, to stay in cache.
_BLOCK_SIZE = 2**15
_JACOBIAN_SIZE = 2**22
# Too little noise at first is safe; too much explains the signal away for good.
NOISE = Scale("noise_sd", math.log(0.1), math.log(1e-3), math.inf, empirical=True)


@dataclass(frozen=True, eq=False)
class NetworkObjective(Objective):
    """The loss of a network, with its hyperparameters at ``values``.

    Attributes
    ----------
    X, y : ndarray
        ``X`` has a leading column of ones, and ``y`` a column for each output.
    terms : Prior or GaussianPrior
        The first has an sd to learn for each layer.
    known_noise : float or None
        The sd of the targets: 1 for classes, and None if it is to be learned.
    values : ndarray
        The logs of the layers' sds and then of the noise's, as far as they are learned.
    """

    predictor: NetworkPredictor
    X: Array
    y: Array
    terms: Prior | GaussianPrior
    known_noise: float | None
    values: Array

    def __post_init__(self) -> None:
        vars(self).update(dim=self.net.dim)

    @property
    def net(self) -> Perceptron:
        """The network's arithmetic."""
        return self.predictor.net

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood of its outputs."""
        return self.predictor.likelihood

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.X)

    @property
    def layer_scales(self) -> tuple[Hyperparameter, ...]:
        """What a fit is to learn of the prior."""
        return self.terms.hyperparameters if isinstance(self.terms, Prior) else ()

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """All that a fit is to learn."""
        return (*self.layer_scales, *[NOISE] * (self.known_noise is None))

    @cached
    def prior(self) -> GaussianPrior:
        """The prior at these values."""
        return self.terms.at(self.values) if isinstance(self.terms, Prior) else self.terms

    @cached
    def precisions(self) -> Array:
        """The diagonal of the prior's precision."""
        return np.array(self.prior.precision.precision_diagonal())

    @property
    def noise(self) -> float:
        """The sd of the targets."""
        return self.known_noise or math.exp(self.values[-1])

    @property
    def constant(self) -> float:
        """That of the prior and the likelihood, for targets in their original units."""
        each = LOG_2PI / 2 + math.log(self.noise * self.predictor.y_scale)
        return self.prior.constant + self.predictor.regression * self.n_rows * each

    def at(self, values: Array) -> "NetworkObjective":
        """The same with these values, or the nearest within their limits."""
        return replace(self, values=np.clip(values, *limits(self.hyperparameters)))

    def without(self, rows: Array) -> "NetworkObjective":
        """The same on the other rows."""
        return replace(self, X=np.delete(self.X, rows, 0), y=np.delete(self.y, rows, 0))

    def unconstrained(self, sds: Sequence[float] | Array, noise: float) -> Array:
        """The values for these sds of the layers and of the noise, as far as they are learned."""
        learned = [*sds[: len(self.layer_scales)], *[noise] * (self.known_noise is None)]
        return np.log(np.maximum(learned, 1e-300))

    def reported(self, fit: Fit, **options: Any) -> Fit:
        """A fit with these values: in its prior, its hyperparameters and its predictor."""
        sds = np.exp(self.values[: len(self.layer_scales)])
        prior = None
        if len(sds):
            prior = Normal(0.0, np.repeat(sds, [s.stop - s.start for s in self.net.weight_spans()]))
        mode = np.append(sds, self.noise * self.predictor.y_scale)[: len(self.values)]
        return replace(
            fit,
            prior=prior,
            hyper=Hyper([each.name for each in self.hyperparameters], mode, [mode]),
            predictor=replace(self.predictor, weight_sds=sds, noise=self.noise, **options),
        )

    def start(self) -> Array:
        """Fixed weights that break the symmetry between units."""
        return self.random_start(np.random.default_rng(0))

    def random_start(self, rng: np.random.Generator) -> Array:
        """Draws from the prior, but never so wide that units begin saturated."""
        sd = np.empty(self.dim)
        for block in self.net.blocks(sd):
            block[:] = len(block) ** -0.5
        if self.prior.mean.any():
            sd *= 1e-3  # An informative prior knows better.
        sd = np.minimum(sd, self.precisions**-0.5)
        return self.prior.mean + sd * rng.standard_normal(self.dim)

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient."""
        losses, gradients = self.prior.penalty(draws)
        for some, inputs, output, y in self._passes(draws):
            losses[some] += self.likelihood.loss(output, y) / self.noise**2
            if gradient:
                slope = self.likelihood.slope(output, y) / self.noise**2
                gradients[some] += self.net.backward(draws[some], inputs, slope)
        return losses + self.constant, gradients if gradient else None

    def hessian(self, theta: Array) -> Array:
        """The exact Hessian, which unlike the Gauss-Newton matrix may be indefinite."""
        hessian = self._hessian_times_rows(theta, np.eye(self.dim))
        return (hessian + hessian.T) / 2

    def hessian_times(self, theta: Array, vector: Array) -> Array:
        """The exact Hessian times a vector."""
        return self._hessian_times_rows(theta, vector[None])[0]

    def gauss_newton(self, theta: Array, diagonal: bool) -> Array:
        """The lower triangle of the likelihood's Gauss-Newton matrix, or its diagonal."""
        gram = np.zeros(self.dim if diagonal else (self.dim, self.dim))
        size = max(64, _JACOBIAN_SIZE // self.dim)
        for start in range(0, self.n_rows, size):
            inputs, output = self.net.forward(theta, self.X[start : start + size])
            slopes = self.likelihood.curvature_root(output) / self.noise
            self.net.add_gram(gram, theta, inputs, slopes)
        return gram

    def _passes(self, draws: Array) -> Iterator[tuple[slice, list[Array], Array, Array]]:
        """Forward passes that cover every draw and row: the draws, inputs, output and targets."""
        rows = min(self.n_rows, max(64, _BLOCK_SIZE // max(self.net.sizes[1:])))
        count = max(1, _BLOCK_SIZE // (rows * max(self.net.sizes[1:])))
        for first in range(0, len(draws), count):
            some = slice(first, first + count)
            for start in range(0, self.n_rows, rows):
                inputs, output = self.net.forward(draws[some], self.X[start : start + rows])
                yield some, inputs, output, self.y[start : start + rows]

    def _hessian_times_rows(self, theta: Array, vectors: Array) -> Array:
        """By the complex step: nothing is subtracted, so a tiny step is exact to rounding."""
        step = 1e-20 / (np.abs(vectors).max() or 1.0)
        draws = theta + 1j * step * vectors
        products = self.prior.precision.times(vectors.T).T
        for some, inputs, output, y in self._passes(draws):
            slope = self.likelihood.slope(output, y) / self.noise**2
            products[some] += self.net.backward(draws[some], inputs, slope).imag / step
        return products
