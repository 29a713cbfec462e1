"""A run of rows in memory, dense, sparse or some of each, and the kernels that serve it.

A block's design is ``[1, X - centre]``. Vectors go in as a bias and slopes, and sums come out with
the intercept's entry first. Each has a ``shape``, and a count of stored ``entries``.
"""

from typing import Any

import numpy as np

from fastapprox._arguments import check_real, is_sparse
from fastapprox._types import Array
from fastapprox.kernels import dense, gram, linalg, sparse, tables
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run
from fastapprox.tabular.matrix import MixedMatrix

TILED_COLUMNS = 400  # beyond this, BLAS multiplies faster than our kernels
_STAGED = 2**17  # entries converted at a time, so that they are still in cache when used
MOST_COPIED = 2**14  # entries, up to which a block never shares the user's array
NO_PLACES = frozen(np.empty(0, np.int64))
_NATIVE = (np.dtype(np.float64), np.dtype(np.float32))


class DenseBlock:
    """Rows of any real dtype and layout. Only `ready` blocks may go to kernels."""

    def __init__(self, X: Array, centre: Array) -> None:
        self.X = X
        self.centre = centre
        self.shape = X.shape
        self.entries = X.size

    @property
    def most_entries(self) -> float:
        """How many values `ready` should be asked for at once."""
        return np.inf if self.X.flags.c_contiguous and self.X.dtype in _NATIVE else _STAGED

    def split(self, parts: int) -> list[int]:
        """Row numbers that bound parts of equal work."""
        return [len(self.X) * i // parts for i in range(parts + 1)]

    def ready(self, rows: slice | Array) -> "DenseBlock":
        """These rows in C order, as float32 or float64, and read-only."""
        flags = self.X.flags
        is_ready = flags.c_contiguous and not flags.writeable and self.X.dtype in _NATIVE
        if is_ready and type(self.X) is np.ndarray and _is_all(rows, self):
            return self
        if isinstance(rows, slice) or not flags.c_contiguous:
            X = self.X[rows]
        else:
            X = self.X.take(np.asarray(rows), 0)
        if X.dtype not in _NATIVE:
            X = np.ascontiguousarray(X, np.float64)
        elif not X.flags.c_contiguous and X.strides[0] == X.itemsize:
            columns = frozen(X)
            X = np.empty(X.shape, X.dtype)
            dense.transpose(columns, X)
        X = np.ascontiguousarray(X)
        X.setflags(write=False)  # it is a view of our own, or a copy
        return DenseBlock(X, self.centre)

    def centred(self, centre: Array, far: Array) -> tuple["DenseBlock", Array | None]:
        """The block that subtracts ``centre``, and what is left to subtract: nothing."""
        return DenseBlock(self.X, frozen(centre)), None

    def owned(self) -> "DenseBlock":
        """A block that later changes to the user's array cannot reach. Files are not copied."""
        if isinstance(self.X, np.memmap):
            return self
        X = np.empty(self.X.shape, self.X.dtype)
        step = 1 + 2**20 // max(self.X.shape[1], 1)
        run(lambda part: np.copyto(X[part], self.X[part]), linalg.tiles(len(X), step=step))
        return DenseBlock(X, self.centre)

    def matrix(self) -> Array:
        """The rows as they were given."""
        return self.X

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row, column and value."""
        bad = np.argwhere(~np.isfinite(self.X))
        return (int(bad[0, 0]), int(bad[0, 1]), float(self.X[tuple(bad[0])])) if len(bad) else None

    def loss_gradient(self, *arguments: Any) -> float:
        """See `dense.loss_gradient`."""
        return dense.loss_gradient(self.X, self.centre, *arguments)

    def design(self, factors: Array = NOTHING, dtype: Any = np.float64) -> Array:
        """The design as an array, each row times its factor."""
        out = np.empty((len(self.X), self.X.shape[1] + 1), dtype)
        dense.design(self.X, self.centre, frozen(factors), out)
        return out

    def take(self, columns: Array) -> Array:
        """These columns, centred."""
        return self.X[:, columns] - self.centre[columns]

    def times(self, bias: Array, slopes: Array) -> Array:
        """The design times k vectors, of shape (n, k)."""
        if len(bias) > 1:
            return self.design()[:, 1:] @ slopes + bias
        out = np.empty(len(self.X))
        dense.times(self.X, self.centre, bias[0], frozen(slopes[:, 0]), out)
        return out[:, None]

    def add_transposed(self, factors: Array, out: Array) -> None:
        """Add the design's transpose times ``factors`` (n, k) to ``out`` (d + 1, k)."""
        if out.shape[1] > 1:
            out += self.design().T @ factors
        else:
            dense.transpose_times(self.X, self.centre, frozen(factors.ravel()), out[:, 0])

    def through(self, bias: Array, slopes: Array, change: Any, out: Array | None) -> Any:
        """Let ``change`` edit the (k, n) products in place, then add the transpose times them."""
        if len(bias) == 1:
            return _through(self, bias, slopes, change, out)
        design = self.design()
        products = np.vstack([bias, slopes]).T @ design.T
        result = change(products)
        if out is not None:
            out += (products @ design).T
        return result

    def add_gram(self, tau: Array, out: Array, dtype: Any) -> None:
        """Add the lower triangle of Zᵀ diag(τ) Z to ``out``, multiplying in ``dtype``."""
        if np.count_nonzero(negative := tau < 0):  # the products below are of rows times √τ
            concave = np.zeros_like(out)
            self.ready(negative.nonzero()[0]).add_gram(-tau[negative], concave, dtype)
            out -= concave
            tau = np.where(negative, 0.0, tau)
        if self.X.shape[1] <= TILED_COLUMNS:
            gram.add_gram(self.X, self.centre, tau, out, dtype)
        else:
            # In float32 a tiny factor would make slow subnormal numbers.
            roots = np.sqrt(tau if dtype == np.float64 else np.where(tau < 1e-30, 0.0, tau))
            linalg.add_square(self.design(roots, dtype), out)

    def squared(self) -> "DenseBlock":
        """The block whose design has these entries squared."""
        squares = self.X - self.centre
        return DenseBlock(frozen(np.square(squares, out=squares)), frozen(0 * self.centre))

    def parted(self) -> "MixedBlock":
        """The centred rows, with every column stored sparse."""
        return _sparse_block(self.X - self.centre).parted()


class SparseBlock:
    """CSR rows with sorted, unique columns. Row starts index the whole arrays."""

    most_entries = np.inf

    def __init__(self, starts: Array, columns: Array, values: Array, width: int) -> None:
        self.starts = starts
        self.columns = columns
        self.values = values
        self.width = width
        self.shape = len(starts) - 1, width
        self.entries: int = starts.item(-1) - starts.item(0)

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        """A sparse kernel's first arguments."""
        return self.starts, self.columns, self.values

    def split(self, parts: int) -> list[int]:
        """Row numbers that bound parts of equal work."""
        marks = self.starts[0] + self.entries * np.arange(1, parts) // parts
        return [0, *np.searchsorted(self.starts, marks).tolist(), self.shape[0]]

    def ready(self, rows: slice | Array) -> "SparseBlock":
        """These rows."""
        if _is_all(rows, self):
            return self
        if isinstance(rows, slice):
            starts = self.starts[rows.start : rows.stop + 1]
            return SparseBlock(starts, self.columns, self.values, self.width)
        taken = sparse.take_rows(*self.arrays, frozen(np.ascontiguousarray(rows, np.int64)))
        starts, columns, values = map(frozen, taken)
        return SparseBlock(starts, columns, values, self.width)

    def centred(self, centre: Array, far: Array) -> tuple["SparseBlock", Array | None]:
        """The block with its ``far`` columns centred, and what is left to subtract by algebra.

        Algebra would cancel the digits of a column whose mean dwarfs its spread. Such a column is
        all but full, so centring its stored values adds next to no entries.
        """
        return _centred(self, centre, far)

    def less(self, columns: Array, values: Array) -> "SparseBlock":
        """The block with a value subtracted from each of these sorted columns."""
        if not len(columns):
            return self
        from scipy.sparse import csr_array

        n = self.shape[0]
        pattern = np.tile(values, n), np.tile(columns, n), np.arange(n + 1) * len(columns)
        return _sparse_block(self.matrix() - csr_array(pattern, shape=self.shape))

    def narrowed(self, columns: Array) -> "SparseBlock":
        """Only these sorted columns, outside of which there is no entry."""
        used = slice(self.starts[0], self.starts[-1])
        numbers = np.empty(self.width, np.uint32)
        numbers[columns] = np.arange(len(columns))
        starts = frozen(self.starts - self.starts[0])
        renumbered = frozen(numbers[self.columns[used]])
        return SparseBlock(starts, renumbered, self.values[used], len(columns))

    def owned(self) -> "SparseBlock":
        """A block that later changes to the user's matrix cannot reach."""
        return _sparse_block(self.matrix().copy())

    def matrix(self) -> Any:
        """The rows as a SciPy array."""
        from scipy.sparse import csr_array

        used = slice(self.starts[0], self.starts[-1])
        starts = (self.starts - self.starts[0]).astype(np.int32 if self.entries < 2**31 else int)
        parts = self.values[used], self.columns[used].view(np.int32), starts
        return csr_array(parts, shape=self.shape)

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row, column and value."""
        bad = np.flatnonzero(~np.isfinite(self.values[self.starts[0] : self.starts[-1]]))
        if not len(bad):
            return None
        at = bad[0] + self.starts[0]
        row = int(np.searchsorted(self.starts, at, "right")) - 1
        return row, int(self.columns[at]), float(self.values[at])

    def loss_gradient(self, *arguments: Any) -> float:
        """See `sparse.loss_gradient`."""
        return sparse.loss_gradient(*self.arrays, *arguments)

    def design(self) -> Array:
        """The design as an array."""
        return np.hstack([np.ones((self.shape[0], 1)), self.matrix().toarray()])

    def take(self, columns: Array) -> Array:
        """These sorted columns, as an array."""
        return self.parted().take(columns)

    def times(self, bias: Array, slopes: Array) -> Array:
        """The design times k vectors, of shape (n, k)."""
        out = np.empty((self.shape[0], len(bias)))
        sparse.times(*self.arrays, frozen(bias), frozen(slopes), out)
        return out

    def add_transposed(self, factors: Array, out: Array) -> None:
        """Add the design's transpose times ``factors`` (n, k) to ``out`` (d + 1, k)."""
        sparse.transpose_times(*self.arrays, frozen(np.ascontiguousarray(factors)), out)

    def through(self, bias: Array, slopes: Array, change: Any, out: Array | None) -> Any:
        """Let ``change`` edit the (k, n) products in place, then add the transpose times them."""
        return _through(self, bias, slopes, change, out)

    def add_gram(self, tau: Array, out: Array, dtype: Any) -> None:
        """Add the lower triangle of Zᵀ diag(τ) Z to ``out``, always in float64."""
        sparse.add_gram(*self.arrays, frozen(tau), out)

    def squared(self) -> "SparseBlock":
        """The block whose design has these entries squared."""
        used = slice(self.starts[0], self.starts[-1])
        starts = self.starts - self.starts[0]
        squares = frozen(self.values[used] ** 2)
        return SparseBlock(frozen(starts), self.columns[used], squares, self.width)

    def parted(self) -> "MixedBlock":
        """These rows, beside no dense columns."""
        none = DenseBlock(frozen(np.empty((self.shape[0], 0))), NOTHING)
        return MixedBlock(none, NO_PLACES, self)


class MixedBlock:
    """Sparse rows whose ``dense_columns`` are held apart, in float64 with a centre of zero."""

    most_entries = np.inf

    def __init__(self, dense: DenseBlock, dense_columns: Array, sparse: SparseBlock) -> None:
        self.dense = dense
        self.dense_columns = dense_columns
        self.sparse = sparse
        self.shape = sparse.shape
        self.entries = dense.entries + sparse.entries

    def split(self, parts: int) -> list[int]:
        """Row numbers that bound parts of equal work, since a frame's rows are all alike."""
        return self.dense.split(parts)

    def ready(self, rows: slice | Array) -> "MixedBlock":
        """These rows."""
        dense = self.dense.ready(rows)
        if dense is self.dense:
            return self
        return MixedBlock(dense, self.dense_columns, self.sparse.ready(rows))

    def centred(self, centre: Array, far: Array) -> tuple["MixedBlock", Array | None]:
        """As `SparseBlock.centred`, so that the storage makes no difference to the coordinates."""
        return _centred(self, centre, far)

    def less(self, columns: Array, values: Array) -> "MixedBlock":
        """The block with a value subtracted from each of these sorted columns."""
        own = np.isin(columns, self.dense_columns)
        dense = self.dense
        if own.any():
            centre = np.zeros(len(self.dense_columns))
            centre[np.searchsorted(self.dense_columns, columns[own])] = values[own]
            dense = DenseBlock(frozen(dense.X - centre), dense.centre)
        return MixedBlock(dense, self.dense_columns, self.sparse.less(columns[~own], values[~own]))

    def owned(self) -> "MixedBlock":
        """Itself, since its arrays were made from a frame and are no one else's."""
        return self

    def matrix(self) -> Any:
        """The rows as a SciPy array."""
        return MixedMatrix(self.dense.X, self.dense_columns, self.sparse.matrix()).tocsr()

    def merged(self) -> SparseBlock:
        """The same rows, with every column stored sparse."""
        return _sparse_block(self.matrix()) if len(self.dense_columns) else self.sparse

    def parted(self) -> "MixedBlock":
        """Itself."""
        return self

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row, column and value."""
        return self.merged().first_non_finite()

    def loss_gradient(self, *arguments: Any) -> float:
        """See `sparse.mixed_loss_gradient`."""
        given = *self.sparse.arrays, self.dense.X, self.dense_columns
        return sparse.mixed_loss_gradient(*given, *arguments)

    def design(self) -> Array:
        """The design as an array."""
        design = self.sparse.design()
        design[:, self.dense_columns + 1] = self.dense.X
        return design

    def take(self, columns: Array) -> Array:
        """These sorted columns, as an array."""
        wanted = np.array(columns, np.int64)
        out = np.zeros((self.shape[0], len(columns)))
        tables.take_columns(*self.sparse.arrays, self.dense.X, self.dense_columns, wanted, out)
        return out

    def times(self, bias: Array, slopes: Array) -> Array:
        """The design times k vectors, of shape (n, k)."""
        out = self.sparse.times(bias, slopes)
        out += self.dense.X @ slopes[self.dense_columns]
        return out

    def add_transposed(self, factors: Array, out: Array) -> None:
        """Add the design's transpose times ``factors`` (n, k) to ``out`` (d + 1, k)."""
        self.sparse.add_transposed(factors, out)
        out[self.dense_columns + 1] += self.dense.X.T @ factors

    def through(self, bias: Array, slopes: Array, change: Any, out: Array | None) -> Any:
        """Let ``change`` edit the (k, n) products in place, then add the transpose times them."""
        return _through(self, bias, slopes, change, out)

    def add_gram(self, tau: Array, out: Array, dtype: Any) -> None:
        """Add the lower triangle of Zᵀ diag(τ) Z to ``out``, always in float64."""
        self.sparse.add_gram(tau, out, dtype)
        own = self.dense_columns + 1
        corner = np.zeros((len(self.dense_columns) + 1,) * 2)
        self.dense.add_gram(tau, corner, np.float64)
        across = np.zeros((len(out), len(own)))
        self.sparse.add_transposed(self.dense.X * tau[:, None], across)
        across[own] = linalg.mirror(corner)[1:, 1:]
        for column, products in zip(own, across.T, strict=True):
            out[column, : column + 1] += products[: column + 1]
            products[own] = 0
            out[column:, column] += products[column:]

    def squared(self) -> "MixedBlock":
        """The block whose design has these entries squared."""
        return MixedBlock(self.dense.squared(), self.dense_columns, self.sparse.squared())


Block = DenseBlock | SparseBlock | MixedBlock


def as_index(places: Array) -> Array | slice:
    """Rising places; as a slice if they are a run, so that indexing makes no copy."""
    if len(places) and places.item(-1) - places.item(0) == len(places) - 1:
        return slice(places.item(0), places.item(-1) + 1)
    return places


def _is_all(rows: slice | Array, block: Block) -> bool:
    return isinstance(rows, slice) and not rows.start and rows.stop in (None, block.shape[0])


def _centred(block: Any, centre: Array, far: Array) -> tuple[Any, Array | None]:
    shift = centre
    if len(columns := far.nonzero()[0]):
        block = block.less(columns, centre[columns])
        shift = np.where(far, 0.0, centre)
    return block, shift if np.count_nonzero(shift) else None


def _through(block: Block, bias: Array, slopes: Array, change: Any, out: Array | None) -> Any:
    products = np.ascontiguousarray(block.times(bias, slopes).T)
    result = change(products)
    if out is not None:
        block.add_transposed(products.T, out)
    return result


def _sparse_block(matrix: Any) -> SparseBlock:
    from scipy.sparse import csr_array

    # To float64 first: duplicates of a narrow integer type would overflow as they are summed.
    csr = csr_array(matrix.astype(np.float64, copy=False))
    width = csr.shape[1]
    used = csr.indices[: csr.indptr[-1]]
    if width >= 2**31:
        raise ValueError(f"X has {width:,} columns; the limit is 2**31 - 1. Hash them to fewer.")
    if (len(used) and not 0 <= used.min() <= used.max() < width) or (np.diff(csr.indptr) < 0).any():
        raise ValueError("X is a corrupt sparse matrix: its indices are out of range. Rebuild it.")
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return _canonical_block(csr)


def _canonical_block(csr: Any) -> SparseBlock:
    # Unsigned indices spare the kernels a test for negative ones.
    columns = np.ascontiguousarray(csr.indices, np.int32).view(np.uint32)
    starts = np.ascontiguousarray(csr.indptr, np.int64)
    values = np.ascontiguousarray(csr.data)
    return SparseBlock(frozen(starts), frozen(columns), frozen(values), csr.shape[1])


def read_block(matrix: Any) -> Block:
    """A block over a 2-D array or a sparse or mixed matrix, which is never modified."""
    if isinstance(matrix, SparseBlock):
        return matrix
    if isinstance(matrix, MixedMatrix):
        dense = DenseBlock(frozen(matrix.dense), frozen(np.zeros(matrix.dense.shape[1])))
        return MixedBlock(dense, frozen(matrix.dense_columns), _canonical_block(matrix.sparse))
    check_real(matrix.dtype, "X")
    if is_sparse(matrix):
        return _sparse_block(matrix)
    if matrix.size <= _STAGED:
        # Converting a small array once beats converting it in every pass, or compiling for it.
        copy = matrix.size <= MOST_COPIED or None
        matrix = frozen(np.array(matrix, np.float64, order="C", copy=copy))
    return DenseBlock(matrix, frozen(np.zeros(matrix.shape[1])))
