"""A fit's place in a chain of updates, and which rows it must keep for the next.

An update takes the posterior's Gaussian for all earlier rows. That is a quadratic for their loss,
which holds only near where it was taken. So rows are kept while later ones are likely to move the
posterior far: while a class is unseen, the outcomes are separated, or the responses come sorted.
They are also kept while the default prior's scale is learned or provisional, since a new scale
moves every slope.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.exchangeable import uncoupled
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.batch import Batch
from fastapprox.glm.building.prior import Stated
from fastapprox.glm.building.update import earlier_predictor
from fastapprox.glm.objective import Regression
from fastapprox.inference.conflict import Conflict, conflict_with
from fastapprox.inference.model import Fit
from fastapprox.inference.noise import BINARY, CLASSES
from fastapprox.inference.pending import MOST_VALUES, LostRows, Pending, PendingRows
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.hyper.scoring import NORMAL
from fastapprox.priors.default_scale import DefaultScale
from fastapprox.tabular.groups import GroupTerm

# Variances of the linear predictors. A logistic or Poisson row's curvature changes by up to a
# factor of e for each unit of its predictor, so a quadratic serves for moves well under 1. Rows are
# first kept between the two larger variances, and let go at the smallest. That one stands for 20
# events, which show as sorted if they all came in the latter half.
_WIDE, _FEW_EVENTS, _NARROW = 2.0, 0.2, 0.05
_ORDINARY = 25  # over the observations: twice the variance that a fit with a fair signal has
# Likewise for a noise sd's relative error, which would stay in these rows' weight for good. These
# are about 5 and 50 residual degrees of freedom.
_VAGUE_NOISE, _KNOWN_NOISE = 0.35, 0.1
_FAR_MOVE = 0.05  # the mean square of an update's change in the linear predictors
_SORTED = 4.0  # sds; the largest of n standardised partial sums is about 3 by chance
_FEW_COEFFICIENTS = 256  # whose variances cost less than a pass over the rows
_POWER_STEPS = 3


class Link(NamedTuple):
    """One model of a chain.

    Attributes
    ----------
    batch : Batch
        All the rows that it fits: any pending ones, and then the user's.
    stated : Stated
        The priors under which it fits them.
    earlier : PendingRows, LostRows or None
        What the posterior that was passed as the prior kept.
    classes : ndarray or None
    """

    batch: Batch
    stated: Stated
    earlier: Pending
    classes: Array | None

    @classmethod
    def of(
        cls, batch: Batch, stated: Stated, groups: Sequence[GroupTerm], classes: Array | None
    ) -> "Link":
        """From the rows and the priors that the user passed."""
        posterior = stated.slopes
        predictor = earlier_predictor(posterior)
        if predictor is None:
            return cls(batch, stated, None, classes)
        pending = posterior._record.pending
        if isinstance(pending, PendingRows):
            batch = batch.after(pending, predictor.groups, groups)
            prior = pending.prior
            if isinstance(prior, FitRecord):
                prior = posterior._wrap(prior)
            stated = Stated(prior, pending.intercept_prior, pending.group_prior)
        return cls(batch, stated, pending, classes)

    def finished(self, objective: Regression, fit: Fit) -> Fit:
        """The fit with the rows to keep, and its evidence given the earlier rows."""
        conflict = Conflict()
        if isinstance(self.stated.slopes, Gaussian):
            conflict = _conflict(objective, fit)
        if isinstance(self.earlier, LostRows) and (conflict.is_gross or _overturns(objective, fit)):
            raise ValueError(_missing(self.earlier))
        if conflict.is_gross or (conflict.is_significant and _leaves_quadratic(objective, fit)):
            fit = replace(fit, warnings=(*fit.warnings, conflict.message))
        if pending := self._pending(objective, fit, conflict):
            fit = replace(fit, pending=pending)
        if isinstance(self.earlier, PendingRows):
            fit = replace(fit, log_evidence=fit.log_evidence - self.earlier.log_evidence)
        return fit

    def _pending(self, objective: Regression, fit: Fit, conflict: Conflict) -> Pending:
        if objective.terms.spiked:  # which cannot be updated
            return None
        if isinstance(self.earlier, LostRows):
            return self.earlier if _is_vague(objective, fit, _NARROW, _KNOWN_NOISE) else None
        rows = self.batch.rows
        awaits_scale = objective.terms.provisional or _relearns_scale(objective)
        too_many = rows.entries + rows.n > MOST_VALUES
        if too_many or awaits_scale:
            # Rows that are kept only for the scale are no loss: without them, updates hold it.
            missed = self.earlier and (not awaits_scale or _is_sorted(self.batch))
            essential = missed or self._is_unsettled(objective, fit, conflict)
            if too_many:
                return LostRows(rows.n) if essential else None
            return self._kept(fit, bool(essential))
        if self.earlier is None:
            essential = self._is_unsettled(objective, fit, conflict)
            limits = _separated_variance(objective), _VAGUE_NOISE
        else:
            essential = self._is_one_sided(objective, fit) or _is_sorted(self.batch)
            limits = _NARROW, _KNOWN_NOISE
        if essential:
            return self._kept(fit, essential)
        if not _is_vague(objective, fit, *limits):
            return None
        # Fewer observations than coefficients are always separated, but the prior then holds sway.
        likelihood = objective.likelihood
        return self._kept(fit, not likelihood.family.quadratic and likelihood.total > objective.dim)

    def _is_unsettled(self, objective: Regression, fit: Fit, conflict: Conflict) -> bool:
        """Whether the batch looks like one of several that are sorted by their responses."""
        if not isinstance(self.stated.slopes, Gaussian):
            return self._is_one_sided(objective, fit)
        if objective.likelihood.family.quadratic or not conflict.is_significant:
            return False
        return self._is_one_sided(objective, fit) or _mean_square_move(objective, fit) > _FAR_MOVE

    def _is_one_sided(self, objective: Regression, fit: Fit) -> bool:
        """Whether some class has no row, every count is zero, or nearly all measurements agree."""
        likelihood = objective.observations
        if likelihood.family.quadratic:
            noise = likelihood.dispersion
            if noise is None:
                return False
            if self.earlier is None and noise.unconstrained(fit.hyper.mode[-1]) > noise.low + 1:
                return False
            y = self.batch.y
            return bool((y != y.min()).sum() < 1 / _NARROW)
        shares = likelihood.share.tolist()
        if self.classes is not None:
            shares = shares[: len(self.classes)]
        return 0 in shares or (likelihood.family.noise in (BINARY, CLASSES) and shares == [1])

    def _kept(self, fit: Fit, essential: bool) -> PendingRows:
        prior, intercept_prior, group_prior = self.stated
        if isinstance(prior, Mapping):
            prior = dict(prior)
        prior = getattr(prior, "_record", prior)
        priors = prior, intercept_prior, group_prior
        X, y, frequencies, trials, offset = self.batch.copied()
        return PendingRows(X, y, frequencies, trials, offset, *priors, fit.log_evidence, essential)


def _relearns_scale(objective: Regression) -> bool:
    """Whether kept rows would serve to learn the default prior's scale again."""
    likelihood = objective.likelihood
    if likelihood.family.quadratic and likelihood.dispersion is None:
        return False  # a given noise sd may differ between batches, and is not kept with the rows
    return any(isinstance(each, DefaultScale) for each in objective.hyperparameters)


