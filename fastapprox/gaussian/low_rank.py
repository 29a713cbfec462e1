"""A covariance that differs from another in a few directions."""

from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form, Precision, Whitening, scaled, units
from fastapprox.gaussian.split import Split
from fastapprox.kernels.linalg import cholesky, eigh, inverse_cholesky
from fastapprox.kernels.marginal import root_with_marginal

_NEGLIGIBLE = 1e-6  # a relative change in a variance
_MOST_REFACTORED = 64  # coefficients, whose new dense root is quicker to make than a `LowRank`


@dataclass(frozen=True, eq=False)
class LowRank(Form):
    """Σ = base + U diag(change) Uᵀ, where U is white under ``base``: Uᵀ P U = I.

    Attributes
    ----------
    base : Form
        In a prior, of which nothing asks for solves or draws, it may be any `Precision`.
    directions : ndarray of shape (dim, rank)
        U.
    change : ndarray of shape (rank,)
        The relative change in each direction's variance, above -1.
    """

    base: Form
    directions: Array
    change: Array

    @property
    def name(self) -> str:  # type: ignore[override]
        """As ``post.covariance`` gives it."""
        return self.base.name

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.base.dim

    @cached
    def log_det(self) -> float:
        """Log det P."""
        return self.base.log_det - float(np.log1p(self.change).sum())

    @cached
    def _pulls(self) -> Array:
        return self.base.times(self.directions)

    def times(self, V: Array) -> Array:
        """P V."""
        lost = scaled(self.change / (1 + self.change), self._pulls.T @ V)
        return self.base.times(V) - self._pulls @ lost

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return self.base.solve(V) + self.directions @ scaled(self.change, self.directions.T @ V)

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        whitening = self.whitening()
        return whitening.color(whitening.draw(rng, k))

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P, by shrinking the base's."""
        noise = self.base.noise(rng, k)
        shrinkage = 1 / np.sqrt(1 + self.change) - 1
        return noise + self._pulls @ scaled(shrinkage, self.directions.T @ noise)

    def whitening(self) -> Whitening:
        """The base's, followed by a stretch along each direction."""
        base = self.base.whitening()
        stretch = np.sqrt(1 + self.change) - 1

        def stretched(V: Array, left: Array, right: Array) -> Array:
            return V + left @ scaled(stretch, right.T @ V)

        return Whitening(
            lambda E: stretched(base.color(E), self.directions, self._pulls),
            lambda V: base.color_transpose(stretched(V, self._pulls, self.directions)),
            base.draw,
        )

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self.base.variances() + self.directions**2 @ self.change

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], for arrays of indices."""
        return self.base.entries(i, j) + (self.directions[i] * self.directions[j]) @ self.change

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        along = direction @ self.directions.reshape(-1, len(direction), len(self.change))
        return self.base.variances_along(direction) + along**2 @ self.change

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        sums = self.directions.reshape(predictors, -1, len(self.change)).sum(0)
        return self.base.summed_variances(predictors) + sums**2 @ self.change

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self.base.precision_diagonal() - self._pulls**2 @ (self.change / (1 + self.change))

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row."""
        base = self.base.variance_pass(rows, predictors)
        signs = np.sign(self.change)
        m = predictors
        bias, slopes = rows.inward(self.directions * np.sqrt(np.abs(self.change)), m)

        def step(total: None, block: Block) -> Array:
            products = block.times(bias, slopes)
            if m == 1:
                return base.step(total, block) + np.square(products, out=products) @ signs
            stacked = products.reshape(len(products), m, -1)
            return base.step(total, block) + (stacked * signs) @ stacked.transpose(0, 2, 1)

        return replace(
            base, step=step, cost=base.cost + len(bias) / 8, extra=base.extra + len(bias)
        )

    def split(self, *shifts: Array | None) -> Split | None:
        """The base's, and a term of low rank with either sign."""
        if (split := self.base.split(*shifts)) is None:
            return None
        pulls = self._pulls
        for shift in shifts:
            pulls = Centring(shift).gradient_to_user(pulls)
        return split.plus(pulls, -self.change / (1 + self.change))

    @property
    def growing_cost(self) -> float:
        """The base's."""
        return self.base.growing_cost

    def blended(self, prior: Precision, keep: float) -> tuple[Form, Precision]:
        """The base's blend, less ``keep`` times what the directions take from the precision."""
        base, prior = self.base.blended(prior, keep)
        weights = -keep * self.change / (1 + self.change)
        return with_precision(base, self._pulls, weights) if keep else base, prior

    def owned(self) -> "LowRank":
        """With its own copy of any rows that it holds."""
        return replace(self, base=self.base.owned())


