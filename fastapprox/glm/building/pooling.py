"""An update of a linear model that learns its noise, as one fit to the moments of all the rows.

Earlier rows enter a posterior's Gaussian divided by the noise variance of that time. A prior would
keep that weight for good, which is far off if later rows show another noise sd, as sorted ones do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.first_prior import with_levels
from fastapprox.glm.engine import fit_regression
from fastapprox.glm.fitting.least_squares import root_of_moments, rows_with_moments
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels import linalg
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior

_LEAST_SHARE = 1e-10  # of a direction's precision, below which the rows' part is rounding
_WIDER = 1.5  # the growth in the sd of y that shows the first batch to have been too narrow


class RowMoments(NamedTuple):
    """All that some rows tell a linear model.

    Attributes
    ----------
    root : ndarray of shape (dim + 1, dim + 1)
        Its columns have the weighted products of the design's, in the user's coordinates, and last
        of y less its offset. Unlike the products themselves, it keeps a timestamp's digits.
    weight : float
        The rows' summed weight.
    """

    root: Array
    weight: float

    @classmethod
    def about(cls, theta: Array, table: Array, centring: Centring, weight: float) -> "RowMoments":
        """From a root for the centred design and the residuals at ``theta``."""
        design = table[:, :-1]
        y = design @ theta + table[:, -1]
        return cls(np.column_stack([centring.gradient_to_user(design.T).T, y]), weight)

    def centred(self, centring: Centring) -> Array:
        """The root in these coordinates."""
        design = centring.gradient_from_user(self.root[:, :-1].T).T
        return np.column_stack([design, self.root[:, -1]])

    def lightened(self, keep: float) -> "RowMoments":
        """With the rows' weights times ``keep``."""
        return RowMoments(math.sqrt(keep) * self.root, keep * self.weight)

    def joined(self, other: "RowMoments") -> "RowMoments":
        """Those of both sets of rows."""
        root = np.linalg.qr(np.vstack([self.root, other.root]), mode="r")
        return RowMoments(np.asarray(root), self.weight + other.weight)


def _as_prior(first: FirstPrior | Gaussian, centring: Centring) -> GaussianPrior:
    if isinstance(first, FirstPrior):
        first = with_levels(first, (), (), len(first.sd), 1)
    return GaussianPrior.from_gaussian(first, centring)


def _precision(prior: GaussianPrior) -> Array:
    lower = np.zeros((len(prior.mean),) * 2)
    prior.precision.add_precision(lower)
    return linalg.mirror(lower)


def moments_behind(
    q: Gaussian, first: FirstPrior | Gaussian, hyper: Hyper, intercept: bool, freedom: float
) -> RowMoments:
    """Those of the n rows that took the prior ``first`` to ``q``, to a relative error of 1 / n.

    That spares a single fit the cost of keeping them. The error would add up along a chain, so
    updates keep their own. ``freedom`` is the residuals', for a noise sd that was held at its mode.
    """
    at = hyper.names.index("noise_sd")
    noise = hyper._draws._points[at]
    variance = float(np.mean(noise**2))
    prior = _as_prior(first, q._centring)
    precision = _precision(GaussianPrior.from_gaussian(q, q._centring))

    # Along these axes the posterior's precision is 1, and the rows have a share of it.
    prior_shares, axes = eigh(_precision(prior), precision, check_finite=False)
    informed = prior_shares < 1 - _LEAST_SHARE
    shares = 1 - prior_shares[informed]
    axes = axes[:, informed]
    table = np.zeros((q.dim + 1, q.dim + 1))
    table[: len(shares), :-1] = np.sqrt(variance * shares)[:, None] * (axes.T @ precision)
    # At the mean, the pull of the residuals balances the prior's.
    table[: len(shares), -1] = np.sqrt(variance / shares) * (prior.penalty(q._theta)[1] @ axes)

    if intercept:
        freedom = table[:, 0] @ table[:, 0] - shares.sum()
    elif np.ptp(noise):
        freedom = 2 + 1 / (2 * np.log(noise).var())
    unexplained = freedom * hyper.mode[at] ** 2 - table[:, -1] @ table[:, -1]
    table[-1, -1] = math.sqrt(max(unexplained, variance))
    return RowMoments.about(q._theta, table, q._centring, float(freedom + shares.sum()))


