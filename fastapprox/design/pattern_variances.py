"""Each row's zᵀ Σ z, where Σ is an inverse known on a pattern, plus a term of low rank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block, DenseBlock, MixedBlock, read_block
from fastapprox.design.pattern import Pattern
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.kernels.pattern import quadratic_forms
from fastapprox.kernels.runtime.jit import frozen


@dataclass(frozen=True, eq=False)
class RowForms:
    """All that a Dask worker needs for the rows that were fitted; see `quadratic_forms`.

    Attributes
    ----------
    add_missed : callable
        Adds the inverse's part for rows with a pair of columns off the pattern.
    """

    pattern: Pattern
    below: Array
    table: Array
    signs: Array
    apart: Array
    add_missed: Callable[..., None]

    def variances(self, parts: MixedBlock, ones: bool) -> Array:
        """For rows that follow a column of ``ones``, or else stand alone."""
        pattern = self.pattern
        table = self.table
        places = pattern.places[ones:]
        apart = self.apart[ones:]
        dense = places[parts.dense_columns]
        if (dense < pattern.size).any():
            parts = parts.merged().parted()
            dense = dense[:0]
        first = table[pattern.size : pattern.size + 1] if ones else np.zeros((1, table.shape[1]))
        given = *parts.sparse.arrays, parts.dense.X, np.concatenate([first, table[dense]]), places
        inverse = *pattern.lookup, self.below, table, self.signs, apart
        out = np.empty(parts.shape[0])
        missed = np.empty(parts.shape[0], np.int64)
        if count := quadratic_forms(*given, *inverse, out, missed):
            self.add_missed(parts.sparse, places, missed[:count], out)
        return np.maximum(out, 0, out=out)

    def covariances(self, parts: MixedBlock, ones: bool, predictors: int) -> Array:
        """Between each row's linear predictors, from the variances of their sums."""
        from scipy.sparse import csr_array, hstack

        Z = hstack([csr_array(np.ones((parts.shape[0], int(ones)))), parts.matrix()], "csr")
        out = np.empty((Z.shape[0], predictors, predictors))
        nothing = csr_array(Z.shape)
        for k in range(predictors):
            for j in range(k, -1, -1):
                summed = hstack([Z if own in (k, j) else nothing for own in range(predictors)])
                both = self.variances(read_block(summed).parted(), False)
                crossed = both if k == j else (both - out[:, k, k] - out[:, j, j]) / 2
                out[:, k, j] = out[:, j, k] = crossed
        return out

    def as_pass(self, rows: Rows, predictors: int, shift: Array | None) -> Pass:
        """For rows like these, if Σ is of coefficients for blocks that leave this ``shift``."""
        gap = _gap(rows.shift, shift)
        ones = rows.intercept

        def step(_: None, block: Block) -> Array:
            parts = (block if gap is None else _moved(block, gap)).parted()
            if predictors == 1:
                return self.variances(parts, ones)
            return self.covariances(parts, ones, predictors)

        shape = () if predictors == 1 else (predictors, predictors)
        cost = predictors**2 * (rows.gram_cost + self.pattern.core / 8)
        return Pass(step, per_row=shape, cost=cost, entries=2 * CACHED)


def _gap(theirs: Array | None, ours: Array | None) -> Array | None:
    """What blocks must yet subtract to be in our coordinates; None if nothing."""
    if theirs is ours:
        return None
    gap = np.subtract(0 if theirs is None else theirs, 0 if ours is None else ours)
    return gap if gap.any() else None


def _moved(block: Block, gap: Array) -> Block:
    if isinstance(block, DenseBlock):  # whose centre then cancels exactly, and leaves zeros be
        return DenseBlock(block.X, frozen(block.centre + gap))
    return block.centred(gap, gap != 0)[0]
