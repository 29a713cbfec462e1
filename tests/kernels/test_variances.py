import numpy as np
import pytest

from fastapprox.kernels import gram
from fastapprox.kernels.runtime.jit import frozen


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("d", [1, 7, 8, 23, 24, 50])
def test_row_variances(d, intercept, lower):
    rng = np.random.default_rng(d)
    X, centre = rng.normal(size=(131, d)), rng.normal(size=d)
    root = (np.tril if lower else np.triu)(rng.normal(size=(d + intercept,) * 2))
    design = np.c_[np.ones(131), X - centre][:, not intercept :]
    found = gram.variances(frozen(X), frozen(centre), gram.padded_root(root, d), lower)
    np.testing.assert_allclose(found, np.square(design @ root).sum(1))
