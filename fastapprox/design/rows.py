"""The row source: every pass over the data is a sum or a map over blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.kernels import krylov, linalg
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import checkpoint

T = TypeVar("T")

CACHED = 2**17  # values in a block that several kernels read in turn
VECTOR_ROWS = CACHED // 4  # in a block of a pass that reads only per-row vectors
ROW_COST = 12  # what a row costs beyond its entries, in entries


class Sums(list[Any]):
    """Running sums, which add item by item."""

    def __iadd__(self, other: Any) -> Self:  # type: ignore[misc]
        for i, item in enumerate(other):
            self[i] += item
        return self


@dataclass(eq=False)
class Pass:
    """Work to do on every block.

    Attributes
    ----------
    step : callable
        ``step(total, block, *vectors)`` adds to ``total`` and may return values for each row.
    zero : callable
        Makes an empty total, which supports ``+=``.
    per_row : tuple or None
        Shape of what ``step`` returns for one row; None to keep nothing.
    cost : float
        Work for each entry, relative to a gradient pass.
    total_size : int
        Values in a total; a large one is not worth a copy for each thread.
    entries, least_rows, extra : int
        A block has about ``entries`` values, counting ``extra`` temporaries a row, but no fewer
        than ``least_rows`` rows.
    reads : bool
        False if only the vectors are needed; ``step`` then gets None for the block.
    """

    step: Callable[..., Any]
    zero: Callable[[], Any] = Sums
    per_row: tuple[int, ...] | None = None
    cost: float = 1.0
    total_size: int = 0
    entries: int = CACHED
    least_rows: int = 1
    extra: int = 0
    reads: bool = True

    def over(self, block: Any, start: int, stop: int, vectors: Any, out: Array | None) -> Any:
        """Run on these rows of a block, a piece at a time, and return their total."""
        size = VECTOR_ROWS
        if self.reads:
            width = block.entries / max(block.shape[0], 1) + ROW_COST + self.extra
            size = max(self.least_rows, int(min(self.entries, block.most_entries) / width))
        total = self.zero()
        for first in range(start, stop, size):
            checkpoint()
            rows = slice(first, min(first + size, stop))
            piece = block.ready(rows) if self.reads else None
            result = self.step(total, piece, *[v if v is None else v[rows] for v in vectors])
            if out is not None:
                out[rows] = result
        return total


class Rows(ABC):
    """The design matrix Z: ``[1, X - centre]``, or ``X`` alone without an intercept.

    Blocks always have the column of ones, and sparse ones leave ``shift`` unsubtracted. `inward`
    and `outward` translate between Z's coefficients and theirs.
    """

    n: int
    d: int
    entries: int
    sparse: bool
    intercept: bool = False
    shift: Array | None = None
    in_memory = True

    @abstractmethod
    def scan(self, work: Pass, *vectors: PerRow | None) -> tuple[Any, PerRow]:
        """Make one pass; return the total and the per-row values."""

    @abstractmethod
    def centred(self, intercept: bool, centre: Array | None, far: Array | None) -> "Rows":
        """The design with or without an intercept; ``far`` marks means that dwarf the spread."""

    @abstractmethod
    def adopt(self, value: Any) -> PerRow:
        """A Dask collection of per-row values, as an array fit to be checked."""

    @abstractmethod
    def place(self, vector: PerRow) -> PerRow:
        """A vector as float64, held where the rows are."""

    @abstractmethod
    def on_sample(self, pick: Callable[..., Any], use: Callable[..., Any], *vectors: Any) -> Any:
        """Return ``use(rows, factors, *vectors)`` on a sample of rows, run where they are.

        ``pick(first_row, *vectors)`` gives a block's chosen rows and how many each stands for.
        """

    @abstractmethod
    def rebuilt(
        self,
        build: Callable[..., Any],
        count: Callable[..., int],
        width: int,
        reads: bool,
        *vectors: Any,
    ) -> Any:
        """A matrix of other rows, held where these are, with ``width`` columns.

        ``build(block, first_row, *vectors)`` makes ``count(first_row, *vectors)`` of them from each
        block, which it is given only if it ``reads``.
        """

    @abstractmethod
    def first_non_finite(self) -> tuple[int, int, float] | None:
        """Row, column and value of the first NaN or infinity."""

    @property
    def declares_sparse(self) -> bool:
        """Whether it is known to be sparse before any pass."""
        return self.sparse

    @property
    def is_light(self) -> bool:
        """Whether the rows are few, and no later change to the user's data can reach them."""
        return False

    @property
    def p(self) -> int:
        """Columns of Z."""
        return self.d + self.intercept

    @property
    def work(self) -> int:
        """Cost of a gradient pass, in dense entries."""
        return self.entries * (3 if self.sparse else 1) + ROW_COST * self.n

    @property
    def gram_cost(self) -> float:
        """Cost of a Gram matrix, in gradient passes."""
        return 1 + self.entries / max(self.n, 1) / (3 if self.sparse else 40)

    def inward(self, V: Array, predictors: int = 1) -> tuple[Array, Array]:
        """A block's bias and slopes for coefficients (predictors × p, k), by predictor."""
        if predictors > 1:
            V = V.reshape(predictors, self.p, -1).transpose(1, 0, 2)
        V = np.ascontiguousarray(V).reshape(self.p, -1)
        if not self.intercept:
            return np.zeros(V.shape[1]), V
        return V[0] if self.shift is None else V[0] - self.shift @ V[1:], V[1:]

    def outward(self, sums: Array, predictors: int = 1) -> Array:
        """The transpose of `inward`, on sums (d + 1, predictors × k), which it overwrites."""
        if not self.intercept:
            sums = sums[1:]
        elif self.shift is not None:
            krylov.add_outer(frozen(self.shift), -sums[0], sums[1:])
        if predictors > 1:
            sums = sums.reshape(self.p, predictors, -1).transpose(1, 0, 2)
        return sums.reshape(predictors * self.p, -1)

    def outward_gram(self, gram: Array) -> Array:
        """Z's Gram matrix from the blocks', which it overwrites."""
        if not self.intercept:
            return np.ascontiguousarray(gram[1:, 1:])
        if self.shift is not None:
            linalg.recentre(gram, frozen(self.shift))
        return gram

    def map(self, compute: Callable[..., Array], shape: tuple[int, ...], *vectors: Any) -> PerRow:
        """Per-row values ``compute(*vectors)``, without reading ``X``."""
        work = Pass(lambda _, __, *parts: compute(*parts), per_row=shape, reads=False)
        return self.scan(work, *vectors)[1]

    def each(self, compute: Callable[..., T], *vectors: Any) -> list[T]:
        """``compute(*vectors)`` for each block in turn, without reading ``X``."""

        def step(results: list[T], _: None, *parts: Array) -> None:
            results.append(compute(*parts))

        return self.scan(Pass(step, list, reads=False), *vectors)[0]

    def sum(self, compute: Callable[..., Any], *vectors: Any) -> Any:
        """The total of `each`."""
        total, *others = self.each(compute, *vectors) or [0.0]
        for other in others:
            total = total + other
        return total

    def max(self, compute: Callable[..., Array], *vectors: Any) -> Array:
        """The largest of ``compute(*vectors)`` over rows (last axis), without reading ``X``."""
        return np.max(self.each(lambda *parts: compute(*parts).max(axis=-1), *vectors), 0)

    def times(self, V: Array, predictors: int = 1) -> PerRow:
        """Z times coefficients, of shape (n, predictors × k)."""
        bias, slopes = self.inward(V, predictors)
        k = len(bias)
        work = Pass(
            lambda _, block: block.times(bias, slopes),
            per_row=(k,),
            cost=1 + k / 8,
            least_rows=min(k, 64),
            extra=k,
        )
        return self.scan(work)[1]

    def transposed_times(self, factors: PerRow, predictors: int = 1) -> Array:
        """Zᵀ times per-row ``factors`` (n, predictors × k), of shape (predictors × p, k)."""
        shape = self.d + 1, factors.shape[1]
        work = Pass(
            lambda total, block, part: block.add_transposed(part, total),
            lambda: np.zeros(shape),
            cost=1 + shape[1] / 8,
            total_size=shape[0] * shape[1],
            least_rows=min(shape[1], 64),
        )
        return self.outward(self.scan(work, factors)[0], predictors)

    def largest_product(self, vector: Array, predictors: int) -> float:
        """The largest change in any linear predictor that ``vector`` makes."""
        bias, slopes = self.inward(vector, predictors)

        def step(total: Sums, block: Block) -> None:
            products = block.times(bias, slopes)
            total[0].extend((products.max(), -products.min()))

        work = Pass(step, lambda: Sums([[0.0]]), entries=8 * CACHED // predictors)
        return float(np.max(self.scan(work)[0][0]))
