"""How a model was given its weights, trials and noise sds, which later rows need as well."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

_REMEMBERED = ("weights", "trials", "noise_sd")


@dataclass(frozen=True)
class RowArguments:
    """Each argument that was given is in one of the first three attributes.

    Attributes
    ----------
    columns : dict
        From an argument to the column that it named.
    numbers : dict
        From an argument to the one value that it had for all rows.
    arrays : tuple of str
        The arguments that were arrays, whose values new rows do not bring along.
    drops_missing : bool
        Whether the model was built with ``missing="drop"``.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, float] = field(default_factory=dict)
    arrays: tuple[str, ...] = ()
    drops_missing: bool = False

    def __contains__(self, argument: str) -> bool:
        return argument in self.columns or argument in self.numbers or argument in self.arrays

    def updated(self, given: Mapping[str, object]) -> "RowArguments":
        """With a batch's own arguments in place of those of earlier batches."""
        own = {name: given[name] for name in _REMEMBERED if given.get(name) is not None}
        if not own:
            return self
        columns = {name: value for name, value in self.columns.items() if name not in own}
        numbers = {name: value for name, value in self.numbers.items() if name not in own}
        arrays = [name for name in self.arrays if name not in own]
        for name, value in own.items():
            if isinstance(value, str):
                columns[name] = value
            elif isinstance(value, Real | np.bool_):
                numbers[name] = float(value)
            else:
                arrays.append(name)
        return RowArguments(columns, numbers, tuple(arrays), self.drops_missing)
