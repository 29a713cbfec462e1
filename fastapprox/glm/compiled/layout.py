"""A regression as the plain arrays of `kernels.engine`, and the way back to its coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.form import units
from fastapprox.glm.objective import Regression
from fastapprox.kernels.engine.design import Design, place_sparse
from fastapprox.kernels.engine.evidence import Part
from fastapprox.kernels.engine.laplace import Plan
from fastapprox.kernels.engine.terms import LEVELS, Terms
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run
from fastapprox.priors.level_covariance import LevelCovariance
from fastapprox.priors.terms import PriorTerm

_PART_ROWS = 8192  # whose vectors stay in cache for a whole trial


@dataclass(frozen=True, eq=False)
class Learned:
    """A learned term of the prior.

    Attributes
    ----------
    term : PriorTerm
    covariance : LevelCovariance
    first_value : int
        Where its hyperparameters begin.
    positions : ndarray of shape (effects, levels)
    """

    term: PriorTerm
    covariance: LevelCovariance
    first_value: int
    positions: Array


@dataclass(frozen=True, eq=False)
class Structure:
    """How a regression's coefficients divide among the kernels' blocks.

    Attributes
    ----------
    factors : list of Learned
        The group terms, with the largest first.
    shrunk : list of Learned
        The learned terms on fixed effects.
    known : ndarray
        The positions of the other fixed effects.
    """

    factors: list[Learned]
    shrunk: list[Learned]
    known: Array

    @classmethod
    def of(cls, objective: Regression) -> "Structure | None":
        """None unless each group term is learned, and every learned term has levels alike."""
        fixed = objective.rows.p - objective.levels
        if not objective.terms.hyperparameters:
            return None if objective.levels else cls([], [], np.arange(fixed))
        if objective.prior.sd is None:
            return None
        factors, shrunk = list[Learned](), list[Learned]()
        known = np.ones(fixed, bool)
        first_value = 0
        for term in objective.terms.terms:
            if not term.hyperparameters:
                continue
            if not (covariance := term.level_covariance):
                return None
            positions = term.positions.reshape(-1, covariance.effects).T
            learned = Learned(term, covariance, first_value, positions)
            first_value += len(term.hyperparameters)
            if term.is_group_term:
                factors.append(learned)
            elif term.positions.max() < fixed:
                shrunk.append(learned)
                known[term.positions] = False
        covered = sum(each.positions.size for each in factors) == objective.levels
        factors.sort(key=lambda each: -each.positions.size)
        return cls(factors, shrunk, known.nonzero()[0]) if covered else None

    @property
    def leading(self) -> Array:
        """The positions of the leading factor's effects, of shape (effects, levels)."""
        return self.factors[0].positions if self.factors else np.empty((0, 0), np.intp)

    @property
    def dense(self) -> Array:
        """The positions of the fixed effects, in the core's order."""
        return np.concatenate([*(each.positions.ravel() for each in self.shrunk), self.known])

    @property
    def core(self) -> Array:
        """The positions of the core's coefficients."""
        return np.concatenate([*(each.positions.ravel() for each in self.factors[1:]), self.dense])

    @property
    def sparse_slots(self) -> int:
        """How many group effects a row has."""
        return sum(len(each.positions) for each in self.factors)


def _slots(rows: LocalRows, structure: Structure, core: Array) -> tuple[Array, Array, Array]:
    """The fields ``values``, ``places`` and ``levels`` of a `Design`."""
    effects, level_count = structure.leading.shape
    dense = structure.dense
    slot_of = np.empty(rows.p, np.uint32)
    index_of = np.empty(rows.p, np.uint32)  # a leading effect's level, and else the place
    index_of[structure.leading] = np.arange(level_count)
    index_of[core] = np.arange(effects, effects + len(core))
    columns_by_slot = [columns for each in structure.factors for columns in each.positions]
    for slot, columns in enumerate(columns_by_slot):
        slot_of[columns] = slot
    slot_of[dense] = np.arange(len(columns_by_slot), len(columns_by_slot) + len(dense))

    # A row with no entry in a slot has a zero there, in the slot's first column.
    firsts = np.array([*(columns[0] for columns in columns_by_slot), *dense], np.intp)
    places = index_of[firsts, None].repeat(rows.n, 1)
    values = np.zeros(places.shape)
    skip = int(rows.intercept)
    values[slot_of[:skip]] = 1.0
    block = rows.block
    if isinstance(block, DenseBlock) and not effects:
        values[slot_of[skip:]] = (block.X - block.centre).T
    else:
        parts = block.parted()
        if parts.dense_columns.max(initial=-1) + skip >= len(dense):  # a factor of one level
            parts = parts.merged().parted()
        place_sparse(*parts.sparse.arrays, slot_of[skip:], index_of[skip:], values, places)
        values[slot_of[parts.dense_columns + skip]] = parts.dense.X.T
    if rows.shift is not None:
        for slot, shift in zip(slot_of[1 : len(dense)].tolist(), rows.shift.tolist(), strict=False):
            values[slot] -= shift
    levels = places[:effects].max(0, initial=0)
    places[:effects] = np.arange(effects)[:, None]
    return values, places, levels


