"""The sparse form: exact, through a sparse Cholesky factor of the precision.

Centring would fill the precision, so it is held in the blocks' own coordinates, whose intercept is
θ₀ - shift · slopes. A prior on θ₀ is dense there, but of rank one. So the precision is

    [[S, B], [Bᵀ, D]] + V Vᵀ,

with a sparse S, a border of a few dense columns, and a thin V. `bordered.py` factors that.
"""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import PatternGram
from fastapprox.design.pattern import Entries, Pattern, find_pattern
from fastapprox.design.pattern_variances import RowForms
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.bordered import Bordered
from fastapprox.gaussian.cholesky import Cholesky
from fastapprox.gaussian.conditional import NONE_HELD
from fastapprox.gaussian.dense import dense_blend
from fastapprox.gaussian.form import Form, Precision, Rooted, units
from fastapprox.gaussian.split import Split
from fastapprox.kernels import linalg
from fastapprox.kernels import pattern as kernels
from fastapprox.kernels.runtime.jit import frozen


def pattern_of(rows: Rows, prior: Precision, budget: float = np.inf) -> Pattern | None:
    """The pattern of the posterior's precision; None if it is dense, or far over ``budget``.

    It serves any prior whose sparse matrix stores no entry that this one's does not.
    """
    split = prior.split(rows.shift)
    if split is None:
        return None
    return find_pattern(rows, split.entries, np.asarray(split.thin.any(1)), budget)


