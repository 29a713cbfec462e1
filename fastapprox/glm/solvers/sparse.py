"""The sparse solver, which factors on one pattern for the whole fit."""

from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import PatternGram
from fastapprox.design.pattern import PAIR_COST, Pattern
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.conditional import Conditioned
from fastapprox.gaussian.low_rank import with_precision
from fastapprox.gaussian.sparse import Sparse
from fastapprox.gaussian.split import Split
from fastapprox.glm.objective import Iterate, Regression
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Factorisation, is_sound

_OVERHEAD = 60_000  # what a pass costs in Python, in entries
_ENTRY = 15  # multiply-adds of BLAS that take as long as one entry of a pass


def _held_parts(objective: Regression) -> tuple[Array, Array]:
    """The held coefficients that the factor can leave out, and the intercepts that it cannot.

    The factor's intercept is θ₀ - shift · slopes, which moves with any free slope that has a shift.
    """
    rows = objective.rows
    held = objective.prior.held
    if not len(held) or rows.shift is None:
        return held, held[:0]
    free = np.ones(objective.dim, bool)
    free[held] = False
    if not rows.shift[free[1 : rows.p]].any():
        return held, held[:0]
    is_intercept = held % rows.p == 0
    return held[~is_intercept], held[is_intercept]


@dataclass(frozen=True)
class SparseSolver(Factoring):
    """A sparse Cholesky factor of the precision, with a dense core."""

    pattern: Pattern

    def refresh_cost(self, objective: Regression) -> float:
        """What a new Hessian and its factor cost, in gradient passes."""
        rows = objective.rows
        m = objective.predictors
        # Each pair of a row's sparse entries is looked up, which outweighs all else in long rows.
        dense = self.pattern.border // m - rows.intercept
        pairs = rows.n * (rows.entries / max(rows.n, 1) - dense) ** 2 / 2
        gram = max(rows.work * rows.gram_cost, rows.work + pairs * PAIR_COST / _ENTRY) * m**2
        return (gram + self.pattern.cost / _ENTRY + 2 * _OVERHEAD) / (m * rows.work + _OVERHEAD)

    def gram(self, objective: Regression, near: Factorisation | None, tol: float) -> PatternGram:
        """Straight onto the pattern."""
        return PatternGram(self.pattern, objective.rows.intercept)

    def factor_at(self, objective: Regression, point: Iterate, tol: float) -> Factorisation | None:
        """Factor the precision at a point that has a Gram matrix; None if it is singular."""
        return self._factorise(objective, point.sums)

    def factor(
        self, objective: Regression, tau: PerRow, near: Factorisation | None, tol: float
    ) -> Factorisation | None:
        """Factor the precision that these curvatures give; None if it is singular."""
        return self._factorise(objective, self.gram(objective, near, tol).of(objective.rows, tau))

    def _form(self, sums: Array, prior: Split, shift: Array | None, held: Array) -> Sparse:
        return Sparse.from_gram(self.pattern, sums, prior, shift, held)

    def _factorise(self, objective: Regression, sums: Array) -> Factorisation | None:
        rows = objective.rows
        curvature = float(self.pattern.parts(sums)[2][0, 0]) if rows.intercept else 0.0
        prior = objective.prior.precision.split(rows.shift)
        assert prior is not None
        columns, intercepts = _held_parts(objective)
        form = self._form(sums, prior, rows.shift, columns)
        outside = Centring(rows.shift).gradient_from_user(prior.outside)

        # Pivots show a loss of digits well enough, unless no prior stands behind them. That of a
        # lone intercept in the border is the last, and so has the whole of its variance.
        flat = objective.leading_prior.flat
        by_pivots = not flat[int(rows.intercept and self.pattern.border == 1) :].any()

        def attempt(form: Sparse, exact: bool) -> Factorisation | None:
            try:
                inflation = form.pivot_inflation() if by_pivots else form.inflation()
                whole = Conditioned.of(with_precision(form, outside, prior.weights), intercepts)
            except np.linalg.LinAlgError:
                return None
            sound = exact and is_sound(objective, form, float(inflation.max(initial=1)))
            return Factorisation(whole, float(inflation.sum()), sound, curvature)

        if not objective.proper:
            return attempt(form, True)
        # Far from the mode a few rows can swamp the prior; a search may still get past that.
        return attempt(form, True) or attempt(form.ridged(1e-10), False)
