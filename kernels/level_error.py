"""The error of a fit with group effects, on rows in memory: see `glm.diagnosing.level_error`.

`integral_error` is how far Laplace's method or VI moves a group term's mean and log sd. Write a
level's effect as w ~ N(0, 1). The exact evidence's gradient in that mean and log sd is the sum over
levels of the scores E[w] and E[w²] - 1, and a method's has its own moments in their place. The
difference, times the inverse information, is the shift in the estimates.

Each level is taken alone, with all other coefficients at their means. Its exact density is the
method's Gaussian times exp(-remainder), where the remainder is what the method's parabola leaves of
the rows' loss. Gauss-Hermite quadrature on that Gaussian gives the exact moments.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.link import (
    CURVATURE,
    LOSS,
    RUN,
    SLOPE,
    THIRD,
    copy,
    derivative_space,
    weighted_derivatives,
    weighted_terms,
)
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper, routine
from fastapprox.kernels.simd import LANES, full, load, pointer, total

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_WEIGHTS /= _WEIGHTS.sum()
_VI_SWEEPS = 4
_MOST_REMAINDER = 700.0  # beyond which exp underflows

# The rows of a parabola for each level. The last is the greatest z² in the level.
_SLOPE, _CURVATURE, _THIRD, _REACH = range(4)


# A sparse block's arrays; the dense columns and their numbers; what is subtracted from each column,
# which may be empty; and whether an intercept comes first.
Design = tuple[Array, Array, Array, Array, Array, Array, bool]
Data = tuple[Array, Array, Array]  # y, weights and offset


@routine
def _linear_predictors(design: Design, mean: Array) -> Array:
    starts, columns, values, X, dense_columns, shift, intercept = design
    slopes = pointer(mean, int(intercept))
    bias = mean[0] if intercept else 0.0
    for j in range(len(shift)):
        bias -= shift[j] * slopes[j]
    eta = np.empty(len(X))
    for i in range(len(X)):
        product = bias
        for j in range(len(dense_columns)):
            product += X[i, j] * slopes[dense_columns[j]]
        for entry in range(starts[i], starts[i + 1]):
            product += values[entry] * slopes[columns[entry]]
        eta[i] = product
    return eta


@helper
def _add_variances(design: Design, root: Array, out: Array) -> None:
    """Add each row's variance under root rootᵀ, for a vector of the root's columns at a time."""
    starts, columns, values, X, dense_columns, shift, intercept = design
    width = root.shape[1]
    for first in range(0, width, LANES):
        count = width - first
        slopes = pointer(root, int(intercept) * width + first)
        bias = load(pointer(root, first), 0, count) if intercept else full(0.0)
        for j in range(len(shift)):
            bias -= shift[j] * load(slopes, j * width, count)
        for i in range(len(X)):
            white = bias
            for j in range(len(dense_columns)):
                white += X[i, j] * load(slopes, dense_columns[j] * width, count)
            for entry in range(starts[i], starts[i + 1]):
                white += values[entry] * load(slopes, columns[entry] * width, count)
            out[i] += total(white * white)


@helper
def _transposed_product(design: Design, factors: Array, out: Array) -> None:
    """Add the rows' transpose times ``factors`` to ``out``."""
    starts, columns, values, X, dense_columns, shift, intercept = design
    first = int(intercept)
    summed = 0.0
    for i in range(len(X)):
        summed += factors[i]
        for j in range(len(dense_columns)):
            out[first + dense_columns[j]] += X[i, j] * factors[i]
        for entry in range(starts[i], starts[i + 1]):
            out[first + columns[entry]] += values[entry] * factors[i]
    if intercept:
        out[0] += summed
    for j in range(len(shift)):
        out[first + j] -= shift[j] * summed


@kernel
def explain(columns: Array, positions: Array) -> None:
    """Turn Σ's columns at ``positions`` into E, with Σ - E Eᵀ the covariance given those.

    That is Cholesky's method, stopped early. A coefficient that the earlier ones determine to
    rounding explains nothing more.
    """
    dim, count = columns.shape
    for k in range(count):
        own = positions[k]
        variance = columns[own, k]
        for j in range(k):
            loading = columns[own, j]
            for i in range(dim):
                columns[i, k] -= columns[i, j] * loading
        scale = columns[own, k] ** -0.5 if columns[own, k] > 1e-12 * variance else 0.0
        for i in range(dim):
            columns[i, k] *= scale


