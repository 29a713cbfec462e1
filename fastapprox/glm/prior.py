"""From priors as the user states them to terms on a regression's centred coefficients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import is_missing
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.family import Family
from fastapprox.glm.groups import group_terms
from fastapprox.glm.likelihood import Likelihood
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.stated import Flat, GroupPrior, LearnedNormal, Normal
from fastapprox.priors.terms import Fixed, PriorTerm, SharedScales
from fastapprox.tabular.groups import GroupTerm

AnyPrior = Normal | Flat | LearnedNormal | Gaussian | None


class Stated(NamedTuple):
    """A model's arguments ``prior``, ``intercept_prior`` and ``group_prior``."""

    slopes: Any
    intercept: Any
    groups: Any

    def check(self, intercept: bool, grouped: bool) -> None:
        """Raise for a prior of the wrong kind, or one that has nothing to apply to."""
        for name, value, kinds, listed in (
            (
                "prior",
                self.slopes,
                AnyPrior,
                "None, fa.Normal, fa.Flat, fa.LearnedNormal or a Gaussian",
            ),
            ("intercept_prior", self.intercept, Normal | Flat | None, "fa.Normal or fa.Flat()"),
            ("group_prior", self.groups, GroupPrior | Flat | None, "fa.GroupPrior or fa.Flat()"),
        ):
            if not isinstance(value, kinds):
                hint = " Add the parentheses." if isinstance(value, type) else ""
                raise TypeError(f"{name} must be {listed}, not {value!r:.80}.{hint}")
        whole = isinstance(self.slopes, Gaussian)
        for name, value, present, part, absent in (
            ("intercept_prior", self.intercept, intercept, "intercept", "there is none"),
            ("group_prior", self.groups, grouped, "levels", "there is no term such as (1 | g)"),
        ):
            if value is not None and (whole or not present):
                reason = f"a Gaussian prior covers the {part}" if present else absent
                raise ValueError(f"{name} has nothing to apply to: {reason}. Leave it out.")


def as_used(prior: GaussianPrior, d: int) -> object:
    """The slopes' prior, as a user would state it; None if it is an earlier posterior."""
    if prior.sd is None:
        return None
    slopes = slice(len(prior.sd) - d, len(prior.sd))
    if d and np.isinf(prior.sd[slopes]).all():
        return Flat()
    return Normal._unchecked(prior.mean[slopes], prior.sd[slopes])


def _per_column(value: Any, name: str, d: int, fixed: int, fill: float) -> Array:
    if np.ndim(value) and len(value) not in (d, fixed):
        raise ValueError(
            f"prior has {len(value)} values of {name}, but X has {fixed} columns. Give a scalar, "
            "or one value a column; the intercept has intercept_prior."
        )
    if not np.ndim(value):
        return np.full(d, value)
    return np.concatenate([value, np.full(d - len(value), fill)])


def _intercept(stated: Stated) -> tuple[float, float]:
    prior = stated.intercept
    if prior is None and not isinstance(stated.slopes, Flat):
        return 0.0, 10.0
    if not isinstance(prior, Normal):
        return 0.0, np.inf
    if np.size(prior.mean) != 1 or np.size(prior.sd) != 1:
        raise ValueError("intercept_prior must have a single mean and sd.")
    return np.ravel(prior.mean)[0], np.ravel(prior.sd)[0]


def _slopes(
    prior: Any, columns: ColumnStatistics, fixed: int, family: Family
) -> tuple[Array, Array]:
    """Each column's prior mean and sd, where those are known."""
    d = len(columns.mean)
    if isinstance(prior, Normal):
        units = 1 / columns.scale if prior.autoscale else 1.0
        mean = _per_column(prior.mean, "mean", d, fixed, 0.0)
        return mean * units, _per_column(prior.sd, "sd", d, fixed, 1.0) * units
    if isinstance(prior, Flat):
        return np.zeros(d), np.full(d, np.inf)
    scale, (slope_cap, predictor_cap) = columns.scale, family.prior_caps
    spread = float(np.linalg.norm((columns.sd / scale)[:fixed]))
    return np.zeros(d), min(slope_cap, predictor_cap / max(spread, 1e-300)) / scale


def _learned(
    prior: LearnedNormal, columns: ColumnStatistics, fixed: int, intercept: bool
) -> SharedScales:
    """The term for the columns that have a label."""
    labels = ("slopes",) * fixed if prior.groups is None else prior.groups
    if len(labels) not in (len(columns.mean), fixed):
        raise ValueError(
            f"groups has {len(labels)} labels, but X has {fixed} columns. Give one label a "
            "column, and none for the intercept."
        )
    found = [label for label in dict.fromkeys(labels) if not is_missing(label)]
    numbers = {label: number for number, label in enumerate(found)}
    codes = np.array([numbers.get(label, -1) for label in labels], np.intp)
    own = np.flatnonzero(codes >= 0)
    units = np.where(own < fixed, 1 / columns.scale[own], 1.0) if prior.autoscale else 1.0
    sizes = (columns.sd if intercept else np.hypot(columns.sd, columns.mean))[own] * units
    # At its typical sd, a group spreads the linear predictor by 1.
    spreads = np.sqrt(np.bincount(codes[own], sizes**2, len(found))).tolist()
    scales = (
        Scale.around(f"sd({label})", 1 / (spread or 1), None, empirical=True)
        for label, spread in zip(found, spreads, strict=True)
    )
    return SharedScales(own + intercept, tuple(scales), codes[own], units)


def prior_terms(
    stated: Stated, likelihood: Likelihood, columns: ColumnStatistics, groups: Sequence[GroupTerm]
) -> Prior:
    """Any prior but an earlier posterior."""
    prior, rows = stated.slopes, likelihood.rows
    fixed = rows.d - sum(term.width for term in groups)
    mean, sd = _slopes(prior, columns, fixed, likelihood.family)
    if rows.intercept:
        first = _intercept(stated)
        mean, sd = np.concatenate([first[:1], mean]), np.concatenate([first[1:], sd])
    terms: list[PriorTerm] = []
    if isinstance(prior, LearnedNormal):
        terms.append(_learned(prior, columns, fixed, rows.intercept))
    # An sd or a label for every column, as a fit reports them, leaves the group terms nothing.
    given = np.shape(getattr(prior, "sd", 0))[:1] or (len(getattr(prior, "groups", None) or ()),)
    if groups and (given != (rows.d,) or (stated.groups and not terms)):
        default = prior if isinstance(prior, Flat) else GroupPrior(autoscale=True)
        terms += group_terms(groups, stated.groups or default, likelihood)

    rest, edge = np.ones(rows.p, bool), fixed + rows.intercept
    for term in terms:
        rest[term.positions] = False
    known = [np.flatnonzero(rest[:edge]), edge + np.flatnonzero(rest[edge:])][
        : 1 + rest[edge:].any()
    ]
    return Prior(
        (*(Fixed(at, mean[at], sd[at]) for at in known), *terms), likelihood.family.predictors
    )
