"""The values of one column, and all that is asked about them, each found once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.tabular.factorizing import Factorized, factorize, tidy
from fastapprox.tabular.libraries import pandas

FEW_ROWS = 512  # up to which the cost of each call outweighs that of the rows


class Categories(NamedTuple):
    """A column's declared labels, which may be none, and whether ``<`` compares them so."""

    labels: list[Any]
    ordered: bool = False


class ColumnData:
    """A frame's column or an expression's values. A subclass for each library supplies `given`.

    Attributes
    ----------
    given : ndarray or pandas array
        The values, in a form that NumPy converts and pandas hashes.
    parts : tuple of str or None
        The names of its columns, if an expression gave several.
    is_factorized : bool
        Whether `factorized` is at hand.
    """

    given: Any
    parts: tuple[str, ...] | None = None
    is_factorized = False

    def categories(self) -> Categories | None:
        """None unless the column is declared categorical."""
        return None

    def items(self) -> Sequence[Any]:
        """The values as Python objects, which for a few rows are quicker to look up."""
        return np.asarray(self.given).tolist()

    def series(self) -> Any:
        """The column as a pandas Series, unless `values` make the right one."""
        return None

    @cached
    def values(self) -> Array:
        """As `tidy` leaves them."""
        if self.is_factorized and self.factorized.is_text:
            # This spares a look at every row's type. The code -1 takes the None.
            return np.append(self.factorized.labels, np.array(None)).take(self.factorized.codes)
        return tidy(self.given)

    @cached
    def floats(self) -> Array | None:
        """As float64 of shape (rows, columns); None unless all are finite real numbers."""
        values = self.values
        kind = values.dtype.kind
        if kind not in "biuf" and (len(values) or kind in "mMc"):
            return None
        floats = values.astype(np.float64, copy=False)
        if kind == "f" and np.count_nonzero(np.isfinite(floats)) < floats.size:
            return None
        return floats[:, None] if floats.ndim == 1 else floats

    @cached
    def factorized(self) -> Factorized:
        """As labels; TypeError if the values are nested."""
        if self.given.ndim != 1:
            raise TypeError("several columns")
        found = factorize(self.given)
        self.is_factorized = True
        return found

    def is_text(self) -> bool:
        """Whether it holds text, which is cheaper to read as labels than as values."""
        given = self.given
        if given.dtype.kind != "O":
            return False
        if self.is_factorized or (len(given) and isinstance(given[0], str)):
            with suppress(TypeError):  # of nested values
                return self.factorized.is_text
        return pandas().api.types.infer_dtype(getattr(given, "categories", given)) == "string"

    def missing(self) -> Array:
        """Which rows have no value."""
        if self.is_factorized or (len(self.given) > FEW_ROWS and self.is_text()):
            return self.factorized.codes < 0
        values = self.values
        return pandas().isna(values) if values.dtype.kind == "O" else values != values

    @cached
    def has_missing(self) -> bool:
        """Whether any row has no value."""
        kind = self.given.dtype.kind
        if kind in "biu" or (kind == "f" and self.floats is not None):
            return False
        gaps = self.factorized.codes < 0 if self.is_text() else self.missing()
        return bool(np.count_nonzero(gaps))


class ArrayColumn(ColumnData):
    """Values that belong to no frame, such as those of an expression."""

    def __init__(self, given: Array, parts: tuple[str, ...] | None = None) -> None:
        self.given = given
        self.parts = parts
