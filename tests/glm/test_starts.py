"""The start from a sample. A poor one would cost only time, so no other test would see it."""

import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.solvers.dense import DenseSolver
from tests.oracles import simulate


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_sample_takes_every_row_with_a_rare_feature(store):
    X, y = simulate("Logistic", 100_000, 3)
    X[:, 2] = np.arange(len(y)) % 10_000 == 77
    model = fa.Logistic(store(X), y)
    objective, post = model._objective, fa.laplace(model)
    start, steering = DenseSolver().first_guess(objective, objective.start())
    assert abs(start[3] - post.mean[3]) < 0.2 * post.sd[3]
    assert steering.factor.variances[3] == pytest.approx(post.sd[3] ** 2, rel=0.1)


def test_compiled_steps_count_towards_max_iter():
    model = fa.Logistic([-2, -1, 1, 2], [0, 0, 1, 1], prior=fa.Normal(0, 1e8))
    with pytest.warns(fa.ConvergenceWarning):
        assert fa.laplace(model, max_iter=20).n_iter == 20
