"""The error of Laplace's method in a regression, for a small part of the fit's cost.

The mean is near mode - Σ g, where g = ½ Zᵀ (third derivative × row variance) is the gradient of
½ log det P. Exact row variances cost about as much as the fit, so cheaper ways come first, and
the first that settles the matter is the last:

1. a rough bound, from the sds alone;
2. g from a sample of the rows, whose two halves show its noise by their difference;
3. g from all rows. With many columns, their variances are estimated from a few draws.

Under the n x n form all rows are taken at once, in the small problem.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block, read_block
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import CACHED, Pass, Rows, Sums
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form, units
from fastapprox.gaussian.implicit import Implicit
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.diagnosing.level_error import error_with_levels
from fastapprox.glm.diagnosing.samples import marked_and_one_in_each_run, one_in_each_run
from fastapprox.glm.diagnosing.skew import likelihood_of, skew_gradient
from fastapprox.glm.likelihoods.family import Family, Responses
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.mean_field.costs import touched_columns
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import NO_ERROR, MeanError, largest_shift
from fastapprox.inference.model import Fit
from fastapprox.kernels import laplace_error as kernel
from fastapprox.kernels.runtime.jit import frozen

_LEAST_SAMPLE = 2000  # rows, outside the kernel
_MANY_SUSPECTS = 200  # columns
_GROSS = 1.0  # sds, past which no size is reported
_DRAWS = 12
_TINY = 30_000  # entries
_CHEAP = 1e6  # entries that are not worth threads
_MOST_COMPILED = 400  # columns
_COSTLY_FACTOR = 1e9  # multiply-adds


def laplace_error(objective: Regression, fit: Fit, limit: float) -> MeanError:
    """The largest error among the means. Under ``limit`` it may be only a rough bound."""
    if objective.likelihood.family.quadratic:
        return NO_ERROR
    if objective.levels:
        return error_with_levels(objective, fit, limit)
    rows = objective.rows
    likelihood = likelihood_of(objective, fit)
    compiled = _is_compiled(likelihood, fit)
    if compiled and rows.entries <= _TINY:  # the bound would take as long
        return _compiled_error(objective, likelihood, fit, limit) or MeanError(math.inf)
    if _is_wide(objective):
        return _wide_error(likelihood, fit)

    sds = np.sqrt(fit.form.variances())
    bound = _rough_bound(objective, objective.extent * sds)
    if bound < limit:
        return MeanError(bound)
    if compiled and (found := _compiled_error(objective, likelihood, fit, limit)):
        return found
    variances = _variance_pass(likelihood.rows, objective.predictors, fit.form)
    may_sample = not compiled and not fit.form.solves_by_passes  # a sample takes two solves
    if may_sample and (found := _sampled_error(objective, likelihood, fit, variances, limit)):
        return found
    family = likelihood.family
    gradient = skew_gradient(likelihood.rows, family, fit.mean, variances, likelihood.data)
    return _error_from(gradient, objective, fit)


def _is_wide(objective: Regression) -> bool:
    return touched_columns(objective) - objective.rows.intercept > objective.rows.n


def _rough_bound(objective: Regression, reach: Array) -> float:
    """An estimate from above, which needs no pass over the rows.

    A row's third derivative is at most about its curvature τ, so the error in any direction is at
    most ½ √(Σ τ v²), where v is the row's variance. As Σ τ v ≤ dim, like rows give ½ dim / √(Σ τ),
    and the intercept's sd is about 1 / √(Σ τ). Columns that few rows inform add their reach.
    """
    rows = objective.rows
    intercept_sd = reach[:: rows.p].max() if rows.intercept else reach.max()
    return float(objective.dim * intercept_sd + math.sqrt(reach @ reach)) / 2


def _is_compiled(likelihood: Likelihood, fit: Fit) -> bool:
    """Whether the kernel serves: for few dense columns that it can read where they lie."""
    rows = likelihood.rows
    if not isinstance(rows, LocalRows) or rows.sparse or rows.d > min(rows.n, _MOST_COMPILED):
        return False
    if likelihood.data.y.ndim > 1:  # such a family has its own `curvature_slope`
        return False
    in_place = rows.entries <= _TINY or rows.pieces.most_entries == math.inf
    return in_place and isinstance(fit.form, Dense) and likelihood.family.predictors == 1


def _compiled_error(
    objective: Regression, likelihood: Likelihood, fit: Fit, limit: float
) -> MeanError | None:
    """None if it would take so many rows that passes on all threads are faster."""
    rows: Any = likelihood.rows
    form: Any = fit.form
    block = rows.pieces.ready(slice(None))
    size, at = kernel.estimate(
        (block.X, block.centre),
        likelihood.pointwise.handle,
        likelihood.data.arrays,
        (frozen(fit.mean), frozen(np.ascontiguousarray(form.root.T)), not form.lower),
        frozen(objective.extent),
        limit,
        rows.n if rows.entries * rows.d <= 30 * _CHEAP else rows.n // 4,
    )
    if math.isnan(size):
        return None
    if at < rows.p:
        return MeanError(size, at, centred=rows.intercept and at == 0)
    return MeanError(size, 0 if at == rows.p else None)


def _error_from(gradient: Array, objective: Regression, fit: Fit) -> MeanError:
    if not np.isfinite(gradient).all():
        return MeanError(math.inf)
    shift = fit.form.solve_roughly(gradient)
    centring = fit.centring or objective.centring
    if fit.form.solves_by_passes:  # an intercept's sd at the user's origin would take another
        worst = largest_shift(shift, fit.form, Centring())
        worst = worst._replace(centred=worst.position in centring.intercepts(len(shift)))
    else:
        worst = largest_shift(shift, fit.form, centring)
    return _or_typical(worst, shift, gradient, objective.predictors * touched_columns(objective))


def _or_typical(worst: MeanError, shift: Array, gradient: Array, directions: int) -> MeanError:
    """The root mean square error over the directions that the rows inform, if that is larger.

    With wide or collinear data every slope is vague, and the error shows only there.
    """
    typical = math.sqrt(max(float(shift @ gradient), 0.0) / directions)
    return worst if worst.size >= typical else MeanError(typical)


def _wide_error(likelihood: Likelihood, fit: Fit) -> MeanError:
    """The intercept's and the typical one, since all the sds would cost as much as the fit."""
    rows = likelihood.rows
    family = likelihood.family
    form = fit.form
    mean = fit.mean
    intercept = rows.intercept
    if isinstance(form, Subspace):  # the n x n problem has the same error, and reads X only once
        mean = form.basis.project(mean, 1.0 * (form.basis.sd > 0), family.predictors)[:, 0]
        rows = LocalRows(read_block(form.basis.design()[-rows.n :]))  # an update's come last
        form = form.inner
    # A sparse factor's own row variances would need its inverse, as all the sds do.
    estimated = _by_draws if form.growing_cost > _COSTLY_FACTOR else _variance_pass
    variances = estimated(rows, family.predictors, form)
    gradient = skew_gradient(rows, family, mean, variances, likelihood.data)
    if not np.isfinite(gradient).all():
        return MeanError(math.inf)
    first = units(form.dim, np.arange(1))
    shift, covariances = form.solve_roughly(np.column_stack([gradient, first])).T
    worst = MeanError(abs(float(shift[0])) / math.sqrt(covariances[0]), 0, True)
    return _or_typical(
        worst if intercept else NO_ERROR, shift, gradient, rows.n * family.predictors
    )


