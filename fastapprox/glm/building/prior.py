"""From priors as the user states them to terms on a regression's centred coefficients."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import is_missing
from fastapprox._types import Array
from fastapprox.design.blocks import NO_PLACES, as_index
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.default_prior.intercept import default_intercept
from fastapprox.glm.building.default_prior.slopes import default_prior
from fastapprox.glm.building.entries import ON_BLOCK, Entry, OnBlock, check_kind, entries_of
from fastapprox.glm.building.groups import group_terms
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.names import INTERCEPT, Names
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.shared import SharedScales
from fastapprox.priors.spike_slab import Spiked
from fastapprox.priors.stated import Flat, GroupPrior, LearnedNormal, Normal, SpikeSlab
from fastapprox.priors.terms import Fixed, PriorTerm
from fastapprox.tabular.encoding import TermEncoding

AnyPrior = OnBlock | Mapping[Any, OnBlock] | Gaussian | None
_ON_SLOPES = None | OnBlock | Gaussian | Mapping
_ON_SLOPES_LISTED = f"None, {ON_BLOCK}, a dictionary of those, or a Gaussian"
_ON_INTERCEPT = Normal | Flat | None
_ON_GROUPS = GroupPrior | Flat | None
_DEFAULT_ON_GROUPS = GroupPrior(autoscale=True)
_MOST_AVERAGED_ALONE = 4
_LEARNED_WIDTH = 2.5  # the mean of a learned sd's exponential prior, over its typical value


class Stated(NamedTuple):
    """A model's arguments ``prior``, ``intercept_prior`` and ``group_prior``."""

    slopes: Any
    intercept: Any
    groups: Any

    @property
    def default_intercept(self) -> bool:
        """Whether the intercept, if there is one, is left with the default prior."""
        if self.intercept is not None or isinstance(self.slopes, Flat | Gaussian):
            return False
        return not (isinstance(self.slopes, Mapping) and INTERCEPT in self.slopes)

    def check(self, intercept: bool, grouped: bool) -> None:
        """Raise for a prior of the wrong kind, or one that has nothing to apply to."""
        check_kind("prior", self.slopes, _ON_SLOPES, _ON_SLOPES_LISTED)
        if self.intercept is not None:
            check_kind("intercept_prior", self.intercept, _ON_INTERCEPT, "fa.Normal or fa.Flat()")
            self._check_applies("intercept_prior", intercept, "intercept", "there is none")
        if self.groups is not None:
            check_kind("group_prior", self.groups, _ON_GROUPS, "fa.GroupPrior or fa.Flat()")
            absent = "there is no term such as (1 | g)"
            self._check_applies("group_prior", grouped, "levels", absent)

    def _check_applies(self, argument: str, present: bool, part: str, absent: str) -> None:
        if present and not isinstance(self.slopes, Gaussian):
            return
        reason = f"a Gaussian prior covers the {part}" if present else absent
        raise ValueError(f"{argument} has nothing to apply to: {reason}. Leave it out.")


def as_used(prior: GaussianPrior, d: int) -> object:
    """The prior of the last ``d`` coefficients, which a model takes back as its ``prior``.

    None if it is an earlier posterior.
    """
    if prior.sd is None:
        return None
    leading = len(prior.sd) - d
    sd = prior.sd[leading:]
    if d and not np.count_nonzero(sd < np.inf):
        return Flat()
    blocks = tuple((positions - leading, block) for positions, block in prior.blocks)
    return Normal._unchecked(prior.mean[leading : leading + d], sd, blocks=blocks)


def with_spikes(used: Any, spiked: Spiked, leading: int) -> SpikeSlab:
    """The slopes' prior as used, from the Gaussian that has its means and sds."""
    at = spiked.positions - leading
    sd = used.sd.copy()
    sd[at] = spiked.slab
    probability = np.ones(len(sd))
    probability[at] = spiked.probability
    return SpikeSlab._unchecked(used.mean, sd, probability, used._blocks)


