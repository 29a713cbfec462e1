"""The precisions of correlated priors, against dense matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastapprox.gaussian.coupled import Coupled
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.factored import Factored, square_matrix


@pytest.mark.parametrize("size", [4, 100])
@pytest.mark.parametrize("predictors", [1, 3])
def test_every_operation_is_that_of_the_dense_precision(size, predictors):
    rng = np.random.default_rng(0)
    W = np.diag(rng.uniform(1, 2, size)) + np.diag(rng.standard_normal(size - 2), 2)
    one = W.T @ W
    whitener = square_matrix(size, *W.nonzero(), W[W.nonzero()])
    prior = Factored(whitener, np.sqrt(np.linalg.inv(one).diagonal()), np.linalg.slogdet(W)[1])
    if predictors > 1:
        prior = Coupled(prior, predictors)
    expected = np.kron(np.linalg.inv(coupling(predictors)), one)

    V = rng.standard_normal((prior.dim, 2))
    assert_allclose(prior.times(V), expected @ V, atol=1e-12)
    assert_allclose(prior.times(V[:, 0]), expected @ V[:, 0], atol=1e-12)
    assert_allclose(prior.log_det, np.linalg.slogdet(expected)[1])
    assert_allclose(prior.variances(), np.linalg.inv(expected).diagonal())
    assert_allclose(prior.precision_diagonal(), expected.diagonal())
    lower = np.zeros_like(expected)
    prior.add_precision(lower)
    assert_allclose(lower, np.tril(expected), atol=1e-12)
    assert_allclose(np.cov(prior.noise(rng, 4000)), expected, atol=0.1 * expected.max())
