"""One view of every kind of frame: columns by name, as NumPy arrays."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import filterfalse
from typing import Any

import numpy as np

from fastapprox._arguments import is_dask, is_sparse, listing
from fastapprox._types import Array, PerRow
from fastapprox.tabular.column_data import FEW_ROWS, ColumnData
from fastapprox.tabular.libraries import is_instance, pandas
from fastapprox.tabular.readers import NarwhalsReader, PandasReader, Reader, read_dictionaries

_EXACT_FLOAT32 = 2**24  # it holds every integer below this


def is_frame(X: object) -> bool:
    """Whether ``X`` is a data frame, or dictionaries that stand for one."""
    return (
        isinstance(X, Table)
        or is_dictionaries(X)
        or is_instance(X, "pandas", "DataFrame")
        or is_instance(X, "polars", "DataFrame", "LazyFrame")
        or is_instance(X, "pyarrow", "Table", "RecordBatch")
    )


def is_dictionaries(X: object) -> bool:
    """Whether ``X`` is a dictionary, or a list of them."""
    first = X[0] if isinstance(X, list | tuple) and X else X
    return type(first) is dict or (isinstance(first, Mapping) and not is_sparse(first))


def framed(X: Any) -> Any:
    """A Series as a frame of one column, which keeps its name and its categories."""
    if is_instance(X, "pandas", "Series") or is_instance(X, "polars", "Series"):
        return X.to_frame(name="x0" if X.name in (None, "") else X.name)
    return X


class Table:
    """A frame, what has been read from it, and what to call it and its rows in messages.

    Parameters
    ----------
    frame : pandas.DataFrame, polars.DataFrame, pyarrow.Table, dict, list of dict or Table
        A `Table` stays as it is, so that no column is read twice.
    argument : str
        The name under which the user passed it.
    rows : ndarray, optional
        Where its rows stood in the user's frame, if some have been dropped.

    Attributes
    ----------
    vectors : dict
        Values that go with the rows but are no column, such as weights given as an array.
    computed : dict
        What has been computed from the columns, so that learning and encoding share the work.

    Notes
    -----
    A table that is not ``in_memory`` holds a few rows that stand for the rest. Only `total`,
    `each`, `where`, `thinned` and `per_row` reach them all, one partition at a time.
    """

    in_memory = True

    def __init__(self, frame: Any, argument: str, rows: Array | None = None) -> None:
        if isinstance(frame, Table):
            vars(self).update(vars(frame))
            return
        self._reader = _reader(frame, argument)
        self.names = tuple(map(str, self._reader.labels))
        self._positions = dict(zip(self.names, range(len(self.names)), strict=True))
        if len(self._positions) < len(self.names):
            repeated = [name for name, count in Counter(self.names).items() if count > 1]
            raise ValueError(
                f"{argument} has more than one column named {listing(repeated)}. "
                "Rename or drop the copies."
            )
        self.argument = argument
        self._rows = rows
        self.vectors: dict[str, Any] = {}
        self.computed: dict[Any, Any] = {}
        self._columns: dict[str, ColumnData] = {}

    def __len__(self) -> int:
        return self._reader.rows

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    @property
    def index(self) -> Any:
        """The pandas index, or None."""
        return self._reader.index

    def has_all(self, names: Iterable[str]) -> bool:
        """Whether the frame has all these columns."""
        return all(map(self._positions.__contains__, names))

    def require(self, names: Iterable[str], user: str = "the model") -> None:
        """Raise unless the frame has all these columns."""
        if absent := list(filterfalse(self._positions.__contains__, names)):
            folded = {name.strip().casefold(): name for name in self.names}
            close = get_close_matches(absent[0].strip().casefold(), folded, n=1, cutoff=0.75)
            hint = f" Is {folded[close[0]]!r} meant?" if close else ""
            if absent[0].partition(".")[0] in self:
                hint += f" If it is Python in a formula, write it as I({absent[0]})."
            raise ValueError(
                f"{self.argument} has no column {listing(dict.fromkeys(absent))}, which {user} "
                f"needs. Its columns are {listing(self.names)}.{hint}"
            )

    def column(self, name: str) -> ColumnData:
        """A column, which is fetched once."""
        if name not in self._columns:
            self._columns[name] = self._reader.column(self._positions[name])
        return self._columns[name]

    def values(self, name: str) -> Array:
        """A column as an array, in which a missing value is NaN, NaT or None."""
        return self.column(name).values

    def series(self, name: str) -> Any:
        """A column as a pandas Series with a plain index."""
        series = self.column(name).series()
        if series is None:
            return pandas().Series(self.values(name), name=name)
        return series.reset_index(drop=True)

    def look_up(self, names: Sequence[str], positions: Mapping[Any, int]) -> Array | None:
        """Each row's position, if all are found; several names make tuples."""
        columns = [self.column(name).items() for name in names]
        keys = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        try:
            for column in columns:
                # A rounded id may equal another level exactly.
                if column and type(column[0]) is float and max(map(abs, column)) >= _EXACT_FLOAT32:
                    return None
            return np.array([positions[key] for key in keys], np.intp)
        except (KeyError, TypeError):
            return None

    def suits_look_up(self, name: str) -> bool:
        """With few rows, hashing a column costs many times more, unless that is already done."""
        return self._reader.rows <= FEW_ROWS and not self.column(name).is_factorized

    def is_numeric(self, names: Sequence[str]) -> bool:
        """Whether the dtypes alone show that these columns convert to floats in one piece."""
        return self._reader.is_numeric([self._positions[name] for name in names])

    def block(self, names: Sequence[str]) -> Array | None:
        """The columns as one array of floats, a view if possible; None unless `is_numeric`."""
        return self._reader.block([self._positions[name] for name in names])

    def take(self, rows: Array) -> "Table":
        """The rows at these positions."""
        taken = Table(self._reader.take(rows), self.argument, self.positions()[rows])
        taken.vectors = {name: vector[rows] for name, vector in self.vectors.items()}
        return taken

    def positions(self) -> Array:
        """Where its rows stood in the user's frame."""
        return np.arange(len(self)) if self._rows is None else self._rows

    @property
    def total(self) -> int:
        """The number of rows in all partitions."""
        return self._reader.rows

    def each(self, report: Callable[["Table"], Any]) -> list[Any]:
        """What each partition that has rows reports. A frame in memory is one."""
        return [report(self)]

    def where(self, keep: Callable[["Table"], Array]) -> "Table":
        """The rows that ``keep`` marks."""
        return self.take(np.flatnonzero(keep(self)))

    def thinned(self, telling: Callable[["Table"], Array]) -> "Table":
        """The table, holding at least the rows at the positions that ``telling`` gives.

        It is applied to each partition, and again to the rows that several of them gave.
        """
        return self

    def per_row(self, compute: Callable[["Table"], Array]) -> PerRow:
        """What ``compute`` gives for every row, left where the rows are."""
        return compute(self)

    def select(self, names: Sequence[str]) -> Any:
        """The user's kind of frame, with only these columns."""
        return self._reader.select([self._positions[name] for name in names])

    def row(self, row: int) -> str:
        """Name a row by its position in the user's frame, and by its index where that differs."""
        position = int(row if self._rows is None else self._rows[row])
        label = str(position if self.index is None else self.index[row])
        return f"row {position}" + ("" if label == str(position) else f" (index {label})")

    def among_all(self, row: int) -> str:
        """As `row`, for a position among the rows of all partitions."""
        if self.in_memory:
            return self.row(row)
        return f"row {np.asarray(self.per_row(Table.positions)[row : row + 1])[0]}"


