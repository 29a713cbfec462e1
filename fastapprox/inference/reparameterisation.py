"""The two Gaussian families that Monte Carlo VI searches, and what differs between them.

A member is ``mean + root @ e`` with standard normal ``e``; "whitened" means in the coordinates of
``e``. Draws are rows. Members near a given one are named by a *move*: a whitened shift of the mean,
then the entries of a factor that multiplies the root, with its diagonal on a log scale. Moves are
scaled so that on a Gaussian target the ELBO has unit curvature in them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Form

_ROOT_HALF = 0.5**0.5
# The diagonal family's model of the Hessian holds at most this many directions and numbers.
_MAX_RANK = 600
_MAX_BASIS_SIZE = 2**24


class Reparameterisation(ABC):
    """Operations on a root: a lower-triangular matrix, or a vector of sds.

    Each family keeps a model of the expected whitened Hessian of the loss, which has a unit
    diagonal. It serves as a control variate and as the preconditioner of the mean.

    Attributes
    ----------
    dim, size : int
        Lengths of the mean and of a move.
    least_pairs : int
        Antithetic pairs that it takes to determine a member.
    spread : ndarray or float
        The posterior's marginal sds in units of the member's, by that model.
    """

    dim: int
    size: int
    least_pairs: int = 32
    spread: Array | float = 1.0

    @abstractmethod
    def form(self, root: Array) -> Form:
        """The covariance that ``root`` stands for."""

    @abstractmethod
    def color(self, root: Array, white: Array) -> Array:
        """Whitened displacements in the objective's coordinates."""

    @abstractmethod
    def whiten(self, root: Array, gradients: Array) -> Array:
        """Gradients with respect to the whitened coordinates."""

    @abstractmethod
    def stretched(self, root: Array, stretch: Array) -> Array:
        """The root after the second part of a move."""

    @abstractmethod
    def moment(self, gradients: Array, white: Array) -> Array:
        """The sum of the rows' outer products, shaped like a root."""

    @abstractmethod
    def penalty(self, stretch: Array, white: Array) -> tuple[float, Array]:
        """Minus the entropy gained by ``stretch``, less any control variate; and its gradient."""

    @abstractmethod
    def by_stretch(self, root: Array, stretch: Array, by_root: Array) -> Array:
        """A gradient in ``stretch``, from one in the `stretched` root."""

    def hessian_times(self, white: Array) -> Array:
        """The modelled Hessian times each row."""
        return white

    def precondition(self, gradient: Array) -> Array:
        """The move that would cancel this gradient, if the model were exact."""
        return gradient


class FullRank(Reparameterisation):
    """Gaussians with a lower-triangular root."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.size = dim + dim * (dim + 1) // 2
        self.least_pairs = max(self.least_pairs, dim)
        self._below = np.tri(dim, k=-1, dtype=bool)

    def form(self, root: Array) -> Form:
        """The covariance that ``root`` stands for."""
        return Dense(root, True)

    def color(self, root: Array, white: Array) -> Array:
        """Whitened displacements in the objective's coordinates."""
        return white @ root.T

    def whiten(self, root: Array, gradients: Array) -> Array:
        """Gradients with respect to the whitened coordinates."""
        return gradients @ root

    def stretched(self, root: Array, stretch: Array) -> Array:
        """The root after the second part of a move."""
        if not stretch.any():
            return root
        factor = np.diag(np.exp(_ROOT_HALF * stretch[: self.dim]))
        factor[self._below] = stretch[self.dim :]
        return root @ factor

    def moment(self, gradients: Array, white: Array) -> Array:
        """The sum of the rows' outer products."""
        return gradients.T @ white

    def penalty(self, stretch: Array, white: Array) -> tuple[float, Array]:
        """Minus the entropy gained. Draws with exact second moments need no control variate."""
        gradient = np.zeros_like(stretch)
        gradient[: self.dim] = -_ROOT_HALF
        return -_ROOT_HALF * float(stretch[: self.dim].sum()), gradient

    def by_stretch(self, root: Array, stretch: Array, by_root: Array) -> Array:
        """A gradient in ``stretch``, from one in the `stretched` root."""
        by_factor = root.T @ by_root
        slopes = _ROOT_HALF * np.exp(_ROOT_HALF * stretch[: self.dim])
        return np.concatenate([slopes * by_factor.diagonal(), by_factor[self._below]])


