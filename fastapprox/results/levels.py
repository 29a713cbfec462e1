"""Which levels of the group terms an answer is about."""

from collections.abc import Collection
from typing import NamedTuple

from fastapprox.inference.model import Predictor
from fastapprox.results.columns import RawColumn
from fastapprox.tabular.encoding import check_groups_option
from fastapprox.tabular.groups import GroupTerm

_SPOKEN = {
    "fitted": "at the levels in X of",
    "new": "at new levels of",
    "zero": "with no effect of",
}


class Levels(NamedTuple):
    """How the group terms enter an answer.

    Attributes
    ----------
    terms : tuple of GroupTerm
        All of the model's.
    groups : str
        As for `predict`.
    averaged : tuple of int
        The terms that are averaged over their population of levels instead.
    """

    terms: tuple[GroupTerm, ...]
    groups: str
    averaged: tuple[int, ...] = ()

    @property
    def phrase(self) -> str:
        """For a title; empty if there are no group terms."""
        averaged = [term for k, term in enumerate(self.terms) if k in self.averaged]
        others = [term for k, term in enumerate(self.terms) if k not in self.averaged]
        parts = {"for the population of": averaged, _SPOKEN[self.groups]: others}
        return ", and ".join(f"{words} {_names(terms)}" for words, terms in parts.items() if terms)


def _names(terms: list[GroupTerm]) -> str:
    return ", ".join(dict.fromkeys(term.name for term in terms))


def key_columns(term: GroupTerm) -> set[str]:
    """The columns that tell a row's level."""
    return {name for key in term.keys for name in key.columns}


def _levels(predictor: Predictor, groups: str | None, averaged: list[int]) -> Levels:
    terms = getattr(predictor, "groups", ())
    if groups is not None:
        check_groups_option(groups)
        return Levels(terms, groups)
    if not getattr(predictor, "unseen", ()):  # a plain Gaussian prior describes no population
        return Levels(terms, "fitted")
    return Levels(terms, "fitted", tuple(averaged))


def levels_of_effect(predictor: Predictor, column: RawColumn, groups: str | None) -> Levels:
    """By default, the terms by which the column's effect varies are averaged over their population.

    The others only move each row's baseline, which an effect takes as given. So does a term whose
    own levels are being compared.
    """
    averaged = []
    for k, term in enumerate(getattr(predictor, "groups", ())):
        keys = key_columns(term)
        compared = column.grouping or (column.levels is not None and keys == {column.name})
        if column.name in keys and compared:
            continue
        if any(column.name in source.columns for source in term.sources):
            averaged.append(k)
    return _levels(predictor, groups, averaged)


def levels_of_curve(predictor: Predictor, chosen: Collection[str], groups: str | None) -> Levels:
    """By default, all terms are averaged but those whose levels the ``chosen`` columns tell."""
    terms = getattr(predictor, "groups", ())
    averaged = [k for k, term in enumerate(terms) if not key_columns(term) <= set(chosen)]
    return _levels(predictor, groups, averaged)
