"""The rules of quadrature, and the link at their nodes."""

import functools

import numpy as np
from numba.core import types

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.link import LOSS, LOSS_BY_OWN, OWN_STRIDE, RUN, call_derivatives, call_link
from fastapprox.kernels.runtime.routines import helper, routine
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    full,
    load,
    scratch_space,
    store,
    total,
    where,
)

# Of the Gauss-Hermite rules.
ORDERS = (2, 3, 4, 6, 8, 10, 12, 16, 20, 24, 32, 40, 64)
run_space = scratch_space(RUN)

# The types of the kernels' arguments.
HANDLE = types.Array(types.float64, 1, "C")
RULES = types.Array(types.float64, 3, "C")
COLUMN = types.Array(types.float64, 1, "C", readonly=True)
RESULTS = types.Array(types.float64, 2, "C")


@functools.cache
def rules() -> Array:
    """The nodes and weights of the Gauss-Hermite rules."""
    table = np.zeros((len(ORDERS), 2, max(ORDERS)))
    for rule, order in zip(table, ORDERS, strict=True):
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        rule[:, :order] = nodes, weights / weights.sum()
    return table


@helper
def place_of(term: int) -> int:
    """Where the link leaves the integrand for this row of ``out``."""
    return LOSS + term * RUN if term < 3 else LOSS_BY_OWN + (term - 3) * OWN_STRIDE


@helper
def evaluate(link: Array, terms: int, count: int, y: Pointer, space: Pointer) -> None:
    """The link at the η in ``space``, with all that so many rows of ``out`` need."""
    if terms > 3:
        call_derivatives(link, count, space, y, space)
    else:
        call_link(link, count, space, y, space)


@routine
def sinh_nodes(
    knee: float, t: float, step: float, count: int, space: Pointer, widths: Pointer
) -> None:
    """Put η at ``count`` nodes from ``t`` in ``space``, and the lengths that they stand for."""
    for i in range(count):
        space[i] = t + i * step
    for i in range(0, count, LANES):
        grown = exp(load(space, i, count - i))
        store(space, i, LANES, 0.5 * knee * (grown - 1.0 / grown))
        store(widths, i, LANES, 0.5 * knee * step * (grown + 1.0 / grown))


@routine
def weighted_sum(weights: Pointer, values: Pointer, count: int) -> float:
    """A node of no weight adds nothing, even if its value overflowed."""
    sums = full(0.0)
    for i in range(0, count, LANES):
        weight = load(weights, i, count - i)
        sums += where(weight > 0.0, weight * load(values, i, count - i), 0.0)
    return total(sums)
