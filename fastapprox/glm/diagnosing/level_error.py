"""The error of a fit with group effects.

Laplace's method integrates the levels out, and then maximises over the fixed effects. That has
already moved those by the levels' part of g. Three errors remain: the levels' skew given the fixed
effects, the fixed effects' own part of g, and the error of the integral itself.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.form import Form, units
from fastapprox.glm.diagnosing.samples import marked
from fastapprox.glm.diagnosing.skew import likelihood_of, skew_gradient
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import MeanError
from fastapprox.inference.model import Fit
from fastapprox.kernels import level_error as kernel
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen

_MOST_FIXED = 200  # fixed effects whose share of the row variances is worked out
_TINY = 300  # rows, for which a bound would take as long as the estimate
_SAMPLE = 20_000  # rows, in whole levels
_LEAST_LEVELS = 8  # in such a sample


def error_with_levels(objective: Regression, fit: Fit, limit: float) -> MeanError:
    """The largest error among the means of Laplace's fit. Under ``limit`` it may be rough."""
    likelihood = likelihood_of(objective, fit)
    skew = _skew(objective, likelihood, fit, limit)
    integral = integral_error(objective, likelihood, fit, "laplace", max(limit, skew.size))
    return skew if skew.size >= integral else MeanError(integral)


def _skew(objective: Regression, likelihood: Likelihood, fit: Fit, limit: float) -> MeanError:
    """The levels' skew given the fixed effects, plus the fixed effects' own if that may matter."""
    rows = likelihood.rows
    sds = np.sqrt(fit.form.variances())
    if fit.level_skew is None:
        return _largest(_shift_by_passes(objective, likelihood, fit), sds)

    count = rows.p - objective.levels
    if rows.n > _TINY:
        # A row's third derivative is at most about its curvature τ, so the own part is at most
        # ½ √(Σ τ v²), where v is the fixed effects' share of a row's variance. Σ τ v is at most
        # their number, and v about their squared reach.
        levels_alone = _largest(fit.level_skew, sds)
        reach = objective.extent[:count] * sds[:count]
        own_bound = math.sqrt(count * reach.dot(reach)) / 2
        if levels_alone.size > limit or levels_alone.size + own_bound < limit:
            return levels_alone
    if not _is_small(rows):
        return _largest(_shift_by_passes(objective, likelihood, fit), sds)
    explained = _explained(fit.form, np.arange(min(count, _MOST_FIXED)))
    given = likelihood.pointwise.handle, likelihood.data.arrays, _design_of(rows)
    own = kernel.skew_gradient(*given, fit.mean.copy(), explained)
    return _largest(fit.level_skew + fit.form.solve(own), sds)


def _largest(shift: Array, sds: Array) -> MeanError:
    sizes = abs(shift) / sds
    at = int(sizes.argmax())
    return MeanError(float(sizes[at]), at) if math.isfinite(sizes[at]) else MeanError(math.inf)


def _is_small(rows: Rows) -> bool:
    return rows.in_memory and rows.n < _SAMPLE


def _design_of(rows: Rows) -> kernel.Design:
    assert isinstance(rows, LocalRows)
    block = rows.block.parted()
    shift = NOTHING if rows.shift is None else frozen(rows.shift)
    return *block.sparse.arrays, block.dense.X, block.dense_columns, shift, rows.intercept


def _explained(form: Form, fixed: Array) -> Array:
    """E, such that Σ is E Eᵀ plus the covariance given these coefficients."""
    columns = np.ascontiguousarray(form.solve(units(form.dim, fixed)))
    kernel.explain(columns, fixed)
    return columns


def _shift_by_passes(objective: Regression, likelihood: Likelihood, fit: Fit) -> Array:
    """One for the fixed effects' part of g, and another if the fit lacks the levels' skew."""
    rows = likelihood.rows
    m = objective.predictors
    explained = _explained(fit.form, objective.fixed_effects[:_MOST_FIXED])
    gradient = partial(skew_gradient, rows, likelihood.family, fit.mean, data=likelihood.data)
    own = gradient(by_factor(rows, explained, m)) if explained.size else np.zeros(objective.dim)
    if fit.level_skew is not None:
        return fit.level_skew + fit.form.solve(own)
    whole = gradient(fit.form.variance_pass(rows, m))
    return fit.form.solve(whole) - explained @ (explained.T @ (whole - own))


def integral_error(
    objective: Regression, likelihood: Likelihood, fit: Fit, method: str, limit: float
) -> float:
    """In posterior sds, how far a method's integral over the levels moves an sd or a fixed effect.

    See `kernels.level_error`. Many rows are sampled, in whole levels. That leaves out a factor
    whose levels have thousands of rows each. Under ``limit`` the result may be zero.
    """
    if fit.conditional is None or likelihood.family.quadratic or objective.predictors > 1:
        return 0.0
    values, mean, _ = fit.conditional
    rows = likelihood.rows
    stride = 1 + rows.n // _SAMPLE
    largest = 0.0
    for term, own in objective.terms.split(values):
        if not (term.is_group_term and (covariance := term.level_covariance)):
            continue
        positions = term.positions.reshape(-1, covariance.effects)
        if stride > 1 and len(positions) < stride * _LEAST_LEVELS:
            continue
        place = int(positions[0, 0]), len(positions), stride
        root = np.ascontiguousarray(covariance.root(own))
        arguments = place, root, method == "vi", limit
        use = partial(_by_quadrature, likelihood.pointwise, mean, arguments)
        if _is_small(rows):
            error = use(rows, None, *likelihood.data)
        else:
            marks = np.zeros(objective.dim)
            marks[positions[::stride]] = root[:, 0]
            error = rows.on_sample(marked, use, *likelihood.data, rows.times(marks))
        largest = max(largest, error)
    return largest


def _by_quadrature(
    family: Pointwise,
    mean: Array,
    arguments: tuple[Any, ...],
    rows: Rows,
    factors: Array | None,
    *vectors: Any,
) -> float:
    """The kernel, with its last ``arguments``, on rows that may be a sample."""
    data = Responses(*vectors[:3]).arrays
    return kernel.integral_error(family.handle, data, _design_of(rows), mean.copy(), *arguments)
