"""The pattern of a sparse precision and of its Cholesky factor, found once for a model.

Coefficients are put in this order: columns that are eliminated sparsely; the core, whose factor is
dense; and the border, which is the intercept and the columns that are stored dense. A column that
neither the rows nor the prior tie to another has no place at all.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.core_blocks import CoreBlocks
from fastapprox.design.graph import MOST_EDGES, find_graph, survey
from fastapprox.design.rows import Rows
from fastapprox.kernels import ordering
from fastapprox.kernels import pattern as kernels
from fastapprox.kernels.ordering import HALF, LOW_HALF
from fastapprox.kernels.runtime.jit import frozen

# Costs are counted in the multiply-adds of a large BLAS product.
SPARSE_COST = 25  # of one on scattered values
PAIR_COST = 100  # of finding the place of a pair of entries
_EDGE_COST = 4000  # of listing, sorting and ordering each distinct pair
MOST_CORE = 20_000
_MOST_ENTRIES = 2**27
_MOST_WORK = 2e10  # multiply-adds on scattered values
_MOST_EFFECTS = 4  # of one level, for its factor to be seen in the graph


def core_cost(size: float) -> float:
    """What it costs to factor and invert a dense matrix."""
    return size**3 / 2 + 100 * size**2


class Entries(NamedTuple):
    """Entries of a symmetric matrix, each pair given once; repeats add up."""

    i: Array
    j: Array
    values: Array


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where a symmetric matrix may be non-zero. `kernels.pattern.locate` lays out its values.

    Attributes
    ----------
    dim : int
    order : ndarray
        The coefficient at each place.
    eliminated : int
        How many columns come before the core. Theirs is the factor's pattern, with its fill.
    starts, rows : ndarray
        The places below the diagonal, by column, for all but the border.
    """

    dim: int
    order: Array
    eliminated: int
    starts: Array
    rows: Array

    @property
    def size(self) -> int:
        """Columns before the border."""
        return len(self.starts) - 1

    @property
    def core(self) -> int:
        """Columns in the core."""
        return self.size - self.eliminated

    @property
    def border(self) -> int:
        """Columns in the border."""
        return len(self.order) - self.size

    @property
    def length(self) -> int:
        """Values in a matrix."""
        return len(self.rows) + self.size * (self.border + 1) + self.border**2

    @cached
    def cost(self) -> float:
        """What a factor and its selected inverse cost."""
        counts = np.diff(self.starts[: self.eliminated + 1]) + (self.border + 4.0)
        return SPARSE_COST * float(counts @ counts) + core_cost(self.core + self.border)

    @cached
    def places(self) -> Array:
        """The place of each coefficient, or -1."""
        places = np.full(self.dim, -1, np.int32)
        places[self.order] = np.arange(len(self.order))
        return frozen(places)

    @cached
    def apart(self) -> Array:
        """The coefficients that have no place."""
        return np.flatnonzero(self.places < 0)

    @cached
    def lookup(self) -> tuple[Array, Array, Array, int]:
        """What kernels need to find an entry. All columns get ranks if those take little room."""
        words = -(-self.core // kernels.WORD)
        ranked = self.size if self.size * words <= 4 * len(self.rows) else self.core
        ranks = np.zeros((ranked, words), np.int64)
        kernels.fill_ranks(self.starts, self.rows, self.eliminated, ranks)
        return self.starts, self.rows, frozen(ranks), self.eliminated

    def _columns(self) -> Array:
        return np.repeat(np.arange(self.size, dtype=np.uint32), np.diff(self.starts))

    @cached
    def by_row(self) -> tuple[Array, Array, Array]:
        """The eliminated columns' entries by row: row starts, and each one's slot and column."""
        rows = self.rows[: self.starts[self.eliminated]].astype(np.int64)
        slots = (np.sort(rows << HALF | np.arange(len(rows))) & LOW_HALF).astype(np.uint32)
        return _starts(rows, self.size), frozen(slots), frozen(self._columns()[slots])

    @cached
    def splits(self) -> Array:
        """Where each eliminated column's rows enter the core."""
        row_starts, _, columns = self.by_row
        before = np.bincount(columns[: row_starts[self.eliminated]], minlength=self.eliminated)
        return frozen(self.starts[: self.eliminated] + before)

    @cached
    def core_slots(self) -> Array:
        """Where the entries of the core's columns lie in a flattened square."""
        own = slice(self.starts[self.eliminated], None)
        first = self.eliminated
        return (self.rows[own].astype(np.int64) - first) * self.core + self._columns()[own] - first

    @cached
    def core_blocks(self) -> CoreBlocks:
        """Those of a core that is not empty."""
        return CoreBlocks.of(self.eliminated, self.size, self.rows, self._columns())

    def parts(self, values: Array) -> tuple[Array, Array, Array]:
        """Views of a matrix: below the diagonal; the diagonal beside the border; the corner."""
        first = len(self.rows)
        last = self.length - self.border**2
        border = self.border
        panel = values[first:last].reshape(self.size, border + 1)
        return values[:first], panel, values[last:].reshape(border, border)

    def locate(self, i: Array, j: Array) -> Array:
        """Where the entries for these coefficients lie among a matrix's values, or -1."""
        i, j = (frozen(np.ascontiguousarray(index, np.int64)) for index in (i, j))
        return kernels.locate(*self.lookup, self.places, self.border, i, j)

    def entries(self, values: Array) -> Entries:
        """The non-zero entries of a matrix, by coefficient."""
        own = np.arange(self.size)
        i, j = np.indices((self.border, self.border)) + self.size
        panel = np.c_[own, np.tile(i.diagonal(), (self.size, 1))]
        i = np.concatenate([self.rows, panel.ravel(), i.ravel()])
        j = np.concatenate([self._columns(), own.repeat(self.border + 1), j.ravel()])
        kept = np.flatnonzero(values)
        return Entries(self.order[i[kept]], self.order[j[kept]], values[kept])

    def is_sound(self) -> bool:
        """Whether arrays from outside are fit for kernels, which check no index."""
        order = self.order
        starts = self.starts
        rows = self.rows
        if not (0 <= self.eliminated <= self.size <= len(order) and self.core <= MOST_CORE):
            return False
        if (starts[0], starts[-1]) != (0, len(rows)) or (np.diff(starts) < 0).any():
            return False
        columns = self._columns().astype(np.int64)
        return bool(
            ((columns < rows) & (rows < self.size)).all()
            and (np.diff(columns << HALF | rows) > 0).all()
            and ((order >= 0) & (order < self.dim)).all()
            and len(order) + len(self.apart) == self.dim
        )

    def __reduce__(self) -> Any:
        return pattern_from, (self.dim, self.order, self.eliminated, self.starts, self.rows)


def pattern_from(dim: int, order: Array, eliminated: int, starts: Array, rows: Array) -> Pattern:
    """A pattern whose arrays have the types that kernels are compiled for."""
    starts = np.ascontiguousarray(starts, np.int64)
    rows = np.ascontiguousarray(rows, np.uint32)
    return Pattern(dim, np.asarray(order, np.intp), eliminated, frozen(starts), frozen(rows))


def _starts(owners: Array, size: int) -> Array:
    starts = np.zeros(size + 1, np.int64)
    np.cumsum(np.bincount(owners, minlength=size), out=starts[1:])
    return frozen(starts)


def _edges(i: Array, j: Array) -> Array:
    return np.minimum(i, j) << HALF | np.maximum(i, j)


def _distinct(edges: Array) -> Array:
    edges.sort()
    return edges[np.diff(edges, prepend=-1) != 0]


def find_pattern(rows: Rows, prior: Entries, tied: Array, budget: float = np.inf) -> Pattern | None:
    """The pattern of Zᵀ W Z plus a ``prior``, in an order that keeps the factor sparse.

    ``tied`` has a mark for each coefficient of each linear predictor: those set get a place in any
    case. Gives up early, with None, where `Pattern.cost` would be well over ``budget`` or the
    factor too large to hold.
    """
    budget = min(budget, core_cost(MOST_CORE))
    m = len(tied) // rows.p
    skip = int(rows.intercept)
    most_core = int(min(MOST_CORE, (2 * budget) ** (1 / 3)))
    if rows.entries**2 * m > 2**20 * rows.n:  # enough pairs that finding them all may be slow
        glance = survey(rows, budget / (_EDGE_COST * m**2))
        if glance is None:
            return None
        cost = (PAIR_COST * glance.pairs + _EDGE_COST * glance.size) * m**2
        if cost > budget or glance.size > 2 * MOST_EDGES or glance.is_tangled(most_core // m):
            return None
    graph = find_graph(rows)
    if graph is None or (len(graph.edges) + graph.touched.sum()) * m**2 > MOST_EDGES:
        return None
    firsts = np.arange(m)[:, None] * rows.p + skip
    border = (firsts + np.concatenate([-np.arange(1, skip + 1), graph.dense_columns])).ravel()
    used = tied.copy()
    touched = np.flatnonzero(graph.touched)
    used[firsts + touched] = True
    i = graph.edges >> HALF
    j = graph.edges & LOW_HALF
    if m > 1:  # a row ties all linear predictors together
        i = np.r_[i, touched]
        j = np.r_[j, touched]
    i, j = (ends.ravel() for ends in np.broadcast_arrays((firsts + i)[:, None], firsts + j))
    if (off := prior.i != prior.j).any():
        i = np.concatenate([i, prior.i[off]])
        j = np.concatenate([j, prior.j[off]])
        used[i] = used[j] = True
    used[border] = False
    nodes = np.flatnonzero(used)
    inside = used[i] & used[j] & (i != j)
    numbers = np.empty(len(used), np.int64)
    numbers[nodes] = np.arange(len(nodes))
    edges = _distinct(_edges(numbers[i[inside]], numbers[j[inside]]))
    found = _eliminate(len(nodes), edges, most_core, budget)
    if found is None:
        return None
    return pattern_from(len(used), np.concatenate([nodes[found[0]], border]), *found[1:])


def pattern_of_entries(dim: int, entries: Entries) -> Pattern:
    """That of a matrix with these entries and no others."""
    off = entries.i != entries.j
    edges = _edges(entries.i[off].astype(np.int64), entries.j[off].astype(np.int64))
    found = _eliminate(dim, _distinct(edges), MOST_CORE, np.inf)
    if found is None:
        raise ValueError(f"The prior's {dim:,} coefficients are too densely tied to be factored.")
    return pattern_from(dim, *found)


def _largest_factor(size: int, i: Array, j: Array) -> Array:
    """The longest run of nodes whose edges i < j are all short, as within a factor's levels."""
    far = j - i >= _MOST_EFFECTS
    earliest = np.zeros(size, np.int64)
    np.maximum.at(earliest, j[far], i[far] + 1)
    earliest = np.maximum.accumulate(earliest)
    last = int(np.argmax(np.arange(size) - earliest))
    return np.arange(earliest[last], last + 1, dtype=np.int32)


class _Ordering(NamedTuple):
    """What `ordering.minimum_degree` returns."""

    eliminated: int
    first: Array
    edges: Array
    members: Array

    def cost(self) -> float:
        """As `Pattern.cost`, without the border."""
        if self.eliminated < 0:
            return np.inf
        counts = np.diff(self.edges[: self.eliminated + 1]).astype(float)
        return SPARSE_COST * float(counts @ counts) + core_cost(len(self.first) - self.eliminated)


def _best_ordering(size: int, i: Array, j: Array, most_core: int, budget: float) -> _Ordering:
    """By minimum degree; or with one factor's levels first, where that leaves less work.

    Of two crossed factors alike in size, minimum degree takes some levels from each. The core is
    then larger than either factor.
    """
    starts = _starts(np.concatenate([i, j]), size)
    limits = most_core, min(budget / SPARSE_COST, _MOST_WORK), _MOST_ENTRIES

    def order(ahead: Array) -> _Ordering:
        neighbours = np.empty(2 * len(i), np.int32)
        ordering.adjacency(i, j, starts, neighbours)
        return _Ordering(*ordering.minimum_degree(starts, neighbours, ahead, *limits))

    plain = order(np.empty(0, np.int32))
    core = size - plain.eliminated
    if plain.eliminated < 0 or core_cost(core) <= _EDGE_COST * len(i):
        return plain
    levels = _largest_factor(size, i, j)
    levels = levels[np.diff(starts)[levels] <= ordering.DENSE_SHARE * core]
    if size - len(levels) > 1.2 * core:
        return plain
    return min(plain, order(levels), key=_Ordering.cost)


def _eliminate(
    size: int, graph: Array, most_core: int, budget: float
) -> tuple[Array, int, Array, Array] | None:
    """The order of a graph's nodes, how many precede the core, and the pattern with its fill."""
    i = graph >> HALF
    j = graph & LOW_HALF
    count, first, edges, members = _best_ordering(size, i, j, most_core, budget)
    if count < 0:
        return None
    places = np.full(size, -1)
    places[first[:count]] = np.arange(count)
    core = np.flatnonzero(places < 0)
    order = np.concatenate([first[:count], core])
    places[core] = np.arange(count, size)
    columns = np.repeat(np.arange(count), np.diff(edges[: count + 1]))
    i = places[i]
    j = places[j]
    inside = np.minimum(i, j) >= count
    i = i[inside]
    j = j[inside]
    entries = np.concatenate([columns << HALF | places[members[: edges[count]]], _edges(i, j)])
    entries.sort()
    return order, count, _starts(entries >> HALF, size), entries & LOW_HALF
