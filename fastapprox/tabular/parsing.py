"""Turn the Python inside a formula into expressions. This runs at fitting only."""

import ast
import builtins
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import caller, warn
from fastapprox.tabular.clocks import Clock
from fastapprox.tabular.elementwise import INEQUALITIES
from fastapprox.tabular.expressions import (
    FUNCTIONS,
    STATEFUL,
    Call,
    Column,
    Constant,
    Expression,
    Python,
    as_json,
    transforms,
)
from fastapprox.tabular.gaps import needs
from fastapprox.tabular.grammar import Variable
from fastapprox.tabular.labels import fold
from fastapprox.tabular.r_names import SAME_AS_IN_R, our_spelling
from fastapprox.tabular.syntax import unquoted, with_dotted_columns_quoted
from fastapprox.tabular.table import Table

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.BitAnd: "logical_and",
    ast.BitOr: "logical_or",
    ast.Invert: "logical_not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_Q = re.compile(r"""\bQ\((?:'([^']+)'|"([^"]+)")\)""")
_OFFSET_FORM = " An offset is a term of its own, with one argument: + offset(log(days))."


class Parsed(NamedTuple):
    """A factor's expression, and what ``C(...)`` around it said, if it was there."""

    source: Expression
    declared: bool = False
    contrasts: Any = None
    levels: Any = None


class _NotData(Exception):
    """The expression is beyond what the interpreter runs."""


def _caller_scope() -> Mapping[str, Any]:
    """The variables at the user's call, where a formula's own functions and constants live."""
    frame = caller()[0]
    return ChainMap(dict(frame.f_locals), frame.f_globals)


def parse_variable(variable: Variable, table: Table) -> Parsed:
    """Read a column's name, or code; ``offset(x)`` gives ``x``."""
    if not variable.is_code:
        table.require([variable.text], "the formula")
        return parse_column(variable.text)
    return _Parser(variable.text, table, _caller_scope()).parse()


def parse_column(name: str) -> Parsed:
    """A column as it stands."""
    return Parsed(_column(name))


_column = lru_cache(maxsize=1024)(Column)  # so that its needs are found once


class _Code(NamedTuple):
    """What a piece of code is, whatever the data and the caller.

    Attributes
    ----------
    tree : ast.expr
    quoted : dict
        The column for which each alias of a name in backticks stands.
    names : dict
        By the id of each node, the names at or under it.
    called : set of int
        The ids of the nodes that are called.
    bound : set of str
        A lambda's arguments, which are neither columns nor the caller's.
    """

    tree: ast.expr
    quoted: dict[str, str]
    names: dict[int, list[ast.Name]]
    called: set[int]
    bound: set[str]


@lru_cache(maxsize=1024)
def _read_code(text: str) -> _Code:
    code, quoted = unquoted(_Q.sub(lambda name: f"`{name[1] or name[2]}`", text))
    tree = ast.parse(code, mode="eval").body
    match tree:
        case ast.Call(ast.Name("offset"), [argument], []):
            tree = argument
    nodes = list(ast.walk(tree))
    names = {id(node): [n for n in ast.walk(node) if isinstance(n, ast.Name)] for node in nodes}
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    return _Code(tree, quoted, names, called, bound)


@cache
def _last_resorts() -> dict[str, Any]:
    """The names that mean something unless the caller has them."""
    numpy = {name: getattr(np, name) for name in FUNCTIONS - STATEFUL}
    return {"factor": transforms()["C"], **SAME_AS_IN_R, **numpy, **vars(builtins)}


@cache
def _listed_functions() -> dict[int, str]:
    """The name of each function that the interpreter runs, by its id."""
    listed = [*FUNCTIONS, "C", "I", "exp10"]
    names = {id(transforms().get(name) or getattr(np, name)): name for name in listed}
    return names | {id(builtins.abs): "abs"}


def _meanings(names: list[ast.Name], scope: Mapping[str, Any]) -> dict[str, Any]:
    """The values of those names that have one."""
    found = {}
    for name in {node.id for node in names}:
        # A notebook's C = 1.0 or scale = 2 must not hide the formula's functions.
        if name in transforms() and not (name in scope and callable(scope[name])):
            found[name] = transforms()[name]
        elif name in scope:
            found[name] = scope[name]
        elif name in _last_resorts():
            found[name] = _last_resorts()[name]
    return found


