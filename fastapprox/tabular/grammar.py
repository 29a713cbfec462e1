"""Wilkinson's notation with lme4's bars: from a formula's text to lists of terms.

Formulaic cuts the text into tokens. The algebra is done here, since formulaic's has no bars, and
lets a term vanish, or a subtraction do nothing, without a word.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from fastapprox._errors import require, warn

_PRECEDENCE = {"~": 1, "|": 2, "||": 2, "+": 3, "-": 3, "*": 4, "/": 4, "in": 4, ":": 5, "**": 6}
_BARS = ("|", "||")
_BAR_FORM = "Write each group term in its own brackets and add it, as in y ~ x + (1 + x | g)."
_MOST_TERMS = 2**20
_BACKTICKS_OR_TEXT = re.compile(r"""`([^`]+)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_ALIAS = re.compile(r"\b_quoted_\d+_\b")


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


class _Node(NamedTuple):
    """An operator and its operands; or "name", "code", "number" or "." and its text.

    A sum is one node, "+", whose operands are wrapped in "-" where they are subtracted.
    """

    kind: str
    operands: tuple["_Node", ...] = ()
    text: str = ""


class _Malformed(Exception):
    """Why the formula cannot be read."""


def spelled(term: Term) -> str:
    """A term as a formula writes it."""
    return ":".join(variable.text for variable in term) or "1"


def unquoted(code: str) -> tuple[str, dict[str, str]]:
    """The code with an identifier for each name in backticks, and the name that each stands for."""
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[identifier := f"_quoted_{len(quoted)}_"] = match[1]
        return identifier

    return _BACKTICKS_OR_TEXT.sub(alias, code), quoted


def expand(
    formula: str,
    available: Sequence[str],
    columns_of: Callable[[Variable], Sequence[str]],
) -> Terms:
    """The terms of ``formula``, in which ``.`` is the ``available`` columns with no other part.

    ``columns_of`` gives the columns that a variable reads, and raises if the data lack one.
    """
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string like "y ~ x", not a {type(formula).__name__}.')
    try:
        return _expand(_Reader(formula).tree(), available, columns_of)
    except _Malformed as error:
        raise ValueError(f"Cannot read the formula {formula!r}: {error}") from None


def _tokens(formula: str) -> Iterator[_Node]:
    errors = require("formulaic.errors", "formula")
    algorithms = require("formulaic.parser.algos", "formula")
    try:
        tokens = list(algorithms.tokenize(formula))
    except errors.FormulaicError as error:
        raise _Malformed(str(error).splitlines()[0]) from error
    pieces: list[tuple[str, str]] = []
    for token in tokens:
        # Formulaic ends a piece of code at its first closing bracket, even in x.f().g().
        if pieces and pieces[-1][0] == "python" and re.match(r"\.[^\W\d]", token.token):
            pieces[-1] = "python", pieces[-1][1] + token.token
        else:
            pieces.append((token.kind.value, token.token))
    for kind, text in pieces:
        if kind == "operator":
            symbols = re.findall(r"\*\*|\|\||\w+|\S", text)
            yield from (_Node(symbol.replace("^", "**"), text=symbol) for symbol in symbols)
        elif kind == "context" or (kind, text) == ("value", "."):
            yield _Node(text.replace("[", "(").replace("]", ")"), text=text)
        else:
            yield _Node({"python": "code", "value": "number"}.get(kind, "name"), text=text)


class _Reader:
    """A precedence-climbing parser."""

    def __init__(self, formula: str) -> None:
        self.left = [_Node("end"), *reversed(list(_tokens(formula)))]

    def tree(self) -> _Node:
        node = self._expression(1)
        self._expect("end")
        return node

    def _expect(self, kind: str) -> None:
        token = self.left.pop()
        if token.kind != kind:
            raise _Malformed(
                "a bracket is not closed."
                if token.kind == "end"
                else f"{token.text!r} is out of place. Join terms with +, and put a name that has "
                "spaces or signs in backticks."
            )

    def _expression(self, least: int) -> _Node:
        node = self._sum() if least <= _PRECEDENCE["+"] else self._operand()
        while (level := _PRECEDENCE.get(self.left[-1].kind, 0)) >= least:
            kind = self.left.pop().kind
            node = _Node(kind, (node, self._expression(level + (kind != "**"))))
        return node

    def _sum(self) -> _Node:
        parts: list[_Node] = []
        while not parts or self.left[-1].kind in ("+", "-"):
            negative = False
            while self.left[-1].kind in ("+", "-"):
                negative ^= self.left.pop().kind == "-"
            part = self._expression(_PRECEDENCE["*"])
            if part == _Node("number", text="0"):
                part, negative = _ONE, not negative
            parts.append(_Node("-", (part,)) if negative else part)
        return parts[0] if len(parts) == 1 and not negative else _Node("+", tuple(parts))

    def _operand(self) -> _Node:
        token = self.left.pop()
        if token.kind == "(":
            node = self._expression(_PRECEDENCE["|"])
            self._expect(")")
            return _Node("(", (node,))
        if token.kind == "-" and self.left[-1].kind == "number":
            return _Node("number", text=f"-{self.left.pop().text}")
        if token.kind not in ("name", "code", "number", "."):
            place = "at the end" if token.kind == "end" else f"before {token.text!r}"
            bars = any(node.kind in _BARS for node in (token, *self.left)) or token.kind == ")"
            raise _Malformed(f"a term is missing {place}." + f" {_BAR_FORM}" * bars)
        return token


_ONE = _Node("number", text="1")
_Set: TypeAlias = dict[frozenset[Variable], Term]  # in order of writing; a:b is b:a


