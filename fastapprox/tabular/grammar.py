"""Wilkinson's notation with lme4's bars: from a formula to lists of terms.

Formulaic's own algebra has no bars, and lets a term vanish, or a subtraction do nothing, without a
word.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

from fastapprox._errors import warn
from fastapprox.tabular.syntax import BAR_FORM, BARS, ONE, Malformed, Node, parse

_MOST_TERMS = 2**20


class Variable(NamedTuple):
    """A column's name, or Python code, as the formula spells it."""

    text: str
    is_code: bool = False


Term: TypeAlias = tuple[Variable, ...]  # a product; the empty one is the intercept


class Bar(NamedTuple):
    """``(effects | group)``, for one grouping factor."""

    effects: tuple[Term, ...]
    group: Term
    correlated: bool


class Terms(NamedTuple):
    """A formula, expanded. ``fixed`` is ordered by degree, so an intercept comes first."""

    response: Variable
    fixed: tuple[Term, ...]
    bars: tuple[Bar, ...]
    offsets: tuple[Variable, ...]


def spelled(term: Term) -> str:
    """A term as a formula writes it."""
    return ":".join(variable.text for variable in term) or "1"


def expand(
    formula: str,
    available: Sequence[str],
    columns_of: Callable[[Variable], Sequence[str]],
) -> Terms:
    """The terms of ``formula``, in which ``.`` is the ``available`` columns with no other part.

    ``columns_of`` gives the columns that a variable reads, and raises if the data lack one.
    """
    with _reading(formula):
        return _expand(parse(formula), available, columns_of)


@lru_cache(maxsize=256)
def expand_alone(formula: str) -> Terms | None:
    """The terms, if they are the same for any data."""
    with _reading(formula):
        tree = parse(formula)
        return None if _depends_on_columns(tree) else _expand(tree, (), lambda variable: ())


