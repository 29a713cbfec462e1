"""A network's predictions, averaged over a Gaussian on its weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fastapprox._arguments import as_real, check_size
from fastapprox._cached import cached
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.design.inputs import as_rows, read_matrix, refuse_non_finite
from fastapprox.families.logistic import LogisticFamily
from fastapprox.gaussian.form import Form, Rooted
from fastapprox.gaussian.gaussian import Gaussian, normal_quantile
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.model import Predictor
from fastapprox.inference.noise import BINARY, CLASSES, NORMAL
from fastapprox.network.outputs import Likelihood, likelihood_for
from fastapprox.network.perceptron import Perceptron, Tangent
from fastapprox.tabular.columns import by_position
from fastapprox.tabular.encoding import Encoding

# The same draws serve every call and row, so a row's prediction does not depend on its company.
_DRAWS = 1000
_PAIRS_AT_ONCE = 5
_BLOCK_SIZE = 2**21
# In a column's sds: a value this far from any seen in training is outside the data.
_UNSEEN = 0.3
# Draws with more numbers than this are made again for each block of rows.
_KEPT_SIZE = 2**26


def dense_rows(X: Any, encoding: Encoding | None) -> tuple[Array, Encoding | None]:
    """``X`` as a finite float64 matrix, and how its columns were read."""
    matrix, encoding = read_matrix(X, encoding)
    check_size(matrix.shape, "A Network, which keeps X dense,", "Give it fewer rows or columns.")
    if not isinstance(matrix, np.ndarray):
        matrix = as_real(matrix.toarray(), "X")
    rows = np.ascontiguousarray(matrix, np.float64)
    if not np.isfinite(rows).all():
        refuse_non_finite(as_rows(rows), None if encoding is None else encoding.names)
    return rows, encoding


def coverage_of(inputs: Array) -> Array:
    """Four rows: each column's least value, the two ends of its widest gap, and its greatest."""
    ordered = np.sort(np.vstack([inputs[:1], inputs]), axis=0)
    widest = np.diff(ordered, axis=0).argmax(axis=0)
    columns = np.arange(inputs.shape[1])
    return np.array(
        [ordered[0], ordered[widest, columns], ordered[widest + 1, columns], ordered[-1]]
    )


