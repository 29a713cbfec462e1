"""A fit's place in a chain of updates, and which rows it must keep for the next.

An update takes the posterior's Gaussian for all earlier rows. That is a quadratic for their loss,
taken at one point and under one value of each hyperparameter, and it holds only near those. So rows
are kept, and fitted again, while later ones are likely to move either.

Rows are *essential* where they show that by themselves: a class is unseen, the outcomes are
separated, or the responses come sorted. Otherwise they are a precaution, which no pickle holds.
Once they have gone, `correction.py` mends what it can, and `drift.py` estimates what is left.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastapprox._later import changed, unread
from fastapprox._types import Array
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.batch import Batch
from fastapprox.glm.building.prior import Stated
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.contradiction import conflict_with_prior, conflict_with_refitted
from fastapprox.glm.updating.pooling import yields_moments
from fastapprox.glm.updating.quadratic import is_vague, leaves_quadratic
from fastapprox.glm.updating.update import earlier_predictor
from fastapprox.inference.conflict import Conflict
from fastapprox.inference.model import Fit
from fastapprox.inference.pending import MOST_VALUES, PendingRows
from fastapprox.inference.record import FitRecord
from fastapprox.priors.default_scale import DefaultScale
from fastapprox.priors.dispersion import Dispersion
from fastapprox.tabular.groups import GroupTerm

# Variances of the linear predictors. Rows are first kept between the two larger, and let go at the
# smallest. That one stands for 20 events, which show as sorted if they all came in the latter half.
_WIDE = 2.0
_FEW_EVENTS = 0.2
_NARROW = 0.05
_ORDINARY = 25  # over the observations: twice the variance that a fit with a fair signal has
_FEW_VALUES = 2**16  # whose copy adds little to a fit that may never be updated
_QUICK_VALUES = 2**17  # whose fit takes about as long as a few small updates
_MOST_BATCHES = 32  # of the latest one's size, which bounds an update's cost for each new row
_KNOWN_NOISE = 50  # residual degrees of freedom, which give a noise sd to 10%


class Link(NamedTuple):
    """One model of a chain.

    Attributes
    ----------
    batch : Batch
        All the rows that it fits: any pending ones, and then the user's.
    stated : Stated
        The priors under which it fits them.
    previous : FitRecord or None
        Of the regression's posterior that was passed as the prior.
    earlier : PendingRows or None
        What that kept.
    classes : ndarray or None
    """

    batch: Batch
    stated: Stated
    previous: FitRecord | None
    earlier: PendingRows | None
    classes: Array | None

    @classmethod
    def of(
        cls, batch: Batch, stated: Stated, groups: Sequence[GroupTerm], classes: Array | None
    ) -> "Link":
        """From the rows and the priors that the user passed."""
        posterior = stated.slopes
        predictor = earlier_predictor(posterior)
        if predictor is None:
            if isinstance(posterior, Mapping):  # which the user may go on to change
                stated = stated._replace(slopes=dict(posterior))
            return cls(batch, stated, None, None, classes)
        pending = posterior._record.pending
        if pending:
            batch = batch.after(pending, predictor.groups, groups)
            prior = pending.prior
            if isinstance(prior, FitRecord):
                prior = posterior._wrap(prior)
            stated = Stated(prior, pending.intercept_prior, pending.group_prior)
        return cls(batch, stated, posterior._record, pending, classes)

    def checked(self, objective: Regression, fit: Fit) -> Fit:
        """The fit with any conflict between its rows and the earlier ones."""
        conflict = self._conflict(objective, fit)
        if not (conflict and conflict.is_significant):
            return fit
        if conflict.is_gross or leaves_quadratic(objective, fit):
            fit = changed(fit, warnings=(*fit.warnings, conflict.message))
        return changed(fit, contradicts_prior=True)

    def finished(self, objective: Regression, fit: Fit) -> Fit:
        """The fit with the rows to keep, and its evidence given the earlier rows."""
        if pending := self._pending(objective, fit):
            fit = changed(fit, pending=pending)
        if self.earlier:
            fit = changed(fit, log_evidence=fit.log_evidence - self.earlier.log_evidence)
        return fit

    def _conflict(self, objective: Regression, fit: Fit) -> Conflict | None:
        if isinstance(self.stated.slopes, Gaussian):
            return conflict_with_prior(objective, fit)
        # Essential rows were kept because later ones are expected to overturn them.
        if self.previous and not self._follows_essential:
            conflict = conflict_with_refitted(self.previous, objective, fit)
            if conflict.is_gross:
                return conflict
        return None

    @property
    def _follows_essential(self) -> bool:
        return self.earlier is not None and self.earlier.essential

    def _pending(self, objective: Regression, fit: Fit) -> PendingRows | None:
        rows = self.batch.rows
        values = rows.entries + rows.n
        if values > MOST_VALUES or objective.terms.spiked:  # which cannot be updated
            return None
        if self._is_unsettled(objective, fit):
            return self._kept(fit, True)
        learns = bool(objective.hyperparameters)
        is_precaution = self._is_precaution(objective, fit, values)
        if learns and is_precaution:  # which spares a small fit the test for separation
            return self._kept(fit, False)
        if is_vague(objective, fit, _NARROW if self._follows_essential else _separated(objective)):
            # Fewer observations than coefficients are always separated, but the prior holds sway.
            return self._kept(fit, objective.likelihood.total > objective.dim)
        return self._kept(fit, False) if is_precaution else None

    def _is_unsettled(self, objective: Regression, fit: Fit) -> bool:
        """Whether the batch looks like one of several that are sorted by their responses."""
        likelihood = objective.likelihood
        if self.earlier:
            if self._is_one_sided(objective, fit):
                return True
            if not self._follows_essential:
                return False  # since rows in the order of a column or a group would pass for sorted
            return not yields_moments(objective, fit) and self.batch.ends_unlike_start()
        if not isinstance(self.stated.slopes, Gaussian):
            # A run of sorted amounts or counts has no class to lack, and shows only by its order.
            measured = likelihood.dispersion or isinstance(likelihood.family, LogLink)
            if measured and not yields_moments(objective, fit) and self.batch.is_monotone():
                return True
            return self._is_one_sided(objective, fit)
        if likelihood.family.quadratic or not fit.contradicts_prior:
            return False
        return self._is_one_sided(objective, fit)

    def _is_one_sided(self, objective: Regression, fit: Fit) -> bool:
        """Whether some class has no row, every count is zero, or nearly all measurements agree."""
        likelihood = objective.observations
        if likelihood.family.quadratic:
            noise = likelihood.dispersion
            if noise is None:
                return False
            if self.earlier is None and _log_noise(noise, fit) > noise.low + 1:
                return False
            y = self.batch.y
            return bool((y != y.min()).sum() < 1 / _NARROW)
        shares = likelihood.share.tolist()
        if self.classes is not None:
            shares = shares[: len(self.classes)]
        return 0 in shares or (likelihood.family.noise.is_class and shares == [1])

    def _is_precaution(self, objective: Regression, fit: Fit, values: int) -> bool:
        """Whether to keep rows that show nothing amiss: while they are few, or the first."""
        terms = objective.terms
        likelihood = objective.likelihood
        dispersion = likelihood.dispersion
        if terms.provisional:
            return True
        if earlier_predictor(self.stated.slopes):
            return False  # some rows have gone already
        if likelihood.family.quadratic and not dispersion:
            return False  # a given noise sd may differ between batches, and is not kept
        if not terms.hyperparameters and yields_moments(objective, fit):
            return likelihood.total < objective.dim + _KNOWN_NOISE
        if any(isinstance(each, DefaultScale) for each in terms.hyperparameters):
            return True  # a new scale moves every slope
        learns = bool(objective.hyperparameters)
        if not learns and self.previous and self.previous.kept < 1:
            return False  # forgetting already lets go of what was learned far from here
        if self.earlier is None:
            return values <= _FEW_VALUES or dispersion is not None
        new = self.batch.rows.n - len(self.earlier.y)
        is_quick = values <= _QUICK_VALUES or self.batch.rows.n <= _MOST_BATCHES * new
        return is_quick or self.batch.ends_unlike_start()

    def _kept(self, fit: Fit, essential: bool) -> PendingRows:
        prior, intercept_prior, group_prior = self.stated
        prior = getattr(prior, "_record", prior)
        priors = prior, intercept_prior, group_prior
        X, y, frequencies, trials, offset = self.batch.copied()
        log_evidence = unread(fit, "log_evidence")
        return PendingRows(X, y, frequencies, trials, offset, *priors, essential, log_evidence)


def _log_noise(noise: Dispersion, fit: Fit) -> float:
    if fit.conditional:  # which spares a small fit the making of its `hyper`
        return float(fit.conditional.values[-1])
    return float(noise.unconstrained(fit.hyper.mode[-1]))


def _separated(objective: Regression) -> float:
    """The variance beyond which a first fit keeps its rows.

    Many separated rows leave a narrower Gaussian than a few do, and it is no better a summary.
    """
    return min(max(_ORDINARY / objective.likelihood.total, _FEW_EVENTS), _WIDE)
