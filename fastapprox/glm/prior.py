"""From a prior as the user states it to a Gaussian on a regression's centred coefficients."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastapprox._arguments import is_missing
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import Exchangeable
from fastapprox.gaussian.form import LOG_2PI, Precision
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.recentred import Recentred
from fastapprox.priors.stated import Flat, LearnedNormal, Normal


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian in a regression's coordinates, flat where an sd is infinite.

    Attributes
    ----------
    mean : ndarray of shape (dim,)
    precision : Precision
    sd : ndarray of shape (p,) or None
        One linear predictor's sds, if its coefficients are independent.
    source : Gaussian or None
        Otherwise, the Gaussian in its own coordinates.
    """

    mean: Array
    precision: Precision
    sd: Array | None = None
    source: Gaussian | None = None

    @classmethod
    def independent(cls, mean: Array, sd: Array) -> "Prior":
        """With the same ``sd`` for each linear predictor that ``mean`` covers."""
        predictors = len(mean) // len(sd)
        return cls(mean, Diagonal(sd) if predictors == 1 else Exchangeable(sd, predictors), sd)

    @classmethod
    def from_gaussian(cls, q: Gaussian, centring: Centring) -> "Prior":
        """A Gaussian as seen from ``centring``. Nothing else of a posterior is kept."""
        between, source = (
            centring.seen_from(q._centring),
            Gaussian._of(q._theta, q._form, q._centring),
        )
        precision = q._form if between.centre is None else Recentred(q._form, between)
        return cls(between.from_user(q._theta), precision, None, source)

    @cached_property
    def flat(self) -> Array:
        """Marks the coefficients that have no prior."""
        if self.sd is None:
            return np.zeros(len(self.mean), bool)
        return np.tile(self.sd == np.inf, len(self.mean) // len(self.sd))

    @cached_property
    def constant(self) -> float:
        """Minus the log density at the mean."""
        proper = len(self.mean) - np.count_nonzero(self.flat)
        return float(proper * LOG_2PI - self.precision.log_det) / 2


@dataclass(frozen=True, eq=False)
class Learning:
    """Which slopes' sds a fit is to learn.

    Attributes
    ----------
    groups : ndarray of shape (d,)
        Each column's group, or -1 if its sd is fixed.
    labels : tuple
        The groups' labels.
    units : ndarray of shape (d,)
        A column's sd is its group's times this.
    neutral : ndarray
        For each group, the sd at which it spreads the linear predictor by 1.
    """

    groups: Array
    labels: tuple[Hashable, ...]
    units: Array
    neutral: Array

    def total(self, values: Array) -> Array:
        """Per-column values summed by group."""
        return np.bincount(self.groups + 1, values, len(self.labels) + 1)[1:]

    def apply(self, prior: Prior, sds: Array) -> Prior:
        """The prior with these sds for the groups."""
        assert prior.sd is not None
        sd, learned = prior.sd.copy(), np.flatnonzero(self.groups >= 0)
        sd[len(sd) - len(self.groups) + learned] = sds[self.groups[learned]] * self.units[learned]
        return Prior.independent(prior.mean, sd)


def as_used(prior: Prior, d: int) -> object:
    """The slopes' prior, as a user would state it."""
    if prior.sd is None:
        return prior.source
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


def _labels(prior: Any, random: Sequence[str | None] | None, d: int, fixed: int) -> list[Any]:
    """The group of each column whose sd is learned; None for the others."""
    labels: list[Any] = [None] * fixed
    if isinstance(prior, LearnedNormal):
        labels = ["slopes"] * fixed if prior.groups is None else list(prior.groups)
        if len(labels) not in (d, fixed):
            raise ValueError(
                f"groups has {len(labels)} labels, but X has {fixed} columns. Give one label a "
                "column, and none for the intercept."
            )
    return [*labels, *(random or ())[len(labels) :]]


def _learning(labels: list[Any], units: Array, typical: Array) -> Learning | None:
    found = tuple(label for label in dict.fromkeys(labels) if not is_missing(label))
    if not found:
        return None
    codes = {label: code for code, label in enumerate(found)}
    groups = np.array([codes.get(label, -1) for label in labels])
    learning = Learning(groups, found, units, np.ones(len(found)))
    spread = learning.total((units * typical) ** 2)
    return replace(learning, neutral=np.where(spread > 0, spread, 1.0) ** -0.5)


def _intercept(intercept_prior: Any, prior: Any) -> tuple[float, float]:
    if intercept_prior is None:
        return 0.0, np.inf if isinstance(prior, Flat) else 10.0
    if isinstance(intercept_prior, Flat):
        return 0.0, np.inf
    if not isinstance(intercept_prior, Normal):
        raise TypeError(f"intercept_prior must be fa.Normal or fa.Flat(), not {intercept_prior!r}.")
    if np.size(intercept_prior.mean) != 1 or np.size(intercept_prior.sd) != 1:
        raise ValueError("intercept_prior must have a single mean and sd.")
    return np.ravel(intercept_prior.mean)[0], np.ravel(intercept_prior.sd)[0]


def independent_prior(
    prior: Any,
    intercept_prior: Any,
    intercept: bool,
    columns: ColumnStatistics,
    random: Sequence[str | None] | None,
    caps: tuple[float, float],
    predictors: int,
) -> tuple[Prior, Learning | None]:
    """Any prior but a Gaussian. ``caps`` bound the default sd of a slope and of the predictor."""
    if not (prior is None or isinstance(prior, Normal | Flat | LearnedNormal)):
        hint = " Add the parentheses." if isinstance(prior, type) else ""
        raise TypeError(
            "prior must be None, fa.Normal, fa.Flat, fa.LearnedNormal or a Gaussian, not "
            f"{prior!r:.80}.{hint}"
        )
    d = len(columns.mean)
    fixed = d if random is None else random.count(None)
    units = 1 / columns.scale if getattr(prior, "autoscale", prior is None) else np.ones(d)
    mean, sd = np.zeros(d), np.full(d, np.inf)
    if isinstance(prior, Normal):
        mean = _per_column(prior.mean, "mean", d, fixed, 0.0) * units
        sd = _per_column(prior.sd, "sd", d, fixed, 1.0) * units
    elif not isinstance(prior, Flat):
        spread = float(np.linalg.norm((columns.sd / columns.scale)[:fixed]))
        sd = min(caps[0], caps[1] / max(spread, 1e-300)) / columns.scale
    learning = None
    # A Normal with an sd for every column, as a fit reports it, leaves nothing to learn.
    if isinstance(prior, LearnedNormal) or (random and np.shape(getattr(prior, "sd", 0)) != (d,)):
        mean[fixed:], units[fixed:] = 0, 1
        typical = columns.sd if intercept else np.hypot(columns.sd, columns.mean)
        learning = _learning(_labels(prior, random, d, fixed), units, typical)
    if intercept:
        first = _intercept(intercept_prior, prior)
        mean, sd = np.concatenate([first[:1], mean]), np.concatenate([first[1:], sd])
    whole = Prior.independent(mean if predictors == 1 else np.tile(mean, predictors), sd)
    return (
        (whole, None) if learning is None else (learning.apply(whole, learning.neutral), learning)
    )
