"""SciPy's optimisers, on a logistic loss and derivatives written by hand."""

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import ThreadpoolController

from bench.harness import Solver
from bench.peers import numpy_steps as steps


def without_spinning(run):
    """For solvers built on L-BFGS-B: keep SciPy's own copy of BLAS to one thread.

    Otherwise its idle threads take the cores from NumPy's copy, which does the real work.
    """
    libraries = ThreadpoolController().select(user_api="blas")
    paths = [entry["filepath"] for entry in libraries.info()]
    own = libraries.select(filepath=[path for path in paths if "scipy.libs" in path])

    def limited(tol):
        with own.limit(limits=1):
            return run(tol)

    return limited


def loss_and_gradient(problem, w):
    """One exponential serves both, which is about twice as fast as logaddexp and expit."""
    eta, y = steps.predictor(problem.X, w), problem.y
    small = np.exp(-np.abs(eta))
    loss = np.maximum(eta, 0).sum() + np.log1p(small).sum() - y @ eta + w[1:] @ w[1:] / 2
    gradient = steps.pull_back(problem.X, np.copysign(1 / (1 + small) - 0.5, eta) + (0.5 - y))
    gradient[1:] += w[1:]
    return loss, gradient


def solvers(problem):
    n, d = problem.X.shape

    def objective(w):
        loss, gradient = loss_and_gradient(problem, w)
        return loss / n, gradient / n

    def lbfgs(tol):
        options = {"gtol": tol, "ftol": 0, "maxiter": 10_000}
        return minimize(objective, np.zeros(d + 1), jac=True, method="L-BFGS-B", options=options).x

    def trust_exact(tol):
        return minimize(
            objective,
            np.zeros(d + 1),
            jac=True,
            hess=lambda w: steps.hessian(problem, w) / n,
            method="trust-exact",
            options={"gtol": tol, "initial_trust_radius": 10.0},
        ).x

    found = [Solver("SciPy L-BFGS-B", without_spinning(lbfgs))]
    return [*found, Solver("SciPy trust-exact", trust_exact)] if problem.hessian_fits else found


def hessian_operators(X, weights, squares=None):
    """The Hessian as an operator, and the inverse of its diagonal."""

    def product(v):
        result = steps.pull_back(X, weights * steps.predictor(X, v))
        result[1:] += v[1:]
        return result

    if squares is None:
        squares = X**2 if isinstance(X, np.ndarray) else X.power(2)
    diagonal = steps.pull_back(squares, weights)
    diagonal[1:] += 1
    shape = (len(diagonal),) * 2
    preconditioner = LinearOperator(shape, lambda v: v / diagonal, dtype=float)
    return LinearOperator(shape, product, dtype=float), preconditioner


def newton_cg(problem):
    """Yield the iterates of inexact Newton with a diagonal preconditioner, for binary features."""
    w = np.zeros(problem.X.shape[1] + 1)
    loss, gradient = loss_and_gradient(problem, w)
    while True:
        weights = steps.moments(problem, w)[1]
        H, preconditioner = hessian_operators(problem.X, weights, squares=problem.X)
        step, _ = cg(H, gradient, M=preconditioner, rtol=0.1)
        while (new := loss_and_gradient(problem, w - step))[0] > loss * (1 + 1e-12):
            step /= 2
        w, (loss, gradient) = w - step, new
        yield w
