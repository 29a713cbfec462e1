"""From priors as the user states them to terms on a regression's centred coefficients."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import is_missing, listing
from fastapprox._types import Array
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.groups import group_terms
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.named_blocks import NamedBlocks, group_blocks
from fastapprox.inference.names import INTERCEPT, Names
from fastapprox.priors.hyperparameters import Scale
from fastapprox.priors.prior import GaussianPrior, Prior
from fastapprox.priors.spike_slab import Spiked
from fastapprox.priors.stated import Flat, GroupPrior, LearnedNormal, Normal, SpikeSlab
from fastapprox.priors.terms import Fixed, PriorTerm, SharedScales
from fastapprox.tabular.groups import GroupTerm

OnBlock = Normal | Flat | LearnedNormal | SpikeSlab
AnyPrior = OnBlock | Mapping[Any, OnBlock] | Gaussian | None
_ON_BLOCK = "fa.Normal, fa.Flat, fa.LearnedNormal, fa.SpikeSlab"


def _check_kind(name: str, value: Any, kinds: Any, listed: str) -> None:
    if not isinstance(value, kinds):
        hint = " Add the parentheses." if isinstance(value, type) else ""
        raise TypeError(f"{name} must be {listed}, not {value!r:.80}.{hint}")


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
                OnBlock | Mapping | Gaussian | None,
                f"None, {_ON_BLOCK}, a dictionary of those, or a Gaussian",
            ),
            ("intercept_prior", self.intercept, Normal | Flat | None, "fa.Normal or fa.Flat()"),
            ("group_prior", self.groups, GroupPrior | Flat | None, "fa.GroupPrior or fa.Flat()"),
        ):
            _check_kind(name, value, kinds, listed)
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


class _Entry(NamedTuple):
    """A stated prior, the columns of X that it applies to, and the key that named them, if any."""

    prior: Any
    columns: Array
    key: Any = None

    @property
    def argument(self) -> str:
        return "prior" if self.key is None else f"prior[{self.key!r:.60}]"

    def values(self, name: str, names: Sequence[str]) -> Any:
        """One of the prior's arguments: a scalar, or a value for each column."""
        value, count = getattr(self.prior, name), len(self.columns)
        if np.isscalar(value):
            return value
        # One for all of X's columns may or may not run on over the group effects.
        own = range(len(value)) if self.key is None else self.columns.tolist()
        value = self.prior._ordered(name, lambda: [names[j] for j in own])
        return value[:count] if len(value) >= count else np.pad(value, (0, count - len(value)))


def _check_lengths(entry: _Entry, *allowed: int) -> int:
    """The most values that any argument of the entry's prior has; 0 if they are scalars."""
    vectors = {name: getattr(entry.prior, name, None) for name in ("mean", "sd", "groups")}
    lengths = {k: len(v) for k, v in vectors.items() if v is not None and not np.isscalar(v)}
    for name, length in lengths.items():
        if length not in allowed:
            has = f"{entry.argument} has {length} values of {name}"
            has = f"groups has {length} labels" if name == "groups" else has
            raise ValueError(
                f"{has}, but {'X' if entry.key is None else 'that name'} has {allowed[0]} columns. "
                "Give one a column, or a single one for all; the intercept has intercept_prior."
            )
    return max(lengths.values(), default=0)


def _by_name(priors: Mapping[Any, Any], blocks: NamedBlocks, fixed: int) -> Iterator[_Entry]:
    """The entries of a dictionary, whose ``blocks`` are those of X's columns."""
    taken = np.zeros(len(blocks.names), bool)
    for key, prior in priors.items():
        wanted = key if isinstance(key, tuple) else (key,)
        if not wanted or not all(isinstance(name, str) for name in wanted):
            raise TypeError(
                f"prior's keys must be names or tuples of names, not {key!r:.60}. The columns of "
                'an array are named "x0", "x1" and so on.'
            )
        runs = [blocks.find(name, "prior") for name in wanted]
        # A factor that has group effects too, as in g + (0 + x | g), means its fixed ones.
        runs = [run[run < fixed] if run[0] < fixed else run for run in runs]
        entry = _Entry(prior, np.concatenate(runs), key)
        _check_kind(entry.argument, prior, OnBlock, f"one of {_ON_BLOCK}")
        _check_lengths(entry, len(entry.columns))
        for run in runs:
            if twice := [blocks.names[j] for j in run[taken[run]].tolist()]:
                raise ValueError(f"prior names {listing(twice)} twice. Give each one prior.")
            taken[run] = True
        yield entry


