"""The precision P = prior + Zᵀ diag(τ) Z, and its inverse by block elimination.

    P = [ A  Bᵀ ]     A is block diagonal, with a block for each level of the leading factor.
        [ B  C  ]     B and C are dense.

Eliminating the levels leaves the core's Schur complement S = C - B A⁻¹ Bᵀ, as in MixedModels.jl.
With R = B A⁻¹,

    P⁻¹ = [ A⁻¹ + Rᵀ S⁻¹ R   -Rᵀ S⁻¹ ]
          [ -S⁻¹ R            S⁻¹    ].

To hold the core's last coefficients is to invert only the leading block of S, which is that of the
free ones.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import Design, Prior, add_gathered, add_scattered
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import (
    add_multiple,
    add_product,
    dot,
    dots,
    inverse,
    matrix_times,
    product,
    sum_of_logs,
)

# A pivot that is smaller than these shares of its entries of S and of C has lost too many digits.
# The second is met where a group sd is a million times the noise.
_LEAST_OF_SCHUR = 1e-9
_LEAST_OF_CORE = 1e-14


class Blocks(NamedTuple):
    """A symmetric matrix with the pattern of P.

    Attributes
    ----------
    panel : ndarray of shape (effects + core, effects, levels)
        A's blocks, and below them B.
    core : ndarray
        C. For a precision, only its lower triangle.
    """

    panel: Array
    core: Array


class Elimination(NamedTuple):
    """P with the levels eliminated.

    Attributes
    ----------
    panel : ndarray
        A⁻¹, and below it R.
    schur : ndarray
        The lower triangle of S.
    diagonal : ndarray
        That of C.
    log_det : float
        Of A.
    """

    panel: Array
    schur: Array
    diagonal: Array
    log_det: float


class Factor(NamedTuple):
    """The inverse of P over the coefficients that are free.

    Attributes
    ----------
    panel : ndarray
        A⁻¹, and below it R.
    core : ndarray of shape (free, free)
        S⁻¹.
    log_det : float
        Of P; NaN if that is not safely positive definite.
    """

    panel: Array
    core: Array
    log_det: float


@routine
def _add_crossed(design: Design, slot: int, weighted: Array, panel: Array, core: Array) -> None:
    """The products of a slot of another factor with those up to it."""
    q = design.effects
    levels = design.levels
    places = design.places[slot - q]
    for b in range(slot + 1):
        values = design.values[b]
        if b < q:
            for i in range(len(places)):
                panel[np.uint32(q) + places[i], b, levels[i]] += weighted[i] * values[i]
        else:
            others = design.places[b - q]
            for i in range(len(places)):
                core[places[i], others[i]] += weighted[i] * values[i]


@routine
def gram(design: Design, tau: Array, size: int) -> Blocks:
    """Zᵀ diag(τ) Z over the leading factor and the core's first ``size`` coefficients."""
    values = design.values
    q = design.effects
    first_dense = q + len(design.places)
    to_core = design.core - len(values)  # from a dense slot to its position there
    panel = np.zeros((q + size, q, design.level_count))
    core = np.zeros((size, size))
    for a in range(size - to_core):
        weighted = product(tau, values[a])
        if q <= a < first_dense:
            _add_crossed(design, a, weighted, panel, core)
            continue
        row = a if a < q else q + a + to_core
        for b in range(min(a + 1, q)):
            add_scattered(panel[row, b], design.levels, weighted, values[b])
        if a >= first_dense:
            own = core[a + to_core]
            for b in range(q, first_dense):
                add_scattered(own, design.places[b - q], weighted, values[b])
            dots(weighted, values[first_dense : a + 1], own[first_dense + to_core :])
    for a in range(q):
        for b in range(a):
            add_multiple(panel[b, a], 1.0, panel[a, b])
    return Blocks(panel, core)


@routine
def copied(blocks: Blocks, size: int) -> Blocks:
    """A copy over the leading factor and the core's first ``size`` coefficients."""
    _, q, levels = blocks.panel.shape
    panel = np.zeros((q + size, q, levels))
    core = np.zeros((size, size))
    for row in range(q + size):
        for b in range(q):
            add_multiple(panel[row, b], 1.0, blocks.panel[row, b])
    for c in range(size):
        add_multiple(core[c], 1.0, blocks.core[c, : c + 1])
    return Blocks(panel, core)


@routine
def with_prior(blocks: Blocks, prior: Prior) -> Blocks:
    """P, which overwrites these blocks of a `gram`."""
    panel, core = blocks
    _, q, levels = panel.shape
    for a in range(q):
        for b in range(q):
            for j in range(levels):
                panel[a, b, j] += prior.level[a, b]
    for c in range(len(core)):
        add_multiple(core[c], 1.0, prior.core[c, : c + 1])
    return blocks


@routine
def times(blocks: Blocks, vector: Array) -> Array:
    """Blocks over all coefficients, times a vector."""
    panel, core = blocks
    _, q, levels = panel.shape
    first = q * levels
    out = np.zeros(len(vector))
    for a in range(q):
        own = vector[a * levels : (a + 1) * levels]
        for b in range(q):
            add_product(out[b * levels :], 1.0, own, panel[b, a])
        for c in range(len(core)):
            out[first + c] += dot(own, panel[q + c, a])
            add_multiple(out[a * levels :], vector[first + c], panel[q + c, a])
    for c in range(len(core)):
        out[first + c] += dot(core[c, : c + 1], vector[first:])
        add_multiple(out[first:], vector[first + c], core[c, :c])
    return out


