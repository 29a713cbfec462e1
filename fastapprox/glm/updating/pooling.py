"""An update of a linear model that learns its noise, as one fit to the moments of all the rows.

Earlier rows enter a posterior's Gaussian divided by the noise variance of that time. A prior would
keep that weight for good, which is far off if later rows show another noise sd, as sorted ones do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import LOG_2PI, Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.glm.building.constant_columns import ConstantColumns
from fastapprox.glm.engine import fit_regression
from fastapprox.glm.fitting.least_squares import root_of_moments, rows_with_moments
from fastapprox.glm.likelihoods.family import Responses
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.first_prior import with_levels
from fastapprox.glm.updating.pooled_prior import default_from_moments
from fastapprox.inference.integration.nodes import WIDE
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels import linalg
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import log_hyperprior, table_of
from fastapprox.priors.prior import GaussianPrior
from fastapprox.tabular.encoding import Encoding

_LEAST_SHARE = 1e-10  # of a direction's precision, below which the rows' part is rounding
_LEAST_SQUARES = 1e-10  # of standardised residuals, so that an exact fit has a logarithm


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


def _as_gaussian(first: FirstPrior | Gaussian) -> Gaussian:
    return with_levels(first, (), (), len(first.sd), 1) if isinstance(first, FirstPrior) else first


def precision_matrix(prior: GaussianPrior) -> Array:
    """Both of its triangles."""
    lower = np.zeros((len(prior.mean),) * 2)
    prior.precision.add_precision(lower)
    return linalg.mirror(lower)


def is_dense(form: Form) -> bool:
    """Whether it is, but for what averaging over the noise sd added."""
    while isinstance(form, LowRank):
        form = form.base
    return isinstance(form, Dense)


def yields_moments(objective: Regression, fit: Fit) -> bool:
    """Whether `moments_behind` can serve the next update, given rows enough."""
    return objective.likelihood.family.quadratic and not objective.levels and is_dense(fit.form)


def moments_behind(
    q: Gaussian, first: FirstPrior | Gaussian, hyper: Hyper, intercept: bool, freedom: float
) -> RowMoments:
    """Those of the n rows that took the prior ``first`` to ``q``, to a relative error of 1 / n.

    That spares a single fit the cost of keeping them. The error would add up along a chain, so
    updates keep their own. ``freedom`` is the residuals', for a noise sd that was held at its mode.
    """
    at = hyper.names.index("noise_sd")
    noise = hyper._draws._points[at]
    # The fit's covariance is at the noise sd's mode, or averaged over that sd if it is uncertain.
    variance = float(np.mean(noise**2) if np.log(noise).std() > WIDE else hyper.mode[at] ** 2)
    prior = GaussianPrior.from_gaussian(_as_gaussian(first), q._centring)
    precision = precision_matrix(GaussianPrior.from_gaussian(q, q._centring))

    # Along these axes the posterior's precision is 1, and the rows have a share of it.
    prior_shares, axes = eigh(precision_matrix(prior), precision, check_finite=False)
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
    encoding : Encoding or None
    constants : ConstantColumns
        Those that have yet to vary in any batch.
    forgets : bool
        Whether the earlier rows have just lost weight.
    """

    batch: Regression
    earlier: RowMoments
    first: FirstPrior | Gaussian
    with_noise: Callable[[Likelihood], Likelihood]
    encoding: Encoding | None
    constants: ConstantColumns
    forgets: bool

    @cached
    def moments(self) -> RowMoments:
        """Of all the rows."""
        batch = self.batch
        own = RowMoments.about(*root_of_moments(batch), batch.centring, batch.likelihood.total)
        return self.earlier.joined(own)

    @cached
    def first_prior(self) -> FirstPrior | Gaussian:
        """The default prior is taken again, since sorted batches misstate all of its scales.

        Once rows are being forgotten it stays, but for `within_reach`. A column that had gone
        quiet would otherwise lose its scale, and its prior would widen without end.
        """
        if not (isinstance(self.first, FirstPrior) and self.first.is_default):
            return self.first
        likelihood, table = self._pooled
        X = self.batch.centring.gradient_to_user(table[:, :-1].T).T[:, likelihood.rows.intercept :]
        first = default_from_moments(X, likelihood, self.encoding, self.constants)
        # Moments do not show which of an array's columns are dummies.
        if first is None or len(first.dummies) < len(self.first.dummies):
            first = self.first
        return replace(first, unit=None) if self.forgets else first

    @cached
    def whole(self) -> Regression:
        """All the rows, under the first prior."""
        likelihood, table = self._pooled
        extent = abs(table[:, :-1]).max(0)
        prior = GaussianPrior.from_gaussian(self._first_gaussian, self.batch.centring)
        likelihood = self.with_noise(likelihood)
        return replace(self.batch, likelihood=likelihood, prior=prior, extent=extent, density=None)

    def fitted(self, method: str, settings: Settings) -> tuple[Regression, Fit]:
        """The batch at the noise sd that is found, and the fit with the batch's own evidence."""
        fit = fit_regression(self.whole, method, settings)
        assert fit.conditional is not None
        batch = self.given(math.exp(fit.conditional.values[-1]))
        return batch, replace(fit, log_evidence=fit.log_evidence - self._earlier_log_evidence())

    def given(self, noise_sd: float) -> Regression:
        """The batch, under the prior that the earlier rows give at this noise sd."""
        prior = GaussianPrior.from_gaussian(self._earlier_posterior(noise_sd), self.batch.centring)
        return replace(self.batch, prior=prior)

    def _earlier_posterior(self, noise_sd: float) -> Gaussian:
        """In their own coordinates, since the batch's centre may be too far off for its digits."""
        before = self._before
        table = self._earlier_table / noise_sd
        design = table[:, :-1]
        form = Dense.from_precision(self._first_precision + design.T @ design)
        start = before._theta
        gradient = design.T @ (design @ start - table[:, -1]) + self._first.penalty(start)[1]
        return Gaussian._of(start - form.solve(gradient), form, before._centring)

    def _earlier_log_evidence(self) -> float:
        """That of the earlier rows, under the same priors as all of them.

        It is exact at the noise sd that they gave. As the log of that sd moves by t, it changes by
        -ν t - R (exp(-2t) - 1) / 2, for ν residual degrees of freedom and R summed squares of
        standardised residuals. The integral over t is then a gamma function.
        """
        carried = self.batch.likelihood.dispersion
        assert carried is not None
        log_sd = carried.start
        q = self._earlier_posterior(math.exp(log_sd))
        first = self._first
        count = self.earlier.weight
        residuals = self._earlier_table @ np.append(q._theta, -1) / math.exp(log_sd)
        squares = max(float(residuals @ residuals), _LEAST_SQUARES)
        loss = count * (log_sd + LOG_2PI / 2) + squares / 2
        loss += float(first.penalty(q._theta)[0]) + first.constant
        at_sd = (q.dim * LOG_2PI - q._form.log_det) / 2 - loss

        freedom = count - q.dim + float(q._form.solve(self._first_precision).trace())
        integral = math.lgamma(freedom / 2) + freedom / 2 * math.log(2 / squares) + squares / 2
        peak = np.array([log_sd + math.log(squares / freedom) / 2])
        log_prior = log_hyperprior(table_of(self.whole.hyperparameters), peak)[0].sum()
        return at_sd + integral - math.log(2) + float(log_prior)

    @property
    def _before(self) -> Gaussian:
        assert self.batch.prior.source is not None
        return self.batch.prior.source

    @cached
    def _earlier_table(self) -> Array:
        return self.earlier.centred(self._before._centring)

    @cached
    def _first(self) -> GaussianPrior:
        return GaussianPrior.from_gaussian(self._first_gaussian, self._before._centring)

    @cached
    def _first_precision(self) -> Array:
        return precision_matrix(self._first)

    @cached
    def _first_gaussian(self) -> Gaussian:
        return _as_gaussian(self.first_prior)

    @cached
    def _pooled(self) -> tuple[Likelihood, Array]:
        """The likelihood of a few rows with the moments of all, and their centred table."""
        moments = self.moments
        table = moments.centred(self.batch.centring)
        rows, table, frequencies = rows_with_moments(
            table, moments.weight, self.batch.rows.intercept
        )
        y = rows.place(table[:, -1].copy())
        family = self.batch.likelihood.family
        data = Responses(y, frequencies)
        likelihood = Likelihood.of(rows, family, data, Outcome(y), frequencies, moments.weight)
        return likelihood, table
