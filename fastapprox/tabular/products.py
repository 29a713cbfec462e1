"""A term as a product of factors: its columns, and their names."""

from functools import reduce
from itertools import product
from math import prod
from typing import TypeAlias

import numpy as np

from fastapprox.tabular.factors import Factor
from fastapprox.tabular.matrix import TermColumns
from fastapprox.tabular.table import Table

Product: TypeAlias = tuple[Factor, ...]  # the empty one is an intercept


def product_names(term: Product) -> list[str]:
    """The first factor varies fastest, as in R."""
    return [":".join(reversed(parts)) for parts in product(*(f.names for f in reversed(term)))]


def product_width(term: Product) -> int:
    """The number of its columns."""
    return prod(factor.width for factor in term)


def read_product(term: Product, table: Table) -> TermColumns:
    """Its columns, for the table's rows."""
    if not term:
        return TermColumns(np.ones((len(table), 1)), None, 1)
    return reduce(_interact, [factor.read(table) for factor in term])


def _interact(fast: TermColumns, slow: TermColumns) -> TermColumns:
    """Every product of a column of one block with a column of the other."""
    shape = len(fast.values), fast.values.shape[1] * slow.values.shape[1]
    values = (slow.values[:, :, None] * fast.values[:, None, :]).reshape(shape)
    if fast.indices is None and slow.indices is None:
        return TermColumns(values, None, shape[1])
    indices = slow.positions()[:, :, None] * fast.width + fast.positions()[:, None, :]
    return TermColumns(values, indices.reshape(shape), fast.width * slow.width)
