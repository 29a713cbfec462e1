"""Formulas: from a string and a frame to a response and an encoding, which is kept as data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, filterfalse
from typing import Any

from fastapprox._arguments import listing
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.tabular.coding import full_rank, reduced, spans_constant
from fastapprox.tabular.complete import attach, complete_rows, per_row_argument
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.expressions import Column, Expression, Python
from fastapprox.tabular.factors import (
    Categorical,
    Factor,
    Numeric,
    evaluate,
    learn_factor,
    warn_if_uninformative,
    warn_of_saved_index,
)
from fastapprox.tabular.formula_data import FormulaData
from fastapprox.tabular.grammar import Bar, Term, Terms, Variable, expand, spelled
from fastapprox.tabular.groups import GroupTerm, check_groups, learn_group
from fastapprox.tabular.levels import as_level
from fastapprox.tabular.parsing import Parsed, parse_variable
from fastapprox.tabular.products import Product, check_product_size
from fastapprox.tabular.rowwise import check_row_by_row
from fastapprox.tabular.survey import surveyed
from fastapprox.tabular.table import Table, as_table

_DOT = re.compile(r"(?<![\w)\]])\.(?!\w)")  # which stands for all other columns


def read_formula(
    formula: str,
    data: Any,
    *,
    random: str | Iterable[str] | None,
    missing: str,
    columns: Mapping[str, object],
    encoding: Encoding | None = None,
) -> FormulaData:
    """Read ``data`` as ``formula`` says, with an earlier fit's ``encoding`` if one is given."""
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}.')
    require("formulaic", "formula")  # first, since this extra brings the others
    table = as_table(data, "data")
    groups = _names(random)
    table.require(groups, "random=")
    attach(columns, table)
    named = [value for value in columns.values() if isinstance(value, str)]
    parse = _ParsedVariables(table)
    available = filterfalse({*groups, *named}.__contains__, table.names)
    terms = expand(formula, available, parse.columns)
    terms, variables = _completed(terms, tuple(groups))
    response, _, contrasts, levels = parse[terms.response]
    if contrasts is not None or levels is not None:
        raise ValueError(
            f"The response {terms.response.text!r} cannot order its labels. Pass classes=."
        )
    if encoding is None:
        sources = [parse[variable].source for variable in variables]
    else:
        _check_same_model(encoding, terms)
        sources = list(encoding.sources)

    if isinstance(response, Column) and response in sources:
        raise ValueError(f"{response.name!r} is both the response and a predictor. Keep one.")
    warn_of_saved_index([name for source in sources for name in source.columns], table)

    kept = complete_rows(table, [response, *sources], named, missing)
    if not kept.in_memory:
        learned = [terms.response, *([] if encoding else variables)]
        keys = [term.keys for term in encoding.random] if encoding else _keys(terms, parse)
        kept = surveyed(kept, {variable.text: parse[variable] for variable in learned}, keys)
    y = kept.per_row(partial(_values, terms.response.text, response))
    encoding = encoding or _Learner(parse, kept).encoding(terms)
    per_row = {name: per_row_argument(name, value, kept) for name, value in columns.items()}
    dropped = table.total - kept.total
    declared = response.categories(kept)
    order = declared.labels if declared and declared.ordered else None
    intercept = () in terms.fixed
    return FormulaData(kept, encoding, y, intercept, per_row, missing == "drop", dropped, order)


def columns_in(
    formula: str, random: Any, columns: Mapping[str, object], names: Iterable[str]
) -> list[str]:
    """Those of these ``names`` that `read_formula` may read: a few too many at worst."""
    named = {*_names(random), *(value for value in columns.values() if isinstance(value, str))}
    everything = not isinstance(formula, str) or _DOT.search(formula)
    return [name for name in names if everything or name in named or name in formula]


def _values(name: str, source: Expression, table: Table) -> Array:
    return evaluate(name, source, table)[0]


def _keys(terms: Terms, parse: Mapping[Variable, Parsed]) -> list[tuple[Expression, ...]]:
    return [tuple(parse[variable].source for variable in bar.group) for bar in terms.bars]


def _names(random: Any) -> list[str]:
    """The columns in ``random=``, whose labels may be of any type."""
    if isinstance(random, str) or not isinstance(random, Iterable):
        random = () if random is None else [random]
    return [str(name) for name in random]


def _identity(bar: Bar) -> Any:
    """What a group term shares with itself written again, as a term may be."""
    correlated = bar.correlated or bar.effects == ((),)
    return frozenset(map(frozenset, bar.effects)), frozenset(bar.group), correlated


@lru_cache(maxsize=256)
def _label(bar: Bar) -> str:
    effects = [*["0"] * (() not in bar.effects), *map(spelled, bar.effects)]
    return f"{' + '.join(effects)} {'|' if _identity(bar)[2] else '||'} {spelled(bar.group)}"


