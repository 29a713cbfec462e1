"""What EP misses among the rows of a level, by Cseke and Heskes's factorised correction (2011).

The exact posterior is proportional to q Π εᵢ(ηᵢ), where q is EP's Gaussian and εᵢ is a row's tilted
density over q's. Each εᵢ has mean 1, so only rows whose linear predictors correlate contribute:
above all those of one level. So each level's product is integrated over its own part, by
quadrature, and the rest of each ηᵢ is taken to be independent. Nested factors are integrated
together: see `nesting.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Sums
from fastapprox.gaussian.form import Precision
from fastapprox.glm.hierarchy.groupings import Grouping, Members, innermost, learned_groupings
from fastapprox.glm.hierarchy.level_quadrature import hermite_rule, log_means, normalised
from fastapprox.glm.hierarchy.nesting import propagated
from fastapprox.glm.hierarchy.own_parts import OwnParts
from fastapprox.glm.likelihoods.family import linear_predictor
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise, cavity
from fastapprox.glm.objective import Regression
from fastapprox.kernels import quadrature

_LEAST_ORDER = 4  # nodes, which are exact for the leading term: that of two rows' skews
# The most nodes along each axis, for one, two and three axes. Without a row, a level is wider.
_MOST_ORDERS = 24, 8, 5
_ORDERS_WITHOUT_ROW = 64, 12, 8
_LEAST_LOG = -1e3
# Of `Factorised.size`. On simulated sets the fixed effects moved by up to four times that, in sds.
_NEGLIGIBLE = 0.03


class RowSites(NamedTuple):
    """Some rows, with the site of one copy of each.

    Attributes
    ----------
    family : Pointwise
    y, trials : ndarray
    power : ndarray
        That of the likelihood which the site stands for.
    eta, variance : ndarray
        The mean and variance of each linear predictor.
    tau, slope : ndarray
        The site's curvature, and its slope at ``eta``.
    """

    family: Pointwise
    y: Array
    trials: Array
    power: Array
    eta: Array
    variance: Array
    tau: Array
    slope: Array


class SiteFit(NamedTuple):
    """EP's fit for given hyperparameters.

    Attributes
    ----------
    likelihood : Likelihood
    prior : Precision
    mean : ndarray
    sites : per-row values
        The curvature of all a row's copies, and their slope at the mean.
    variances : per-row values
        Of the linear predictors.
    tol : float
    """

    likelihood: Likelihood
    prior: Precision
    mean: Array
    sites: PerRow
    variances: PerRow
    tol: float

    def own_parts(self, grouping: Grouping) -> OwnParts:
        """Those of this factor's levels."""
        return OwnParts.of(grouping, self.likelihood, self.prior, self.sites, self.variances)


