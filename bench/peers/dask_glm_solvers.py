"""dask-glm's point estimates, on data persisted with the column of ones that it needs.

Its prior covers the intercept, and its Newton's method has none. With many rows neither matters.
"""

import dask.array as da
from dask_glm import algorithms

from bench.harness import Solver
from bench.peers.scipy_solvers import without_spinning


def solvers(X, y):
    ones = da.ones((len(X), 1), chunks=(X.chunks[0], 1))
    design = da.hstack([ones, X]).rechunk({1: -1}).persist()

    def lbfgs(tol):
        return algorithms.lbfgs(design, y, "l2", max_iter=1000, tol=tol * len(X), normalize=False)

    def newton(tol):
        # Its tolerance is on the last step, which is far longer than the error that remains.
        return algorithms.newton(design, y, tol=10 * tol, normalize=False)

    return [Solver("dask-glm newton", newton), Solver("dask-glm lbfgs", without_spinning(lbfgs))]
