"""A column as pandas, polars, Arrow or a dictionary holds it."""

import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from fastapprox._arguments import decoded
from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.tabular.column_data import Categories, ColumnData
from fastapprox.tabular.libraries import is_instance, pandas

_NUMBERS = (float, int, np.number, np.bool_)
_ARROW_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


class PandasColumn(ColumnData):
    """Text and categories stay as pandas holds them, which hashes faster than objects do."""

    def __init__(self, series: Any) -> None:
        self._series = series
        self._dtype = dtype = series.dtype
        if isinstance(dtype, np.dtype):
            self.given = series.values
        elif hasattr(dtype, "pyarrow_dtype"):
            self.given = self._as_arrow().given
        else:
            pd = pandas()
            stays = isinstance(dtype, pd.StringDtype | pd.CategoricalDtype | pd.DatetimeTZDtype)
            self.given = series.array if stays else series.to_numpy()

    def categories(self) -> Categories | None:
        """Those of pandas' own dtype, or of an Arrow dictionary inside it."""
        dtype = self._dtype
        if isinstance(dtype, np.dtype):
            return None
        if hasattr(dtype, "pyarrow_dtype"):
            return self._as_arrow().categories()
        if isinstance(dtype, pandas().CategoricalDtype):
            return Categories(dtype.categories.tolist(), bool(dtype.ordered))
        return None

    def series(self) -> Any:
        """With the frame's index."""
        return self._series

    def _as_arrow(self) -> "ArrowColumn":
        return ArrowColumn(self._series.array.__arrow_array__())


class PolarsColumn(ColumnData):
    """A polars Series."""

    def __init__(self, column: Any) -> None:
        self._column = column

    @cached
    def given(self) -> Any:
        """A null becomes NaN or None."""
        column = self._column
        if is_instance(column.dtype, "polars", "Int128", "UInt128"):  # which NumPy lacks
            return np.array(column.to_list(), object)
        return _in_zone(column.to_numpy(), getattr(column.dtype, "time_zone", None))

    def series(self) -> Any:
        """Booleans with nulls, which would be floats in NumPy."""
        is_boolean = is_instance(self._column.dtype, "polars", "Boolean")
        return _nullable_booleans(self.given) if is_boolean else None

    def categories(self) -> Categories | None:
        """A polars Categorical has no order: all such columns share one pool of labels."""
        dtype = self._column.dtype
        if is_instance(dtype, "polars", "Enum"):
            return Categories(dtype.categories.to_list(), True)
        return Categories([]) if is_instance(dtype, "polars", "Categorical") else None


class ArrowColumn(ColumnData):
    """An Arrow ChunkedArray."""

    def __init__(self, column: Any) -> None:
        self._column = column

    @cached
    def given(self) -> Any:
        """A null becomes NaN or None."""
        column = decoded(without_views(self._column))
        return _in_zone(np.asarray(column), getattr(column.type, "tz", None))

    def series(self) -> Any:
        """Booleans with nulls, which would be floats in NumPy."""
        return _nullable_booleans(self.given) if str(self._column.type) == "bool" else None

    def categories(self) -> Categories | None:
        """An unordered dictionary lists labels as the rows brought them, which declares nothing."""
        column = self._column
        if not hasattr(column.type, "index_type"):
            return None
        if not column.type.ordered:
            return Categories([])
        labels = (label for chunk in column.chunks for label in chunk.dictionary.to_pylist())
        return Categories(list(dict.fromkeys(labels)), True)


class ListColumn(ColumnData):
    """Python objects, one for each row."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    @cached
    def given(self) -> Any:
        """Objects unless all are numbers, since NumPy would spell a number or NaN beside text."""
        items = self._items
        if items and isinstance(items[0], _NUMBERS):
            try:
                if (array := np.array(items)).dtype.kind in "biuf":
                    return array
            except ValueError:  # a list among them
                pass
        if items and isinstance(items[0], datetime | timedelta):
            return pandas().Series(items).to_numpy()  # to be read as a frame's are
        return np.fromiter(items, object, len(items))

    def items(self) -> Sequence[Any]:
        """As they were given."""
        return self._items


def without_views(column: Any) -> Any:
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


def _nullable_booleans(values: Array) -> Any:
    return pandas().Series(values, dtype="boolean") if values.dtype == object else None


def _in_zone(values: Array, zone: str | None) -> Any:
    """Times in their own zone again. NumPy has none, and receives them in UTC."""
    if zone is None:
        return values
    return pandas().DatetimeIndex(values, tz="UTC").tz_convert(zone).array
