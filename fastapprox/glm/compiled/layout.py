"""A regression as the plain arrays of `kernels.engine`, in parts that share no row and no level."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.glm.compiled.structure import Structure
from fastapprox.glm.objective import Regression
from fastapprox.kernels.engine.arrangement import Columns, fill_slots
from fastapprox.kernels.engine.condensing import condensed_rows
from fastapprox.kernels.engine.design import Design
from fastapprox.kernels.engine.evidence import Part
from fastapprox.kernels.engine.laplace import Plan
from fastapprox.kernels.engine.terms import FIRST_POSITION, LEVELS, Terms
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run

_PART_ROWS = 8192  # whose vectors stay in cache for a whole trial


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

    parts = block.parted()
    if len(parts.dense_columns) and parts.dense_columns[-1] + skipped >= dense:
        parts = parts.merged().parted()  # a factor of one level
    values = np.zeros((first_dense + dense, rows.n))
    factors = structure.layout[: structure.factors]
    shift = NOTHING if rows.shift is None else frozen(rows.shift[: dense - skipped])
    columns = Columns(
        *parts.sparse.arrays, parts.dense.X, parts.dense_columns, shift, rows.intercept
    )
    fill_slots(columns, structure.order, factors, values, indices)
    return values, indices


def design_of(objective: Regression, structure: Structure) -> Design:
    """All the rows."""
    likelihood = objective.likelihood
    rows = likelihood.rows
    assert isinstance(rows, LocalRows)
    values, indices = _slots(rows, structure, rows.p - objective.levels)
    core = objective.dim - structure.effects * structure.levels
    frequencies = NOTHING if likelihood.frequencies is None else likelihood.frequencies
    sizes = structure.levels, structure.effects, core
    y, weights, offset = likelihood.data.arrays
    return Design(values, indices[1:], indices[0], *sizes, y, weights, offset, frequencies)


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
    rows : list of ndarray or slice
        Each part's.
    positions : list of ndarray
        Where each part's coefficients lie among the regression's.
    structure : Structure
    """

    parts: list[Part]
    rows: Sequence[Array | slice]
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
        return cls([part], [slice(None)], [structure.order], structure)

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

        # One large array gets large pages, where many small ones would each fault page by page.
        slots = len(design.values)
        store = np.empty(slots * n)

        def part(first: int, last: int) -> Part:
            rows = order[rows_before[first] : rows_before[last]]
            values = store[slots * rows_before[first] : slots * rows_before[last]].reshape(
                slots, -1
            )
            vectors = design.y, design.weights, design.offset, design.frequencies
            own = Design(
                design.values.take(rows, 1, values, "clip"),  # "raise" would use a buffer
                design.places.take(rows, 1),
                design.levels[rows] - np.uint32(first),
                last - first,
                design.effects,
                design.core,
                *(frozen(v.reshape(n, -1)[rows].ravel()) if v.size else v for v in vectors),
            )
            layout = terms.layout.copy()
            layout[0, LEVELS] = last - first
            return Part(own, link, shared._replace(layout=layout), plan)

        leading = self.structure.leading
        return Layout(
            run(lambda ends: part(*ends), runs),
            [order[rows_before[first] : rows_before[last]] for first, last in runs],
            [np.append(leading[:, first:last], self.structure.core) for first, last in runs],
            self.structure,
        )

    def gathered(self, vectors: Sequence[Array]) -> Array:
        """The regression's coefficients, from those of each part."""
        out = np.empty(len(self.structure.order))
        for positions, vector in zip(self.positions, vectors, strict=True):
            out[positions] = vector
        return out
