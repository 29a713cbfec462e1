"""A formula's products and powers, restated as those of centred variables.

Each column is a *label* part (dummies, or a spline's basis) times a monomial in numeric variables.
Write each variable as x = (x - mean) + mean, and multiply out: a column is then its centred version
plus multiples of lower ones. So X = X̃ M, and the centred columns have the coefficients M β. They
do not depend on the variables' origins, provided that the model holds those lower columns.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.expressions import Call, Constant, Expression
from fastapprox.tabular.factors import Categorical, Factor

_HIGHEST_POWER = 8
_ONE = -1  # stands for the intercept among the columns' positions

Combination = dict[int, float]  # of columns, by position


class Spread(NamedTuple):
    """How columns vary.

    Attributes
    ----------
    scale : ndarray
        A typical step in each.
    share : ndarray
        Its variance over its squared scale: 1 for a continuous column, and near 0 for a rare one.
    varied : ndarray
        Whether it takes more than two values.
    """

    scale: Array
    share: Array
    varied: Array


class _Column(NamedTuple):
    """``labels`` has pairs of a factor and one of its columns; ``powers`` of a variable and one."""

    labels: frozenset[tuple[str, object]]
    powers: frozenset[tuple[str, int]]

    def with_powers(self, powers: dict[str, int]) -> "_Column":
        return _Column(self.labels, frozenset(pair for pair in powers.items() if pair[1]))


class _Variable(NamedTuple):
    mean: float
    scale: float
    share: float
    varied: bool


def _monomial(source: Expression) -> tuple[float, Counter[str]]:
    """A multiplier, and each variable's power. What is no product or power is a variable."""
    match source:
        case Constant(int() | float() as value) if value:
            return value, Counter()
        case Call("square", (base,)):
            return _monomial(Call("multiply", (base, base)))
        case Call("power", (base, Constant(power))) if power in range(1, _HIGHEST_POWER + 1):
            multiplier, powers = _monomial(base)
            return multiplier**power, Counter({name: k * int(power) for name, k in powers.items()})
        case Call("divide", (top, Constant(int() | float() as bottom))) if bottom:
            multiplier, powers = _monomial(top)
            return multiplier / bottom, powers
        case Call("multiply", (left, right)):
            first = _monomial(left)
            second = _monomial(right)
            return first[0] * second[0], first[1] + second[1]
    return 1.0, Counter({repr(source): 1})


def _parts(factor: Factor) -> list[tuple[tuple[str, object] | None, float, Counter[str]]]:
    """The label, multiplier and powers of each of a factor's columns."""
    source = factor.source
    if isinstance(factor, Categorical) and factor.contrasts is None:
        levels = [level for k, level in enumerate(factor.levels) if k != factor.reference]
        return [((factor.name, level), 1.0, Counter()) for level in levels]
    if isinstance(source, Call) and source.function == "poly" and source.options.get("raw"):
        powers = (Constant(k + 1) for k in range(factor.width))
        return [(None, *_monomial(Call("power", (source.arguments[0], k)))) for k in powers]
    if isinstance(factor, Categorical) or factor.width > 1:
        return [((factor.name, name), 1.0, Counter()) for name in factor.names]
    return [(None, *_monomial(source))]


def _columns(encoding: TermEncoding) -> Iterator[tuple[_Column, float]]:
    """Each column with its multiplier. A term's first factor varies fastest."""
    for term in encoding.terms:
        for parts in product(*map(_parts, reversed(term))):
            labels, multipliers, powers = zip(*parts, strict=True)
            total: Counter[str] = sum(powers, Counter())
            column = _Column(frozenset(filter(None, labels)), frozenset(total.items()))
            yield column, math.prod(multipliers)


class _Span:
    """Finds a column as a combination of those that the model has."""

    def __init__(self, encoding: TermEncoding, intercept: bool) -> None:
        self.columns = list(_columns(encoding))
        self._own = {column: {j: 1 / size} for j, (column, size) in enumerate(self.columns)}
        if intercept:
            self._own[_Column(frozenset(), frozenset())] = {_ONE: 1.0}
        self._levels = {
            factor.name: factor.levels
            for term in encoding.terms
            for factor in term
            if isinstance(factor, Categorical) and factor.contrasts is None
        }
        self._shapes = {(frozenset(dict(each.labels)), each.powers) for each in self._own}
        self._found: dict[_Column, Combination | None] = {}

    def find(self, column: _Column) -> Combination | None:
        """None if the model does not hold it."""
        if column in self._own:
            return self._own[column]
        if column not in self._found:
            self._found[column] = None  # so that a search does not come back to it
            candidates = map(self._combined, self._identities(column))
            self._found[column] = next(filter(None, candidates), None)
        return self._found[column]

    def _identities(self, column: _Column) -> Iterator[Iterator[tuple[_Column, float]]]:
        """Signed sums that equal the column, since a factor's dummies add up to one."""
        labels = dict(column.labels)
        for name in self._levels:
            if name in labels:
                yield self._complement(column, name, labels[name])
            elif self._has_term({*labels, name}, column):
                yield ((each, 1.0) for each in self._split(column, name))

    def _has_term(self, factors: set[str], like: _Column) -> bool:
        """Whether any has these factors, and that column's powers."""
        return any(factors <= own and powers == like.powers for own, powers in self._shapes)

    def _split(self, column: _Column, name: str) -> Iterator[_Column]:
        for level in self._levels[name]:
            yield _Column(column.labels | {(name, level)}, column.powers)

    def _complement(
        self, column: _Column, name: str, level: object
    ) -> Iterator[tuple[_Column, float]]:
        whole = _Column(column.labels - {(name, level)}, column.powers)
        yield whole, 1.0
        yield from ((each, -1.0) for each in self._split(whole, name) if each != column)

    def _combined(self, terms: Iterator[tuple[_Column, float]]) -> Combination | None:
        total: Combination = defaultdict(float)
        for column, sign in terms:
            if (part := self.find(column)) is None:
                return None
            for j, value in part.items():
                total[j] += sign * value
        return total


