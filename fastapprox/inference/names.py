"""The names of a regression's coefficients."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapprox._immutable import immutable

INTERCEPT = "intercept"


@immutable()
class Names(Sequence[str]):
    """Spelled out on demand, since a million strings take longer to make than to fit.

    Attributes
    ----------
    columns : sequence of str or None
        None stands for x0, x1 and so on.
    width : int
        Number of columns.
    intercept : bool
    blocks : tuple of str
        For each linear predictor, what its names begin with.
    cutpoints : tuple of str
        An ordinal model's, which take the intercept's place.
    """

    columns: Sequence[str] | None
    width: int
    intercept: bool
    blocks: tuple[str, ...] = ("",)
    cutpoints: tuple[str, ...] = ()

    @property
    def leading(self) -> int:
        """How many coefficients come before those of X's columns."""
        return len(self.cutpoints) or int(self.intercept)

    def __len__(self) -> int:
        return len(self.blocks) * (self.width + self.leading)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        block, column = divmod(range(len(self))[index], self.width + self.leading)
        return self.blocks[block] + self.column(column - self.leading)

    def __iter__(self) -> Iterator[str]:
        columns = [self.column(j) for j in range(-self.leading, self.width)]
        return (block + column for block in self.blocks for column in columns)

    def column(self, j: int) -> str:
        """The name of column ``j`` of X; -1 is the intercept, or the last cutpoint."""
        if j < 0:
            return (self.cutpoints or (INTERCEPT,))[j]
        return f"x{j}" if self.columns is None else self.columns[j]
