"""How a regression's coefficients divide among the blocks of `kernels.engine`."""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.objective import Regression
from fastapprox.kernels.engine.terms import EFFECTS, LEVELS
from fastapprox.priors.level_covariance import LevelCovariance

_NO_TERMS = np.empty((0, 6), np.int64)
_MOST_DENSE = 64  # coefficients, up to which a dense factor is the quicker to make and to use


class _Learned(NamedTuple):
    """A term's covariance, its coefficients' positions (effects, levels), and its values'."""

    covariance: LevelCovariance
    positions: Array
    values: range


class Structure(NamedTuple):
    """First come the group terms, by size; then learned terms on fixed effects; then the rest.

    Attributes
    ----------
    order : ndarray
        The positions of all coefficients.
    layout : ndarray
        As in `Terms`.
    covariances : list of LevelCovariance
        Of the learned terms.
    factors : int
        How many of those are group terms.
    effects, levels : int
        Of the leading factor; 0 if there is none.
    sparse_slots : int
        How many group effects a row has.
    known : int
        How many coefficients, which are the last, have a known prior.
    """

    order: Array
    layout: Array
    covariances: list[LevelCovariance]
    factors: int
    effects: int
    levels: int
    sparse_slots: int
    known: int

    @classmethod
    def of(cls, objective: Regression) -> "Structure | None":
        """None unless each group term is learned, and every learned term has levels alike."""
        fixed = objective.rows.p - objective.levels
        known = np.arange(fixed)
        if not objective.terms.hyperparameters:
            return None if objective.levels else cls(known, _NO_TERMS, [], 0, 0, 0, 0, fixed)
        if objective.leading_prior.sd is None:
            return None
        factors = list[_Learned]()
        shrunk = list[_Learned]()
        values = range(0)
        for term in objective.terms.terms:
            if not (count := len(term.hyperparameters)):
                continue
            if not (covariance := term.level_covariance):
                return None
            values = range(values.stop, values.stop + count)
            learned = _Learned(covariance, term.positions.reshape(-1, covariance.effects).T, values)
            if term.is_group_term:
                factors.append(learned)
            elif term.positions.max() < fixed:
                shrunk.append(learned)
                known = np.setdiff1d(known, term.positions, assume_unique=True)
        if sum(each.positions.size for each in factors) != objective.levels:
            return None
        factors.sort(key=lambda each: -each.positions.size)
        return cls._of_terms(factors + shrunk, len(factors), known)

    @classmethod
    def _of_terms(cls, learned: list[_Learned], factors: int, known: Array) -> "Structure":
        rows = []
        first = 0
        for covariance, positions, values in learned:
            rows.append((covariance.kind, *positions.shape, values.start, len(values), first))
            first += positions.size
        order = np.concatenate([*(each.positions.ravel() for each in learned), known])
        covariances = [each.covariance for each in learned]
        effects = rows[0][EFFECTS] if factors else 0
        levels = rows[0][LEVELS] if factors else 0
        slots = sum(row[EFFECTS] for row in rows[:factors])
        layout = np.array(rows, np.int64)
        return cls(order, layout, covariances, factors, effects, levels, slots, len(known))

    @property
    def is_dense(self) -> bool:
        """Whether the posterior is to be held in the dense form."""
        return len(self.order) <= max(_MOST_DENSE, 2 * len(self.core))

    @property
    def leading(self) -> Array:
        """The positions of the leading factor's effects, of shape (effects, levels)."""
        return self.order[: self.effects * self.levels].reshape(self.effects, self.levels)

    @property
    def core(self) -> Array:
        """The positions of the core's coefficients."""
        return self.order[self.effects * self.levels :]
