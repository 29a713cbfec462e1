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
from fastapprox.design.blocks import MixedBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.form import Form, units
from fastapprox.glm.diagnosing.level_scores import error_of_scores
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
_SAMPLE = 20_000  # rows, in whole levels
_LEAST_LEVELS = 8  # in such a sample


def error_with_levels(objective: Regression, fit: Fit, limit: float) -> MeanError:
    """The largest error among the means of Laplace's fit.

    A part that could not bring it to ``limit`` is left out, and so is the fixed effects' own skew
    past one sd, where no size is reported.
    """
    likelihood = likelihood_of(objective, fit)
    sds = np.sqrt(fit.form.variances())
    count = likelihood.rows.p - objective.levels
    # The variance that each coefficient can give a linear predictor.
    variances = np.square(objective.extent * sds)
    of_levels = variances[count:]
    integral = 0.0
    if of_levels.dot(of_levels) > 8 * limit**2:  # the kernel's own bound, but with no pass
        integral = integral_error(objective, likelihood, fit, "laplace", limit)

    if fit.level_skew is None or objective.predictors > 1:
        skew = _largest(_shift_by_passes(objective, likelihood, fit), sds)
    else:
        skew = _largest(fit.level_skew, sds)
        # A row's third derivative is at most about its curvature τ, so the own part is at most
        # ½ √(Σ τ v²), where v is the fixed effects' share of a row's variance. Σ τ v is at most
        # their number.
        own_bound = math.sqrt(count * variances[:count].sum()) / 2
        if max(skew.size, integral) < 1 and skew.size + own_bound > max(limit, integral):
            own = _own_gradient(objective, likelihood, fit)
            skew = _largest(fit.level_skew + fit.form.solve(own), sds)
    return skew if skew.size >= integral else MeanError(integral)


def _own_gradient(objective: Regression, likelihood: Likelihood, fit: Fit) -> Array:
    """The fixed effects' part of g, with one linear predictor."""
    rows = likelihood.rows
    explained = _explained(fit.form, np.arange(min(rows.p - objective.levels, _MOST_FIXED)))
    if _is_small(rows):
        given = likelihood.pointwise.handle, likelihood.data.arrays, _design_of(rows)
        return kernel.skew_gradient(*given, fit.mean.copy(), explained)
    variances = by_factor(rows, explained, 1)
    return skew_gradient(rows, likelihood.family, fit.mean, variances, likelihood.data)


def _largest(shift: Array, sds: Array) -> MeanError:
    sizes = abs(shift) / sds
    at = int(sizes.argmax())
    return MeanError(float(sizes[at]), at) if math.isfinite(sizes[at]) else MeanError(math.inf)


def _is_small(rows: Rows) -> bool:
    return rows.in_memory and rows.n < _SAMPLE


def _design_of(rows: Rows) -> kernel.Design:
    assert isinstance(rows, LocalRows)
    pieces = rows.pieces
    # Rows that are made as they are read, as an ordinal model's, must not be kept whole.
    block = pieces if isinstance(pieces, MixedBlock) else pieces.ready(slice(0, rows.n)).parted()
    shift = NOTHING if rows.shift is None else frozen(rows.shift)
    return *block.sparse.arrays, block.dense.X, block.dense_columns, shift, rows.intercept


def _explained(form: Form, fixed: Array) -> Array:
    """E, such that Σ is E Eᵀ plus the covariance given these coefficients."""
    columns = np.ascontiguousarray(form.solve(units(form.dim, fixed)))
    kernel.explain(columns, fixed)
    return columns


def _shift_by_passes(objective: Regression, likelihood: Likelihood, fit: Fit) -> Array:
    """For any fit: a pass for all of g, and one for the own part."""
    rows = likelihood.rows
    m = objective.predictors
    explained = _explained(fit.form, objective.fixed_effects[:_MOST_FIXED])
    gradient = partial(skew_gradient, rows, likelihood.family, fit.mean, data=likelihood.data)
    own = gradient(by_factor(rows, explained, m)) if explained.size else np.zeros(objective.dim)
    whole = gradient(fit.form.variance_pass(rows, m))
    return fit.form.solve(whole) - explained @ (explained.T @ (whole - own))


def integral_error(
    objective: Regression, likelihood: Likelihood, fit: Fit, method: str, limit: float
) -> float:
    """In posterior sds, how far a method's integral over the levels moves an sd or a fixed effect.

    `kernels.level_error` serves learned sds with one linear predictor, and `level_scores` the
    rest. For the kernel many rows are sampled, in whole levels. That leaves out a factor whose
    levels have thousands of rows each. Under ``limit`` the result may be zero.
    """
    if fit.conditional is None or likelihood.family.quadratic:
        return 0.0
    largest = 0.0
    if method == "laplace":
        largest = error_of_scores(objective, likelihood, fit.conditional, limit)
    if objective.predictors > 1:
        return largest
    values, mean, *_ = fit.conditional
    rows = likelihood.rows
    stride = 1 + rows.n // _SAMPLE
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