@routine
def _invert_levels(panel: Array) -> float:
    """Overwrite A's blocks with their inverses, by Gauss and Jordan; return log det A."""
    _, q, levels = panel.shape
    log_det = 0.0
    for k in range(q):
        pivots = panel[k, k].copy()
        log_det += sum_of_logs(pivots)
        panel[k, k].fill(1.0)
        for b in range(q):
            for j in range(levels):
                panel[k, b, j] /= pivots[j]
        for a in range(q):
            if a != k:
                multiples = panel[a, k].copy()
                panel[a, k].fill(0.0)
                for b in range(q):
                    add_product(panel[a, b], -1.0, multiples, panel[k, b])
    return log_det


@routine
def eliminate(precision: Blocks) -> Elimination:
    """Overwrites the precision."""
    panel, schur = precision
    q = panel.shape[1]
    size = len(schur)
    log_det = _invert_levels(panel)
    diagonal = np.empty(size)
    for c in range(size):
        diagonal[c] = schur[c, c]
        row = panel[q + c].copy()  # of B; R's row overwrites it, as in the rows above
        for a in range(q):
            panel[q + c, a].fill(0.0)
            for b in range(q):
                add_product(panel[q + c, a], 1.0, row[b], panel[b, a])
            for other in range(c + 1):
                schur[c, other] -= dot(row[a], panel[q + other, a])
    return Elimination(panel, schur, diagonal, log_det)


@routine
def factor_of(elimination: Elimination, free: int) -> Factor:
    """With the core's first ``free`` coefficients free, and the others held."""
    core, pivots = inverse(elimination.schur, free)
    log_det = elimination.log_det + sum_of_logs(pivots)
    for c in range(free):
        least = _LEAST_OF_SCHUR * elimination.schur[c, c]
        if pivots[c] < max(least, _LEAST_OF_CORE * elimination.diagonal[c]):
            log_det = math.nan
    return Factor(elimination.panel, core, log_det)


@routine
def factor_at(design: Design, prior: Prior, tau: Array, free: int) -> Factor:
    """For these curvatures of the rows, and with no panel for the held coefficients."""
    return factor_of(eliminate(with_prior(gram(design, tau, free), prior)), free)


@routine
def held_precision(elimination: Elimination, factor: Factor) -> Array:
    """The precision of the held coefficients, with the free ones integrated out."""
    schur = elimination.schur
    free = len(factor.core)
    held = len(schur) - free
    out = np.empty((held, held))
    for a in range(held):
        regression = matrix_times(factor.core, schur[free + a])
        for b in range(a + 1):
            out[a, b] = out[b, a] = schur[free + a, free + b] - dot(regression, schur[free + b])
    return out


@routine
def solve(factor: Factor, gradient: Array) -> Array:
    """P⁻¹ times a vector, with zeros for the coefficients that are held."""
    _, q, levels = factor.panel.shape
    free = len(factor.core)
    first = q * levels
    rest = gradient[first : first + free].copy()
    out = np.zeros(len(gradient))
    for a in range(q):
        own = gradient[a * levels : (a + 1) * levels]
        for b in range(q):
            add_product(out[b * levels :], 1.0, own, factor.panel[b, a])
        for c in range(free):
            rest[c] -= dot(own, factor.panel[q + c, a])
    for c in range(free):
        out[first + c] = dot(rest, factor.core[c])
        for a in range(q):
            add_multiple(out[a * levels :], -out[first + c], factor.panel[q + c, a])
    return out


@routine
def covariance(factor: Factor) -> Blocks:
    """P⁻¹ on the pattern of P, over the coefficients that are free."""
    _, q, levels = factor.panel.shape
    free = len(factor.core)
    panel = np.zeros((q + free, q, levels))
    for a in range(q):
        for b in range(q):
            add_multiple(panel[a, b], 1.0, factor.panel[a, b])
        for c in range(free):
            for other in range(free):
                add_multiple(panel[q + c, a], -factor.core[c, other], factor.panel[q + other, a])
            for b in range(q):
                add_product(panel[a, b], -1.0, panel[q + c, a], factor.panel[q + c, b])
    return Blocks(panel, factor.core)


@routine
def _gather_crossed(design: Design, slot: int, panel: Array, core: Array, sums: Array) -> None:
    """What `row_variances` sums, for a slot of another factor."""
    q = design.effects
    levels = design.levels
    places = design.places[slot - q]
    for b in range(slot + 1):
        values = design.values[b]
        if b < q:
            for i in range(len(places)):
                sums[i] += 2 * panel[np.uint32(q) + places[i], b, levels[i]] * values[i]
        else:
            others = design.places[b - q]
            twice = 1.0 if b == slot else 2.0
            for i in range(len(places)):
                sums[i] += twice * core[places[i], others[i]] * values[i]


@routine
def row_variances(design: Design, covariances: Blocks) -> Array:
    """zᵀ P⁻¹ z for each row z: each slot's entry times its sum with the slots up to it."""
    panel = covariances.panel
    core = covariances.core
    values = design.values
    q = design.effects
    first_dense = q + len(design.places)
    to_core = design.core - len(values)
    out = np.zeros(len(design.levels))
    sums = np.empty(len(out))
    for a in range(len(core) - to_core):
        sums.fill(0.0)
        if q <= a < first_dense:
            _gather_crossed(design, a, panel, core, sums)
        else:
            row = a if a < q else q + a + to_core
            for b in range(min(a + 1, q)):
                add_gathered(sums, 1.0 if a == b else 2.0, values[b], panel[row, b], design.levels)
        if a >= first_dense:
            own = core[a + to_core]
            for b in range(q, first_dense):
                add_gathered(sums, 2.0, values[b], own, design.places[b - q])
            for b in range(first_dense, a + 1):
                add_multiple(sums, (1.0 if a == b else 2.0) * own[b + to_core], values[b])
        add_product(out, 1.0, sums, values[a])
    return out
