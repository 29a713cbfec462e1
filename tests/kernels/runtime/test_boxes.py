import sys
from typing import NamedTuple

import numba
import numpy as np
from numpy.testing import assert_array_equal

from fastapprox.kernels.runtime.boxes import boxed, unboxed
from fastapprox.kernels.runtime.routines import routine


class Inner(NamedTuple):
    values: np.ndarray
    is_open: bool


class Outer(NamedTuple):
    factor: float
    inner: Inner

    @routine
    def scaled(self, position):
        return self.factor * self.inner.values[position]


@routine
def inner_of_a_box_that_is_gone(values):
    return boxed(Outer(0.0, Inner(values, False))).inner


@numba.njit
def use(values):
    outer = boxed(Outer(3.0, Inner(values, True)))
    inner = inner_of_a_box_that_is_gone(values)
    for _ in range(3):  # which would take the memory of a box that had been freed
        outer = boxed(unboxed(outer))
    return outer.scaled(1), outer.inner.is_open, unboxed(inner)


def test_a_box_has_its_tuples_fields_and_methods_and_frees_what_it_held():
    values = np.array([1.0, 2.0])
    references = sys.getrefcount(values)
    scaled, is_open, inner = use(values)
    assert scaled == 6 and is_open and not inner.is_open
    assert_array_equal(inner.values, values)
    del inner
    assert sys.getrefcount(values) == references
