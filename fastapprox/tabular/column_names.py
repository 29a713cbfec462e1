"""The names of a design's columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from fastapprox._arguments import listing
from fastapprox._cached import cached
from fastapprox.tabular.groups import GroupTerm


class ColumnNames(Sequence[str]):
    """The ``fixed`` names, then those of the ``groups``. It compares equal to the tuple of them.

    Group effects are spelled out on first use, since that takes longer than encoding them.
    """

    def __init__(self, fixed: tuple[str, ...], groups: tuple[GroupTerm, ...]) -> None:
        self._fixed = fixed
        self._groups = groups
        self._count = len(fixed)
        for term in groups:
            self._count += term.width

    @cached
    def _all(self) -> tuple[str, ...]:
        return tuple(chain(self._fixed, *(term.names for term in self._groups)))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and 0 <= index < len(self._fixed):
            return self._fixed[index]
        return self._all[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __contains__(self, name: object) -> bool:
        may_be_grouped = isinstance(name, str) and "[" in name
        return name in (self._all if may_be_grouped else self._fixed)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ColumnNames | tuple):
            return NotImplemented
        return self is other or (len(self) == len(other) and self._all == tuple(other))

    def __hash__(self) -> int:
        return hash(self._all)

    def __repr__(self) -> str:
        return repr(self._all)

    def check_distinct(self) -> None:
        """Raise if two columns have one name."""
        names = self._all if self._groups_may_clash() else self._fixed
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise ValueError(
                f"Two coefficients would be named {listing(repeated)}. Rename a column or level."
            )

    def _groups_may_clash(self) -> bool:
        """Levels of one type are spelled apart, behind a prefix that is their term's alone."""
        starts = list(self._fixed)
        for term in self._groups:
            if len(term.keys) > 1 or len(set(map(type, term.levels))) > 1:
                return True
            prefix = f"{term.name}["
            for start in starts:
                if start.startswith(prefix):
                    return True
            starts.append(prefix)
        return False
