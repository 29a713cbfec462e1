"""From the kernels' blocks of a precision to the form that a posterior keeps."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import pattern_from
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.sparse import Sparse
from fastapprox.kernels.engine.factor import Blocks

_MOST_DENSE = 150  # coefficients, up to which a dense factor is the quicker to make and to use


def _dense(blocks: Blocks, leading: Array, core: Array, corner: Array) -> Dense:
    dim = leading.size + len(core)
    matrix = np.zeros((dim, dim))
    matrix[core[:, None], core] = corner
    if q := len(leading):
        matrix[leading[:, None], leading] = blocks.panel[:q]
        matrix[leading, core[:, None, None]] = blocks.panel[q:]
        matrix[core[:, None, None], leading] = blocks.panel[q:]
    return Dense.from_precision(matrix)


def _sparse(
    blocks: Blocks, leading: Array, core: Array, corner: Array, shift: Array | None
) -> Sparse:
    """The leading factor is eliminated, and the whole core is the border."""
    q, levels = leading.shape
    border = np.argsort(core)  # which must begin with the intercept
    # The column of one of a level's effects has an entry for each later effect of that level.
    places = np.arange(q * levels).reshape(q, levels)
    rows = np.concatenate([places[a + 1 :].T.ravel() for a in range(q)])
    below = np.concatenate([blocks.panel[a + 1 : q, a].T.ravel() for a in range(q)])
    starts = np.concatenate([[0], np.arange(q)[::-1].repeat(levels).cumsum()])
    order = np.concatenate([leading.ravel(), core[border]])
    pattern = pattern_from(len(order), order, leading.size, starts, rows)

    across = blocks.panel[q + border].reshape(-1, leading.size)
    corner = corner[border][:, border]
    if shift is not None:  # the form is held for the columns before that is subtracted
        means = np.concatenate([[0.0], shift])[core[border]]
        across += means[:, None] * across[0]
        corner += means[:, None] * corner[0]
        corner += corner[:, :1] * means
    diagonal = blocks.panel[range(q), range(q)].reshape(1, -1)
    panel = np.concatenate([diagonal, across]).T
    values = np.concatenate([below, panel.ravel(), np.tril(corner).ravel()])
    return Sparse(pattern, values, np.zeros((len(order), 0)), np.zeros(0), shift)


def form_of(blocks: Blocks, leading: Array, core: Array, shift: Array | None) -> Form:
    """The inverse of these blocks. See `Structure` for the positions, and `Rows` for the shift."""
    corner = blocks.core + blocks.core.T
    np.fill_diagonal(corner, blocks.core.diagonal())
    if leading.size + len(core) > max(_MOST_DENSE, 2 * len(core)):
        return _sparse(blocks, leading, core, corner, shift)
    return _dense(blocks, leading, core, corner)
