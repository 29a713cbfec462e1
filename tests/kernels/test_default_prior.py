"""The default prior's test for narrow directions, against an eigendecomposition."""

import numpy as np
import pytest

from fastapprox.kernels.default_prior import eigenvalues_exceed
from fastapprox.kernels.runtime.jit import frozen


@pytest.mark.parametrize("d", [2, 9, 40])
@pytest.mark.parametrize("centre", [True, False])
def test_it_brackets_the_least_eigenvalue_of_the_columns_that_vary(d, centre):
    rng = np.random.default_rng(d)
    X = rng.standard_normal((301, d)) @ rng.standard_normal((d, d)) + 3
    weights = rng.uniform(0.5, 2, len(X))
    Z = X - np.average(X, 0, weights) if centre else X
    Z = Z / np.sqrt(weights @ Z**2)
    least = np.linalg.eigvalsh(Z.T * weights @ Z)[0]

    constant = np.full((len(X), 1), 0.1 if centre else 0.0)
    given = frozen(np.hstack([constant, X])), frozen(weights), centre
    assert eigenvalues_exceed(*given, 0.99 * least)
    assert not eigenvalues_exceed(*given, 1.01 * least)
