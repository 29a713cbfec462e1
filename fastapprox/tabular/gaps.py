"""Which missing values a piece of Python deals with itself, as ``x.fillna(0)`` does."""

import ast
import operator
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from fastapprox._types import Array
from fastapprox.tabular.table import Table


class Need(NamedTuple):
    """A row is missing if it has none of ``lacking`` and all of ``having``."""

    lacking: frozenset[str]
    having: frozenset[str] = frozenset()

    @classmethod
    def of(cls, column: str) -> "Need":
        """The need for a column in every row."""
        return cls(frozenset([column]))

    @property
    def name(self) -> str:
        """For messages."""
        return " and ".join(sorted(self.lacking))

    def unmet(self, table: Table) -> Array:
        """Which rows are missing."""
        gaps = [table.column(name).missing() for name in self.lacking]
        gaps += [~table.column(name).missing() for name in self.having]
        return reduce(operator.and_, gaps)


Needs: TypeAlias = tuple[Need, ...]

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
    found = dict.fromkeys(_needs(tree, variables))
    return tuple(need for need in found if len(need.lacking) > 1 or not need.lacking <= trusted)


def _both(some: list[Need], others: list[Need]) -> list[Need]:
    return [Need(a.lacking | b.lacking, a.having | b.having) for a in some for b in others]


def _needs(node: ast.AST, variables: Mapping[str, str]) -> list[Need]:
    def of(*nodes: ast.AST) -> list[Need]:
        return [need for each in nodes for need in _needs(each, variables)]

    if isinstance(node, ast.Name):
        return [Need.of(variables[node.id])] if node.id in variables else []
    if _calls(node, _FILLS):
        subject, *fill = _operands(node)
        if not any(isinstance(n, ast.Compare) or _calls(n, _HIDE_GAPS) for n in ast.walk(subject)):
            return _both(of(subject), of(*fill))
    if _calls(node, ("where",)) and len(operands := _operands(node)) == 3:
        method = not _calls(operands[0], _TESTS)  # x.where(test, y) is where(test, x, y)
        test, *branches = (operands[1], *operands[::2]) if method else operands
        if _calls(test, _TESTS):
            absent, present = branches if _calls(test, _IS_MISSING) else branches[::-1]
            # Only a gap in a column that is tested as it stands is sure to take the other branch.
            asked = ast.walk(_operands(test)[0])
            plain = not any(isinstance(each, ast.Call | ast.Compare) for each in asked)
            tested = frozenset(name for need in of(test) for name in need.lacking if plain)
            return _both(of(test), of(absent)) + _both([Need(frozenset(), tested)], of(present))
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