@kernel
def skew_gradient(link: Array, data: Data, design: Design, mean: Array, root: Array) -> Array:
    """½ Zᵀ (third derivative × row variance), under the covariance root rootᵀ."""
    y, weights, offset = data
    eta = _linear_predictors(design, mean)
    terms = np.zeros(len(eta))
    _add_variances(design, root, terms)
    space = derivative_space()
    for start in range(0, len(eta), RUN):
        count = min(RUN, len(eta) - start)
        copy(pointer(eta, start), space, count)
        weighted_derivatives(link, start, count, y, weights, offset, space)
        for i in range(count):
            terms[start + i] *= space[THIRD + i] / 2
    gradient = np.zeros(len(mean))
    _transposed_product(design, terms, gradient)
    return gradient


class _Rows(NamedTuple):
    """Each row's linear predictor, its level, and the rate z at which that level's w moves it."""

    eta: Array
    level: Array
    rate: Array


@helper
def _find_levels(design: Design, term: tuple[int, int, int], loadings: Array, rows: _Rows) -> None:
    """Fill in the levels and the rates, from the term's columns, which come level after level."""
    starts, columns, values = design[:3]
    first_position, levels, stride = term
    first_column = first_position - int(design[6])
    effects = len(loadings)
    for i in range(len(rows.eta)):
        for entry in range(starts[i], starts[i + 1]):
            place = columns[entry] - first_column
            if 0 <= place < levels * effects:
                # Integer division is slow, and most terms need none.
                level = place if effects == 1 else place // effects
                rows.level[i] = level if stride == 1 else level // stride
                rows.rate[i] += values[entry] * loadings[place - level * effects]


@helper
def _add_parabolas(link: Array, data: Data, rows: _Rows, out: Array) -> None:
    """Sum the derivatives in w of each level's loss."""
    y, weights, offset = data
    space = derivative_space()
    for start in range(0, len(rows.eta), RUN):
        count = min(RUN, len(rows.eta) - start)
        copy(pointer(rows.eta, start), space, count)
        weighted_derivatives(link, start, count, y, weights, offset, space)
        for i in range(count):
            z = rows.rate[start + i]
            at = rows.level[start + i]
            out[_SLOPE, at] += z * space[SLOPE + i]
            out[_CURVATURE, at] += z * z * space[CURVATURE + i]
            out[_THIRD, at] += z * z * z * space[THIRD + i]
            out[_REACH, at] = max(out[_REACH, at], z * z)


@helper
def _losses(link: Array, data: Data, rows: _Rows, sd: Array) -> Array:
    """Each level's loss at each node of a Gaussian with its ``sd``, of shape (levels, nodes)."""
    y, weights, offset = data
    space = derivative_space()
    steps = np.empty(RUN)
    by_node = np.empty((len(_NODES), RUN))
    out = np.zeros((len(sd), len(_NODES)))
    for start in range(0, len(rows.eta), RUN):
        count = min(RUN, len(rows.eta) - start)
        eta = pointer(rows.eta, start)
        rate = pointer(rows.rate, start)
        level = pointer(rows.level, start)
        for i in range(count):
            steps[i] = rate[i] * sd[level[i]]
        for k in range(len(_NODES)):
            for i in range(count):
                space[i] = eta[i] + steps[i] * _NODES[k]
            weighted_terms(link, start, count, y, weights, offset, space)
            copy(pointer(space, LOSS), pointer(by_node, k * RUN), count)
        # Sorted rows add to the same level, so the nodes go innermost: those sums are independent.
        for i in range(count):
            sums = pointer(out, level[i] * len(_NODES))
            for k in range(len(_NODES)):
                sums[k] += by_node[k, i]
    return out


@helper
def _match_expectations(losses: Array, sd: Array, parabolas: Array) -> None:
    """Put in VI's parabolas, whose slope and curvature are expectations (by Stein's lemma)."""
    for at in range(len(sd)):
        slope = 0.0
        curvature = 0.0
        for k in range(len(_NODES)):
            slope += _WEIGHTS[k] * losses[at, k] * _NODES[k]
            curvature += _WEIGHTS[k] * losses[at, k] * (_NODES[k] ** 2 - 1)
        parabolas[_SLOPE, at] = slope / sd[at]
        parabolas[_CURVATURE, at] = max(curvature, 0.0) / sd[at] ** 2
        parabolas[_THIRD, at] = 0.0


