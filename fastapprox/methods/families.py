"""The two Gaussian families that Monte Carlo VI searches, and what differs between them.

A member is ``mean + root @ e`` with standard normal ``e``; "whitened" means in the coordinates of
``e``. Draws are rows. At the optimum the expected whitened Hessian of the loss is the identity for
the full family, and has a unit diagonal for the diagonal family.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from scipy.linalg import solve_triangular

from fastapprox._types import Array
from fastapprox.gaussian.forms import Diagonal, Form, Full

# No step changes the precision, in any direction, by more than this fraction.
_LARGEST_CHANGE = 0.6
# The diagonal family's model of the Hessian holds at most this many directions and numbers.
_MAX_RANK = 600
_MAX_BASIS_SIZE = 2**24


class Family(ABC):
    """Operations on a root: a triangular matrix, or a vector of sds.

    Each family keeps a model of the expected whitened Hessian, with a unit diagonal. It is the
    control variate of every estimate and the preconditioner of the mean's step.

    Attributes
    ----------
    least_pairs : int
        Antithetic pairs that a useful step needs.
    spread : ndarray or float
        The posterior's marginal sds in units of the member's, by that model.
    """

    least_pairs: int = 16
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
    def moment(self, residuals: Array, white: Array) -> Array:
        """The sum of the rows' outer products, as far as the family can use it."""

    @abstractmethod
    def safe_rate(self, excess: Array, rng: np.random.Generator) -> float:
        """The largest rate that `rescale` should be given."""

    @abstractmethod
    def rescale(self, root: Array, change: Array) -> Array:
        """The root whose whitened precision is the identity plus ``change``."""

    def hessian_times(self, white: Array) -> Array:
        """The modelled Hessian times each row."""
        return white

    def hessian_solve(self, gradient: Array) -> Array:
        """The modelled Hessian's inverse times a vector."""
        return gradient

    def restrain(self, step: Array) -> Array:
        """A whitened step of the mean, with no one coordinate far outside the draws."""
        return np.clip(step, -3 * self.spread, 3 * self.spread)


class FullFamily(Family):
    """Gaussians with a triangular root."""

    def __init__(self, dim: int, lower: bool) -> None:
        self.lower = lower
        self.least_pairs = max(16, dim // 4)

    def form(self, root: Array) -> Form:
        """The covariance that ``root`` stands for."""
        return Full(root, self.lower)

    def color(self, root: Array, white: Array) -> Array:
        """Whitened displacements in the objective's coordinates."""
        return white @ root.T

    def whiten(self, root: Array, gradients: Array) -> Array:
        """Gradients with respect to the whitened coordinates."""
        return gradients @ root

    def moment(self, residuals: Array, white: Array) -> Array:
        """The symmetric part of the sum of the rows' outer products."""
        product = residuals.T @ white
        return 0.5 * (product + product.T)

    def safe_rate(self, excess: Array, rng: np.random.Generator) -> float:
        """The rate at which the extreme eigenvalue of ``excess`` makes the largest change."""
        if len(excess) <= 64:
            norm = np.abs(np.linalg.eigvalsh(excess)).max()
        else:  # The margin below 1 in _LARGEST_CHANGE covers what power iteration misses.
            vector = rng.standard_normal(len(excess))
            for _ in range(20):
                vector = excess @ (vector / max(float(np.linalg.norm(vector)), 1e-300))
            norm = np.linalg.norm(vector)
        return _LARGEST_CHANGE / max(float(norm), 1e-300)

    def rescale(self, root: Array, change: Array) -> Array:
        """The root whose whitened precision is the identity plus ``change``."""
        precision = change + np.eye(len(root))
        if self.lower:  # Factoring in reverse order keeps the product lower triangular.
            factor = np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]
        else:
            factor = np.linalg.cholesky(precision)
        return solve_triangular(factor, root.T, lower=not self.lower, check_finite=False).T


class DiagonalFamily(Family):
    """Gaussians with independent coordinates.

    Correlations that the family cannot express still make its gradients noisy and its mean slow
    to settle. So the Hessian is modelled as the identity plus a term of limited rank.
    """

    def __init__(self, dim: int) -> None:
        self.rank = min(dim, _MAX_RANK, max(4, _MAX_BASIS_SIZE // dim))
        if self.rank < dim:  # The bulk is out of reach, and the extremes need few directions.
            self.rank = min(self.rank, 100)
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

    def moment(self, residuals: Array, white: Array) -> Array:
        """The diagonal of the sum of the rows' outer products."""
        return np.einsum("ki,ki->i", residuals, white)

    def safe_rate(self, excess: Array, rng: np.random.Generator) -> float:
        """A limit for the typical coordinate; `rescale` holds back the exceptions one by one."""
        return _LARGEST_CHANGE / max(float(np.sqrt(np.mean(excess**2))), 1e-300)

    def rescale(self, root: Array, change: Array) -> Array:
        """The root whose whitened precision is the identity plus ``change``."""
        return root / np.sqrt(1 + np.clip(change, -_LARGEST_CHANGE, 3.0))

    def hessian_times(self, white: Array) -> Array:
        """The modelled Hessian times each row."""
        return self._power(white / self._norms, 1) / self._norms

    def hessian_solve(self, gradient: Array) -> Array:
        """The modelled Hessian's inverse times a vector."""
        return self._power(gradient * self._norms, -1) * self._norms

    def learn(self, product: Callable[[Array], Array], rng: np.random.Generator) -> None:
        """Model the Hessian from its products with vectors, by Rayleigh-Ritz on a Krylov space."""
        dim = len(self._norms)
        self._basis = self._basis[:0].copy()  # Free the old basis before making the new.
        self._values, self._norms, self.spread = np.ones(0), np.ones(dim), 1.0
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