def _missing(lost: LostRows) -> str:
    return (
        f"These rows cannot update prior. Its Gaussian is a poor summary of {lost.count:,} earlier "
        "rows, which were sorted, separated or without some class. It no longer has them: a "
        f"posterior keeps at most {MOST_VALUES:,} values, a file only with save(path, "
        "keep_rows=True), and an estimator only from partial_fit. Shuffle the rows so that each "
        "batch has every class, or fit them all at once, as a memory map or a Dask array."
    )


def _between(objective: Regression, fit: Fit) -> Centring:
    """From the objective's coordinates to the fit's."""
    if fit.centring is None or fit.centring is objective.centring:
        return Centring()
    return objective.centring.seen_from(fit.centring)


def _covariance_times(objective: Regression, fit: Fit, gradient: Array) -> Array:
    between = _between(objective, fit)
    return between.from_user(fit.form.solve(between.gradient_to_user(gradient)))


def _conflict(objective: Regression, fit: Fit) -> Conflict:
    """In the coefficients; or in a dispersion, which can take up all of a contradiction."""
    dispersion = objective.likelihood.dispersion
    if dispersion and dispersion.prior and dispersion.density == NORMAL:
        move = float(dispersion.unconstrained(fit.hyper.mode[-1])) - dispersion.start
        if (conflict := Conflict(abs(move) / dispersion.prior, 1)).is_gross:
            return conflict

    prior = objective.prior
    if fit.conditional:  # a mixture's spread would hide the precision that the batch adds
        prior = objective.prior_at(fit.conditional.values)
        fit = replace(fit, mean=fit.conditional.mean, form=fit.conditional.form)

    def solve(gradient: Array) -> Array:
        return _covariance_times(objective, fit, gradient)

    # Otherwise the two covariances do not differ by the batch's information alone.
    comparable = fit.form.name == "full"
    mean = _between(objective, fit).from_user(fit.mean)
    observations = objective.rows.n * objective.predictors
    return conflict_with(prior, mean, solve if comparable else None, observations)


