"""A kernel's routines are its own."""

import numba
import numpy as np

from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine


@routine
def doubled(unused, x):
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = 2 * x[i]
    return out


def test_later_numba_code_is_not_linked_to_a_kernels_copy_of_a_function():
    ours = kernel(lambda a, x: doubled(a, x))
    theirs = numba.njit(lambda a, x: doubled(a, x))
    arguments = np.zeros(1), np.arange(3.0)
    assert ours(*arguments).tolist() == theirs(*arguments).tolist() == [0, 2, 4]
