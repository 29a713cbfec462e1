"""A term as a product of factors: its columns, and their names."""

from collections.abc import Sequence
from itertools import product
from typing import TypeAlias

import numpy as np

from fastapprox._arguments import check_size
from fastapprox.tabular.factors import Categorical, Factor
from fastapprox.tabular.matrix import TermColumns
from fastapprox.tabular.table import Table

Product: TypeAlias = tuple[Factor, ...]  # the empty one is an intercept
_MOST_COLUMNS = 2**21  # of one term, unless it has fewer than its rows can fill
_FEW_COLUMNS = 64  # dense ones, which are granted for any number of rows


def product_names(term: Product) -> list[str]:
    """The first factor varies fastest, as in R."""
    if len(term) == 1:
        return term[0].names
    return [":".join(reversed(parts)) for parts in product(*(f.names for f in reversed(term)))]


def product_width(term: Product) -> int:
    """The number of its columns."""
    width = 1
    for factor in term:
        width *= factor.width
    return width


def check_term_size(name: str, width: int, stored: int, rows: int) -> None:
    """Refuse a term of ``width`` columns, ``stored`` of them in each row, that would not fit."""
    remedy = "Merge rare levels, or write (1 | a:b), which has only the combinations that occur."
    if width > max(_MOST_COLUMNS, rows * min(stored, _FEW_COLUMNS)):
        raise ValueError(
            f"{name!r} would have {width:,} columns for {rows:,} rows; the limit is "
            f"{_MOST_COLUMNS:,}. {remedy}"
        )
    if stored > _FEW_COLUMNS:
        check_size((rows, stored), repr(name), remedy)


def check_product_size(term: Product, table: Table) -> None:
    """`check_term_size` of a product, in which dummies store one column for each row."""
    width = product_width(term)
    if width > _FEW_COLUMNS:
        dense = [f for f in term if not isinstance(f, Categorical) or f.contrasts is not None]
        name = ":".join(factor.name for factor in term)
        check_term_size(name, width, product_width(tuple(dense)), table.total)


def read_products(terms: Sequence[Product], table: Table) -> list[TermColumns]:
    """The columns of each, for the table's rows. A factor in several terms is read once."""
    read: dict[int, TermColumns] = {}
    blocks = []
    for term in terms:
        block = None
        for factor in term:
            if id(factor) not in read:
                read[id(factor)] = factor.read(table)
            block = _interact(block, read[id(factor)]) if block else read[id(factor)]
        blocks.append(block or TermColumns(np.ones((len(table), 1)), None, 1))
    return blocks


def _interact(fast: TermColumns, slow: TermColumns) -> TermColumns:
    """Every product of a column of one block with a column of the other."""
    if slow.width == 1 and slow.indices is None:
        return TermColumns(fast.values * slow.values, fast.indices, fast.width)
    if fast.width == 1 and fast.indices is None:
        return TermColumns(fast.values * slow.values, slow.indices, slow.width)
    shape = len(fast.values), fast.values.shape[1] * slow.values.shape[1]
    values = (slow.values[:, :, None] * fast.values[:, None, :]).reshape(shape)
    if fast.indices is None and slow.indices is None:
        return TermColumns(values, None, shape[1])
    indices = slow.positions()[:, :, None] * fast.width + fast.positions()[:, None, :]
    return TermColumns(values, indices.reshape(shape), fast.width * slow.width)
