"""The implicit form at a mean field's sites, which finds its sds only once they are read."""

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import core_cost
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.block_jacobi import with_blocks
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.implicit import Estimates, Implicit, Operator, estimate
from fastapprox.gaussian.scores import Scored
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import run, using_threads

_DRAWS = 16
# Bound on a draw's squared error in all directions together, in sds. A direction that the solve has
# yet to find adds 1 on average, and the last to be found are those of the commonest columns.
_DRAW_ERROR = 0.25
_RESIDUAL = 0.1  # the share of its squared residual that a solve for an intercept's sd may leave
_MOST_FACTORED = 10_000  # coefficients
_MOST_BLOCKED = 2_000  # coefficients in the dense block, whose arrays then take 32 MB each
_DRAW_PASSES = 800  # what the draws' solves may cost, in gradient passes
_MULTIPLY_ADDS = 8  # of BLAS, in the time that such a pass takes for one entry


def _is_quicker_to_factor(operator: Operator) -> bool:
    """Than to draw. With many rows for each coefficient, a solve takes hundreds of products."""
    rows = operator.curvature.rows
    predictors = operator.curvature.predictors
    dim = operator.prior.dim
    gram_passes = rows.gram_cost * (predictors + 1) / 2
    factor_passes = core_cost(dim) / (_MULTIPLY_ADDS * predictors * rows.work)
    return dim <= _MOST_FACTORED and gram_passes + factor_passes < _DRAW_PASSES


class Deferred(Scored, Implicit):
    """The inverse of ``operator``, but for the variances of rows, which are those of ``field``.

    Correlated columns inflate one another's variances, and their covariances take that out of a
    row's variance again. So a mean field is far nearer for rows than for coefficients.
    """

    remarks = (
        *Implicit.remarks,
        "Predictions take each row's variance from a mean-field approximation.",
    )

    field: Scored

    def __init__(self, operator: Operator, field: Scored) -> None:
        vars(self).update(operator=operator, field=field)

    @cached
    def _factored(self) -> Dense | None:
        """The same covariance in full, if that is the quicker way to its sds."""
        if not _is_quicker_to_factor(self.operator):
            return None
        with using_threads():
            precision = self.operator.curvature.matrix()
            self.operator.prior.add_precision(precision)
            try:
                return Dense.from_precision(precision)
            except np.linalg.LinAlgError:
                return None

    @cached
    def _solver(self) -> Operator:
        """With a dense block that takes as long to factor as the draws' solves take for a step."""
        curvature = self.operator.curvature
        step = _DRAWS * _MULTIPLY_ADDS * curvature.predictors * curvature.rows.work
        size = int(np.cbrt(2 * step))  # by the leading term of `core_cost`
        with using_threads():
            return with_blocks(self.operator, min(size, _MOST_BLOCKED))

    @cached
    def estimates(self) -> Estimates:
        """What the factor tells exactly, or else a fixed set of draws."""
        if full := self._factored:
            return Estimates(full.root, full.variances(), full.sd_se(), full.log_det, 0.0, True)
        return estimate(self._solver, 0, _DRAWS, _DRAW_ERROR)

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], or estimates of it, for arrays of indices."""
        return self._factored.entries(i, j) if self._factored else super().entries(i, j)

    def _solve(self, B: Array, absolute: float, relative: float) -> Array:
        if self._factored:
            return self._factored.solve(B)
        return super()._solve(B, absolute, relative)

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.field.predictors

    @property
    def row_variance_error(self) -> float:
        """Zero, since nothing in `row_variances` is random."""
        return 0.0

    def without_solves(self) -> Scored:
        """The field."""
        return self.field

    def owned(self) -> "Deferred":
        """With its own copy of the rows."""
        return Deferred(self.operator.owned(), self.field)

    def blended(self, prior: Precision, keep: float) -> tuple["Deferred", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior."""
        field = self.field.blended(prior, keep)[0]
        return Deferred(self.operator.blended(prior, keep), field), prior

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The field's, which match the operator's along the field's own axes."""
        return self.field.class_precisions(predictors, axes)

    def pooled(self, predictors: int) -> Array:
        """The field's."""
        return self.field.pooled(predictors)

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``, to a few percent."""
        if self._factored:
            return self._factored.variances_along(direction)
        solver = self._solver
        draws = self.estimates.factor
        columns = np.kron(np.eye(self.dim // len(direction)), direction[:, None])

        def variances(part: slice) -> Array:
            own = np.ascontiguousarray(columns[:, part])
            solution = solver.solve(own, rough=_RESIDUAL)
            # A rough solve falls short by the variance along its residual, which the draws tell.
            missed = np.square(draws.T @ solution.residual).sum(0)
            return np.einsum("ij,ij->j", own, solution.x) + missed

        return np.concatenate(run(variances, tiles(columns.shape[1], step=_DRAWS // 2)))

    def score_pass(self, rows: Rows) -> Pass:
        """The field's."""
        return self.field.score_pass(rows)
