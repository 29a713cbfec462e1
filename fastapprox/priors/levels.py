"""Group effects whitened given their hyperparameters, for a sampler.

What the data say of one level's effects u is summed up by a Gaussian site with precision H and
linear term b. Under a prior precision Λ, with H + Λ = L Lᵀ, the sampler moves w in

    u = L⁻ᵀ (L⁻¹ b + w).

That is the non-centred form where the data are silent, and the centred one where they are loud, so
neither has a funnel. Any H and b give the exact posterior; good ones make it nearly Gaussian.

Arrays have a level's effects on their first axes, then the levels, then the chains.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array


def _times(matrix: Array, vector: Array) -> Array:
    product = matrix[:, 0] * vector[0]
    for column in range(1, len(vector)):
        product += matrix[:, column] * vector[column]
    return product


def _inverse_cholesky(matrix: Array) -> Array:
    """L⁻¹, for many matrices that are too small for LAPACK to be worth a call each."""
    inverse = np.zeros(matrix.shape)
    inverse[0, 0] = 1 / np.sqrt(matrix[0, 0])
    for a in range(1, len(matrix)):
        row = _times(inverse[:a, :a], matrix[a, :a])
        inverse[a, a] = 1 / np.sqrt(matrix[a, a] - (row * row).sum(0))
        inverse[a, :a] = -inverse[a, a] * _times(inverse[:a, :a].swapaxes(0, 1), row)
    return inverse


class Effects(NamedTuple):
    """One term's effects, and the log Jacobian of the map to them.

    ``pull_back`` takes the loss's gradient in the effects. For the loss less that log Jacobian, it
    returns the gradient in their reference values, and that in Λ, of shape (chains, q, q).
    """

    values: Array
    log_jacobian: Array
    pull_back: Callable[[Array], tuple[Array, Array]]


class Levels:
    """The map from a term's effects under a reference prior to those under any other.

    Parameters
    ----------
    root : ndarray of shape (q, q)
        Of a level's prior covariance, under the reference.
    means, covariances : ndarray of shapes (levels, q) and (levels, q, q)
        Of each level's posterior, under the reference.
    """

    def __init__(self, root: Array, means: Array, covariances: Array) -> None:
        whiten = np.linalg.inv(root)
        # The share of the prior's variance that the data leave, in each direction.
        shares, axes = np.linalg.eigh(whiten @ covariances @ whiten.T)
        shares = np.clip(shares, 1e-10, 1)[:, None]
        axes = whiten.T @ axes
        precisions = axes / shares @ axes.mT

        def arranged(array: Array) -> Array:
            return np.ascontiguousarray(np.moveaxis(array, 0, -1))[..., None]

        self._site = arranged(axes * (1 / shares - 1) @ axes.mT)
        self._linear = arranged(np.einsum("jab,jb->ja", precisions, means))
        self._means = arranged(means)
        self._factor = arranged(np.linalg.cholesky(precisions))

    def at(self, reference: Array, prior: Array) -> Effects:
        """``reference`` is of shape (q, levels, chains), and ``prior`` is Λ: (q, q, chains)."""
        q, _, chains = reference.shape
        inverse = _inverse_cholesky(self._site + prior[:, :, None])
        centre = _times(inverse, self._linear)
        white = centre + _times(self._factor.swapaxes(0, 1), reference - self._means)
        effects = _times(inverse.swapaxes(0, 1), white)
        log_jacobian = np.sum([np.log(inverse[a, a]).sum(0) for a in range(q)], 0)

        def pull_back(gradient: Array) -> tuple[Array, Array]:
            by_white = _times(inverse, gradient)
            by_prior = np.zeros((chains, q, q))
            for a in range(q):  # Cholesky's adjoint: the lower triangle, with half the diagonal
                row = -white[a] * by_white[: a + 1] - by_white[a] * centre[: a + 1]
                row[a] = (row[a] + 1) / 2
                turned = _times(inverse[: a + 1].swapaxes(0, 1), row)
                by_prior += np.einsum("ajk,bjk->kab", inverse[a], turned)
            return _times(self._factor, by_white), by_prior

        return Effects(effects, log_jacobian, pull_back)
