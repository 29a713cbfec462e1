"""A Hessian that may be singular or indefinite, by its eigenvalues and eigenvectors."""

from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array

# Eigenvalues of the Hessian with unit diagonal that are below this are rounding error.
_SINGULAR = 1e-13


@dataclass(frozen=True)
class Spectrum:
    """A Hessian, scaled to a unit diagonal and decomposed.

    Attributes
    ----------
    sizes : ndarray
        The eigenvalues' absolute values, with 1 for those that are rounding error.
    """

    hessian: Array
    scales: Array
    values: Array
    vectors: Array
    sizes: Array
    definite: bool

    @classmethod
    def of(cls, hessian: Array, fallback_scales: Array) -> "Spectrum":
        """Decompose ``hessian``; the fallback serves where its diagonal is zero."""
        diagonal = np.abs(hessian.diagonal())
        scales = np.where(diagonal > 1e-290, 1 / np.sqrt(diagonal), fallback_scales)
        values, vectors = np.linalg.eigh(hessian * scales * scales[:, None])
        floor = _SINGULAR * max(values[-1], 1.0)
        sizes = np.where(np.abs(values) > floor, np.abs(values), 1.0)
        return cls(hessian, scales, values, vectors, sizes, bool(values[0] > floor))

    @property
    def root(self) -> Array:
        """Columns that whiten the Hessian, but for signs."""
        return self.scales[:, None] * self.vectors / np.sqrt(self.sizes)

    def absolute(self) -> Array:
        """The Hessian with ``sizes`` for its eigenvalues."""
        half = self.vectors * np.sqrt(self.sizes) / self.scales[:, None]
        return half @ half.T

    def newton_step(self, gradient: Array) -> tuple[Array, float]:
        """The step under `absolute`, and its length in that norm."""
        root = self.root
        white = gradient @ root
        return -root @ white, float(np.linalg.norm(white))

    def near(self, other: "Spectrum | None", tol: float) -> bool:
        """Whether the curvature along each eigenvector differs by less than a fraction ``tol``."""
        return other is not None and bool(self._change(other).max() < tol)

    def least_curved(self) -> Array:
        """A direction with the lowest eigenvalue."""
        lowest = self.values[0]
        return self.within(self.values <= lowest + 1e-4 * abs(lowest) + 1e-9)

    def most_changed(self, other: "Spectrum") -> Array:
        """A direction whose curvature is furthest from settling."""
        change = self._change(other)
        return self.within(change >= 0.1 * change.max())

    def within(self, chosen: Array) -> Array:
        """A direction in the span of the chosen eigenvectors."""
        return self.scales * representative(self.vectors[:, chosen])

    def _change(self, other: "Spectrum") -> Array:
        root = self.root
        return np.abs(np.einsum("ij,ij->j", root, (other.hessian - self.hessian) @ root))


def representative(basis: Array) -> Array:
    """A unit vector in the span of orthonormal columns, which depends on that span alone.

    Rounding decides which eigenvectors stand for a repeated eigenvalue, and their signs. This is
    instead the projection of the first axis that is nearly as close to the span as any.
    """
    shares = np.einsum("ij,ij->i", basis, basis)
    axis = np.argmax(shares >= 0.87 * shares.max())
    return basis @ basis[axis] / np.sqrt(shares[axis])
