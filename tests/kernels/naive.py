"""Plain formulas, and arrays that show a read or a write past their end."""

import numpy as np
from scipy import special

from fastapprox.families.logistic import LogisticFamily
from fastapprox.families.poisson import PoissonFamily
from fastapprox.families.probit import ProbitFamily
from fastapprox.kernels.runtime.jit import frozen

FAMILIES = {"logistic": LogisticFamily(), "probit": ProbitFamily(), "poisson": PoissonFamily()}
# Around every vector width, and the lengths of the kernels' runs of rows.
WIDTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 25, 33, 49, 100, 300]
HEIGHTS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 17, 127, 128, 129, 255, 256, 257, 515]
_FENCE = 32


def terms(family, eta, y):
    """Loss, slope and curvature, stacked."""
    if family == "poisson":
        rate = np.exp(eta)
        return np.stack([rate - y * eta, rate - y, rate])

    def success(x):
        if family == "logistic":
            return -special.log_expit(x), -special.expit(-x), special.expit(x) * special.expit(-x)
        hazard = np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))
        return -special.log_ndtr(x), -hazard, hazard * (hazard + x)

    (a, b, c), (d, e, f) = success(eta), success(-eta)
    return np.stack([y * a + (1 - y) * d, y * b - (1 - y) * e, y * c + (1 - y) * f])


def given(values, dtype=np.float64):
    """A read-only input between NaNs, which spoil the result if a kernel uses them."""
    return frozen(_fenced(values, dtype, np.nan))


def output(values, dtype=np.float64):
    """A writable array between marks, which `assert_filled` checks."""
    return _fenced(values, dtype, 12345.0)


def _fenced(values, dtype, mark):
    whole = np.full(np.size(values) + 2 * _FENCE + 1, mark, dtype)
    inside = whole[_FENCE + 1 : -_FENCE].reshape(np.shape(values))
    inside[...] = values
    return inside


def assert_filled(out, expected, tol=1e-12):
    """Within ``tol`` of the largest entry, with nothing written on either side."""
    assert (out.base[: _FENCE + 1] == 12345).all() and (out.base[-_FENCE:] == 12345).all()
    scale = max(np.abs(expected).max(initial=0), 1)
    assert out.shape == np.shape(expected)
    np.testing.assert_allclose(out, expected, 0, tol * scale, equal_nan=False)


def csr(X):
    """A sparse kernel's first three arguments."""
    rows, columns = np.nonzero(X)
    starts = np.searchsorted(rows, np.arange(len(X) + 1))
    return frozen(starts), frozen(columns.astype(np.uint32)), given(X[rows, columns])
