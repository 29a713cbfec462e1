"""Group effects: their blocks of coefficients, their priors, and the prior of a new level."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.statistics import product_statistics
from fastapprox.gaussian.block_diagonal import BlockDiagonal, Repeated
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.priors.correlated import Correlated
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.level_covariance import pairs_of
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import Flat, GroupPrior, Normal
from fastapprox.priors.terms import PriorTerm, Uncorrelated
from fastapprox.tabular.groups import INTERCEPT, GroupTerm

_MOST_CORRELATED = 1 - 1e-13  # so that a covariance has a Cholesky factor


def sd_names(term: GroupTerm) -> list[str]:
    """Among the hyperparameters, one for each effect."""
    return [f"sd({component})" for component in term.components]


def correlation_names(term: GroupTerm) -> list[str]:
    """Among the hyperparameters, in the order of `numpy.tril_indices`."""
    pairs = zip(*pairs_of(len(term.effects)), strict=True)
    names = [f"cor({term.effects[j]},{term.effects[i]}|{term.name})" for i, j in pairs]
    return names if term.correlated else []


def _covariates(term: GroupTerm, block: Array, likelihood: Likelihood) -> tuple[Array, Array]:
    """The mean and the scale of what each effect multiplies."""
    if term.effects == (INTERCEPT,):
        return np.zeros(1), np.ones(1)
    rows = likelihood.rows
    picks = np.zeros((rows.d, block.shape[1]))
    picks[block - rows.intercept, np.arange(block.shape[1])] = 1
    columns = product_statistics(rows, likelihood.data.weight, picks)  # levels are never centred
    return np.where(columns.high > columns.low, columns.mean, 0), columns.scale


def _centring_basis(term: GroupTerm, means: Array) -> Array:
    """From centred covariates' effects to the user's, if the term has an intercept."""
    return np.eye(len(means)) - np.outer(np.equal(term.effects, INTERCEPT), means)


def _scales(
    term: GroupTerm, stated: GroupPrior | Flat, unit: float, steps: Array, sizes: Array
) -> tuple[Scale, ...]:
    """The sds of a term's effects, whose covariates have these typical steps and sizes."""
    means: list[float | None] = [None] * len(steps)
    if isinstance(stated, GroupPrior):
        means = [stated.scale * (unit / step if stated.autoscale else 1) for step in steps.tolist()]
    return tuple(map(Scale.around, sd_names(term), (unit / sizes).tolist(), means))


def group_terms(
    groups: Sequence[GroupTerm], stated: GroupPrior | Flat, likelihood: Likelihood
) -> Iterator[PriorTerm]:
    """The prior of each term's effects."""
    unit = likelihood.unit
    for term, block in group_blocks(groups, likelihood.rows.p):
        positions = block.ravel()
        means, steps = _covariates(term, block, likelihood)
        if not term.correlated:
            scales = _scales(term, stated, unit, steps, np.hypot(means, steps))
            yield Uncorrelated(positions, scales, np.tile(np.arange(len(scales)), len(block)))
        elif likelihood.family.predictors > 1:
            raise ValueError(
                f"({term.label}) has correlated effects, which a model with several linear "
                "predictors cannot take. Write || for uncorrelated ones."
            )
        elif isinstance(stated, Flat):
            names = sd_names(term) + correlation_names(term)
            yield Correlated.flat(positions, names, unit * _centring_basis(term, means) / steps)
        else:
            # Where a covariate is far from zero, a level's intercept is nearly a multiple of its
            # slope. A prior that takes the two for unrelated would then shrink the slopes to zero.
            centred = stated.autoscale and INTERCEPT in term.effects
            basis = _centring_basis(term, means) if centred else np.eye(len(means))
            scales = _scales(
                term, stated, unit, steps, steps if centred else np.hypot(means, steps)
            )
            yield Correlated.with_lkj(positions, scales, correlation_names(term), stated.lkj, basis)


class NewLevel(NamedTuple):
    """The prior mean and covariance of the effects of a level that a fit did not see."""

    mean: Array
    covariance: Array


def draws_by_name(hyper: Hyper) -> dict[str, Array]:
    """Each hyperparameter's equally weighted draws."""
    return dict(zip(hyper.names, hyper._draws._points, strict=True))


def is_learned(term: GroupTerm, draws: Mapping[str, Array]) -> bool:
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
    mean, old, parts = np.zeros((predictors, p)), np.ones(p, bool), []
    firsts = p * np.arange(predictors)[:, None]
    for (_, block), before, level in zip(group_blocks(groups, p), earlier, unseen, strict=True):
        if len(new := block[len(before.levels) :]):
            old[new], mean[:, new] = False, level.mean
            precision: Precision = Repeated(np.linalg.cholesky(level.covariance), len(new))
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
