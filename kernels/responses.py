"""Summaries of a vector with a value for each row, each in place of several passes by NumPy."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel


@kernel
def extremes(values: Array) -> tuple[float, float, bool]:
    """The least and the greatest value, which are NaN if any is; and whether all are whole."""
    low = math.inf
    high = -math.inf
    whole = True
    for i in range(values.size):
        value = values[i]
        if value != value:
            return value, value, False
        low = value if value < low else low
        high = value if value > high else high
        whole &= value == np.floor(value)
    return low, high, whole


@kernel
def second_of_two(values: Array) -> int:
    """Where the second value first occurs, if there are just two and neither is NaN; else 0."""
    first = values[0]
    place = 0
    while values[place] == first and place < values.size - 1:
        place += 1
    second = values[place]
    only_two = second != first
    for i in range(values.size):  # with no branch, which random labels would defeat
        only_two &= (values[i] == first) | (values[i] == second)
    return place if only_two else 0


@kernel
def moments(y: Array, weights: Array, offset: Array, about: float) -> tuple[float, float]:
    """The weighted sums of y - offset - about, and of its square. An empty array is absent."""
    first = 0.0
    second = 0.0
    for i in range(y.size):
        gap = y[i] - offset[i] - about if offset.size else y[i] - about
        weighted = weights[i] * gap if weights.size else gap
        first += weighted
        second += weighted * gap
    return first, second
