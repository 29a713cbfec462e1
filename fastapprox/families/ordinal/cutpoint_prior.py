"""The prior on an ordinal model's cutpoints.

Independent cutpoints, put in order, have a prior that is flat in each gap. Stretching all the
coefficients by s then gains a volume of s for each gap, as if every class had one more row. With
many small classes that inflates the cutpoints and the slopes alike. So each gap also has the factor
(1 - exp(-gap)) ** (α - 1), which is a Dirichlet prior's on the classes' probabilities where they
are small. The concentration α is such that all the gaps together count for at most three rows.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.priors.prior import Prior

_MOST_PRIOR_ROWS = 3
_CELLS = 1000  # of the grid on which the prior is integrated
_TERMS = 200


def concentration_for(count: int) -> float:
    """α for so many cutpoints. It is 1, which means no factor, for up to five classes."""
    return min(1.0, _MOST_PRIOR_ROWS / max(count - 1, 1))


def with_cutpoints(prior: Prior, count: int, widening: float) -> Prior:
    """The same prior, with its intercept's part for each cutpoint, so many times as wide."""
    if not prior.terms:
        return prior
    first = prior.independent
    others = (replace(term, positions=term.positions + count - 1) for term in prior.terms[1:])
    picks = np.append(np.zeros(count - 1, np.intp), np.arange(len(first.positions)))
    sd = first.sd[picks]
    sd[:count] *= widening
    positions = np.append(np.arange(count - 1), first.positions + count - 1)
    first = replace(first, positions=positions, mean=first.mean[picks], sd=sd)
    return replace(
        prior,
        terms=(first, *others),
        defaults=prior.defaults + count - 1,
        autoscaled=prior.autoscaled + count - 1,
        given_effects=tuple(effect + count - 1 for effect in prior.given_effects),
    )


def _factor_integral(gaps: Array, concentration: float) -> Array:
    """The integral of one gap's factor, from zero to each of these.

    With u = 1 - exp(-gap) it is ∫ u ** (α - 1) / (1 - u) du, a series in u. Less the series of
    -log(1 - u), which is the gap itself, the terms fall as 1 / k².
    """
    u = -np.expm1(-gaps)
    k = np.arange(1, _TERMS + 1)
    series = np.append(1 / concentration, 1 / (k + concentration) - 1 / k)
    rest = np.polynomial.polynomial.polyval(u, series)
    return u**concentration * (gaps + rest)


@functools.lru_cache(64)
def log_normaliser(count: int, sd: float, concentration: float) -> float:
    """The log integral, over cutpoints in order, of their normal densities and the gaps' factors.

    The integrand is a chain, so the cutpoints are integrated out one by one, on a grid.
    """
    if concentration == 1:
        return -math.lgamma(count + 1)
    grid, step = np.linspace(-4.5 * sd, 4.5 * sd, _CELLS, retstep=True)
    density = np.exp(-0.5 * (grid / sd) ** 2) / (sd * math.sqrt(2 * math.pi))
    edges = np.append(0, step * (np.arange(_CELLS) + 0.5))
    masses = np.diff(_factor_integral(edges, concentration))

    marginal = density * step
    log_total = 0.0
    for _ in range(count - 1):
        marginal = density * np.convolve(marginal, masses)[:_CELLS]
        log_total += math.log(marginal.sum())
        marginal /= marginal.sum()
    return log_total
