"""Which level of a group term each row is in, and which terms are nested in others."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block, SparseBlock
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.kernels.runtime.jit import frozen

MOST_AXES = 3  # over which a level is integrated, since a product rule's nodes grow as this power


class Members(NamedTuple):
    """Some rows, as one factor sees them.

    Attributes
    ----------
    levels : ndarray of shape (rows,)
    entries : ndarray of shape (rows, effects)
        Those for its level's total. A row with none counts as the first level's.
    """

    levels: Array
    entries: Array

    def add_by_level(self, values: Array, weights: Array, sums: Array) -> None:
        """Add each row's weighted ``values`` to ``sums``: to its first row, and to its level's."""
        starts = frozen(np.arange(len(values) + 1))
        weights = frozen(np.ascontiguousarray(weights, float))
        SparseBlock(starts, self.levels, weights, len(sums) - 1).add_transposed(values, sums)


class Parent(NamedTuple):
    """The factor around another, and which of its levels is ``around`` each of the other's."""

    grouping: "Grouping"
    around: Array

    def sums(self, values: Array) -> Array:
        """Over the levels within each of its own."""
        sums = np.zeros((len(self.grouping.positions), *values.shape[1:]))
        np.add.at(sums, self.around, values)
        return sums


class Grouping(NamedTuple):
    """A group term. A level's *total* is its effects plus those of any levels around it.

    Attributes
    ----------
    positions : ndarray of shape (levels, effects)
    picks : ndarray of shape (dim, width + effects)
        Z times the first part has each row's entries for its level's total. The rest multiplies
        those for its own effects by the level's number, so that the ratio finds it in any storage.
    own : ndarray of shape (effects,)
        Where its own effects lie in a total, which begins with those of the parent's.
    parent : Parent or None
    """

    positions: Array
    picks: Array
    own: Array
    parent: Parent | None = None

    @property
    def width(self) -> int:
        """The effects in a total."""
        return self.picks.shape[1] - len(self.own)

    def members(self, products: Array) -> Members:
        """From some rows times the `picks`."""
        entries, numbered = np.split(products, [self.width], 1)
        own = entries[:, self.own]
        squares = np.vecdot(own, own)
        levels = np.vecdot(own, numbered) / np.where(squares > 0, squares, 1)
        return Members(frozen(levels.round().astype(np.uint32)), entries)

    def reader(self, likelihood: Likelihood) -> Callable[[Block], Members]:
        """For the blocks of this likelihood's rows."""
        bias, slopes = likelihood.rows.inward(self.picks)
        return lambda block: self.members(block.times(bias, slopes))


def learned_groupings(objective: Regression) -> Iterator[Grouping]:
    """The group terms whose covariance is learned, each alone."""
    for term in objective.terms.partitions():
        if term.level_covariance:
            effects = term.level_covariance.effects
            own = np.arange(effects)
            positions = term.positions.reshape(-1, effects)
            picks = np.zeros((objective.dim, 2 * effects))
            picks[positions, own] = 1
            picks[positions, effects + own] = np.arange(len(positions))[:, None]
            yield Grouping(positions, picks, own)


class _Overlap(NamedTuple):
    """How the rows of two factors meet.

    Attributes
    ----------
    powers : ndarray of shape (inner levels, 3)
        Sums over each one's rows, of the outer level's number to the powers 0, 1 and 2.
    differences : ndarray of shape (outer width, inner width)
        The rows in which those two entries differ.
    strays : int
        The rows in which only one of the factors has any entry.
    """

    powers: Array
    differences: Array
    strays: int


def _overlap(outer: Grouping, inner: Grouping, likelihood: Likelihood) -> _Overlap:
    outer_of = outer.reader(likelihood)
    inner_of = inner.reader(likelihood)

    def add(sums: Sums, block: Block) -> None:
        outside = outer_of(block)
        inside = inner_of(block)
        is_member = np.asarray(inside.entries.any(1))
        inside.add_by_level(np.vander(outside.levels * 1.0, 3, True), is_member, sums[0])
        sums[1] += (outside.entries[:, :, None] != inside.entries[:, None]).sum(0)
        sums[2] += np.count_nonzero(outside.entries.any(1) != is_member)

    def zero() -> Sums:
        return Sums([np.zeros((1 + len(inner.positions), 3)), 0, 0])

    powers, differences, strays = likelihood.rows.scan(Pass(add, zero, extra=16))[0]
    return _Overlap(powers[1:], differences, strays)


def _within(outer: Grouping, inner: Grouping, likelihood: Likelihood) -> Grouping | None:
    """``inner`` with that parent; None if it is not nested in it, or its total is too wide."""
    if max(outer.width, inner.width) > MOST_AXES:
        return None
    powers, differences, strays = _overlap(outer, inner, likelihood)
    counts, sums, squares = powers.T
    around = (sums / np.maximum(counts, 1)).round()
    # These are whole numbers, so the variance within a nested level is exactly zero.
    if strays or (sums != around * counts).any() or (squares != around * sums).any():
        return None

    is_shared = (differences == 0).any(0)
    own = np.where(is_shared, differences.argmin(0), outer.width + np.cumsum(~is_shared) - 1)
    entries, numbered = np.split(inner.picks, 2, 1)
    picks = np.hstack([outer.picks[:, : outer.width], entries[:, ~is_shared], numbered])
    nested = Grouping(inner.positions, picks, own, Parent(outer, around.astype(np.intp)))
    return nested if nested.width <= MOST_AXES else None


def innermost(groupings: Iterable[Grouping], likelihood: Likelihood) -> list[Grouping]:
    """Those that are around no other, each with the chain of those that are around it."""
    found: list[Grouping] = []
    for inner in sorted(groupings, key=lambda each: len(each.positions)):
        for k, outer in enumerate(found):
            if nested := _within(outer, inner, likelihood):
                found[k] = nested
                break
        else:
            found.append(inner)
    return found