@lru_cache(maxsize=256)
def _completed(terms: Terms, groups: tuple[str, ...]) -> tuple[Terms, tuple[Variable, ...]]:
    """With a term for each of the ``groups`` and none twice; and the variables right of the ~."""
    bars = (*terms.bars, *(Bar(((),), (Variable(name),), True) for name in groups))
    terms = terms._replace(bars=tuple({_identity(bar): bar for bar in bars}.values()))
    grouped = (term for bar in terms.bars for term in (*bar.effects, bar.group))
    variables = chain(*terms.fixed, terms.offsets, *grouped)
    return terms, tuple(dict.fromkeys(variables))


def _check_same_model(encoding: Encoding, terms: Terms) -> None:
    earlier = list(encoding.names)
    if isinstance(encoding, TermEncoding):
        earlier = [*encoding.labels, *(offset.name for offset in encoding.offsets)]
        earlier += [f"({term.label})" for term in encoding.random]
    now = [spelled(term) for term in terms.fixed if term]
    now += [*(offset.text for offset in terms.offsets), *(f"({_label(b)})" for b in terms.bars)]
    if set(now) != set(earlier):
        raise ValueError(
            f"prior was fitted with the terms {listing(earlier)}, but this model has "
            f"{listing(now)}. Use the same for both."
        )


class _ParsedVariables(dict[Variable, Parsed]):
    """Parses each variable when it is first asked for."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __missing__(self, variable: Variable) -> Parsed:
        parsed = self[variable] = parse_variable(variable, self.table)
        return parsed

    def columns(self, variable: Variable) -> Sequence[str]:
        return self[variable].source.columns


class _Learner:
    """Learns each variable once from the training rows, however many terms it is in."""

    def __init__(self, parse: _ParsedVariables, table: Table) -> None:
        self.parse = parse
        self.table = table
        self._full: dict[Variable, Factor] = {}
        self._reduced: dict[Variable, Factor] = {}

    def full(self, variable: Variable) -> Factor:
        if variable not in self._full:
            self._full[variable] = _learn_factor(variable.text, self.parse[variable], self.table)
        return self._full[variable]

    def reduced(self, variable: Variable) -> Factor:
        if variable not in self._reduced:
            contrasts = self.parse[variable].contrasts
            self._reduced[variable] = reduced(self.full(variable), contrasts, self.table)
        return self._reduced[variable]

    def encoding(self, terms: Terms) -> TermEncoding:
        for bar in terms.bars:
            self._refuse_fixed_too(bar, terms.fixed)
        fixed = tuple(filter(None, self._products(terms.fixed)))
        random = tuple(map(self._group, terms.bars))
        check_groups(random, self.table)
        labels = tuple(map(spelled, filter(None, terms.fixed)))
        return TermEncoding(fixed, random, labels, tuple(map(self._offset, terms.offsets)))

    def _products(self, terms: tuple[Term, ...]) -> tuple[Product, ...]:
        variables = dict.fromkeys(chain.from_iterable(terms))
        spanning = frozenset([v for v in variables if spans_constant(self.full(v), self.table)])
        products = []
        for term in full_rank(terms, spanning):
            product = tuple([self.reduced(v) if less else self.full(v) for v, less in term])
            if product:
                check_product_size(product, self.table.total)
            products.append(product)
        return tuple(products)

    def _group(self, bar: Bar) -> GroupTerm:
        keys = tuple([self.parse[variable].source for variable in bar.group])
        names = []
        for variable, key in zip(bar.group, keys, strict=True):
            names.append(key.name if isinstance(key, Column) else variable.text)
            if isinstance(key, Python):
                check_row_by_row(variable.text, key, self.table)
        products = self._products(bar.effects)
        return learn_group(":".join(names), keys, products, bar.correlated, _label(bar), self.table)

    def _offset(self, variable: Variable) -> Numeric:
        factor = self.full(variable)
        if not isinstance(factor, Numeric) or factor.width != 1:
            raise ValueError(f"The formula's {variable.text!r} must give one number for each row.")
        return factor

    def _refuse_fixed_too(self, bar: Bar, fixed: Sequence[Term]) -> None:
        """A trend beside a group term, as in ``year + (1 | year)``, is fine; dummies are not."""
        if () not in bar.effects or len(bar.group) > 1:
            return
        key = self.parse[bar.group[0]].source
        for (variable,) in [term for term in fixed if len(term) == 1]:
            if self.parse[variable].source == key and isinstance(self.full(variable), Categorical):
                raise ValueError(
                    f"{bar.group[0].text!r} is both a fixed factor and a grouping factor, which "
                    "gives each level two intercepts. Keep one."
                )


def _learn_factor(name: str, parsed: Parsed, table: Table) -> Factor:
    if isinstance(parsed.source, Python):
        check_row_by_row(name, parsed.source, table)
    factor = learn_factor(name, parsed.source, table, parsed.declared)
    if isinstance(factor, Categorical) and parsed.levels is not None:
        factor = replace(factor, levels=tuple(as_level(level) for level in parsed.levels))
        factor.read(table)  # raises for a level that the list leaves out
    warn_if_uninformative(factor, table)
    return factor
