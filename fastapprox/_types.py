"""Type aliases."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = "int | np.random.Generator | None"
# One value (or a few) for each row, held where the rows are: a NumPy array or a Dask array.
PerRow: TypeAlias = Any
