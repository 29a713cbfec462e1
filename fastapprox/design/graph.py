"""Which sparse columns share a row: the pattern of their Gram matrix, unless it is too large."""

from typing import NamedTuple, Self

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Rows, Sums
from fastapprox.kernels import ordering
from fastapprox.kernels.ordering import HALF, LOW_HALF
from fastapprox.kernels.runtime.jit import frozen

MOST_EDGES = 2**25
_QUICK_EDGES = 2**21  # so few that trying is about as quick as guessing
_SAMPLED_COLUMNS = 4096


class _Edges:
    """A growing hash set of edges, which stops once it has over ``most``, or at `MOST_EDGES`."""

    def __init__(self, sample: int = 1, most: float = np.inf) -> None:
        self.sample = sample
        self.most = most
        self.table = np.zeros(1024, np.int64)
        self.count = 0
        self.overflowed = False

    def _reserve(self, more: int) -> bool:
        self.overflowed |= self.count > self.most or self.count + more > MOST_EDGES
        if not self.overflowed and 2 * (self.count + more) > len(self.table):
            old = self.table
            self.table = np.zeros(2 << (self.count + more).bit_length(), np.int64)
            ordering.add_edges(old, self.table)
        return not self.overflowed

    def add(self, starts: Array, columns: Array) -> None:
        while not self.overflowed:
            room = len(self.table) // 2 - self.count
            done, added = ordering.add_row_edges(starts, columns, self.sample, self.table, room)
            starts = starts[done:]
            self.count = self.count + added
            if len(starts) == 1:
                return
            self._reserve(room - added + 1)

    def __iadd__(self, other: Self) -> Self:
        self.overflowed |= other.overflowed
        if self._reserve(other.count):
            self.count += ordering.add_edges(other.table, self.table)
        return self

    def sorted(self) -> Array:
        return np.sort(self.table[self.table != 0])


class _Bitmap:
    """The same set as a bit for each pair of columns, which is far quicker where they are few."""

    overflowed = False

    def __init__(self, columns: int) -> None:
        self.marks = np.zeros((-(-columns // 64), columns), "<i8")

    def add(self, starts: Array, columns: Array) -> None:
        ordering.mark_row_edges(starts, columns, self.marks)

    def __iadd__(self, other: Self) -> Self:
        self.marks |= other.marks
        return self

    def sorted(self) -> Array:
        high, words = np.nonzero(self.marks.T)
        bits = np.unpackbits(self.marks[words, high].view(np.uint8), bitorder="little")
        found = np.flatnonzero(bits.view(bool))
        high = high[found >> 6]
        low = words[found >> 6] << 6 | found & 63
        return (high << HALF | low)[low < high]


class Survey(NamedTuple):
    """A quick look at the graph.

    Attributes
    ----------
    pairs, entries : float
        Sparse entries, and pairs of them that share a row.
    edges : ndarray
        All edges of some columns, which are in the high half, sorted.
    sample : int
        How many columns each of those stands for.
    """

    pairs: float
    entries: float
    edges: Array
    sample: int

    @property
    def _degrees(self) -> Array:
        return np.unique(self.edges >> HALF, return_counts=True)[1]

    @property
    def size(self) -> float:
        """About how many edges there are. The top two are left out, lest a stray hub sway it."""
        return self.sample * float(np.sort(self._degrees)[:-2].sum()) / 2

    def is_tangled(self, most_core: int) -> bool:
        """Whether the graph is large, and looks sure to leave a core above ``most_core`` columns.

        The busiest columns can go to the core. Of the rest, those with little more than one row's
        neighbours cost nothing. The others must meet few columns between them, as those all end
        in the core.
        """
        degrees = self._degrees
        ranked = np.sort(degrees)
        light = len(degrees) - most_core // self.sample
        if self.size < _QUICK_EDGES or light <= 0:
            return False
        middling = (degrees > 2 + 4 * self.pairs / self.entries) & (degrees < ranked[light - 1])
        return (
            len(np.unique(self.edges[np.repeat(middling, degrees)] & LOW_HALF)) > 1.25 * most_core
        )


def survey(rows: Rows, most_edges: float) -> Survey | None:
    """One quick pass; None as soon as the graph is seen to have over ``most_edges``."""
    sample = max(rows.d // _SAMPLED_COLUMNS, 32)
    # The inverse of `Survey.size`, where the two columns that it leaves out meet all others.
    most_sampled = 2 * most_edges / sample + 2 * min(rows.d, rows.entries)

    def step(total: Sums, block: Block) -> None:
        part = block.parted().sparse
        lengths = np.diff(part.starts).astype(float)
        total[0] += np.array([(lengths @ lengths - part.entries) / 2, part.entries])
        total[1].add(part.starts, part.columns)

    def zero() -> Sums:
        return Sums([np.zeros(2), _Edges(sample, most_sampled)])

    (pairs, entries), edges = rows.scan(Pass(step, zero, entries=8 * CACHED))[0]
    return None if edges.overflowed else Survey(pairs, entries, edges.sorted(), sample)


class Graph(NamedTuple):
    """Sorted ``edges`` between columns of X, the sparse columns in use, and the dense ones."""

    edges: Array
    touched: Array
    dense_columns: Array


def find_graph(rows: Rows) -> Graph | None:
    """One pass; None if there are too many edges."""
    d = rows.d
    # A bitmap must be no larger than X, and unable to hold too many edges.
    is_narrow = d**2 <= min(64 * rows.entries, 2 * MOST_EDGES)

    def step(total: Sums, block: Block) -> None:
        parts = block.parted()
        part = parts.sparse
        total[0].add(part.starts, part.columns)
        ordering.mark_columns(part.columns[part.starts[0] : part.starts[-1]], total[1])
        total[2][:] = [parts.dense_columns]

    def zero() -> Sums:
        return Sums([_Bitmap(d) if is_narrow else _Edges(), np.zeros(d, bool), []])

    size = d**2 // 64 if is_narrow else d // 8
    edges, touched, dense = rows.scan(Pass(step, zero, cost=rows.gram_cost, total_size=size))[0]
    return None if edges.overflowed else Graph(edges.sorted(), touched, frozen(dense[0]))
