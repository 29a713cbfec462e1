"""Sparse rows on the columns that a fit's rows touched."""

import math

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel


@kernel
def fold(
    starts: Array,
    columns: Array,
    values: Array,
    sources: Array,
    spare: int,
    new_starts: Array,
    new_columns: Array,
    new_values: Array,
) -> None:
    """Renumber the columns by ``sources``. A row's entries that go to ``spare`` become their norm.

    The other sources rise, so each row stays sorted.
    """
    count = 0
    new_starts[0] = 0
    for row in range(len(starts) - 1):
        square = 0.0
        for entry in range(starts[row], starts[row + 1]):
            source = sources[columns[entry]]
            if source == spare:
                square += float(values[entry]) ** 2
            else:
                new_columns[count] = source
                new_values[count] = values[entry]
                count += 1
        if square != 0:
            place = count
            while place > new_starts[row] and new_columns[place - 1] > spare:
                new_columns[place] = new_columns[place - 1]
                new_values[place] = new_values[place - 1]
                place -= 1
            new_columns[place] = spare
            new_values[place] = math.sqrt(square)
            count += 1
        new_starts[row + 1] = count
