"""The means of a family's loss, slope and curvature over each row's Gaussian."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.link import COUNT, RUN, derivative_space, repeat_row, rows_from, y_space
from fastapprox.kernels.quadrature.nodes import (
    COLUMN,
    HANDLE,
    ORDERS,
    RESULTS,
    RULES,
    evaluate,
    place_of,
    rules,
    run_space,
    sinh_nodes,
    weighted_sum,
)
from fastapprox.kernels.runtime.addresses import Addressed
from fastapprox.kernels.runtime.jit import frozen, kernel
from fastapprox.kernels.runtime.routines import helper, routine
from fastapprox.kernels.simd import LANES, Pointer, full, load, pointer, store

# The sd that each of the first orders serves.
_WIDEST = (0.004, 0.035, 0.1, 0.25, 0.37, 0.5, 0.6, 0.8, 0.95, 1.1, 1.3, 1.5)
_NARROW = _WIDEST[-1]
_GROUP = 64  # rows that share a rule


@helper
def _rule_for(width: float) -> int:
    rule = 0
    while rule < len(_WIDEST) - 1 and width > _WIDEST[rule]:
        rule += 1
    return rule


@helper
def _hermite_nodes(count: int, mean: Pointer, sd: Pointer, node: float, space: Pointer) -> None:
    """Put each row's η at one node in ``space``."""
    for i in range(0, count, LANES):
        store(space, i, LANES, load(mean, i, count - i) + node * load(sd, i, count - i))


@routine
def _expect_wide(
    link: Array, mean: float, sd: float, y: Pointer, space: Pointer, out: Array, row: int
) -> None:
    ys = y_space()
    weights = run_space()
    knee = 4.0
    # An exponential tail draws the integrand's peak up to sd² towards the bend.
    peak = mean - math.copysign(min(abs(mean), sd * sd, 38 * sd), mean)
    low = math.asinh((min(mean, peak) - 7.5 * sd) / knee)
    high = math.asinh((max(mean, peak) + 7.5 * sd) / knee)
    step = min(0.14, 0.7 * sd / math.hypot(knee, abs(mean) + 3 * sd))
    nodes = int((high - low) / step) + 2
    scale = 1 / (sd * math.sqrt(2 * math.pi))
    repeat_row(link, y, ys, min(RUN, nodes))
    for term in range(len(out)):
        out[term, row] = 0.0
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        sinh_nodes(knee, low + done * step, step, count, space, weights)
        evaluate(link, len(out), count, ys, space)
        for i in range(0, count, LANES):
            z = (load(space, i, count - i) - mean) * (1 / sd)
            store(weights, i, LANES, exp(-0.5 * z * z) * load(weights, i, LANES))
        for term in range(len(out)):
            out[term, row] += scale * weighted_sum(weights, pointer(space, place_of(term)), count)


@kernel
def expected_terms(link: Array, rules: Array, mean: Array, sd: Array, y: Array, out: Array) -> None:
    """The expected loss, slope and curvature; then the expected loss's own derivatives."""
    space = derivative_space()
    terms, stride = out.shape
    for start in range(0, mean.size, _GROUP):
        count = min(_GROUP, mean.size - start)
        widest = 0.0
        for i in range(start, start + count):
            if widest < sd[i] <= _NARROW:
                widest = sd[i]
        rule = _rule_for(widest)
        for k in range(ORDERS[rule]):
            node = rules[rule, 0, k]
            _hermite_nodes(count, pointer(mean, start), pointer(sd, start), node, space)
            evaluate(link, terms, count, rows_from(link, y, start), space)
            for term in range(terms):
                values = pointer(space, place_of(term))
                sums = pointer(out, term * stride + start)
                for i in range(0, count, LANES):
                    before = load(sums, i, count - i) if k else full(0.0)
                    store(sums, i, count - i, before + rules[rule, 1, k] * load(values, i, LANES))
        for i in range(start, start + count):
            if _NARROW < sd[i] < math.inf and abs(mean[i]) < 1e6 * sd[i]:
                _expect_wide(link, mean[i], sd[i], rows_from(link, y, i), space, out, i)


EXPECTED = Addressed(expected_terms, HANDLE, RULES, COLUMN, COLUMN, COLUMN, RESULTS)


def expected(link: Array, mean: Array, variance: Array, y: Array, by_own: bool = False) -> Array:
    """Expected loss, slope and curvature under each row's Gaussian, of shape (3, n).

    With ``by_own``, further rows have the expected loss's derivative in each own parameter.
    """
    out = np.empty((3 + int(link[COUNT]) if by_own else 3, len(mean)))
    sd = frozen(np.sqrt(variance))
    expected_terms(link, rules(), frozen(mean), sd, frozen(y.ravel()), out)
    return out
