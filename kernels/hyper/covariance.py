"""The covariance Σ of one level's q effects, and the evidence's dependence on it.

Σ = B L Lᵀ Bᵀ. The basis B is known, and the lower triangular L is a function of q logs of scales,
followed by a value for each pair of effects in the order (1, 0), (2, 0), (2, 1) and so on:

    LOG_CHOLESKY   the scales are L's diagonal, and the pairs' values are its other entries
    LKJ            the scales are the sds, and the pairs have the atanh of partial correlations

With no values for the pairs, L is diagonal in both.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot, matrix_product, total

LOG_CHOLESKY = 0
LKJ = 1


@routine
def _fill_factor(kind: int, values: Array, factor: Array, derivatives: Array) -> None:
    """Write L and its derivative in each value into arrays of zeros."""
    q = len(factor)
    for a in range(q):
        first = q + a * (a - 1) // 2
        pairs = a if len(values) > q else 0
        length = math.exp(values[a])
        for b in range(pairs):
            if kind == LKJ:  # each partial correlation takes a share of the length that is left
                factor[a, b] = length * math.tanh(values[first + b])
                derivatives[first + b, a, b] = length / math.cosh(values[first + b]) ** 2
                length /= math.cosh(values[first + b])
            else:
                factor[a, b] = values[first + b]
                derivatives[first + b, a, b] = 1.0
        factor[a, a] = derivatives[a, a, a] = length
        if kind != LKJ:
            continue
        for b in range(pairs):
            derivatives[a, a, b] = factor[a, b]
            for c in range(b + 1, a + 1):
                derivatives[first + b, a, c] = -math.tanh(values[first + b]) * factor[a, c]


@kernel
def fill_factors(kind: int, values: Array, factors: Array, derivatives: Array) -> None:
    """L for each row of ``values``. If ``derivatives`` has a single entry, that is only scratch."""
    for i in range(len(values)):
        _fill_factor(kind, values[i], factors[i], derivatives[i % len(derivatives)])


class Whitening(NamedTuple):
    """The coordinates in which a level's effects have a standard normal prior.

    Attributes
    ----------
    matrix : ndarray of shape (q, q)
        W = L⁻¹ B⁻¹, so that the prior precision is Wᵀ W.
    rates : ndarray of shape (values, q, q)
        L⁻¹ times the derivative of L in each value.
    log_det : float
        Of L.
    """

    matrix: Array
    rates: Array
    log_det: float


@routine
def whitening(kind: int, inverse_basis: Array, values: Array) -> Whitening:
    """For the covariance of this ``kind`` that has these hyperparameters."""
    q = len(inverse_basis)
    factor = np.zeros((q, q))
    derivatives = np.zeros((len(values), q, q))
    _fill_factor(kind, values, factor, derivatives)
    inverse = np.zeros((q, q))
    log_det = 0.0
    for a in range(q):
        log_det += math.log(factor[a, a])
        inverse[a, a] = 1 / factor[a, a]
        for b in range(a):
            add_multiple(inverse[a], -factor[a, b] / factor[a, a], inverse[b])
    rates = np.zeros(derivatives.shape)
    for k in range(len(values)):
        for a in range(q):
            for b in range(q):
                add_multiple(rates[k, a], inverse[a, b], derivatives[k, b])
    return Whitening(matrix_product(inverse, inverse_basis), rates, log_det)


@routine
def _informed_shares(whiten: Array, covariances: Array) -> Array:
    """S = I - W C Wᵀ for each level: the share of its prior variance that the data remove."""
    q, _, levels = covariances.shape
    halfway = np.zeros((q, q, levels))
    shares = np.zeros((q, q, levels))
    for a in range(q):
        shares[a, a].fill(1.0)
        for c in range(q):
            for b in range(q):
                add_multiple(halfway[a, c], whiten[a, b], covariances[b, c])
        for b in range(q):
            for c in range(q):
                add_multiple(shares[a, b], -whiten[b, c], halfway[a, c])
    return shares


@routine
def _information(shares: Array, changes: Array) -> Array:
    """Fisher's information, ½ Σ tr(S Dₖ S Dₗ) over the levels, for the ``changes`` D."""
    count, q, _ = changes.shape
    halfway = np.zeros((count, q, q))
    for a in range(q):
        for b in range(q):
            for c in range(q):
                for d in range(q):
                    pair = dot(shares[a, b], shares[c, d])
                    for k in range(count):
                        halfway[k, a, d] += pair * changes[k, b, c]
    information = np.zeros((count, count))
    for k in range(count):
        for m in range(count):
            for a in range(q):
                information[k, m] += dot(halfway[k, a], changes[m, a]) / 2
    return information


@routine
def level_score(white: Whitening, means: Array, corrected: Array, covariances: Array) -> Score:
    """The evidence's dependence on the values.

    ``means`` (q, levels) and ``covariances`` (q, q, levels) are the posterior's. By Fisher's
    identity the gradient is the posterior mean of the log prior's. In whitened coordinates, where
    a value changes the prior covariance by D = rate + rateᵀ, that is ½ Σ tr(D (m mᵀ - S)) over the
    levels. One of the two m is ``corrected``: see `priors.terms.Moments`. The shares S are
    those of `_informed_shares`.
    """
    count, q, _ = white.rates.shape
    shares = _informed_shares(white.matrix, covariances)
    left = matrix_product(white.matrix, means)
    right = matrix_product(white.matrix, corrected)
    changes = np.empty((count, q, q))
    gradient = np.zeros(count)
    informed = np.zeros(count)
    deficits = np.zeros(q)
    for a in range(q):
        for b in range(q):
            share = total(shares[a, b])
            excess = dot(left[a], right[b]) - share
            if a == b:
                deficits[a] = max(-excess, 0.0)
            for k in range(count):
                changes[k, a, b] = white.rates[k, a, b] + white.rates[k, b, a]
                gradient[k] += changes[k, a, b] * excess / 2
                informed[k] += changes[k, a, b] * share / 2
    coupling = _information(shares, changes)
    information = np.empty(count)
    # A change in L below its diagonal adds variance to that row's effect at second order. Where
    # the gradient favours less variance there (a deficit), that curvature is far above Fisher's.
    for k in range(count):
        for m in range(count):
            for a in range(q):
                for b in range(a):
                    coupling[k, m] += deficits[a] * white.rates[k, a, b] * white.rates[m, a, b]
        information[k] = max(coupling[k, k], 1e-100)
        informed[k] = abs(informed[k])
        coupling[k, k] = 0.0
    return Score(gradient, information, np.ones(count), informed, coupling)


@kernel
def score_at(
    kind: int,
    inverse_basis: Array,
    values: Array,
    means: Array,
    corrected: Array,
    covariances: Array,
) -> Score:
    """`level_score`, for Python."""
    return level_score(whitening(kind, inverse_basis, values), means, corrected, covariances)