@dataclass(frozen=True, eq=False)
class NetworkPredictor(Predictor):
    """The shape and scaling of a network, and what a fit learned of it.

    Attributes
    ----------
    linearised : bool
        Whether outputs are linearised in the weights, as Gauss-Newton assumes, or sampled.
    weight_sds, noise
        The learned sds; the noise is in units of ``y_scale``.
    coverage : ndarray or None
        From `coverage_of`, for a fit whose bands do not widen where there were no data.
    shrinkage : float or None
        Multiplies the sds of the linearised logits. None if the fits are not to learn one.
    seen_variance : float
        The largest mean variance of a training row's logits. What lies beyond is not shrunk.
    anchor : ndarray or None
        The weights at which the outputs are linearised, through updates and `forget`. If None,
        at the mean.
    seen_rows : float
        The weight of the rows that Laplace's method has fitted, over a chain of updates.
    """

    model_name: ClassVar[str] = "Network"

    sizes: tuple[int, ...]
    regression: bool
    encoding: Encoding | None
    x_center: Array
    x_scale: Array
    y_center: float = 0.0
    y_scale: float = 1.0
    linearised: bool = False
    weight_sds: Array | None = None
    noise: float | None = None
    coverage: Array | None = None
    shrinkage: float | None = None
    seen_variance: float = 0.0
    anchor: Array | None = None
    seen_rows: float = 0.0

    @cached
    def net(self) -> Perceptron:
        """The network's arithmetic."""
        return Perceptron(self.sizes) if self.anchor is None else Tangent(self.sizes, self.anchor)

    @cached
    def likelihood(self) -> Likelihood:
        """The likelihood of its outputs."""
        return likelihood_for(self.regression, self.sizes[-1])

    def standardise(self, rows: Array) -> Array:
        """The first layer's input."""
        if rows.shape[1] != self.sizes[0]:
            raise ValueError(
                f"X has {rows.shape[1]} columns, but the network has {self.sizes[0]} inputs. "
                "Give one row of X for each case."
            )
        inputs = np.ones((len(rows), 1 + rows.shape[1]))
        inputs[:, 1:] = (rows - self.x_center) / self.x_scale
        return inputs

    def linear_predictor(
        self, q: Gaussian, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the outputs: the logits, or a regression's function."""
        inputs = self._inputs(X, offset)
        mean, sd = np.empty((2, len(inputs), self.sizes[-1]))
        if self.linearised:
            for rows, output, cov in self._moments(q.mean, q._form, inputs):
                mean[rows] = output
                sd[rows] = np.sqrt(np.einsum("nkk->nk", cov))
        else:
            for rows, outputs in self._outputs(q.mean, q._form, inputs):
                mean[rows] = outputs.mean(axis=0)
                sd[rows] = outputs.std(axis=0)
        return self._shaped(self.y_center + self.y_scale * mean), self._shaped(self.y_scale * sd)

    def predict(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """Posterior predictive mean."""
        result = self.averaged(q.mean, q._form, self._inputs(X, offset))
        return self._shaped(self.y_center + self.y_scale * result)

    def averaged(self, theta: Array, form: Form, inputs: Array) -> Array:
        """The expected standardised targets, for weights with this mean and covariance."""
        if self.regression and self.linearised:
            return self.net.forward(theta, inputs)[1]
        result = np.empty((len(inputs), self.sizes[-1]))
        if self.linearised and self.sizes[-1] == 1:
            for rows, output, cov in self._moments(theta, form, inputs):
                result[rows, 0] = LogisticFamily().predictive(output.ravel(), cov.ravel())
        else:
            for rows, outputs in self._outputs(theta, form, inputs):
                result[rows] = self.likelihood.mean(outputs).mean(axis=0)
        return result

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any, groups: str) -> Array:
        """Credible interval of the response's mean."""
        z = normal_quantile(level)
        tails = np.array([1 - level, 1 + level]) / 2
        if self.linearised and self.sizes[-1] == 1:
            mean, sd = self.linear_predictor(q, X, offset, groups)
            return self.likelihood.mean(mean[:, None] + sd[:, None] * [-z, z])
        inputs = self._inputs(X, offset)
        self._warn_if_unseen(inputs[:, 1:])
        result = np.empty((len(inputs), self.sizes[-1], 2))
        for rows, outputs in self._outputs(q.mean, q._form, inputs):
            quantiles = np.quantile(self.likelihood.mean(outputs), tails, axis=0)
            result[rows] = np.moveaxis(quantiles, 0, -1)
        return self._shaped(self.y_center + self.y_scale * result)

    def _warn_if_unseen(self, inputs: Array) -> None:
        if self.coverage is None:
            return
        least, left, right, most = self.coverage + _UNSEEN * np.array([[-1], [1], [-1], [1]])
        unseen = ((inputs < least) | (inputs > most) | ((left < inputs) & (inputs < right))).any(1)
        if unseen.any():
            warn(
                f"{unseen.sum():,} of these rows, first row {unseen.argmax()}, lie in a gap "
                "between the training inputs or beyond them. VI's band does not widen there, and "
                "cannot be trusted. Use fa.laplace, with a full covariance."
            )

    def cases(self, q: Any, X: Any, offset: Any, groups: str) -> Cases:
        """Rows ready to be evaluated at draws of the weights."""
        inputs = self._inputs(X, offset)
        k = self.sizes[-1]
        self._warn_if_unseen(inputs[:, 1:])

        def outputs(parameters: Parameters) -> Callable[[slice], Array]:
            theta = parameters.theta
            held = theta - q.mean[:, None] if self.linearised else np.ascontiguousarray(theta.T)
            at = partial(self._tangent, q) if self.linearised else self._forward
            return lambda rows: self._shaped(self.y_center + self.y_scale * at(held, inputs[rows]))

        def means(output: Array) -> Array:
            return self.likelihood.mean(output) if k == 1 else self.likelihood.mean(output.mT).mT

        moments = partial(self.linear_predictor, q, X, offset, groups)
        noise = NORMAL if self.regression else BINARY if k == 1 else CLASSES
        sd = self.noise and self.noise * self.y_scale
        return Cases(len(inputs), (k,) * (k > 1), outputs, moments, means, noise, sd)

    def _tangent(self, q: Any, moves: Array, inputs: Array) -> Array:
        """Linearised outputs after each column of ``moves``, as (rows, outputs, draws)."""
        theta = q.mean
        out = np.empty((len(inputs), k := self.sizes[-1], moves.shape[1]))
        for rows in _blocks(len(inputs), k * len(theta)):
            layers, output = self.net.forward(theta, inputs[rows])
            slopes = np.broadcast_to(np.eye(k)[:, None], (k, *output.shape))
            out[rows] = (self.net.jacobian(theta, layers, slopes) @ moves).swapaxes(0, 1)
            if self.shrinkage:
                cov = self.net.moments(theta, q._form, inputs[rows])[1]
                out[rows] *= np.sqrt(self._kept_share(cov))
            out[rows] += output[..., None]
        return out

    def _forward(self, draws: Array, inputs: Array) -> Array:
        """The outputs at each row of ``draws``, as (rows, outputs, draws)."""
        parts = _blocks(len(draws), 8 * max(len(inputs), 1) * max(self.sizes))
        outputs = [self.net.forward(draws[part], inputs)[1] for part in parts]
        return np.concatenate(outputs).transpose(1, 2, 0)

    def _shaped(self, values: Array) -> Array:
        return values[:, 0] if self.sizes[-1] == 1 else values

    def _inputs(self, X: Any, offset: Any) -> Array:
        if offset is not None:
            raise ValueError("offset does not apply to a Network. Leave it out.")
        return self.standardise(dense_rows(X, self.encoding or by_position(X))[0])

    def _moments(
        self, theta: Array, form: Form, inputs: Array
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Blocks of rows, with the mean and covariance of the linearised outputs."""
        assert isinstance(form, Rooted)
        for rows in _blocks(len(inputs), _DRAWS * self.sizes[-1]):
            output, cov = self.net.moments(theta, form, inputs[rows])
            yield rows, output, self._kept_share(cov) * cov

    def _kept_share(self, cov: Array) -> Array:
        """Of each row's covariance, as (rows, 1, 1). It nears 1 away from the data."""
        variance = cov.trace(axis1=1, axis2=2)[:, None, None] / cov.shape[1]
        seen = np.minimum(self.seen_variance / variance, 1)
        return 1 - (1 - (self.shrinkage or 1.0) ** 2) * seen

    def _outputs(self, theta: Array, form: Form, inputs: Array) -> Iterator[tuple[slice, Array]]:
        """Blocks of rows, with antithetic draws of the outputs: shape (draws, rows, outputs)."""
        net = self.net
        if self.linearised:
            for rows, output, cov in self._moments(theta, form, inputs):
                yield rows, output + output_draws(cov, _DRAWS)
            return
        pairs = partial(_antithetic_draws, theta, form)
        kept = list(pairs()) if _DRAWS * net.dim <= _KEPT_SIZE else None
        row_size = max(_DRAWS * max(self.sizes[-1], 10), 2 * _PAIRS_AT_ONCE * max(self.sizes))
        for rows in _blocks(len(inputs), row_size):
            yield rows, np.concatenate([net.forward(w, inputs[rows])[1] for w in kept or pairs()])


def output_draws(covariances: Array, count: int) -> Array:
    """The same antithetic draws about zero on every call: shape (count, rows, outputs)."""
    white = np.random.default_rng(0).standard_normal((covariances.shape[-1], count // 2))
    values, vectors = np.linalg.eigh(covariances)
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.mT
    return (roots @ np.hstack([white, -white])).transpose(2, 0, 1)


def _antithetic_draws(theta: Array, form: Form) -> Iterator[Array]:
    """The same draws of the weights on every call, a few rows at a time."""
    rng = np.random.default_rng(0)
    for _ in range(_DRAWS // 2 // _PAIRS_AT_ONCE):
        offsets = form.draw(rng, _PAIRS_AT_ONCE).T
        yield np.ascontiguousarray(theta + np.vstack([offsets, -offsets]))


def _blocks(n: int, row_size: int) -> Iterator[slice]:
    size = int(np.clip(_BLOCK_SIZE // row_size, 1, 1024))
    return (slice(start, start + size) for start in range(0, n, size))
