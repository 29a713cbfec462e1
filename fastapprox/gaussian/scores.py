"""Contrasts with the first class, where every class has a score of its own and all are independent.

On each column the contrasts have the covariance diag(v₁, ..., vₘ) + v₀ 1 1ᵀ. Independent contrasts
would make the answer depend on which class comes first. The softmax prior has this shape too.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows
from fastapprox.design.squares import squares_times
from fastapprox.gaussian.form import Form, Precision, Rooted
from fastapprox.kernels.families.softmax_independent import match_diagonal
from fastapprox.kernels.runtime.jit import frozen


def by_class(transform: Callable[[Array], Array], V: Array, predictors: int) -> Array:
    """Apply ``transform`` to a vector or the columns of ``V``, as an array (k, predictors, p)."""
    blocks = V.T.reshape(-1, predictors, len(V) // predictors)
    return transform(blocks).reshape(V.T.shape).T


class Scored(Form):
    """A form under which the classes' scores are independent in every row."""

    @property
    @abstractmethod
    def predictors(self) -> int:
        """Linear predictors for each row."""

    @abstractmethod
    def score_pass(self, rows: Rows) -> Pass:
        """The work that gives the variance of each row's score for each class."""

    @abstractmethod
    def blended(self, prior: Precision, keep: float) -> tuple["Scored", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior as far as this form can hold it."""

    def owned(self) -> "Scored":
        """With its own copy of any rows that it holds."""
        return self

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row."""
        scores = self.score_pass(rows)

        def step(total: None, block: Block) -> Array:
            variances = scores.step(total, block)
            if predictors == 1:
                return variances.sum(1)
            return variances[:, 1:, None] * np.eye(predictors) + variances[:, :1, None]

        shape = () if predictors == 1 else (predictors, predictors)
        return Pass(step, per_row=shape, cost=scores.cost, extra=scores.extra + predictors**2)


@dataclass(frozen=True, eq=False)
class Scores(Scored, Rooted):
    """Independent scores, whose variances ``score_variances`` have the shape (K, p).

    With one linear predictor the first class's are zero, and Σ is diagonal.
    """

    score_variances: Array

    @classmethod
    def matching(cls, precisions: Array) -> "Scores":
        """The member whose `class_precisions` (K, p) are these.

        Of all members q, it has the least KL(q ‖ p) from any Gaussian p that has them.
        """
        if len(precisions) == 2:
            variances = np.zeros(precisions.shape)
            np.reciprocal(precisions[1], out=variances[1])
            return cls(variances)
        matched = np.empty(precisions.shape[::-1])
        match_diagonal(frozen(np.ascontiguousarray(precisions.T)), matched)
        return cls(np.ascontiguousarray(1 / matched.T))

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return len(self.score_variances) - 1

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.score_variances[1:].size

    @cached
    def log_variances(self) -> Array:
        """Those that are free, as a vector: with one linear predictor, not the first class's."""
        free = self.score_variances if self.predictors > 1 else self.score_variances[1:]
        return np.log(free).ravel()

    @cached
    def _is_diagonal(self) -> bool:
        return not self.score_variances[0].any()

    @cached
    def _own_precisions(self) -> Array:
        return 1 / self.score_variances[1:]

    @cached
    def _own_sds(self) -> Array:
        return np.sqrt(self.score_variances[1:])

    @cached
    def _inflation(self) -> Array:
        """The factor by which the first class's variance raises each column's determinant."""
        return 1 + self.score_variances[0] * self._own_precisions.sum(0)

    @cached
    def _root_term(self) -> Array:
        """The c for which R = diag(sd) + c 1 sd⁻ᵀ has R Rᵀ = Σ on each column."""
        return self.score_variances[0] / (1 + np.sqrt(self._inflation))

    @cached
    def log_det(self) -> float:
        """Log det P."""
        return float(np.log(self._own_precisions).sum() - np.log(self._inflation).sum())

    def times(self, V: Array) -> Array:
        """P V, by Sherman and Morrison's formula."""

        def multiply(blocks: Array) -> Array:
            weighted = (blocks * self._own_precisions).sum(1, keepdims=True)
            shared = weighted * (self.score_variances[0] / self._inflation)
            return (blocks - shared) * self._own_precisions

        return by_class(multiply, V, self.predictors)

    def color(self, E: Array) -> Array:
        """R E."""
        if self._is_diagonal:
            return (E.T * self._own_sds.ravel()).T

        def multiply(blocks: Array) -> Array:
            shared = (blocks / self._own_sds).sum(1, keepdims=True)
            return blocks * self._own_sds + shared * self._root_term

        return by_class(multiply, E, self.predictors)

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        if self._is_diagonal:
            return self.color(V)

        def multiply(blocks: Array) -> Array:
            shared = blocks.sum(1, keepdims=True) * self._root_term
            return blocks * self._own_sds + shared / self._own_sds

        return by_class(multiply, V, self.predictors)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return (self.score_variances[1:] + self.score_variances[0]).ravel()

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        return self.score_variances[1:].sum(0) + predictors**2 * self.score_variances[0]

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        return self.variances().reshape(self.predictors, -1) @ direction**2

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self.class_precisions(self.predictors)[1:].ravel()

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each axis, with all else held."""
        own = self._own_precisions
        rest = own * (1 - own * self.score_variances[0] / self._inflation)
        precisions = np.vstack([own.sum(0) / self._inflation, rest])
        return precisions if axes is None else precisions @ axes**2

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        return np.diag(self.class_precisions(predictors).sum(0))

    def blended(self, prior: Precision, keep: float) -> tuple["Scores", Precision]:
        """The member that matches keep P + (1 - keep) prior, and the one that matches the prior."""
        return self.blended_with(prior.class_precisions(self.predictors), keep)

    def blended_with(self, precisions: Array, keep: float) -> tuple["Scores", "Scores"]:
        """`blended`, for a prior that has these `class_precisions`, of which some may be zero."""
        theirs = np.maximum(precisions, 1e-150)
        blend = keep * self.class_precisions(self.predictors) + (1 - keep) * theirs
        return Scores.matching(blend), Scores.matching(theirs)

    def score_pass(self, rows: Rows) -> Pass:
        """The work that gives the variance of each row's score for each class."""
        multiply = squares_times(rows, self.score_variances.T)
        classes = len(self.score_variances)
        return Pass(lambda _, block: multiply(block), per_row=(classes,), cost=3 + classes / 4)
