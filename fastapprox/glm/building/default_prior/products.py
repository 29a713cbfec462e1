"""A formula's products and powers, restated as those of centred variables.

Each column is a *label* part (dummies, or a spline's basis) times a monomial in numeric variables.
Write each variable as x = (x - mean) + mean, and multiply out: a column is then its centred version
plus multiples of lower ones. So X = X̃ M, and the centred columns have the coefficients M β. They
do not depend on the variables' origins, provided that the model holds those lower columns.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.kernels import default_prior as kernels
from fastapprox.tabular.expressions import Call, Constant, Expression
from fastapprox.tabular.factors import Categorical, Factor
from fastapprox.tabular.products import Product

_HIGHEST_POWER = 8
_ONE = -1  # stands for the intercept among the columns' positions

Combination = dict[int, float]  # of columns, by position
Labels = frozenset[tuple[str, object]]  # pairs of a factor and one of its columns
Powers = frozenset[tuple[str, int]]  # pairs of a variable and its power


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


def spread_of(columns: ColumnStatistics) -> Spread:
    """That of these columns as they are."""
    width = len(columns.scale)
    spread = Spread(columns.scale, np.empty(width), np.empty(width, bool))
    kernels.spreads(columns.table, columns.weight, *spread)
    return spread


class Centred(NamedTuple):
    """The centred columns.

    Attributes
    ----------
    spread : Spread
    entries : Entries or None
        Those of M off its unit diagonal.
    has_constant : bool
        Whether a variable in those entries is constant, and so has no true scale.
    """

    spread: Spread
    entries: Entries | None = None
    has_constant: bool = False


class _Column(NamedTuple):
    labels: Labels
    powers: Powers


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


def _monomials(factor: Factor) -> list[tuple[float, Counter[str]]] | None:
    """That of each of a factor's columns; None if they are labels."""
    source = factor.source
    if isinstance(factor, Categorical):
        return None
    if isinstance(source, Call) and source.function == "poly" and source.options.get("raw"):
        powers = (Constant(k + 1) for k in range(factor.width))
        return [_monomial(Call("power", (source.arguments[0], k))) for k in powers]
    return [_monomial(source)] if factor.width == 1 else None


def _labels(factor: Factor) -> Sequence[object]:
    if isinstance(factor, Categorical) and factor.contrasts is None:
        return [level for k, level in enumerate(factor.levels) if k != factor.reference]
    return factor.names


def _columns(term: Product) -> list[tuple[_Column, float]]:
    """Each of its columns, with its multiplier. The first factor varies fastest."""
    columns = [(_Column(frozenset(), frozenset()), 1.0)]
    for factor in term:
        if (monomials := _monomials(factor)) is None:
            columns = [
                (_Column(column.labels | {(factor.name, label)}, column.powers), size)
                for label in _labels(factor)
                for column, size in columns
            ]
            continue
        earlier = {column.powers for column, _ in columns}
        multiplied = []
        for multiplier, powers in monomials:
            raised = {old: frozenset((Counter(dict(old)) + powers).items()) for old in earlier}
            multiplied += [
                (_Column(column.labels, raised[column.powers]), size * multiplier)
                for column, size in columns
            ]
        columns = multiplied
    return columns


class _Span:
    """Finds a column as a combination of those that the model has."""

    def __init__(self, terms: Sequence[Product], intercept: bool) -> None:
        self.columns = [column for term in terms for column in _columns(term)]
        self._own = {column: {j: 1 / size} for j, (column, size) in enumerate(self.columns)}
        if intercept:
            self._own[_Column(frozenset(), frozenset())] = {_ONE: 1.0}
        self._levels = {
            factor.name: factor.levels
            for term in terms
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
    if variance <= 1e-14 * mean**2:
        return _Variable(mean, 1.0, 0.0, False)
    return _Variable(mean, math.sqrt(variance), 1.0, True)


def _with_powers(powers: Powers, changed: dict[str, int]) -> Powers:
    return frozenset(pair for pair in {**dict(powers), **changed}.items() if pair[1])


def _by_powers(span: _Span) -> dict[Powers, list[tuple[int, Labels, float]]]:
    """The position, labels and multiplier of the columns that have each monomial but 1."""
    found = defaultdict(list)
    for j, (column, multiplier) in enumerate(span.columns):
        if column.powers:
            found[column.powers].append((j, column.labels, multiplier))
    return found


def _movable(span: _Span) -> set[str]:
    """The variables whose origin can move without a change in the columns' span."""
    present: set[str] = set()
    fixed: set[str] = set()
    for powers, members in _by_powers(span).items():
        for name, power in powers:
            present.add(name)
            lower = _with_powers(powers, {name: power - 1})
            if not all(span.find(_Column(labels, lower)) for _, labels, _ in members):
                fixed.add(name)
    return present - fixed


def _lower_terms(powers: Powers, variables: dict[str, _Variable]) -> Iterator[tuple[Powers, float]]:
    """A monomial's binomial expansion about the variables' means, less its leading term."""
    own = {name: power for name, power in sorted(powers) if name in variables}
    for exponents in product(*(range(power + 1) for power in own.values())):
        lower = dict(zip(own, exponents, strict=True))
        if lower != own:
            factors = (
                math.comb(own[name], k) * variables[name].mean ** (own[name] - k)
                for name, k in lower.items()
            )
            yield _with_powers(powers, lower), math.prod(factors)


def _needs_centring(term: Product, intercept: bool) -> bool:
    """False if centring its variables could change nothing but the intercept."""
    if intercept and len(term) == 1 and not isinstance(term[0].source, Call):
        return False
    numeric = [each for factor in term for each in _monomials(factor) or ()]
    if len(term) > 1 or not intercept:
        return bool(numeric)
    return any(powers.total() > 1 for _, powers in numeric)


def needs_centring(terms: Sequence[Product], intercept: bool) -> bool:
    """Whether centring could change more than the intercept, in any of these terms."""
    return any(_needs_centring(term, intercept) for term in terms)


def centred_products(
    terms: Sequence[Product], intercept: bool, columns: ColumnStatistics, spread: Spread
) -> Centred:
    """The columns once their variables are centred."""
    if not needs_centring(terms, intercept):
        return Centred(spread)
    span = _Span(terms, intercept)
    variables = {}
    for name in _movable(span):
        if alone := span.find(_Column(frozenset(), frozenset({(name, 1)}))):
            variables[name] = _variable(alone, columns, spread)

    centred = Spread(*map(np.copy, spread))
    entries: list[tuple[int, int, float]] = []
    has_constant = False
    for powers, members in _by_powers(span).items():
        own = {name: power for name, power in sorted(powers) if name in variables}
        if not own:
            continue
        scale = math.prod(variables[name].scale ** power for name, power in own.items())
        share = math.prod(variables[name].share for name in own)
        varied = any(variables[name].varied for name in own)
        others = _with_powers(powers, dict.fromkeys(own, 0))
        lower_terms = list(_lower_terms(powers, variables))
        for j, labels, multiplier in members:
            if not (parts := span.find(_Column(labels, others))):
                continue
            rest = _variable(parts, columns, spread)
            centred.scale[j] = abs(multiplier) * scale * rest.scale
            centred.share[j] = share * rest.share
            centred.varied[j] = varied or rest.varied
            for lower, size in lower_terms:
                for i, part in (span.find(_Column(labels, lower)) or {}).items():
                    if i != _ONE:
                        entries.append((i, j, multiplier * size * part))
                        has_constant |= bool(share == 0)
    if not entries:
        return Centred(centred)
    return Centred(centred, Entries(*map(np.array, zip(*entries, strict=True))), has_constant)
