"""No kernel reads outside an array: beside a page that may not be read, it would crash."""

import sys

import pytest

from tests.processes import run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="calls mprotect")

GUARD = """
import ctypes, faulthandler, itertools, mmap, sys
import numpy as np
import fastapprox as fa

faulthandler.enable()
protect = ctypes.CDLL(None).mprotect
protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

def guarded(values, dtype=np.float64):
    "A copy that touches a forbidden page, at the end of it that `side` names."
    page, size = mmap.PAGESIZE, np.size(values) * np.dtype(dtype).itemsize
    room = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    assert not any(protect(whole.ctypes.data + at, page, 0) for at in (0, page + room))
    array = np.ndarray(np.shape(values), dtype, whole, page + (room - size) * (side == "end"))
    array[...] = values
    return array

for name, module in list(sys.modules.items()):
    if name.startswith("fastapprox") and hasattr(module, "aligned_zeros"):
        module.aligned_zeros = lambda shape, dtype=np.float64: guarded(np.zeros(shape), dtype)
rng, done = np.random.default_rng(0), 0
"""

KERNELS = """
from fastapprox.kernels import dense, gram
from fastapprox.kernels.runtime.jit import frozen

for side, n, d in itertools.product(["start", "end"], [1, 7, 128], [1, 3, 7, 8, 16, 23, 24, 40]):
    X, centre, tau = (frozen(guarded(rng.random(shape))) for shape in ((n, d), d, n))
    Z = np.column_stack([np.ones(n), X - centre])
    square, sums, products = (guarded(np.zeros(shape)) for shape in ((d + 1, d + 1), d + 1, n))
    gram.add_gram(X, centre, tau, square, np.float64)
    dense.transpose_times(X, centre, tau, sums)
    dense.times(X, centre, 0.0, centre, products)
    done += np.allclose(square, np.tril(Z.T * tau @ Z)) and np.allclose(sums, tau @ Z)
"""

FITS = """
for side, n, d in itertools.product(["start", "end"], [131, 6001], [1, 7, 8, 23]):
    X, weights, offset = (guarded(rng.random(shape)) for shape in ((n, d), n, n))
    model = fa.Poisson(X, guarded(rng.poisson(2, n)), weights=weights, offset=offset)
    post = fa.vi(model)
    results = fa.elbo(model, post, draws=9, gradient=True).value, post.predict(X, offset=offset)
    done += all(np.isfinite(result).all() for result in results)
"""
REPORT = "print(int(done))"


def test_whole_fits_and_kernels_for_this_processor(tmp_path):
    assert run(GUARD + KERNELS + FITS + REPORT, tmp_path) == 48 + 16


def test_kernels_with_two_lanes_and_no_masked_loads_as_on_arm(tmp_path):
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    assert run(GUARD + KERNELS + REPORT, tmp_path, **target) == 48