@contextmanager
def _reading(formula: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise ValueError(f"Cannot read the formula {formula!r}: {error}") from None


def _depends_on_columns(node: Node) -> bool:
    """A dot does, and so does a subtraction, which may spell its term another way."""
    if node.kind == "." or (node.kind == "-" and node.operands != (ONE,)):
        return True
    return any(map(_depends_on_columns, node.operands))


_Set: TypeAlias = dict[frozenset[Variable], Term]  # in order of writing; a:b is b:a


def _set(terms: Iterable[Term]) -> _Set:
    found: _Set = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    return found


def _bare(node: Node) -> Node:
    return _bare(node.operands[0]) if node.kind == "(" else node


def _addends(node: Node) -> list[Node]:
    return list(node.operands) if node.kind == "+" else [node]


def _top_addends(node: Node) -> list[Node]:
    """With the brackets of ``((1 | g) + (1 | h))`` opened, which only gather group terms."""
    found = []
    for addend in _addends(node):
        inner = _bare(addend)
        gathered = _top_addends(inner) if addend.kind == "(" and inner.kind == "+" else []
        is_sum = all(each.kind != "-" for each in gathered)
        found += gathered if is_sum and any(map(_is_bar, gathered)) else [addend]
    return found


def _is_bar(node: Node) -> bool:
    return node.kind == "(" and _bare(node).kind in BARS


def _is_offset(node: Node) -> bool:
    return node.kind == "code" and node.text.startswith("offset(")


def _expand(
    tree: Node, available: Sequence[str], columns_of: Callable[[Variable], Sequence[str]]
) -> Terms:
    if tree.kind != "~" or tree.operands[0].kind == "~":
        raise Malformed('it must have the form "y ~ terms".')
    left = _bare(tree.operands[0])
    right = tree.operands[1]
    if left.kind not in ("name", "code"):
        raise Malformed(
            "it must have one response. For successes out of a total, pass trials=; for "
            "arithmetic, write I(...)."
        )
    response = _variable(left)
    fixed = []
    bars = []
    offsets = []
    for node in _top_addends(right):
        if _is_bar(node):
            bars.append(_bare(node))
        elif _is_offset(_bare(node)):
            offsets.append(_variable(_bare(node)))
        else:
            fixed.append(node)

    groups = [_Algebra((), columns_of).terms(bar.operands[1]).values() for bar in bars]
    if not all(terms and all(terms) for terms in groups):
        raise Malformed(f"a grouping column must follow the bar. {BAR_FORM}")
    others = [response, *offsets, *(v for terms in groups for term in terms for v in term)]
    taken = {name for variable in others for name in columns_of(variable)}
    algebra = _Algebra([name for name in available if name not in taken], columns_of)
    expanded = []
    for bar, terms in zip(bars, groups, strict=True):
        if not (effects := algebra.model(_addends(bar.operands[0]))):
            raise Malformed(f"a group term has no effect before its bar. {BAR_FORM}")
        expanded += [Bar(effects, group, bar.kind == "|") for group in terms]
    return Terms(response, algebra.model(fixed), tuple(expanded), tuple(dict.fromkeys(offsets)))


def _variable(node: Node) -> Variable:
    return Variable(node.text, node.kind == "code")


class _Algebra:
    """Sets of terms, and what each operator does to them."""

    def __init__(self, dot: Sequence[str], columns_of: Callable[[Variable], Sequence[str]]) -> None:
        self.dot = dot
        self.columns_of = columns_of

    def model(self, addends: Sequence[Node]) -> tuple[Term, ...]:
        """A sum that has an intercept unless it says otherwise."""
        return tuple(sorted(self._sum([ONE, *addends], True).values(), key=len))

    def terms(self, node: Node) -> _Set:
        if _is_offset(node):
            raise Malformed(f"{node.text} can only be added to the fixed terms.")
        match node.kind:
            case "name" | "code":
                return _set([(_variable(node),)])
            case "number" if node == ONE:
                return _set([()])
            case "number":
                raise _scaled(node.text)
            case ".":
                return _set((Variable(name),) for name in self.dot)
            case "(":
                return self.terms(node.operands[0])
            case "+":
                return self._sum(node.operands, False)
            case "**":
                return self._power(self.terms(node.operands[0]), _bare(node.operands[1]))
            case "|" | "||":
                raise Malformed(f"a bar is out of place. {BAR_FORM}")
        left, right = map(self.terms, node.operands)
        if len(left) == len(right) == 1 and (twice := next(iter(left)) & next(iter(right))):
            raise _squared(min(twice).text, "2")
        if node.kind == ":":
            return _product(left, right)
        if node.kind == "*":
            return _set([*left.values(), *right.values(), *_product(left, right).values()])
        if node.kind == "in":
            return _product(left, _merged(right))
        return _set([*left.values(), *_product(_merged(left), right).values()])

    def _power(self, base: _Set, exponent: Node) -> _Set:
        if exponent.kind != "number" or not exponent.text.isdigit() or not int(exponent.text):
            raise Malformed(
                "** crosses terms, and takes a positive integer. For a power, write I(x ** 0.5)."
            )
        degree = int(exponent.text)
        if len(base) == 1 and degree > 1:
            raise _squared(spelled(*base.values()), exponent.text)
        return reduce(_product, [base] * min(degree, len(base) + 1))

    def _sum(self, addends: Sequence[Node], whole: bool) -> _Set:
        total: _Set = {}
        for node in addends:
            if node.kind != "-":
                for key, term in self.terms(node).items():
                    total.setdefault(key, term)
                continue
            for key, term in self.terms(node.operands[0]).items():
                if key in total:
                    del total[key]
                elif not whole and not (term and total):
                    raise Malformed(
                        f"- {spelled(term)} in brackets removes nothing. Write it outside them."
                    )
                elif term:
                    self._subtract_alike(term, total)
        return total

    def _subtract_alike(self, term: Term, total: _Set) -> None:
        """Remove ``g`` for ``C(g)`` or ``Q("g")``, or say that there is nothing to remove."""
        columns = self._columns(term)
        alike = {key: other for key, other in total.items() if self._columns(other) == columns}
        same = [key for key, other in alike.items() if all(map(_is_column, (*term, *other)))]
        for key in same:
            del total[key]
        if alike and not same:
            raise Malformed(
                f"- {spelled(term)} removes nothing, since the term is "
                f"{spelled(next(iter(alike.values())))}. Spell it as it was added."
            )
        if not alike and not self._dot_omits(columns):
            warn(f"The formula's - {spelled(term)} removes nothing: no such term comes before it.")

    def _dot_omits(self, columns: frozenset[str]) -> bool:
        """Whether these have another part, such as weights, so that ``.`` left them out."""
        return columns.isdisjoint(self.dot)

    def _columns(self, term: Term) -> frozenset[str]:
        return frozenset(name for variable in term for name in self.columns_of(variable))


def _is_column(variable: Variable) -> bool:
    """Whether it is a column as it stands, however quoted or coded."""
    pattern = r"((?:C|factor)\()?(\w+|`[^`]+`|Q\('[^']+'\))(?(1)(, .*)?\))"
    return not variable.is_code or bool(re.fullmatch(pattern, variable.text))


def _merged(terms: _Set) -> _Set:
    """The one product of all their variables, within which another term is nested."""
    return _set([tuple(dict.fromkeys(variable for term in terms.values() for variable in term))])


def _product(left: _Set, right: _Set) -> _Set:
    if frozenset() in left or frozenset() in right:
        raise _scaled("1")
    if len(left) * len(right) > _MOST_TERMS:
        raise Malformed(
            f"it crosses {len(left):,} terms with {len(right):,}, which is more than "
            f"{_MOST_TERMS:,} products. Name the interactions that matter."
        )
    return _set(tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())


def _scaled(number: str) -> Malformed:
    return Malformed(
        f"it uses {number} as a variable. For arithmetic write I(2 * x), and for a column of that "
        "name use backticks."
    )


def _squared(text: str, power: str) -> Malformed:
    return Malformed(
        f"it crosses {text} with itself, which in a formula is just {text}. For a power, write "
        f"I({text}**{power})."
    )
