"""From observations to the rows of their logistic factors.

The columns are the cutpoints', then X's. Above cutpoint k lies the probability σ(xᵀw - c_k), so
its row has -1 in column k.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._arguments import check_size, is_sparse
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.inputs import as_rows
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.kernels.families.ordinal import LEAST_GAP
from fastapprox.kernels.linalg import tiles

# A gap's row is scaled so that its η is about this. The loss is then exact down to a twentieth of
# the gap's rough size, and the quadrature resolves it however rare the class is.
GAP_ETA = 20 * LEAST_GAP


def widened(
    matrix: Any,
    means: Array,
    count: int,
    picks: Any = slice(None),
    cuts: Any = None,
    top: Any = None,
) -> Any:
    """Rows ``picks``, less the ``means``, after ``count`` columns with -1 at their ``cuts``.

    ``top`` has rows to put first, in those columns alone.
    """
    from scipy import sparse

    picks, top = np.arange(matrix.shape[0])[picks], np.empty((0, count)) if top is None else top
    n, d = len(picks), matrix.shape[1]
    marks = (np.arange(0),) * 2 if cuts is None else (np.arange(n), cuts)
    if is_sparse(matrix):
        left = sparse.csr_array((-np.ones(len(marks[0])), marks), shape=(n, count))
        shift = sparse.csr_array(np.ones((n, 1))) @ sparse.csr_array(means[None])
        parts = [
            [sparse.csr_array(top), sparse.csr_array((len(top), d))],
            [left, matrix[picks] - shift],
        ]
        return sparse.block_array(parts, format="csr")
    check_size((n, count + d), "An ordinal model's copy of X", "Pass X as a Dask array.")
    whole = np.zeros((len(top) + n, count + d))
    whole[: len(top), :count], out = top, whole[len(top) :]
    out[marks] = -1
    for part in tiles(n, step=1 + 2**16 // (d + 1)):
        np.subtract(matrix[picks[part]], means, out=out[part, count:])
    return whole


@dataclass(frozen=True, eq=False)
class Factors:
    """How observations become rows.

    Attributes
    ----------
    means : ndarray of shape (d,)
        What is subtracted from X.
    weights : ndarray of shape (classes,)
    gaps : ndarray of shape (classes - 2,)
        Roughly, the distance between the cutpoints on each side of each inner class.
    """

    means: Array
    weights: Array
    gaps: Array

    @property
    def count(self) -> int:
        """Number of cutpoints."""
        return len(self.weights) - 1

    def _sides(self, y: Array) -> tuple[Array, Array]:
        """Each row's observation, and 1 if its cutpoint is the one below the class, else 0."""
        return np.divmod(np.flatnonzero(np.column_stack([y < self.count, y > 0])), 2)

    def _size(self, first: int, y: Array, *_: Any) -> int:
        return len(self._sides(y)[0]) + len(self.gaps) * (first == 0)

    def _matrix(self, block: Block, first: int, y: Array) -> Any:
        picks, above = self._sides(y)
        top = np.diff(np.eye(self.count), axis=0) * (GAP_ETA / self.gaps)[:, None]
        cuts = y[picks].astype(np.intp) - above
        return widened(block.matrix(), self.means, self.count, picks, cuts, None if first else top)

    def _vectors(self, _: None, first: int, y: Array, weight: Any, offset: Any) -> Array:
        picks, above = self._sides(y)
        table = np.zeros((len(picks), 3))
        table[:, 0], table[:, 1] = above, 1.0 if weight is None else weight[picks]
        table[:, 2] = 0.0 if offset is None else offset[picks]
        top = np.column_stack([-self.gaps / GAP_ETA, self.weights[1:-1], 0 * self.gaps])
        return table if first else np.vstack([top, table])

    def expand(self, rows: Rows, data: Responses) -> tuple[Rows, Responses]:
        """The rows of the gaps, and then those of the observations, which must not be centred."""
        wide = as_rows(rows.rebuilt(self._matrix, self._size, self.count + rows.d, True, data.y))
        if not wide.in_memory:  # which would else learn these in a pass
            wide.sparse, wide.entries = rows.sparse, wide.n * (1 + rows.entries // rows.n)
        table = rows.rebuilt(self._vectors, self._size, 3, False, *data)
        y, weight = wide.place(table[:, 0]), wide.place(table[:, 1])
        return wide, Responses(y, weight, None if data.offset is None else wide.place(table[:, 2]))
