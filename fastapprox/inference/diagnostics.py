"""How well Markov chains have mixed."""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.chains import diagnose_rows
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run


class Diagnostics(NamedTuple):
    """For each quantity, from split and rank-normalised chains.

    Attributes
    ----------
    ess : ndarray
        The effective sample size of the bulk, which governs the error of a mean.
    spread_ess : ndarray
        That of the distances from the median, which governs the error of an sd.
    rhat : ndarray
        The larger of the two R-hats. Infinite if no chain has moved.
    """

    ess: Array
    spread_ess: Array
    rhat: Array


def diagnose(draws: Array) -> Diagnostics:
    """``draws`` is finite, of shape (quantities, chains, length), with an even length."""
    from scipy.special import ndtri  # which is slow to load

    rows = draws.reshape(len(draws), -1)
    size = draws[0].size
    scores = ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4))
    out = np.empty((len(rows), 4))

    def fill(part: slice) -> None:
        diagnose_rows(
            frozen(rows[part]), rows[part].argsort(), scores, 2 * draws.shape[1], out[part]
        )

    run(fill, tiles(len(rows), step=1 + 2**17 // size))
    return Diagnostics(out[:, 0], out[:, 2], out[:, 1::2].max(1))
