"""The softmax loss and its derivatives, averaged over Gaussian linear predictors at fixed points.

Values for pairs of classes are in the order (1, 0), (2, 0), (2, 1), (3, 0) and so on. A `Rule` has
a column for each two opposite points: their coordinates, and last the root of either's weight.
"""

import math

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp, log
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    full,
    load,
    pointer,
    store,
    total,
    where,
)
from fastapprox.kernels.tiles import aligned_zeros

Rule = Array  # whose columns number a power of two, at least 16
_TILE = 64  # columns whose probabilities stay in the first cache
_LIMITS = 0.05, 1.0  # on a row's largest variance, for the first two rules


@helper
def _factor(variances: Pointer, root: Array) -> None:
    """The Cholesky factor of the linear predictors' covariance, which may be singular."""
    for k in range(len(root)):
        first = (k + 1) * k // 2
        for j in range(k + 1):
            rest = variances[first]
            if j < k:  # Cov(a, b) = (Var a + Var b - Var(a - b)) / 2
                rest = (rest + variances[(j + 1) * j // 2] - variances[first + j + 1]) / 2
            for a in range(j):
                rest -= root[k, a] * root[j, a]
            if j < k:
                root[k, j] = rest / root[j, j] if root[j, j] > 0 else 0.0
            else:
                root[k, k] = math.sqrt(rest) if rest > 1e-14 * variances[first] else 0.0


@helper
def _logits(
    mean: Pointer, root: Array, points: Pointer, stride: int, half: int, out: Pointer
) -> None:
    """Each class's logit at ``half`` points and then at their opposites."""
    for k in range(len(root)):
        here = pointer(out, (k + 1) * 2 * half)
        for s in range(0, half, 2 * LANES):
            a = full(0.0)
            b = full(0.0)
            for j in range(k + 1):
                a += root[k, j] * load(points, j * stride + s, LANES)
                b += root[k, j] * load(points, j * stride + s + LANES, LANES)
            store(here, s, LANES, mean[k] + a)
            store(here, s + LANES, LANES, mean[k] + b)
            store(here, half + s, LANES, mean[k] - a)
            store(here, half + s + LANES, LANES, mean[k] - b)


@helper
def _probabilities(logits: Pointer, classes: int, label: int, roots: Pointer, half: int) -> float:
    """Overwrite logits with probabilities times ``roots``, and return the weighted loss."""
    width = 2 * half
    loss = full(0.0)
    for s in range(0, width, LANES):
        store(logits, s, LANES, full(0.0))
        top = full(0.0)
        summands = full(0.0)
        for k in range(1, classes):
            value = load(logits, k * width + s, LANES)
            top = where(value > top, value, top)
        gap = top - load(logits, label * width + s, LANES)
        for k in range(classes):
            # With no floor, products of two could be subnormal numbers, which are slow.
            value = load(logits, k * width + s, LANES) - top
            part = exp(where(value < -300.0, -300.0, value))
            store(logits, k * width + s, LANES, part)
            summands += part
        root = load(roots, s & (half - 1), LANES)  # s % half, as half is a power of two
        loss += root * root * (log(summands) + gap)
        scale = root / summands
        for k in range(classes):
            store(logits, k * width + s, LANES, scale * load(logits, k * width + s, LANES))
        store(logits, classes * width + s, LANES, root)
    return total(loss)


@helper
def _dot(values: Pointer, k: int, j: int, width: int) -> float:
    x = pointer(values, k * width)
    y = pointer(values, j * width)
    a = b = c = d = full(0.0)
    for s in range(0, width, 4 * LANES):
        a += load(x, s, LANES) * load(y, s, LANES)
        b += load(x, s + LANES, LANES) * load(y, s + LANES, LANES)
        c += load(x, s + 2 * LANES, LANES) * load(y, s + 2 * LANES, LANES)
        d += load(x, s + 3 * LANES, LANES) * load(y, s + 3 * LANES, LANES)
    return total((a + b) + (c + d))


@helper
def _share_of_wider_rules(variance: float, limit: float) -> float:
    """Rises from 0 at ``limit`` to 1 at 1.25 times that. A jump could keep VI from converging."""
    return min(max(4 * (variance / limit - 1), 0.0), 1.0)


@helper
def _add(
    values: Pointer, width: int, label: int, weight: float, slopes: Array, pairs: Array
) -> None:
    """Add one tile's part of a row's slopes and of its products of probabilities."""
    classes = len(slopes) + 1
    for k in range(classes):
        for j in range(k):
            pairs[k * (k - 1) // 2 + j] += weight * _dot(values, k, j, width)
        if k != label:  # whose slope, p - 1, would cancel
            share = weight * _dot(values, k, classes, width)
            if k:
                slopes[k - 1] += share
            if label:
                slopes[label - 1] -= share


@kernel
def softmax_average(
    means: Array,
    variances: Array,
    y: Array,
    weights: Array,
    rules: tuple[Rule, ...],
    out: tuple[Array, Array, Array, Array],
) -> float:
    """The rows' summed loss, from ``means`` (n, K - 1) and each pair's variance of its difference.

    The three ``rules`` are for ever wider rows. ``out`` holds zeros for the slopes, zeros for each
    pair's expected product of probabilities, and a (K - 1, K - 1) array and a `tile` to work in.
    """
    slopes, products, root, work = out
    n, m = means.shape
    pairs = variances.shape[-1]
    values = pointer(work, 0)
    loss = 0.0
    for i in range(n):
        own = pointer(variances, i * pairs)
        label = int(y[i])
        widest = 0.0
        for pair in range(pairs):
            widest = max(widest, own[pair])
        _factor(own, root)
        first = _share_of_wider_rules(widest, _LIMITS[0])
        second = _share_of_wider_rules(widest, _LIMITS[1])
        for index, share in enumerate((1 - first, first - second, second)):
            rule = rules[index]
            weight = weights[i] * share
            if not weight:
                continue
            stride = rule.shape[1]
            half = min(stride, _TILE)
            for start in range(0, stride, half):
                _logits(pointer(means, i * m), root, pointer(rule, start), stride, half, values)
                roots = pointer(rule, m * stride + start)
                loss += weight * _probabilities(values, m + 1, label, roots, half)
                _add(values, 2 * half, label, weight, slopes[i], products[i, 0])
    return loss


def tile(predictors: int) -> Array:
    """Room for each class's probabilities at some points, and for the points' weights."""
    return aligned_zeros((predictors + 2, 2 * _TILE))
