"""Rows in a Dask array. A pass is one serial task for each block, and a tree of sums."""

import copy
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.data.blocks import Block, read_block
from fastapprox.data.checks import check_real, is_sparse
from fastapprox.data.local import LocalRows, first_non_finite
from fastapprox.data.rows import Pass, Rows
from fastapprox.kernels.jit import frozen

_FAN_IN = 8


def as_dask_array(value: Any) -> Any:
    """A Dask array, frame or series as an array whose chunk sizes are known."""
    if not isinstance(value, da.Array):
        return value.to_dask_array(lengths=True)
    # On a copy, since this method changes its array.
    return value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value


def as_dask_matrix(X: Any) -> Any:
    """``X`` as a 2-D array of numbers, in chunks of whole rows."""
    if hasattr(X, "dtypes") and X.ndim == 2:
        for name, dtype in X.dtypes.items():
            if dtype.kind not in "biuf":
                raise TypeError(
                    f"X's column {name!r} has type {dtype}, but a Dask data frame must be numeric. "
                    "Encode it first, as with dask.dataframe.get_dummies."
                )
        X = X if {str(dtype) for dtype in X.dtypes} == {"float32"} else X.astype("float64")
    X = as_dask_array(X)
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}, but must be a table of rows and columns.")
    check_real(X.dtype, "X")
    if len(X.chunks[1]) == 1:
        return X
    return da.blockwise(_join, "ik", X, "ij", new_axes={"k": X.shape[1]}, meta=X._meta)


def _join(pieces: list[Any], axis: int = 1) -> Any:
    if not any(map(is_sparse, pieces)):
        return np.concatenate(pieces, axis)
    from scipy import sparse

    stack = sparse.hstack if axis else sparse.vstack
    return stack([sparse.csr_array(piece) for piece in pieces], format="csr")


def _read(chunk: Any) -> Block:
    if np.ma.isMaskedArray(chunk):
        chunk = chunk.astype(float).filled(np.nan)
    # Chunks of the `sparse` package convert themselves.
    return read_block(chunk.tocsr() if hasattr(chunk, "tocsr") else chunk)


class _Centring:
    """What each task subtracts. Dense and sparse blocks must leave the same remainder."""

    def __init__(self, centre: Array | None = None, far: Array | None = None) -> None:
        self.centre, self.far = centre, far

    def block(self, chunk: Any) -> Block:
        block = _read(chunk)
        if self.centre is None or self.far is None:
            return block
        return block.centred(self.centre, self.far)[0]


def _scan_block(job: tuple[Pass, _Centring], size: int, chunk: Any, *vectors: Any) -> Any:
    work, centring = job
    out = None if work.per_row is None else np.empty((size, *work.per_row))
    block = centring.block(chunk) if work.reads else None
    parts = [v if v is None else frozen(np.ascontiguousarray(v)) for v in vectors]
    return work.over(block, 0, size, parts, out), out


def _add(first: Any, *others: Any) -> Any:
    total = copy.deepcopy(first)  # a task must not change its inputs: it may be run again
    for other in others:
        total += other
    return total


def _pick_block(pick: Callable[..., Any], chunk: Any, *vectors: Any) -> tuple[Any, ...]:
    chosen, factors = pick(*vectors)
    rows = _read(chunk).ready(chosen).matrix()
    return rows, factors, *[v if v is None else v[chosen] for v in vectors]


def _use_sample(job: tuple[Any, ...], *samples: tuple[Any, ...]) -> Any:
    use, centring, intercept, shift = job
    matrices, *vectors = zip(*samples, strict=True)
    rows = LocalRows(centring.block(_join(list(matrices), 0)), intercept, shift)
    return use(rows, *[v[0] if v[0] is None else frozen(np.concatenate(v)) for v in vectors])


def _once(value: Any) -> Any:
    """One copy in the graph for all tasks, which Dask neither searches nor hashes."""
    return dask.delayed(_Opaque(value), pure=False, traverse=False).value


class _Opaque:
    def __init__(self, value: Any) -> None:
        self.value = value


