"""The implicit form at a mean field's sites, which draws only once its sds are read."""

from functools import cached_property

import numpy as np

from fastapprox._types import Array
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.implicit import Estimates, Implicit, Operator, estimate
from fastapprox.gaussian.scores import Scored

_DRAWS = 16
_DRAW_ERROR = 0.05  # bound on a draw's squared error for each coefficient, in sds
_RESIDUAL = 0.01  # the share of its squared residual that a solve for an intercept's sd may leave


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

    @cached_property
    def estimates(self) -> Estimates:
        """What a fixed set of draws tells."""
        return estimate(self.operator, 0, _DRAWS, _DRAW_ERROR * self.dim)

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
        """The variance of each linear predictor at the row ``direction``, to about a percent."""
        columns = np.kron(np.eye(self.dim // len(direction)), direction[:, None])
        return np.einsum("ij,ij->j", columns, self.operator.solve(columns, rough=_RESIDUAL).x)

    def score_pass(self, rows: Rows) -> Pass:
        """The field's."""
        return self.field.score_pass(rows)
