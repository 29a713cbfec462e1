"""The default prior's loops over columns, which NumPy's overhead would dominate in a small fit."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.columns import SQUARES, VARIED
from fastapprox.kernels.gram import RUN, accumulate
from fastapprox.kernels.runtime.jit import frozen, kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.tiles import TALL, padded

USUAL_WIDTH = 2.5
# Events for each coefficient: up to FEW a slope has the narrowest width, at ENOUGH the usual one,
# and from PLENTY on the widest.
FEW = 2.0
ENOUGH = 10.0
PLENTY = 50.0


@helper
def _progress(events: float, start: float, stop: float) -> float:
    """From 0 at ``start`` to 1 at ``stop``, linearly in the log."""
    return min(math.log(events / start) / math.log(stop / start), 1.0)


@kernel
def spreads(table: Array, weight: float, scale: Array, share: Array, varied: Array) -> None:
    """From column statistics, each one's variance over its squared ``scale``, and if it varied."""
    for j in range(len(scale)):
        share[j] = table[SQUARES, j] / (weight * scale[j] ** 2)
        varied[j] = table[VARIED, j] != 0


@kernel
def widths(
    spread: tuple[Array, Array, Array],
    inclusion: Array,
    counts: tuple[float, float, int],
    caps: tuple[float, float],
    unit: float,
    out: Array,
    sd: Array,
) -> None:
    """The prior sd of each scaled column's slope, in ``out``, and that of the column's own.

    ``spread`` is as `spreads` gives it, and only a varied column passes the usual width. ``counts``
    are the events, the rows and the fixed effects. ``inclusion`` has the probability of each of
    those to be in the linear predictor, or is empty if all are. ``caps`` are the family's limits
    for a slope and for the linear predictor, in its ``unit``.
    """
    scale, share, varied = spread
    events, rows, fixed = counts
    slope_cap, predictor_cap = caps
    variance = 1e-300  # of the linear predictor, at width 1
    slopes = 0.0
    for j in range(fixed):
        if share[j] > 0:
            included = inclusion[j] if inclusion.size else 1.0
            variance += share[j] * included
            slopes += included
    narrowest = min(slope_cap, predictor_cap / math.sqrt(variance))
    widest = max(USUAL_WIDTH, predictor_cap)
    # The events in the rows where a column varies, over the slopes in such a row: events / d for d
    # continuous columns, and a level's own for a factor. Slopes that use up the rows leave none.
    for_each = events * max(1 - slopes / rows, 0.0) / max(variance, 1.0)
    for j in range(len(out)):
        events_per_slope = share[j] * for_each
        out[j] = narrowest
        if events_per_slope > FEW:
            out[j] *= (USUAL_WIDTH / narrowest) ** _progress(events_per_slope, FEW, ENOUGH)
        if events_per_slope > ENOUGH and varied[j]:
            out[j] *= (widest / USUAL_WIDTH) ** _progress(events_per_slope, ENOUGH, PLENTY)
        out[j] *= unit
        sd[j] = out[j] / scale[j]


def eigenvalues_exceed(X: Array, weights: Array, centre: bool, bound: float) -> bool:
    """Whether the columns' correlation matrix has no eigenvalue below ``bound``.

    Columns without variance are left out. Unless ``centre``, moments are taken about zero.
    """
    n, d = X.shape
    origin = X[0] if centre else frozen(np.zeros(d))
    gram = np.zeros((d + 1, d + 1))
    # As `gram.buffers`, whose alignment would cost more than it saves in so small a product.
    stride = padded(d)
    packed = np.zeros((min(n, RUN) + 1, stride))
    accumulate(X, origin, weights, packed, np.zeros((d + TALL + 1, stride)), gram)
    return _has_factor(gram, centre, bound)


@kernel
def _has_factor(gram: Array, centre: bool, bound: float) -> bool:
    """Whether the covariance less ``bound`` times its diagonal has a Cholesky factor.

    ``gram`` is the lower triangle of the products of [1, X], and is overwritten.
    """
    for i in range(1, len(gram)):
        if centre:
            for j in range(1, i + 1):
                gram[i, j] -= gram[i, 0] * gram[j, 0] / gram[0, 0]
        if gram[i, i] <= 0:
            gram[i, i] = math.inf
        gram[i, i] *= 1 - bound
        for j in range(1, i + 1):
            remainder = gram[i, j]
            for k in range(1, j):
                remainder -= gram[i, k] * gram[j, k]
            if j < i:
                gram[i, j] = remainder / gram[j, j]
            elif remainder > 0:
                gram[i, i] = math.sqrt(remainder)
            else:
                return False
    return True
