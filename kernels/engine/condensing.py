"""Least squares on a few rows that stand for many.

If the columns and y are Q R, with Q orthogonal, then R's rows have the same sum of squared
residuals for every value of the coefficients. With a factor, each level's effects are taken out
first, from that level's rows alone. R then has a row for each effect of each level, and one for
each other column. Modified Gram-Schmidt finds it as accurately as Householder's method would
(Björck and Paige, 1992).
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import Design, add_gathered, add_scattered
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot


@routine
def _weighted_columns(design: Design) -> Array:
    """Those of the slots, and then y less any offset, each times the roots of the weights."""
    slots, n = design.values.shape
    columns = np.zeros((slots + 1, n))
    for slot in range(slots):
        add_multiple(columns[slot], 1.0, design.values[slot])
    add_multiple(columns[slots], 1.0, design.y)
    add_multiple(columns[slots], -1.0, design.offset)
    for i, weight in enumerate(design.weights):
        root = math.sqrt(weight)
        for k in range(len(columns)):
            columns[k, i] *= root
    return columns


@routine
def _take_out_effect(columns: Array, effect: int, levels: Array, count: int, out: Array) -> None:
    """Within each level, make the later columns orthogonal to this one. ``out`` is Rᵀ."""
    squares = np.zeros(count)
    add_scattered(squares, levels, columns[effect], columns[effect])
    for k in range(len(columns) - 1, effect - 1, -1):
        slopes = np.zeros(count)
        add_scattered(slopes, levels, columns[effect], columns[k])
        for level in range(count):
            if squares[level] > 0:
                out[k, effect * count + level] = slopes[level] / math.sqrt(squares[level])
                slopes[level] /= squares[level]
        if k > effect:
            add_gathered(columns[k], -1.0, columns[effect], slopes, levels)


@kernel
def condensed_rows(design: Design) -> tuple[Array, Array]:
    """Rᵀ, which has the new `Design.values` above the new y; and the new rows' levels."""
    columns = _weighted_columns(design)
    q = design.effects
    in_levels = q * design.level_count
    out = np.zeros((len(columns), in_levels + len(columns) - q))
    levels = np.zeros(out.shape[1], np.uint32)
    for row in range(in_levels):
        levels[row] = row % design.level_count
    for effect in range(q):
        _take_out_effect(columns, effect, design.levels, design.level_count, out)
    for k in range(q, len(columns)):
        row = in_levels + k - q
        square = dot(columns[k], columns[k])
        out[k, row] = math.sqrt(square)
        if not square > 0:
            continue
        for later in range(k + 1, len(columns)):
            overlap = dot(columns[k], columns[later])
            out[later, row] = overlap / out[k, row]
            add_multiple(columns[later], -overlap / square, columns[k])
    return out, levels
