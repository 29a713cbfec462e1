"""The small blocks on the diagonal of a pattern's core: one for the effects of each level.

A matrix with only those blocks is held as a *band*, whose entry (k, j) is that of row j + k in
column j.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array

_LARGEST = 8


class CoreBlocks(NamedTuple):
    """Where they lie, and which entries of a factor fall in them.

    Attributes
    ----------
    blocks, within : ndarray
        For each column of the core, its block and its place in that.
    own, own_bands : ndarray
        The slots of the core's entries that are in a block, and their places in a flat band.
    first, second, pair_bands : ndarray
        Each pair of slots in one sparse column whose rows share a block, and their product's place.
    """

    blocks: Array
    within: Array
    own: Array
    own_bands: Array
    first: Array
    second: Array
    pair_bands: Array

    @classmethod
    def of(cls, eliminated: int, size: int, rows: Array, columns: Array) -> "CoreBlocks":
        """From the places of a pattern's entries. A block is a run of columns, tied in turn."""
        core = size - eliminated
        rows = rows.astype(np.intp) - eliminated
        columns = columns.astype(np.intp) - eliminated
        is_first = np.ones(core, bool)
        is_first[rows[(columns >= 0) & (rows == columns + 1)]] = False
        places = np.arange(core)
        within = (places - np.maximum.accumulate(places * is_first)) % _LARGEST

        def share_block(upper: Array, lower: Array) -> Array:
            return (upper >= 0) & (lower - upper <= within[lower.clip(0)])

        def band(upper: Array, lower: Array) -> Array:
            return (lower - upper) * core + upper

        own = np.flatnonzero(share_block(columns, rows))
        first = second = np.empty(0, np.intp)
        for gap in range(1, within.max() + 1):
            is_sparse_pair = (columns[gap:] == columns[:-gap]) & (columns[gap:] < 0)
            slots = np.flatnonzero(is_sparse_pair & share_block(rows[:-gap], rows[gap:]))
            first = np.append(first, slots)
            second = np.append(second, slots + gap)
        blocks = np.cumsum(within == 0) - 1
        own_bands = band(columns[own], rows[own])
        return cls(blocks, within, own, own_bands, first, second, band(rows[first], rows[second]))

    @property
    def width(self) -> int:
        """That of the largest."""
        return int(self.within.max()) + 1

    def _entries(self) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        """Indices of the blocks' lower triangles: in a band, and in a stack of squares."""
        gaps, rows = np.nonzero(np.arange(self.width)[:, None] <= self.within)
        return (gaps, rows - gaps), (self.blocks[rows], self.within[rows], self.within[rows] - gaps)

    def as_squares(self, band: Array) -> Array:
        """The lower triangles, with ones on the diagonal beyond a smaller block."""
        squares = np.tile(np.eye(self.width), (self.blocks[-1] + 1, 1, 1))
        in_band, in_squares = self._entries()
        squares[in_squares] = band[in_band]
        return squares

    def as_band(self, squares: Array) -> Array:
        """The inverse of `as_squares`."""
        band = np.zeros((self.width, len(self.blocks)))
        in_band, in_squares = self._entries()
        band[in_band] = squares[in_squares]
        return band
