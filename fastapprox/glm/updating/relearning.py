"""From an earlier posterior to the objective under which an update goes on learning group sds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.building.groups import (
    NewLevel,
    correlation_names,
    draws_by_name,
    is_learned,
    learned_covariance,
    sd_names,
)
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.given_sds import GivenSds
from fastapprox.glm.updating.learning import Learning, under, weighs_by_noise
from fastapprox.glm.updating.level_rows import level_rows, suits_level_rows
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.kernels.hyper.mode import LAPLACE_SPACING, SWEEP_SPACING
from fastapprox.kernels.hyper.scoring import EXPONENTIAL
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.dispersion import Dispersion
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, Scale, log_hyperprior, table_of
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.shared import Uncorrelated
from fastapprox.priors.tilt import Tilt
from fastapprox.tabular.groups import GroupTerm

# How far one batch may move a log sd. If that is the noise's, the earlier rows' weight grows up to
# a million times, and so does the rounding in their curvature.
_REACH = 7.0
_FAR = 5  # steps in a log sd from its start, which pass where a search for a second mode begins
# A dispersion with this multiple correlation moves by half an sd as the group sds move by one.
_CONFOUNDED = 0.5
_CONFOUNDED_WARNING = (
    "This update may be off by an sd or more from one fit to all the rows: prior no longer has the "
    "earlier rows, and they could not tell {name} from the group sds, as when levels have one or "
    "two rows each. Start with a larger batch, give {name}, or save the chain with keep_rows=True."
)


def levels_at(
    groups: Sequence[GroupTerm], unseen: Sequence[NewLevel], values: Mapping[str, Array]
) -> tuple[NewLevel, ...]:
    """``unseen``, with the covariances that these hyperparameters give on average."""
    return tuple(
        level._replace(covariance=learned_covariance(term, values))
        if is_learned(term, values)
        else level
        for term, level in zip(groups, unseen, strict=True)
    )


def levels_as_fitted(
    groups: Sequence[GroupTerm], unseen: Sequence[NewLevel], given: GivenSds
) -> tuple[NewLevel, ...]:
    """``unseen``, with the prior under which the Gaussian of ``given`` was fitted."""
    levels = list(levels_at(groups, unseen, given.as_draws))
    for position, (_, root) in given.correlated(groups).items():
        levels[position] = levels[position]._replace(fitted_root=root)
    return tuple(levels)


def without_learned_levels(
    first: FirstPrior, groups: Sequence[GroupTerm], values: Mapping[str, Array]
) -> FirstPrior:
    """So that forgetting takes all those levels to the prior that a new one has by then."""
    kept = np.ones(len(first.sd), bool)
    end = len(kept)
    counts = list(first.levels)
    for k in reversed(range(len(groups))):
        start = end - counts[k] * len(groups[k].effects)
        if is_learned(groups[k], values):
            kept[start:end] = False
            counts[k] = 0
        end = start
    centring = first.centring
    if centring.centre is not None:
        centre = centring.centre[kept[centring.intercept_count :]]
        centring = replace(centring, centre=centre, far=None)
    return replace(
        first, mean=first.mean[kept], sd=first.sd[kept], centring=centring, levels=tuple(counts)
    )


@dataclass(frozen=True, eq=False)
class Relearning:
    """What the earlier rows say of the coefficients and of the group sds.

    Attributes
    ----------
    given : GivenSds
    hyper : Hyper
        The earlier posterior's.
    method : str
        Likewise.
    skew : ndarray
        That of ``given``, with any new levels.
    offset : float
        The earlier rows' typical one.
    groups : tuple of GroupTerm
    posterior, prior, known, flat_count, kept
        As in `CarriedPrior`.
    """

    given: GivenSds
    hyper: Hyper
    method: str
    skew: Array
    offset: float
    groups: Sequence[GroupTerm]
    posterior: GaussianPrior
    prior: GaussianPrior
    known: GaussianPrior
    flat_count: int
    kept: float

    def learning(self, objective: Regression) -> Learning:
        """The objective of all the rows, under the chain's first priors for the group terms."""
        given = self.given
        likelihood = objective.likelihood
        is_exact = given.is_exact and likelihood.family.quadratic
        prior = self._carried(objective)
        noise = likelihood.dispersion
        if noise and given.is_exact:
            log_noise = float(noise.unconstrained(given.values[-1]))
            row_constant = likelihood.dispersed.row_constant
            prior = replace(prior, log_noise=log_noise, row_constant=row_constant)
            low = max(noise.low, log_noise - _REACH)
            mean = given.hyperpriors[-1]
            noise = replace(noise, start=log_noise, low=low, prior=mean, density=EXPONENTIAL)
            likelihood = likelihood.with_family(likelihood.dispersed.at(log_noise), noise)
        fitted = self._fitted_values(prior)
        rows = None
        # A level's mean response says nothing of a dispersion, unless that only scales the loss.
        if suits_level_rows(objective) and (given.is_exact or not noise):
            rows = level_rows(
                prior, fitted, likelihood, self.method, self.skew, self.offset, self.groups
            )
        tilt = None if is_exact or rows else self._tilt(prior, noise).zero_at(fitted)
        informed = prior.informed(fitted) - (rows.leverage if rows else 0.0)
        prior = prior.varied(kept=self.kept, tilt=tilt)
        if tilt:
            prior = _short_of_false_modes(prior, fitted)
        return Learning(
            under(prior, replace(objective, likelihood=likelihood)), rows, max(informed, 0.0)
        )

    def _fitted_values(self, prior: CarriedPrior) -> Array:
        """Those of the earlier Gaussian, with any dispersion that weighs its rows."""
        table = table_of(prior.hyperparameters)
        values = _unconstrained(prior, self.given.names, self.given.values)
        noise = [] if prior.log_noise is None else [prior.log_noise]
        return np.append(values.clip(table.low, table.high), noise)

    def _carried(self, objective: Regression) -> CarriedPrior:
        """The earlier rows' quadratic, with the weight that it was fitted with."""
        return CarriedPrior(
            tuple(map(self._started, self._terms(objective.rows.p))),
            objective.predictors,
            posterior=self.posterior,
            prior=self.prior,
            log_evidence=self.given.log_evidence_given,
            known=self.known,
            flat_count=self.flat_count,
            weight=self.given.weight,
            rows=objective.rows,
            centring=objective.centring,
        )

    def log_evidence(self, learning: Regression) -> float | None:
        """That of the earlier rows, if their own fit had the weights and priors of ``learning``."""
        given = self.given
        if self.kept < 1 or len(learning.hyperparameters) != len(given.names):
            return None
        if learning.likelihood.dispersion and not weighs_by_noise(learning):
            return None
        return given.log_evidence if math.isfinite(given.log_evidence) else None

    def doubts(self, learning: Regression) -> tuple[str, ...]:
        """A warning if the group sds were tied to something that their update takes as fixed."""
        dispersion = learning.likelihood.dispersion
        if dispersion and not weighs_by_noise(learning) and self._is_confounded(dispersion):
            return (_CONFOUNDED_WARNING.format(name=dispersion.name),)
        return ()

    @property
    def _sd_draws(self) -> Array:
        """Of the earlier posterior's group sds, as rows."""
        draws = draws_by_name(self.hyper)
        names = [name for group in self.groups for name in sd_names(group) if name in draws]
        return np.column_stack([draws[name] for name in names])

    def _is_confounded(self, dispersion: Dispersion) -> bool:
        """Whether this, whose prior is to be independent of the group sds, was not."""
        # It is variances that trade against each other in a straight line.
        of_groups = np.square(self._sd_draws)
        of_groups -= of_groups.mean(0)
        own = np.exp(2 * dispersion.unconstrained(draws_by_name(self.hyper)[dispersion.name]))
        own -= own.mean()
        explained = of_groups @ np.linalg.lstsq(of_groups, own)[0]
        return bool(np.linalg.norm(explained) > _CONFOUNDED * np.linalg.norm(own))

    def _tilt(self, prior: CarriedPrior, noise: Dispersion | None) -> Tilt:
        """The one under which the earlier rows have the mode and curvature that their fit found."""
        given = self.given
        hyperparameters = prior.hyperparameters
        mode = _unconstrained(prior, self.hyper.names, self.hyper.mode)
        if noise and prior.log_noise is not None:
            hyperparameters = (*hyperparameters, noise)
            mode = np.append(mode, noise.unconstrained(self.hyper.mode[-1]))
        table = table_of(hyperparameters)
        covariance = given.covariance
        if covariance.size:
            at = [given.names.index(each.name) for each in hyperparameters]
            covariance = covariance.reshape(len(given.names), -1)[np.ix_(at, at)]

        def gradient(values: Array) -> Array:
            of_prior = log_hyperprior(table, values)[1] if covariance.size else 0.0
            return prior.earlier_gradient(values) + of_prior

        spacing = LAPLACE_SPACING if self.method == "laplace" else SWEEP_SPACING
        mode = mode.clip(table.low, table.high)
        return Tilt.matching(gradient, mode, table.is_scale, covariance, spacing)

    def _terms(self, p: int) -> Iterator[LearnedTerm]:
        """The learned group terms, as in the first fit."""
        priors = dict(zip(self.given.names, self.given.hyperpriors.tolist(), strict=True))
        correlated = self.given.correlated(self.groups)
        for position, (group, block) in enumerate(group_blocks(self.groups, p)):
            if not is_learned(group, priors):
                continue
            positions = block.ravel()
            scales = tuple(Scale.around(sd, priors[sd], priors[sd]) for sd in sd_names(group))
            q = len(scales)
            if not group.correlated:
                yield Uncorrelated(positions, scales, np.tile(np.arange(q), len(block)))
                continue
            basis = correlated[position][0].copy()
            pairs = correlation_names(group)
            shape = priors[pairs[-1]]  # the last pair's is that of the LKJ prior
            yield Correlated.with_lkj(positions, scales, pairs, shape, basis, np.linalg.inv(basis))

    def _started(self, term: LearnedTerm) -> LearnedTerm:
        """With a search that starts where the last one ended, or at larger sds.

        A second mode is sought at a fixed distance over the start, which is too near if an sd has
        collapsed. So none starts below a first fit's guess.
        """
        starts = _unconstrained(term, self.given.names, self.given.values).tolist()
        return replace(term, hyperparameters=tuple(map(_starting_at, term.hyperparameters, starts)))


