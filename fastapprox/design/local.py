"""Rows in this process's memory or in a memory map, scanned on threads."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import MOST_COPIED, Block, DenseBlock, SparseBlock
from fastapprox.design.rows import CACHED, VECTOR_ROWS, Pass, Rows, Sums
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run, thread_count

T = TypeVar("T")

_WORTH_A_THREAD = 150_000  # entries: about twice the cost of handing work over
_SPARE_VALUES = 2**27  # in all threads' totals together, beyond two totals


class Pieces(Protocol):
    """What a pass needs of a block."""

    @property
    def most_entries(self) -> float:
        """How many values `ready` should be asked for at once."""

    def split(self, parts: int) -> list[int]:
        """Row numbers that bound parts of equal work."""

    def ready(self, rows: slice | Array) -> Block:
        """These rows, fit for kernels."""


class LocalRows(Rows):
    """Each thread sums one fixed range of rows, so scheduling changes no bit of the result.

    Passes read from ``pieces``, which is the block unless a subclass makes its rows as they go.
    """

    pieces: Pieces

    def __init__(
        self,
        block: Block,
        intercept: bool = False,
        shift: Array | None = None,
        source: Block | None = None,
    ) -> None:
        self.block = block
        self.intercept = intercept
        self.shift = shift
        self.pieces = block
        self.source = source or block  # before any centring
        self.n, self.d = block.shape
        self.entries = block.entries
        self.sparse = not isinstance(block, DenseBlock)

    @property
    def is_light(self) -> bool:
        """`read_block` has copied a small array, and a mixed block is made from a frame."""
        return self.entries + self.n <= MOST_COPIED and not isinstance(self.block, SparseBlock)

    def scan(self, work: Pass, *vectors: PerRow | None) -> tuple[Any, PerRow]:
        """Make one pass; return the total and the per-row values."""
        out = None if work.per_row is None else np.empty((self.n, *work.per_row))
        effort = (self.work if work.reads else 4 * self.n) * work.cost
        lanes = int(effort // max(_WORTH_A_THREAD, 2 * work.total_size))
        if lanes > 1:
            lanes = min(lanes, thread_count(), 2 + _SPARE_VALUES // (work.total_size + 1), self.n)
        if lanes <= 1:
            return work.over(self.pieces, 0, self.n, vectors, out), out
        edges = self.pieces.split(lanes)
        total, *others = run(
            lambda i: work.over(self.pieces, edges[i], edges[i + 1], vectors, out), range(lanes)
        )
        with np.errstate(over="ignore", invalid="ignore"):  # as within a kernel: callers check
            for other in others:
                total += other
        return total, out

    def each(self, compute: Callable[..., T], *vectors: Any) -> list[T]:
        """``compute(*vectors)`` for each block in turn. Few rows are one block."""
        if 0 < self.n <= VECTOR_ROWS:
            return [compute(*vectors)]
        return super().each(compute, *vectors)

    def times(self, V: Array, predictors: int = 1) -> PerRow:
        """Z times coefficients. A small product is one block."""
        if 0 < self.work * V.size < CACHED * self.p:
            return self.pieces.ready(slice(0, self.n)).times(*self.inward(V, predictors))
        return super().times(V, predictors)

    def centred(self, intercept: bool, centre: Array | None, far: Array | None) -> "LocalRows":
        """The design with or without an intercept; ``far`` marks means that dwarf the spread."""
        if centre is None or far is None:
            return LocalRows(self.source, intercept)
        block, shift = self.source.centred(centre, far)
        return LocalRows(block, intercept, shift, self.source)

    def owned(self) -> "LocalRows":
        """The same design, safe from later changes to the user's data; not for recentring."""
        return LocalRows(self.block.owned(), self.intercept, self.shift)

    def adopt(self, value: Any) -> PerRow:
        """A Dask collection of per-row values, computed."""
        return value.compute()

    def place(self, vector: PerRow) -> PerRow:
        """A vector as read-only float64."""
        return frozen(np.ascontiguousarray(vector, np.float64))

    def on_sample(self, pick: Callable[..., Any], use: Callable[..., Any], *vectors: Any) -> Any:
        """Return ``use(rows, factors, *vectors)`` on the rows that ``pick`` chooses."""
        chosen, factors = pick(0, *vectors)
        sample = LocalRows(self.pieces.ready(chosen), self.intercept, self.shift)
        return use(sample, factors, *[v if v is None else frozen(v[chosen]) for v in vectors])

    def rebuilt(
        self,
        build: Callable[..., Any],
        count: Callable[..., int],
        width: int,
        reads: bool,
        *vectors: Any,
    ) -> Any:
        """The rows that ``build`` makes from these."""
        return build(self.block, 0, *vectors)

    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row, column and value of the first NaN or infinity."""
        return first_non_finite(self.source, 0)


def first_non_finite(block: Block, first_row: int) -> tuple[int, int, float] | None:
    """Search a block whose rows are numbered from ``first_row``."""

    def step(found: Sums, piece: Block, numbers: range) -> None:
        if not found and (place := piece.first_non_finite()):
            found.append((numbers[place[0]], *place[1:]))

    n = block.shape[0]
    found = Pass(step).over(block, 0, n, [range(first_row, first_row + n)], None)
    return found[0] if found else None
