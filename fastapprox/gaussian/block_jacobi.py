"""An operator that treats together the coefficients that correlate most.

Those are the commonest columns', which can cancel one another, and one column's in all the classes,
which share the first class's score. Scaling each coefficient alone leaves their directions to the
last steps of a solve, and their variances to the noise of the draws.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.implicit import Operator
from fastapprox.gaussian.scores import Scores
from fastapprox.kernels import linalg


@dataclass(frozen=True, eq=False)
class BlockJacobi(Operator):
    """Its guess at P⁻¹ is block diagonal: exact on the commonest columns, and scores on the rest.

    Attributes
    ----------
    columns : ndarray
        The commonest columns' rising positions in one linear predictor.
    common : Dense
        The inverse of P's block for those columns, in all the linear predictors.
    """

    columns: Array = field(kw_only=True)
    common: Dense = field(kw_only=True)

    @cached
    def _positions(self) -> Array:
        return _everywhere(self, self.columns)

    @cached
    def _covariance(self) -> Array:
        return linalg.mirror(linalg.triangular_square(self.common.root, self.common.lower))

    def _by_class(self, vector: Array) -> Array:
        return vector.reshape(self.curvature.predictors, -1)

    @cached
    def _links(self) -> Array:
        """The sums of the rows of each column's block of P, of shape (predictors, p)."""
        return self._by_class(self.curvature.links() + self.prior.times(np.ones(self.prior.dim)))

    @cached
    def _scores(self) -> Array:
        """The variance (K, p) of each class's score, given the other columns."""
        precisions = np.vstack([self._links.sum(0), self._by_class(self.diagonal)])
        scores = Scores.matching(precisions).score_variances
        # The match is only approximate, and the log determinant needs tr G P to be exactly dim.
        return scores * (self.curvature.predictors / (scores * precisions).sum(0))

    def guess(self, B: Array) -> Array:
        """G B."""
        return self._product(self._scores, B)

    def _product(self, scores: Array, B: Array) -> Array:
        blocks = B.reshape(self.curvature.predictors, -1, B.shape[1])
        product = scores[1:, :, None] * blocks
        if len(blocks) > 1:
            product += scores[0, :, None] * blocks.sum(0)
        product = product.reshape(B.shape)
        product[self._positions] = self._covariance @ B[self._positions]
        return product

    @cached
    def known_variances(self) -> Array:
        """The diagonal of 2 G - G P G."""
        first = self._scores[0]
        own = self._scores[1:]
        squares = own**2 * self._by_class(self.diagonal)
        squares += first * (2 * own * self._links + first * self._links.sum(0))
        known = (2 * (own + first) - squares).ravel()
        known[self._positions] = self.common.variances()
        return known

    @property
    def guess_log_det(self) -> float:
        """Log det G."""
        others = Scores(np.delete(self._scores, self.columns, axis=1))
        return -others.log_det - self.common.log_det

    @property
    def damping(self) -> Array:
        """One factor for each block, so that the preconditioner stays symmetric."""
        by_column = self._by_class(super().damping).mean(0)
        by_column[self.columns] = 1
        return np.tile(by_column, self.curvature.predictors)

    def preconditioning(self) -> Callable[[Array], Array]:
        """The product with the damped guess."""
        scores = self._scores * self._by_class(self.damping)[0]
        return lambda residuals: self._product(scores, residuals)

    @property
    def ceiling(self) -> Array:
        """The prior's variances, but the block's for the intercepts.

        Theirs is so wide that it would be nearly all of the bound. As the columns are centred, none
        can cancel an intercept, so no slow direction hides there.
        """
        ceiling = super().ceiling.copy()
        rows = self.curvature.rows
        if rows.intercept:
            ceiling[:: rows.p] = self.known_variances[:: rows.p]
        return ceiling


def _everywhere(operator: Operator, columns: Array) -> Array:
    """The positions of these columns' coefficients, in each linear predictor."""
    return (np.arange(0, operator.prior.dim, operator.curvature.rows.p)[:, None] + columns).ravel()


def _commonest(operator: Operator, count: int) -> Array:
    """The intercept, and the columns whose data most outweigh their prior."""
    rows = operator.curvature.rows
    shares = operator.prior.precision_diagonal() / operator.diagonal
    shares = shares.reshape(-1, rows.p).sum(0)
    shares[: int(rows.intercept)] = -1
    return np.sort(np.argpartition(shares, count - 1)[:count])


def _narrowed(rows: LocalRows, columns: Array) -> LocalRows:
    """Sparse rows on these columns, which include any intercept."""
    skip = int(rows.intercept)
    slopes = columns[skip:] - skip
    shift = None if rows.shift is None else rows.shift[slopes]
    return LocalRows(read_block(rows.block.matrix()[:, slopes]), rows.intercept, shift)


def with_blocks(operator: Operator, size: int) -> Operator:
    """The same operator, with a dense block of at most ``size`` coefficients if it can have one.

    That takes sparse rows, and a prior under which the columns are independent.
    """
    rows = operator.curvature.rows
    predictors = operator.curvature.predictors
    count = min(size // predictors, rows.p - 1)
    independent = isinstance(operator.prior, Exchangeable if predictors > 1 else Diagonal)
    if not (independent and rows.sparse and count > rows.intercept):
        return operator
    assert isinstance(rows, LocalRows)
    columns = _commonest(operator, count)
    precision = Curvature(_narrowed(rows, columns), operator.curvature.tau).matrix()
    precision += operator.prior.block(_everywhere(operator, columns))
    try:
        common = Dense.from_precision(precision)
    except np.linalg.LinAlgError:
        return operator
    return BlockJacobi(operator.prior, operator.curvature, columns=columns, common=common)