def as_table(frame: Any, argument: str) -> Table:
    """The frame as a table; itself if it is one, of whatever kind."""
    return frame if isinstance(frame, Table) else Table(frame, argument)


def _reader(frame: Any, argument: str) -> Reader:
    if is_instance(frame, "pandas", "DataFrame"):
        return PandasReader(frame)
    if is_dictionaries(frame):
        return read_dictionaries(frame, argument)
    if is_instance(frame, "polars", "DataFrame"):
        return NarwhalsReader(frame, frame.columns)
    if is_instance(frame, "pyarrow", "RecordBatch"):
        frame = sys.modules["pyarrow"].Table.from_batches([frame])
    if is_instance(frame, "pyarrow", "Table"):
        return NarwhalsReader(frame, frame.column_names)
    if is_instance(frame, "polars", "LazyFrame"):
        raise TypeError(f"{argument} is a LazyFrame. Pass {argument}.collect().")
    if is_dask(frame):
        raise TypeError(
            f"{argument} is a Dask collection, which cannot be read here. Pass a Dask data frame "
            "to a regression's from_formula, or rows in memory."
        )
    raise TypeError(
        f"{argument} must be a pandas, polars or Arrow data frame, or a dictionary, since its "
        f"columns are matched by name, but it is of type {type(frame).__name__}."
    )