@dataclass(frozen=True, eq=False)
class Pooling:
    """A batch, and the moments of the rows before it.

    Attributes
    ----------
    batch : Regression
        Under the earlier posterior.
    earlier : RowMoments
    first : FirstPrior or Gaussian
        The prior with which the chain began.
    with_noise : callable
        Gives a likelihood the noise sd to learn, under the prior that one fit would take.
    """

    batch: Regression
    earlier: RowMoments
    first: FirstPrior | Gaussian
    with_noise: Callable[[Likelihood], Likelihood]

    @cached_property
    def moments(self) -> RowMoments:
        """Of all the rows."""
        batch = self.batch
        own = RowMoments.about(*root_of_moments(batch), batch.centring, batch.likelihood.total)
        return self.earlier.joined(own)

    @cached_property
    def first_prior(self) -> FirstPrior | Gaussian:
        """The default prior is in units of the sd of y, which a sorted batch understates."""
        first = self.first
        unit = self._pooled[0].unit
        if isinstance(first, FirstPrior) and first.unit and unit > _WIDER * first.unit:
            return first.in_unit(unit)
        return first

    @cached_property
    def whole(self) -> Regression:
        """All the rows, under the first prior."""
        likelihood, extent = self._pooled
        prior = _as_prior(self.first_prior, self.batch.centring)
        likelihood = self.with_noise(likelihood)
        return replace(self.batch, likelihood=likelihood, prior=prior, extent=extent, density=None)

    def fitted(self, method: str, settings: Settings) -> tuple[Regression, Fit]:
        """The batch at the noise sd that is found, and the fit with the batch's own evidence."""
        fit = fit_regression(self.whole, method, settings)
        noise = self.whole.likelihood.dispersion
        assert noise is not None and fit.conditional is not None
        likelihood, extent = self._likelihood(self.earlier)
        likelihood = replace(likelihood, dispersion=noise).at(noise.start)
        earlier = replace(self.whole, likelihood=likelihood, extent=extent)
        before = fit_regression(earlier, method, replace(settings, report=lambda _: None))
        batch = self.given(math.exp(fit.conditional.values[-1]))
        return batch, replace(fit, log_evidence=fit.log_evidence - before.log_evidence)

    def given(self, noise_sd: float) -> Regression:
        """The batch, under the prior that the earlier rows give at this noise sd."""
        centring = self.batch.centring
        first = self.whole.prior
        table = self.earlier.centred(centring) / noise_sd
        design = table[:, :-1]
        form = Dense.from_precision(_precision(first) + design.T @ design)
        start = self.batch.prior.mean
        gradient = design.T @ (design @ start - table[:, -1]) + first.penalty(start)[1]
        q = Gaussian._of(start - form.solve(gradient), form, centring)
        return replace(self.batch, prior=GaussianPrior.from_gaussian(q, centring))

    @cached_property
    def _pooled(self) -> tuple[Likelihood, Array]:
        return self._likelihood(self.moments)

    def _likelihood(self, moments: RowMoments) -> tuple[Likelihood, Array]:
        """That of a few rows with these moments, and the extent of their columns."""
        table = moments.centred(self.batch.centring)
        rows, table, frequencies = rows_with_moments(
            table, moments.weight, self.batch.rows.intercept
        )
        y = rows.place(table[:, -1].copy())
        family = self.batch.likelihood.family
        data = Responses(y, frequencies)
        likelihood = Likelihood.of(rows, family, data, Outcome(y), frequencies, moments.weight)
        return likelihood, abs(table[:, :-1]).max(0)
