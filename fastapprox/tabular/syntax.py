"""From a formula's text to a tree, by way of formulaic's tokens."""

import ast
import re
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import NamedTuple

from fastapprox._errors import require
from fastapprox.tabular.r_names import our_spelling

_PRECEDENCE = {"~": 1, "|": 2, "||": 2, "+": 3, "-": 3, "*": 4, "/": 4, "in": 5, ":": 6, "**": 7}
BARS = ("|", "||")
BAR_FORM = "Write each group term in its own brackets and add it, as in y ~ x + (1 + x | g)."
_BACKTICKS_OR_TEXT = re.compile(r"""`([^`]+)`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_TEXT_OR_CARET = re.compile(rf"{_BACKTICKS_OR_TEXT.pattern}|\^")
_TEXT_OR_DOTTED = re.compile(rf"{_BACKTICKS_OR_TEXT.pattern}|(?<![\w.])[^\W\d]\w*(\.\w+)+")
_ALIAS = re.compile(r"\b_quoted_\d+_\b")


class Node(NamedTuple):
    """An operator and its operands; or "name", "code", "number" or "." and its text.

    A sum is one node, "+", whose operands are wrapped in "-" where they are subtracted.
    """

    kind: str
    operands: tuple["Node", ...] = ()
    text: str = ""


class Malformed(Exception):
    """Why the formula cannot be read."""


ONE = Node("number", text="1")


@lru_cache(maxsize=256)
def parse(formula: str) -> Node:
    """The formula's tree; `Malformed` if it has none."""
    return _Reader(formula).tree()


def unquoted(code: str) -> tuple[str, dict[str, str]]:
    """The code with an identifier for each name in backticks, and the name that each stands for."""
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[identifier := f"_quoted_{len(quoted)}_"] = match[1]
        return identifier

    return _BACKTICKS_OR_TEXT.sub(alias, code), quoted


def with_dotted_columns_quoted(code: str, columns: Container[str]) -> str:
    """The code with backticks around names like ``Sepal.Width``, where they are ``columns``."""

    def quoted(match: re.Match[str]) -> str:
        name = match[0]
        if match[2] is None:
            return name
        if code.startswith("(", match.end()):  # its last part is a method or a function
            name = name.rpartition(".")[0]
        while "." in name and name not in columns:
            name = name.rpartition(".")[0]
        return f"`{name}`{match[0][len(name) :]}" if "." in name else match[0]

    return _TEXT_OR_DOTTED.sub(quoted, code) if "." in code else code


def _tokens(formula: str) -> Iterator[Node]:
    errors = require("formulaic.errors", "formula")
    algorithms = require("formulaic.parser.algos", "formula")
    try:
        tokens = list(algorithms.tokenize(formula))
    except errors.FormulaicError as error:
        raise Malformed(str(error).splitlines()[0]) from error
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
            yield from (Node(symbol.replace("^", "**"), text=symbol) for symbol in symbols)
        elif kind == "context" or (kind, text) == ("value", "."):
            yield Node(text.replace("[", "(").replace("]", ")"), text=text)
        elif kind == "python":
            yield Node("code", text=_normalised(text))
        else:
            yield Node("number" if kind == "value" else "name", text=text)


def _normalised(text: str) -> str:
    """One spelling for each piece of code, so that a term is known when it is written again."""
    code, quoted = unquoted(text)
    # R's power. It is replaced as text, since Python's ^ binds more loosely.
    code = _TEXT_OR_CARET.sub(lambda match: "**" if match[0] == "^" else match[0], code)
    try:
        code = ast.unparse(ast.parse(code.strip(), mode="eval"))
    except SyntaxError as error:
        hint = our_spelling(text) or " Put a name that has spaces or signs in backticks."
        raise Malformed(f"{text!r} is not valid Python ({error.msg}).{hint}") from error
    return _ALIAS.sub(lambda alias: f"`{quoted[alias[0]]}`", code)


class _Reader:
    """A precedence-climbing parser."""

    def __init__(self, formula: str) -> None:
        self.left = [Node("end"), *reversed(list(_tokens(formula)))]

    def tree(self) -> Node:
        node = self._expression(1)
        self._expect("end")
        return node

    def _expect(self, kind: str) -> None:
        token = self.left.pop()
        if token.kind != kind:
            raise Malformed(
                "a bracket is not closed."
                if token.kind == "end"
                else f"{token.text!r} is out of place. Join terms with +, and put a name that has "
                "spaces or signs in backticks."
            )

    def _expression(self, least: int) -> Node:
        node = self._sum() if least <= _PRECEDENCE["+"] else self._operand()
        while (level := _PRECEDENCE.get(self.left[-1].kind, 0)) >= least:
            kind = self.left.pop().kind
            node = Node(kind, (node, self._expression(level + (kind != "**"))))
        return node

    def _sum(self) -> Node:
        parts: list[Node] = []
        while not parts or self.left[-1].kind in ("+", "-"):
            negative = False
            while self.left[-1].kind in ("+", "-"):
                negative ^= self.left.pop().kind == "-"
            part = self._expression(_PRECEDENCE["*"])
            if part == Node("number", text="0"):
                part = ONE
                negative = not negative
            parts.append(Node("-", (part,)) if negative else part)
        return parts[0] if len(parts) == 1 and not negative else Node("+", tuple(parts))

    def _operand(self) -> Node:
        token = self.left.pop()
        if token.kind == "(":
            node = self._expression(_PRECEDENCE["|"])
            self._expect(")")
            return Node("(", (node,))
        if token.kind == "-" and self.left[-1].kind == "number":
            return Node("number", text=f"-{self.left.pop().text}")
        if token.kind not in ("name", "code", "number", "."):
            place = "at the end" if token.kind == "end" else f"before {token.text!r}"
            bars = any(node.kind in BARS for node in (token, *self.left)) or token.kind == ")"
            raise Malformed(f"a term is missing {place}." + f" {BAR_FORM}" * bars)
        return token
