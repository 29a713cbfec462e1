"""From a regression and a method to a fit: the choice of form, and what each form refuses."""

import math
from dataclasses import replace

from fastapprox._arguments import check_square_size
from fastapprox._errors import FitError
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.implicit import Implicit
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.ep import ep
from fastapprox.glm.evidence import learn
from fastapprox.glm.laplace import Sites, laplace
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solver
from fastapprox.glm.solvers.subspace import fit_wide, rows_spanned
from fastapprox.glm.vi import vi
from fastapprox.inference.settings import AUTO_FULL, Fit, Settings
from fastapprox.kernels.runtime.threads import limit_blas

_METHODS = {"laplace": laplace, "vi": vi, "ep": ep}


def _choose(objective: Regression, method: str, settings: Settings) -> tuple[str, bool]:
    """The covariance form, and whether it goes through the n x n problem."""
    rows, m, dim = objective.rows, objective.predictors, objective.dim
    flat = int(objective.prior.flat[: rows.p].sum())
    if flat > rows.n:
        raise FitError(
            f"With {flat:,} coefficients and {rows.n:,} rows the columns are collinear, so a flat "
            "prior leaves them undetermined. Use a proper prior such as the default."
        )
    flat_slopes = flat > rows.intercept
    spanned = None if flat_slopes else rows_spanned(objective)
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
    if flat_slopes:
        check_square_size(dim, "A flat prior", "Use a proper prior such as the default.")
    elif covariance == "full":
        remedy = 'Use covariance="implicit" or "diagonal", with fa.laplace or fa.vi.'
        check_square_size(size, 'covariance="full"', remedy)
    return covariance, wide and covariance == "full"


def _owned(form: Form) -> Form:
    """The form with its own copy of any rows it holds, which the user may go on to change."""
    if isinstance(form, Subspace):
        return replace(form, basis=replace(form.basis, rows=form.basis.rows.owned()))
    if isinstance(form, Implicit):
        rows, tau = form.operator.curvature.rows, form.operator.curvature.tau
        assert isinstance(rows, LocalRows)
        return replace(
            form, operator=replace(form.operator, curvature=Curvature(rows.owned(), tau))
        )
    return form


def fit(objective: Regression, method: str, settings: Settings) -> Fit:
    """Fit by ``method``, learning the prior if the model asks for that."""
    covariance, wide = _choose(objective, method, settings)
    if objective.rows.work * objective.dim > 1e6:
        limit_blas()
    solver = Solver(
        covariance, int(settings.rng.integers(2**62)) if covariance == "implicit" else 0
    )
    if settings.start is not None:  # From a poor start, Newton's method crawls.
        given, usual = (objective.evaluate(at).loss for at in (settings.start, objective.start()))
        settings = settings if given <= usual else replace(settings, start=None)

    def once(objective: Regression, settings: Settings, warm: Sites | None) -> Fit:
        if warm and wide:  # the small problem's coordinates change with the prior
            warm = warm._replace(factor=None)

        def direct(problem: Regression, settings: Settings) -> Fit:
            return _METHODS[method](problem, solver, settings, warm)

        return fit_wide(objective, settings, direct) if wide else direct(objective, settings)

    if objective.learning is None:
        result = once(objective, settings, None)
    else:
        result = learn(objective, settings, once, method == "laplace")
    error = math.hypot(result.log_evidence_se, objective.prior.precision.log_det_se / 2)
    return replace(result, form=_owned(result.form), log_evidence_se=error, sites=None)
