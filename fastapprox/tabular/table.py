"""One view of pandas, polars and Arrow frames: columns by name, as NumPy arrays."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from types import ModuleType
from typing import Any

import numpy as np

from fastapprox._arguments import decoded, is_dask, listing
from fastapprox._errors import require
from fastapprox._types import Array

# What pandas.api.types.infer_dtype calls Python objects that are all real numbers.
_NUMBERS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")


def _is(X: object, library: str, *classes: str) -> bool:
    """A library that is not loaded cannot have made ``X``."""
    module = sys.modules.get(library)
    return any(isinstance(X, getattr(module, name, ())) for name in classes)


def is_frame(X: object) -> bool:
    """Whether ``X`` is a data frame."""
    return (
        _is(X, "pandas", "DataFrame")
        or _is(X, "polars", "DataFrame", "LazyFrame")
        or _is(X, "pyarrow", "Table", "RecordBatch")
    )


def framed(X: Any) -> Any:
    """A Series as a frame of one column, which keeps its name and its categories."""
    if _is(X, "pandas", "Series") or _is(X, "polars", "Series"):
        return X.to_frame(name="x0" if X.name in (None, "") else X.name)
    return X


def pandas() -> ModuleType:
    """The pandas module, whose hashing and tests for missing values serve every kind of frame."""
    return require("pandas", "frames")


def tidy(values: Any) -> Array:
    """An array in which numbers have a numeric dtype, and a missing value is NaN, NaT or None."""
    array = np.asarray(decoded(values))
    if array.dtype.kind not in "OUST":
        return array
    pd = pandas()
    array = array.astype(object, copy=False)
    kind = pd.api.types.infer_dtype(array, skipna=True)
    if kind == "string":
        codes, labels = pd.factorize(array)
        # Arrow reads an empty cell of a text column as "", where the others read a null.
        labels = [label if label.strip() else None for label in labels]
        return np.array([*labels, None], dtype=object)[codes]
    missing = pd.isna(array)
    if kind in ("boolean", "integer") and not missing.any():
        return np.array(array.tolist())
    if kind in _NUMBERS or missing.all():
        return np.where(missing, np.nan, array).astype(np.float64)
    return np.where(missing, np.array(None), array)


class Table:
    """A frame, and what to call it and its rows in messages.

    Parameters
    ----------
    frame : pandas.DataFrame, polars.DataFrame or pyarrow.Table
    argument : str
        The name under which the user passed it.
    rows : ndarray, optional
        Where its rows stood in the user's frame, if some have been dropped.
    """

    def __init__(self, frame: Any, argument: str, rows: Array | None = None) -> None:
        if is_dask(frame):
            raise TypeError(
                f"{argument} is a Dask collection, which formulas cannot read. Encode its columns, "
                "as with dask.dataframe.get_dummies, and pass them to the model as X."
            )
        if not is_frame(frame):
            raise TypeError(
                f"{argument} must be a pandas, polars or Arrow data frame, since its columns are "
                f"matched by name, but it is of type {type(frame).__name__}."
            )
        self._nw = nw = require("narwhals.stable.v2", "frames")
        self._is_pandas = _is(frame, "pandas", "DataFrame")
        if _is(frame, "polars", "LazyFrame"):
            raise TypeError(f"{argument} is a LazyFrame. Pass {argument}.collect().")
        if _is(frame, "pyarrow", "RecordBatch"):
            frame = sys.modules["pyarrow"].Table.from_batches([frame])
        labels = frame.column_names if _is(frame, "pyarrow", "Table") else frame.columns
        self.names = tuple(str(label) for label in labels)
        self._positions = {name: position for position, name in enumerate(self.names)}
        if len(self._positions) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise ValueError(
                f"{argument} has more than one column named {listing(repeated)}. "
                "Rename or drop the copies."
            )
        self.native, self.argument, self._rows = frame, argument, rows
        self._frame = nw.from_native(frame, eager_only=True)
        self._read: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self.native)

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    @property
    def index(self) -> Any:
        """The pandas index, or None."""
        return self.native.index if self._is_pandas else None

    def require(self, names: Iterable[str], user: str = "the model") -> None:
        """Raise unless the frame has all these columns."""
        absent = [name for name in names if name not in self]
        if absent:
            folded = {name.strip().casefold(): name for name in self.names}
            close = get_close_matches(absent[0].strip().casefold(), folded, n=1, cutoff=0.75)
            hint = f" Is {folded[close[0]]!r} meant?" if close else ""
            raise ValueError(
                f"{self.argument} has no column {listing(absent)}, which {user} needs. "
                f"Its columns are {listing(self.names)}.{hint}"
            )

    def series(self, name: str) -> Any:
        """A column as a pandas Series with a plain index."""
        if self._is_pandas:
            return self._series(name).reset_index(drop=True)
        return pandas().Series(self.values(name), name=name)

    def values(self, name: str) -> Array:
        """A column, as `tidy` leaves it."""
        if name not in self._read:
            series = self._series(name)
            is_arrow = _is(self.native, "pyarrow", "Table")
            self._read[name] = tidy(series.to_native() if is_arrow else series.to_numpy())
        return self._read[name]

    def categories(self, name: str) -> list[Any] | None:
        """None unless the column is declared categorical; then its order, if it has one."""
        series = self._series(name)
        if isinstance(series.dtype, np.dtype):  # most columns, spared the cost of wrapping
            return None
        series = self._nw.from_native(series, series_only=True)
        if series.dtype not in (self._nw.Categorical, self._nw.Enum):
            return None
        # Polars shares one pool of categories between all columns, in order of first sight.
        if series.implementation.is_polars() and series.dtype == self._nw.Categorical:
            return []
        return series.cat.get_categories().to_list()

    def is_numeric(self, names: Sequence[str]) -> bool:
        """Whether the dtypes alone show that these columns convert to floats in one piece."""
        if self._is_pandas:
            dtypes = set(self.select(names).dtypes)
            return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
        schema = self._frame.schema
        dtypes = {schema[name] for name in names}
        return bool(names) and all(
            d.is_float() or d.is_integer() or d == self._nw.Boolean for d in dtypes
        )

    def block(self, names: Sequence[str]) -> Array:
        """Columns that are `is_numeric` as one array of floats, a view if possible."""
        frame = self.select(names)
        if self._is_pandas:
            return frame.to_numpy(dtype=np.result_type(np.float32, *set(frame.dtypes)))
        matrix = self._nw.from_native(frame).to_numpy()
        return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)

    def take(self, rows: Array) -> "Table":
        """The rows at these positions."""
        return Table(self._frame[rows].to_native(), self.argument, rows)

    def select(self, names: Sequence[str]) -> Any:
        """The user's kind of frame, with only these columns."""
        if tuple(names) == self.names:
            return self.native
        positions = [self._positions[name] for name in names]
        if self._is_pandas:
            return self.native.iloc[:, positions]
        return self._frame[:, positions].to_native()

    def row(self, row: int) -> str:
        """Name a row by its position in the user's frame, and by its index where that differs."""
        position = int(row if self._rows is None else self._rows[row])
        label = str(self.index[row] if self._is_pandas else position)
        return f"row {position}" + ("" if label == str(position) else f" (index {label})")

    def _series(self, name: str) -> Any:
        if self._is_pandas:
            return self.native.iloc[:, self._positions[name]]
        return self._frame.get_column(name)
