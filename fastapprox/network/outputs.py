"""Likelihoods of a network's outputs, which have shape (..., rows, outputs).

``slope`` is analytic in a complex argument, which gives exact Hessians by the complex step.
"""

from abc import ABC, abstractmethod

import numpy as np

from fastapprox._types import Array
from fastapprox.density.bounds import sigmoid
from fastapprox.kernels import perceptron


class Likelihood(ABC):
    """With a canonical link and unit noise; targets are shaped like outputs."""

    link: int  # as the kernels know it

    @abstractmethod
    def mean(self, output: Array) -> Array:
        """The expected target."""

    @abstractmethod
    def loss(self, output: Array, y: Array) -> Array:
        """Minus the log likelihood, summed over rows, without its constant."""

    @abstractmethod
    def curvature_root(self, output: Array) -> Array:
        """Slopes of shape (k, rows, outputs) whose outer products add up to each row's Hessian."""

    def slope(self, output: Array, y: Array) -> Array:
        """The gradient of the loss."""
        return self.mean(output) - y


class Real(Likelihood):
    """Gaussian noise."""

    link = perceptron.REAL

    def mean(self, output: Array) -> Array:
        """The output itself."""
        return output

    def loss(self, output: Array, y: Array) -> Array:
        """Half the squared error."""
        return 0.5 * np.square(output - y).sum(axis=(-2, -1))

    def curvature_root(self, output: Array) -> Array:
        """Ones."""
        return np.ones((1, *output.shape))


class Binary(Likelihood):
    """Two classes, by one logit."""

    link = perceptron.BINARY

    def mean(self, output: Array) -> Array:
        """The probability of the second class."""
        return sigmoid(output)

    def slope(self, output: Array, y: Array) -> Array:
        """The gradient of the loss."""
        return 0.5 * np.tanh(0.5 * output) + (0.5 - y)

    def loss(self, output: Array, y: Array) -> Array:
        """The log loss."""
        margin = (1 - 2 * y) * output
        return (np.maximum(margin, 0) + np.log1p(np.exp(-np.abs(margin)))).sum(axis=(-2, -1))

    def curvature_root(self, output: Array) -> Array:
        """The sd of the label."""
        return np.sqrt(sigmoid(output) * sigmoid(-output))[None]


class Multiclass(Likelihood):
    """More classes, by one logit each."""

    link = perceptron.MULTICLASS

    def mean(self, output: Array) -> Array:
        """The probability of each class."""
        odds = np.exp(output - output.real.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def loss(self, output: Array, y: Array) -> Array:
        """The log loss."""
        shifted = output - output.max(axis=-1, keepdims=True)
        return np.log(np.exp(shifted).sum(axis=-1)).sum(axis=-1) - (shifted * y).sum(axis=(-2, -1))

    def curvature_root(self, output: Array) -> Array:
        """Each possible label's residual, times the root of its probability."""
        p = self.mean(output)
        return np.sqrt(p.T)[:, :, None] * (np.eye(p.shape[1])[:, None, :] - p)


def likelihood_for(regression: bool, outputs: int) -> Likelihood:
    """The likelihood of a task."""
    return Real() if regression else Binary() if outputs == 1 else Multiclass()
