"""statsmodels' discrete models. They take no prior, so they count only where it hardly matters."""

import numpy as np
from statsmodels.discrete.discrete_model import MNLogit, Poisson

from bench.harness import Solver
from bench.peers.scipy_solvers import without_spinning


def solvers(problem):
    design = np.column_stack([np.ones(len(problem.y)), problem.X])
    family = {"Poisson": Poisson, "Softmax": MNLogit}[problem.family]

    def fit(method, **options):
        model = family(problem.y, design, check_rank=False, hasconst=True)
        result = model.fit(method=method, maxiter=1000, disp=False, skip_hessian=True, **options)
        return result.params.T.ravel()

    return [
        Solver(
            "statsmodels lbfgs", without_spinning(lambda tol: fit("lbfgs", pgtol=tol, factr=10))
        ),
        # Its tolerance is on the last step, which is far longer than the error that remains.
        Solver("statsmodels newton", lambda tol: fit("newton", tol=10 * tol)),
    ]
