"""From what users pass as ``X``, ``y``, ``weights`` and ``offset`` to rows and per-row vectors."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fastapprox._arguments import (
    FILL_OR_DROP,
    as_real,
    check_real,
    is_dask,
    is_sparse,
    listing,
    refuse_where,
)
from fastapprox._errors import require
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import SparseBlock, read_block
from fastapprox.design.extremes import extremes
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.tabular import columns as frames
from fastapprox.tabular.encoding import ColumnEncoding, Encoded, Encoding, check_groups_option
from fastapprox.tabular.groups import GroupTerm
from fastapprox.tabular.labels import as_labels
from fastapprox.tabular.table import Table


def read_design(
    X: Any, encoding: Encoding | None, groups: str = "fitted", dense_rows: int = 0
) -> Encoded:
    """``X`` in memory as a 2-D array or sparse matrix; a frame is matched to ``encoding``."""
    check_groups_option(groups)
    if type(X) is SparseBlock:  # which has been read already
        return Encoded(X)
    if is_dask(X):
        raise TypeError(
            "X is a Dask collection, which only the regression models fit and predict from. Pass "
            "X.compute(), or a sample of its rows."
        )
    needs_frame = encoding is not None and encoding.needs_frame
    X = X if type(X) is np.ndarray else frames.labelled(X, encoding)
    if type(X) is not np.ndarray and frames.is_frame(X):
        encoding = encoding or frames.by_position(X)
        assert encoding is not None
        return encoding.transform(X, groups, dense_rows)
    if needs_frame:
        raise TypeError(
            "X must be a data frame or a dict, since this model was built from named columns with "
            f"categories or a formula; got {type(X).__name__}."
        )
    matrix = X if is_sparse(X) or isinstance(X, np.memmap) else as_real(X, "X")
    if matrix.ndim == 1:
        matrix = matrix.reshape(-1, 1)
    if matrix.ndim != 2:
        raise ValueError(f"X has shape {matrix.shape}, but must be a table of rows and columns.")
    return Encoded(matrix)


def read_matrix(X: Any, encoding: Encoding | None = None) -> tuple[Any, Encoding | None]:
    """Like `read_design`, but learns a frame's encoding if none is given."""
    if encoding is None and frames.is_frame(X := frames.framed(X)):
        encoding = frames.learn_encoding(X, True)
    return read_design(X, encoding).matrix, encoding


def as_rows(matrix: Any) -> Rows:
    """The row source for this storage."""
    if is_dask(matrix):
        require("dask.array", "dask")
        from fastapprox.design.dask_rows import DaskRows

        return DaskRows.read(matrix)
    return LocalRows(read_block(matrix))


def _is_dask_frame(X: Any) -> bool:
    return is_dask(X) and hasattr(type(X), "to_dask_array") and X.ndim == 2


def read_table(data: Any, used: Callable[[Iterable[str]], Iterable[str]], vectors: Any) -> Any:
    """A Dask data frame as a table of the columns that ``used`` picks; other data as it is."""
    return (
        _dask_table(data, "data", used(map(str, data.columns)), vectors)
        if _is_dask_frame(data)
        else data
    )


def _dask_table(frame: Any, argument: str, used: Iterable[str], vectors: dict[str, Any]) -> Any:
    from fastapprox.design.dask_frames import DaskTable
    from fastapprox.design.dask_order import is_per_row

    return DaskTable(frame, argument, used, {k: v for k, v in vectors.items() if is_per_row(v)})


def dask_columns(X: Any, encoding: Encoding | None) -> Any:
    """A Dask data frame's columns in the order of ``encoding``; an array as it is."""
    if encoding is not None and encoding.needs_frame:
        raise TypeError(
            "This model encodes categories or a formula, which a Dask X cannot supply. Pass a Dask "
            "data frame, and fit it with from_formula."
        )
    if encoding is None or not _is_dask_frame(X):
        return X
    labels = {str(label): label for label in X.columns}
    if len(labels) < len(X.columns):
        repeated = [name for name, count in Counter(map(str, X.columns)).items() if count > 1]
        raise ValueError(
            f"X has more than one column named {listing(repeated)}. Rename or drop the copies."
        )
    if lacking := [name for name in encoding.names if name not in labels]:
        raise ValueError(f"X lacks the columns {listing(lacking)}. Add them.")
    return X[[labels[name] for name in encoding.names]]


