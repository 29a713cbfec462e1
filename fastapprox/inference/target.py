"""A posterior in coordinates that an approximation has made nearly standard normal."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian


class Points(NamedTuple):
    """One point for each chain, along the last axis.

    Attributes
    ----------
    position : ndarray of shape (dim, chains)
        In the whitened coordinates.
    loss : ndarray of shape (chains,)
        Minus the log density there, up to a constant.
    gradient : ndarray of shape (dim, chains)
    values : ndarray of shape (dim, chains)
        What is kept of a draw: usually the user's coefficients, then any hyperparameters.
    pulls : ndarray of shape (coefficients, chains)
        The loss's gradient in the objective's own coordinates, given the hyperparameters.
    """

    position: Array
    loss: Array
    gradient: Array
    values: Array
    pulls: Array

    def replaced(self, where: Array, other: "Points") -> "Points":
        """With ``other``'s points for the chains that ``where`` marks."""
        if where.all():
            return other
        return Points(*(np.where(where, new, old) for old, new in zip(self, other, strict=True)))

    @property
    def finite(self) -> Array:
        """Which chains are where the density is positive and has a gradient."""
        return np.isfinite(self.loss + self.gradient.sum(0))


class Target(ABC):
    """What a sampler needs of a posterior.

    Attributes
    ----------
    size : int
        The coefficients and hyperparameters in a complete draw.
    hyper_names : tuple of str
        Of the hyperparameters that are sampled.
    """

    size: int
    hyper_names: tuple[str, ...] = ()

    @abstractmethod
    def at(self, position: Array) -> Points:
        """Evaluate at each column."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        """Positions drawn from the approximation."""

    def complete(self, draws: Array, rng: np.random.Generator) -> Array:
        """What users see of the kept values, both of shape (quantities, chains, length)."""
        return draws


class Loss(Protocol):
    """What `Whitened` needs of an objective."""

    @property
    def centring(self) -> Centring:
        """Its coordinates."""

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient."""


class Whitened(Target):
    """An objective, seen through a Gaussian that approximates it."""

    def __init__(self, objective: Loss, q: Gaussian) -> None:
        self._objective = objective
        self._q = q
        self._whitening = q._form.whitening()
        self._between = objective.centring.seen_from(q._centring)
        self.size = q.dim

    def at(self, position: Array) -> Points:
        """Evaluate at each column."""
        theta = self._whitening.color(position) + self._q._theta[:, None]
        draws = np.ascontiguousarray(self._between.from_user(theta).T)
        loss, gradients = self._objective.at_draws(draws, True)
        assert gradients is not None
        gradient = self._whitening.color_transpose(self._between.gradient_to_user(gradients.T))
        return Points(position, loss, gradient, self._q._centring.to_user(theta), gradients.T)

    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        """Positions drawn from the approximation."""
        return self._whitening.draw(rng, chains)
