"""The n x n form: a posterior that differs from its prior only in the span of the rows.

With prior sds S, let X S² Xᵀ = L Lᵀ. Then Q = S Xᵀ L⁻ᵀ has orthonormal columns, and the data see
the slopes only through u = Qᵀ S⁻¹ w, whose design is L and whose prior is N(0, I). So any method
fits the small problem, and the rest of the space keeps its prior. A few *kept* coefficients (the
intercept, and columns on a far larger scale) join the small problem as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design import variances, wide
from fastapprox.design.blocks import Block
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.pattern import core_cost
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.dense import Dense, dense_blend, triangular_solve
from fastapprox.gaussian.exchangeable import Exchangeable, coupling, mixed
from fastapprox.gaussian.form import Form, Precision, Whitening, scaled, units
from fastapprox.kernels import linalg


@dataclass(frozen=True, eq=False)
class Basis:
    """The map between one predictor's p coefficients and the small problem's.

    Attributes
    ----------
    rows : LocalRows
    sd : ndarray of shape (p,)
        S, with zeros for the kept coefficients.
    kept : ndarray of int
    inverse : ndarray of shape (n, n)
        L⁻¹.
    """

    rows: LocalRows
    sd: Array
    kept: Array
    inverse: Array

    @property
    def size(self) -> int:
        """The small problem's coefficients, kept ones first."""
        return len(self.kept) + self.rows.n

    def design(self) -> Array:
        """The small problem's: the kept columns, then L."""
        L = triangular_solve(self.inverse, True, np.eye(self.rows.n))
        return np.hstack([_picker(self.rows, self.kept)(self.rows.block), L])

    def project(self, V: Array, scale: Array, predictors: int) -> Array:
        """The kept entries of V, then L⁻¹ X diag(scale) V, for each predictor."""
        parts = []
        for block in V.reshape(predictors, len(self.sd), -1):
            products = self.rows.times(scaled(scale, block))
            parts += [block[self.kept], linalg.triangular_times(self.inverse, True, products)]
        return np.concatenate(parts)

    def lift(self, U: Array, scale: Array, predictors: int) -> Array:
        """The transpose of `project`."""
        parts = []
        count = len(self.kept)
        for block in U.reshape(predictors, self.size, -1):
            factors = linalg.triangular_times(self.inverse.T, False, block[count:])
            parts.append(scaled(scale, self.rows.transposed_times(factors)))
            parts[-1][self.kept] = block[:count]
        return np.concatenate(parts)


def _picker(rows: Rows, kept: Array) -> Callable[[Block], Array]:
    """What takes these columns of the design from a block. An intercept is always the first."""
    columns = kept[rows.intercept :] - rows.intercept
    ones = int(rows.intercept)
    shift = 0 if rows.shift is None else rows.shift[columns]

    def pick(block: Block) -> Array:
        out = np.ones((block.shape[0], len(kept)))
        if len(columns):
            out[:, ones:] = block.take(columns) - shift
        return out

    return pick