class Design(NamedTuple):
    """Training rows, and the ``vectors`` and ``y`` that go with them; a name becomes its column."""

    rows: Rows
    encoding: Encoding | None
    vectors: dict[str, Any]
    y: Any
    offset: PerRow | None = None  # the sum of the formula's offset(...) terms
    numbered: Sequence[str] | None = None  # the names of an array's columns, if some were left out

    @property
    def names(self) -> Sequence[str] | None:
        """The columns' names, if they have any."""
        return self.numbered if self.encoding is None else self.encoding.names

    @property
    def is_narrowed(self) -> bool:
        """Whether empty columns were left out, so that one stands for them all."""
        return self.numbered is not None

    @property
    def groups(self) -> tuple[GroupTerm, ...]:
        """The group terms, whose columns come last."""
        return () if self.encoding is None else self.encoding.random

    @property
    def levels(self) -> int:
        """How many of the columns are group effects."""
        return sum([term.width for term in self.groups])


def read_training(
    X: Any, y: Any, vectors: dict[str, Any], encoding: Encoding | None, intercept: bool
) -> Design:
    """Read ``X`` through ``encoding``, or learn one if it is a frame.

    A `Table` is what a formula has read, with its encoding, and its vectors already aligned.
    """
    named = {argument: name for argument, name in vectors.items() if isinstance(name, str)}
    vectors = dict(vectors)
    if not isinstance(X, Table):
        check_indexes(X=X, y=y, **vectors)
        if not isinstance(X, np.ndarray):
            X, encoding = _as_training_table(X, encoding, named, intercept)
    if isinstance(X, Table):
        assert encoding is not None
        for argument, name in named.items():
            vectors[argument] = X.per_row(partial(Table.values, name=name))
        encoded = encoding.encode(X) if X.in_memory else cast(Any, X).encoded(encoding)
    elif _is_dask_frame(X):
        for argument, name in named.items():
            vectors[argument] = dask_columns(X, ColumnEncoding((name,)))
        labels = [label for label in X.columns if label not in named.values()]
        encoding = encoding or ColumnEncoding(tuple(map(str, labels)))
        encoded = Encoded(dask_columns(X, encoding))
    elif named:
        raise TypeError(f"{next(iter(named))} names a column, but X is no data frame. Pass values.")
    else:
        encoded = Encoded(dask_columns(X, encoding)) if is_dask(X) else read_design(X, encoding)
    if encoding is not None:
        _refuse_new_levels(encoding, encoded)
    vectors = _in_step({"X": encoded.matrix, "y": y, **vectors})
    rows = as_rows(vectors.pop("X"))
    y = vectors.pop("y")
    if not rows.n:
        raise ValueError("X has no rows. A model needs at least one.")
    if encoding is not None and rows.d != len(encoding.names):
        raise ValueError(f"X has {rows.d} columns, but prior was fitted to {len(encoding.names)}.")
    return Design(rows, encoding, vectors, y, encoded.offset)


def _as_training_table(
    X: Any, encoding: Encoding | None, named: dict[str, str], intercept: bool
) -> tuple[Any, Encoding | None]:
    """A frame in memory as a table, and the encoding that suits it; other data as they are."""
    X = X if encoding else frames.framed(X)
    frames.refuse_new_columns(X, encoding, named.values())
    if not frames.is_frame(X):
        return X, encoding
    table = Table(X, "X")
    for argument, name in named.items():
        table.require([name], f"{argument}={name!r}")
    if encoding is None:
        predictors = frames.without(table, named.values()) if named else table
        return table, frames.learn_encoding(predictors, intercept)
    encoding.require(table)
    return table, encoding


def _refuse_new_levels(encoding: Encoding, encoded: Encoded) -> None:
    for position, unseen in enumerate(encoded.unseen):
        if unseen.new_codes is not None:
            raise ValueError(
                f"X has a level of {encoding.random[position].name!r} at row "
                f"{np.argmax(unseen.codes >= 0)} that prior has no coefficient for. Drop such "
                "rows, or fit all the data at once."
            )


def _in_step(arguments: dict[str, Any]) -> dict[str, Any]:
    if not any(map(is_dask, arguments.values())):
        return arguments
    require("dask.array", "dask")
    from fastapprox.design.dask_order import in_step

    return in_step(arguments)


