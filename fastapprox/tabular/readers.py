"""What differs between pandas, polars and Arrow frames, and dictionaries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.tabular.column_data import ArrayColumn, ColumnData
from fastapprox.tabular.libraries import is_instance, pandas
from fastapprox.tabular.native import (
    ArrowColumn,
    ListColumn,
    PandasColumn,
    PolarsColumn,
    without_views,
)

_LISTS = (list, tuple, range)


class Reader(ABC):
    """The columns of one kind of frame, by position.

    Attributes
    ----------
    native : data frame
    labels : list
        The columns' names, of any type.
    rows : int
    index : pandas.Index or None
    """

    native: Any
    labels: list[Any]
    rows: int
    index: Any = None

    @abstractmethod
    def column(self, position: int) -> ColumnData:
        """One column."""

    @abstractmethod
    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Whether the dtypes alone show that these columns convert to floats in one piece."""

    @abstractmethod
    def block(self, positions: Sequence[int]) -> Array | None:
        """The columns as one array of floats, a view if possible; None unless `is_numeric`."""

    @abstractmethod
    def select(self, positions: Sequence[int]) -> Any:
        """The same kind of frame, with only these columns."""

    @abstractmethod
    def take(self, rows: Array) -> Any:
        """The same kind of frame, with only these rows."""


class PandasReader(Reader):
    """Read directly, since its labels may be of any type and wrapping costs more than a row."""

    def __init__(self, frame: Any) -> None:
        self.native = frame
        self.labels = _labels(frame.columns)
        self.index = frame.index
        self.rows = len(self.index)

    def column(self, position: int) -> ColumnData:
        """By name takes half the time, but the label 1 might find True."""
        label = self.labels[position]
        series = self.native[label] if type(label) is str else self.native.iloc[:, position]
        return PandasColumn(series)

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Nullable dtypes do not count."""
        return _are_real(set(self.select(positions).dtypes))

    def block(self, positions: Sequence[int]) -> Array | None:
        """In float32 if that holds them all."""
        frame = self.select(positions)
        dtypes = set(frame.dtypes)
        if not _are_real(dtypes):
            return None
        return frame.to_numpy(dtype=np.result_type(np.float32, *dtypes))

    def select(self, positions: Sequence[int]) -> Any:
        """The frame itself if that is all of them."""
        whole = list(positions) == list(range(len(self.labels)))
        return self.native if whole else self.native.iloc[:, list(positions)]

    def take(self, rows: Array) -> Any:
        """With their index."""
        return self.native.iloc[rows]


class NarwhalsReader(Reader):
    """A polars frame or an Arrow table."""

    def __init__(self, frame: Any, labels: Sequence[str]) -> None:
        self.native = frame
        self.labels = list(labels)
        self.rows = len(frame)
        self._nw = require("narwhals.stable.v2", "frames")

    @property
    def _frame(self) -> Any:
        return self._nw.from_native(self.native, eager_only=True)

    def column(self, position: int) -> ColumnData:
        """Not converted until its values are asked for."""
        column = self.native[self.labels[position]]
        return PolarsColumn(column) if self._is_polars else ArrowColumn(column)

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Decimals and 128-bit integers do not count."""
        schema = self._frame.schema
        dtypes = {schema[self.labels[position]] for position in positions}
        if any(dtype in (self._nw.Int128, self._nw.UInt128) for dtype in dtypes):
            return False
        return bool(dtypes) and all(
            d.is_float() or d.is_integer() or d == self._nw.Boolean for d in dtypes
        )

    def block(self, positions: Sequence[int]) -> Array | None:
        """A null becomes NaN."""
        if not self.is_numeric(positions):
            return None
        matrix = self._frame[:, list(positions)].to_numpy()
        return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)

    def select(self, positions: Sequence[int]) -> Any:
        """Without a copy."""
        return self._frame[:, list(positions)].to_native()

    def take(self, rows: Array) -> Any:
        """A copy."""
        if self._is_polars:
            return self.native[rows]
        columns = [without_views(column) for column in self.native.columns]
        return self.native.from_arrays(columns, self.labels).take(rows)

    @property
    def _is_polars(self) -> bool:
        return is_instance(self.native, "polars", "DataFrame")


class DictReader(Reader):
    """Lists or vectors by name. A single value serves every row, and alone they are one row."""

    def __init__(self, columns: Mapping[Any, Any], rows: int) -> None:
        self.native = columns
        self.labels = list(columns)
        self.rows = rows

    def column(self, position: int) -> ColumnData:
        """With a value for every row."""
        value = self.native[self.labels[position]]
        if isinstance(value, np.ndarray):
            return ArrayColumn(value)
        return ListColumn(value if isinstance(value, _LISTS) else [value] * self.rows)

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """As NumPy reads them."""
        return self.block(positions) is not None

    def block(self, positions: Sequence[int]) -> Array | None:
        """A copy."""
        columns = [self.column(position).given for position in positions]
        if not (columns and _are_real({column.dtype for column in columns})):
            return None
        return np.array(columns, np.float64).T

    def select(self, positions: Sequence[int]) -> Any:
        """Each with a value for every row."""
        return {self.labels[position]: self.column(position).given for position in positions}

    def take(self, rows: Array) -> Any:
        """As vectors."""
        return {label: self.column(j).given[rows] for j, label in enumerate(self.labels)}


def read_dictionaries(given: Any, argument: str) -> Reader:
    """A dictionary of values or of columns, or a list with a dictionary for each row."""
    if not isinstance(given, Mapping):
        if not all(type(row) is dict or isinstance(row, Mapping) for row in given):
            raise TypeError(f"{argument} mixes dictionaries with other rows. Make each row one.")
        keys = dict.fromkeys(chain.from_iterable(given))
        return DictReader({key: [row.get(key) for row in given] for key in keys}, len(given))
    lengths = {}
    for key, value in given.items():
        if isinstance(value, _LISTS) or (type(value) is np.ndarray and value.ndim == 1):
            lengths[len(value)] = key
        elif hasattr(value, "__len__") and not isinstance(value, str | bytes):
            return PandasReader(pandas().DataFrame(dict(given)))  # it has an index or categories
    if len(lengths) > 1:
        sizes = ", ".join(f"{length:,} in {key!r}" for length, key in lengths.items())
        raise ValueError(f"{argument} has columns of different lengths: {sizes}. Make them equal.")
    return DictReader(given, next(iter(lengths), 1))


def _are_real(dtypes: set[Any]) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)


def _labels(columns: Any) -> list[Any]:
    """A pandas Index as a list. Of names that it keeps in Arrow, pandas takes ten times as long."""
    if getattr(columns.dtype, "storage", None) == "pyarrow" and not columns.hasnans:
        return columns.array.__arrow_array__().to_pylist()
    return columns.tolist()
