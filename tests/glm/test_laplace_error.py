"""Each way to estimate the error of Laplace's method agrees with the formula, written out."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

import fastapprox as fa
from fastapprox._arguments import lazy_rng
from fastapprox.glm.diagnosing import level_error
from fastapprox.glm.diagnosing.laplace_error import laplace_error
from fastapprox.glm.diagnosing.level_error import integral_error
from fastapprox.inference.settings import Settings
from tests.glm.groups.cases import public, simulated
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


@pytest.mark.filterwarnings("ignore:Laplace.s approximation is biased")
def test_many_rare_columns_show_a_gross_error_in_the_intercept():
    rng = np.random.default_rng(0)
    X = sparse.csr_array((np.ones(40_000), (np.arange(40_000), rng.integers(800, size=40_000))))
    model = fa.Logistic(X, rng.logistic(size=40_000) < -2.5, prior=fa.Normal(0, 2))
    fit = model._fit("laplace", Settings("auto", 1e-4, None, None, lazy_rng(0)))
    error = laplace_error(model._objective, fit, 0.5)
    mode, better = fa.laplace(model), fa.ep(model)
    at_means = np.append(1, X.mean(0))
    gap = at_means @ (mode.mean - better.mean) / np.sqrt(at_means @ mode.cov @ at_means)
    assert (error.position, error.centred) == (0, True)
    assert error.size == pytest.approx(abs(gap), rel=0.25)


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


@pytest.mark.parametrize("family", ["Logistic", "Softmax"])
def test_wide_data_give_the_intercept_s_and_the_typical_error(family):
    X, y = simulate(family, 12, 25)
    model = getattr(fa, family)(X - X.mean(0), y, prior=fa.Normal(0, 1))
    post = fa.laplace(model, tol=1e-4)
    third = sum(
        model.loss_hessian_vector(post.mean + 0.001 * column, column)
        - model.loss_hessian_vector(post.mean - 0.001 * column, column)
        for column in post.scale.T
    )
    gradient = third / 0.004
    shift = post.cov @ gradient
    typical = np.sqrt(shift @ gradient / (12 * model.dim / 26))
    assert_allclose(estimated(model), max(abs(shift[0]) / post.sd[0], typical), rtol=0.01)


def exact_maximum(data, response, start):
    """The intercept, the slope and the log sd by a fine grid for each level, and their errors."""
    grid = np.linspace(-6, 6, 61)
    x, y = data.x.to_numpy()[:, None], data[response].to_numpy()[:, None]

    def loss(point):
        eta = point[0] + point[1] * x + np.exp(point[2]) * grid
        rows = y * eta - (np.logaddexp(0, eta) if response == "y" else np.exp(eta))
        levels = rows.reshape(data.g.nunique(), -1, len(grid)).sum(1)
        return -special.logsumexp(levels - grid**2 / 2, axis=1).sum()

    found = optimize.minimize(loss, start).x
    hessian = optimize.approx_fprime(found, lambda at: optimize.approx_fprime(at, loss, 1e-4), 1e-3)
    return found, np.sqrt(np.linalg.inv(hessian).diagonal())


def of_integral(model, method):
    fit = model._fit(method, Settings("auto", 1e-3, None, None, lazy_rng(0)))
    return integral_error(model._objective, model._objective.likelihood, fit, method, 0.0)


@pytest.mark.filterwarnings("ignore:.*is biased")
@pytest.mark.parametrize(
    ("method", "response", "levels", "size", "sd"),
    [
        ("laplace", "y", 100, 5, 1.0),
        ("laplace", "y", 300, 3, 2.0),
        ("laplace", "k", 300, 1, 1.0),
        ("vi", "y", 300, 3, 2.5),
    ],
)
def test_the_error_of_the_integral_is_the_gap_to_quadrature(method, response, levels, size, sd):
    data = simulated(levels, size, sd)
    family = fa.Logistic if response == "y" else fa.Poisson
    model = family.from_formula(f"{response} ~ x + (1 | g)", data, prior=fa.Flat())
    post = getattr(fa, method)(model)
    estimates = np.append(post.mean[:2], np.log(post.hyper.mode))
    exact, errors = exact_maximum(data, response, estimates)
    assert_allclose(of_integral(model, method), max(abs(estimates - exact) / errors), rtol=0.3)


def test_a_sample_of_levels_gives_its_size_in_memory_and_on_dask(monkeypatch):
    data = simulated(600, 3, 1.5)
    model = fa.Logistic.from_formula("y ~ x + (1 | g)", data, prior=fa.Flat())
    fit = model._fit("laplace", Settings("auto", 1e-3, None, None, lazy_rng(0)))
    whole = of_integral(model, "laplace")
    monkeypatch.setattr(level_error, "_SAMPLE", 700)
    assert_allclose(of_integral(model, "laplace"), whole, rtol=0.3)
    lazy = fa.Logistic.from_formula("y ~ x + (1 | g)", dd.from_pandas(data, 2), prior=fa.Flat())
    on_dask = integral_error(lazy._objective, lazy._objective.likelihood, fit, "laplace", 0.0)
    assert_allclose(on_dask, of_integral(model, "laplace"), rtol=1e-6)


def test_the_origin_of_a_random_slope_does_not_change_it():
    data = simulated(150, 6, 1.5)
    first, second = (
        of_integral(fa.Logistic.from_formula("y ~ x + (x | g)", rows), "laplace")
        for rows in (data, data.assign(x=data.x + 30))
    )
    assert first > 0.1
    assert_allclose(first, second, rtol=0.05)


def test_the_implicit_form_finds_it_with_one_rough_solve(monkeypatch):
    rng = np.random.default_rng(0)
    X = sparse.random_array((20_000, 300), density=0.02, rng=rng, data_sampler=rng.normal)
    model = fa.Logistic(X, X @ rng.normal(0, 0.5, 300) - 3 > rng.logistic(size=20_000))
    fit = model._fit("laplace", Settings("implicit", 1e-3, None, None, lazy_rng(0)))
    expected = estimated(model)
    monkeypatch.setattr(type(fit.form), "solve", None)
    assert laplace_error(model._objective, fit, 0.5).size == pytest.approx(expected, rel=0.1)