class DaskRows(Rows):
    """Runs on the active `distributed.Client`, or else on Dask's default scheduler."""

    in_memory = False

    def __init__(self, X: Any) -> None:
        self._chunks = list(X.to_delayed().ravel())
        self._sizes = X.chunks[0]
        self._centring = _Centring()
        self.n, self.d = X.shape
        # The first pass corrects these two: an array's metadata may not tell its blocks' type.
        self.entries, self.sparse = self.n * self.d, False

    @classmethod
    def read(cls, X: Any) -> "DaskRows":
        """Rows over a Dask array or numeric Dask data frame."""
        return cls(as_dask_matrix(X))

    def _pieces(self, vectors: Any) -> list[tuple[Any, ...]]:
        columns = [
            [None] * len(self._sizes) if v is None else v.to_delayed(optimize_graph=False).ravel()
            for v in vectors
        ]
        return [tuple(column[i] for column in columns) for i in range(len(self._sizes))]

    def scan(self, work: Pass, *vectors: PerRow | None) -> tuple[Any, PerRow]:
        """Make one pass. Only the total comes back; per-row values stay on the workers."""
        job, task = _once((work, self._centring)), dask.delayed(_scan_block, pure=False)
        results = [
            task(job, size, chunk if work.reads else None, *parts)
            for size, chunk, parts in zip(
                self._sizes, self._chunks, self._pieces(vectors), strict=True
            )
        ]
        totals, add = [result[0] for result in results], dask.delayed(_add, pure=False)
        while len(totals) > 1:
            totals = [add(*totals[i : i + _FAN_IN]) for i in range(0, len(totals), _FAN_IN)]
        if work.per_row is None:
            return totals[0].compute(), None
        pieces = [
            da.from_delayed(result[1], (size, *work.per_row), float)
            for result, size in zip(results, self._sizes, strict=True)
        ]
        total, *kept = dask.persist(totals[0], *pieces, optimize_graph=False)
        return total.compute(), _stack(kept)

    def centred(self, intercept: bool, centre: Array | None, far: Array | None) -> "DaskRows":
        """The design with or without an intercept; ``far`` marks means that dwarf the spread."""
        rows = copy.copy(self)
        rows.intercept, rows.shift, rows._centring = intercept, None, _Centring(centre, far)
        if self.sparse and centre is not None and far is not None:
            rows.shift = np.where(far, 0.0, centre)
            rows._centring = _Centring(centre - rows.shift, far)
        return rows

    def adopt(self, value: Any) -> PerRow:
        """A Dask collection as an array, persisted, since checks read it several times."""
        return as_dask_array(value.persist())

    def place(self, vector: PerRow) -> PerRow:
        """A vector as float64, persisted in the chunks of ``X``."""
        if not isinstance(vector, da.Array):
            vector = da.from_array(vector, (self._sizes,), name=False)
        return vector.rechunk((self._sizes,)).astype(np.float64).persist()

    def on_sample(self, pick: Callable[..., Any], use: Callable[..., Any], *vectors: Any) -> Any:
        """Gather the rows that ``pick`` chooses on one worker, and run ``use`` there."""
        chooser, task = _once(pick), dask.delayed(_pick_block, pure=False)
        samples = [
            task(chooser, chunk, *parts)
            for chunk, parts in zip(self._chunks, self._pieces(vectors), strict=True)
        ]
        job = _once((use, self._centring, self.intercept, self.shift))
        return dask.delayed(_use_sample, pure=False)(job, *samples).compute()

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row in the whole data, column and value of the first NaN or infinity."""
        search = dask.delayed(lambda chunk, row: first_non_finite(_read(chunk), row), pure=False)
        starts = np.cumsum((0, *self._sizes)).tolist()
        return next(filter(None, dask.compute(*map(search, self._chunks, starts))), None)


def _stack(pieces: list[Any]) -> Any:
    """Join one-chunk arrays, keeping empty ones (`da.concatenate` drops them)."""
    name = "rows-" + dask.base.tokenize([piece.name for piece in pieces])
    rest = (0,) * (pieces[0].ndim - 1)
    layer = {(name, i, *rest): (piece.name, 0, *rest) for i, piece in enumerate(pieces)}
    graph = dask.highlevelgraph.HighLevelGraph.from_collections(name, layer, pieces)
    chunks = (tuple(len(piece) for piece in pieces), *pieces[0].chunks[1:])
    return da.Array(graph, name, chunks, dtype=float)


def map_rows(compute: Callable[..., Array], shape: tuple[int, ...], X: Any, offset: Any) -> Any:
    """The lazy array of ``compute(block, offset, first_row)``, with ``shape`` for each row."""
    rows, job = DaskRows(X), _once(compute)
    offset = None if offset is None else da.asarray(offset).rechunk((rows._sizes,))
    starts = np.cumsum((0, *rows._sizes)).tolist()
    task = dask.delayed(lambda run, chunk, *rest: run(_read(chunk).matrix(), *rest), pure=False)
    return _stack(
        [
            da.from_delayed(task(job, chunk, part, start), (size, *shape), float)
            for chunk, (part,), start, size in zip(
                rows._chunks, rows._pieces([offset]), starts, rows._sizes, strict=False
            )
        ]
    )
