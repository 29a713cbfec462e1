"""The choice of a solver, and what each form refuses."""

from fastapprox._arguments import check_square_size
from fastapprox._errors import FitError
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.matrix_free import DiagonalSolver, ImplicitSolver
from fastapprox.glm.solvers.solver import Solver
from fastapprox.glm.solvers.subspace import SubspaceSolver, rows_spanned
from fastapprox.inference.settings import AUTO_FULL, Settings


def choose_solver(objective: Regression, method: str, settings: Settings) -> Solver:
    """The solver for the form that was asked for; under "auto", the best that can be afforded."""
    rows, m, dim = objective.rows, objective.predictors, objective.dim
    flat = int(objective.prior.flat[: rows.p].sum())
    if flat > rows.n:
        raise FitError(
            f"With {flat:,} coefficients and {rows.n:,} rows the columns are collinear, so a flat "
            "prior leaves them undetermined. Use a proper prior such as the default."
        )
    spanned = None if objective.flat_slopes else rows_spanned(objective)
    # With only a few more columns than rows, the direct way is the cheaper.
    wide = spanned is not None and rows.d > spanned * (1.5 if dim <= AUTO_FULL else 1)
    size = m * spanned if wide and spanned else dim
    sampled = method == "vi" and (m > 1 or settings.draws is not None)
    covariance = settings.covariance
    if covariance == "auto":
        covariance = "full" if size <= AUTO_FULL else "implicit"
    instead = 'covariance="diagonal"' + ("" if method != "ep" else " with fa.vi")
    if covariance == "implicit" and (method == "ep" or sampled or not rows.in_memory):
        who = "fa.ep" if method == "ep" else "Monte Carlo VI" if sampled else "A Dask X"
        why = f", which {size:,} dimensions call for" if settings.covariance == "auto" else ""
        other = "fa.laplace" if rows.in_memory else "an X in memory"
        raise ValueError(
            f'{who} has no implicit form{why}. Use {other}, {instead}, or covariance="full".'
        )
    if objective.flat_slopes:
        check_square_size(dim, "A flat prior", "Use a proper prior such as the default.")
    elif covariance == "full":
        remedy = 'Use covariance="implicit" or "diagonal", with fa.laplace or fa.vi.'
        check_square_size(size, 'covariance="full"', remedy)
    if covariance == "implicit":
        return ImplicitSolver(int(settings.rng.integers(2**62)))
    if covariance == "diagonal":
        return DiagonalSolver()
    return SubspaceSolver() if wide else DenseSolver()
