"""The names of a regression's coefficients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

INTERCEPT = "intercept"


@dataclass(frozen=True)
class Names(Sequence[str]):
    """Spelled out on demand, since a million strings take longer to make than to fit.

    Attributes
    ----------
    columns : tuple of str or None
        None stands for x0, x1 and so on.
    width : int
        Number of columns.
    intercept : bool
    blocks : tuple of str
        For each linear predictor, what its names begin with.
    """

    columns: tuple[str, ...] | None
    width: int
    intercept: bool
    blocks: tuple[str, ...] = ("",)

    def __len__(self) -> int:
        return len(self.blocks) * (self.width + self.intercept)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        block, column = divmod(range(len(self))[index], self.width + self.intercept)
        return self.blocks[block] + self.column(column - self.intercept)

    def __iter__(self) -> Iterator[str]:
        columns = [self.column(j) for j in range(-self.intercept, self.width)]
        return (block + column for block in self.blocks for column in columns)

    def column(self, j: int) -> str:
        """The name of column ``j`` of X; -1 is the intercept."""
        return INTERCEPT if j < 0 else f"x{j}" if self.columns is None else self.columns[j]
