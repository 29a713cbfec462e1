"""The two shortcuts to a start. A poor one would cost only time, so no other test would see it."""

import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.solvers.compiled import head_start
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.solver import Search
from tests.oracles import simulate


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("family", ["Logistic", "Probit", "Poisson"])
def test_compiled_steps_reach_the_mode(family, intercept):
    X, y = simulate(family, 300, 4)
    prior = fa.Gaussian(np.full(4 + intercept, 0.1), cov=np.eye(4 + intercept) + 0.5)
    options = {"weights": np.arange(300) % 3, "offset": X[:, 0] / 5, "intercept": intercept}
    model = getattr(fa, family)(X, y, prior=prior, **options)
    objective, post = model._objective, fa.laplace(model)
    start = objective.centring.to_user(head_start(objective, objective.baseline(), Search(1e-3)))
    assert np.abs((start - post.mean) / post.sd).max() < 1e-3


def test_a_compiled_step_that_overshoots_is_taken_back():
    objective, far = fa.Logistic(*simulate("Logistic", 300, 4))._objective, np.full(5, 8.0)
    start = head_start(objective, far, Search(1e-3))
    assert objective.evaluate(start).loss <= objective.evaluate(far).loss + 1e-6


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_sample_takes_every_row_with_a_rare_feature(store):
    X, y = simulate("Logistic", 100_000, 3)
    X[:, 2] = np.arange(len(y)) % 10_000 == 77
    model = fa.Logistic(store(X), y)
    objective, post = model._objective, fa.laplace(model)
    start, steering = DenseSolver().first_guess(objective, objective.start(), Search(1e-3))
    assert abs(start[3] - post.mean[3]) < 0.2 * post.sd[3]
    assert steering.factor.variances[3] == pytest.approx(post.sd[3] ** 2, rel=0.1)


def test_compiled_steps_count_towards_max_iter():
    model = fa.Logistic([-2, -1, 1, 2], [0, 0, 1, 1], prior=fa.Normal(0, 1e8))
    with pytest.warns(fa.ConvergenceWarning):
        assert fa.laplace(model, max_iter=20).n_iter == 20
