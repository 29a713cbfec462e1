"""The data's part of a precision matrix, Zᵀ W Z, as an operator.

With one linear predictor, W is a number τ for each row. With K classes each row holds its weighted
class probabilities c, and W = diag(c) - c cᵀ / Σc over the classes after the first.

An average of such matrices needs a number τ for each pair of classes, held in shape (n, 1, pairs).
Each acts on the difference of the two linear predictors as one τ does on one, so W is the Laplacian
of a graph with these weights, less the first class's row and column.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import TILED_COLUMNS, Block, SparseBlock
from fastapprox.design.pattern import Pattern
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.design.squares import add_transposed_squares, transposed_squares
from fastapprox.kernels import linalg
from fastapprox.kernels.families.softmax_independent import times_curvature, times_curvature_at_once
from fastapprox.kernels.pattern import add_busy_pairs, add_other_pairs, add_panel
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.tiles import aligned_zeros

_MOST_CELLS = 2**19
_STRIDE = 61  # entries, of which one is counted. It is prime, since rows often have one length.


def _shares(tau: Array) -> Array:
    return tau / np.maximum(tau.sum(1, keepdims=True), 1e-300)


def _links(tau: Array) -> Array:
    """Values for pairs of classes as symmetric matrices (n, K, K), with a diagonal of zero."""
    classes = _predictors(tau) + 1
    out, (k, j) = np.zeros((len(tau), classes, classes)), np.tril_indices(classes, -1)
    out[:, k, j] = out[:, j, k] = tau[:, 0]
    return out


def _predictors(tau: Array) -> int:
    if tau.ndim == 3:
        return math.isqrt(2 * tau.shape[2])
    return 1 if tau.ndim == 1 else tau.shape[1] - 1


def site_shape(predictors: int) -> tuple[int, ...]:
    """That of one row's average curvature, and of its `site_variances`."""
    return () if predictors == 1 else (1, len(_pairs(predictors)))


def as_sites(tau: Array) -> Array:
    """Curvatures at a point, in the shape of their averages."""
    if tau.ndim != 2:
        return tau
    k, j = np.tril_indices(tau.shape[1], -1)
    return (tau[:, k] * _shares(tau)[:, j])[:, None]


def site_variances(covariance: Array) -> Array:
    """The variance of what each τ acts on, from that of each row's linear predictors."""
    if covariance.ndim == 1:
        return covariance
    whole = np.pad(covariance, ((0, 0), (1, 0), (1, 0)))
    k, j = np.tril_indices(whole.shape[1], -1)
    return np.maximum(whole[:, k, k] + whole[:, j, j] - 2 * whole[:, k, j], 0)[:, None]


def _own(tau: Array) -> Array:
    """The diagonal of each row's W, of shape (n, predictors)."""
    if tau.ndim == 1:
        return tau[:, None]
    if tau.ndim == 3:
        return _links(tau)[:, 1:].sum(2)
    # Summing the other classes, since 1 - p cancels where p is near 1.
    return tau[:, 1:] * (_shares(tau) @ (1 - np.eye(tau.shape[1]))[:, 1:])


def _pairs(predictors: int) -> list[tuple[int, int]]:
    return [(k, j) for k in range(predictors) for j in range(k + 1)]


