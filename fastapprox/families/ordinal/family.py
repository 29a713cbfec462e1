"""The ordinal likelihood, as the solvers see it."""

import numpy as np

from fastapprox._types import Array
from fastapprox.families.logistic import LogisticFamily
from fastapprox.inference.noise import CLASSES
from fastapprox.kernels.families.ordinal import ordinal, ordinal_derivatives
from fastapprox.kernels.link import Link


class OrdinalFamily(LogisticFamily):
    """A row says whether y is above one cutpoint, or else stands for a gap between two."""

    name = "Ordinal"
    ratio_remarks = ("Each odds ratio is that of a higher class against a lower, at any cut.",)
    noise = CLASSES
    link = Link(ordinal, ordinal_derivatives)

    def indispensable(self, y: Array) -> Array:
        """The gaps, without which nothing keeps the cutpoints in order."""
        return np.flatnonzero(y < 0)
