"""Which of X's columns each of the priors that a user states applies to."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.design.blocks import NO_PLACES
from fastapprox.gaussian.draws import Draws
from fastapprox.inference.named_blocks import NamedBlocks
from fastapprox.inference.names import INTERCEPT, Names
from fastapprox.priors.stated import Flat, LearnedNormal, Normal, SpikeSlab
from fastapprox.tabular.encoding import Encoding

OnBlock = Normal | Flat | LearnedNormal | SpikeSlab
ON_BLOCK = "fa.Normal, fa.Flat, fa.LearnedNormal, fa.SpikeSlab"


def check_kind(name: str, value: object, kinds: Any, listed: str) -> None:
    """Raise unless the argument is an instance of ``kinds``, which ``listed`` spells out."""
    if not isinstance(value, kinds):
        if isinstance(value, Draws):
            raise TypeError(f"{name} cannot be the draws of fa.mcmc. Pass the result of fa.fit.")
        hint = " Add the parentheses." if isinstance(value, type) else ""
        raise TypeError(f"{name} must be {listed}, not {value!r:.80}.{hint}")


class Entry(NamedTuple):
    """A stated prior, and the columns of X that it applies to.

    Attributes
    ----------
    prior : Normal, Flat, LearnedNormal or SpikeSlab
    columns : ndarray
    key : str, tuple of str or None
        What named them, if anything did.
    effects : ndarray
        Those of them that are group effects.
    """

    prior: Any
    columns: Array
    key: str | tuple[str, ...] | None = None
    effects: Array = NO_PLACES

    @property
    def argument(self) -> str:
        """What an error message calls it."""
        return "prior" if self.key is None else f"prior[{self.key!r:.60}]"

    def values(self, argument: str, names: Sequence[str]) -> Any:
        """One of the prior's arguments: a scalar, or a value for each column."""
        value = getattr(self.prior, argument)
        if isinstance(value, float):
            return value
        # Values for all of X's columns may or may not run on over the group effects.
        own = range(len(value)) if self.key is None else self.columns.tolist()
        value = self.prior._ordered(argument, lambda: [names[j] for j in own])
        count = len(self.columns)
        return value[:count] if len(value) >= count else np.pad(value, (0, count - len(value)))


def _check_lengths(entry: Entry, *allowed: int) -> int:
    """The most values that any argument of the entry's prior has; 0 if they are scalars."""
    longest = 0
    for argument in ("mean", "sd", "groups"):
        value = getattr(entry.prior, argument, None)
        if value is None or isinstance(value, float):
            continue
        if len(value) not in allowed:
            has = f"{entry.argument} has {len(value)} values of {argument}"
            if argument == "groups":
                has = f"groups has {len(value)} labels"
            raise ValueError(
                f"{has}, but {'X' if entry.key is None else 'that name'} has {allowed[0]} columns. "
                "Give one a column, or a single one for all; the intercept has intercept_prior."
            )
        longest = max(longest, len(value))
    return longest


def _by_name(priors: Mapping[Any, Any], blocks: NamedBlocks, fixed: int) -> Iterator[Entry]:
    """The entries of a dictionary, but for the intercept's."""
    taken = np.zeros(len(blocks.names), bool)
    for key, prior in priors.items():
        if key == INTERCEPT:
            continue
        wanted = key if isinstance(key, tuple) else (key,)
        if not wanted or not all(isinstance(name, str) for name in wanted):
            raise TypeError(
                f"prior's keys must be names or tuples of names, not {key!r:.60}. The columns of "
                'an array are named "x0", "x1" and so on.'
            )
        runs = [blocks.find(name, "prior") for name in wanted]
        # A factor that has group effects too, as in g + (0 + x | g), means its fixed ones.
        runs = [run[run < fixed] if run[0] < fixed else run for run in runs]
        columns = np.concatenate(runs)
        entry = Entry(prior, columns, key, columns[columns >= fixed])
        check_kind(entry.argument, prior, OnBlock, f"one of {ON_BLOCK}")
        _check_lengths(entry, len(entry.columns))
        for run in runs:
            if twice := [blocks.names[j] for j in run[taken[run]].tolist()]:
                raise ValueError(f"prior names {listing(twice)} twice. Give each one prior.")
            taken[run] = True
        yield entry


def entries_of(
    prior: Any, group_prior: object, names: Names, encoding: Encoding | None, fixed: int
) -> list[Entry]:
    """What was stated of X's columns, the first ``fixed`` of which are fixed effects.

    Columns of no entry keep their default.
    """
    if not isinstance(prior, OnBlock):
        return list(_by_name(prior, NamedBlocks(names, encoding), fixed))
    width = names.width
    entry = Entry(prior, np.arange(fixed))
    if _check_lengths(entry, fixed, width) <= fixed:
        return [entry]
    # An sd or a label for every column, as a fit reports them, leaves the group terms nothing.
    if isinstance(prior, LearnedNormal) or (np.size(entry.prior.sd) == width and not group_prior):
        return [Entry(prior, np.arange(width), None, np.arange(fixed, width))]
    return [entry]
