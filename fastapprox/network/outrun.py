"""A check that a batch lies where a chain's fixed hidden units can follow it.

The first rows set the standardisation, the prior and the units' shapes. Far from those rows each
unit is level, and the prior holds the outputs near the first responses.
"""

import numpy as np

from fastapprox._types import Array

_FAR = 3.0  # sds of the first rows, from their mean
_FEWEST = 5  # rows. Fewer may be outliers.


def refuse_outrun(standardised: Array, name: str) -> None:
    """Raise if most rows are far out in some column. A rare dummy's are so by nature."""
    counts = np.count_nonzero(abs(standardised) > _FAR, axis=0)
    is_outrun = (counts > len(standardised) / 2) & (counts >= _FEWEST)
    for column in np.flatnonzero(is_outrun).tolist():
        if len(np.unique(standardised[:, column])) > 2:
            place = name if len(counts) == 1 else f"column {column} of {name}"
            raise ValueError(
                f"In most of these rows, {place} is over {_FAR:g} sds from its mean in the chain's "
                "first rows. Those fixed the hidden units and the prior, so an update cannot "
                "follow so far. Start the chain again from recent rows, or take the trend out."
            )