def read_lazily(X: Any, encoding: Encoding | None, offset: Any) -> tuple[Any, PerRow | None]:
    """A Dask ``X`` to predict from, as an array with a chunk for each partition, and its offset."""
    require("dask.array", "dask")
    from fastapprox.design import dask_arrays, dask_order
    from fastapprox.design.dask_rows import DaskRows

    X = dask_columns(X, encoding)
    dask_order.warn_of_lost_order(X)
    X, offset = dask_order.in_step({"X": X, "offset": offset}).values()
    with dask_arrays.same_partitions():
        matrix = dask_arrays.as_dask_matrix(X)
    if offset is not None:
        offset = per_row_numbers(offset, "offset", DaskRows(matrix), signed=True)
    return matrix, offset


def is_encoded_lazily(X: Any, encoding: Encoding | None) -> bool:
    """Whether ``X`` is a Dask data frame whose columns are not the design as they stand."""
    return _is_dask_frame(X) and encoding is not None and encoding.needs_frame


def map_partitions(
    compute: Callable[[Table, Any], Array], X: Any, encoding: Encoding, offset: Any
) -> Any:
    """The lazy array of ``compute(partition, offset)`` over a Dask data frame."""
    from fastapprox.design import dask_arrays, dask_order

    dask_order.warn_of_lost_order(X)
    used = (name for source in encoding.sources for name in source.columns)
    with dask_arrays.same_partitions():
        table = _dask_table(X, "X", used, {"offset": offset})
    if (vector := table.vectors.get("offset")) is not None:
        refuse_where(~np.isfinite(vector), vector, "offset", FILL_OR_DROP)
    scalar = None if offset is None or table.vectors else np.asarray(offset)[()]
    shape = compute(Table(table, "X"), None).shape[1:]  # which also finds columns that it lacks
    return table.array(lambda part: compute(part, part.vectors.get("offset", scalar)), shape)


def check_indexes(**arguments: Any) -> None:
    """Refuse pandas objects of one length whose indexes differ: rows are paired by position."""
    indexed = [
        (name, value.index)
        for name, value in arguments.items()
        if type(value) is not np.ndarray
        and not is_dask(value)
        and hasattr(getattr(value, "index", None), "equals")
    ]
    for name, index in indexed[1:]:
        first, reference = indexed[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise ValueError(
                f"The indexes of {first} and {name} differ, so their rows may not correspond. "
                f"Align them, as in {name}.loc[{first}.index], or pass {name}.to_numpy()."
            )


def per_row(value: Any, name: str, rows: Rows) -> PerRow:
    """One value of any kind for each row; a single column counts as a vector."""
    vector = as_labels(rows.adopt(value) if is_dask(value) else value, name)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(f"{name} has shape {vector.shape}, but must have one value for each row.")
    if len(vector) != rows.n:
        raise ValueError(f"X has {rows.n} rows but {name} has {len(vector)}. Their lengths differ.")
    return vector


def per_row_numbers(value: Any, name: str, rows: Rows, signed: bool = False) -> PerRow:
    """A finite float64 for each row, not negative unless ``signed``. A scalar serves all rows."""
    if is_dask(value) and np.ndim(getattr(value, "_meta", ())) == 0:
        value = np.asarray(value.compute())[()]  # such as a column's mean
    if name != "y" and not isinstance(value, np.ndarray) and np.isscalar(value):
        value = np.full(rows.n, value) if rows.in_memory else cast(Any, rows).filled(value)
    vector = per_row(value, name, rows)
    if is_dask(vector):
        check_real(vector.dtype, name)
    else:
        vector = as_real(vector, name)
    vector = vector.astype(np.float64)
    low, high, _ = extremes(vector)
    if not (low > -np.inf and high < np.inf):  # which NaN fails too
        refuse_where(~np.isfinite(vector), vector, name, FILL_OR_DROP)
    if low < 0 and not signed:
        refuse_where(vector < 0, vector, name, "It must not be negative.")
    return vector


def refuse_non_finite(rows: Rows, names: Sequence[str] | None, first_row: int = 0) -> None:
    """Raise for the first NaN or infinity in ``X``, if there is one."""
    if found := rows.first_non_finite():
        row, column, value = found
        label = f"{column}" if names is None else repr(names[column])
        shown = "NaN" if np.isnan(value) else value
        raise ValueError(f"X is {shown} at row {first_row + row}, column {label}. {FILL_OR_DROP}")