@dataclass(frozen=True, eq=False)
class Sparse(Rooted):
    """A precision on a pattern. Its factor and inverse are found when first needed.

    That first use raises LinAlgError if it is not positive definite.

    Attributes
    ----------
    pattern : Pattern
    values : ndarray
        S, B and D.
    thin : ndarray of shape (places, k)
        V.
    apart : ndarray
        The precision of each coefficient that has no place in the pattern.
    shift : ndarray of shape (d,) or None
    held : ndarray
        The positions of the coefficients that it is conditional on; see `gaussian.conditional`.
    """

    pattern: Pattern
    values: Array
    thin: Array
    apart: Array
    shift: Array | None
    held: Array = field(default_factory=lambda: NONE_HELD)

    _factor_kind: ClassVar[type[Cholesky]] = Cholesky

    @classmethod
    def from_gram(
        cls,
        pattern: Pattern,
        gram: Array,
        prior: Split,
        shift: Array | None,
        held: Array = NONE_HELD,
    ) -> "Sparse":
        """Add the prior, but for its last term, to the sums of a `PatternGram`, in place."""
        i, j, values = prior.entries
        loose = np.zeros(pattern.dim)
        if not kernels.add_entries(pattern.locate(i, j), frozen(i), frozen(j), values, gram, loose):
            raise ValueError("The prior has entries outside the pattern that was found for it.")
        thin = prior.thin.take(pattern.order, 0)
        return cls(pattern, gram, thin, loose[pattern.apart], shift, held)

    @classmethod
    def from_curvature(
        cls, pattern: Pattern, rows: Rows, tau: PerRow, prior: Precision
    ) -> "Sparse":
        """The form whose precision is ``prior`` + Zᵀ diag(τ) Z."""
        split = prior.split(rows.shift)
        assert split is not None and not len(split.weights)
        gram = PatternGram(pattern, rows.intercept).of(rows, tau)
        return cls.from_gram(pattern, gram, split, rows.shift)

    def borrow_factor(self, other: "Sparse") -> None:
        """Take the factor of S from a form on this pattern that has the same S, if it has."""
        if "_cholesky" not in vars(other):  # S was singular, which the first use is to report
            return
        if all(map(np.array_equal, self._sparse_block, other._sparse_block)):
            vars(self).update(_cholesky=other._cholesky)

    @cached
    def _is_held(self) -> Array:
        marks = np.zeros(self.dim, bool)
        marks[self.held] = True
        return marks

    @property
    def _sparse_block(self) -> tuple[Array, Array, Array]:
        """S below and on its diagonal, and a mark for each held column."""
        below, panel, _ = self.pattern.parts(self.values)
        return below, panel[:, 0], self._is_held[self.pattern.order[: self.pattern.size]]

    @cached
    def _cholesky(self) -> Cholesky:
        return self._factor_kind.given(self.pattern, *self._sparse_block)

    @cached
    def _factor(self) -> Bordered:
        if not (self.apart > 0).all():
            raise np.linalg.LinAlgError("a coefficient has neither rows nor a prior")
        held = self._is_held[self.pattern.order[self.pattern.size :]].nonzero()[0]
        return Bordered.of(self._cholesky, self.values, self.thin, held)

    @cached
    def _apart_variances(self) -> Array:
        return np.where(self._is_held[self.pattern.apart], 0.0, 1 / self.apart)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.pattern.dim

    @property
    def growing_cost(self) -> float:
        """What it cost to factor, in multiply-adds."""
        return self.pattern.cost

    def distance(self, move: Array) -> float:
        """The Mahalanobis length, which bounds the shift in every contrast."""
        return math.sqrt(max(float(move @ self.times(move)), 0))

    @cached
    def log_det(self) -> float:
        """Log det P, which a shear does not change."""
        return self._factor.log_det + float(np.log(self.apart[self._apart_variances > 0]).sum())

    @cached
    def _intercepts(self) -> Array:
        """The places of the intercepts that the shift moves."""
        places = self.pattern.places
        return places[:0] if self.shift is None else places[:: len(self.shift) + 1]

    @cached
    def _shifts(self) -> Array:
        """For each intercept, the shift at each place. A column with no place has no shift."""
        assert self.shift is not None
        predictor, column = np.divmod(self.pattern.order, len(self.shift) + 1)
        own = predictor == np.arange(len(self._intercepts))[:, None]
        return own * np.concatenate([[0.0], self.shift])[column]

    def _gathered(self, V: Array) -> Array:
        return np.asarray(V, np.float64).reshape(self.dim, -1).take(self.pattern.order, 0)

    def _scattered(self, placed: Array, V: Array, factors: Array) -> Array:
        """``placed`` by coefficient; for those apart, ``V`` times these factors."""
        out = np.empty((self.dim, placed.shape[1]))
        apart = self.pattern.apart
        out[self.pattern.order] = placed
        if len(apart):
            out[apart] = V.reshape(out.shape)[apart] * factors[:, None]
        return out.reshape(V.shape)

    def _shear(self, placed: Array, sign: float) -> Array:
        """Points, from the blocks' coordinates to the centred ones, in place; -1 goes back."""
        if self.shift is not None:
            placed[self._intercepts] += sign * (self._shifts @ placed)
        return placed

    def _shear_gradients(self, placed: Array, sign: float) -> Array:
        """The transpose of `_shear`."""
        if self.shift is not None:
            placed += np.dot(self._shifts.T, sign * placed[self._intercepts])
        return placed

    def color(self, E: Array) -> Array:
        """R E."""
        placed = self._shear(self._factor.color(self._gathered(E)), 1)
        return self._scattered(placed, E, np.sqrt(self._apart_variances))

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        placed = self._factor.color_transpose(self._shear_gradients(self._gathered(V), 1))
        return self._scattered(placed, V, np.sqrt(self._apart_variances))

    def solve(self, V: Array) -> Array:
        """Σ V."""
        placed = self._factor.solve(self._shear_gradients(self._gathered(V), 1))
        return self._scattered(self._shear(placed, 1), V, self._apart_variances)

    def times(self, V: Array) -> Array:
        """P V."""
        pattern = self.pattern
        size = self.pattern.size
        placed = self._shear(self._gathered(V), -1)
        below, panel, corner = pattern.parts(self.values)
        top = placed[:size]
        bottom = placed[size:]
        out = self.thin @ (self.thin.T @ placed)
        out[:size] += panel[:, :1] * top + panel[:, 1:] @ bottom
        out[size:] += panel[:, 1:].T @ top + (corner + np.tril(corner, -1).T) @ bottom
        kernels.add_times(pattern.starts, pattern.rows, frozen(below), top, out)
        return self._scattered(self._shear_gradients(out, -1), V, self.apart)

    def split(self, *shifts: Array | None) -> Split | None:
        """P as sparse entries and a thin factor, in coordinates that ``shifts`` shear."""
        return self._split.sheared(*shifts, None if self.shift is None else -self.shift)

    @cached
    def _split(self) -> Split:
        apart = self.pattern.apart
        thin = np.zeros((self.dim, self.thin.shape[1]))
        thin[self.pattern.order] = self.thin
        parts = zip(self.pattern.entries(self.values), (apart, apart, self.apart), strict=True)
        return Split.plain(Entries(*map(np.concatenate, parts)), thin)

    def _stored_diagonal(self) -> Array:
        _, panel, corner = self.pattern.parts(self.values)
        return np.concatenate([panel[:, 0], corner.diagonal()])

    def _by_coefficient(self, placed: Array, apart: Array) -> Array:
        out = np.empty(self.dim)
        out[self.pattern.order] = placed
        out[self.pattern.apart] = apart
        return out

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        diagonal = self._stored_diagonal()
        thin = self._shear_gradients(self.thin.copy(), -1)
        _, panel, corner = self.pattern.parts(self.values)
        for k, at in enumerate(self._intercepts - self.pattern.size):
            shift = self._shifts[k]
            first = np.concatenate([panel[:, 1 + at], corner[:, at]])
            diagonal += shift * (shift * corner[at, at] - 2 * first)
        return self._by_coefficient(diagonal + np.einsum("ij,ij->i", thin, thin), self.apart)

    def inflation(self) -> Array:
        """Σᵢᵢ Pᵢᵢ at each place, before the shear: it bounds the growth of rounding errors."""
        return self._stored_diagonal() * self._placed_variances

    def pivot_inflation(self) -> Array:
        """The same given all earlier places: about as telling, and it needs no inverse."""
        cholesky = self._factor.cholesky
        corner = self._factor.corner
        roots = np.concatenate([cholesky.reciprocals, corner.diagonal(1)])
        return self._stored_diagonal() * roots**2

    def blended(self, prior: Precision, keep: float) -> tuple[Form, Precision]:
        """The form of keep P + (1 - keep) prior, and the prior. It is dense if that is."""
        split = prior.split(self.shift)
        pattern = self.pattern
        if split is None or len(split.weights):
            return dense_blend(self, prior, keep), prior
        entries = split.entries._replace(values=(1 - keep) * split.entries.values)
        form = Sparse.from_gram(
            pattern, keep * self.values, split._replace(entries=entries), self.shift
        )
        thin = np.hstack([math.sqrt(keep) * self.thin, math.sqrt(1 - keep) * form.thin])
        if thin.shape[1] > 1:  # both are the intercepts' prior, so a chain's rank stays as it is
            _, sizes, axes = np.linalg.svd(thin, full_matrices=False)
            thin = thin @ axes[sizes > 1e-12 * sizes[0]].T
        return replace(form, thin=thin, apart=form.apart + keep * self.apart), prior

    def ridged(self, share: float) -> "Sparse":
        """The form whose diagonal, before the shear, is larger by this share."""
        values = self.values.copy()
        _, panel, corner = self.pattern.parts(values)
        panel[:, 0] *= 1 + share
        corner[np.diag_indices(len(corner))] *= 1 + share
        return replace(self, values=values)

    @cached
    def _table(self) -> Array:
        """T at each place, with the diagonal of S⁻¹ in its spare column."""
        return self._factor.table()

    @cached
    def _placed_variances(self) -> Array:
        return self._table[:, 0] + np.square(self._table) @ self._factor.signs

    @cached
    def _variances(self) -> Array:
        out = self._by_coefficient(self._placed_variances, self._apart_variances)
        if self.shift is not None:
            picks = self._shear_gradients(units(len(self.thin), self._intercepts), 1)
            root = self._factor.color_transpose(picks)
            out[self.pattern.order[self._intercepts]] = np.einsum("ij,ij->j", root, root)
        return out

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._variances

    def entries(self, i: Array, j: Array) -> Array:
        """Σ at these rows and columns. Each column with an entry off the pattern takes a solve."""
        pattern = self.pattern
        inverse = self._factor.cholesky.inverse
        table = self._table
        out = np.zeros(len(i))
        sheared = np.zeros(self.dim, bool)
        sheared[pattern.order[self._intercepts]] = True
        i, j = np.where(sheared[i], [j, i], [i, j])
        same = i == j
        slots = pattern.locate(i, j)
        out[same] = self._variances[i[same]]
        first = pattern.places[i]
        second = pattern.places[j]
        tied = ~same & (first >= 0) & (second >= 0)
        solved = tied & ((slots < 0) | sheared[j])
        known = np.flatnonzero(tied & ~solved)
        out[known] = (
            table.take(first[known], 0) * table.take(second[known], 0)
        ) @ self._factor.signs
        known = known[slots[known] < len(inverse.below)]
        out[known] += inverse.below[slots[known]]
        wanted = np.flatnonzero(solved)
        columns, which = np.unique(j[wanted], return_inverse=True)
        for part in linalg.tiles(len(columns), step=max(1, min(64, 2**23 // self.dim))):
            now = (part.start <= which) & (which < part.stop)
            solution = self.solve(units(self.dim, columns[part]))
            out[wanted[now]] = solution[i[wanted[now]], which[now] - part.start]
        return out

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        blocks = np.arange(self.dim).reshape(predictors, -1)
        k, j = np.triu_indices(predictors, 1)
        crossed = self.entries(blocks[k].ravel(), blocks[j].ravel()).reshape(-1, blocks.shape[1])
        return super().summed_variances(predictors) + 2 * crossed.sum(0)

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """By look-up for rows like those fitted, and else by a short solve."""
        below = self._factor.cholesky.inverse.below
        signs = self._factor.signs
        forms = RowForms(
            self.pattern, below, self._table, signs, self._unplaced_variances, self._add_forms
        )
        return forms.as_pass(rows, predictors, self.shift)

    @cached
    def _unplaced_variances(self) -> Array:
        return frozen(self._by_coefficient(np.zeros(len(self.thin)), self._apart_variances))

    def _add_forms(self, *given: Any) -> None:
        self._factor.cholesky.add_forms(*given)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: vars(self)[each.name] for each in fields(self)}
