"""Formulas: from a string and a frame to a response and an encoding, which is kept as data."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fastapprox._types import Array
from fastapprox.tabular.coding import full_rank, reduced, spans_constant
from fastapprox.tabular.complete import attach, complete_rows, per_row_argument
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.expressions import Expression, Python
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
from fastapprox.tabular.grammar import Term, Variable
from fastapprox.tabular.group_checks import check_groups
from fastapprox.tabular.groups import GroupTerm, learn_group
from fastapprox.tabular.knots import check_within_knots
from fastapprox.tabular.levels import as_level
from fastapprox.tabular.origins import movable_variables, with_near_origin
from fastapprox.tabular.parsed_formula import Demands, Formula, ParsedBar, parse_alone, parse_for
from fastapprox.tabular.parsing import Parsed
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
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string like "y ~ x", not a {type(formula).__name__}.')
    groups = _names(random)
    alone = parse_alone(formula, groups)  # first, since its extra brings the others
    table = as_table(data, "data")
    table.require(groups, "random=")
    named = attach(columns, table)
    parsed = alone or parse_for(table, formula, groups, named)
    if encoding is None:
        demands = parsed.demands
    else:
        parsed.check_same_model(encoding)
        demands = Demands.of(parsed.response, encoding.sources)
    table.require(demands.columns, "the formula")
    if demands.saved_indexes:
        warn_of_saved_index(demands.saved_indexes, table)

    kept = complete_rows(table, demands.needs, named, missing)
    if not kept.in_memory:
        kept = _surveyed(kept, parsed, encoding)
    y = kept.per_row(partial(_values, parsed.terms.response.text, parsed.response))
    if encoding:
        check_within_knots(encoding.sources, kept)
    encoding = encoding or _Learner(parsed, kept, columns).encoding()
    per_row = {name: per_row_argument(name, value, kept) for name, value in columns.items()}
    dropped = table.total - kept.total
    declared = parsed.response.categories(kept)
    order = declared.labels if declared and declared.ordered else None
    drops = missing == "drop"
    return FormulaData(kept, encoding, y, parsed.intercept, per_row, drops, dropped, order)


def columns_in(
    formula: str, random: Any, columns: Mapping[str, object], names: Iterable[str]
) -> list[str]:
    """Those of these ``names`` that `read_formula` may read: a few too many at worst."""
    named = {*_names(random), *(value for value in columns.values() if isinstance(value, str))}
    everything = not isinstance(formula, str) or _DOT.search(formula)
    return [name for name in names if everything or name in named or name in formula]


def _names(random: Any) -> tuple[str, ...]:
    """The columns in ``random=``, whose labels may be of any type."""
    if isinstance(random, str) or not hasattr(random, "__iter__"):
        random = () if random is None else [random]
    return tuple(map(str, random))


def _values(name: str, source: Expression, table: Table) -> Array:
    return evaluate(name, source, table).values


def _surveyed(table: Table, formula: Formula, encoding: Encoding | None) -> Table:
    """Partitioned rows, once those that tell of all that is left to learn have been fetched."""
    learned = [formula.terms.response]
    if encoding is None:
        learned += formula.variables
        keys = [bar.keys for bar in formula.bars]
    else:
        keys = [term.keys for term in encoding.random]
    return surveyed(table, {each.text: formula.parsed[each] for each in learned}, keys)


class _Learner:
    """Learns each variable once from the training rows, however many terms it is in."""

    def __init__(self, formula: Formula, table: Table, arguments: Mapping[str, object]) -> None:
        self.formula = formula
        self.table = table
        self.arguments = arguments
        self.full: dict[Variable, Factor] = {}
        self.reduced: dict[Variable, Factor] = {}
        spanning = []
        for variable in formula.factors:
            factor = _learn_factor(variable.text, formula.parsed[variable], table)
            self.full[variable] = factor
            if spans_constant(factor, table):
                spanning.append(variable)
        self.spanning = frozenset(spanning)

    def encoding(self) -> TermEncoding:
        terms = self.formula.terms
        fixed = tuple(filter(None, self._products(terms.fixed)))
        random = tuple(map(self._group, self.formula.bars))
        check_groups(random, self.table)
        offsets = tuple(map(self._offset, terms.offsets))
        return TermEncoding(fixed, random, self.formula.labels, offsets)

    def _products(self, terms: tuple[Term, ...]) -> tuple[Product, ...]:
        products = []
        for term in full_rank(terms, self.spanning):
            product: Product = ()
            for variable, loses_column in term:
                product += (self._reduced(variable) if loses_column else self.full[variable],)
            check_product_size(product, self.table)
            products.append(product)
        return tuple(products)

    def _reduced(self, variable: Variable) -> Factor:
        if variable not in self.reduced:
            contrasts = self.formula.parsed[variable].contrasts
            self.reduced[variable] = reduced(self.full[variable], contrasts, self.table)
        return self.reduced[variable]

    def _group(self, parsed: ParsedBar) -> GroupTerm:
        bar, name, keys, label, also_fixed = parsed
        for variable in also_fixed:
            # A trend beside a group term, as in year + (1 | year), is fine; dummies are not.
            if isinstance(self.full[variable], Categorical):
                raise ValueError(
                    f"{bar.group[0].text!r} is both a fixed factor and a grouping factor, which "
                    "gives each level two intercepts. Keep one."
                )
        for position, key in enumerate(keys):
            if isinstance(key, Python):
                check_row_by_row(bar.group[position].text, key, self.table)
        products = self._products(bar.effects)
        for variable in movable_variables(bar, self.spanning):
            products = with_near_origin(products, self.full[variable], self.table, self.arguments)
        return learn_group(name, keys, products, bar.correlated, label, self.table)

    def _offset(self, variable: Variable) -> Numeric:
        factor = self.full[variable]
        if not isinstance(factor, Numeric) or factor.width != 1:
            raise ValueError(f"The formula's {variable.text!r} must give one number for each row.")
        return factor


def _learn_factor(name: str, parsed: Parsed, table: Table) -> Factor:
    if isinstance(parsed.source, Python):
        check_row_by_row(name, parsed.source, table)
    factor = learn_factor(name, parsed.source, table, parsed.declared)
    if isinstance(factor, Categorical):
        if parsed.levels is not None:
            factor = replace(factor, levels=tuple(as_level(level) for level in parsed.levels))
            factor.read(table)  # raises for a level that the list leaves out
        warn_if_uninformative(factor, table)
    return factor
