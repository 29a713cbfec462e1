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
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot


class Design(NamedTuple):
    """Rows and their responses.

    Attributes
    ----------
    values : ndarray of shape (slots, n)
    places : ndarray of shape (slots, n)
        In a slot of the leading factor, the effect. In the others, ``effects`` plus the position
        in the core.
    levels : ndarray of shape (n,)
        Each row's level of the leading factor.
    level_count, effects : int
        Of the leading factor; both are 0 if there is none.
    first_dense : int
        The first slot of a dense column.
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
    first_dense: int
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
def linear_predictors(design: Design, w: Array) -> Array:
    """Z w."""
    slots, n = design.values.shape
    eta = np.zeros(n)
    core = w[design.effects * design.level_count - design.effects :]  # indexed by place
    for slot in range(slots):
        values = design.values[slot]
        if slot < design.effects:
            effects = w[slot * design.level_count :]
            for i in range(n):
                eta[i] += values[i] * effects[design.levels[i]]
        elif slot < design.first_dense:
            places = design.places[slot]
            for i in range(n):
                eta[i] += values[i] * core[places[i]]
        elif w[slot - slots] != 0:
            add_multiple(eta, w[slot - slots], values)
    return eta


@routine
def add_transposed(design: Design, factors: Array, out: Array) -> None:
    """Add Zᵀ ``factors`` to ``out``."""
    slots, n = design.values.shape
    core = out[design.effects * design.level_count - design.effects :]
    for slot in range(slots):
        values = design.values[slot]
        if slot < design.effects:
            effects = out[slot * design.level_count :]
            for i in range(n):
                effects[design.levels[i]] += values[i] * factors[i]
        elif slot < design.first_dense:
            places = design.places[slot]
            for i in range(n):
                core[places[i]] += values[i] * factors[i]
        else:
            out[slot - slots] += dot(values, factors)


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


@kernel
def place_sparse(
    starts: Array,
    columns: Array,
    entries: Array,
    slot_of: Array,
    index_of: Array,
    values: Array,
    indices: Array,
) -> None:
    """Put each entry of CSR rows in its column's slot, with its column's index beside it."""
    for i in range(len(starts) - 1):
        for entry in range(starts[i], starts[i + 1]):
            column = columns[entry]
            values[slot_of[column], i] = entries[entry]
            indices[slot_of[column], i] = index_of[column]
