"""Quantiles of the Poisson distribution, for many rates at once."""

import math

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel

_SUMMED = 40.0  # the greatest rate whose probabilities are added up one by one


@kernel
def poisson_quantiles(rates: Array, shares: Array, scores: Array, out: Array) -> None:
    """For each row of ``rates``, column j's quantile at ``shares[j]``, or normal ``scores[j]``.

    Large rates take the expansion of Giles (2016), whose error is near 0.01 count at the first.
    """
    for i in range(rates.shape[0]):
        for j in range(rates.shape[1]):
            rate = rates[i, j]
            z = scores[j]
            if rate <= _SUMMED:
                count = 0.0
                term = math.exp(-rate)
                total = term
                while total < shares[j] and term > 0:
                    count += 1
                    term *= rate / count
                    total += term
            else:
                root = math.sqrt(rate)
                count = root * (root + z) + (2 + z * z) / 6 - z * (2 + z * z) / (72 * root)
                count = count // 1 if count < 2.0**53 else count  # larger floats are whole already
            out[i, j] = count