def _short_of_false_modes(prior: CarriedPrior, fitted: Array) -> CarriedPrior:
    """With each sd limited to under any mode that outdoes the one which the earlier fit found.

    An outlier's loss is nearly straight, so its quadratic falls a long way, and a huge sd would let
    its level follow. The earlier fit looked for higher modes, so this one is the quadratic's own.
    """
    table = table_of(prior.hyperparameters)
    for k in np.flatnonzero(table.is_scale).tolist():
        logs = np.append(fitted[k], table.start[k] + np.arange(_FAR)).clip(max=table.high[k])
        points = np.tile(fitted, (len(logs), 1))
        points[:, k] = logs
        heights = log_hyperprior(table, points.T[: len(table.start)])[0].sum(0)
        heights += [prior.log_mass(values) for values in points]
        if valley := heights[: heights.argmax() + 1].argmin():
            prior = prior.limited(k, float(logs[valley]))
    return prior


def _unconstrained(of: Prior | LearnedTerm, names: Sequence[str], natural: Array) -> Array:
    """Its own hyperparameters, from these named ones on the scale that users see."""
    at = [names.index(each.name) for each in of.hyperparameters]
    with np.errstate(divide="ignore"):  # a correlation may be 1
        return of.unconstrained(natural[at])


def _starting_at(usual: Hyperparameter, start: float) -> Hyperparameter:
    if usual.is_scale:
        usual = replace(usual, high=max(usual.high, start + _REACH))
        start = min(max(start, usual.start), start + _REACH)
    return replace(usual, start=min(max(start, usual.low), usual.high))