def _intercept(stated: Stated, likelihood: Likelihood) -> tuple[float, float]:
    """The mean and sd that it has, or would have if there were one."""
    prior = stated.intercept
    if isinstance(stated.slopes, Mapping) and INTERCEPT in stated.slopes:
        if not likelihood.rows.intercept:
            raise ValueError("prior names the intercept, but there is none. Leave it out.")
        if prior is not None:
            raise ValueError(
                "prior names the intercept, but intercept_prior is given too. Leave it out."
            )
        prior = stated.slopes[INTERCEPT]
        check_kind(f"prior[{INTERCEPT!r}]", prior, Normal | Flat, "fa.Normal or fa.Flat()")
    if prior is None and not isinstance(stated.slopes, Flat):
        return default_intercept(likelihood)
    if not isinstance(prior, Normal):
        return 0.0, np.inf
    if np.size(prior.mean) != 1 or np.size(prior.sd) != 1:
        raise ValueError("intercept_prior must have a single mean and sd.")
    return np.ravel(prior.mean)[0], np.ravel(prior.sd)[0]


def _probabilities(entry: Entry, family: Family) -> Array | float:
    """The prior probability that a slope under a `SpikeSlab` is not zero."""
    prior = entry.prior
    count = len(entry.columns)
    if family.predictors > 1:
        raise ValueError(
            f"fa.SpikeSlab needs fa.ep, which does not serve {family.name}. Use fa.LearnedNormal, "
            "or fa.Logistic for each class."
        )
    if prior._probability is not None:
        return prior._probability[:count]
    if prior.expected > count:
        raise ValueError(
            f"{entry.argument} expects {prior.expected:g} slopes that are not zero, but has only "
            f"{count:,} columns. Lower expected, or give several names one prior by a tuple key."
        )
    return prior.expected / count


def _learned(
    entry: Entry,
    names: Sequence[str],
    columns: ColumnStatistics,
    fixed: int,
    likelihood: Likelihood,
) -> list[SharedScales]:
    """The terms for the columns that have a label.

    A label's sd has a prior and is averaged over, as a group sd is. But many labels of one column
    each ask for relevance determination, where an sd of zero is meant to prune a column.
    """
    intercept = likelihood.rows.intercept
    if entry.prior.groups is not None:
        labels = entry.values("groups", names)
    else:
        label = f"{entry.key[0]},..." if isinstance(entry.key, tuple) else entry.key or "slopes"
        labels = (label,) * len(entry.columns)
    distinct = [label for label in dict.fromkeys(labels) if not is_missing(label)]
    numbers = {label: number for number, label in enumerate(distinct)}
    codes = np.array([numbers.get(label, -1) for label in labels], np.intp)
    own = entry.columns[codes >= 0]
    codes = codes[codes >= 0]

    units = np.where(entry.prior.autoscale & (own < fixed), 1 / columns.scale[own], 1.0)
    sizes = (columns.sd if intercept else np.hypot(columns.sd, columns.mean))[own] * units
    # At its typical sd, a label's columns spread the linear predictor by its unit.
    spreads = np.sqrt(np.bincount(codes, sizes**2, len(distinct)))
    typical = (likelihood.unit / np.where(spreads > 0, spreads, 1)).tolist()
    pruned = np.bincount(codes, minlength=len(distinct)) == 1
    pruned &= pruned.sum() > _MOST_AVERAGED_ALONE
    scales = [
        Scale.around(f"sd({label})", sd, None if point else _LEARNED_WIDTH * sd, empirical=point)
        for label, sd, point in zip(distinct, typical, pruned.tolist(), strict=True)
    ]

    # Each averaged sd has a term of its own, and a run of the others shares one.
    terms = []
    firsts = np.flatnonzero(~(pruned & np.append(False, pruned[:-1])))
    for first, last in pairwise([*firsts.tolist(), len(distinct)]):
        at = (first <= codes) & (codes < last)
        own_scales = tuple(scales[first:last])
        terms.append(SharedScales(own[at] + intercept, own_scales, codes[at] - first, units[at]))
    return terms


