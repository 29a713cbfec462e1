"""One-dimensional Gaussian integrals of any family's terms, for rows of any width.

    nodes.py           the rules, and the link at their nodes
    expectations.py    VI's integrals: the terms' means under a Gaussian
    tilted_moments.py  EP's integrals: the moments of a Gaussian times the likelihood
    tilted_wide.py     those of the rows that no Gauss-Hermite rule serves

Narrow rows take a Gauss-Hermite rule, with fewer nodes the narrower they are. A wide row would
step over the likelihood's bend, so it takes the trapezoid rule in t, where η = knee × sinh(t): fine
steps at the bend and long ones in the tails. Both converge exponentially; errors are below 1e-6,
or 1e-4 for a probit row of very many trials. A caller of `tilted` may ask for fewer digits.

Other kernels call `expected_terms` and `tilted_terms` by address. Each overwrites the first columns
of ``out``. If that has rows after the third, they get derivatives in the family's own parameters.
"""

from fastapprox.kernels.quadrature.expectations import EXPECTED, expected
from fastapprox.kernels.quadrature.nodes import rules
from fastapprox.kernels.quadrature.tilted_moments import TILTED, row_error, tilted

__all__ = ["EXPECTED", "TILTED", "expected", "row_error", "rules", "tilted"]
