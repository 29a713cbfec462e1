"""An earlier posterior as a regression's prior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.constant_columns import ConstantColumns
from fastapprox.glm.building.groups import NewLevel, draws_by_name, is_learned, with_new_levels
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.drift import Drift
from fastapprox.glm.updating.learned_scale import relearned
from fastapprox.glm.updating.pooling import RowMoments, is_dense, moments_behind
from fastapprox.glm.updating.reach import Newcomers, with_hyperpriors_of
from fastapprox.glm.updating.relearning import Relearning, levels_as_fitted, without_learned_levels
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.inference.names import Names
from fastapprox.priors.first import FirstPrior, first_of
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import SpikeSlab

_LEAST_FREEDOM = 3  # of the residuals, with which rows can stand alone for the noise's posterior


class Update(NamedTuple):
    """What a model takes over from an earlier posterior.

    Attributes
    ----------
    prior : GaussianPrior
        In the model's coordinates, with any group levels that are new.
    reported : Gaussian
        The prior that the result shows.
    predictor : RegressionPredictor
    hyper : Hyper
    first : FirstPrior, Gaussian or None
        The prior with which the chain of updates began.
    relearning : Relearning or None
        If the group sds can go on being learned.
    moments : RowMoments or None
        Of the earlier rows, if they can be weighed again by a new noise sd.
    kept : float
        The weight that forgetting has left to the earlier rows.
    drift : Drift or None
        In the model's coordinates. None unless the prior is a regression's posterior; and after
        forgetting, since one fit is then not meant to suit all the rows.
    averaged : bool
        Whether the earlier fit averaged its rows' loss over the posterior, as VI and EP do.
    weight, offset : float
        The earlier rows' summed weight, after any forgetting, and their typical offset.
    """

    prior: GaussianPrior
    reported: Gaussian
    predictor: RegressionPredictor
    hyper: Hyper
    first: FirstPrior | Gaussian | None
    relearning: Relearning | None
    moments: RowMoments | None
    kept: float
    drift: Drift | None
    averaged: bool
    weight: float
    offset: float


def earlier_predictor(prior: object) -> RegressionPredictor | None:
    """The predictor of the regression whose posterior ``prior`` is, if it is one."""
    predictor = getattr(prior, "_predictor", None)
    return predictor if isinstance(predictor, RegressionPredictor) else None


class _Handover:
    """An earlier Gaussian ``q``, and the model that takes it over.

    Attributes
    ----------
    earlier, now : RegressionPredictor
        They are the same unless ``q`` is a regression's posterior.
    before : Names
        The coefficients', without any new levels.
    kept, weight, offset
        As in `Update`.
    """

    def __init__(self, q: Any, now: RegressionPredictor, names: Names, centring: Centring) -> None:
        self.q = q
        self.now = now
        self.centring = centring
        self.is_posterior = earlier_predictor(q) is not None
        self.earlier = earlier = earlier_predictor(q) or now
        if now.width > earlier.width and not earlier.unseen:
            raise ValueError(
                "data has new group levels, for which prior knows no sd. Drop those rows."
            )
        self.before = _before_new_levels(q, names)
        self.kept = q._record.kept if self.is_posterior else 1.0
        self.weight = self.kept * (earlier.weight or q.n_obs) if self.is_posterior else 0.0
        # The batch's stands for that of a file which does not say.
        own = earlier.typical_offset
        self.offset = (now.typical_offset or 0.0) if own is None else own

    def as_prior(self, gaussian: Gaussian, levels: Sequence[NewLevel]) -> GaussianPrior:
        """In the model's coordinates, where any new levels have these priors."""
        now = self.now
        if now.width <= self.earlier.width:
            return GaussianPrior.from_gaussian(gaussian, self.centring)
        groups = self.earlier.groups, now.groups
        return with_new_levels(gaussian, *groups, levels, self.centring, now.predictors)

    def predictor(self, constants: ConstantColumns) -> RegressionPredictor:
        """The model's, with what it knows of the earlier rows too."""
        now = self.now
        offsets = np.array([self.offset, now.typical_offset or 0.0])
        weight = self.weight + now.weight
        shares = np.array([self.weight, now.weight]) / weight
        offset = now.family.typical_offset(lambda function: float(function(offsets) @ shares))
        unseen = self.earlier.unseen
        return replace(
            now, constants=constants, unseen=unseen, weight=weight, typical_offset=offset
        )

    def relearning(
        self, columns: ColumnStatistics, following: FirstPrior, hyper: Hyper
    ) -> Relearning | None:
        """If the group sds can go on being learned, under the first prior that is ``following``."""
        earlier = self.earlier
        now = self.now
        if not (given := earlier.given_sds):
            return None
        # Its Gaussian is not the posterior's, and has the first prior from before this batch.
        values = given.as_draws
        levels = levels_as_fitted(earlier.groups, earlier.unseen, given)
        first = without_learned_levels(self.q._record.first_prior, earlier.groups, values)
        _, conditional, scaled = earlier.constants.after(
            columns, given.distribution, first, self.before, now.predictors
        )
        given = with_hyperpriors_of(following, scaled, given, earlier.groups)
        with_new = replace(earlier, width=now.width, encoding=now.encoding, unseen=levels)
        prior, known = _first_priors(scaled, following, with_new, values, self.centring)
        posterior = self.as_prior(conditional, levels)
        return Relearning(
            given=given,
            hyper=hyper,
            method=self.q.method,
            skew=_with_new_levels(given.skew, earlier, now, len(posterior.mean)),
            offset=self.offset,
            groups=now.groups,
            posterior=posterior,
            prior=prior,
            known=known,
            flat_count=now.predictors * int(np.isinf(first.sd).sum()),
            kept=self.kept,
        )

    def drift(self, dim: int, hyper: Hyper, relearns: bool) -> Drift | None:
        """See `Update`."""
        if not self.is_posterior or self.kept < 1:
            return None
        drift = _earlier_drift(self.earlier, self.now, self.centring, dim)
        if self.earlier.drift is None and not relearns:
            return drift._replace(log_noise=_noise_lag(self.earlier, hyper))
        return drift


