"""From the columns of each term to one matrix, in the storage that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True, eq=False)
class MixedMatrix:
    """Dense columns beside sparse ones.

    Attributes
    ----------
    dense : ndarray of shape (n, k)
    dense_columns : ndarray of shape (k,)
        Where those lie in the whole, in increasing order.
    sparse : scipy.sparse.csr_array
        Of the whole shape, and empty in the dense columns.
    """

    dense: Array
    dense_columns: Array
    sparse: Any

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.sparse.shape

    def tocsr(self) -> Any:
        """The whole as a SciPy array."""
        columns = np.broadcast_to(self.dense_columns, self.dense.shape)
        return self.sparse + _csr(self.dense.copy(), columns, self.shape[1])

    def toarray(self) -> Array:
        """The whole as a NumPy array."""
        whole = self.sparse.toarray()
        whole[:, self.dense_columns] = self.dense
        return whole


# Dummies are stored as such only while that is about as small, or the design is narrow and small.
_DENSE_SHARE = 1 / 3
_NARROW = 64
_SMALL = 2**22


def assemble(blocks: Sequence[TermColumns], rows: int, grouped: bool) -> Any:
    """The blocks side by side, as an array, a SciPy CSR array or a `MixedMatrix`.

    With group effects, or mostly dummies, a factor stays one index for each row.
    """
    width, stored = sum(b.width for b in blocks), sum(b.values.shape[1] for b in blocks)
    small = width < _NARROW and rows * width <= _SMALL
    if not grouped and (small or stored >= _DENSE_SHARE * width):
        return _dense(blocks, rows, width)
    starts = np.cumsum([0, *(block.width for block in blocks[:-1])])
    indexed, full = [], []
    for block, start in zip(blocks, starts.tolist(), strict=True):
        if block.indices is not None and block.values.shape[1] < _DENSE_SHARE * block.width:
            indexed.append((block.values, block.indices + start))
        elif block.width:
            values = block.values if block.indices is None else _dense([block], rows, block.width)
            full.append((values, np.arange(block.width) + start))
    if not indexed:
        return _dense(blocks, rows, width)
    values, indices = map(np.hstack, zip(*indexed, strict=True))
    sparse = _csr(values, indices, width)
    if not full:
        return sparse
    values, columns = map(np.hstack, zip(*full, strict=True))
    return MixedMatrix(np.ascontiguousarray(values, np.float64), columns.astype(np.int64), sparse)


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


def _csr(values: Array, indices: Array, width: int) -> Any:
    """The matrix whose row i has ``values[i]``, which are overwritten, at ``indices[i]``."""
    from scipy.sparse import csr_array

    rows, index = len(values), np.int32 if max(values.size, width) < 2**31 else np.int64
    starts = np.arange(rows + 1, dtype=index) * values.shape[1]
    matrix = csr_array((values.ravel(), indices.astype(index).ravel(), starts), (rows, width))
    matrix.eliminate_zeros()
    return matrix
