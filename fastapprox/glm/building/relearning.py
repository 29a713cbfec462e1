"""From an earlier posterior to the objective under which an update goes on learning group sds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._later import Later
from fastapprox._types import Array
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.building.groups import (
    NewLevel,
    correlation_names,
    draws_by_name,
    is_learned,
    learned_covariance,
    sd_names,
)
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.kernels.hyper.scoring import NORMAL
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, Scale
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.shared import Uncorrelated
from fastapprox.tabular.groups import GroupTerm

# Variances of a log sd. Forgetting goes no further than the second, since nothing but new rows
# holds the sd in place, and a log-normal's upper tail would soon make new levels far too wide.
_VAGUE = math.pi**2 / 6  # as under an exponential prior
_FORGOTTEN = 0.1
_HELD = 1e-16  # a variance that is only rounding
_REACH = 7.0  # how far one batch may move an unconstrained hyperparameter


@dataclass(frozen=True, eq=False)
class GivenSds:
    """The coefficients' Gaussian at fixed hyperparameters. Forgetting leaves it as it was fitted.

    The posterior itself mixes such Gaussians, so no group prior can be divided out of it.

    Attributes
    ----------
    distribution : Gaussian
    names : tuple of str
    values : ndarray
        Of the hyperparameters, on the scale that users see.
    """

    distribution: Gaussian
    names: tuple[str, ...]
    values: Array


def given_sds(objective: Regression, fit: Fit) -> Later[GivenSds] | None:
    """What an update needs of a fit that learned group sds; None if its form cannot serve."""
    if fit.conditional is None or not any(term.is_group_term for term in objective.terms.terms):
        return None
    values, mean, form = fit.conditional
    # Such a correction to the fixed effects' curvature holds only at these sds.
    while isinstance(form, LowRank):
        form = form.base
    if form.name != "full" or isinstance(form, Subspace):
        return None
    names = tuple(each.name for each in objective.hyperparameters)
    distribution = Gaussian._of(mean, form, fit.centring or objective.centring)
    natural = Later(objective.natural, values)
    return Later(GivenSds, distribution, names, natural)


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
    given : GaussianPrior
        The coefficients' prior, at the hyperparameters' ``values``.
    unforgotten : GaussianPrior
        The same before any forgetting.
    values : dict
        One draw of each.
    groups : tuple of GroupTerm
    levels : tuple of NewLevel
        Each term's prior at those values.
    hyper : Hyper
        The earlier posterior's.
    kept : float
        The weight that forgetting has left to the earlier rows.
    """

    given: GaussianPrior
    unforgotten: GaussianPrior
    values: Mapping[str, Array]
    groups: Sequence[GroupTerm]
    levels: Sequence[NewLevel]
    hyper: Hyper
    kept: float

    def learning(self, objective: Regression) -> Regression:
        """The objective, with the group terms' hyperparameters to be learned."""
        blocks = group_blocks(self.groups, objective.rows.p)
        found = [
            _term_at(group, block, level.covariance)
            for (group, block), level in zip(blocks, self.levels, strict=True)
            if is_learned(group, self.values)
        ]
        prior = CarriedPrior(
            tuple(term for term, _ in found),
            objective.predictors,
            given=self.given,
            values=np.concatenate([values for _, values in found]),
            rows=objective.rows,
            centring=objective.centring,
        )
        carried = self._hyperparameters(prior)
        terms = tuple(_with(term, carried) for term, _ in found)
        prior = replace(prior, terms=terms)
        return replace(objective, prior=prior.at(prior.start), terms=prior)

    def _hyperparameters(self, prior: CarriedPrior) -> dict[str, Hyperparameter]:
        """Each with a normal prior, of the earlier posterior's mean and sd."""
        by_name = draws_by_name(self.hyper)
        names = [each.name for each in prior.hyperparameters]
        with np.errstate(divide="ignore", invalid="ignore"):  # a correlation may be 1
            draws = prior.unconstrained(np.column_stack([by_name[name] for name in names]))
            means = draws.mean(0)
            variances = draws.var(0)
        if (held := ~(variances > _HELD)).any():  # at their mode, or on a limit
            modes, spreads = _from_information(prior)
            means = np.where(held, modes, means)
            variances = np.where(held, spreads, variances)
        if self.kept < 1:
            means, variances = self._forgotten(prior, means, variances)
        carried = map(_normal, prior.hyperparameters, means.tolist(), np.sqrt(variances).tolist())
        return dict(zip(names, carried, strict=True))

    def _forgotten(
        self, prior: CarriedPrior, means: Array, variances: Array
    ) -> tuple[Array, Array]:
        """The hyperparameters' moments had the earlier rows had the weight k.

        Their log evidence is then not k times what it was, and one Newton step adds the difference.
        Without it each batch would count as news what had only been forgotten, and a steady chain
        would settle at √2 times the true sd.
        """
        k = self.kept
        now = prior.earlier_score(prior.values)
        before = replace(prior, given=self.unforgotten).earlier_score(prior.values)
        # In place of the first hyperprior, one of σ^(-1/2) keeps an sd from sinking to zero.
        slopes = np.array([0.5 if each.is_scale else 0.0 for each in prior.hyperparameters])
        gradient = now.gradient - k * before.gradient + (1 - k) * slopes
        precisions = k / variances + now.information - k * before.information
        variances = 1 / np.maximum(precisions, 1 / np.maximum(variances, _FORGOTTEN))
        return means + np.clip(variances * gradient, -1, 1), variances