class _Parser:
    def __init__(self, text: str, table: Table, scope: Mapping[str, Any]) -> None:
        self.text = text
        self.table = table
        self.code = _read_code(with_dotted_columns_quoted(text, table))
        self.names = _meanings(self._names_in(self.code.tree), scope)

    def parse(self) -> Parsed:
        self._check()
        node = self.code.tree
        if not (isinstance(node, ast.Call) and self._function(node) == "C" and node.args):
            return Parsed(self._expression(node))
        options = {keyword.arg: self._value(keyword.value) for keyword in node.keywords}
        contrasts = self._value(node.args[1]) if node.args[1:] else options.pop("contrasts", None)
        levels = options.pop("levels", None)
        if options or node.args[2:]:
            raise ValueError(f"In the formula's {self.text!r}, C takes only contrasts and levels.")
        return Parsed(self._expression(node.args[0]), True, contrasts, levels)

    def _check(self) -> None:
        self.table.require(self.code.quoted.values(), "the formula")
        for node in self._names_in(self.code.tree):
            if (
                node.id not in self.code.bound
                and node.id not in self.names
                and not self._column(node)
            ):
                if id(node) in self.code.called:
                    hint = _OFFSET_FORM if node.id == "offset" else our_spelling(f"{node.id}(")
                    raise ValueError(f"The formula calls {node.id}, which is not defined.{hint}")
                self.table.require([node.id], "the formula")
        if not self._variables(self.code.tree):
            raise ValueError(
                f"The formula's {self.text!r} uses no column of {self.table.argument}. "
                "Add its values to the frame as a column."
            )

    def _column(self, node: ast.AST) -> str | None:
        """The column that a node names. In ``scale(scale)`` only the inner name is one."""
        if not isinstance(node, ast.Name) or id(node) in self.code.called:
            return None
        return self.code.quoted.get(node.id, node.id if node.id in self.table else None)

    def _names_in(self, tree: ast.AST) -> list[ast.Name]:
        return self.code.names.get(id(tree), [])

    def _variables(self, tree: ast.AST) -> dict[str, str]:
        names = self._names_in(tree)
        return {node.id: column for node in names if (column := self._column(node))}

    def _value(self, node: ast.expr) -> Any:
        """Evaluate a part that reads no column."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id in self.names:
            return self.names[node.id]
        try:
            return eval(
                compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval"),
                {},
                self.names,
            )
        except Exception as error:
            raise ValueError(f"Cannot compute the formula's {self.text!r}: {error}") from error

    def _function(self, call: ast.Call) -> str | None:
        """The listed name of the function called, known by identity, so ``numpy.log`` counts."""
        if self._variables(call.func):
            return None
        return _listed_functions().get(id(self._value(call.func)))

    def _expression(self, node: ast.expr) -> Expression:
        try:
            return self._data(node)
        except _NotData:
            variables = self._variables(node)
            source = ast.unparse(node)
            used = {name.id for name in self._names_in(node)} - set(variables)
            used -= self.code.bound - self.names.keys()
            values = {n: self.names[n] for n in used if self.names[n] is not transforms().get(n)}
            modules = {n: v.__name__ for n, v in values.items() if isinstance(v, ModuleType)}
            scope = {name: value for name, value in values.items() if name not in modules}
            found = {name: self.table.column(name).categories() for name in variables.values()}
            declared = {name: each for name, each in found.items() if each and each.labels}
            clocks = self._clocks(set(variables.values()) - declared.keys(), source, scope)
            required = needs(node, variables)
            return Python(source, variables, scope, modules, required, declared, clocks)

    def _clocks(self, columns: Iterable[str], source: str, scope: Any) -> dict[str, Clock]:
        found = {name: Clock.for_code(self.table.series(name), source, scope) for name in columns}
        return {name: clock for name, clock in found.items() if clock}

    def _constant(self, node: ast.expr) -> Any:
        if self._variables(node):
            raise _NotData
        try:
            return as_json(self._value(node))
        except TypeError as error:
            raise _NotData from error

    def _data(self, node: ast.expr) -> Expression:
        if not self._variables(node):
            return Constant(self._constant(node))
        if column := self._column(node):
            return _column(column)
        match node:
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return self._elementwise(_OPERATORS[type(op)], [left, right])
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._elementwise(_OPERATORS[type(op)], [operand])
            case ast.Call(ast.Attribute(value, "isin"), [members], []):
                self._constant(members)  # or else it is not data
                return self._elementwise("isin", [value, members])
            case ast.Call(_, arguments, keywords):
                function = self._function(node)
                if function in STATEFUL:
                    options = {str(k.arg): self._constant(k.value) for k in keywords}
                    settings = (Constant(self._constant(each)) for each in arguments[1:])
                    return Call(function, (*map(self._data, arguments[:1]), *settings), options)
                if function == "I" and len(arguments) == 1:
                    return self._data(arguments[0])
                if function == "exp10" and len(arguments) == 1:
                    return self._elementwise("power", [ast.Constant(10.0), *arguments])
                if function == "isin" and any(map(self._variables, arguments[1:])):
                    raise _NotData  # membership of another column looks at all its rows
                if function in FUNCTIONS and not keywords:
                    return self._elementwise(function, arguments)
        raise _NotData

    def _elementwise(self, function: str, nodes: list[ast.expr]) -> Call:
        arguments = tuple(self._data(node) for node in nodes)
        for node, argument in zip(nodes, arguments, strict=True):
            if function != "isin" and isinstance(argument, Constant) and np.ndim(argument.value):
                raise ValueError(
                    f"In the formula's {self.text!r}, {ast.unparse(node)} is an array from outside "
                    f"{self.table.argument}. Add it to the frame, so that new rows can have it too."
                )
        if function.startswith("logical_") and any(isinstance(n, ast.Constant) for n in nodes):
            raise ValueError(
                f"In the formula's {self.text!r}, & and | join conditions, and bind more tightly "
                "than a comparison. Put each in its own brackets, as in (x > 1) & (z < 2)."
            )
        if function in ("equal", "not_equal", "isin"):
            self._check_labels(arguments)
        order = self._order(arguments) if function in INEQUALITIES else None
        return Call(function, arguments, {} if order is None else {"order": order})

    def _check_labels(self, sides: tuple[Expression, ...]) -> None:
        """Warn of a label that matches no row, but would if it were spelled as the data are."""
        match sides:
            case (Column(name), Constant(value)) | (Constant(value), Column(name)) if (
                self.table.column(name).is_text()
            ):
                found = self.table.each(lambda part: part.column(name).factorized.labels.tolist())
                labels = dict.fromkeys(label for each in found for label in each)
                absent = {
                    fold(label): label for label in np.ravel(value).tolist() if label not in labels
                }
                for label in labels if absent else ():
                    if fold(label) in absent:
                        warn(
                            f"In the formula's {self.text!r}, {absent[fold(label)]!r} matches no "
                            f"row, though {name!r} has {label!r}. Spell them alike."
                        )

    def _order(self, sides: tuple[Expression, ...]) -> list[Any] | None:
        """The declared order by which ``<`` compares, unless the values' own order is meant."""
        for side in sides:
            labels, ordered = side.categories(self.table) or ([], False)
            text = all(isinstance(label, str) for label in labels)
            if not (text or all(isinstance(label, int | float) for label in labels)):
                continue  # dates and intervals order themselves
            if ordered and (text or labels != sorted(labels)):
                return labels
            if text and labels != sorted(labels):
                raise ValueError(
                    f"The formula's {self.text!r} compares categories, {listing(labels)}, that are "
                    "not declared as ordered. Declare them so, or list them with .isin([...])."
                )
        constants = (side.value for side in sides if isinstance(side, Constant))
        if any(isinstance(value, str) and value[:1].isalpha() for value in constants):
            warn(
                f"The formula's {self.text!r} compares text by the alphabet. For another order, "
                "make the column an ordered categorical."
            )
        return None
