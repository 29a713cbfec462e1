"""A regression as the plain arrays of `kernels.engine`, in parts that share no row and no level."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.kernels.engine.arrangement import (
    Columns,
    fill_slots,
    slots_and_indices,
    sorted_by_level,
)
from fastapprox.kernels.engine.condensing import condensed_rows
from fastapprox.kernels.engine.design import Design
from fastapprox.kernels.engine.evidence import Part
from fastapprox.kernels.engine.laplace import Plan
from fastapprox.kernels.engine.terms import FIRST_POSITION, LEVELS, Terms
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run

_PART_ROWS = 8192  # whose vectors stay in cache for a whole trial


def _sources(
    rows: LocalRows, structure: Structure, dense: int
) -> tuple[Columns, Array, Array, Array]:
    """The first arguments of `fill_slots`."""
    skipped = int(rows.intercept)
    parts = rows.block.parted()
    if len(parts.dense_columns) and parts.dense_columns[-1] + skipped >= dense:
        parts = parts.merged().parted()  # a factor of one level
    shift = NOTHING if rows.shift is None else frozen(rows.shift[: dense - skipped])
    columns = Columns(
        *parts.sparse.arrays, parts.dense.X, parts.dense_columns, shift, rows.intercept
    )
    factors = structure.layout[: structure.factors]
    slot_of, index_of = slots_and_indices(structure.order, factors)
    return columns, slot_of, index_of, factors


def _slots(rows: LocalRows, structure: Structure, dense: int) -> tuple[Array, Array]:
    """`Design.values`; and its ``levels``, above its ``places``."""
    first_dense = structure.sparse_slots
    skipped = int(rows.intercept)
    block = rows.block
    indices = np.zeros((1 + first_dense - structure.effects, rows.n), np.uint32)
    if isinstance(block, DenseBlock) and not first_dense:
        values = np.empty((dense, rows.n))
        values[:skipped] = 1.0
        np.subtract(block.X.T, block.centre[:, None], out=values[skipped:])
        return values[structure.order] if structure.covariances else values, indices

    values = np.zeros((first_dense + dense, rows.n))
    fill_slots(*_sources(rows, structure, dense), np.arange(rows.n), 0, values, indices)
    return values, indices


def _vectors(likelihood: Likelihood) -> tuple[Array, Array, Array, Array]:
    """The last fields of a `Design`."""
    frequencies = NOTHING if likelihood.frequencies is None else likelihood.frequencies
    y, weights, offset = likelihood.data.arrays
    return y, weights, offset, frequencies


def design_of(objective: Regression, structure: Structure) -> Design:
    """All the rows."""
    likelihood = objective.likelihood
    rows = likelihood.rows
    assert isinstance(rows, LocalRows)
    values, indices = _slots(rows, structure, rows.p - objective.levels)
    core = objective.dim - structure.effects * structure.levels
    sizes = structure.levels, structure.effects, core
    return Design(values, indices[1:], indices[0], *sizes, *_vectors(likelihood))


def _is_worth_condensing(design: Design, plan: Plan) -> bool:
    """Whether the loss is least squares with one factor at most, and far fewer rows would do."""
    slots, n = design.values.shape
    is_least_squares = plan.quadratic and len(design.y) == n  # and so has no sd for each row
    few = design.effects * design.level_count + slots
    return is_least_squares and not len(design.places) and 2 * few < n


def _condensed(design: Design, total: float) -> Design:
    """The few rows, which share the ``total`` frequency."""
    columns, levels = condensed_rows(design)
    frequencies = np.empty(len(levels))
    frequencies.fill(total / len(levels))
    sizes = design.level_count, design.effects, design.core
    vectors = frozen(columns[-1]), NOTHING, NOTHING, frozen(frequencies)
    return Design(columns[:-1], design.places[:, : len(levels)], levels, *sizes, *vectors)


def terms_of(objective: Regression, structure: Structure) -> Terms:
    """The prior, as a function of its hyperparameters."""
    core = structure.core
    in_leading = len(structure.order) - len(core)
    most = max([each.effects for each in structure.covariances], default=0)
    bases = np.zeros((len(structure.covariances), most, most))
    scales = np.empty(len(core))
    scales.fill(1.0)
    for k, each in enumerate(structure.covariances):
        bases[k, : each.effects, : each.effects] = each.inverse_basis
        if k >= structure.factors:
            first = structure.layout[k, FIRST_POSITION] - in_leading
            size = each.effects * structure.layout[k, LEVELS]
            by_level = np.resize(each.units, size).reshape(-1, each.effects)
            scales[first : first + size] = by_level.T.ravel()

    prior = objective.leading_prior
    own = slice(len(core) - structure.known, None)
    known = core[own]
    precision = np.zeros((len(core), len(core)))
    precision[own, own] = prior.precision.block(known)
    mean = np.zeros(len(core))
    mean[own] = prior.mean[known]
    return Terms(structure.layout, bases, scales, precision, mean)


class Layout(NamedTuple):
    """The parts of a regression.

    Attributes
    ----------
    parts : list of Part
    positions : list of ndarray
        Where each part's coefficients lie among the regression's.
    structure : Structure
    """

    parts: list[Part]
    positions: list[Array]
    structure: Structure

    @classmethod
    def whole(cls, objective: Regression, structure: Structure, plan: Plan) -> "Layout":
        """In one part."""
        likelihood = objective.likelihood
        design = design_of(objective, structure)
        if _is_worth_condensing(design, plan):
            design = _condensed(design, likelihood.total)
        part = Part(design, likelihood.pointwise.handle, terms_of(objective, structure), plan)
        return cls([part], [structure.order], structure)

    @classmethod
    def of(cls, objective: Regression, structure: Structure, plan: Plan) -> "Layout":
        """In runs of levels, if the whole core is held: Laplace's evidence is then their sum.

        Their plan is never restricted, since that takes the covariance of all parts together.
        """
        likelihood = objective.likelihood
        rows = likelihood.rows
        n = rows.n
        core = objective.dim - structure.effects * structure.levels
        if n < 2 * _PART_ROWS or not 0 < plan.held == core:
            return cls.whole(objective, structure, plan)
        assert isinstance(rows, LocalRows)
        sources = _sources(rows, structure, core)
        order, rows_before = sorted_by_level(*sources)
        cuts = np.searchsorted(rows_before, np.arange(_PART_ROWS, n, _PART_ROWS))
        runs = list(pairwise(np.unique(np.r_[0, cuts, structure.levels]).tolist()))
        if len(runs) == 1:
            return cls.whole(objective, structure, plan)
        terms = terms_of(objective, structure)
        terms = terms._replace(known_precision=terms.known_precision / len(runs))
        plan = plan._replace(restricted=False)
        link = likelihood.pointwise.handle
        vectors = _vectors(likelihood)

        # One large array gets large pages, where many small ones would each fault page by page.
        slots = structure.effects + core
        store = np.zeros(slots * n)

        def part(first: int, last: int) -> Part:
            start = rows_before[first]
            stop = rows_before[last]
            own = order[start:stop]
            values = store[slots * start : slots * stop].reshape(slots, -1)
            indices = np.zeros((1, len(own)), np.uint32)
            fill_slots(*sources, own, first, values, indices)
            taken = [
                frozen(v.reshape(n, -1).take(own, 0).ravel()) if v.size else v for v in vectors
            ]
            sizes = last - first, structure.effects, core
            design = Design(values, indices[1:], indices[0], *sizes, *taken)
            layout = terms.layout.copy()
            layout[0, LEVELS] = last - first
            return Part(design, link, terms._replace(layout=layout), plan)

        leading = structure.leading
        positions = [np.append(leading[:, first:last], structure.core) for first, last in runs]
        return cls(run(lambda ends: part(*ends), runs), positions, structure)

    def gathered(self, vectors: Sequence[Array]) -> Array:
        """The regression's coefficients, from those of each part."""
        out = np.empty(len(self.structure.order))
        for positions, vector in zip(self.positions, vectors, strict=True):
            out[positions] = vector
        return out
