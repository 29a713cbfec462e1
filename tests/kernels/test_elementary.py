import mpmath
import numba
import numpy as np
import pytest

from fastapprox.kernels import elementary
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import LANES, load, pointer, sqrt, store

RNG = np.random.default_rng(0)
TINY = np.geomspace(1e-300, 0.4, 200)


@pytest.fixture(scope="module")
def apply():
    exp, log, log1p = elementary.exp, elementary.log, elementary.log1p
    rough_exp = elementary.rough_exp
    quartic = elementary.polynomial([1.0, -2.0, 3.0, -4.0, 5.0])

    @helper
    def put(out, which, i, value):
        store(pointer(out, which * out.shape[1]), i, out.shape[1] - i, value)

    @numba.njit
    def each(x):
        out = np.empty((6, x.size))
        for i in range(0, x.size, LANES):
            value = load(pointer(x, 0), i, x.size - i)
            put(out, 0, i, exp(value))
            put(out, 1, i, log(value))
            put(out, 2, i, log1p(value))
            put(out, 3, i, sqrt(value))
            put(out, 4, i, quartic(value))
            put(out, 5, i, rough_exp(value))
        return out

    names = ["exp", "log", "log1p", "sqrt", "quartic", "rough_exp"]
    return lambda name, x: each(np.array(x, float))[names.index(name)]


def around(points):
    return np.concatenate([np.nextafter(points, -np.inf), points, np.nextafter(points, np.inf)])


POINTS = {
    # Each function's range, the places where its reduction switches, and its zero or one.
    "exp": [RNG.uniform(-707, 709.7, 1000), around(np.arange(-9.5, 9) * np.log(2)), TINY, -TINY],
    "log": [np.exp(RNG.uniform(-708, 709, 1000)), around(2.0 ** np.arange(-3, 3, 0.5)), 1 + TINY],
    "log1p": [np.linspace(-0.5, 1, 1001), around(np.sqrt([0.5, 2]) - 1), TINY, -TINY],
    "sqrt": [TINY, 1 / TINY],
}


@pytest.mark.parametrize("name", POINTS)
def test_within_a_few_units_in_the_last_place(apply, name):
    x = np.concatenate(POINTS[name])
    with mpmath.workdps(40):
        exact = np.array([float(getattr(mpmath, name)(value)) for value in x.tolist()])
    assert np.max(np.abs(apply(name, x) - exact) / np.spacing(np.abs(exact))) <= 3


def test_the_ends_of_exp(apply):
    x = [-np.inf, -1e300, -1e18, -745, -707.1, 0, 709.79, 710.1, 1e18, 1e300, np.inf, np.nan]
    np.testing.assert_array_equal(apply("exp", x), [0] * 5 + [1] + [np.inf] * 5 + [np.nan])
    np.testing.assert_allclose(apply("exp", [-707, 709.78]), np.exp([-707, 709.78]), 1e-15)


def test_the_rough_exp_has_eight_digits(apply):
    x = np.linspace(-700, 700, 2001)
    np.testing.assert_allclose(apply("rough_exp", x), np.exp(x), 1e-8)


def test_a_polynomial_has_its_lowest_power_first(apply):
    x = np.linspace(-2, 2, 17)
    np.testing.assert_allclose(apply("quartic", x), np.polyval([5, -4, 3, -2, 1], x), 1e-15)