def _is_sorted(rows: Batch) -> bool:
    """Whether the mean response of some last rows, up to half, differs from that of all."""
    y = np.asarray(rows.y)
    weight = np.ones(len(y))
    for factor in (rows.frequencies, rows.trials):
        if factor is not None:
            weight = weight * np.asarray(factor)
    residuals = y - np.average(y, weights=weight)
    last = slice(None, (len(weight) - 1) // 2, -1)
    sums = np.cumsum((weight * residuals)[last])
    shares = np.cumsum(weight[last]) / weight.sum()
    variances = (weight @ residuals**2) * shares * (1 - shares)
    return bool((sums**2 > _SORTED**2 * variances).any())


def _mean_products(objective: Regression, direction: Array) -> Array:
    """G times a direction u, where uᵀ G u is the mean square of the linear predictors along it."""
    rows, likelihood, m = objective.rows, objective.likelihood, objective.predictors
    family = likelihood.family

    def weighed(products: Array, y: Array, weight: Array | None) -> Array:
        products = products.copy() if weight is None else products * weight[:, None]
        products[family.indispensable(y)] = 0  # as for the gaps between cutpoints: no observations
        return products

    products = rows.times(uncoupled(direction, m), m)
    factors = rows.map(weighed, (m,), products, likelihood.data.y, likelihood.data.weight)
    return rows.transposed_times(factors, m)[:, 0] / likelihood.total


def _mean_square_move(objective: Regression, fit: Fit) -> float:
    """Of the linear predictors, from the prior's mean to the fit's."""
    move = _between(objective, fit).from_user(fit.mean) - objective.prior.mean
    return float(move @ _mean_products(objective, move))


def _overturns(objective: Regression, fit: Fit) -> bool:
    """Whether the linear predictors moved by over 1, and by over a quarter of their size.

    A Gaussian that was fitted to separated rows is so wide that this need be no `Conflict`.
    """
    before = objective.prior.mean
    size = float(before @ _mean_products(objective, before))
    return _mean_square_move(objective, fit) > max(1, size / 16)


def _leaves_quadratic(objective: Regression, fit: Fit) -> bool:
    """Whether the update moved beyond where a Gaussian can stand for the earlier rows."""
    return not objective.likelihood.family.quadratic and _overturns(objective, fit)


def _separated_variance(objective: Regression) -> float:
    """The variance beyond which a first fit keeps its rows.

    Many separated rows leave a narrower Gaussian than a few do, and it is no better a summary.
    """
    return min(max(_ORDINARY / objective.likelihood.total, _FEW_EVENTS), _WIDE)


def _is_vague(objective: Regression, fit: Fit, variance: float, noise_error: float) -> bool:
    """Whether the point at which the rows' quadratic is taken is known too poorly.

    A normal likelihood is quadratic everywhere, but its curvature depends on the noise sd.
    """
    if not objective.likelihood.family.quadratic:
        return _is_wider(objective, fit, variance)
    if objective.likelihood.dispersion is None:
        return False
    return bool(fit.hyper.sd[-1] > noise_error * fit.hyper.mean[-1])


def _is_plainly_narrower(objective: Regression, fit: Fit, variance: float) -> bool:
    """A test by the coefficients' variances alone, which spares ordinary fits any pass."""
    rows = objective.rows
    at_extremes = fit.form.variances() * objective.extent**2
    if at_extremes.max() >= 5 * variance:
        return False
    # A vague direction must then move a fifth of the rows or more, and so their mean.
    if rows.intercept and at_extremes[:: rows.p].max() < variance / 10:
        return True
    return bool(at_extremes.sum() < variance)


def _is_wider(objective: Regression, fit: Fit, variance: float) -> bool:
    """Whether one sd in some direction moves the linear predictors by more than this mean square.

    That is the largest eigenvalue of Σ G. It is about one over the number of events that inform
    the direction, and small where few rows depend on it, as on a rare word. Outcomes are separated
    along the mean, so the power method starts there.
    """
    if fit.form.name == "implicit":  # each step would cost as much as the fit's search
        return False
    if objective.dim <= _FEW_COEFFICIENTS and _is_plainly_narrower(objective, fit, variance):
        return False
    direction = _between(objective, fit).from_user(fit.mean)
    if not direction.any():
        direction = np.ones(objective.dim)
    for _ in range(_POWER_STEPS):
        gradient = _mean_products(objective, direction)
        square = direction @ gradient
        direction = _covariance_times(objective, fit, gradient)
        if direction @ gradient > variance * square:
            return True
        if direction @ gradient <= variance * square / 10:  # too far below for more steps to matter
            break
    return False