def _entries(stated: Stated, blocks: NamedBlocks, fixed: int) -> list[_Entry]:
    """What was stated of X's columns. Those of no entry keep their default."""
    prior, d = stated.slopes, len(blocks.names)
    if isinstance(prior, Mapping):
        return list(_by_name({k: v for k, v in prior.items() if k != INTERCEPT}, blocks, fixed))
    if prior is None:
        return []
    entry = _Entry(prior, np.arange(fixed))
    if _check_lengths(entry, fixed, d) <= fixed:
        return [entry]
    # An sd or a label for every column, as a fit reports them, leaves the group terms nothing.
    covers = isinstance(prior, LearnedNormal) or (np.size(prior.sd) == d and not stated.groups)
    return [entry._replace(columns=np.arange(d)) if covers else entry]


def _intercept(stated: Stated, likelihood: Likelihood) -> tuple[list[float], list[float]]:
    """Its mean and sd, if there is one."""
    prior, present = stated.intercept, likelihood.rows.intercept
    if isinstance(stated.slopes, Mapping) and INTERCEPT in stated.slopes:
        if prior is not None or not present:
            reason = "intercept_prior is given too" if present else "there is none"
            raise ValueError(f"prior names the intercept, but {reason}. Leave it out.")
        prior = stated.slopes[INTERCEPT]
        _check_kind(f"prior[{INTERCEPT!r}]", prior, Normal | Flat, "fa.Normal or fa.Flat()")
    if not present:
        return [], []
    if prior is None and not isinstance(stated.slopes, Flat):
        return [likelihood.location], [10.0 * likelihood.unit]
    if not isinstance(prior, Normal):
        return [0.0], [np.inf]
    if np.size(prior.mean) != 1 or np.size(prior.sd) != 1:
        raise ValueError("intercept_prior must have a single mean and sd.")
    return [np.ravel(prior.mean)[0]], [np.ravel(prior.sd)[0]]


def _default_sds(columns: ColumnStatistics, shares: Array, family: Family) -> Array:
    """``shares`` has each fixed effect's probability of being in the linear predictor."""
    (slope_cap, predictor_cap), scale = family.prior_caps, columns.scale
    spread = float(np.linalg.norm((columns.sd / scale)[: len(shares)] * np.sqrt(shares)))
    return min(slope_cap, predictor_cap / max(spread, 1e-300)) / scale


def _probabilities(entry: _Entry, family: Family) -> Array | float:
    """The prior probability that a slope under a `SpikeSlab` is not zero."""
    prior, count = entry.prior, len(entry.columns)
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


def with_spikes(used: Any, spiked: Spiked, leading: int) -> SpikeSlab:
    """The slopes' prior as used, from the Gaussian that has its means and sds."""
    sd, probability, at = used.sd.copy(), np.ones(len(used.sd)), spiked.positions - leading
    sd[at], probability[at] = spiked.slab, spiked.probability
    return SpikeSlab._unchecked(used.mean, sd, probability)


