"""What a formula says, before any row is read. Most say the same of any data, and are kept."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from fastapprox._arguments import listing
from fastapprox._cached import cached
from fastapprox._errors import require
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.expressions import Column, Expression
from fastapprox.tabular.factors import SAVED_INDEXES
from fastapprox.tabular.gaps import Needs
from fastapprox.tabular.grammar import Bar, Terms, Variable, expand, expand_alone, spelled
from fastapprox.tabular.parsing import Parsed, parse_column, parse_variable
from fastapprox.tabular.table import Table


class Demands(NamedTuple):
    """What a response and its predictors ask of a table.

    Attributes
    ----------
    columns : tuple of str
    needs : tuple of Need
        The gaps that make a row missing.
    saved_indexes : frozenset of str
        The predictors' columns that look like row numbers.
    """

    columns: tuple[str, ...]
    needs: Needs
    saved_indexes: frozenset[str]

    @classmethod
    def of(cls, response: Expression, sources: Sequence[Expression]) -> "Demands":
        """Raises if the response is among the predictors' ``sources``."""
        if isinstance(response, Column) and response in sources:
            raise ValueError(f"{response.name!r} is both the response and a predictor. Keep one.")
        columns = [name for source in sources for name in source.columns]
        needs = [need for source in (response, *sources) for need in source.needs]
        return cls(
            tuple(dict.fromkeys([*response.columns, *columns])),
            tuple(dict.fromkeys(needs)),
            SAVED_INDEXES.intersection(columns),
        )


class ParsedBar(NamedTuple):
    """A group term, as far as the formula tells it.

    Attributes
    ----------
    bar : Bar
    name : str
        The grouping factor.
    keys : tuple of Expression
    label : str
    also_fixed : tuple of Variable
        The fixed terms that are the grouping factor itself, if the term has an intercept.
    """

    bar: Bar
    name: str
    keys: tuple[Expression, ...]
    label: str
    also_fixed: tuple[Variable, ...]


class Formula:
    """A formula's ``terms``, and each variable ``parsed``.

    The right side is parsed on first use, since an update reads it by the earlier encoding.
    """

    def __init__(self, terms: Terms, parsed: Mapping[Variable, Parsed]) -> None:
        self.terms = terms
        self.parsed = parsed
        self.intercept = () in terms.fixed
        self.response, _, contrasts, levels = parsed[terms.response]
        if contrasts is not None or levels is not None:
            raise ValueError(
                f"The response {terms.response.text!r} cannot order its labels. Pass classes=."
            )
        self.labels = tuple(map(spelled, filter(None, terms.fixed)))

    @cached
    def variables(self) -> tuple[Variable, ...]:
        """Those right of the ~."""
        return _variables(self.terms)

    @cached
    def factors(self) -> tuple[Variable, ...]:
        """The variables that give columns: all but those that only group."""
        effects = [term for bar in self.terms.bars for term in bar.effects]
        return tuple(dict.fromkeys(chain(*self.terms.fixed, *effects, self.terms.offsets)))

    @cached
    def demands(self) -> Demands:
        """Those of all its variables."""
        return Demands.of(self.response, [self.parsed[each].source for each in self.variables])

    @cached
    def bars(self) -> tuple[ParsedBar, ...]:
        """Its group terms."""
        return tuple(map(self._parse_bar, self.terms.bars))

    def check_same_model(self, encoding: Encoding) -> None:
        """Raise unless an earlier fit's ``encoding`` has these terms."""
        earlier = list(encoding.names)
        if isinstance(encoding, TermEncoding):
            earlier = [*encoding.labels, *(offset.name for offset in encoding.offsets)]
            earlier += [f"({term.label})" for term in encoding.random]
        now = [*self.labels, *(offset.text for offset in self.terms.offsets)]
        now += [f"({_label(bar)})" for bar in self.terms.bars]
        if set(now) != set(earlier):
            raise ValueError(
                f"prior was fitted with the terms {listing(earlier)}, but this model has "
                f"{listing(now)}. Use the same for both."
            )

    def _parse_bar(self, bar: Bar) -> ParsedBar:
        keys = tuple([self.parsed[variable].source for variable in bar.group])
        names = [
            key.name if isinstance(key, Column) else variable.text
            for variable, key in zip(bar.group, keys, strict=True)
        ]
        also_fixed = []
        if () in bar.effects and len(keys) == 1:
            alone = [term[0] for term in self.terms.fixed if len(term) == 1]
            also_fixed = [each for each in alone if self.parsed[each].source == keys[0]]
        return ParsedBar(bar, ":".join(names), keys, _label(bar), tuple(also_fixed))


@lru_cache(maxsize=256)
def parse_alone(text: str, groups: tuple[str, ...]) -> Formula | None:
    """The formula with a term for each of the ``groups``, if it means the same for any data.

    Code does not: each of its names may be a column, or a variable of the caller's.
    """
    require("formulaic", "formula")
    terms = expand_alone(text)
    if terms is None:
        return None
    terms = _completed(terms, groups)
    variables = terms.response, *_variables(terms)
    if any(variable.is_code for variable in variables):
        return None
    return Formula(terms, {variable: parse_column(variable.text) for variable in variables})


def parse_for(table: Table, text: str, groups: tuple[str, ...], named: Iterable[str]) -> Formula:
    """Any formula, for this table. A ``.`` leaves out the ``groups`` and the ``named`` columns."""
    parsed = _ParsedVariables(table)
    terms = expand_alone(text)
    if terms is None:
        taken = {*groups, *named}
        terms = expand(text, [name for name in table.names if name not in taken], parsed.columns)
    return Formula(_completed(terms, groups), parsed)


class _ParsedVariables(dict[Variable, Parsed]):
    """Parses each variable when it is first asked for."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __missing__(self, variable: Variable) -> Parsed:
        parsed = self[variable] = parse_variable(variable, self.table)
        return parsed

    def columns(self, variable: Variable) -> Sequence[str]:
        return self[variable].source.columns


def _variables(terms: Terms) -> tuple[Variable, ...]:
    grouped = [term for bar in terms.bars for term in (*bar.effects, bar.group)]
    return tuple(dict.fromkeys(chain(*terms.fixed, terms.offsets, *grouped)))


@lru_cache(maxsize=256)
def _completed(terms: Terms, groups: tuple[str, ...]) -> Terms:
    """With a term for each of the ``groups``, and none twice."""
    bars = (*terms.bars, *(Bar(((),), (Variable(name),), True) for name in groups))
    return terms._replace(bars=tuple({_identity(bar): bar for bar in bars}.values()))


def _identity(bar: Bar) -> Any:
    """What a group term shares with itself written again, as a term may be."""
    correlated = bar.correlated or bar.effects == ((),)
    return frozenset(map(frozenset, bar.effects)), frozenset(bar.group), correlated


@lru_cache(maxsize=256)
def _label(bar: Bar) -> str:
    effects = [*["0"] * (() not in bar.effects), *map(spelled, bar.effects)]
    return f"{' + '.join(effects)} {'|' if _identity(bar)[2] else '||'} {spelled(bar.group)}"
