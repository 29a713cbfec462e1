"""The Kronecker form: the classes' scores are independent along axes that all classes share.

Σ = (I ⊗ A) S (I ⊗ A)ᵀ, where A holds the axes and S is `Scores`. It is the eigenvalue-corrected
Kronecker factorisation, with a variance for each class on each axis.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.form import Precision, Rooted
from fastapprox.gaussian.scores import Scored, Scores, by_class


@dataclass(frozen=True, eq=False)
class Axes:
    """A = diag(units) rotation, which takes one linear predictor's coordinates to coefficients.

    The methods apply I ⊗ A and its relatives to a vector or to the columns of a matrix.
    """

    units: Array
    rotation: Array

    @cached
    def matrix(self) -> Array:
        """A."""
        return self.units[:, None] * self.rotation

    @cached
    def inverse(self) -> Array:
        """A⁻¹."""
        return self.rotation.T / self.units

    @cached
    def squared_rotation(self) -> Array:
        """The square of each of its entries."""
        return np.square(self.rotation)

    def variances_from(self, along: Array) -> Array:
        """The coefficients' variances, from those of independent coordinates (last axis)."""
        return along @ self.squared_rotation.T * self.units**2

    def _apply(self, transposed: Array, V: Array) -> Array:
        p = len(self.units)
        return by_class(lambda blocks: blocks.reshape(-1, p) @ transposed, V, len(V) // p)

    def to_coefficients(self, U: Array) -> Array:
        """A U."""
        return self._apply(self.matrix.T, U)

    def from_coefficients(self, V: Array) -> Array:
        """A⁻¹ V."""
        return self._apply(self.inverse.T, V)

    def gradient_to_coefficients(self, U: Array) -> Array:
        """A⁻ᵀ U."""
        return self._apply(self.inverse, U)

    def gradient_from_coefficients(self, V: Array) -> Array:
        """Aᵀ V."""
        return self._apply(self.matrix, V)


@dataclass(frozen=True, eq=False)
class Kronecker(Scored, Rooted):
    """Independent ``scores`` along the ``axes``."""

    name = "kronecker"
    remarks = (
        'covariance="kronecker" treats the principal axes of X as independent, so the sds tend to '
        "be a little too small.",
    )

    axes: Axes
    scores: Scores

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.scores.predictors

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.scores.dim

    @cached
    def log_det(self) -> float:
        """Log det P."""
        volume = self.predictors * float(np.log(self.axes.units).sum())
        return self.scores.log_det - 2 * volume

    def times(self, V: Array) -> Array:
        """P V."""
        return self.axes.gradient_to_coefficients(self.scores.times(self.axes.from_coefficients(V)))

    def color(self, E: Array) -> Array:
        """R E."""
        return self.axes.to_coefficients(self.scores.color(E))

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        return self.scores.color_transpose(self.axes.gradient_from_coefficients(V))

    def variances(self) -> Array:
        """The diagonal of Σ."""
        along = self.scores.variances().reshape(self.predictors, -1)
        return self.axes.variances_from(along).ravel()

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        return self.axes.variances_from(self.scores.summed_variances(predictors))

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        return self.scores.variances_along(direction @ self.axes.matrix)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self.class_precisions(self.predictors)[1:].ravel()

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held."""
        own = self.axes.inverse if axes is None else self.axes.inverse @ axes
        return self.scores.class_precisions(predictors, own)

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        inverse = self.axes.inverse
        return inverse.T * self.scores.class_precisions(predictors).sum(0) @ inverse

    def blended(self, prior: Precision, keep: float) -> tuple["Kronecker", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior, both along the same axes."""
        theirs = prior.class_precisions(self.predictors, self.axes.matrix)
        scores, held = self.scores.blended_with(theirs, keep)
        return replace(self, scores=scores), replace(self, scores=held)

    def score_pass(self, rows: Rows) -> Pass:
        """The work that gives the variance of each row's score for each class."""
        bias, slopes = rows.inward(self.axes.matrix)
        variances = self.scores.score_variances.T

        def step(_: None, block: Block) -> Array:
            rotated = block.times(bias, slopes)
            return np.square(rotated, out=rotated) @ variances

        p, classes = variances.shape
        return Pass(step, per_row=(classes,), cost=(p + classes) / 8, least_rows=256, extra=p)