class _Assembly:
    """One linear predictor's prior, as it is filled in.

    Attributes
    ----------
    first, stop, size : int
        Where X's columns begin, where its fixed effects end, and where all end.
    terms, groups : list of PriorTerm
        Those that are not `Fixed`: of the entries and the default prior, and of group terms.
    mean, sd : ndarray
        Of the coefficients that end up in none of those terms. An sd is zero until it is given.
    stated, autoscaled : list of ndarray
        The positions that have a prior of the user's; and those whose prior, stated or default,
        takes its column's scale.
    named : list of ndarray
        The positions of the group effects that an entry covers.
    defaults : ndarray
        The positions of the fixed slopes whose prior is left to the library.
    inclusion : ndarray or None
        Each coefficient's probability of not being zero, if any may be.
    provisional, given_effects, learning
        As in `Prior`.
    """

    def __init__(self, likelihood: Likelihood, columns: ColumnStatistics, levels: int) -> None:
        self.likelihood = likelihood
        self.columns = columns
        self.first = int(likelihood.rows.intercept)
        self.size = likelihood.rows.p
        self.stop = self.size - levels
        self.terms: list[PriorTerm] = []
        self.groups: list[PriorTerm] = []
        self.mean = np.zeros(self.size)
        self.sd = np.zeros(self.size)
        self.stated: list[Array] = []
        self.autoscaled: list[Array] = []
        self.named: list[Array] = []
        self.defaults = NO_PLACES
        self.inclusion: Array | None = None
        self.provisional = False
        self.given_effects: tuple[Array, ...] = ()
        self.learning = 0.0

    def add_stated(self, entry: Entry, names: Sequence[str]) -> None:
        """Give the entry's columns its prior."""
        prior = entry.prior
        at = entry.columns + self.first
        if len(entry.effects):
            self.named.append(entry.effects + self.first)
        if isinstance(prior, LearnedNormal):
            terms = _learned(entry, names, self.columns, self.stop - self.first, self.likelihood)
            self.terms += terms
            # Columns without a label keep the default.
            at = np.concatenate([at[:0], *(term.positions for term in terms)])
        elif isinstance(prior, Flat):
            self.sd[at] = np.inf
        else:
            self._add_normal(entry, at, names)
        if isinstance(prior, SpikeSlab):
            if self.inclusion is None:
                self.inclusion = np.ones(self.size)
            self.inclusion[at] = _probabilities(entry, self.likelihood.family)
        self.stated.append(at)
        if not isinstance(prior, Flat) and prior.autoscale:
            self.autoscaled.append(np.sort(at[at < self.stop]))

    def _add_normal(self, entry: Entry, at: Array, names: Sequence[str]) -> None:
        self.mean[at] = entry.values("mean", names)
        self.sd[at] = entry.values("sd", names)
        if entry.prior.autoscale:
            units = self.likelihood.unit / self.columns.scale[entry.columns]
            self.mean[at] *= units
            self.sd[at] *= units
        for places, block in entry.prior._blocks:
            if places[-1] < len(at):  # or else group_prior takes the place of these
                self.terms.append(FixedCorrelated(at[places], self.mean[at[places]], block))

    def add_spikes(self) -> None:
        """One term serves all the slopes that may be zero."""
        if self.inclusion is not None and len(at := (self.inclusion < 1).nonzero()[0]):
            self.terms.append(Spiked(at, self.inclusion[at], self.sd[at]))

    def add_default(self, design: Design) -> None:
        """Give the default prior to the columns that have no other."""
        first = self.first
        self.defaults = self._outside(self.stated, first, self.stop)
        chosen = self.defaults - first
        inclusion = None if self.inclusion is None else self.inclusion[first : self.stop]
        default = default_prior(design, self.likelihood, self.columns, chosen, inclusion)
        sd = self.sd[first:]
        sd[:] = np.where(sd == 0, default.sd, sd) if self.stated else default.sd
        self.provisional = default.provisional
        self.learning = default.learning
        if default.tied:
            self.terms.append(default.tied)
        if default.rest:
            self.terms.append(default.rest)
        if default.own_scale is None:
            self.autoscaled.append(self.defaults)
        else:
            self.autoscaled.append(self.defaults[default.own_scale[as_index(chosen)]])

    def add_groups(self, encoding: TermEncoding, stated: GroupPrior | Flat) -> None:
        """Give this prior to the group terms that no entry covers."""
        terms = group_terms(encoding, stated, self.likelihood, self.columns, self.stop)
        for group, term in zip(encoding.random, terms, strict=True):
            left = group.width
            if self.named:
                left = len(self._outside(self.named, term.positions[0], term.positions[-1] + 1))
            if left == group.width:
                self.groups.append(term)
            elif left:
                raise ValueError(
                    f"prior names only some effects of ({group.label}), which share one prior. "
                    f"Name {group.name!r}, or use group_prior."
                )
            else:
                self.given_effects += tuple(term.positions.reshape(-1, len(group.effects)).T)

    def prior(self) -> Prior:
        """Its first term holds the fixed effects that are independent, with known sds."""
        covered = [term.positions for term in self.terms]
        known = [self._fixed(self._outside(covered, 0, self.stop))]
        if self.named:
            uncovered = self._outside(covered, self.stop, self.size)
            if len(levels := np.intersect1d(np.concatenate(self.named), uncovered)):
                known.append(self._fixed(levels))
        autoscaled = self.autoscaled[0] if self.autoscaled else NO_PLACES
        if len(self.autoscaled) > 1:
            autoscaled = np.sort(np.concatenate(self.autoscaled))
        predictors = self.likelihood.family.predictors
        terms = (*known, *self.terms, *self.groups)
        return Prior(
            terms,
            predictors,
            self.defaults,
            autoscaled,
            self.provisional,
            self.given_effects,
            self.learning,
        )

    def _fixed(self, positions: Array) -> Fixed:
        at = as_index(positions)
        return Fixed(positions, self.mean[at], self.sd[at])

    def _outside(self, parts: Sequence[Array], start: int, stop: int) -> Array:
        """The positions from ``start`` to ``stop`` that are in none of the parts."""
        if not parts:
            return np.arange(start, stop)
        kept = np.zeros(self.size, bool)
        kept[start:stop] = True
        for part in parts:
            kept[part] = False
        return kept.nonzero()[0]


def prior_terms(
    stated: Stated, likelihood: Likelihood, columns: ColumnStatistics, design: Design, levels: int
) -> Prior:
    """Any prior but an earlier posterior. The last ``levels`` columns are group effects."""
    slopes = stated.slopes
    width = likelihood.rows.d
    assembly = _Assembly(likelihood, columns, levels)
    if slopes is not None:
        names = Names(design.names, width, False)
        for entry in entries_of(slopes, stated.groups, names, design.encoding, width - levels):
            assembly.add_stated(entry, names)
        assembly.add_spikes()
    mean, sd = _intercept(stated, likelihood)
    if likelihood.rows.intercept:
        assembly.mean[0] = mean
        assembly.sd[0] = sd
    if not isinstance(slopes, (Normal, Flat)):  # which leave no column to the default
        assembly.add_default(design)
    if levels:
        assert isinstance(design.encoding, TermEncoding)
        default = slopes if isinstance(slopes, Flat) else _DEFAULT_ON_GROUPS
        assembly.add_groups(design.encoding, stated.groups or default)
    return assembly.prior()
