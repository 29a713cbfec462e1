"""Where a mean field serves, and whether it pays. Costs are in the multiply-adds of BLAS."""

import numpy as np

from fastapprox.design.pattern import SPARSE_COST, core_cost
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import sparse_solver
from fastapprox.inference.settings import AUTO_FULL

# What an exact fit may cost before it counts as slow: about half a second, and five seconds.
BRIEF = 1e10
LONG = 1e11
_GAIN = 3  # the least factor by which a mean field must be the faster
_FACTORS = {"laplace": 4, "vi": 16, "ep": 16}  # the work of a fit, in factorisations
_TRIALS = 6  # fits in a search for the prior's scales
_QUADRATIC_TRIALS = 24  # their work for each hyperparameter, in factorisations
_PAIR_POINTS = 8000  # VI's averages for each row and pair of classes, in all its sweeps
_PRODUCTS = 60  # with the rows, in a mean-field fit
_CLASS_POINTS = 8000  # its averages for each row and class
_ROWS_FOR_LAPLACE = 20  # for each coefficient; with fewer, the mode is seldom near the mean
# A sparse X that is rotated has at most this many cells in all, and for each stored entry.
_MOST_FILLED = 2**26
_CELLS_PER_ENTRY = 8
_SMALL = 1e7  # rows times the square of the coefficients


def is_small(objective: Regression) -> bool:
    """A quick test that spares most fits all the others."""
    return objective.rows.n * objective.dim**2 < _SMALL


def obstacle(objective: Regression) -> str | None:
    """What the model has that a mean field does not serve, if anything."""
    if objective.levels:
        return "group effects"
    if objective.flat_slopes:
        return "a flat prior"
    if any(term.is_mixed for term in objective.terms.terms):
        return "a large factor in a product"
    if objective.terms.spiked:
        return "a prior that is not normal"
    if objective.likelihood.dispersion and objective.prior.source and rotates(objective):
        return "a dispersion in an update"  # whose γ no one set of axes gives
    return None


def touched_columns(objective: Regression) -> int:
    """One linear predictor's coefficients that the rows inform."""
    rows = objective.rows
    if not rows.sparse or objective.density is None:
        return rows.p
    return int(np.count_nonzero(objective.density)) + rows.intercept


def factor_cost(objective: Regression, size: int) -> float:
    """That of forming and inverting a dense precision of this size."""
    rows = objective.rows
    products = rows.n * size**2 / 2
    if rows.sparse:
        products = SPARSE_COST * (objective.predictors * rows.entries) ** 2 / (2 * rows.n)
    return products + core_cost(size)


def _rotated_cost(objective: Regression) -> float:
    n = objective.rows.n
    p = objective.rows.p
    classes = objective.predictors + 1
    rotation = 2 * n * p**2 + 8 * p**3
    return rotation + n * (_PRODUCTS * p * max(classes, 8) + _CLASS_POINTS * classes)


def _cost_by_columns(objective: Regression) -> float:
    rows = objective.rows
    products = _PRODUCTS * SPARSE_COST * (rows.entries + 4 * touched_columns(objective))
    return (objective.predictors + 1) * (products + _CLASS_POINTS * rows.n)


def rotates(objective: Regression) -> bool:
    """Whether the field lies along the principal axes, and not the columns.

    The columns are the more accurate where they are rare, as words are. Other sparse rows are
    rotated as dense ones would be, if that costs little.
    """
    rows = objective.rows
    if not rows.sparse:
        return True
    cells = rows.n * rows.p
    if cells > min(_CELLS_PER_ENTRY * rows.entries, _MOST_FILLED):
        return False
    return _rotated_cost(objective) <= max(BRIEF / 4, _cost_by_columns(objective))


def mean_field_cost(objective: Regression) -> float:
    """That of a whole fit."""
    return _rotated_cost(objective) if rotates(objective) else _cost_by_columns(objective)


def is_slow(objective: Regression, method: str, patience: float) -> bool:
    """Whether the method, with a dense covariance, costs over ``patience`` and a mean field."""
    rows = objective.rows
    predictors = objective.predictors
    p = touched_columns(objective)
    if not rows.sparse and p > AUTO_FULL:  # too many for their principal axes
        return False
    size = predictors * (min(p, rows.n) if rows.in_memory else p)
    cost = _FACTORS[method] * factor_cost(objective, size)
    if method == "vi" and predictors > 1:
        cost += _PAIR_POINTS * rows.n * predictors**2
    if objective.hyperparameters:
        cost *= _TRIALS
    gain = _GAIN
    if objective.likelihood.family.quadratic:
        # Trials are one step each, on one Gram matrix. And a mean field's means are exact.
        trials = _QUADRATIC_TRIALS * len(objective.hyperparameters)
        trial = core_cost(size)
        if size < p:  # the n x n form, which finds the coefficients' variances through the rows
            trial += size * rows.entries * (SPARSE_COST if rows.sparse else 1)
        cost = factor_cost(objective, size) + trials * trial
        gain = 1
    gains = cost > gain * mean_field_cost(objective)
    return gains and (cost > patience or size > AUTO_FULL)


def has_quick_factor(objective: Regression, patience: float) -> bool:
    """Whether the precision is so sparse that a fit with its factor would be quick."""
    return sparse_solver(objective, patience / _FACTORS["vi"]) is not None


def suits_fit(objective: Regression) -> bool:
    """Whether `fit` should go straight to a mean field."""
    if is_small(objective) or obstacle(objective):
        return False
    if objective.likelihood.family.quadratic and not objective.hyperparameters:
        return False
    learns = bool(objective.terms.hyperparameters)
    coefficients = objective.predictors * touched_columns(objective)
    if learns or objective.rows.n < _ROWS_FOR_LAPLACE * coefficients:
        return is_slow(objective, "vi", BRIEF) and (learns or not has_quick_factor(objective, LONG))
    if objective.predictors == 1:
        return False
    if objective.rows.sparse:  # Laplace's would be in the implicit form, which no VI could go on in
        return coefficients > AUTO_FULL and not has_quick_factor(objective, LONG)
    return is_slow(objective, "laplace", LONG)
