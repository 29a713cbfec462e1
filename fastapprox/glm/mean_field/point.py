"""A mean field, what one pass over the rows finds there, and solves with the Hessian."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.scores import Scores
from fastapprox.glm.mean_field.passes import Expected, Passes
from fastapprox.glm.mean_field.prior import FieldPrior
from fastapprox.optimize.conjugate_gradients import conjugate_gradients

MOST_PRODUCTS = 200  # in one solve
_BISECTIONS = 12


class Field(NamedTuple):
    """A mean field in its `Coordinates`, and the values of the hyperparameters."""

    mean: Array
    scores: Scores
    values: Array


@dataclass(frozen=True)
class Point:
    """A field, with the likelihood's ``passes`` and the prior at its hyperparameters.

    ``rows`` has their loss under ``share`` times the field's variances.
    """

    field: Field
    passes: Passes
    rows: Expected
    prior: FieldPrior
    share: float = 1.0

    @cached
    def penalty(self) -> tuple[float, Array]:
        """The prior's part of the loss at the mean, and its gradient."""
        return self.prior.penalty(self.field.mean)

    @cached
    def matched(self) -> Scores:
        """The variances that the curvature here asks for."""
        return Scores.matching(self.rows.precisions + self.prior.precisions)

    @cached
    def conditional(self) -> Scores:
        """Those of each coordinate given the others, which precondition solves."""
        if self.rows.curvatures is self.rows.precisions:
            return self.matched
        return Scores.matching(self.rows.curvatures + self.prior.precisions)

    @cached
    def informed(self) -> float:
        """The field's effective number of coefficients, but at least one."""
        left = np.vdot(self.prior.precisions, self.matched.score_variances)
        return max(self.matched.dim - float(left), 1.0)

    def cavity_scores(self) -> Scores:
        """Variances for new rows, with one linear predictor and no rotation.

        The field credits a row's whole curvature to each of its columns, as if the others were
        known. Their uncertainty adds to the row's noise, which leaves the factor c = 1 - γ / n on
        its curvature, for the γ that this factor gives. That is the equation of Thouless, Anderson
        and Palmer. Without it, rare words would seem pinned by the one row that has them.
        """
        data = self.rows.precisions[1]
        prior = self.prior.precisions[1]
        n = self.passes.coordinates.rows.n
        low = 0.0
        high = 1.0
        for _ in range(_BISECTIONS):
            factor = (low + high) / 2
            if factor > 1 - np.sum(factor * data / (factor * data + prior)) / n:
                high = factor
            else:
                low = factor
        return Scores.matching(high * self.rows.precisions + self.prior.precisions)

    def solve(
        self, white: Array, residual: float, mixing: float = 0.0, most: int = MOST_PRODUCTS
    ) -> Array:
        """(Rᵀ H R)⁻¹ white, for the Hessian H and the root R of the conditional variances.

        It may leave the share ``residual`` of its squared residual.
        """
        scores = self.conditional

        def times(columns: Array) -> Array:
            move = scores.color(columns[:, 0])
            product = self.passes.curvature_times(self.rows.tau, move, mixing)
            product += self.prior.times(move)
            return scores.color_transpose(product)[:, None]

        ones = np.ones(len(white))
        return conjugate_gradients(times, ones, ones, white[:, None], 0, 0, residual, most).x[:, 0]
