"""The directions among a regression's slopes of which no row has said anything.

A proper prior gives them a posterior all the same, which must not pass for an estimate. They are
the constant columns, and the combinations of dummies that an empty cell of an interaction leaves.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._arguments import is_sparse
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.factors import Categorical
from fastapprox.tabular.products import product_width

_MOST_CONSTANT = 10_000  # more, as in hashed features, are not worth carrying through updates
_MOST_DUMMIES = 1000  # whose Gram matrix costs little beside a fit
_ROUNDING = 1e-11  # in a Gram matrix, relative to its diagonal
_NEGLIGIBLE = 1e-6  # in a unit vector


@dataclass(frozen=True, eq=False)
class Uninformed:
    """What every batch so far has left to the prior.

    Attributes
    ----------
    constant, values : ndarray
        The columns of X that have held one value, and that value.
    dummies : ndarray
        Other columns of X.
    null_space : ndarray of shape (1 + len(dummies), k)
        Combinations of the intercept and those columns that are zero in every row.
    """

    constant: Array
    values: Array
    dummies: Array
    null_space: Array

    @classmethod
    def find(
        cls,
        rows: Rows,
        weight: PerRow | None,
        columns: ColumnStatistics,
        encoding: Encoding | None,
        intercept: bool,
    ) -> "Uninformed":
        """In a first batch, whose ``rows`` are not centred."""
        dummies = _dummies(encoding)
        if not (columns.survey.constant or len(dummies)):
            return ALL_INFORMED
        fixed = rows.d - sum(term.width for term in encoding.random) if encoding else rows.d
        is_constant = columns.low[:fixed] == columns.high[:fixed]
        if not intercept:  # a constant other than zero then takes its place
            is_constant &= columns.low[:fixed] == 0
        constant = is_constant.nonzero()[0]
        if not (len(constant) or len(dummies)) or len(constant) > _MOST_CONSTANT:
            return ALL_INFORMED
        dummies = dummies[~is_constant[dummies]]
        everything = np.eye(1 + len(dummies))[:, 0 if intercept else 1 :]
        found = _narrowed(dummies, everything, rows, weight)
        return cls(constant, columns.low[constant], *found)

    def after(self, rows: Rows, weight: PerRow | None, columns: ColumnStatistics) -> "Uninformed":
        """What a later batch leaves of them."""
        if not (len(self.constant) or len(self.dummies)):
            return self
        same = (columns.low[self.constant] == self.values) & (
            columns.high[self.constant] == self.values
        )
        found = _narrowed(self.dummies, self.null_space, rows, weight)
        return Uninformed(self.constant[same], self.values[same], *found)

    def with_constant(self, constant: Array, values: Array) -> "Uninformed":
        """With these constant columns in place of its own."""
        if len(constant) > _MOST_CONSTANT:
            return ALL_INFORMED
        return Uninformed(constant, values, self.dummies, self.null_space)

    @property
    def columns(self) -> Array:
        """Those of X whose slopes the data do not determine."""
        involved = np.abs(self.null_space[1:]).max(1, initial=0) > _NEGLIGIBLE
        return np.union1d(self.constant, self.dummies[involved])

    def directions(self, columns: Array) -> Array:
        """The part that these columns have in each direction, of shape (len(columns), k)."""
        alone = np.equal.outer(columns, np.intersect1d(columns, self.constant))
        together = np.equal.outer(columns, self.dummies) @ self.null_space[1:]
        return np.hstack([alone, np.where(np.abs(together) > _NEGLIGIBLE, together, 0)])


ALL_INFORMED = Uninformed(
    np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64), np.empty((1, 0))
)


def _dummies(encoding: Encoding | None) -> Array:
    """The columns of the terms that are made of factors alone, if any is an interaction."""
    if not isinstance(encoding, TermEncoding) or max(map(len, encoding.terms), default=0) < 2:
        return ALL_INFORMED.dummies
    found: list[int] = []
    interacts = False
    start = 0
    for term in encoding.terms:
        width = product_width(term)
        if all(isinstance(factor, Categorical) for factor in term):
            found += range(start, start + width)
            interacts = interacts or len(term) > 1
        start += width
    if not interacts or len(found) > _MOST_DUMMIES:
        return ALL_INFORMED.dummies
    return np.array(found, np.int64)


def _narrowed(
    dummies: Array, directions: Array, rows: Rows, weight: PerRow | None
) -> tuple[Array, Array]:
    """``dummies``, and the part of the span of ``directions`` that is zero in these rows."""
    if len(dummies):
        gram = _gram(dummies, rows, weight)
        sizes, axes = np.linalg.eigh(directions.T @ gram @ directions)
        null = sizes <= _ROUNDING * gram.diagonal().max()
        if null.any():
            return dummies, directions @ axes[:, null]
    return ALL_INFORMED.dummies, ALL_INFORMED.null_space


def _gram(dummies: Array, rows: Rows, weight: PerRow | None) -> Array:
    """Of a column of ones and these columns, over the rows that have any weight."""
    size = 1 + len(dummies)

    def step(total: Array, block: Block, weight: Array | None) -> None:
        matrix: Any = block.matrix()[:, dummies].astype(np.float64)
        if weight is not None:
            matrix = matrix[weight > 0]
        products = matrix.T @ matrix
        sums = matrix.sum(0)
        total[0, 0] += matrix.shape[0]
        total[0, 1:] += sums
        total[1:, 0] += sums
        total[1:, 1:] += products.toarray() if is_sparse(products) else products

    work = Pass(step, lambda: np.zeros((size, size)), total_size=size**2, entries=16 * CACHED)
    return rows.scan(work, weight)[0]