def _variance_pass(rows: Rows, m: int, form: Form) -> Pass:
    """The form's own row variances, or an estimate from draws where that is much cheaper."""
    # What an exact variance costs for each entry of its row.
    cost = m * min(rows.entries / rows.n, rows.n)
    # An implicit form has draws already. New ones would need solves.
    has_draws = form.row_variance_error > 0
    if has_draws and isinstance(form, Implicit):  # whose control variate would need further passes
        return by_factor(rows, form.estimates.factor, m)
    if form.independent or has_draws or cost < 6 * _DRAWS or rows.work * cost < 10 * _CHEAP:
        return form.variance_pass(rows, m)
    return _by_draws(rows, m, form)


def _by_draws(rows: Rows, m: int, form: Form) -> Pass:
    draws = form.draw(np.random.default_rng(0), _DRAWS)
    return by_factor(rows, draws / math.sqrt(_DRAWS), m)


def _sampled_error(
    objective: Regression, likelihood: Likelihood, fit: Fit, variances: Pass, limit: float
) -> MeanError | None:
    """From a sample of the rows; None if that would not pay, or does not settle the matter."""
    rows = likelihood.rows
    stride = min(rows.n // _LEAST_SAMPLE, kernel.MOST_STRIDE)
    if stride < kernel.LEAST_STRIDE:
        return None
    use = partial(_from_halves, likelihood.family, fit.mean, variances)

    def settled(pick: Callable[..., Any], *marks: PerRow) -> MeanError | None:
        gradient, noise = rows.on_sample(partial(pick, stride), use, *likelihood.data, *marks)
        error = _error_from(gradient, objective, fit)
        noise_size = _error_from(noise, objective, fit).size
        return error if kernel.is_settled(error.size, noise_size, limit) else None

    # A sample would miss a column with few non-zeros, which can be off by half its reach.
    sds = np.sqrt(fit.form.variances().reshape(-1, rows.p).max(0))
    suspects = np.where(objective.extent[: rows.p] * sds > limit / 2, sds, 0.0)
    if not suspects.any():
        return settled(one_in_each_run)
    # Many such columns add up in the intercept, where a sample can show the error to be gross.
    if rows.intercept and np.count_nonzero(suspects) > _MANY_SUSPECTS:
        halves = rows.on_sample(partial(one_in_each_run, stride), use, *likelihood.data)
        shift, noise = abs(fit.form.solve(np.column_stack(halves))[0]) / sds[0]
        if shift > _GROSS and kernel.is_settled(shift, noise, _GROSS):
            return MeanError(float(shift), 0, centred=True)
    # Otherwise it takes every row that one sd of them moves far, unless those are too many.
    bias, slopes = rows.inward(suspects)

    def mark(count: Sums, block: Block) -> Array:
        far = abs(block.times(bias, slopes)[:, 0]) > limit / 2
        count[0] += np.count_nonzero(far)
        return far

    (count,), marks = rows.scan(Pass(mark, lambda: Sums([0]), per_row=(), entries=4 * CACHED))
    if count < rows.n / kernel.LEAST_STRIDE:
        return settled(marked_and_one_in_each_run, marks)
    error = settled(one_in_each_run)
    return error if error and error.size > limit else None


def _from_halves(
    family: Family, theta: Array, variances: Pass, rows: Rows, factors: Array, *vectors: Any
) -> tuple[Array, Array]:
    """g, and its noise: the difference between the even and the odd rows of a sample."""
    data = Responses(*vectors[:3])
    m = family.predictors
    eta = rows.times(theta, m)
    if m == 1:
        eta = eta[:, 0] if data.offset is None else eta[:, 0] + data.offset
    with np.errstate(all="ignore"):  # a row of no weight may overflow
        terms = family.curvature_slope(eta, rows.scan(variances)[1], data) * factors[:, None] / 2
    signs = np.where(np.arange(rows.n) % 2, 1.0, -1.0)
    signs[factors == 1] = 0  # a row that is always taken adds no noise
    gradient = rows.transposed_times(terms, m)
    noise = rows.transposed_times(terms * signs[:, None], m)
    return gradient[:, 0], noise[:, 0]
