"""Held coefficients: every solver conditions on them exactly."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian.sparse import pattern_of
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.matrix_free import ImplicitSolver
from fastapprox.glm.solvers.sparse import SparseSolver
from fastapprox.glm.solvers.subspace import SubspaceSolver
from fastapprox.inference.settings import Settings
from tests.glm.groups.cases import simulated


def problem(solver, classes, held):
    """Sparse columns, some of them empty, with the first ``held`` coefficients given."""
    rng = np.random.default_rng(0)
    n, d = {"subspace": (20, 50), "implicit": (60, 305)}.get(solver, (150, 40))
    X = rng.normal(1, 1, (n, d)) * (rng.random((n, d)) < 3 / d)
    X[:, [2, -1]] = 0
    family = fa.Logistic if classes == 2 else fa.Softmax
    model = family(sparse.csr_array(X), rng.integers(classes, size=n), prior=fa.Normal(0, 0.8))
    objective = model._objective
    positions = (np.arange(held)[:, None] + np.arange(0, objective.dim, d + 1)).ravel()
    return objective, positions, rng.normal(0, 0.5, objective.dim)


@pytest.mark.parametrize(
    ("solver", "classes"), [*product(["dense", "sparse", "subspace"], [2, 3]), ("implicit", 2)]
)
@pytest.mark.parametrize("centred", [True, False])
def test_the_mode_and_covariance_are_conditional(solver, classes, centred):
    objective, held, start = problem(solver, classes, 12)
    if not centred:  # as group effects are
        centre = objective.centring.centre * (np.arange(objective.rows.d) < 11)
        rows = objective.rows.centred(True, centre, np.zeros(len(centre), bool))
        likelihood = replace(objective.likelihood, rows=rows)
        centring = replace(objective.centring, centre=centre)
        objective = replace(objective, likelihood=likelihood, centring=centring)
    chosen = {
        "dense": DenseSolver(),
        "sparse": SparseSolver(pattern_of(objective.rows, objective.prior.precision)),
        "subspace": SubspaceSolver(),
        "implicit": ImplicitSolver(0),
    }[solver]
    holding = replace(objective, prior=objective.prior.holding(held))
    settings = Settings("auto", 1e-7, None, start, np.random.default_rng(0))
    fit = chosen.run(laplace, holding, settings, None).fit

    free = np.setdiff1d(np.arange(objective.dim), held)
    block = objective.hessian(fit.mean)[np.ix_(free, free)]
    covariance = np.zeros((objective.dim, objective.dim))
    covariance[np.ix_(free, free)] = np.linalg.inv(block)
    gradient = objective.evaluate(fit.mean).gradient
    assert_allclose(fit.mean[held], start[held], atol=1e-12)
    assert abs(gradient[free]).max() < 1e-5 < 0.1 < abs(gradient[held]).max()
    assert_allclose(fit.form.solve(start), covariance @ start, atol=2e-4)

    error = 0.15 if solver == "implicit" else 1e-5
    assert_allclose(fit.form.variances(), covariance.diagonal(), error, 1e-12)
    Z = objective.rows.times(np.eye(objective.dim), classes - 1).reshape(
        -1, classes - 1, len(start)
    )
    found = fit.form.row_variances(objective.rows, classes - 1).reshape(len(Z), classes - 1, -1)
    assert_allclose(found, Z @ covariance @ Z.mT, 3 * error, error)
    if solver != "subspace" or classes == 2:  # or else it is off by a constant
        assert fit.form.log_det == pytest.approx(np.linalg.slogdet(block)[1], abs=10 * error)


def test_the_evidence_under_known_group_sds_integrates_over_the_fixed_effects():
    data = simulated(30, 12, 0.5, intercept=1.0)
    prior = fa.laplace(fa.Poisson.from_formula("k ~ x + (1 | g)", data)).prior
    model = fa.Poisson.from_formula("k ~ x + (1 | g)", data, prior=prior)
    assert fa.laplace(model).log_evidence == pytest.approx(fa.ep(model).log_evidence, abs=0.1)
