"""glum's generalised linear models. It has no multinomial family."""

from functools import partial

import numpy as np
from glum import GeneralizedLinearRegressor

from bench.harness import Solver
from bench.peers.scipy_solvers import without_spinning

FAMILIES = {"Logistic": "binomial", "Poisson": "poisson"}


def _fit(problem, solver, tol):
    model = GeneralizedLinearRegressor(
        family=FAMILIES[problem.family],
        alpha=1 / len(problem.y),
        l1_ratio=0,
        solver=solver,
        gradient_tol=tol,
        max_iter=10_000,
        force_all_finite=False,
    ).fit(problem.X, problem.y)
    return np.r_[model.intercept_, model.coef_]


def solvers(problem):
    if problem.family not in FAMILIES:
        return []
    irls = Solver("glum irls-ls", partial(_fit, problem, "irls-ls"))
    lbfgs = Solver("glum lbfgs", without_spinning(partial(_fit, problem, "lbfgs")))
    return [irls, lbfgs] if problem.hessian_fits else [lbfgs]
