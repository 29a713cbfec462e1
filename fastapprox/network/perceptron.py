"""The arithmetic of a tanh perceptron, as matrix products.

Layer ``l`` is a block of shape (1 + inputs, outputs) whose first row holds the biases, and the
blocks lie end to end in the parameter vector. A layer's input carries a leading column of ones to
match. Parameters may have a leading axis of draws.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import Rooted
from fastapprox.kernels import linalg
from fastapprox.kernels.runtime.threads import run

_BLOCK_SIZE = 2**21
_MANY_OUTPUTS = 4  # from which it pays not to form the Jacobian


class Perceptron:
    """A network with these numbers of inputs, hidden units and outputs."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        self.shapes = [(1 + inputs, outputs) for inputs, outputs in pairwise(sizes)]
        ends = np.cumsum([0] + [rows * columns for rows, columns in self.shapes]).tolist()
        self.spans = [slice(start, end) for start, end in pairwise(ends)]
        self.dim: int = ends[-1]

    def weight_spans(self) -> tuple[slice, ...]:
        """Each layer's weights, without its biases."""
        layers = zip(self.spans, self.sizes[1:], strict=True)
        return tuple(slice(span.start + outputs, span.stop) for span, outputs in layers)

    def names(self) -> list[str]:
        """``b1[j]`` is a bias of the first layer, and ``W1[i,j]`` its weight from ``i``."""
        return [
            f"W{layer}[{i - 1},{j}]" if i else f"b{layer}[{j}]"
            for layer, (rows, columns) in enumerate(self.shapes, 1)
            for i in range(rows)
            for j in range(columns)
        ]

    def blocks(self, theta: Array) -> list[Array]:
        """Each layer's parameters, as views."""
        layers = zip(self.spans, self.shapes, strict=True)
        return [theta[..., span].reshape(*theta.shape[:-1], *shape) for span, shape in layers]

    def forward(self, theta: Array, X: Array) -> tuple[list[Array], Array]:
        """Each layer's input, and the network's output."""
        *hidden, last = self.blocks(theta)
        inputs = [X]
        for block in hidden:
            inputs.append(_activate(inputs[-1] @ block))
        return inputs, inputs[-1] @ last

    def backward(self, theta: Array, inputs: list[Array], slope: Array) -> Array:
        """The gradient, summed over rows, of a loss with this slope in the output."""
        gradient = np.empty_like(theta)
        slopes = self._slopes(theta, inputs, slope)
        for block, a, delta in zip(self.blocks(gradient), inputs, slopes, strict=True):
            block[...] = a.mT @ delta
        return gradient

    def jacobian(self, theta: Array, inputs: list[Array], slopes: Array) -> Array:
        """Gradients for each row, of shape (k, rows, dim), for ``k`` slopes in the output."""
        jacobian = np.empty((*slopes.shape[:-1], self.dim))
        deltas = self._slopes(theta, inputs, slopes)
        for block, a, delta in zip(self.blocks(jacobian), inputs, deltas, strict=True):
            np.multiply(a[:, :, None], delta[..., None, :], out=block)
        return jacobian

    def moments(self, theta: Array, form: Rooted, X: Array) -> tuple[Array, Array]:
        """The mean and covariance of each row's outputs, linearised in Gaussian weights."""
        k = self.sizes[-1]
        mean = np.empty((len(X), k))
        covariance = np.empty((len(X), k, k))
        root = None
        if k >= _MANY_OUTPUTS and k * len(X) > self.dim and not form.independent:
            root = np.ascontiguousarray(form.square_root())
        width = k if root is None else max(self.sizes[1:])
        for rows in linalg.tiles(len(X), step=max(1, _BLOCK_SIZE // (width * self.dim))):
            inputs, mean[rows] = self.forward(theta, X[rows])
            slopes = np.broadcast_to(np.eye(k)[:, None], (k, *mean[rows].shape))
            if root is None:
                jacobian = self.jacobian(theta, inputs, slopes)
                half = form.color_transpose(jacobian.reshape(-1, self.dim).T).T
                half = np.ascontiguousarray(half.reshape(jacobian.shape).swapaxes(0, 1))
            else:
                half = self._jacobian_times(theta, inputs, slopes, root)
            covariance[rows] = half @ half.mT
        return mean, covariance

    def _jacobian_times(self, theta: Array, inputs: list[Array], slopes: Array, V: Array) -> Array:
        """Of shape (rows, k, columns). The k slopes share the product with a layer's input."""
        product = np.zeros((slopes.shape[1], len(slopes), V.shape[1]))
        deltas = self._slopes(theta, inputs, slopes)
        for span, a, delta in zip(self.spans, inputs, deltas, strict=True):
            by_unit = a @ V[span].reshape(a.shape[1], -1)
            product += delta.swapaxes(0, 1) @ by_unit.reshape(len(a), -1, V.shape[1])
        return product

    def add_gram(self, gram: Array, theta: Array, inputs: list[Array], slopes: Array) -> None:
        """Add the lower triangle of ``J.T @ J``, or its diagonal if ``gram`` is a vector."""
        if gram.ndim == 2 and len(slopes) < _MANY_OUTPUTS:
            jacobian = self.jacobian(theta, inputs, slopes).reshape(-1, self.dim)
            linalg.add_square(jacobian, gram)
            return
        layers = list(zip(self.spans, inputs, self._slopes(theta, inputs, slopes), strict=True))
        for i, (span, a, delta) in enumerate(layers):
            if gram.ndim == 1:
                gram[span] += ((a * a).T @ (delta * delta).sum(axis=0)).ravel()
                continue
            # A row adds a Kronecker product to each block, so the sum over the k slopes can be
            # taken first, in the small factor.
            for other, b, gamma in layers[: i + 1]:
                right = (delta.transpose(1, 2, 0) @ gamma.transpose(1, 0, 2)).reshape(len(a), -1)
                block = gram[span, other].reshape(a.shape[1], delta.shape[2], b.shape[1], -1)
                run(partial(_add_products, block, a, b, right), range(a.shape[1]))

    def _slopes(self, theta: Array, inputs: list[Array], slope: Array) -> list[Array]:
        """The slope in each layer's output, from that in the last."""
        slopes = [slope]
        for block, a in zip(self.blocks(theta)[:0:-1], inputs[:0:-1], strict=True):
            # With one output this is an outer product, at which matmul is slow.
            times = np.multiply if block.shape[-1] == 1 else np.matmul
            slope = times(slopes[-1], block.mT)
            slope *= 1 - a * a
            slopes.append(slope[..., 1:])
        return slopes[::-1]


class Tangent(Perceptron):
    """A network linearised in its weights at ``anchor``, so that its Jacobian is fixed."""

    def __init__(self, sizes: Sequence[int], anchor: Array) -> None:
        super().__init__(sizes)
        self.anchor = anchor

    def forward(self, theta: Array, X: Array) -> tuple[list[Array], Array]:
        """Each layer's input at the anchor, and the output to first order."""
        inputs, output = super().forward(self.anchor, X)
        moves = self.blocks(theta - self.anchor)
        change = X @ moves[0]
        for a, block, move in zip(inputs[1:], self.blocks(self.anchor)[1:], moves[1:], strict=True):
            tanh_slope = 1 - a[:, 1:] ** 2
            change = a @ move + (tanh_slope * change) @ block[1:]
        return inputs, output + change

    def _slopes(self, theta: Array, inputs: list[Array], slope: Array) -> list[Array]:
        return super()._slopes(self.anchor, inputs, slope)


def _add_products(block: Array, a: Array, b: Array, right: Array, i: int) -> None:
    """Add input ``i``'s part of the rows' Kronecker products; on the diagonal, the lower part."""
    used = i + 1 if a is b else b.shape[1]
    sums = (a[:, i, None] * b[:, :used]).T @ right
    block[i, :, :used] += sums.reshape(used, block.shape[1], -1).transpose(1, 0, 2)


def _activate(total: Array) -> Array:
    a = np.empty((*total.shape[:-1], 1 + total.shape[-1]), total.dtype)
    a[..., 0] = 1
    a[..., 1:] = np.tanh(total)
    return a