def updated(form: Form, W: Array, middle: Array) -> Form:
    """The form of Σ + W middle Wᵀ, which must be positive definite."""
    if not W.size:
        return form
    sizes, axes = eigh(W.T @ form.times(W))
    first_used = sizes.searchsorted(1e-12 * sizes[-1], "right")
    sizes = sizes[first_used:]
    if not len(sizes):
        return form
    root = axes[:, first_used:] * np.sqrt(sizes)
    change, turn = eigh(root.T @ middle @ root)
    kept = (abs(change) > _NEGLIGIBLE).nonzero()[0]
    if not len(kept):
        return form
    return LowRank(form, W @ (root / sizes @ turn.take(kept, 1)), change[kept])


def with_precision(form: Form, N: Array, weights: Array) -> Form:
    """The form of P + N diag(weights) Nᵀ; raises LinAlgError unless that is positive definite."""
    if not len(weights):
        return form
    N = N * np.sqrt(np.abs(weights))
    signs = np.sign(weights)
    solved = form.solve(N)
    sizes, axes = np.linalg.eigh(np.diag(signs) + N.T @ solved)
    if np.count_nonzero(sizes < 0) != np.count_nonzero(signs < 0):  # by Haynsworth's formula
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return updated(form, solved, -axes / sizes @ axes.T)


def _moves_and_whitener(form: Form, positions: Array) -> tuple[Array, Array]:
    """`principal_moves`, and the inverse of their rows at these positions."""
    columns = form.solve(units(form.dim, positions))
    whitener = inverse_cholesky(columns[positions])
    return columns @ whitener.T, whitener


def principal_moves(form: Form, positions: Array) -> Array:
    """Columns that move these coefficients by one sd each, with the others following."""
    return _moves_and_whitener(form, positions)[0]


def with_marginal(form: Form, positions: Array, covariance: Array, spread: Array) -> Form:
    """The form in which these coefficients have this covariance, plus spread spreadᵀ.

    Before that is added, the other coefficients follow these as they did.
    """
    if not (len(positions) or spread.size):
        return form
    if type(form) is Dense and not form.lower and form.dim <= _MOST_REFACTORED:
        given = map(np.ascontiguousarray, (form.root.T, positions, covariance, spread))
        return Dense(root_with_marginal(*given).T, False)
    if len(positions) == form.dim:
        order = positions.argsort()
        total = covariance[order[:, None], order] + spread @ spread.T
        # Run backwards, Cholesky's method gives an upper root, as a fit's own is.
        return Dense(np.asfortranarray(cholesky(total[::-1, ::-1])[::-1, ::-1]), False)
    if spread.shape[1] > 2 * form.dim:  # the same product, from fewer columns
        spread = np.transpose(np.linalg.qr(spread.T, "r"))
    middle = np.eye(len(positions) + spread.shape[1])
    if not len(positions):
        return updated(form, spread, middle)
    moves, whitener = _moves_and_whitener(form, positions)
    own = slice(len(positions))
    middle[own, own] = whitener @ covariance @ whitener.T - middle[own, own]
    return updated(form, np.concatenate([moves, spread], 1), middle)
