"""scikit-learn's linear models, with their checks for NaN turned off."""

from functools import partial

import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from bench.harness import Solver
from bench.peers.scipy_solvers import without_spinning


def _fit(problem, solver, tol):
    options = {"solver": solver, "tol": tol, "max_iter": 10_000}
    if problem.family == "Poisson":
        model = PoissonRegressor(alpha=1 / len(problem.y), **options)
    else:
        # Classes with variance 1/2 each have contrasts with variance 1: our Softmax prior.
        model = LogisticRegression(C=0.5 if problem.family == "Softmax" else 1.0, **options)
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        model.fit(problem.X, problem.y)
    w = np.column_stack([np.atleast_1d(model.intercept_), np.atleast_2d(model.coef_)])
    return (w[1:] - w[0] if problem.family == "Softmax" else w).ravel()


def solvers(problem):
    def solver(name, wrap=lambda run: run):
        return Solver(f"scikit-learn {name}", wrap(partial(_fit, problem, name)))

    found = [solver("lbfgs", without_spinning)]
    if problem.family != "Poisson":
        found.append(solver("newton-cg"))
    if problem.hessian_fits:
        # It is the likely winner with few entries in a row, and slow with many.
        few = problem.X.size <= 200 * len(problem.y)
        found.insert(0 if few else len(found), solver("newton-cholesky"))
    return found
