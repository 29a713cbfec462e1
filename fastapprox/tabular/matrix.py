"""From the columns of each term to one matrix, in the storage that suits them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array


class TermColumns(NamedTuple):
    """Columns of the design. Row i holds ``values[i]`` at ``indices[i]``; None means all."""

    values: Array
    indices: Array | None
    width: int

    def positions(self) -> Array:
        """The column of each value."""
        if self.indices is None:
            return np.broadcast_to(np.arange(self.width), self.values.shape)
        return self.indices


# A design is sparse once it is this wide, and at most this share of its entries is stored.
_SPARSE_WIDTH = 64
_SPARSE_SHARE = 0.2


def assemble(blocks: Sequence[TermColumns], rows: int, grouped: bool) -> Any:
    """The blocks side by side: sparse if there are group effects, or mostly dummies."""
    width, stored = sum(b.width for b in blocks), sum(b.values.shape[1] for b in blocks)
    if grouped or (width >= _SPARSE_WIDTH and stored <= _SPARSE_SHARE * width):
        return _sparse(blocks, rows, width)
    return _dense(blocks, rows, width)


def _dense(blocks: Sequence[TermColumns], rows: int, width: int) -> Array:
    matrix, start = np.zeros((rows, width), order="F"), 0
    for block in blocks:
        target = matrix[:, start : start + block.width]
        if block.indices is None:
            target[:] = block.values
        else:
            np.put_along_axis(target, block.indices, block.values, axis=1)
        start += block.width
    return matrix


def _sparse(blocks: Sequence[TermColumns], rows: int, width: int) -> Any:
    from scipy.sparse import csr_array

    starts = np.cumsum([0, *(block.width for block in blocks[:-1])])
    values = np.hstack([block.values for block in blocks])
    index = np.int32 if max(values.size, width) < 2**31 else np.int64
    indices = np.hstack(
        [block.positions() + start for block, start in zip(blocks, starts, strict=True)],
        dtype=index,
    )
    offsets = np.arange(rows + 1, dtype=index) * values.shape[1]
    matrix = csr_array((values.ravel(), indices.ravel(), offsets), shape=(rows, width))
    matrix.eliminate_zeros()
    return matrix
