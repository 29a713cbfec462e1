"""Group effects: their blocks of coefficients, their priors, and the prior of a new level."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.block_diagonal import BlockDiagonal, Repeated
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.covariates import Covariates, covariates_of
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.level_covariance import pairs_of
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.shared import Uncorrelated
from fastapprox.priors.stated import Flat, GroupPrior, Normal
from fastapprox.priors.terms import PriorTerm
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.groups import GroupTerm

Floats = list[float]
_MOST_CORRELATED = 1 - 1e-13  # so that a covariance has a Cholesky factor


def sd_names(term: GroupTerm) -> list[str]:
    """Among the hyperparameters, one for each effect."""
    return [f"sd({component})" for component in term.components]


def correlation_names(term: GroupTerm) -> list[str]:
    """Among the hyperparameters, in the order of `numpy.tril_indices`."""
    effects = term.effects if term.correlated else ()
    pairs = [(earlier, later) for i, later in enumerate(effects) for earlier in effects[:i]]
    return [f"cor({earlier},{later}|{term.name})" for earlier, later in pairs]


def _scales(
    term: GroupTerm, stated: GroupPrior | Flat, unit: float, steps: Floats, sizes: Iterable[float]
) -> tuple[Scale, ...]:
    """The sds of a term's effects, whose covariates have these typical steps and sizes."""
    scales = []
    for name, step, size in zip(sd_names(term), steps, sizes, strict=True):
        mean = None
        if isinstance(stated, GroupPrior):
            mean = stated.scale * (unit / step if stated.autoscale else 1)
        scales.append(Scale.around(name, unit / size, mean))
    return tuple(scales)


def _group_term(
    term: GroupTerm,
    positions: Array,
    stated: GroupPrior | Flat,
    unit: float,
    covariates: Covariates,
) -> PriorTerm:
    """The prior of a term's effects."""
    q = len(term.effects)
    if not term.correlated:
        scales = _scales(term, stated, unit, covariates.steps, covariates.sizes)
        return Uncorrelated(positions, scales, np.arange(term.width) % q)
    if isinstance(stated, Flat):
        bases = covariates.bases([step / unit for step in covariates.centred_steps])
        return Correlated.flat(positions, sd_names(term) + correlation_names(term), *bases)
    # Where a covariate is far from zero, a level's intercept is nearly a multiple of its slope. A
    # prior that takes the two for unrelated would then shrink the slopes to zero.
    if stated.autoscale:
        bases = covariates.bases([1.0] * q)
        scales = _scales(term, stated, unit, covariates.centred_steps, covariates.centred_sizes)
    else:
        bases = np.eye(q), np.eye(q)
        scales = _scales(term, stated, unit, covariates.steps, covariates.sizes)
    return Correlated.with_lkj(positions, scales, correlation_names(term), stated.lkj, *bases)


def group_terms(
    encoding: TermEncoding,
    stated: GroupPrior | Flat,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    start: int,
) -> list[PriorTerm]:
    """The prior of each group term, the first of whose coefficients is at ``start``."""
    terms = []
    for term in encoding.random:
        if term.correlated and likelihood.family.predictors > 1:
            raise ValueError(
                f"({term.label}) has correlated effects, which a model with several linear "
                "predictors cannot take. Write || for uncorrelated ones."
            )
        first = start - likelihood.rows.intercept
        covariates = covariates_of(term, encoding, likelihood, columns, first)
        positions = np.arange(start, start + term.width)
        terms.append(_group_term(term, positions, stated, likelihood.unit, covariates))
        start += term.width
    return terms


class NewLevel(NamedTuple):
    """The prior mean and covariance of the effects of a level that a fit did not see.

    ``fitted_root`` is for a prior that must be divided out of a posterior again. Where a slope's
    covariate is far from zero, the covariance has too few digits for that.
    """

    mean: Array
    covariance: Array
    fitted_root: Array | None = None

    @property
    def root(self) -> Array:
        """R, with R Rᵀ equal to the covariance."""
        return np.linalg.cholesky(self.covariance) if self.fitted_root is None else self.fitted_root


def draws_by_name(hyper: Hyper) -> dict[str, Array]:
    """Each hyperparameter's equally weighted draws."""
    return dict(zip(hyper.names, hyper._draws._points, strict=True))


def is_learned(term: GroupTerm, draws: Mapping[str, object]) -> bool:
    """Whether the term's sds are among these hyperparameters."""
    return draws.keys() >= set(sd_names(term))


def learned_covariance(term: GroupTerm, draws: Mapping[str, Array]) -> Array:
    """That of a level's effects, averaged over the hyperparameters' draws."""
    sds = np.array([draws[name] for name in sd_names(term)])
    covariance = np.diag(np.vecdot(sds, sds) / sds.shape[1])
    for name, i, j in zip(correlation_names(term), *pairs_of(len(sds)), strict=False):
        product = np.mean(sds[i] * sds[j] * draws[name])
        covariance[i, j] = covariance[j, i] = _MOST_CORRELATED * product
    return covariance


def new_levels(groups: Sequence[GroupTerm], prior: Normal, hyper: Hyper) -> tuple[NewLevel, ...]:
    """For each term, averaged over the hyperparameters; ``prior`` is the one that a fit used."""
    draws = draws_by_name(hyper)
    blocks = {int(positions[0]): precision for positions, precision in prior._blocks}
    found = []
    for term, block in group_blocks(groups, len(prior.sd)):
        if is_learned(term, draws):
            covariance = learned_covariance(term, draws)
        elif (stated := blocks.get(int(block[0, 0]))) and isinstance(stated, Repeated):
            covariance = stated.root @ stated.root.T
        else:
            covariance = np.diag(np.square(prior.sd[block]).mean(0))
        found.append(NewLevel(prior.mean[block].mean(0), covariance))
    return tuple(found)


def with_new_levels(
    q: Gaussian,
    earlier: Sequence[GroupTerm],
    groups: Sequence[GroupTerm],
    unseen: Sequence[NewLevel],
    centring: Centring,
    predictors: int,
) -> GaussianPrior:
    """An earlier posterior as a prior, beside that of the levels that ``groups`` has added."""
    p = q.dim // predictors + sum(a.width - b.width for a, b in zip(groups, earlier, strict=True))
    mean = np.zeros((predictors, p))
    old = np.ones(p, bool)
    parts = []
    firsts = p * np.arange(predictors)[:, None]
    for (_, block), before, level in zip(group_blocks(groups, p), earlier, unseen, strict=True):
        if len(new := block[len(before.levels) :]):
            old[new] = False
            mean[:, new] = level.mean
            precision: Precision = Repeated(level.root, len(new))
            if predictors > 1:
                precision = Exchangeable(np.sqrt(precision.variances()), predictors)
            parts.append(((firsts + new.ravel()).ravel(), precision))
    if not parts:
        return GaussianPrior.from_gaussian(q, centring)
    centre = None if centring.centre is None else centring.centre[old[centring.intercept_count :]]
    known = GaussianPrior.from_gaussian(q, Centring(centre, None, centring.intercept_count))
    mean[:, old] = known.mean.reshape(predictors, -1)
    parts.append(((firsts + np.flatnonzero(old)).ravel(), known.precision))
    return GaussianPrior(mean.ravel(), BlockDiagonal(*zip(*parts, strict=True)))
