"""The softmax over classes whose scores are independent Gaussians, averaged at fixed points.

``means`` (n, K - 1) are contrasts with the first class, and ``variances`` (n, K) are those of all
the scores. A row of ``points`` holds one class's standard normal values, a multiple of ``LANES``.
``work`` is a `workspace`.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import log, rough_exp
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    store,
    total,
    where,
)
from fastapprox.kernels.tiles import aligned_zeros

# On the log of a probability. With a lower floor, products in float32 could be subnormal, and slow.
_FLOOR = -40.0
_LEAST_PREDICTED = -700.0
_MATCHING_STEPS = 30


def workspace(classes: int) -> Array:
    """Room for three vectors for each class."""
    return aligned_zeros((3, classes * LANES))


@helper
def _exponentials(
    means: Array, sds: Array, points: Pointer, stride: int, floor: float, out: Pointer
) -> tuple[Vector, Vector]:
    """Each class's exp(score - highest score) at ``LANES`` points; their sum, and that score."""
    highest = full(-np.inf)
    for k in range(means.size):
        score = means[k] + sds[k] * load(points, k * stride, LANES)
        store(out, k * LANES, LANES, score)
        highest = where(score > highest, score, highest)
    summed = full(0.0)
    for k in range(means.size):
        gap = load(out, k * LANES, LANES) - highest
        value = rough_exp(where(gap < floor, floor, gap))
        store(out, k * LANES, LANES, value)
        summed += value
    return summed, highest


@kernel
def expected_terms(
    means: Array,
    variances: Array,
    y: Array,
    weights: Array,
    points: Array,
    first_points: Array,
    curvatures: Array,
    tau: Array,
    work: Array,
) -> float:
    """Return the rows' expected loss, and overwrite ``means`` with its slopes.

    Row i's classes take the rows of ``points`` from ``first_points[i]`` on. ``curvatures`` (n, K)
    receives E p (1 - p), and ``tau`` that over 1 - E p. Then diag(τ) - τ τᵀ / Στ is near the
    expected Hessian, and equal to it at a point or where two classes compete. Both are weighted.
    """
    n, classes = variances.shape
    count = points.shape[1]
    centres = np.zeros(classes)
    sds = np.empty(classes)
    values = pointer(work, 0)
    sums = pointer(work, classes * LANES)
    squares = pointer(work, 2 * classes * LANES)
    share = 1 / count
    loss = 0.0
    for i in range(n):
        for k in range(classes):
            sds[k] = math.sqrt(max(variances[i, k], 0.0))
            store(sums, k * LANES, LANES, full(0.0))
            store(squares, k * LANES, LANES, full(0.0))
        for k in range(1, classes):
            centres[k] = means[i, k - 1]

        log_sums = full(0.0)
        for s in range(0, count, LANES):
            own = pointer(points, first_points[i] * count + s)
            summed, highest = _exponentials(centres, sds, own, count, _FLOOR, values)
            log_sums += log(summed) + highest
            scale = 1.0 / summed
            for at in range(0, classes * LANES, LANES):
                p = load(values, at, LANES) * scale
                store(sums, at, LANES, load(sums, at, LANES) + p)
                store(squares, at, LANES, load(squares, at, LANES) + p * (1.0 - p))
        # The points come in opposite pairs, so the observed class's score averages to its mean.
        label = int(y[i])
        loss += weights[i] * (total(log_sums) / count - centres[label])

        for k in range(classes):
            probability = share * total(load(sums, k * LANES, LANES))
            curvature = share * abs(total(load(squares, k * LANES, LANES)))
            curvatures[i, k] = weights[i] * curvature
            tau[i, k] = weights[i] * probability
            if probability < 1 - 1e-9:
                tau[i, k] = weights[i] * curvature / (1 - probability)
            if k == label:
                probability -= 1.0
            if k:
                means[i, k - 1] = weights[i] * probability
    return loss


