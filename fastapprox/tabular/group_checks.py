"""Group terms whose variances the training rows cannot tell apart."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.kernels import tables
from fastapprox.tabular.groups import INTERCEPT, GroupTerm
from fastapprox.tabular.table import Table


def check_groups(terms: Sequence[GroupTerm], table: Table) -> None:
    """Raise for an effect that is given twice; warn of variances that the rows cannot tell."""
    table = table.thinned(partial(_varying_rows, terms)) if terms else table
    for position, term in enumerate(terms):
        if len(term.levels) == 1:
            warn(
                f"{_place(term, table)} has only the level {term.levels[0]!r}, so the spread "
                "between levels cannot be learned. Drop the term."
            )
        elif isinstance(term.levels[0], float) and np.mod(term.levels, 1).any():
            warn(
                f"{_place(term, table)} holds fractions, and each distinct value is a level. If it "
                "is a measurement, it belongs before the bar."
            )
        _check_slopes(term, table)
        for other in terms[:position]:
            _check_overlap(other, term, table)


def _varying_rows(terms: Sequence[GroupTerm], table: Table) -> Array:
    """Rows that show all that varies within a level: each level's first, and one unlike that."""
    codes = [term.cells(table).codes for term in terms]
    rows = []
    for term, own in zip(terms, codes, strict=True):
        first = np.unique(own, return_index=True)[1]
        vectors = *term.covariates(table).T, *codes
        rows += [first, np.array([np.argmax(v != v[first[own]]) for v in vectors])]
    return np.concatenate(rows)


def _check_slopes(term: GroupTerm, table: Table) -> None:
    if not (term.correlated or (len(term.effects) > 1 and INTERCEPT in term.effects)):
        return
    covariates = term.covariates(table)
    constant = []
    for column, effect in enumerate(term.effects):
        if effect != INTERCEPT and _constant_within(term, table, covariates, column):
            constant.append(effect)
    if constant:
        warn(
            f"In ({term.label}), {listing(constant)} is constant within every level of "
            f"{term.name!r}, so no level's slope can be told from its intercept. Keep it as a "
            "fixed term only."
        )


def _check_overlap(first: GroupTerm, second: GroupTerm, table: Table) -> None:
    shared = [effect for effect in first.effects if effect in second.effects]
    if not shared or len(first.levels) != len(second.levels):
        return
    if set(first.name.split(":")) == set(second.name.split(":")):
        raise ValueError(
            f"({first.label}) and ({second.label}) both give each level of {first.name!r} the "
            f"effect {shared[0]!r}. Join them, as in (x + z | g), or keep it in one: (0 + z | g) "
            "has no intercept."
        )
    codes = second.cells(table).codes.astype(np.float64)
    if _constant_within(first, table, codes.reshape(-1, 1), 0):
        warn(
            f"{first.name!r} and {second.name!r} divide the rows into the same groups, so only "
            "the sum of their variances can be learned. Drop one."
        )


def _constant_within(term: GroupTerm, table: Table, values: Array, column: int) -> bool:
    """Whether a column of ``values`` has one value in each of the term's levels."""
    cells = term.cells(table)
    return tables.constant_within(cells.codes, values, column, np.empty(len(cells.levels)))


def _place(term: GroupTerm, table: Table) -> str:
    return f"The grouping factor {term.name!r} of {table.argument}"
