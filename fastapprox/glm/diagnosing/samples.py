"""Choices of rows, for `Rows.on_sample`. Each gives the rows, and how many each stands for."""

from typing import Any

import numpy as np

from fastapprox._types import Array


def one_in_each_run(stride: int, first: int, y: Array, *_: Any) -> tuple[Array, Array]:
    """One row from each run of ``stride``, at random, since data may be sorted or have a period."""
    chosen = np.arange(0, len(y), stride)
    chosen += np.random.default_rng(first).integers(stride, size=len(chosen))
    chosen = chosen[chosen < len(y)]
    return chosen, np.full(len(chosen), float(stride))


def marked(first: int, *vectors: Any) -> tuple[Array, Array]:
    """The rows at which the last vector is not zero."""
    chosen = np.flatnonzero(vectors[-1] != 0)  # booleans are the faster to search
    return chosen, np.ones(len(chosen))


def marked_and_one_in_each_run(stride: int, first: int, *vectors: Any) -> tuple[Array, Array]:
    """The `marked` rows, and a sample of the others."""
    sure, ones = marked(first, *vectors)
    drawn, factors = one_in_each_run(stride, first, *vectors)
    others = vectors[-1][drawn] == 0
    return np.append(sure, drawn[others]), np.append(ones, factors[others])
