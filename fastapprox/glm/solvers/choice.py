"""The choice of a solver by its predicted cost, and what each form refuses."""

from fastapprox._arguments import check_square_size
from fastapprox._errors import FitError, warn
from fastapprox.design.pattern import PAIR_COST, core_cost
from fastapprox.gaussian.sparse import pattern_of
from fastapprox.glm.fitting.vi import is_sampled
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.matrix_free import DiagonalSolver, ImplicitSolver
from fastapprox.glm.solvers.solver import Solver
from fastapprox.glm.solvers.sparse import SparseSolver
from fastapprox.glm.solvers.subspace import SubspaceSolver, rows_spanned
from fastapprox.inference.settings import AUTO_FULL, Settings

# Costs are those of one factorisation, in the multiply-adds of BLAS.
_SPARSE_OVERHEAD = 3e6  # Python's share
_SEARCH_OVERHEAD = 2e7  # and that in finding the pattern
_IMPLICIT_COST = 1e4  # of a whole implicit fit, for each entry of a gradient pass
_KEEPING_ROWS = 2.5e9  # the n x n form's handicap
_SLOW_UPDATE = 2e10


def sparse_solver(objective: Regression, budget: float) -> SparseSolver | None:
    """The sparse solver, if it costs no more than this."""
    rows = objective.rows
    m = objective.predictors
    fixed = _SPARSE_OVERHEAD + (0 if objective.hyperparameters else _SEARCH_OVERHEAD)
    # A dense matrix needs no look-ups, so with few columns and many rows it is the faster.
    if not rows.sparse or budget <= fixed + PAIR_COST * m**2 * rows.entries**2 / (2 * rows.n):
        return None
    pattern = pattern_of(rows, objective.prior.precision, budget)
    if pattern is None or pattern.cost > budget:
        return None
    return SparseSolver(pattern)


def _warn_of_growth(objective: Regression, cost: float) -> None:
    """In a chain of updates on sparse rows, say so at the one that first is slow."""
    source = objective.prior.source
    if source and objective.rows.sparse and 0 < source._form.growing_cost <= _SLOW_UPDATE < cost:
        warn(
            "Each update ties more of the columns together, so this chain has become slow and will "
            'get slower. With covariance="diagonal" every update costs the same, but the sds are '
            "too small where columns correlate."
        )


def choose_solver(objective: Regression, method: str, settings: Settings) -> Solver:
    """The solver for the form that was asked for; under "auto", the best that can be afforded."""
    rows = objective.rows
    m = objective.predictors
    dim = objective.dim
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
    sampled = method == "vi" and is_sampled(objective, settings)
    classes = method == "vi" and m > 1
    only_full = method == "ep" or sampled or classes or not rows.in_memory
    covariance = settings.covariance

    if covariance in ("auto", "full") and not sampled:
        budget = core_cost(size)
        if covariance == "auto" and size > AUTO_FULL and not (only_full or objective.flat_slopes):
            budget = max(core_cost(AUTO_FULL), _IMPLICIT_COST * m * rows.work)
        # The n x n form has more to do than factor, and keeps rows that an update must carry on.
        if solver := sparse_solver(objective, budget + wide * _KEEPING_ROWS):
            _warn_of_growth(objective, solver.pattern.cost)
            return solver
        _warn_of_growth(objective, budget if wide or size > AUTO_FULL else 0)

    if covariance == "auto":
        covariance = "full" if size <= AUTO_FULL else "implicit"
    instead = 'covariance="diagonal"' + ("" if method != "ep" else " with fa.vi")
    if covariance == "implicit" and only_full:
        who = "fa.ep" if method == "ep" else "Monte Carlo VI" if sampled else "A Dask X"
        who = "VI with over two classes" if classes else who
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