@dataclass(frozen=True, eq=False)
class Subspace(Form):
    """``inner`` is the small problem's covariance."""

    basis: Basis
    inner: Dense

    @property
    def _predictors(self) -> int:
        return self.inner.dim // self.basis.size

    @cached
    def _free(self) -> Array:
        """1 for the small problem's coefficients whose prior is N(0, 1), and 0 for kept ones."""
        return np.tile(np.arange(self.basis.size) >= len(self.basis.kept), self._predictors) * 1.0

    @cached
    def _inverse_sd(self) -> Array:
        sd = self.basis.sd
        return np.divide(1, sd, out=np.zeros(len(sd)), where=sd > 0)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self._predictors * len(self.basis.sd)

    @cached
    def log_det(self) -> float:
        """Log det P."""
        sd = self.basis.sd
        m = self._predictors
        untouched = (len(sd) - self.basis.size) * np.linalg.slogdet(coupling(m))[1]
        return self.inner.log_det - float(2 * m * np.log(sd[sd > 0]).sum() + untouched)

    @property
    def growing_cost(self) -> float:
        """What it cost to factor, in multiply-adds."""
        return core_cost(self.inner.dim)

    def owned(self) -> "Subspace":
        """With its own copy of the rows."""
        return replace(self, basis=replace(self.basis, rows=self.basis.rows.owned()))

    def blended(self, prior: Precision, keep: float) -> tuple[Form, Precision]:
        """The form of keep P + (1 - keep) prior, and the prior. Dense under any but its own."""
        m = self._predictors
        basis = self.basis
        kept = (len(basis.sd) * np.arange(m)[:, None] + basis.kept).ravel()
        among_kept = prior.times(units(self.dim, kept))[kept]

        # Its own prior is independent of the kept coefficients, and has the basis's sds elsewhere.
        sd = np.tile(basis.sd, m)
        others = np.where(basis.sd > 0, basis.sd, np.inf)
        probe = np.cos(np.arange(self.dim)) * np.minimum(sd, 1e100)
        probe[kept] = np.maximum(among_kept.diagonal(), 1e-200) ** -0.5
        gap = (prior.times(probe) - Exchangeable(others, m).times(probe)) * sd
        if not np.abs(gap).max() < 1e-9:
            return dense_blend(self, prior, keep), prior

        small = np.zeros((self.inner.dim, self.inner.dim))
        standard = np.where(np.arange(basis.size) < len(basis.kept), np.inf, 1.0)
        Exchangeable(standard, m).add_precision(small)
        places = np.flatnonzero(self._free == 0)
        small[np.ix_(places, places)] = among_kept
        own = np.zeros_like(small)
        self.inner.add_precision(own)
        return Subspace(basis, Dense.from_precision(keep * own + (1 - keep) * small)), prior

    def _apply(
        self, V: Array, left: Array, right: Array, mix: Array, inner: Callable[[Array], Array]
    ) -> Array:
        """Left (mix ⊗ I + Q (inner - mix ⊗ I) Qᵀ) right V: the shape of Σ, P and the root."""
        m = self._predictors
        basis = self.basis
        small = basis.project(V, basis.sd * right, m)
        change = inner(small) - mixed(mix, scaled(self._free, small))
        outside = mixed(mix, scaled(np.tile(left * right, m), V))
        return outside + basis.lift(change, basis.sd * left, m).reshape(V.shape)

    def solve(self, V: Array) -> Array:
        """Σ V."""
        sd = self.basis.sd
        return self._apply(V, sd, sd, coupling(self._predictors), self.inner.solve)

    def times(self, V: Array) -> Array:
        """P V."""
        mix = np.linalg.inv(coupling(self._predictors))
        return self._apply(V, self._inverse_sd, self._inverse_sd, mix, self.inner.times)

    def whitening(self) -> Whitening:
        """By a root with the shape of Σ."""
        # Where rows repeat, Q has short columns; a root shaped like the inner one cancels there.
        mix = Dense.from_precision(np.linalg.inv(coupling(self._predictors))).root
        mix = np.linalg.cholesky(coupling(self._predictors)) if self.inner.lower else mix
        sd = self.basis.sd
        ones = np.ones(len(self.basis.sd))
        return Whitening(
            lambda E: self._apply(E, sd, ones, mix, self.inner.color),
            lambda V: self._apply(V, ones, sd, mix.T, self.inner.color_transpose),
            self._white_noise,
        )

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        return self.whitening().color(self._white_noise(rng, k))

    def _diagonal(self, small: Array, outside: float, scale: Array) -> Array:
        """The diagonal of Σ or P, from the small problem's lower triangle."""
        basis = self.basis
        count = len(self.basis.kept)
        parts = []
        for k in range(len(small) // basis.size):
            own = slice(k * basis.size, (k + 1) * basis.size)
            block = linalg.mirror(small[own, own].copy())
            change = block[count:, count:] - outside * np.eye(basis.rows.n)
            for _ in range(2):
                change = linalg.triangular_times(basis.inverse.T, False, change.T)
            forms = np.zeros(len(scale))
            slopes = slice(int(basis.rows.intercept), None)
            forms[slopes] = wide.column_forms(basis.rows, change, basis.sd[slopes] ** 2 / outside)
            parts.append(scale**2 * (outside + basis.sd**2 * forms))
            parts[-1][basis.kept] = block.diagonal()[:count]
        return np.concatenate(parts)

    @cached
    def _variances(self) -> Array:
        small = linalg.triangular_square(self.inner.root, self.inner.lower)
        return self._diagonal(small, 1.0, self.basis.sd)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._variances

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        root = self.inner.root.reshape(predictors, self.basis.size, -1).sum(0)
        return self._diagonal(root @ root.T, coupling(predictors).sum(), self.basis.sd)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        small = np.zeros((self.inner.dim, self.inner.dim))
        self.inner.add_precision(small)
        outside = np.linalg.inv(coupling(self._predictors))[0, 0]
        return self._diagonal(small, outside, self._inverse_sd)

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row: the prior's, with the part in the span replaced."""
        basis = self.basis
        weights = self.basis.sd**2
        m = predictors
        outside = variances.by_diagonal(rows, weights, 1).step
        cross = wide.cross_products(basis.rows, rows, weights[rows.intercept :])
        kept = _picker(rows, basis.kept)
        mix = coupling(m)

        def step(_: None, block: Block) -> Array:
            spanned = linalg.triangular_times(basis.inverse, True, cross(block))
            small = np.vstack([kept(block).T, spanned]).T
            roots = np.stack([small @ root for root in np.split(self.inner.root, m)], axis=1)
            rest = np.maximum(outside(None, block) - np.einsum("ij,ij->j", spanned, spanned), 0)
            out = np.einsum("iak,ibk->iab", roots, roots) + rest[:, None, None] * mix
            return out.ravel() if m == 1 else out

        extra = basis.size * m * m + (0 if rows.sparse and basis.rows.sparse else rows.d)
        shape = () if m == 1 else (m, m)
        least = max(1, 2**22 // extra)
        return Pass(step, per_row=shape, cost=basis.size, extra=extra, least_rows=least)


def choose_kept(rows: LocalRows, sd: Array, extent: Array, present: Array) -> Array:
    """The intercept, and columns whose prior effect would drown the others' in X S² Xᵀ."""
    if (sd * extent)[rows.intercept :].max() <= 100:
        return np.arange(int(rows.intercept))
    effect = (sd * sd * Curvature(rows, present).diagonal())[rows.intercept :]
    most = min(rows.n, rows.d - rows.n)
    ordinary = np.partition(effect, rows.d - most - 1)[rows.d - most - 1]
    heavy = np.flatnonzero(effect > 1e4 * max(ordinary, rows.n))
    return np.concatenate([np.arange(int(rows.intercept)), heavy + rows.intercept])


def span(rows: LocalRows, sd: Array, kept: Array) -> tuple[Basis, Array, Array]:
    """The basis for these rows and prior sds, the small problem's design, and the ridge in it."""
    sd = sd.copy()
    sd[kept] = 0
    products = wide.row_products(rows, sd[rows.intercept :] ** 2)
    design = np.zeros((rows.n, len(kept) + rows.n))
    design[:, : len(kept)] = _picker(rows, kept)(rows.block)
    # Centred or repeated rows make the matrix singular. A ridge at the level of its rounding error
    # amounts to that much noise in each linear predictor.
    ridge = 1e-13 * rows.n * (products.diagonal() + np.median(products.diagonal())) + 1e-200
    products.flat[:: rows.n + 1] += ridge
    inverse = linalg.inverse_cholesky(products, design[:, len(kept) :])
    return Basis(rows, sd, kept, inverse), design, ridge
