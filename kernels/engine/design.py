"""A regression as plain arrays, and products with its design Z.

The coefficients are the effects of the leading factor, which is the one with most of them, and then
the core. The leading factor's come effect by effect, with the levels innermost, so that the work
on all levels is a few operations on vectors. The core has the effects of any other factors, and
last the dense columns. Coefficients that are held are the last of those.

Each row has an entry in each of a few slots: one for each effect of each factor, the leading one's
first, and one for each dense column.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot


class Design(NamedTuple):
    """Rows and their responses.

    Attributes
    ----------
    values : ndarray of shape (slots, n)
    places : ndarray of shape (slots of other factors, n)
        For each slot of the other factors, each row's position in the core.
    levels : ndarray of shape (n,)
        Each row's level of the leading factor.
    level_count, effects : int
        Of the leading factor; both are 0 if there is none.
    core : int
        Coefficients in the core.
    y, weights, offset, frequencies : ndarray
        The last three may be empty. A weight is the frequency times any trials.
    """

    values: Array
    places: Array
    levels: Array
    level_count: int
    effects: int
    core: int
    y: Array
    weights: Array
    offset: Array
    frequencies: Array


class Prior(NamedTuple):
    """A Gaussian prior on those coefficients.

    Attributes
    ----------
    level : ndarray of shape (effects, effects)
        The precision of each level of the leading factor, whose mean is zero.
    core, mean : ndarray
        The core's precision and mean.
    """

    level: Array
    core: Array
    mean: Array


@routine
def add_gathered(out: Array, factor: float, values: Array, table: Array, indices: Array) -> None:
    """Add ``factor`` × ``values`` × ``table[indices]`` to ``out``."""
    for i in range(len(indices)):
        out[i] += factor * values[i] * table[indices[i]]


@routine
def add_scattered(table: Array, indices: Array, x: Array, y: Array) -> None:
    """Add each ``x`` × ``y`` to the entry of ``table`` at its index."""
    # Sorted rows add to the same entry, so each addition would wait for the one before it.
    # Interleaving the four quarters of the rows keeps four additions independent.
    quarter = len(indices) // 4
    for first in range(quarter):
        for turn in range(4):
            row = np.uint64(first + turn * quarter)  # unsigned, which spares a test of its sign
            table[indices[row]] += x[row] * y[row]
    for i in range(4 * quarter, len(indices)):
        table[indices[i]] += x[i] * y[i]


@routine
def linear_predictors(design: Design, w: Array) -> Array:
    """Z w."""
    values = design.values
    slots, n = values.shape
    q = design.effects
    eta = np.zeros(n)
    for slot in range(slots):
        if slot < q:
            add_gathered(eta, 1.0, values[slot], w[slot * design.level_count :], design.levels)
        elif slot < q + len(design.places):
            core = w[q * design.level_count :]
            add_gathered(eta, 1.0, values[slot], core, design.places[slot - q])
        elif w[slot - slots] != 0:
            add_multiple(eta, w[slot - slots], values[slot])
    return eta


@routine
def add_transposed(design: Design, factors: Array, out: Array, held: int) -> None:
    """Add Zᵀ ``factors`` to ``out``, but for its last ``held`` entries."""
    values = design.values
    slots = len(values)
    q = design.effects
    for slot in range(slots - held):
        if slot < q:
            add_scattered(out[slot * design.level_count :], design.levels, values[slot], factors)
        elif slot < q + len(design.places):
            core = out[q * design.level_count :]
            add_scattered(core, design.places[slot - q], values[slot], factors)
        else:
            out[slot - slots] += dot(values[slot], factors)


@routine
def penalty(design: Design, prior: Prior, w: Array) -> tuple[float, Array]:
    """Minus the log prior, less its constant, and the gradient of that."""
    levels = design.level_count
    first = design.effects * levels
    gap = w.copy()
    add_multiple(gap[first:], -1.0, prior.mean)
    gradient = np.zeros(len(w))
    for a in range(design.effects):
        for b in range(design.effects):
            add_multiple(gradient[a * levels :], prior.level[a, b], w[b * levels :][:levels])
    for c in range(design.core):
        gradient[first + c] = dot(prior.core[c], gap[first:])
    return dot(gap, gradient) / 2, gradient
