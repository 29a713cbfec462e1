"""The means and variances of new rows' linear predictors, by the quickest way for their number."""

from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.gaussian.form import Form, Rooted
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.pairs import projection_by_pairs
from fastapprox.gaussian.projection import project
from fastapprox.glm.predicting.new_rows import NewRows
from fastapprox.kernels.runtime.threads import using_threads

FEW = 2**14  # entries of X so few that a pass's bookkeeping would cost more than its arithmetic
_MOST_PAIRED = 4000  # coefficients, whose covariance matrix is then formed


def _quadratic_forms(form: Form, columns: Array) -> Array:
    """zᵀ Σ z for each column; a sum of squares keeps more digits, if there is a root."""
    if isinstance(form, Rooted):
        root = form.root_of(columns).T
        return np.vecdot(root, root)
    return np.maximum((columns * form.solve(columns)).sum(0), 0)


def row_moments(
    q: Gaussian, new: NewRows, intercept: bool, predictors: int, grouped: bool
) -> tuple[Array, Array]:
    """Shapes (n,) and (n,); with m linear predictors, (n, m) and (n, m, m)."""
    form = q._form
    centre = q._centring.centre
    block = new.rows.block
    few = predictors == 1 and isinstance(block, DenseBlock) and block.entries <= FEW
    if few and (isinstance(form, Rooted) or (grouped and form.name == "full")):
        design = np.empty((new.rows.n, q.dim))
        design[:, 0] = 1
        np.subtract(block.matrix(), 0.0 if centre is None else centre, out=design[:, intercept:])
        if np.count_nonzero(np.isfinite(design)) == design.size:
            return new.completed(design @ q._theta[:, None], _quadratic_forms(form, design.T))
    with using_threads(), np.errstate(invalid="ignore", over="ignore"):
        return new.completed(*project(q, new.rows, intercept, predictors))


def score_moments(
    q: Gaussian, intercept: bool, predictors: int, new: NewRows
) -> tuple[Array, Array]:
    """With the variances of all classes' independent scores: shapes (n, m) and (n, m + 1)."""
    with using_threads(), np.errstate(invalid="ignore", over="ignore"):
        return new.completed(*project(q, new.rows, intercept, predictors, True))


def paired_moments(
    q: Gaussian, intercept: bool, predictors: int, n: int
) -> Callable[[NewRows], tuple[Array, Array]] | None:
    """A quicker `row_moments` for the blocks of ``n`` rows, if classes outnumber columns."""
    is_small = 2 * q.dim < predictors**2 and q.dim < min(n, _MOST_PAIRED)
    if not (is_small and isinstance(q._form, Rooted)):
        return None
    by_pairs = projection_by_pairs(q, intercept, predictors)
    return lambda new: new.completed(*by_pairs(new.rows))