def _terms(objective: Regression, structure: Structure, core: Array) -> Terms:
    learned = [*structure.factors, *structure.shrunk]
    most = max((each.covariance.effects for each in learned), default=0)
    layout = np.empty((len(learned), 6), np.int64)
    bases = np.zeros((len(learned), most, most))
    scales = np.ones(objective.dim)
    first = 0
    for k, each in enumerate(learned):
        q, levels = each.positions.shape
        count = len(each.term.hyperparameters)
        layout[k] = each.covariance.kind, q, levels, each.first_value, count, first
        bases[k, :q, :q] = each.covariance.inverse_basis
        scales[each.term.positions] = each.covariance.units
        first += q * levels

    known = structure.known
    precision = np.zeros((len(core), len(core)))
    own = slice(len(core) - len(known), None)
    precision[own, own] = objective.prior.precision.times(units(objective.dim, known))[known]
    return Terms(layout, bases, scales[core], precision, objective.prior.mean[core])


@dataclass(frozen=True, eq=False)
class Layout:
    """The parts of a regression, which share no row and no level.

    Attributes
    ----------
    parts : list of Part
    rows : list of ndarray or slice
        Each part's.
    positions : list of ndarray
        Where each part's coefficients lie among the regression's.
    leading, core : ndarray
        As in `Structure`.
    """

    parts: list[Part]
    rows: Sequence[Array | slice]
    positions: list[Array]
    leading: Array
    core: Array

    @classmethod
    def whole(cls, objective: Regression, structure: Structure, plan: Plan) -> "Layout":
        """In one part."""
        likelihood = objective.likelihood
        assert isinstance(likelihood.rows, LocalRows)
        leading = structure.leading
        core = structure.core
        frequencies = NOTHING if likelihood.frequencies is None else likelihood.frequencies
        y, weight, offset = likelihood.data.arrays
        values, places, levels = _slots(likelihood.rows, structure, core)
        design = Design(
            values,
            places,
            levels,
            leading.shape[1],
            leading.shape[0],
            structure.sparse_slots,
            len(core),
            y,
            weight,
            offset,
            frequencies,
        )
        part = Part(design, likelihood.pointwise.handle, _terms(objective, structure, core), plan)
        return cls([part], [slice(None)], [np.concatenate([leading.ravel(), core])], leading, core)

    def divided(self) -> "Layout":
        """In runs of levels, if the whole core is held: Laplace's evidence is then their sum."""
        design, link, terms, plan = self.parts[0]
        n = len(design.levels)
        if n < 2 * _PART_ROWS or plan.held < design.core or plan.restricted or not design.effects:
            return self
        counts = np.bincount(design.levels, minlength=design.level_count)
        rows_before = np.concatenate([[0], np.cumsum(counts)])
        marks = np.arange(_PART_ROWS, n, max(_PART_ROWS, n // 2**15))
        edges = np.unique(np.r_[0, np.searchsorted(rows_before, marks), design.level_count])
        part_of = np.arange(len(edges) - 1, dtype=np.uint16).repeat(np.diff(edges))
        order = np.argsort(part_of[design.levels], kind="stable")
        runs = list(pairwise(edges.tolist()))
        shared = terms._replace(known_precision=terms.known_precision / len(runs))

        def part(first: int, last: int) -> Part:
            rows = order[rows_before[first] : rows_before[last]]
            vectors = design.y, design.weights, design.offset, design.frequencies
            own = Design(
                design.values.take(rows, 1),
                design.places[:, : len(rows)].copy(),  # which all rows have alike
                design.levels[rows] - np.uint32(first),
                last - first,
                design.effects,
                design.first_dense,
                design.core,
                *(frozen(v.reshape(n, -1)[rows].ravel()) if v.size else v for v in vectors),
            )
            layout = terms.layout.copy()
            layout[0, LEVELS] = last - first
            return Part(own, link, shared._replace(layout=layout), plan)

        return Layout(
            run(lambda ends: part(*ends), runs),
            [order[rows_before[first] : rows_before[last]] for first, last in runs],
            [np.append(self.leading[:, first:last], self.core) for first, last in runs],
            self.leading,
            self.core,
        )

    def gathered(self, vectors: Sequence[Array]) -> Array:
        """The regression's coefficients, from those of each part."""
        out = np.empty(self.leading.size + len(self.core))
        for positions, vector in zip(self.positions, vectors, strict=True):
            out[positions] = vector
        return out