def update_from(
    q: Gaussian,
    now: RegressionPredictor,
    names: Names,
    centring: Centring,
    columns: ColumnStatistics,
    likelihood: Likelihood,
) -> Update:
    """``q`` as the prior of the model that the other arguments describe."""
    handover = _Handover(q, now, names, centring)
    earlier = handover.earlier
    kept = handover.kept
    hyper = getattr(q, "hyper", Hyper())
    averaged = getattr(q, "method", None) != "laplace"
    first = first_of(q)
    if earlier.given_sds and isinstance(first, FirstPrior):
        first = without_learned_levels(first, earlier.groups, earlier.given_sds.as_draws)
    constants, q, first = earlier.constants.after(
        columns, q, first, handover.before, now.predictors
    )
    moments = None
    if now.family.quadratic and first and "noise_sd" in hyper.names:
        moments = _earlier_moments(q, first, earlier, hyper, kept)

    relearning = None
    if isinstance(first, FirstPrior):
        if kept < 1:
            q, first, hyper = relearned(q, first, hyper, earlier, columns, kept)
        # With no forgetting, a Gaussian holds its first prior for good, but moments are free of it.
        if kept < 1 or moments:
            first = Newcomers(likelihood, columns, names, handover.weight).within_reach(first)
        relearning = handover.relearning(columns, first, hyper)
    prior = handover.as_prior(q, earlier.unseen)
    return Update(
        prior,
        Gaussian._of(q._theta, q._form, q._centring),
        handover.predictor(constants),
        hyper,
        first,
        relearning,
        moments,
        kept,
        handover.drift(len(prior.mean), hyper, relearning is not None),
        averaged,
        handover.weight,
        handover.offset,
    )


def _first_priors(
    first: FirstPrior,
    following: FirstPrior,
    now: RegressionPredictor,
    values: Mapping[str, Array],
    centring: Centring,
) -> tuple[GaussianPrior, GaussianPrior]:
    """The one to divide out, and the one to go on with.

    Learned levels have the prior of a new one in ``now`` in the first, and a flat one in the other.
    """
    flat_if_learned = tuple(
        level._replace(covariance=np.diag(np.full(len(level.mean), np.inf)))
        if is_learned(term, values)
        else level
        for term, level in zip(now.groups, now.unseen, strict=True)
    )
    prior = GaussianPrior.from_gaussian(now.first_gaussian(first), centring)
    known = replace(now, unseen=flat_if_learned).first_gaussian(following)
    return prior, GaussianPrior.from_gaussian(known, centring)


def _earlier_drift(
    earlier: RegressionPredictor, now: RegressionPredictor, centring: Centring, dim: int
) -> Drift:
    """In these coordinates, with none for new group levels."""
    if earlier.drift is None:
        return Drift(np.zeros(dim), np.zeros(dim))

    def placed(gradient: Array) -> Array:
        return centring.gradient_from_user(_with_new_levels(gradient, earlier, now, dim))

    return earlier.drift.mapped(placed)


