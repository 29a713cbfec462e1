"""A network's loss, on standardised inputs and targets."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form
from fastapprox.inference.model import Predictor
from fastapprox.network.perceptron import Normals
from fastapprox.network.predictor import NetworkPredictor
from fastapprox.network.protocols import Layered, WeightPrior
from fastapprox.priors.stated import Normal

# Activations are computed this many at a time, to stay in cache.
_BLOCK_SIZE = 2**15
_JACOBIAN_SIZE = 2**22
# Outputs, over all rows, from which `spill` is estimated.
_SPILL_SIZE = 1024
_SD_FLOOR, _SD_CAP = 1.0, 5.0
_NOISE_FLOOR = 1e-3


class NetworkObjective(Layered):
    """The loss of ``predictor``'s network on ``X``, which has a leading column of ones."""

    def __init__(
        self,
        predictor: NetworkPredictor,
        X: Array,
        y: Array,
        prior: WeightPrior,
        given_prior: object,
        noise: float | None,
    ) -> None:
        self._predictor, self._X, self._y, self._given_prior = predictor, X, y, given_prior
        self._net, self._likelihood = predictor.net, predictor.likelihood
        self.dim, self.n_rows, self.prior = self._net.dim, len(X), prior
        self.learned = self._net.weight_spans() if given_prior is None else ()
        self.learns_noise = noise is None
        # Too little noise at first is safe; too much explains the signal away for good.
        self.noise = 0.1 if noise is None else noise

    def start(self) -> Array:
        """Fixed weights that break the symmetry between units."""
        return self.random_start(np.random.default_rng(0))

    def random_start(self, rng: np.random.Generator) -> Array:
        """Draws from the prior, but never so wide that units begin saturated."""
        sd = np.empty(self.dim)
        for block in self._net.blocks(sd):
            block[:] = len(block) ** -0.5
        if self.prior.mean.any():
            sd *= 1e-3  # An informative prior knows better.
        sd = np.minimum(sd, self.prior.precisions**-0.5)
        return self.prior.mean + sd * rng.standard_normal(self.dim)

    def with_sds(self, sds: Sequence[float] | Array, noise: float) -> "NetworkObjective":
        """A copy with these learned sds, raised to their floors. A known noise stays as it is."""
        new = copy.copy(self)
        if self.learned:
            every = np.ones(self.dim)
            for span, sd, inputs in zip(self.learned, sds, self._net.sizes, strict=False):
                every[span] = min(max(sd, _SD_FLOOR / inputs**0.5), _SD_CAP)
            new.prior = WeightPrior(self.prior.mean, Diagonal(every))
        if self.learns_noise:
            new.noise = max(noise, _NOISE_FLOOR)
        return new

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient."""
        losses, gradients = self.prior.loss_and_gradient(draws)
        for some, inputs, output, y in self._passes(draws):
            losses[some] += self._likelihood.loss(output, y) / self.noise**2
            if gradient:
                slope = self._likelihood.slope(output, y) / self.noise**2
                gradients[some] += self._net.backward(draws[some], inputs, slope)
        return losses + self._constant(self.n_rows), gradients if gradient else None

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
            inputs, output = self._net.forward(theta, self._X[start : start + size])
            slopes = self._likelihood.curvature_root(output) / self.noise
            self._net.add_gram(gram, theta, inputs, slopes)
        return gram

    def spill(self, theta: Array, form: Form) -> float:
        """The training log loss of the linearised predictions, less that of ``theta`` alone."""
        if self._predictor.regression:  # Its linearised posterior is exactly Gaussian.
            return 0.0
        rows = np.random.default_rng(0).permutation(self.n_rows)
        rows = rows[: max(32, _SPILL_SIZE // self._y.shape[1])]
        X, y = self._X[rows], self._y[rows]
        p = replace(self._predictor, linearised=True).averaged(theta, form, X)
        right = (p * y).sum(axis=1) if y.shape[1] > 1 else np.where(y, p, 1 - p)
        alone = self._likelihood.loss(self._net.forward(theta, X)[1], y)
        return float(-np.log(np.maximum(right, 1e-6)).sum() - alone) * self.n_rows / len(rows)

    def squared_error(self, theta: Array) -> float:
        """The sum of a regression's squared residuals."""
        return sum(float(np.square(out - y).sum()) for _, _, out, y in self._passes(theta[None]))

    def expected_loss(
        self, mean: Array, variance: Array, rows: Array, normal: Normals
    ) -> tuple[float, float]:
        """Unbiased estimates of minus the log likelihood of ``rows``, and their squared error."""
        output = self._net.noisy_forward(mean, variance, self._X[rows], normal)[0]
        loss = float(self._likelihood.loss(output, self._y[rows]))
        return loss / self.noise**2 + self._constant(len(rows)), 2 * loss

    def expected_gradients(
        self, mean: Array, variance: Array, rows: Array, normal: Normals
    ) -> tuple[Array, Array, float]:
        """That loss's gradients in ``mean`` and ``variance``, and the squared error, in float32."""
        X, y = (part.take(rows, axis=0).astype(np.float32) for part in (self._X, self._y))
        output, backward = self._net.noisy_forward(mean, variance, X, normal)
        slope = self._likelihood.slope(output, y)
        return *backward(slope * np.float32(self.noise**-2)), float(np.vdot(slope, slope))

    def outcome(self, linearised: bool) -> tuple[object, Predictor, tuple[str, ...]]:
        """The prior as used, the predictor, and notes on what was learned."""
        prior, notes, sds = self._given_prior, [], self.sds
        if self.learned:
            prior = Normal(0.0, np.repeat(sds, [span.stop - span.start for span in self.learned]))
            notes.append(f"Learned weight sds, by layer: {', '.join(f'{s:.3g}' for s in sds)}.")
        if self.learns_noise:
            notes.append(f"Learned noise_sd: {self.noise * self._predictor.y_scale:.4g}.")
        predictor = replace(
            self._predictor, linearised=linearised, weight_sds=sds, noise=self.noise
        )
        return prior, predictor, tuple(notes)

    def _constant(self, rows: int) -> float:
        """The likelihood's constant, for targets in their original units."""
        if not self._predictor.regression:
            return 0.0
        return rows * float(np.log(np.sqrt(2 * np.pi) * self.noise * self._predictor.y_scale))

    def _passes(self, draws: Array) -> Iterator[tuple[slice, list[Array], Array, Array]]:
        """Forward passes that cover every draw and row: the draws, inputs, output and targets."""
        rows = min(self.n_rows, max(64, _BLOCK_SIZE // max(self._net.sizes[1:])))
        count = max(1, _BLOCK_SIZE // (rows * max(self._net.sizes[1:])))
        for first in range(0, len(draws), count):
            some = slice(first, first + count)
            for start in range(0, self.n_rows, rows):
                inputs, output = self._net.forward(draws[some], self._X[start : start + rows])
                yield some, inputs, output, self._y[start : start + rows]

    def _hessian_times_rows(self, theta: Array, vectors: Array) -> Array:
        """By the complex step: nothing is subtracted, so a tiny step is exact to rounding."""
        step = 1e-20 / (np.abs(vectors).max() or 1.0)
        draws = theta + 1j * step * vectors
        products = self.prior.form.times(vectors.T).T
        for some, inputs, output, y in self._passes(draws):
            slope = self._likelihood.slope(output, y) / self.noise**2
            products[some] += self._net.backward(draws[some], inputs, slope).imag / step
        return products
