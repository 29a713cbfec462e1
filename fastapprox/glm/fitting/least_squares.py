"""A quadratic loss: its posterior is Gaussian, and its rows tell only through their moments."""

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.linalg.lapack import dpstrf

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import read_block
from fastapprox.design.curvature import Gram
from fastapprox.design.local import LocalRows
from fastapprox.glm.diagnosing import failures
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.likelihoods.family import Responses, response_column
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import Solved, Solver, Warm
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels import linalg

_CANCELLED = 1e-4  # where less of y's variance is left unexplained, residuals are taken afresh


def least_squares(
    objective: Regression, solver: Solver, settings: Settings, warm: Warm | None
) -> Solved:
    """What Laplace, VI and EP all give: one factor, and one step."""
    if not solver.exact:
        return laplace(objective, solver, settings, warm)
    precisions = objective.likelihood.precisions()
    if (inverse := solver.invert(objective, precisions, None, settings.tol)) is None:
        raise failures.singular(objective, objective.prior.mean, None)
    form, factor = inverse
    start = settings.start_or(objective.start)
    # The rounding of each residual moves the mean by up to this many sds.
    y = response_column(objective.likelihood.data.y)
    rounding = 1e-15 * math.sqrt(objective.rows.sum(lambda y, w: (y * y) @ w, y, precisions))
    mode = solver.refine(objective, start, factor, max(settings.tol, rounding))
    settings.report(0.0)
    evidence = objective.log_integral(mode.loss, form)
    return Solved(Fit(mode.theta, form, evidence, mode.converged), Warm(factor))


def _root(products: Array) -> Array:
    """A square matrix A with Aᵀ A = ``products``, which may be singular."""
    scale = np.sqrt(np.where(products.diagonal() > 0, products.diagonal(), 1))
    upper, pivots, rank, _ = dpstrf(products / scale / scale[:, None])
    upper[rank:] = 0
    return np.triu(upper)[:, np.argsort(pivots)] * scale


def root_of_moments(objective: Regression) -> tuple[Array, Array]:
    """A point, and a root of the weighted products of the columns and the residuals there."""
    likelihood = objective.likelihood
    theta = objective.baseline()
    gram = Gram(objective.rows.d, 1)
    loss, gradient, _, sums = likelihood.evaluate(theta, gram=gram)
    products = linalg.mirror(gram.matrix(sums, objective.rows))
    ridged = products + np.diag(np.where(products.diagonal() > 0, 1e-10 * products.diagonal(), 1))
    step = -cho_solve(cho_factor(ridged, check_finite=False), gradient, check_finite=False)
    if loss + gradient @ step / 2 < _CANCELLED * loss:
        loss, gradient, *_ = likelihood.evaluate(theta := theta + step)
    products = np.block([[products, -gradient[:, None]], [-gradient, 2 * loss]])
    return theta, _root(products) / math.sqrt(likelihood.family.loss_scale)


def rows_with_moments(
    root: Array, total: float, intercept: bool
) -> tuple[LocalRows, Array, PerRow]:
    """Rows of this ``total`` weight, their table with the last column of ``root``, and weights."""
    count = len(root)
    table = root * math.sqrt(count / total)
    if intercept:  # a reflection keeps the products, and makes the first column all ones
        sign = -math.copysign(1, table[:, 0].sum())
        normal = table[:, 0] - sign
        table = sign * (table - np.outer(normal, normal @ table * (2 / (normal @ normal))))
        table[:, 0] = 1
    rows = LocalRows(read_block(np.ascontiguousarray(table[:, intercept:-1])), intercept)
    return rows, table, rows.place(np.full(count, total / count))


def is_worth_condensing(objective: Regression) -> bool:
    """Whether the loss is quadratic, and its moments are far less work than its rows."""
    rows = objective.rows
    count = rows.p + 1
    if not objective.likelihood.family.quadratic or 4 * count**2 > rows.entries:
        return False
    return count**3 <= 10 * rows.work * rows.gram_cost


def condensed(objective: Regression) -> Regression:
    """The same objective on a few rows that have the data's moments, where that saves work.

    Every value of the hyperparameters then costs no pass over the data.
    """
    if not is_worth_condensing(objective):
        return objective
    likelihood = objective.likelihood
    theta, table = root_of_moments(objective)
    few, table, frequencies = rows_with_moments(table, likelihood.total, objective.rows.intercept)
    y = table[:, :-1] @ theta + table[:, -1]
    if likelihood.data.y.ndim == 2:  # the rows have known sds, and the few get their average
        y = np.column_stack([y, np.full(len(y), likelihood.family.loss_scale**-0.5)])
    data = Responses(few.place(y), frequencies)
    likelihood = replace(likelihood, rows=few, data=data, frequencies=frequencies)
    return replace(objective, likelihood=likelihood, density=None)
