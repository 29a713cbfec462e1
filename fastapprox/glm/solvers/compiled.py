"""A start for the search on small dense data, from Newton steps that never return to Python."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Search
from fastapprox.kernels import gram, small
from fastapprox.kernels.runtime.jit import frozen

_MOST_ENTRIES, _MOST_COLUMNS, _MOST_STEPS = 2**17, 48, 8


def head_start(objective: Regression, theta: Array, search: Search) -> Array:
    """A point with a loss no higher than at ``theta``, and usually all but the mode.

    It only ever moves the start: the usual search still decides when a fit has converged.
    """
    rows, likelihood = objective.rows, objective.likelihood
    block, size = getattr(rows, "pieces", None), rows.d + 1
    suits = rows.entries <= _MOST_ENTRIES and rows.d <= _MOST_COLUMNS and objective.predictors == 1
    if not (suits and isinstance(block, DenseBlock) and search.most > 2 * _MOST_STEPS):
        return theta
    own, X = slice(size - rows.p, None), frozen(np.ascontiguousarray(block.X, np.float64))
    (point, step, gradient, mean), (precision, hessian) = (
        np.zeros((4, size)),
        np.zeros((2, size, size)),
    )
    point[own], mean[own] = theta, objective.prior.mean
    precision[0, 0] = 0 if rows.intercept else 1e200  # which holds the kernel's intercept at zero
    objective.prior.precision.add_precision(precision[own, own])
    tau, lengths = np.empty(rows.n), np.empty(_MOST_STEPS)
    count = small.newton_steps(
        (X, block.centre),
        likelihood.pointwise.handle,
        likelihood.data.arrays,
        (mean, precision),
        (point, frozen(point[1:]), step),
        (gradient, tau, frozen(tau), hessian, *gram.buffers(X.shape, np.float64)),
        lengths,
    )
    for length in lengths[:count].tolist():
        search.report(length)
    return point[own]
