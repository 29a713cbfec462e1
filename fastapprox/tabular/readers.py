"""What differs between pandas, polars and Arrow frames, and dictionaries."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import decoded
from fastapprox._errors import require
from fastapprox._types import Array

_ARROW_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


def pandas() -> ModuleType:
    """The pandas module, whose hashing and tests for missing values serve every kind of frame."""
    return sys.modules.get("pandas") or require("pandas", "frames")


def is_instance(X: object, library: str, *classes: str) -> bool:
    """A library that is not loaded cannot have made ``X``."""
    module = sys.modules.get(library)
    return module is not None and isinstance(X, tuple([getattr(module, c, ()) for c in classes]))


class Categories(NamedTuple):
    """A column's declared labels, which may be none, and whether ``<`` compares them so."""

    labels: list[Any]
    ordered: bool = False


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
    def column(self, position: int) -> Any:
        """Its values, in a form that NumPy converts and pandas hashes."""

    @abstractmethod
    def categories(self, position: int) -> Categories | None:
        """None unless the column is declared categorical."""

    @abstractmethod
    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Whether the dtypes alone show that these columns convert to floats in one piece."""

    @abstractmethod
    def block(self, positions: Sequence[int]) -> Array:
        """Columns that are `is_numeric` as one array of floats, a view if possible."""

    @abstractmethod
    def select(self, positions: Sequence[int]) -> Any:
        """The same kind of frame, with only these columns."""

    @abstractmethod
    def take(self, rows: Array) -> Any:
        """The same kind of frame, with only these rows."""

    def items(self, position: int) -> Sequence[Any]:
        """Its values as Python objects, which for a few rows are quicker to look up."""
        return np.asarray(self.column(position)).tolist()

    def series(self, position: int) -> Any:
        """The column as a pandas Series, if it is one already."""
        return None


class PandasReader(Reader):
    """Read directly, since its labels may be of any type and wrapping costs more than a row."""

    def __init__(self, frame: Any) -> None:
        self.native = frame
        self.labels = frame.columns.tolist()
        self.index = frame.index
        self.rows = len(self.index)
        self._fetched: dict[int, tuple[Any, Any]] = {}

    def column(self, position: int) -> Any:
        """Text and categories stay as pandas holds them, which hashes faster than objects do."""
        series, dtype = self._fetch(position)
        if isinstance(dtype, np.dtype):
            return series.values
        if hasattr(dtype, "pyarrow_dtype"):
            return _arrow_values(series.array.__arrow_array__())
        pd = pandas()
        if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype | pd.DatetimeTZDtype):
            return series.array
        return series.to_numpy()

    def categories(self, position: int) -> Categories | None:
        """Those of pandas' own dtype, or of an Arrow dictionary inside it."""
        series, dtype = self._fetch(position)
        if isinstance(dtype, np.dtype):
            return None
        if hasattr(dtype, "pyarrow_dtype"):
            return _arrow_categories(series.array.__arrow_array__())
        if isinstance(dtype, pandas().CategoricalDtype):
            return Categories(dtype.categories.tolist(), bool(dtype.ordered))
        return None

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Nullable dtypes do not count."""
        dtypes = set(self.select(positions).dtypes)
        return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)

    def block(self, positions: Sequence[int]) -> Array:
        """In float32 if that holds them all."""
        frame = self.select(positions)
        return frame.to_numpy(dtype=np.result_type(np.float32, *set(frame.dtypes)))

    def select(self, positions: Sequence[int]) -> Any:
        """The frame itself if that is all of them."""
        whole = list(positions) == list(range(len(self.labels)))
        return self.native if whole else self.native.iloc[:, list(positions)]

    def take(self, rows: Array) -> Any:
        """With their index."""
        return self.native.iloc[rows]

    def series(self, position: int) -> Any:
        """With the frame's index."""
        return self._fetch(position)[0]

    def _fetch(self, position: int) -> tuple[Any, Any]:
        """A column and its dtype, which pandas is slow to give, and is asked for once."""
        if position not in self._fetched:
            label = self.labels[position]  # by name takes half the time, but 1 might find True
            series = self.native[label] if type(label) is str else self.native.iloc[:, position]
            self._fetched[position] = series, series.dtype
        return self._fetched[position]


class NarwhalsReader(Reader):
    """A polars frame or an Arrow table."""

    def __init__(self, frame: Any, labels: Sequence[str]) -> None:
        self.native, self.labels, self.rows = frame, list(labels), len(frame)
        self._nw = require("narwhals.stable.v2", "frames")

    @property
    def _frame(self) -> Any:
        return self._nw.from_native(self.native, eager_only=True)

    def column(self, position: int) -> Any:
        """As an array."""
        column = self.native[self.labels[position]]
        return _polars_values(column) if self._is_polars else _arrow_values(column)

    def categories(self, position: int) -> Categories | None:
        """A polars Categorical has no order: all such columns share one pool of labels."""
        column = self.native[self.labels[position]]
        if not self._is_polars:
            return _arrow_categories(column)
        if is_instance(column.dtype, "polars", "Enum"):
            return Categories(column.dtype.categories.to_list(), True)
        return Categories([]) if is_instance(column.dtype, "polars", "Categorical") else None

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """Decimals and 128-bit integers do not count."""
        schema = self._frame.schema
        dtypes = {schema[self.labels[position]] for position in positions}
        if any(dtype in (self._nw.Int128, self._nw.UInt128) for dtype in dtypes):
            return False
        return bool(dtypes) and all(
            d.is_float() or d.is_integer() or d == self._nw.Boolean for d in dtypes
        )

    def block(self, positions: Sequence[int]) -> Array:
        """A null becomes NaN."""
        matrix = self._frame[:, list(positions)].to_numpy()
        return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)

    def select(self, positions: Sequence[int]) -> Any:
        """Without a copy."""
        return self._frame[:, list(positions)].to_native()

    def take(self, rows: Array) -> Any:
        """A copy."""
        if self._is_polars:
            return self.native[rows]
        columns = [_without_views(column) for column in self.native.columns]
        return self.native.from_arrays(columns, self.labels).take(rows)

    @property
    def _is_polars(self) -> bool:
        return is_instance(self.native, "polars", "DataFrame")


