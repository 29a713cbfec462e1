"""The covariance of one level's effects, as a function of unconstrained values."""

from functools import cache

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.kernels.hyper.covariance import LKJ, LOG_CHOLESKY, fill_factors


@cache
def pairs_of(q: int) -> tuple[Array, Array]:
    """The later and the earlier effect of each pair, in the order of their hyperparameters."""
    return np.tril_indices(q, -1)


def covariance_from(sds: Array, correlations: Array) -> Array:
    """Covariance matrices from sds and each pair's correlation, both on their last axes."""
    q = sds.shape[-1]
    later, earlier = pairs_of(q)
    # A correlation that has rounded to ±1 must still leave a matrix that can be factored.
    matrix = np.tile((1 + 1e-14) * np.eye(q), (*sds.shape[:-1], 1, 1))
    if correlations.size:
        matrix[..., later, earlier] = matrix[..., earlier, later] = correlations
    return matrix * sds[..., None] * sds[..., None, :]


@immutable(eq=False)
class LevelCovariance:
    """Σ = B L Lᵀ Bᵀ, where `kernels.hyper.covariance` says how L follows from the values.

    Arguments ``values`` have them on their last axis.

    Attributes
    ----------
    basis, inverse_basis : ndarray of shape (q, q)
        B, which takes the effects of standardised covariates to those of the user's; and B⁻¹.
    kind : int
        Under LKJ a posterior is nearest to a Gaussian. But with a flat prior the likeliest Σ is
        often singular, and there sds and correlations have corners that trap a search. In
        LOG_CHOLESKY that is one value on its floor.
    units : ndarray or float
        What each of a term's coefficients is divided by before Σ applies.
    """

    basis: Array
    inverse_basis: Array
    kind: int = LOG_CHOLESKY
    units: Array | float = 1.0

    @property
    def effects(self) -> int:
        """Q."""
        return len(self.basis)

    def _factors(self, values: Array, with_derivatives: bool) -> tuple[Array, Array]:
        *shape, count = values.shape
        rows = np.array(values, np.float64, order="C").reshape(-1, count)
        factors = np.zeros((len(rows), *self.basis.shape))
        derivatives = np.zeros((len(rows) if with_derivatives else 1, count, *self.basis.shape))
        fill_factors(self.kind, rows, factors, derivatives)
        return factors.reshape(*shape, *self.basis.shape), derivatives

    def factor(self, values: Array) -> Array:
        """L, of shape (..., q, q)."""
        return self._factors(values, False)[0]

    def root(self, values: Array) -> Array:
        """B L, of the same shape."""
        factors = self.factor(values)
        return np.dot(factors.mT, self.basis.T).mT  # one large product, where @ would make many

    def factor_and_derivatives(self, values: Array) -> tuple[Array, Array]:
        """For rows of values, L and its derivative in each: (rows, values, q, q)."""
        return self._factors(values, True)

    def natural(self, values: Array) -> Array:
        """The sds, then the correlations."""
        root = self.root(values)
        sds = np.sqrt(np.einsum("...ab,...ab->...a", root, root))
        later, earlier = pairs_of(self.effects)
        products = np.einsum("...ab,...ab->...a", root[..., later, :], root[..., earlier, :])
        return np.concatenate([sds, products / (sds[..., later] * sds[..., earlier])], -1)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        q = self.effects
        covariance = covariance_from(natural[..., :q], natural[..., q:])
        # QR finds L from any root, without the loss of digits in squaring it.
        root = self.inverse_basis @ np.linalg.cholesky(covariance)
        factor = np.matrix_transpose(np.linalg.qr(root.mT, "r"))
        factor = factor * np.sign(factor.diagonal(0, -2, -1))[..., None, :]
        pairs = ..., *pairs_of(q)
        if self.kind != LKJ:
            return np.concatenate([np.log(factor.diagonal(0, -2, -1)), factor[pairs]], -1)
        # The length that each row has left, from each column on.
        left = np.sqrt(np.cumsum(factor[..., ::-1] ** 2, -1)[..., ::-1])
        return np.concatenate([np.log(left[..., 0]), np.arctanh(factor[pairs] / left[pairs])], -1)
