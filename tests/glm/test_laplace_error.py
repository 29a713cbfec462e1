"""Each way to estimate the error of Laplace's method agrees with the formula, written out."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa
from fastapprox._arguments import lazy_rng
from fastapprox.glm.diagnosing.laplace_error import laplace_error
from fastapprox.inference.settings import Settings
from tests.glm.groups.cases import public
from tests.oracles import simulate


def estimated(model, limit=0.0):
    fit = model._fit("laplace", Settings("auto", 1e-4, None, None, lazy_rng(0)))
    return laplace_error(model._objective, fit, limit).size


def by_formula(model, centre=None):
    """From differences of the whole Hessian."""
    post = fa.laplace(model, tol=1e-4)
    third = sum(
        model.loss_hessian_vector(post.mean + 0.01 * column, column)
        - model.loss_hessian_vector(post.mean - 0.01 * column, column)
        for column in post.scale.T
    )
    shift = post.cov @ third / 0.04
    contrasts = np.eye(model.dim)
    if centre is not None:
        at_means = np.kron(np.eye(model.dim // (len(centre) + 1)), np.r_[1, centre])
        contrasts = np.vstack([contrasts, at_means])
    sizes = abs(contrasts @ shift) / np.linalg.norm(contrasts @ post.scale, axis=1)
    return max(sizes.max(), np.sqrt(shift @ third / 0.04 / model.dim))


STORAGES = {
    "dense": np.asarray,
    "by columns": np.asfortranarray,
    "float32": np.float32,
    "sparse": sparse.csr_array,
    "dask": lambda X: da.from_array(X, (40, -1)),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("family", ["Logistic", "Poisson", "Softmax"])
def test_every_storage_gives_the_formula(family, storage):
    X, y = simulate(family, 101, 3)
    build = getattr(fa, family)
    expected = by_formula(build(X, y), X.mean(0))
    assert_allclose(estimated(build(STORAGES[storage](X), y)), expected, rtol=0.01)


@pytest.mark.parametrize("intercept", [True, False])
def test_weights_and_offsets_count(intercept):
    X, y = simulate("Poisson", 70, 4)
    weights = np.arange(70) % 3
    offset = np.where(weights, np.sin(np.arange(70)), 800.0)  # rows of no weight overflow
    model = fa.Poisson(X, y, weights=weights, offset=offset, intercept=intercept)
    centre = weights @ X / weights.sum() if intercept else None
    assert_allclose(estimated(model), by_formula(model, centre), rtol=0.01)


@pytest.mark.parametrize("storage", ["dense", "by columns", "sparse"])
class TestManyRows:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30_000, 8))
    noise = rng.logistic(size=len(X))

    def test_a_sample_of_rows_gives_the_size(self, storage):
        model = fa.Logistic(STORAGES[storage](self.X), self.noise < self.X[:, 0] - 5)
        assert_allclose(estimated(model, 0.25), by_formula(model, self.X.mean(0)), rtol=0.3)

    def test_a_column_with_few_rows_is_not_missed(self, storage):
        rare = np.arange(len(self.X)) % 2500 == 7
        X = np.column_stack([self.X, rare])
        y = np.where(rare, np.arange(len(X)) == 7, self.noise < X[:, 0])
        model = fa.Logistic(STORAGES[storage](X), y)
        expected = by_formula(model, X.mean(0))
        assert expected > 0.2
        assert_allclose(estimated(model, 0.1), expected, rtol=0.1)


def test_draws_stand_in_for_the_variances_of_long_rows():
    X, y = simulate("Logistic", 2000, 150, signal=2.0)
    model = fa.Logistic(X, y)
    assert_allclose(estimated(model), by_formula(model, X.mean(0)), rtol=0.4)


@pytest.mark.parametrize("seed", range(12))
def test_the_rough_bound_is_above_the_estimate(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, (300, 1 + seed // 2)) * (rng.random((300, 1)) < rng.uniform(0.05, 1))
    y = rng.logistic(size=300) < X[:, 0] * rng.uniform(0, 3) - rng.uniform(0, 3)
    model = fa.Logistic(sparse.csr_array(X), y)
    assert estimated(model, np.inf) > estimated(model)


def test_with_groups_it_is_the_gap_to_ep():
    model = public("cbpp")
    better = fa.ep(model)
    gap = abs(fa.laplace(model).mean - better.mean) / better.sd
    assert_allclose(estimated(model), gap.max(), rtol=0.4)