class DictReader(Reader):
    """Lists or vectors by name. A single value serves every row, and alone they are one row."""

    def __init__(self, columns: Mapping[Any, Any], rows: int) -> None:
        self.native, self.labels, self.rows = columns, list(columns), rows

    def items(self, position: int) -> Sequence[Any]:
        """As they were given, if that was in a list."""
        value = self.native[self.labels[position]]
        if isinstance(value, np.ndarray):
            return value.tolist()
        return value if isinstance(value, list | tuple | range) else [value] * self.rows

    def column(self, position: int) -> Any:
        """Objects unless all are numbers, since NumPy would spell a number or NaN beside text."""
        value = self.native[self.labels[position]]
        if isinstance(value, np.ndarray):
            return value
        items = self.items(position)
        if items and isinstance(items[0], float | int | np.number | np.bool_):
            with suppress(ValueError):  # a list among them
                if (array := np.array(items)).dtype.kind in "biuf":
                    return array
        if items and isinstance(items[0], datetime | timedelta):
            return pandas().Series(items).to_numpy()  # to be read as a frame's are
        return np.fromiter(items, object, self.rows)

    def categories(self, position: int) -> Categories | None:
        """It cannot declare any."""
        return None

    def is_numeric(self, positions: Sequence[int]) -> bool:
        """As NumPy reads them."""
        return bool(positions) and all(self.column(j).dtype.kind in "biuf" for j in positions)

    def block(self, positions: Sequence[int]) -> Array:
        """A copy."""
        return np.array([self.column(position) for position in positions], np.float64).T

    def select(self, positions: Sequence[int]) -> Any:
        """Each with a value for every row."""
        return {self.labels[position]: self.column(position) for position in positions}

    def take(self, rows: Array) -> Any:
        """As vectors."""
        return {label: self.column(j)[rows] for j, label in enumerate(self.labels)}


def read_dictionaries(given: Any, argument: str) -> Reader:
    """A dictionary of values or of columns, or a list with a dictionary for each row."""
    if not isinstance(given, Mapping):
        if not all(type(row) is dict or isinstance(row, Mapping) for row in given):
            raise TypeError(f"{argument} mixes dictionaries with other rows. Make each row one.")
        keys = dict.fromkeys(chain.from_iterable(given))
        return DictReader({key: [row.get(key) for row in given] for key in keys}, len(given))
    lengths = {}
    for key, value in given.items():
        if isinstance(value, list | tuple | range) or (
            type(value) is np.ndarray and value.ndim == 1
        ):
            lengths[len(value)] = key
        elif hasattr(value, "__len__") and not isinstance(value, str | bytes):
            return PandasReader(pandas().DataFrame(dict(given)))  # it has an index or categories
    if len(lengths) > 1:
        sizes = ", ".join(f"{length:,} in {key!r}" for length, key in lengths.items())
        raise ValueError(f"{argument} has columns of different lengths: {sizes}. Make them equal.")
    return DictReader(given, next(iter(lengths), 1))


def _polars_values(column: Any) -> Any:
    if is_instance(column.dtype, "polars", "Int128", "UInt128"):  # which NumPy lacks
        return np.array(column.to_list(), object)
    return _in_zone(column.to_numpy(), getattr(column.dtype, "time_zone", None))


def _arrow_values(column: Any) -> Any:
    column = decoded(_without_views(column))
    return _in_zone(np.asarray(column), getattr(column.type, "tz", None))


def _in_zone(values: Array, zone: str | None) -> Any:
    """Times in their own zone again. NumPy has none, and receives them in UTC."""
    if zone is None:
        return values
    return pandas().DatetimeIndex(values, tz="UTC").tz_convert(zone).array


def _without_views(column: Any) -> Any:
    """Arrow can neither take rows of its view types, which polars exports, nor decode them."""
    arrow = sys.modules["pyarrow"]
    kind = column.type
    is_dictionary = arrow.types.is_dictionary(kind)
    plain = _ARROW_VIEWS.get(str(kind.value_type if is_dictionary else kind))
    if plain is None:
        return column
    if is_dictionary:
        return column.cast(arrow.dictionary(kind.index_type, plain, kind.ordered))
    return column.cast(plain)


def _arrow_categories(column: Any) -> Categories | None:
    """An unordered dictionary lists its labels as the rows brought them, which declares nothing."""
    if not hasattr(column.type, "index_type"):
        return None
    if not column.type.ordered:
        return Categories([])
    labels = (label for chunk in column.chunks for label in chunk.dictionary.to_pylist())
    return Categories(list(dict.fromkeys(labels)), True)
