"""The default prior's loops over columns, which NumPy's overhead would dominate in a small fit."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.gram import RUN, accumulate
from fastapprox.kernels.runtime.jit import helper, kernel
from fastapprox.kernels.tiles import TALL

USUAL_WIDTH = 2.5
# Events for each coefficient: up to FEW a slope has the narrowest width, at ENOUGH the usual one,
# and from PLENTY on the widest.
FEW, ENOUGH, PLENTY = 2.0, 10.0, 50.0


@helper
def _progress(events: float, start: float, stop: float) -> float:
    """From 0 at ``start`` to 1 at ``stop``, linearly in the log."""
    if events <= start:
        return 0.0
    return min(math.log(events / start) / math.log(stop / start), 1.0)


@kernel
def widths(events: Array, varied: Array, narrowest: float, widest: float, out: Array) -> None:
    """The prior sd of each scaled slope. Only a ``varied`` column passes the usual width."""
    for j in range(len(out)):
        out[j] = narrowest
        if events[j] > FEW:
            out[j] *= (USUAL_WIDTH / narrowest) ** _progress(events[j], FEW, ENOUGH)
        if events[j] > ENOUGH and varied[j]:
            out[j] *= (widest / USUAL_WIDTH) ** _progress(events[j], ENOUGH, PLENTY)


@helper
def _products(X: Array, origin: Array, weights: Array) -> Array:
    """The lower triangle of the weighted products of [1, X - origin]."""
    n, d = X.shape
    stride = ((d + 7) // 8 | 1) * 8  # as `tiles.padded`
    gram = np.zeros((d + 1, d + 1))
    packed = np.zeros((min(n, RUN) + 1, stride))
    accumulate(X, origin, weights, packed, np.zeros((d + TALL + 1, stride)), gram)
    return gram


@kernel
def eigenvalues_exceed(X: Array, weights: Array, centre: bool, bound: float) -> bool:
    """Whether the columns' correlation matrix has no eigenvalue below ``bound``.

    The test is whether the covariance less ``bound`` times its diagonal has a Cholesky factor.
    Columns without variance are left out. Unless ``centre``, moments are taken about zero.
    """
    gram = _products(X, X[0].copy() if centre else np.zeros(X.shape[1]), weights)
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
