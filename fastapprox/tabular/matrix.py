"""From the columns of each term to one matrix, in the storage that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels import tables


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


class SparseRows(NamedTuple):
    """The arrays of a canonical CSR matrix, which cost less than SciPy's checks of them."""

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    @property
    def nnz(self) -> int:
        """The number of its entries."""
        return len(self.data)

    def tocsr(self) -> Any:
        """As a SciPy array."""
        from scipy.sparse import csr_array

        index = np.int32 if max(self.nnz, *self.shape) < 2**31 else np.int64
        arrays = self.data, self.indices.astype(index, copy=False), self.indptr.astype(index)
        return csr_array(arrays, self.shape)


@dataclass(eq=False)
class MixedMatrix:
    """Dense columns beside sparse ones.

    Attributes
    ----------
    dense : ndarray of shape (n, k)
    dense_columns : ndarray of shape (k,)
        Where those lie in the whole, in increasing order.
    sparse : SparseRows
        Of the whole shape, and empty in the dense columns.
    """

    dense: Array
    dense_columns: Array
    sparse: SparseRows

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.sparse.shape

    def tocsr(self) -> Any:
        """The whole as a SciPy array."""
        columns = np.tile(self.dense_columns, (len(self.dense), 1))
        rest = _sparse_rows({0: TermColumns(self.dense, columns, self.shape[1])}, self.shape)
        return self.sparse.tocsr() + rest.tocsr()

    def toarray(self) -> Array:
        """The whole as a NumPy array."""
        whole = self.sparse.tocsr().toarray()
        whole[:, self.dense_columns] = self.dense
        return whole


# Dummies are stored as such only while that is about as small, or the design is narrow and small.
_DENSE_SHARE = 1 / 3
_NARROW = 64
_SMALL = 2**22
_CACHED = 2**15  # entries
_FEWEST_ROWS = 1024


def assemble(blocks: Sequence[TermColumns], rows: int, grouped: bool) -> Any:
    """The blocks side by side, as an array, a SciPy CSR array or a `MixedMatrix`.

    With group effects, or mostly dummies, a factor stays one index for each row.
    """
    if not grouped and _suits_an_array(blocks, rows):
        return side_by_side(blocks, rows, "F")
    dense: list[TermColumns] = []
    dense_columns: list[int] = []
    indexed: dict[int, TermColumns] = {}
    width = 0
    for block in blocks:
        if block.indices is not None and block.values.shape[1] < _DENSE_SHARE * block.width:
            indexed[width] = block
        elif block.width:
            dense.append(block)
            dense_columns += range(width, width + block.width)
        width += block.width
    if not indexed:
        return side_by_side(blocks, rows, "F")
    sparse = _sparse_rows(indexed, (rows, width))
    if not dense:
        return sparse.tocsr()
    return MixedMatrix(side_by_side(dense, rows), np.array(dense_columns, np.int64), sparse)


def _suits_an_array(blocks: Sequence[TermColumns], rows: int) -> bool:
    width = sum(block.width for block in blocks)
    if width < _NARROW and rows * width <= _SMALL:
        return True
    return sum(block.values.shape[1] for block in blocks) >= _DENSE_SHARE * width


def side_by_side(blocks: Sequence[TermColumns], rows: int, order: Literal["C", "F"] = "C") -> Array:
    """The blocks as one new array."""
    width = sum([block.width for block in blocks])
    matrix = np.zeros((rows, width), order=order)
    # By rows, a narrow block touches every cache line, so all blocks fill a few rows at a time.
    step = max(_CACHED // max(width, 1), _FEWEST_ROWS) if order == "C" else max(rows, 1)
    for first in range(0, rows, step):
        part = slice(first, first + step)
        target = matrix[part]
        start = 0
        for values, indices, size in blocks:
            if indices is None:
                target[:, start : start + size] = values[part]
            else:
                target[np.arange(len(target))[:, None], start + indices[part]] = values[part]
            start += size
    return matrix


def _sparse_rows(blocks: dict[int, TermColumns], shape: tuple[int, int]) -> SparseRows:
    """The matrix of these blocks, each by the column at which it starts, less their zeros."""
    each = 0
    for block in blocks.values():
        each += block.values.shape[1]
    values = np.empty(shape[0] * each)
    indices = np.empty(shape[0] * each, np.int32)
    slot = 0
    for start, block in blocks.items():
        tables.put_entries(block.values, block.indices, start, slot, each, values, indices)
        slot += block.values.shape[1]
    starts = np.empty(shape[0] + 1, np.int64)
    count = tables.drop_zeros(values, indices, each, starts)
    return SparseRows(values[:count], indices[:count], starts, shape)
