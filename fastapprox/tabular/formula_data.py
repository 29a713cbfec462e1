"""What a formula has read. It is apart from `formula.py`, which is imported only on use."""

from typing import Any, NamedTuple

from fastapprox._types import PerRow
from fastapprox.tabular.encoding import Encoding
from fastapprox.tabular.table import Table


class FormulaData(NamedTuple):
    """What a model needs from a formula and a frame.

    Attributes
    ----------
    frame : Table
        The rows kept, which serve wherever a frame does.
    encoding : Encoding
    y : ndarray or Dask array
    intercept : bool
    columns : dict
        Weights, offset and trials for the rows kept, each None if it was not given.
    drops_missing : bool
        Whether rows with missing values were to be dropped.
    dropped : int
        How many rows had missing values.
    order : list or None
        The response's labels, if it is an ordered categorical.
    """

    frame: Table
    encoding: Encoding
    y: PerRow
    intercept: bool
    columns: dict[str, Any]
    drops_missing: bool
    dropped: int
    order: list[Any] | None
