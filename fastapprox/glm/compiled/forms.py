"""From the kernels' blocks of a precision to the form that a posterior keeps."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import pattern_from
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.sparse import Sparse
from fastapprox.glm.compiled.structure import Structure
from fastapprox.kernels.engine.arrangement import as_matrix
from fastapprox.kernels.engine.factor import Blocks

_MOST_DENSE = 150  # coefficients, up to which a dense factor is the quicker to make and to use


def _sparse(blocks: Blocks, leading: Array, core: Array, shift: Array | None) -> Sparse:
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
    corner = (blocks.core + np.tril(blocks.core, -1).T)[border][:, border]
    if shift is not None:  # the form is held for the columns before that is subtracted
        means = np.concatenate([[0.0], shift])[core[border]]
        across += means[:, None] * across[0]
        corner += means[:, None] * corner[0]
        corner += corner[:, :1] * means
    diagonal = blocks.panel[range(q), range(q)].reshape(1, -1)
    panel = np.concatenate([diagonal, across]).T
    values = np.concatenate([below, panel.ravel(), np.tril(corner).ravel()])
    return Sparse(pattern, values, np.zeros((len(order), 0)), np.zeros(0), shift)


def form_of(blocks: Blocks, structure: Structure, shift: Array | None) -> Form:
    """The inverse of these blocks. See `Rows` for the shift."""
    if len(structure.order) > max(_MOST_DENSE, 2 * len(blocks.core)):
        return _sparse(blocks, structure.leading, structure.core, shift)
    return Dense.from_precision(as_matrix(*blocks, structure.order))
