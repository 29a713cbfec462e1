"""The levels into which one key, or several together, divide a table's rows."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factorizing import Factorized
from fastapprox.tabular.factors import read_labels
from fastapprox.tabular.levels import as_levels
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table


class Combinations:
    """The combinations of several keys' labels that occur.

    Attributes
    ----------
    codes : ndarray
        Each row's position among them.
    parts : list of ndarray
        For each key, its label in each of them.
    """

    def __init__(self, keys: Sequence[Factorized]) -> None:
        codes = keys[0].codes
        for key in keys[1:]:
            codes, distinct = pandas().factorize(codes * len(key.labels) + key.codes)
        example = np.empty(len(distinct), np.intp)
        example[codes] = np.arange(len(codes))
        self.codes = codes
        self.parts = [key.labels[key.codes[example]] for key in keys]

    @cached
    def levels(self) -> tuple[Any, ...]:
        """Each as a tuple of levels."""
        return tuple(zip(*map(as_levels, self.parts), strict=True))


Cells: TypeAlias = Factorized | Combinations


def read_cells(name: str, keys: Sequence[Expression], table: Table) -> Cells:
    """The levels of the grouping factor ``name`` that occur, and each row's among them."""
    if len(keys) == 1:
        return read_labels(key_name(name, keys[0]), keys[0], table)
    if id(keys) not in table.computed:
        labels = [read_labels(key_name(name, key), key, table) for key in keys]
        table.computed[id(keys)] = keys, Combinations(labels)
    return table.computed[id(keys)][1]


def first_of_each(name: str, keys: Sequence[Expression], table: Table) -> Array:
    """The row in which each level first occurs."""
    return np.unique(read_cells(name, keys, table).codes, return_index=True)[1]


def key_name(name: str, key: Expression) -> str:
    """What messages call a key of the grouping factor ``name``."""
    return key.name if isinstance(key, Column) else name