@kernel
def expected_probabilities(
    means: Array, variances: Array, points: Array, out: Array, work: Array
) -> None:
    """Fill ``out`` (n, K) with E p.

    The likeliest classes take the first rows of ``points``, which are the most even. That also
    makes the result independent of the classes' order.
    """
    n, classes = variances.shape
    count = points.shape[1]
    given = np.zeros(classes)
    centres = np.empty(classes)
    sds = np.empty(classes)
    values = pointer(work, 0)
    sums = pointer(work, classes * LANES)
    for i in range(n):
        for k in range(1, classes):
            given[k] = means[i, k - 1]
        order = np.argsort(-given)
        for k in range(classes):
            centres[k] = given[order[k]]
            sds[k] = math.sqrt(max(variances[i, order[k]], 0.0))
            store(sums, k * LANES, LANES, full(0.0))
        for s in range(0, count, LANES):
            own = pointer(points, s)
            scale = 1.0 / _exponentials(centres, sds, own, count, _LEAST_PREDICTED, values)[0]
            for at in range(0, classes * LANES, LANES):
                store(sums, at, LANES, load(sums, at, LANES) + load(values, at, LANES) * scale)
        for k in range(classes):
            out[i, order[k]] = total(load(sums, k * LANES, LANES)) / count


@helper
def _times_curvature(tau: Pointer, row: Pointer, others: int, label: int, mixing: float) -> None:
    """One row of `times_mixed_curvature`."""
    weights = full(0.0)
    products = full(0.0)
    for k in range(0, others, LANES):
        weights += load(tau, k + 1, others - k)
        products += load(tau, k + 1, others - k) * load(row, k, others - k)
    weight = max(total(weights) + tau[0], 1e-300)
    moved = mixing * (weight - tau[label])
    kept = 1 - moved / weight
    observed = row[label - 1] if label else 0.0
    average = (kept * total(products) + moved * observed) / weight
    for k in range(0, others, LANES):
        left = others - k
        store(row, k, left, kept * load(tau, k + 1, left) * (load(row, k, left) - average))
    if label:
        row[label - 1] += moved * (observed - average)


@kernel
def times_curvature(tau: Array, products: Array) -> None:
    """Multiply each row of ``products`` (n, K - 1) by its diag(τ) - τ τᵀ / Στ, in place."""
    n, others = products.shape
    for i in range(n):
        row = pointer(products, i * others)
        _times_curvature(pointer(tau, i * (others + 1)), row, others, 0, 0.0)


@kernel
def times_mixed_curvature(tau: Array, y: Array, mixing: float, products: Array) -> None:
    """As `times_curvature`, once a share of each row's τ has moved to its observed class.

    That share is ``mixing`` times the chance of the other classes: a well-fitted row keeps its τ.
    """
    n, others = products.shape
    for i in range(n):
        row = pointer(products, i * others)
        _times_curvature(pointer(tau, i * (others + 1)), row, others, int(y[i]), mixing)


@kernel
def times_curvature_at_once(tau: Array, products: Array) -> None:
    """As `times_curvature`, for k vectors in each row: ``products`` is (n, K - 1, k)."""
    n, others, k = products.shape
    for i in range(n):
        scale = 1 / max(tau[i].sum(), 1e-300)
        for j in range(0, k, LANES):
            row = pointer(products, i * others * k + j)
            average = full(0.0)
            for c in range(others):
                average += scale * tau[i, c + 1] * load(row, c * k, k - j)
            for c in range(others):
                store(row, c * k, k - j, tau[i, c + 1] * (load(row, c * k, k - j) - average))


@kernel
def match_diagonal(diagonals: Array, out: Array) -> None:
    """For each row L of ``diagonals`` (p, K), the h whose diag(h) - h hᵀ / Σh has the diagonal L.

    With shares s = h / Σh that reads Lₖ = Σh sₖ (1 - sₖ). So the share of the class with the
    largest L fixes all the others', and it is iterated until they sum to one.
    """
    p, classes = diagonals.shape
    for j in range(p):
        row = diagonals[j]
        top = np.argmax(row)
        share = row[top] / row.sum()
        for _ in range(_MATCHING_STEPS):
            scale = 4 * share * (1 - share) / row[top]
            others = 0.0
            for k in range(classes):
                if k != top:
                    out[j, k] = 2 * row[k] / (1 + math.sqrt(max(1 - scale * row[k], 0.0)))
                    others += out[j, k]
            change = min(row[top] / others, 0.99) - share
            share += 0.8 * change
            if abs(change) < 1e-6:
                break
        out[j, top] = row[top] / (1 - share)
