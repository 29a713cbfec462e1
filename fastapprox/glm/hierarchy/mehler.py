"""The mean of a function of one standard normal vector, given another that correlates with it.

Orthonormal Hermite polynomials of the two vectors correlate only if their total degrees are equal.
For scalars those of degree k have the correlation ρᵏ, which is Mehler's formula. For vectors z and
u with the correlations R, Stein's lemma gives their matrix from that of the degree below:

    Gₖ = E[hₖ(z) hₖ(u)ᵀ] = Σᵢⱼ Rᵢⱼ E[∂ᵢhₖ(z) ∂ⱼhₖ(u)ᵀ] / k.
"""

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.level_quadrature import hermite_rule, log_means

# A Hermite series magnifies errors by exp(z² / 4) at z sds. So further nodes count as at this
# reach, and a mean that still falls below zero counts as this least one.
_REACH = 9.0
_LEAST_MEAN = 1e-6


class _Polynomials(NamedTuple):
    """The orthonormal ones that a product rule tells apart, as a list by total degree.

    Attributes
    ----------
    values : list of ndarray of shape (nodes, polynomials)
    derivatives : list of ndarray of shape (axes, polynomials one degree lower, polynomials)
        From degree 1.
    """

    values: list[Array]
    derivatives: list[Array]


@cache
def _polynomials(axes: int, order: int) -> _Polynomials:
    nodes = hermite_rule(axes, order)[0].clip(-_REACH, _REACH)
    along_axes = np.polynomial.hermite_e.hermevander(nodes, order - 1)
    along_axes /= np.sqrt([float(math.factorial(k)) for k in range(order)])
    every = np.array(list(np.ndindex(*[order] * axes)))
    powers = [every[every.sum(1) == degree] for degree in range(order)]
    values = [along_axes[:, np.arange(axes), own].prod(-1) for own in powers]
    derivatives = []
    for lower, own in pairwise(powers):
        raised = lower + np.eye(axes)[:, None]
        derivatives.append((raised[:, :, None] == own).all(-1) * np.sqrt(own.T)[:, None])
    return _Polynomials(values, derivatives)


def log_means_given(logs: Array, correlations: Array, order: int) -> Array:
    """For each row, log E[exp(``logs``(z)) | u] at the nodes of u, from ``logs`` at those of z.

    ``correlations`` has the shape (rows, axes of z, axes of u). The nodes are `hermite_rule`'s.
    """
    rows, own_axes, other_axes = correlations.shape
    own = _polynomials(own_axes, order)
    other = _polynomials(other_axes, order)
    weights = hermite_rule(own_axes, order)[1]
    scales = log_means(logs, weights)[:, None]
    deviations = np.expm1(logs - scales) * weights  # whose mean, the term of degree 0, is zero

    moments = np.ones((rows, 1, 1))  # Gₖ
    coefficients = [np.ones((rows, 1))]
    for degree in range(1, order):
        by_other = np.tensordot(moments, other.derivatives[degree - 1], (2, 1))
        mixed = np.einsum("rij,rajd->rdia", correlations, by_other)
        moments = np.tensordot(mixed, own.derivatives[degree - 1]).mT / degree
        coefficients.append(np.einsum("rb,rbd->rd", deviations @ own.values[degree], moments))
    means = np.hstack(coefficients) @ np.hstack(other.values).T
    return scales + np.log(np.maximum(means, _LEAST_MEAN))
