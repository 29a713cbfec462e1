"""Nested factors, as pupils are in classes, integrated together by belief propagation.

The rows of an innermost level see only its *total*: the sum of its effects and those of the levels
around it. In a Gaussian fit the totals form a tree, in which each is independent of the rest given
its parent's. So a level sends its parent the mean of its rows' factor given that parent's total,
and gets back the mean of all other rows' factors given its own.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import Precision
from fastapprox.glm.hierarchy.groupings import MOST_AXES, Grouping, Parent
from fastapprox.glm.hierarchy.level_quadrature import hermite_rule, level_blocks, log_means
from fastapprox.glm.hierarchy.mehler import log_means_given


class Tie(NamedTuple):
    """A parent, and how each inner level's axes correlate with those of the level around it."""

    parent: Parent
    correlations: Array


class Totals(NamedTuple):
    """The Gaussians of one factor's totals, given all but the factors around it and within it.

    Attributes
    ----------
    of_others : ndarray of shape (levels, effects, effects)
        The precision from the prior, and from the rows of other levels.
    axes : ndarray of shape (levels, effects, axes)
        How far a total moves for one sd along each of those that its rows inform most.
    shares : ndarray of shape (levels, effects)
        The share of the precision that its rows supply, along every axis.
    ties : list of Tie
        From this factor outward.
    """

    of_others: Array
    axes: Array
    shares: Array
    ties: list[Tie]

    @classmethod
    def of(cls, grouping: Grouping, prior: Precision, of_rows: Array) -> "Totals":
        """``of_rows`` is the precision that each total has from its level's rows."""
        of_prior = level_blocks(prior, grouping.positions)
        parent = grouping.parent
        if parent is None:
            return cls._of_precisions(of_rows, of_prior)
        covariance = np.zeros(of_rows.shape)
        covariance[:, grouping.own[:, None], grouping.own] = np.linalg.inv(of_prior)
        outer = slice(parent.grouping.width)

        # The rows hold a total, so a level's own effects take back part of its parent's move.
        follows = np.linalg.inv(np.eye(grouping.width) + covariance @ of_rows)[:, :, outer]
        sent = (of_rows @ follows)[:, outer]
        received = parent.sums(sent)
        above = cls.of(parent.grouping, prior, received)
        of_siblings = received[parent.around] - sent
        covariance[:, outer, outer] += np.linalg.inv(above.of_others[parent.around] + of_siblings)

        found = cls._of_precisions(of_rows, np.linalg.inv(covariance))
        correlations = np.linalg.solve(found.axes, follows @ above.axes[parent.around])
        return found._replace(ties=[Tie(parent, correlations), *above.ties])

    @classmethod
    def _of_precisions(cls, of_rows: Array, of_others: Array) -> "Totals":
        roots = np.linalg.inv(np.linalg.cholesky(of_rows + of_others)).mT
        shares, rotations = np.linalg.eigh(roots.mT @ of_rows @ roots)
        return cls(of_others, roots @ rotations[:, :, -MOST_AXES:], shares, [])


def propagated(logs: Array, axes: int, order: int, ties: list[Tie]) -> tuple[Array, Array]:
    """From the log of each innermost level's factor at the nodes of a rule, to two results.

    The first has a term for each level of the tree, and its sum is the log mean of the product of
    all factors. The second is ``logs`` plus what the other levels add at each node.
    """
    terms = log_means(logs, hermite_rule(axes, order)[1])
    if not ties:
        return terms, logs
    parent, correlations = ties[0]
    sent = log_means_given(logs - terms[:, None], correlations, order)
    further, beliefs = propagated(parent.sums(sent), parent.grouping.width, order, ties[1:])
    returned = log_means_given(beliefs[parent.around] - sent, correlations.mT, order)
    return np.append(terms, further), logs + returned
