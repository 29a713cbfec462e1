"""A row's linear predictor under the posterior without that row."""

import numpy as np

from fastapprox._types import Array


def cavity(variance: Array, tau: Array, slope: Array) -> tuple[Array, Array]:
    """How far the mean moves, and the new variance, when a site is divided out.

    The site has curvature ``tau``, and ``slope`` at the present mean.
    """
    # A row that alone informs a flat direction would leave an infinite variance.
    spread = variance / np.maximum(1 - tau * variance, 1e-8)
    return spread * slope, spread
