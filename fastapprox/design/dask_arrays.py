"""From Dask collections to arrays whose chunks are known, and from their chunks to blocks."""

import itertools
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from fastapprox._arguments import as_real, check_real, is_dask, is_sparse
from fastapprox._types import Array
from fastapprox.design.blocks import Block, read_block
from fastapprox.tabular.matrix import MixedMatrix

# Dask's settings are the process's, and threads would restore them out of order.
_CONFIG_LOCK = threading.RLock()


def new_name(what: str) -> str:
    """A key for tasks. Dask would make one by hashing their arguments, which reads all of them."""
    return f"fastapprox_{what}-{uuid.uuid4().hex}"


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Each chunk's first row."""
    return [0, *itertools.accumulate(sizes)][:-1]


def _is_table(value: Any) -> bool:
    """Whether it is a frame or series. The class is asked, since a `Delayed` has any attribute."""
    return hasattr(type(value), "to_dask_array")


def _as_array(value: Any, name: str) -> Any:
    if not isinstance(value, da.Array):
        if not _is_table(value):
            raise TypeError(
                f"{name} is a Dask {type(value).__name__}, but must be an array, a data frame or a "
                "series. Make one, as with dask.array.from_delayed."
            )
        # Lengths come from this array and not from the frame, whose partitions Dask may regroup.
        value = value.to_dask_array()
    # On a copy, since this method changes its array.
    return value.copy().compute_chunk_sizes() if np.isnan(value.shape).any() else value


@contextmanager
def same_partitions() -> Iterator[None]:
    """A ``with`` block in which Dask does not join the partitions of a file that it thins."""
    with _CONFIG_LOCK, dask.config.set({"optimization.tune.active": False}):
        yield


def as_dask_matrix(X: Any) -> Any:
    """``X`` as a 2-D array of numbers."""
    if _is_table(X):
        X = X.to_frame() if X.ndim == 1 else X
        for name, dtype in X.dtypes.items():
            if dtype.kind not in "biuf":
                raise TypeError(
                    f"X's column {name!r} has type {dtype}, but a Dask data frame must be numeric. "
                    "Use from_formula, or encode it first."
                )
        X = X if {str(dtype) for dtype in X.dtypes} == {"float32"} else X.astype("float64")
    X = _as_array(X, "X")
    X = X[:, None] if X.ndim == 1 else X
    if X.ndim != 2:
        raise ValueError(f"X has shape {X.shape}, but must be a table of rows and columns.")
    check_real(X.dtype, "X")
    return X


def _plain_series(series: Any) -> Any:
    """With one NumPy dtype in all partitions, where pandas would pick one for each."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return series
    if dtype.kind not in "biuf":
        return series.astype(object)
    return series.astype(np.float64 if series.isna().any().compute() else dtype.numpy_dtype)


def _unmasked(chunk: Any) -> Any:
    if not np.ma.isMaskedArray(chunk):
        return chunk
    return np.ma.filled(chunk.astype(np.float64 if chunk.dtype.kind in "biuf" else object), np.nan)


def as_dask_vector(value: Any) -> Any:
    """Per-row values as a persisted array without empty chunks, on which reductions fail."""
    if _is_table(value):
        if value.ndim == 2 and len(value.columns) == 1:
            value = value[value.columns[0]]
        value = (_plain_series(value) if value.ndim == 1 else value).to_dask_array()
    elif isinstance(value, da.Array) and np.ma.isMaskedArray(value._meta):
        value = value.map_blocks(_unmasked, meta=_unmasked(value._meta))
    vector = _as_array(value.persist(), "A per-row argument")
    if vector.ndim and len(vector) and 0 in vector.chunks[0]:
        return vector.blocks[np.flatnonzero(vector.chunks[0])]
    return vector


def as_numbers(value: Any, name: str) -> Any:
    """Per-row numbers as an array, in Dask if they are, with NaN where one is missing."""
    vector = as_dask_vector(value) if is_dask(value) else as_real(_unmasked(value), name)
    check_real(vector.dtype, name)
    return vector[:, 0] if vector.shape[1:] == (1,) else vector


def _floats(parts: Sequence[slice], *chunks: Array) -> Array:
    pieces = [chunk[part] for chunk, part in zip(chunks, parts, strict=True)]
    whole = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0), *pieces])
    return np.ascontiguousarray(whole, np.float64)


def in_chunks(vector: Any, sizes: tuple[int, ...]) -> Any:
    """A NumPy or Dask vector as float64 chunks of these sizes, some of which may be 0.

    It may have several values for each row, which a Dask one must hold in one chunk.
    """
    shape = vector.shape[1:]
    rest = (0,) * len(shape)
    name = new_name("vector")
    lazy = isinstance(vector, da.Array)
    layer: dict[Any, Any] = {}
    edges = np.cumsum((0, *vector.chunks[0])) if lazy else None
    for i, (start, size) in enumerate(zip(starts_of(sizes), sizes, strict=True)):
        key = (name, i, *rest)
        stop = start + size
        if edges is None:
            layer[key] = DataNode(key, _floats([slice(start, stop)], vector))
            continue
        used = range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop))
        parts = tuple(slice(max(start - edges[j], 0), stop - edges[j]) for j in used)
        layer[key] = Task(key, _floats, parts, *[TaskRef((vector.name, j, *rest)) for j in used])
    graph = HighLevelGraph.from_collections(name, layer, [vector] if lazy else [])
    return da.Array(graph, name, (sizes, *zip(shape)), meta=np.empty((0, *rest)))


def joined(pieces: Sequence[Any], axis: int) -> Any:
    """One matrix, which is sparse if any piece is."""
    if len(pieces) == 1:
        return pieces[0]
    if not any(map(is_sparse, pieces)):
        return np.concatenate(pieces, axis)
    from scipy import sparse

    stack = sparse.hstack if axis else sparse.vstack
    return stack([sparse.csr_array(piece) for piece in pieces], format="csr")


def _as_matrix(chunk: Any) -> Any:
    if hasattr(chunk, "to_scipy_sparse"):  # of the `sparse` package
        return chunk.to_scipy_sparse()
    return (
        chunk
        if is_sparse(chunk) or isinstance(chunk, MixedMatrix)
        else np.asarray(_unmasked(chunk))
    )


def read_chunks(chunks: Sequence[Any], start: int, shape: tuple[int, int]) -> Block:
    """The block that these chunks make side by side. Kernels trust ``shape``, so it is checked."""
    matrix = joined([_as_matrix(chunk) for chunk in chunks], 1)
    if matrix.shape != shape:
        raise ValueError(
            f"X's block from row {start} has shape {matrix.shape}, but its chunks say {shape}. "
            "Declare the true chunks; if they change from one computation to the next, persist X."
        )
    return read_block(matrix)