def _learned(
    entry: _Entry,
    names: Sequence[str],
    columns: ColumnStatistics,
    fixed: int,
    likelihood: Likelihood,
) -> SharedScales:
    """The term for the columns that have a label."""
    prior, key, intercept = entry.prior, entry.key, likelihood.rows.intercept
    if prior.groups is not None:
        labels = entry.values("groups", names)
    else:
        label = f"{key[0]},..." if isinstance(key, tuple) else key or "slopes"
        labels = (label,) * len(entry.columns)
    found = [label for label in dict.fromkeys(labels) if not is_missing(label)]
    numbers = {label: number for number, label in enumerate(found)}
    codes = np.array([numbers.get(label, -1) for label in labels], np.intp)
    own, codes = entry.columns[codes >= 0], codes[codes >= 0]
    units = np.where(own < fixed, 1 / columns.scale[own], 1.0) if prior.autoscale else 1.0
    sizes = (columns.sd if intercept else np.hypot(columns.sd, columns.mean))[own] * units
    # At its typical sd, a group spreads the linear predictor by its unit.
    spreads = np.sqrt(np.bincount(codes, sizes**2, len(found))).tolist()
    scales = (
        Scale.around(f"sd({label})", likelihood.unit / (spread or 1), None, empirical=True)
        for label, spread in zip(found, spreads, strict=True)
    )
    return SharedScales(own + intercept, tuple(scales), codes, units)


def _grouped(
    stated: Stated, groups: Sequence[GroupTerm], likelihood: Likelihood, named: Array
) -> Iterator[PriorTerm]:
    """The terms of the group effects, but for those whose positions are marked as ``named``."""
    if not groups:
        return
    default = stated.slopes if isinstance(stated.slopes, Flat) else GroupPrior(autoscale=True)
    terms = group_terms(groups, stated.groups or default, likelihood)
    for (group, block), term in zip(group_blocks(groups, len(named)), terms, strict=True):
        if not named[block].any():
            yield term
        elif not named[block].all():
            raise ValueError(
                f"prior names only some effects of ({group.label}), which share one prior. Name "
                f"{group.name!r}, or use group_prior."
            )


def prior_terms(
    stated: Stated, likelihood: Likelihood, columns: ColumnStatistics, design: Design
) -> Prior:
    """Any prior but an earlier posterior."""
    rows, family = likelihood.rows, likelihood.family
    groups, first = design.encoding.random if design.encoding else (), int(rows.intercept)
    fixed = rows.d - sum(term.width for term in groups)
    blocks = NamedBlocks(Names(design.names, rows.d, False), design.encoding)
    entries = _entries(stated, blocks, fixed)

    mean, sd = np.zeros((2, rows.p))
    mean[:first], sd[:first] = _intercept(stated, likelihood)
    probability = np.ones(rows.p)
    for entry in entries:
        if isinstance(entry.prior, SpikeSlab):
            probability[entry.columns + first] = _probabilities(entry, family)
    if not isinstance(stated.slopes, Normal | Flat):  # which leave no column to the default
        shares = probability[first:][:fixed]
        sd[first:] = likelihood.unit * _default_sds(columns, shares, family)
    terms: list[PriorTerm] = []
    named = np.zeros(rows.p, bool)
    default, autoscaled = np.ones((2, rows.p), bool)
    for entry in entries:
        prior, at = entry.prior, entry.columns + first
        named[at] = True
        if isinstance(prior, LearnedNormal):
            terms.append(_learned(entry, blocks.names, columns, fixed, likelihood))
            at = terms[-1].positions
        elif isinstance(prior, Flat):
            sd[at] = np.inf
        else:
            units = likelihood.unit / columns.scale[entry.columns] if prior.autoscale else 1.0
            mean[at] = np.multiply(entry.values("mean", blocks.names), units)
            sd[at] = np.multiply(entry.values("sd", blocks.names), units)
        default[at], autoscaled[at] = False, getattr(prior, "autoscale", False)
    if len(at := (probability < 1).nonzero()[0]):
        terms.append(Spiked(at, probability[at], sd[at]))
    terms += _grouped(stated, groups, likelihood, named)

    rest, edge = np.ones(rows.p, bool), first + fixed
    for term in terms:
        rest[term.positions] = False
    known = [rest[:edge].nonzero()[0], edge + rest[edge:].nonzero()[0]][: 1 + rest[edge:].any()]
    terms[:0] = (Fixed(at, mean[at], sd[at]) for at in known)
    slopes = np.arange(first, edge)
    return Prior(
        tuple(terms), family.predictors, slopes[default[first:edge]], slopes[autoscaled[first:edge]]
    )
