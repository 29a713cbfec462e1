"""Products with the design whose entries are squared, as independent coefficients call for.

A sparse block leaves its ``shift`` unsubtracted, so (x - shift)² is expanded.
"""

from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Rows
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.sparse import shift_squares


def squares_times(rows: Rows, V: Array) -> Callable[..., Array]:
    """From a block of ``rows`` to its squared design times ``V`` (p, k), which is not negative.

    A caller that has the block's `squared` already may pass that too.
    """
    V = np.ascontiguousarray(V)
    bias = V[0] if rows.intercept else np.zeros(V.shape[1])
    slopes = V[rows.intercept :]
    if rows.shift is None:
        return lambda block, squared=None: (squared or block.squared()).times(bias, slopes)
    constant = rows.shift**2 @ slopes
    crossed = -2 * rows.shift[:, None] * slopes

    def multiply(block: Block, squared: Block | None = None) -> Array:
        products = (squared or block.squared()).times(bias, slopes)
        products += block.times(constant, crossed)
        return np.maximum(products, 0, out=products)

    return multiply


def add_transposed_squares(
    block: Block, squared: Block, shifted: bool, factors: Array, sums: Array
) -> None:
    """Add one block's part to ``sums`` (2, d + 1, k), which `transposed_squares` completes."""
    squared.add_transposed(factors, sums[0])
    if shifted:
        block.add_transposed(factors, sums[1])


def transposed_squares(rows: Rows, sums: Array) -> Array:
    """The squared design's transpose times factors that are not negative, of shape (p, k)."""
    squares, plain = sums
    if rows.shift is not None:
        shift_squares(frozen(rows.shift), plain, squares)
    return np.maximum(squares[not rows.intercept :], 0)