def _variable(parts: Combination, columns: ColumnStatistics, spread: Spread) -> _Variable:
    """The statistics of one column, or of a signed sum of columns that split up the rows."""
    mean = sum(value * (1.0 if j == _ONE else columns.mean[j]) for j, value in parts.items())
    (j, value), *others = parts.items()
    if not others and j == _ONE:
        return _Variable(1.0, 1.0, 1.0, False)
    if not others:
        return _Variable(mean, abs(value) * spread.scale[j], spread.share[j], spread.varied[j])
    at = [j for j in parts if j != _ONE]
    if not any(spread.varied[at]) and 0 <= mean <= 1:  # a level that has no dummy of its own
        return _Variable(mean, 0.5, 4 * mean * (1 - mean), False)
    values = np.array([parts[j] for j in at])
    squares = columns.squares[at] / columns.weight + columns.mean[at] ** 2
    variance = values**2 @ squares - mean**2
    return _Variable(mean, math.sqrt(variance) if variance > 1e-14 * mean**2 else 1.0, 1.0, True)


def _movable(span: _Span) -> set[str]:
    """The variables whose origin can move without a change in the columns' span."""
    present: set[str] = set()
    fixed: set[str] = set()
    for column, _ in span.columns:
        for name, power in column.powers:
            present.add(name)
            if span.find(column.with_powers({**dict(column.powers), name: power - 1})) is None:
                fixed.add(name)
    return present - fixed


def _lower_columns(
    column: _Column, variables: dict[str, _Variable]
) -> Iterator[tuple[_Column, float]]:
    """The binomial expansion of a column about the variables' means, less its leading term."""
    powers = dict(column.powers)
    names = sorted(powers.keys() & variables.keys())
    for lower in product(*(range(powers[name] + 1) for name in names)):
        factors = (
            math.comb(powers[name], k) * variables[name].mean ** (powers[name] - k)
            for name, k in zip(names, lower, strict=True)
        )
        other = column.with_powers({**powers, **dict(zip(names, lower, strict=True))})
        if other != column:
            yield other, math.prod(factors)


def _has_products(encoding: TermEncoding, intercept: bool) -> bool:
    """False if centring could change nothing but the intercept."""
    return not intercept or any(
        len(term) > 1 or isinstance(term[0].source, Call) for term in encoding.terms
    )


def centred_products(
    encoding: TermEncoding, intercept: bool, columns: ColumnStatistics, spread: Spread
) -> tuple[Spread, Entries | None]:
    """The spread of the centred columns, and the entries of M off its unit diagonal, if any."""
    if not _has_products(encoding, intercept):
        return spread, None
    span = _Span(encoding, intercept)
    variables = {}
    for name in _movable(span):
        if alone := span.find(_Column(frozenset(), frozenset({(name, 1)}))):
            variables[name] = _variable(alone, columns, spread)

    centred = Spread(*map(np.copy, spread))
    entries: list[tuple[int, int, float]] = []
    for j, (column, multiplier) in enumerate(span.columns):
        own = [(variables[name], power) for name, power in column.powers if name in variables]
        others = {name: power for name, power in column.powers if name not in variables}
        if not own or not (rest := span.find(column.with_powers(others))):
            continue
        factors = [(_variable(rest, columns, spread), 1), *own]
        centred.scale[j] = abs(multiplier) * math.prod(x.scale**power for x, power in factors)
        centred.share[j] = math.prod(x.share for x, _ in factors)
        centred.varied[j] = any(x.varied for x, _ in factors)
        for lower, size in _lower_columns(column, variables):
            parts = span.find(lower) or {}
            entries += [(i, j, multiplier * size * part) for i, part in parts.items() if i != _ONE]
    return centred, Entries(*map(np.array, zip(*entries, strict=True))) if entries else None
