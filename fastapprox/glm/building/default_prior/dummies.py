"""Which columns are the dummies of a large factor: by the formula, or else by their values.

Dummies that the user made are two-valued columns that come one after the other, and of which no row
has two at the higher value. That is how encoders leave them, whether or not a scaler follows.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self, TypeGuard

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, DenseBlock
from fastapprox.design.inputs import Design
from fastapprox.design.rows import Pass, Rows
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.factors import Categorical, Factor
from fastapprox.tabular.products import Product, product_width

LARGE = 32  # dummies
# Beside more columns than these, as among words, the data are no panel, and are not searched.
_MOST_OTHERS = 64
# Rare columns may share no row by chance. Were a factor's independent, they would share this many.
_LEAST_OVERLAPS = 10
_MOST_RUNS = 8  # in one product


class Dummies(NamedTuple):
    """Runs of columns that have one for each level of a large factor, but for any reference.

    Attributes
    ----------
    alone, in_products : list of ndarray
        The dummies themselves; and the dummies times some other column.
    lows, steps : ndarray of shape (d,)
        A dummy's value outside its level, and its rise there: 0 and 1, unless the user rescaled it.
    """

    alone: list[Array]
    in_products: list[Array]
    lows: Array
    steps: Array


def is_large(factor: Factor) -> TypeGuard[Categorical]:
    """Whether it is coded by so many dummies that they need more room."""
    return isinstance(factor, Categorical) and not factor.contrasts and factor.width >= LARGE


class _Overlaps:
    """For each column, the ``latest`` before it that is also at its ``high`` in some row; or -1."""

    def __init__(self, high: Array) -> None:
        self.high = high
        self.latest = np.full(len(high), -1)

    def add(self, block: Block, weight: Array | None) -> None:
        if isinstance(block, DenseBlock):
            rows, columns = np.nonzero(np.equal(block.X, self.high))
        else:
            entries = block.matrix().tocoo()
            is_high = entries.data == self.high[entries.col]
            rows = entries.row[is_high]
            columns = entries.col[is_high].astype(np.intp)
        follows = rows[1:] == rows[:-1]
        if weight is not None:
            follows &= weight[rows[1:]] > 0
        np.maximum.at(self.latest, columns[1:][follows], columns[:-1][follows])

    def __iadd__(self, other: Self) -> Self:
        np.maximum(self.latest, other.latest, out=self.latest)
        return self


def _first_of_runs(rows: Rows, weight: PerRow | None, high: Array, candidates: Array) -> Array:
    """For each candidate, where the longest run begins that ends with it and shares no row."""
    highs = np.full(rows.d, np.nan)
    highs[candidates] = high[candidates]
    work = Pass(_Overlaps.add, lambda: _Overlaps(highs), cost=2, total_size=rows.d)
    latest = rows.scan(work, weight)[0].latest[candidates]
    return np.maximum.accumulate(candidates.searchsorted(latest, "right"))


def _recognised(
    rows: Rows, weight: PerRow | None, columns: ColumnStatistics, candidates: Array
) -> list[Array]:
    """The long runs among these two-valued columns, from those that cover the most rows."""
    shares = columns.share_at_high(candidates)
    before = np.append(0, np.cumsum(shares))
    if not (before[LARGE:] - before[:-LARGE] < 1 + 1e-9).any():
        return []
    firsts = _first_of_runs(rows, weight, columns.high, candidates)
    stops = np.arange(1, len(candidates) + 1)

    def in_each_run(values: Array) -> Array:
        totals = np.append(0, np.cumsum(values))
        return totals[stops] - totals[firsts]

    is_real = rows.n * in_each_run(shares) ** 2 / 2 >= _LEAST_OVERLAPS
    is_left = np.ones(len(candidates), bool)
    found: list[Array] = []
    while True:
        lengths = in_each_run(is_left)
        ends = np.flatnonzero(is_real & (lengths >= LARGE))
        if not len(ends):
            return found
        covered = in_each_run(shares * is_left)[ends]
        # If factors are nested, one's last levels and the next one's first cover the rows too.
        ends = ends[covered > covered.max() - 1e-9]
        end = ends[lengths[ends].argmax()]
        run = slice(firsts[end], stops[end])
        found.append(candidates[run][is_left[run]])
        is_left[run] = False


def _with_empty_levels(runs: list[Array], is_empty: Array) -> list[Array]:
    """Each run with the empty columns in it and next to it, which are levels that have no row yet.

    Between two runs they are taken for the last levels of the first.
    """
    (empty,) = is_empty.nonzero()
    edges = np.concatenate([[-1], np.flatnonzero(~is_empty), [len(is_empty)]])
    filled = []
    for run in sorted(runs, key=lambda run: run[0]):
        before, after = edges[edges.searchsorted(run[[0, -1]]) + np.array([-1, 1])]
        is_own = (before < empty) & (empty < after)
        filled.append(np.union1d(run, empty[is_own]))
        empty = empty[~is_own]
    return filled


def _runs_in(term: Product, columns: Array) -> list[Array]:
    """Those of a term's columns that differ only in the level of its one large factor."""
    axes = [axis for axis, factor in enumerate(term) if is_large(factor)]
    if len(axes) != 1 or len(columns) > _MOST_RUNS * term[axes[0]].width:
        return []
    table = columns.reshape([factor.width for factor in term], order="F")
    return list(np.moveaxis(table, axes[0], -1).reshape(-1, term[axes[0]].width))


def _of_the_user(
    rows: Rows, weight: PerRow | None, columns: ColumnStatistics, among: Array, intercept: bool
) -> list[Array]:
    """The factors that the user has encoded, among the columns that are marked."""
    varies = among & (columns.high > columns.low)
    is_candidate = varies & columns.is_two_valued & (columns.high != 0)
    if not intercept:  # which would otherwise take up the low values
        is_candidate &= columns.low == 0
    count = int(np.count_nonzero(varies))
    (candidates,) = is_candidate.nonzero()
    if len(candidates) < max(LARGE, count - _MOST_OTHERS):
        return []
    found = _recognised(rows, weight, columns, candidates)
    return found if count - sum(map(len, found)) <= _MOST_OTHERS else []


def formula_terms(design: Design) -> Iterator[tuple[Product, Array]]:
    """Each fixed term of a formula or a frame, with its columns."""
    stop = 0
    for term in design.encoding.terms if isinstance(design.encoding, TermEncoding) else ():
        own = np.arange(stop, stop + product_width(term))
        stop += len(own)
        yield term, own


def large_dummies(
    design: Design, weight: PerRow | None, columns: ColumnStatistics, chosen: Array, intercept: bool
) -> Dummies:
    """Those that lie among the ``chosen`` columns."""
    is_left = np.zeros(design.rows.d, bool)
    is_left[chosen] = True
    alone: list[Array] = []
    in_products: list[Array] = []
    for term, own in formula_terms(design):
        if is_left[own].all():
            (alone if len(term) == 1 else in_products).extend(_runs_in(term, own))
        if any(isinstance(factor, Categorical) for factor in term):
            is_left[own] = False

    lows = np.zeros(design.rows.d)
    steps = np.ones(design.rows.d)
    found = _of_the_user(design.rows, weight, columns, is_left, intercept)
    for own in found:
        lows[own] = columns.low[own]
        steps[own] = columns.high[own] - columns.low[own]
    if found and not design.is_narrowed:
        found = _with_empty_levels(found, is_left & (columns.nonzero == 0))
    return Dummies(alone + found, in_products, lows, steps)