def _set(terms: Iterable[Term]) -> _Set:
    found: _Set = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    return found


def _bare(node: _Node) -> _Node:
    return _bare(node.operands[0]) if node.kind == "(" else node


def _addends(node: _Node) -> list[_Node]:
    return list(node.operands) if node.kind == "+" else [node]


def _is_offset(node: _Node) -> bool:
    return node.kind == "code" and node.text.startswith("offset(")


def _expand(
    tree: _Node, available: Sequence[str], columns_of: Callable[[Variable], Sequence[str]]
) -> Terms:
    if tree.kind != "~" or tree.operands[0].kind == "~":
        raise _Malformed('it must have the form "y ~ terms".')
    left, right = _bare(tree.operands[0]), tree.operands[1]
    if left.kind not in ("name", "code"):
        raise _Malformed(
            "it must have one response. For successes out of a total, pass trials=; for "
            "arithmetic, write I(...)."
        )
    response = _variable(left)
    fixed, bars, offsets = [], [], []
    for node in _addends(right):
        if node.kind == "(" and _bare(node).kind in _BARS:
            bars.append(_bare(node))
        elif _is_offset(_bare(node)):
            offsets.append(_variable(_bare(node)))
        else:
            fixed.append(node)

    groups = [_Algebra((), columns_of).terms(bar.operands[1]).values() for bar in bars]
    if not all(terms and all(terms) for terms in groups):
        raise _Malformed(f"a grouping column must follow the bar. {_BAR_FORM}")
    others = [response, *offsets, *(v for terms in groups for term in terms for v in term)]
    taken = {name for variable in others for name in columns_of(variable)}
    algebra = _Algebra([name for name in available if name not in taken], columns_of)
    expanded = []
    for bar, terms in zip(bars, groups, strict=True):
        if not (effects := algebra.model(_addends(bar.operands[0]))):
            raise _Malformed(f"a group term has no effect before its bar. {_BAR_FORM}")
        expanded += [Bar(effects, group, bar.kind == "|") for group in terms]
    return Terms(response, algebra.model(fixed), tuple(expanded), tuple(dict.fromkeys(offsets)))


def _variable(node: _Node) -> Variable:
    if node.kind == "name":
        return Variable(node.text)
    code, quoted = unquoted(node.text)
    try:
        code = ast.unparse(ast.parse(code.strip(), mode="eval"))  # one spelling for each term
        return Variable(_ALIAS.sub(lambda alias: f"`{quoted[alias[0]]}`", code), True)
    except SyntaxError as error:
        raise _Malformed(f"{node.text!r} is not valid Python ({error.msg}).") from error


class _Algebra:
    """Sets of terms, and what each operator does to them."""

    def __init__(self, dot: Sequence[str], columns_of: Callable[[Variable], Sequence[str]]) -> None:
        self.dot, self.columns_of = dot, columns_of

    def model(self, addends: Sequence[_Node]) -> tuple[Term, ...]:
        """A sum that has an intercept unless it says otherwise."""
        return tuple(sorted(self._sum([_ONE, *addends], True).values(), key=len))

    def terms(self, node: _Node) -> _Set:
        if _is_offset(node):
            raise _Malformed(f"{node.text} can only be added to the fixed terms.")
        match node.kind:
            case "name" | "code":
                return _set([(_variable(node),)])
            case "number" if node == _ONE:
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
                raise _Malformed(f"a bar is out of place. {_BAR_FORM}")
        left, right = map(self.terms, node.operands[:: -1 if node.kind == "in" else 1])
        if len(left) == len(right) == 1 and (twice := next(iter(left)) & next(iter(right))):
            raise _squared(min(twice).text, "2")
        if node.kind == ":":
            return _product(left, right)
        if node.kind == "*":
            return _set([*left.values(), *right.values(), *_product(left, right).values()])
        parent = tuple(dict.fromkeys(variable for term in left.values() for variable in term))
        return _set([*left.values(), *_product(_set([parent]), right).values()])

    def _power(self, base: _Set, exponent: _Node) -> _Set:
        if exponent.kind != "number" or not exponent.text.isdigit() or not int(exponent.text):
            raise _Malformed(
                "** crosses terms, and takes a positive integer. For a power, write I(x ** 0.5)."
            )
        degree = int(exponent.text)
        if len(base) == 1 and degree > 1:
            raise _squared(spelled(*base.values()), exponent.text)
        return reduce(_product, [base] * min(degree, len(base) + 1))

    def _sum(self, addends: Sequence[_Node], whole: bool) -> _Set:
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
                    raise _Malformed(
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
            raise _Malformed(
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
    pattern = r"(C\()?(\w+|`[^`]+`|Q\('[^']+'\))(?(1)(, .*)?\))"
    return not variable.is_code or bool(re.fullmatch(pattern, variable.text))


def _product(left: _Set, right: _Set) -> _Set:
    if frozenset() in left or frozenset() in right:
        raise _scaled("1")
    if len(left) * len(right) > _MOST_TERMS:
        raise _Malformed(
            f"it crosses {len(left):,} terms with {len(right):,}, which is more than "
            f"{_MOST_TERMS:,} products. Name the interactions that matter."
        )
    return _set(tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())


def _scaled(number: str) -> _Malformed:
    return _Malformed(
        f"it uses {number} as a variable. For arithmetic write I(2 * x), and for a column of that "
        "name use backticks."
    )


def _squared(text: str, power: str) -> _Malformed:
    return _Malformed(
        f"it crosses {text} with itself, which in a formula is just {text}. For a power, write "
        f"I({text}**{power})."
    )