class MeanField(Reparameterisation):
    """Gaussians with independent coordinates.

    Correlations that the family cannot express still make its gradients noisy and its mean slow
    to settle. So the Hessian is modelled as the identity plus a term of limited rank.
    """

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.size = 2 * dim
        self.rank = dim
        if dim > _MAX_RANK:  # The bulk is out of reach, and the extremes need few directions.
            self.rank = int(np.clip(_MAX_BASIS_SIZE // dim, 4, 100))
        self._basis = np.zeros((0, dim))
        self._values = np.ones(0)
        self._norms = np.ones(dim)

    def form(self, root: Array) -> Form:
        """The covariance that ``root`` stands for."""
        return Diagonal(root)

    def color(self, root: Array, white: Array) -> Array:
        """Whitened displacements in the objective's coordinates."""
        return white * root

    def whiten(self, root: Array, gradients: Array) -> Array:
        """Gradients with respect to the whitened coordinates."""
        return gradients * root

    def stretched(self, root: Array, stretch: Array) -> Array:
        """The root after the second part of a move."""
        return root * np.exp(_ROOT_HALF * stretch)

    def moment(self, gradients: Array, white: Array) -> Array:
        """The diagonal of the sum of the rows' outer products."""
        return np.einsum("ki,ki->i", gradients, white)

    def penalty(self, stretch: Array, white: Array) -> tuple[float, Array]:
        """Minus the entropy gained, less what chance correlations of the draws add to the loss."""
        moved = white * np.exp(_ROOT_HALF * stretch)
        chance = self.moment(self.hessian_times(moved) - moved, moved) / len(white)
        return -float(_ROOT_HALF * stretch.sum() + chance.sum() / 2), -_ROOT_HALF * (1 + chance)

    def by_stretch(self, root: Array, stretch: Array, by_root: Array) -> Array:
        """A gradient in ``stretch``, from one in the `stretched` root."""
        return _ROOT_HALF * self.stretched(root, stretch) * by_root

    def hessian_times(self, white: Array) -> Array:
        """The modelled Hessian times each row."""
        return self._power(white / self._norms, 1) / self._norms

    def precondition(self, gradient: Array) -> Array:
        """The move that would cancel this gradient, if the model were exact."""
        shift = self._power(gradient[: self.dim] * self._norms, -1) * self._norms
        return np.concatenate([shift, gradient[self.dim :]])

    def learn(self, product: Callable[[Array], Array], rng: np.random.Generator) -> None:
        """Model the Hessian from its products with vectors, by Rayleigh-Ritz on a Krylov space."""
        dim = len(self._norms)
        self._basis = self._basis[:0].copy()  # Free the old basis before making the new.
        self._values = np.ones(0)
        self._norms = np.ones(dim)
        self.spread = 1.0
        basis = np.empty((self.rank, dim))
        projected = np.zeros((self.rank, self.rank))
        vector = rng.standard_normal(dim)
        for j in range(self.rank):
            # The jitter restarts the iteration where the space closes on itself.
            vector = vector / (np.linalg.norm(vector) or 1.0) + 1e-9 * rng.standard_normal(dim)
            for _ in range(2):
                vector -= (basis[:j] @ vector) @ basis[:j]
            basis[j] = vector / np.linalg.norm(vector)
            vector = product(basis[j])
            if not np.isfinite(vector).all():
                return
            projected[j, : j + 1] = basis[: j + 1] @ vector
        values, vectors = np.linalg.eigh(projected)
        if not values.any():
            return
        self._values = np.maximum(np.abs(values), 1e-7 * np.abs(values).max())
        self._basis = vectors.T @ basis
        self._norms = np.sqrt(self._diagonal(1))
        self.spread = np.sqrt(self._diagonal(-1)) * self._norms

    def _power(self, rows: Array, power: int) -> Array:
        return rows + ((rows @ self._basis.T) * (self._values**power - 1)) @ self._basis

    def _diagonal(self, power: int) -> Array:
        weights = self._values**power
        diagonal = 1 + np.einsum("k,ki,ki->i", weights - 1, self._basis, self._basis)
        return np.maximum(diagonal, min(weights.min(), 1.0))