def _from_information(prior: CarriedPrior) -> tuple[Array, Array]:
    """Means and variances for hyperparameters that a fit held at their mode.

    An sd that ended at zero is only known to be under the size at which the rows would show it,
    where Fisher's information is 1. Below that size the information grows as the sd's fourth power.
    """
    information = prior.earlier_score(prior.values).information
    shortfall = -np.log(np.maximum(information, 1e-24)) / 4 - 1
    is_scale = np.array([each.is_scale for each in prior.hyperparameters])
    means = prior.values + np.where(is_scale, np.maximum(shortfall, 0), 0)
    return means, 1 / (information + 1 / _VAGUE)


def holding(learning: Regression, hyper: Hyper) -> GaussianPrior:
    """The coefficients' prior at the mean of the group sds that a fit to ``learning`` found."""
    means = dict(zip(hyper.names, hyper.mean, strict=True))
    natural = np.array([means[each.name] for each in learning.terms.hyperparameters])
    return learning.terms.at(learning.terms.unconstrained(natural))


def _with(term: LearnedTerm, carried: Mapping[str, Hyperparameter]) -> LearnedTerm:
    return replace(term, hyperparameters=tuple(carried[each.name] for each in term.hyperparameters))


def _normal(usual: Hyperparameter, mean: float, sd: float) -> Hyperparameter:
    return replace(
        usual, start=mean, low=mean - _REACH, high=mean + _REACH, prior=sd, density=NORMAL
    )


def _term_at(group: GroupTerm, block: Array, covariance: Array) -> tuple[LearnedTerm, Array]:
    """A term, and the values of its hyperparameters that give this covariance."""
    scales = tuple(Scale.around(name, 1.0, None) for name in sd_names(group))
    if not group.correlated:
        labels = np.tile(np.arange(len(scales)), len(block))
        return Uncorrelated(block.ravel(), scales, labels), np.log(covariance.diagonal()) / 2
    # In a basis that whitens the effects, the sds and correlations are nearly independent. Along
    # the principal axes, a direction of no variance can also gain some by itself.
    axes, sds, _ = np.linalg.svd(np.linalg.cholesky(covariance))
    bases = axes * sds, np.ascontiguousarray((axes / sds).T)
    term = Correlated.with_lkj(block.ravel(), scales, correlation_names(group), 1.0, *bases)
    return term, np.zeros(len(term.hyperparameters))
