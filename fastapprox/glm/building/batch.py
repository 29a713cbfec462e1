"""A model's rows with what goes with each, and their passage to and from a posterior."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import check_size, is_sparse
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock, MixedBlock, SparseBlock
from fastapprox.design.inputs import as_rows
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.inference.pending import PendingRows
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.tabular.groups import GroupTerm

_FORGOTTEN = 1e-4  # a weight at which forgetting has left nothing of a row
_SORTED = 4.0  # sds; the largest of n standardised partial sums is about 3 by chance
_GLANCE = 64  # rows, which nearly always show that the responses are in no order


class Batch(NamedTuple):
    """Rows that are not centred, and their responses as the likelihood takes them."""

    rows: Rows
    y: PerRow
    frequencies: PerRow | None
    trials: PerRow | None
    offset: PerRow | None

    def responses(self) -> Responses:
        """Whose weight counts the trials too."""
        weight = combined(self.rows, np.multiply, self.frequencies, self.trials)
        return Responses(self.y, weight, self.offset)

    def after(
        self, pending: PendingRows, earlier: Sequence[GroupTerm], groups: Sequence[GroupTerm]
    ) -> "Batch":
        """The pending rows, and then these. ``groups`` may have more levels than ``earlier``."""
        count = len(pending.y)
        top = _with_new_levels(pending.X, earlier, groups, self.rows.d)

        def size(first: int, y: Array) -> int:
            return len(y) if first else len(y) + count

        rows = self.rows
        if isinstance(rows, LocalRows) and (block := _stacked_frames(top, rows.block)):
            rows = LocalRows(block)
        else:
            rows = as_rows(rows.rebuilt(partial(_below, top.matrix()), size, rows.d, True, self.y))

        def joined(old: Array | None, new: PerRow | None, absent: float) -> PerRow | None:
            if old is None and new is None:
                return None
            old = np.full(count, absent) if old is None else old
            new = np.full_like(self.y, absent) if new is None else new
            return rows.place(np.concatenate([old, new]))

        return Batch(
            rows,
            joined(pending.y, self.y, 0.0),
            joined(pending.frequencies, self.frequencies, 1.0),
            joined(pending.trials, self.trials, 1.0),
            joined(pending.offset, self.offset, 0.0),
        )

    def copied(self) -> tuple[Any, ...]:
        """The first five fields of `PendingRows`, in memory, for the rows that have weight."""
        rows = self.rows
        least = 0.0
        has_all = True
        if self.frequencies is not None:
            least = _FORGOTTEN * min(1.0, float(self.frequencies.max()))
            has_all = rows.in_memory and self.frequencies.min() > least
        if has_all and isinstance(rows, LocalRows):
            vectors = [None if vector is None else frozen(vector.copy()) for vector in self[1:]]
            return _copy(rows.block), *vectors

        def pick(first: int, y: Array, frequencies: Array | None, *_: Any) -> tuple[Array, None]:
            every = np.arange(len(y))
            return every if frequencies is None else every[frequencies > least], None

        def use(rows: LocalRows, _: None, *vectors: Array | None) -> tuple[Any, ...]:
            return rows.block, *vectors

        return rows.on_sample(pick, use, *self[1:])

    def is_monotone(self) -> bool:
        """Whether the responses are in memory, and never rise or never fall."""
        if not self.rows.in_memory:
            return False
        first = self.y[:_GLANCE].tolist()
        if first != sorted(first, reverse=first[0] > first[-1]):
            return False
        steps = np.diff(self.y)
        return bool((steps >= 0).all() or (steps <= 0).all())

    def ends_unlike_start(self) -> bool:
        """Whether the mean response of some last rows, up to half, differs from that of all."""
        y = np.asarray(self.y)
        weight = np.ones(len(y))
        for factor in (self.frequencies, self.trials):
            if factor is not None:
                weight = weight * np.asarray(factor)
        residuals = y - np.average(y, weights=weight)
        last = slice(None, (len(weight) - 1) // 2, -1)
        sums = np.cumsum((weight * residuals)[last])
        shares = np.cumsum(weight[last]) / weight.sum()
        variances = (weight @ residuals**2) * shares * (1 - shares)
        return bool((sums**2 > _SORTED**2 * variances).any())


def combined(
    rows: Rows, combine: Callable[..., PerRow], first: PerRow | None, second: PerRow | None
) -> PerRow | None:
    """Two per-row vectors as one, where either may be absent."""
    if second is None:
        return first
    if first is None:
        return rows.place(second)
    return rows.place(combine(first, rows.place(second)))


def _copy(block: Block) -> Block:
    if isinstance(block, DenseBlock):  # whose `owned` would leave a memory map on its file
        return DenseBlock(np.array(block.X), block.centre)
    return block.owned()


def _with_new_levels(
    block: Block, earlier: Sequence[GroupTerm], groups: Sequence[GroupTerm], width: int
) -> Block:
    """With an empty column for each effect of a new level."""
    if block.shape[1] == width:
        return block
    old = np.ones(width, bool)
    for (_, positions), before in zip(group_blocks(groups, width), earlier, strict=True):
        old[positions[len(before.levels) :]] = False
    places = np.flatnonzero(old)
    parts = block.parted()
    starts, columns, values = parts.sparse.arrays
    sparse = SparseBlock(starts, frozen(places[columns].astype(np.uint32)), values, width)
    return MixedBlock(parts.dense, frozen(places[parts.dense_columns]), sparse)


def _stacked_frames(top: Block, bottom: Block) -> MixedBlock | None:
    """None unless both have the same dense columns. It spares a small update SciPy's checks."""
    if not (isinstance(top, MixedBlock) and isinstance(bottom, MixedBlock)):
        return None
    if not np.array_equal(top.dense_columns, bottom.dense_columns):
        return None
    dense = DenseBlock(frozen(np.vstack([top.dense.X, bottom.dense.X])), top.dense.centre)
    above = top.sparse
    below = bottom.sparse
    starts = np.concatenate([above.starts[:-1], above.starts[-1] + below.starts])
    columns = np.concatenate([above.columns, below.columns])
    values = np.concatenate([above.values, below.values])
    sparse = SparseBlock(frozen(starts), frozen(columns), frozen(values), above.width)
    return MixedBlock(dense, top.dense_columns, sparse)


def _below(top: Any, block: Block, first: int, y: Array) -> Any:
    """A block's rows; those of the first block come below ``top``."""
    matrix = block.matrix()
    if first:
        return matrix
    if is_sparse(top) or is_sparse(matrix):
        from scipy import sparse

        return sparse.vstack([sparse.csr_array(top), sparse.csr_array(matrix)], format="csr")
    check_size(matrix.shape, "A copy of X, below the rows that prior keeps", "Pass fewer at once.")
    return np.vstack([top, matrix])