def _noise_lag(earlier: RegressionPredictor, hyper: Hyper) -> float:
    """The mean log of a learned noise sd, less the log of the one that weighs a first fit's rows.

    Their covariance is an average over the noise's variance, so that one is its root mean square.
    """
    draws = draws_by_name(hyper).get(earlier.dispersion_name or "") if hyper else None
    if draws is None or not isinstance(earlier.family, Dispersed):
        return 0.0
    logs = np.log(draws) / earlier.family.exponent
    return -math.log(np.exp(2 * (logs - logs.mean())).mean()) / 2


def _with_new_levels(
    values: Array, earlier: RegressionPredictor, now: RegressionPredictor, dim: int
) -> Array:
    """From a value for each earlier coefficient, or for none, with zeros for the rest."""
    old = np.ones((now.predictors, dim // now.predictors), bool)
    blocks = group_blocks(now.groups, old.shape[1])
    for (_, block), before in zip(blocks, earlier.groups, strict=True):
        old[:, block[len(before.levels) :]] = False
    padded = np.zeros(dim)
    if len(values):
        padded[old.ravel()] = values
    return padded


def _earlier_moments(
    q: Gaussian,
    first: FirstPrior | Gaussian,
    earlier: RegressionPredictor,
    hyper: Hyper,
    kept: float,
) -> RowMoments | None:
    """Those of the rows behind a linear posterior, if it is dense and they are enough."""
    if earlier.groups or not is_dense(q._form):
        return None
    if earlier.moments:
        moments = earlier.moments.lightened(kept)
    else:
        freedom = kept * (earlier.freedom or 0)
        moments = moments_behind(q, first, hyper, earlier.intercept, freedom)
    return moments if moments.weight > q.dim + _LEAST_FREEDOM else None


def _before_new_levels(q: Gaussian, names: Names) -> Names:
    earlier = earlier_predictor(q)
    if earlier and earlier.groups and names.width > earlier.width:
        return replace(names, columns=earlier.columns, width=earlier.width)
    return names


def check_can_update(posterior: Any, family: str, vectors: Mapping[str, Any]) -> None:
    """Refuse another kind of model, and a batch that lacks an argument which earlier ones had."""
    earlier: RegressionPredictor = posterior._predictor
    if earlier.model_name != family:
        raise ValueError(
            f"prior is the posterior of fa.{earlier.model_name}, which fa.{family} cannot update. "
            "To use its coefficients alone as a prior, pass post.marginal(slice(None))."
        )
    if isinstance(posterior.prior, SpikeSlab):
        raise ValueError(
            "A fit under fa.SpikeSlab cannot be updated: its Gaussian would hold the excluded "
            "slopes at zero, whatever the new rows say. Fit all the rows at once."
        )
    omitted = [name for name, value in vectors.items() if value is None]
    if "offset" in omitted:
        earlier.check_offset_omitted()
    if "trials" in omitted and "trials" in earlier.arguments:
        raise ValueError("prior was fitted with trials. Pass those of these rows, or trials=1.")
    if "weights" in omitted and (column := earlier.arguments.columns.get("weights")):
        raise ValueError(
            f"prior was fitted with weights={column!r}. Pass that again, or weights=1."
        )


def check_same_coefficients(prior: Gaussian, names: Names, classes: Array | None) -> None:
    """Refuse a Gaussian that is not of the model's coefficients, but for any new levels."""
    names = _before_new_levels(prior, names)
    if prior.dim != len(names):
        raise ValueError(
            f"prior has {prior.dim} coefficients, but the model has {len(names)}. A Gaussian prior "
            "covers all of them, intercept first."
        )
    prior._check_density()
    theirs = names if prior._labels is None else prior._labels
    if theirs != names and (pairs := [p for p in zip(theirs, names, strict=True) if p[0] != p[1]]):
        raise ValueError(
            f"The names in prior do not match the model's: {pairs[0][0]!r} against "
            f"{pairs[0][1]!r}. Give the same columns, or pass fa.Gaussian(post.mean, "
            "scale=post.scale) to match by position."
        )
    known = getattr(prior, "classes", None)
    if known is not None and classes is not None and known.tolist() != classes.tolist():
        raise ValueError(
            f"classes are {listing(classes)}, but those of prior are {listing(known)}. Leave "
            "classes out."
        )