def _by_pair(tau: Array) -> Iterator[Array]:
    """The size of each row's entry of W for each of the `_pairs`; off the diagonal it is minus."""
    if tau.ndim == 1:
        yield tau
        return
    own = _own(tau).T.copy()
    if tau.ndim == 3:
        for k, j in _pairs(len(own)):
            yield own[k] if k == j else tau[:, 0, (k + 1) * k // 2 + j + 1].copy()
        return
    shares = _shares(tau).T.copy()
    for k, j in _pairs(len(own)):
        yield own[k] if k == j else tau[:, k + 1] * shares[j + 1]


def weigh(tau: Array, products: Array) -> Array:
    """Each row's W times its products (n, predictors × k), which may be overwritten."""
    if tau.ndim == 1:
        products *= tau[:, None]
        return products
    stacked = products.reshape(len(tau), _predictors(tau), -1)
    if tau.ndim == 3:
        links = _links(tau)[:, 1:]
        weighed = links.sum(2, keepdims=True) * stacked - links[:, :, 1:] @ stacked
        return weighed.reshape(products.shape)
    stacked = np.ascontiguousarray(stacked)
    tau = frozen(np.ascontiguousarray(tau))
    if stacked.shape[2] == 1:
        times_curvature(tau, stacked.reshape(len(tau), -1))
    else:
        times_curvature_at_once(tau, stacked)
    return stacked.reshape(products.shape)


@dataclass(frozen=True)
class Gram:
    """How to sum Zᵀ W Z over blocks, so that another pass can carry the work along."""

    d: int
    predictors: int
    dtype: Any = np.float64

    def sizing(self, rows: Rows) -> dict[str, Any]:
        """Arguments for a `Pass` that includes this work."""
        pairs = len(_pairs(self.predictors))
        wide = self.d > TILED_COLUMNS and not rows.sparse
        return {
            "cost": 1 + pairs * rows.gram_cost,
            "total_size": pairs * self.d**2,
            "entries": 4 * CACHED,
            "least_rows": 2048 if wide else 1,
        }

    def zero(self) -> Array:
        """Empty sums."""
        return np.zeros((len(_pairs(self.predictors)), self.d + 1, self.d + 1))

    def add(self, sums: Array, block: Block, tau: Array) -> None:
        """Add one block."""
        for out, weights in zip(sums, _by_pair(tau), strict=True):
            block.add_gram(weights, out, self.dtype)

    def matrix(self, sums: Array, rows: Rows) -> Array:
        """The lower triangle of Zᵀ W Z."""
        if self.predictors == 1:
            return rows.outward_gram(sums[0])
        whole = np.zeros((self.predictors, rows.p, self.predictors, rows.p))
        for part, (k, j) in zip(sums, _pairs(self.predictors), strict=True):
            part = rows.outward_gram(part)
            whole[k, :, j] = part if k == j else -linalg.mirror(part)
        return whole.reshape(self.predictors * rows.p, -1)


@dataclass(frozen=True)
class PatternGram:
    """Like `Gram`, but on a pattern, and for the blocks' own design: no shift is subtracted."""

    pattern: Pattern
    intercept: bool

    def sizing(self, rows: Rows) -> dict[str, Any]:
        """Arguments for a `Pass` that includes this work."""
        cost = 1 + rows.gram_cost * (self.pattern.dim // rows.p) ** 2
        # A block must be long to repay its table.
        entries = CACHED * (32 if self.pattern.core else 4)
        return {"cost": cost, "total_size": self.pattern.length // 2, "entries": entries}

    def _busy_columns(self, block: SparseBlock) -> tuple[Array, Array]:
        """Those of `add_busy_pairs`, and its spots. Its table has far fewer cells than pairs."""
        pairs = block.entries * (block.entries / max(block.shape[0], 1) - 1) / 2
        cells = min(max(pairs, 0) / 4, _MOST_CELLS)
        few = min(int(cells / max(self.pattern.size, 1)), self.pattern.core)
        if not few:
            return np.empty(0, np.uint32), np.empty(0, np.int16)
        sample = block.columns[block.starts[0] : block.starts[-1] : _STRIDE]
        seen, counts = np.unique(sample, return_counts=True)
        busy = np.sort(seen[np.argsort(counts, kind="stable")[-few:]])
        spots = np.full(block.width, -1, np.int16)
        spots[busy] = np.arange(len(busy))
        return busy, spots

    def zero(self) -> Array:
        """Empty sums."""
        return np.zeros(self.pattern.length)

    def add(self, sums: Array, block: Block, tau: Array) -> None:
        """Add one block."""
        pattern, parts, ones = self.pattern, block.parted(), self.intercept
        places = pattern.places.reshape(-1, parts.shape[1] + ones)[:, int(ones) :]
        (below, panel, corner), width = pattern.parts(sums), pattern.border // len(places)
        busy, spots = self._busy_columns(parts.sparse)
        for (k, j), sizes in zip(_pairs(len(places)), _by_pair(tau), strict=True):
            given = *parts.sparse.arrays, frozen(np.ascontiguousarray(sizes) if k == j else -sizes)
            for a, b in [(k, j)] if k == j else [(k, j), (j, k)]:
                add_panel(*given, places[a], parts.dense.X, ones, a == b, 1 + b * width, panel)
                if not len(below):
                    continue
                gap = 0 if a > b else 1  # a column pairs with itself in another linear predictor
                table = np.zeros((pattern.size, len(busy)))
                pairs = *given, places[a], gap, spots, table, np.ones(len(sizes), bool)
                if table.size:
                    add_busy_pairs(*pairs)
                add_other_pairs(*pairs, places[b], busy, *pattern.lookup, below)
            products = np.zeros((len(parts.dense_columns) + 1,) * 2)
            if len(products) > 1:
                parts.dense.add_gram(sizes, products, np.float64)
            else:
                products += sizes.sum()
            products = (products if k == j else -linalg.mirror(products))[not ones :, not ones :]
            corner[k * width : (k + 1) * width, j * width : (j + 1) * width] += products

    def of(self, rows: Rows, tau: PerRow) -> Array:
        """The sums, in a pass of their own."""
        return rows.scan(Pass(self.add, self.zero, **self.sizing(rows)), tau)[0]


@dataclass(frozen=True)
class Curvature:
    """Zᵀ W Z for the per-row values ``tau``."""

    rows: Rows
    tau: PerRow

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return _predictors(self.tau)

    def matrix(self, dtype: Any = np.float64) -> Array:
        """Its lower triangle."""
        gram = Gram(self.rows.d, self.predictors, dtype)
        sums = self.rows.scan(Pass(gram.add, gram.zero, **gram.sizing(self.rows)), self.tau)[0]
        return gram.matrix(sums, self.rows)

    def times(self, V: Array) -> Array:
        """Its product with a vector or the columns of a matrix."""
        bias, slopes = self.rows.inward(V, self.predictors)
        shape = self.rows.d + 1, len(bias)

        def step(total: Array, block: Block, tau: Array) -> None:
            block.add_transposed(weigh(tau, block.times(bias, slopes)), total)

        work = Pass(
            step,
            lambda: aligned_zeros(shape),
            cost=1 + shape[1] / 4,
            total_size=shape[0] * shape[1],
            entries=CACHED * (4 if self.rows.sparse else 1),
            least_rows=min(shape[1], 64),
            extra=shape[1],
        )
        sums = self.rows.scan(work, self.tau)[0]
        return self.rows.outward(sums, self.predictors).reshape(V.shape)

    def diagonal(self) -> Array:
        """Its diagonal."""
        return self._weighted_squares(_own)

    def links(self) -> Array:
        """Each coefficient's entries with its own column, summed over the linear predictors."""
        predictors = self.predictors
        return self._weighted_squares(lambda tau: weigh(tau, np.ones((len(tau), predictors))))

    def _weighted_squares(self, weights: Callable[[Array], Array]) -> Array:
        rows = self.rows
        shifted = rows.shift is not None
        shape = 2, rows.d + 1, self.predictors

        def step(total: Array, block: Block, tau: Array) -> None:
            add_transposed_squares(block, block.squared(), shifted, weights(tau), total)

        work = Pass(step, lambda: np.zeros(shape), cost=3, total_size=2 * rows.d * shape[2])
        return transposed_squares(rows, rows.scan(work, self.tau)[0]).T.ravel()

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is Zᵀ W Z, but not for pairs of classes."""
        if self.tau.ndim == 1:
            factors = rng.standard_normal((self.rows.n, k))
            factors *= np.sqrt(self.tau)[:, None]
        else:
            free = rng.standard_normal((*self.tau.shape, k)) * np.sqrt(self.tau)[..., None]
            factors = (free - _shares(self.tau)[..., None] * free.sum(1, keepdims=True))[:, 1:]
        return self.rows.transposed_times(factors.reshape(self.rows.n, -1), self.predictors)
