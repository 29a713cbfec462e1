"""What a fit keeps, in place of its rows, so that an update can go on learning its group sds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastapprox._later import Later, unread
from fastapprox._types import Array
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.gaussian.subspace import Subspace
from fastapprox.glm.building.groups import is_learned
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.priors.carried import CarriedPrior
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.hyperparameters import Hyperparameter, log_hyperprior, table_of
from fastapprox.priors.prior import Prior
from fastapprox.priors.terms import PriorTerm
from fastapprox.tabular.groups import GroupTerm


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
    hyperpriors : ndarray
        For each, the mean of an sd's exponential prior, or the shape of a correlation's.
    bases, roots : ndarray
        The entries of each correlated term's basis, in which those priors hold; and of a root of
        its covariance at ``values``.
    covariance : ndarray
        The entries of that of the unconstrained values, at their mode; none if a prior was flat.
    weight : float
        The rows' summed frequencies times trials.
    log_evidence_given, log_evidence : float
        Of all the chain's rows: at ``values``, and over all hyperparameters, which may be NaN.
        If ``is_exact``, they leave out the factor that depends on the responses alone.
    is_exact : bool
        Whether the Gaussian, less the chain's first prior, is the rows' loss, and any dispersion
        only scales that.
    skew : ndarray
        After Laplace's method, the levels' modes less the Gaussian's mean; otherwise empty.
    """

    distribution: Gaussian
    names: tuple[str, ...]
    values: Array
    hyperpriors: Array
    bases: Array
    roots: Array
    covariance: Array
    weight: float
    log_evidence_given: float
    log_evidence: float
    is_exact: bool
    skew: Array

    @property
    def as_draws(self) -> dict[str, Array]:
        """Each value by its name, as a single draw."""
        return dict(zip(self.names, self.values[:, None], strict=True))

    def correlated(self, groups: Sequence[GroupTerm]) -> dict[int, tuple[Array, Array]]:
        """The basis and the root of each learned correlated term, by its position in ``groups``."""
        found = {}
        first = 0
        for position, group in enumerate(groups):
            if group.correlated and is_learned(group, self.as_draws):
                q = len(group.effects)
                own = slice(first, first + q * q)
                found[position] = self.bases[own].reshape(q, q), self.roots[own].reshape(q, q)
                first = own.stop
        return found


def given_sds(objective: Regression, fit: Fit) -> Later[GivenSds] | None:
    """What an update needs of a fit that learned group sds; None if its form cannot serve."""
    prior = objective.terms
    if fit.carried is None or not any(term.is_group_term for term in prior.terms):
        return None
    values, mean, form, log_density = fit.carried
    # Such a correction to the fixed effects' curvature holds only at these sds.
    while isinstance(form, LowRank):
        form = form.base
    if form.name != "full" or isinstance(form, Subspace):
        return None
    likelihood = objective.likelihood
    family = likelihood.family
    weight = likelihood.total
    is_exact = family.quadratic or (likelihood.dispersion and likelihood.dispersed.scales_loss)
    if isinstance(prior, CarriedPrior):
        weight += prior.kept * prior.weight
        is_exact = prior.log_noise is not None or (family.quadratic and prior.tilt is None)
    return Later(
        _given_sds,
        Gaussian._of(mean, form, fit.centring or objective.centring),
        prior.terms,
        objective.hyperparameters,
        values,
        Later(objective.natural, values),
        unread(fit, "hyper_covariance"),
        weight,
        log_density,
        unread(fit, "log_evidence"),
        bool(is_exact),
        np.empty(0) if fit.level_skew is None else fit.level_skew,
        family,
        likelihood.merged,
    )


def _of_responses_alone(family: Family, merged: Array | None) -> float:
    """The part of the rows' loss that is free of the coefficients and of the dispersion."""
    if merged is None or not isinstance(family, Dispersed):
        return 0.0
    y, frequency = merged
    return float((family.at(0.0).constant_terms(y)[0] - family.row_constant(0.0)[0]) @ frequency)


def _given_sds(
    distribution: Gaussian,
    terms: Sequence[PriorTerm],
    hyperparameters: Sequence[Hyperparameter],
    values: Array,
    natural: Array,
    covariance: Array,
    weight: float,
    log_density: float,
    log_evidence: float,
    is_exact: bool,
    skew: Array,
    family: Family,
    merged: Array | None,
) -> GivenSds:
    log_prior = float(log_hyperprior(table_of(hyperparameters), values)[0].sum())
    # An update averages over the hyperparameters, so a flat prior becomes one about the first
    # guess: the predictor's typical spread for an sd, and uniform for a correlation.
    hyperpriors = np.array([each.prior or math.exp(each.start) for each in hyperparameters])
    groups = [term for term in terms if term.is_group_term]
    bases = []
    roots = []
    for term, own in Prior(tuple(terms)).split(values):
        if isinstance(term, Correlated):
            bases.append(term.covariance.basis.ravel())
            roots.append(term.covariance.root(own).ravel())
    is_flat = any(each.prior is None for term in groups for each in term.hyperparameters)
    # The first prior has the slopes' sds averaged, and the Gaussian has them at one value.
    slopes = [each for term in terms if not term.is_group_term for each in term.hyperparameters]
    is_exact = is_exact and all(each.empirical for each in slopes)
    left_out = _of_responses_alone(family, merged) if is_exact else 0.0
    return GivenSds(
        distribution,
        tuple(each.name for each in hyperparameters),
        natural,
        hyperpriors,
        np.concatenate([[], *bases]),
        np.concatenate([[], *roots]),
        np.empty(0) if is_flat else covariance.ravel(),
        weight,
        log_density - log_prior + left_out,
        log_evidence + left_out,
        is_exact,
        skew,
    )
