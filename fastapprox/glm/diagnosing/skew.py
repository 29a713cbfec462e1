"""The leading term of the posterior's skew: g = ½ Zᵀ (third derivative × row variance).

It is the gradient of ½ log det P, and the mean is near mode - Σ g.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.glm.likelihoods.family import Family, Responses, linear_predictor
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit


def likelihood_of(objective: Regression, fit: Fit) -> Likelihood:
    """The likelihood in the fit's coordinates, at the dispersion that it found."""
    likelihood = objective.likelihood
    if likelihood.dispersion:
        likelihood = likelihood.at(float(likelihood.dispersion.unconstrained(fit.hyper.mode[-1])))
    if fit.centring is not None and fit.centring is not objective.centring:
        likelihood = likelihood.centred(fit.centring)
    return likelihood


def skew_gradient(
    rows: Rows, family: Family, theta: Array, variances: Pass, data: Responses
) -> Array:
    """g, in the same pass that finds the row variances."""
    m = family.predictors
    bias, slopes = rows.inward(theta, m)
    shape = rows.d + 1, m

    def step(total: Array, block: Block, *vectors: Any) -> None:
        own = Responses(*vectors)
        eta = linear_predictor(block, bias, slopes, own.offset)
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            terms = family.curvature_slope(eta, variances.step(None, block), own)
            block.add_transposed(terms, total)

    work = Pass(
        step,
        lambda: np.zeros(shape),
        cost=2 + variances.cost,
        total_size=shape[0] * m,
        entries=max(variances.entries, 2 * CACHED),
        least_rows=variances.least_rows,
        extra=variances.extra,
    )
    return rows.outward(rows.scan(work, *data)[0], m)[:, 0] / 2
