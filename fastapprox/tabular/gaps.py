"""Which missing values a piece of Python deals with itself, as ``x.fillna(0)`` does."""

import ast
from collections.abc import Mapping
from typing import TypeAlias

# A row is missing if it lacks every column of any one of these sets.
Needs: TypeAlias = tuple[tuple[str, ...], ...]

_IS_MISSING = ("isna", "isnull", "isnan")
_TESTS = (*_IS_MISSING, "notna", "notnull")
_FILLS = ("fillna", "combine_first", "nan_to_num")
# These turn a gap into False or "nan", which no later filling finds.
_HIDE_GAPS = ("isin", "between", "astype", "where", "eq", "ne", "lt", "le", "gt", "ge")


def needs(tree: ast.expr, variables: Mapping[str, str]) -> Needs:
    """What the code cannot do without. ``variables`` gives the column for each of its names."""
    # Code that asks whether a column is missing is trusted with that column, and no other.
    subjects = (_operands(node)[0] for node in ast.walk(tree) if _calls(node, _TESTS))
    tested = {n.id for subject in subjects for n in ast.walk(subject) if isinstance(n, ast.Name)}
    trusted = {variables[name] for name in tested if name in variables}
    found = (need for need in _needs(tree, variables) if not (len(need) == 1 and need <= trusted))
    return tuple(dict.fromkeys(tuple(sorted(need)) for need in found))


def _needs(node: ast.AST, variables: Mapping[str, str]) -> list[frozenset[str]]:
    def of(*nodes: ast.AST) -> list[frozenset[str]]:
        return [need for each in nodes for need in _needs(each, variables)]

    if isinstance(node, ast.Name):
        return [frozenset([variables[node.id]])] if node.id in variables else []
    if _calls(node, _FILLS):
        subject, *fill = _operands(node)
        if not any(isinstance(n, ast.Compare) or _calls(n, _HIDE_GAPS) for n in ast.walk(subject)):
            return [first | second for first in of(subject) for second in of(*fill)]
    if _calls(node, ("where",)) and len(operands := _operands(node)) == 3:
        method = not _calls(operands[0], _TESTS)  # x.where(test, y) is where(test, x, y)
        test, *branches = (operands[1], *operands[::2]) if method else operands
        if _calls(test, _TESTS):
            absent, present = branches if _calls(test, _IS_MISSING) else branches[::-1]
            return [first | second for first in of(test) for second in of(absent)] + of(present)
    return of(*ast.iter_child_nodes(node))


def _calls(node: ast.AST, names: tuple[str, ...]) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return name in names and bool(_operands(node))
    return False


def _operands(call: ast.AST) -> list[ast.expr]:
    """The arguments, after the object if it is a method's and no module's."""
    assert isinstance(call, ast.Call)
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    match call.func:
        case ast.Attribute(ast.Name("np" | "numpy" | "pd" | "pandas")) | ast.Name():
            return given
        case ast.Attribute(subject):
            return [subject, *given]
    return given