@helper
def _exact_moments(losses: Array, slope: float, curvature: float, sd: float) -> tuple[float, float]:
    """The mean and the mean square of w less the method's estimate."""
    mass = 0.0
    first = 0.0
    second = 0.0
    for k in range(len(_NODES)):
        step = sd * _NODES[k]
        remainder = losses[k] - losses[len(_NODES) // 2] - step * (slope + curvature * step / 2)
        if remainder < _MOST_REMAINDER:  # which also leaves out a loss that overflowed
            weight = _WEIGHTS[k] * math.exp(-remainder)
            mass += weight
            first += weight * step
            second += weight * step * step
    return first / mass, second / mass


@helper
def _largest_shift(parabolas: Array, losses: Array, sd: Array) -> float:
    """The larger of the shifts in the mean and in the log sd, each in its own standard error."""
    mean_gap = scale_gap = 0.0
    mean_information = scale_information = cross_information = 0.0
    for at in range(len(sd)):
        w = -parabolas[_SLOPE, at]  # the method's estimate, at which the prior balances the rows
        variance = sd[at] ** 2
        first, second = _exact_moments(
            losses[at], parabolas[_SLOPE, at], parabolas[_CURVATURE, at], sd[at]
        )
        # Laplace's gradient has the mean's leading correction already, from its determinant.
        missed = first + parabolas[_THIRD, at] * variance**2 / 2
        mean_gap += missed
        scale_gap += 2 * w * missed + second - variance

        # The information is the scores' outer product. Two levels' worth of a normal model's
        # information keeps it regular where the levels are few.
        mean_score = w + first
        scale_score = w * w + 2 * w * first + second - 1
        informed = 1 - variance
        mean_information += mean_score**2 + 2 * informed / len(sd)
        scale_information += scale_score**2 + 4 * informed**2 / len(sd)
        cross_information += mean_score * scale_score

    determinant = mean_information * scale_information - cross_information**2
    in_mean = mean_gap * scale_information - scale_gap * cross_information
    in_scale = scale_gap * mean_information - mean_gap * cross_information
    if not determinant > 0:
        return 0.0
    in_mean /= math.sqrt(scale_information * determinant)
    in_scale /= math.sqrt(mean_information * determinant)
    return max(abs(in_mean), abs(in_scale))


@helper
def _along_axis(
    link: Array, data: Data, rows: _Rows, levels: int, variational: bool, limit: float
) -> float:
    """The shift in standard errors, or zero if it is sure to be under ``limit``."""
    parabolas = np.zeros((4, levels))
    _add_parabolas(link, data, rows, parabolas)
    sd = np.empty(levels)
    squares = 0.0
    for at in range(levels):
        sd[at] = 1 / math.sqrt(1 + max(parabolas[_CURVATURE, at], 0.0))
        squares += (parabolas[_REACH, at] * sd[at] ** 2) ** 2
    # Let v be a level's variance in its rows, and τ their curvature, which bounds the higher
    # derivatives. To leading order its score errs by at most τ v² / 2, and has an sd of √2 τ v.
    if math.sqrt(squares / 8) < limit:
        return 0.0

    sweeps = 0
    while True:
        losses = _losses(link, data, rows, sd)
        if variational:
            _match_expectations(losses, sd, parabolas)
        sweeps += 1
        if not variational or sweeps == _VI_SWEEPS:
            return _largest_shift(parabolas, losses, sd)
        for at in range(levels):
            sd[at] = 1 / math.sqrt(1 + parabolas[_CURVATURE, at])


@kernel
def integral_error(
    link: Array,
    data: Data,
    design: Design,
    mean: Array,
    term: tuple[int, int, int],
    root: Array,
    variational: bool,
    limit: float,
) -> float:
    """The largest shift for any of the standard normal w behind a level's effects, root w.

    ``term`` is its first position, its number of levels, and the stride at which the rows sample
    them. Under ``limit`` the result may be zero.
    """
    _, levels, stride = term
    sampled = (levels + stride - 1) // stride
    growth = math.sqrt(stride)  # the shift is the same for all levels, but its sd is less
    eta = _linear_predictors(design, mean)
    largest = 0.0
    for axis in range(len(root)):
        rows = _Rows(eta, np.zeros(len(eta), np.int64), np.zeros(len(eta)))
        _find_levels(design, term, root[:, axis], rows)
        shift = _along_axis(link, data, rows, sampled, variational, limit / growth)
        largest = max(largest, growth * shift)
    return largest