@dataclass(frozen=True, eq=False)
class Factorised:
    """The correction for the levels of one factor, with ``order`` nodes along each axis."""

    fit: SiteFit
    parts: OwnParts
    order: int

    def at(self, fit: SiteFit) -> "Factorised":
        """For other hyperparameters. The order stays, so that the result is smooth in them."""
        return Factorised(fit, fit.own_parts(self.parts.grouping), self.order)

    def for_leaving_out(self) -> "Factorised":
        """With the nodes that `gains` needs."""
        return replace(self, order=_ORDERS_WITHOUT_ROW[self.parts.axis_count - 1])

    @property
    def size(self) -> float:
        """About the sds by which it moves the log of the group sd.

        A level's term grows about as a low power of that sd, so its slope in the log is about its
        own size. A slope g moves the mode by g / √information sds.
        """
        total = float(abs(self._propagated[0]).sum())
        return total / math.sqrt(self.parts.information) if self.parts.information else 0.0

    def log_correction(self) -> float:
        """What EP's log evidence lacks: Σ log E[Π εᵢ] over the levels."""
        return float(self._propagated[0].sum())

    def gradient(self) -> Array:
        """The posterior mean of the gradient of Σ log εᵢ.

        By Stein's lemma, q's covariance times this is what EP's mean lacks.
        """
        posterior = normalised(self._propagated[1], self._weights)

        def add(sums: Array, block: Block, rows: RowSites, copies: Array) -> None:
            members = self._members_of(block)
            logs, slopes = self._log_ratios(members, rows, rows.power)
            # Under the row's own εᵢ alone the mean slope is zero, but for the rule's error.
            excess = posterior[members.levels] - normalised(logs, self._weights)
            slope = np.where(rows.power > 0, copies * np.vecdot(excess, slopes), 0.0)
            block.add_transposed(slope[:, None], sums)

        design = self.fit.likelihood.rows
        return design.outward(self._scan(add, lambda: np.zeros((design.d + 1, 1)))[0])[:, 0]

    def left_out_gains(self) -> PerRow:
        """`gains` for all the rows, where each is an observation."""

        def step(_: Sums, block: Block, rows: RowSites, copies: Array) -> Array:
            return self.gains(self._members_of(block), [rows])

        return self._scan(step, Sums, ())[1]

    def gains(self, members: Members, factors: Sequence[RowSites]) -> Array:
        """What the others in its level add to each observation's log density under its cavity.

        That density is E[likelihood / site] over E[1 / site], and their εᵢ weigh both means. An
        observation's likelihood is the product of its rows in the ``factors``.
        """
        of_others = self._propagated[1][members.levels]
        with_it = np.zeros(of_others.shape)
        without_it = np.zeros(of_others.shape)
        for rows in factors:
            logs = self._log_ratios(members, rows, rows.power)[0]
            of_others -= self._log_factors(rows, logs)
            if not np.array_equal(rows.power, rows.trials):  # as with a weight under 1
                logs = self._log_ratios(members, rows, rows.trials)[0]
            with_it += logs
            without_it += self._log_ratios(members, rows, np.zeros(len(rows.y)))[0]

        def log_density(logs: Array | float) -> Array:
            weights = self._weights
            return log_means(logs + with_it, weights) - log_means(logs + without_it, weights)

        return log_density(of_others) - log_density(0.0)  # in which the rule's own error cancels

    @cached
    def _members_of(self) -> Callable[[Block], Members]:
        return self.parts.grouping.reader(self.fit.likelihood)

    @cached
    def _rule(self) -> tuple[Array, Array]:
        return hermite_rule(self.parts.axis_count, self.order)

    @property
    def _weights(self) -> Array:
        return self._rule[1]

    @cached
    def _propagated(self) -> tuple[Array, Array]:
        """`propagated`, from the log of Π εᵢ over each level's rows at each node."""

        def add(sums: Array, block: Block, rows: RowSites, copies: Array) -> None:
            members = self._members_of(block)
            logs = self._log_ratios(members, rows, rows.power)[0]
            members.add_by_level(self._log_factors(rows, logs), copies, sums)

        shape = 1 + len(self.parts.axes), len(self._weights)
        log_products = self._scan(add, lambda: np.zeros(shape))[0][1:]
        return propagated(log_products, self.parts.axis_count, self.order, self.parts.ties)

    def _scan(
        self,
        use: Callable[[Any, Block, RowSites, Array], Array | None],
        zero: Callable[[], Any],
        per_row: tuple[int, ...] | None = None,
    ) -> tuple[Any, PerRow]:
        """A `Pass` whose step is also given the block's sites, and how many each row has."""
        likelihood = self.fit.likelihood
        family = likelihood.pointwise
        at_mean = likelihood.rows.inward(self.fit.mean)

        def step(
            total: Any, block: Block, sites: Array, variance: Array, y: Array, *optional: Any
        ) -> Array | None:
            offset, *counts = optional
            frequency, trials = (np.ones(len(y)) if each is None else each for each in counts)
            copies = np.maximum(frequency, 1)
            power = trials * frequency / copies
            tau, slope = sites.T / copies
            eta = linear_predictor(block, *at_mean, offset)
            rows = RowSites(family, y, trials, power, eta, variance, tau, slope)
            with np.errstate(all="ignore"):  # a row of no weight may overflow
                return use(total, block, rows, copies)

        nodes = len(self._weights)
        work = Pass(step, zero, per_row, cost=3 * nodes, entries=4 * CACHED, extra=11 * nodes)
        y, _, offset = likelihood.data
        counts = likelihood.frequencies, likelihood.trials
        return likelihood.rows.scan(work, self.fit.sites, self.fit.variances, y, offset, *counts)

    def _log_factors(self, rows: RowSites, logs: Array) -> Array:
        """For each row and node, log E[εᵢ] given that node, from its `_log_ratios`."""
        logs = np.fmax(logs - log_means(logs, self._weights)[:, None], _LEAST_LOG)
        return np.where(rows.power[:, None] > 0, logs, 0.0)

    def _log_ratios(self, members: Members, rows: RowSites, power: Array) -> tuple[Array, Array]:
        """For each row and node, log E[likelihood to this power / site], and its slope in η.

        The first lacks a constant for each row. Given the node, η is Gaussian. Over the site that
        is a cavity times a factor, and the likelihood's mean over a cavity is EP's tilted mass.
        """
        loadings = self.parts.loadings(members, rows.tau, rows.variance)
        moves = self._rule[0] @ loadings.T
        rest = np.maximum(rows.variance - np.vecdot(loadings, loadings), 0)
        gap, cavity_variance = cavity(rest, rows.tau, rows.slope)
        # The cavity's mean is linear in the move, and the factor's log is quadratic.
        rate = 1 + cavity_variance * rows.tau
        means = rows.eta + gap + rate * moves
        variances, y, powers = (
            np.concatenate([each] * len(moves)) for each in (cavity_variance, rows.y, power)
        )
        error = quadrature.row_error(self.fit.tol, self.fit.likelihood.total)
        link = rows.family.integrand
        tilted = quadrature.tilted(link, means.ravel(), variances, y, powers, error=error)
        log_masses, loss_slopes, _ = tilted.reshape(3, *means.shape)
        site_slopes = rows.slope + rows.tau * moves
        logs = log_masses + rate * moves * (rows.slope + site_slopes) / 2
        return logs.T, (rate * (site_slopes - loss_slopes)).T


def corrections(objective: Regression, fit: SiteFit) -> list[Factorised]:
    """One for each of the objective's factors where it is not negligible."""
    found = []
    for grouping in innermost(learned_groupings(objective), fit.likelihood):
        parts = fit.own_parts(grouping)
        if Factorised(fit, parts, _LEAST_ORDER).size > _NEGLIGIBLE:
            order = _LEAST_ORDER + round(9 * math.sqrt(parts.variance))  # wide levels need more
            found.append(Factorised(fit, parts, min(order, _MOST_ORDERS[parts.axis_count - 1])))
    return found
