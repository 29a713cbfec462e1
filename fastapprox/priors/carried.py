"""An earlier posterior as a prior whose group sds can still be learned.

The earlier rows leave a posterior for the group terms' hyperparameters θ, and the coefficients'
Gaussian q given one value θ₀. The hyperprior is a normal fitted to the first. Given θ, the prior of
the coefficients w is the Gaussian that is proportional to q(w) N(w | θ) / N(w | θ₀).

That product, left unnormalised, could itself say what the earlier rows know of θ. But a quadratic
is a poor stand-in for a level's few binary rows, and Laplace's sds then end a quarter too small.
"""

from dataclasses import field, replace
from functools import cached_property

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.design.pattern import Entries, Pattern
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.coupled import coupled_entries
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.sparse import Sparse, pattern_of
from fastapprox.gaussian.split import Split
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.terms import Moments


@immutable(eq=False, kw_only=True)
class CarriedPrior(Prior):
    """Its ``terms`` are only the group terms that are learned.

    Attributes
    ----------
    given : GaussianPrior
        q, in the model's coordinates and with the prior of any new levels.
    values : ndarray
        θ₀.
    rows : Rows
        The model's, on whose pattern a sparse precision is held.
    centring : Centring
        The model's.
    """

    given: GaussianPrior
    values: Array
    rows: Rows
    centring: Centring
    _last: dict[bytes, Gaussian] = field(default_factory=dict, init=False)

    def at(self, values: Array) -> GaussianPrior:
        """The prior given the hyperparameters."""
        q = self._gaussian(values)
        return GaussianPrior(q._theta, q._form, source=q)

    def score(self, values: Array, moments: Moments) -> Score:
        """The score of all rows, less that of the earlier ones, which the normaliser removes."""
        # The moments rest on more rows than the batch has.
        after = super().score(values, replace(moments, rows=len(moments.mean)))
        before = self.earlier_score(values)
        information = np.maximum(after.information - before.information, 0)
        return Score(
            after.gradient - before.gradient, information, after.sds_per_unit, after.informed
        )

    def earlier_score(self, values: Array) -> Score:
        """That of the earlier rows, as far as their Gaussian tells."""
        q = self._gaussian(values)
        return super().score(values, Moments(q._theta, q._form, q._theta, self.predictors, q.dim))

    def _gaussian(self, values: Array) -> Gaussian:
        """A trial asks for the same one twice, and each takes a factorisation."""
        key = values[: len(self.values)].tobytes()
        if (q := self._last.get(key)) is None:
            q = self._changed(self._entries(values))
            self._last.clear()
            self._last[key] = q
        return q

    def _changed(self, entries: Entries) -> Gaussian:
        """With these entries for the group terms' precision, in place of those at θ₀."""
        i, j, _ = entries
        change = entries.values - self._entries_before.values
        form = self._with_added(Entries(i, j, change))
        mean = self.given.mean
        gradient = np.bincount(i, change * mean[j], len(mean))
        gradient += np.bincount(j, np.where(i == j, 0, change) * mean[i], len(mean))
        return Gaussian._of(mean - form.solve(gradient), form, self.centring)

    def _entries(self, values: Array) -> Entries:
        """The lower triangle of the group terms' own precision."""
        firsts = self.rows.p * np.arange(self.predictors)[:, None]
        parts = []
        for term, own in self.learned():
            at = (firsts + term.positions).ravel()
            lower = term.matrices.entries(term.weights(values[own])[0])
            lower = coupled_entries(lower, len(term.positions), self.predictors)
            parts.append((at[lower.i], at[lower.j], lower.values))
        return Entries(*map(np.concatenate, zip(*parts, strict=True)))

    @cached_property
    def _entries_before(self) -> Entries:
        return self._entries(self.values)

    def _with_added(self, added: Entries) -> Form:
        if self._sparse is None:
            lower = self._dense.copy()
            lower[added.i, added.j] += added.values
            return Dense.from_precision(lower)
        pattern, split = self._sparse
        entries = Entries(*map(np.concatenate, zip(split.entries, added, strict=True)))
        split = split._replace(entries=entries)
        return Sparse.from_gram(pattern, np.zeros(pattern.length), split, self.rows.shift)

    @cached_property
    def _sparse(self) -> tuple[Pattern, Split] | None:
        """The precision of q, unless it is dense."""
        split = self.given.precision.split(self.rows.shift)
        pattern = pattern_of(self.rows, self.given.precision) if self.rows.sparse else None
        return None if split is None or pattern is None else (pattern, split)

    @cached_property
    def _dense(self) -> Array:
        lower = np.zeros((len(self.given.mean),) * 2)
        self.given.precision.add_precision(lower)
        return lower
