"""The curvature of Laplace's evidence in the held coefficients, with no further fit.

The evidence is -(loss + ½ log det P) at the mode of the free coefficients. The loss's part of its
curvature is `held_precision`, and this is the determinant's.

Along a direction k the free coefficients follow the held ones, and the linear predictors move at
the rates ηₖ. Each row has the third and fourth derivatives t₃ and t₄, and the variance v. Since
½ log det P changes at the rate ½ Σ v t₃ ηₗ along l, its second derivative is

    Σ (½ v t₄ ηₖ + ½ vₖ t₃ - s t₃ ηₖ) ηₗ,

where vₖ is the rate of v. The last term is from the bend in the path of the mode, and its s is Z
times the ``shift`` of `laplace`.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import Design, Prior, linear_predictors
from fastapprox.kernels.engine.factor import covariance, factor_at, row_variances, solve, times
from fastapprox.kernels.engine.laplace import CURVATURE, THIRD, Parabola, row_terms
from fastapprox.kernels.runtime.boxes import unboxed
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, add_product, dots, largest, plus, product

# t₄ and vₖ are differences over this move in the linear predictors, and about as wrong, relatively.
_NUDGE = 1e-4


@routine
def held_curvature(
    design: Design, prior: Prior, link: Array, mode: Parabola, shift: Array, directions: Array
) -> tuple[Array, Array]:
    """The lower triangle of the Hessian of ½ log det P, and the mode's rates as rows.

    The rows of ``directions`` move the held coefficients, and are as many.
    """
    held = len(directions)
    free = design.core - held
    eta = linear_predictors(design, mode.w)
    terms = row_terms(design, link, eta, 3)[1]
    tau = terms[CURVATURE]
    third = terms[THIRD]
    factor = factor_at(design, prior, tau, free)
    variances = row_variances(design, covariance(factor))

    for i in range(len(eta)):
        eta[i] += _NUDGE
    third_change = plus(row_terms(design, link, eta, 3)[1][THIRD], -1.0, third)
    weights = np.zeros(len(eta))  # ½ v t₄ - s t₃
    add_product(weights, 0.5 / _NUDGE, variances, third_change)
    add_product(weights, -1.0, linear_predictors(design, shift), third)

    hessian = np.zeros((held, held))
    mode_rates = np.zeros((held, len(shift)))
    row_rates = np.zeros((held, len(eta)))
    for k in range(held):
        rate = mode_rates[k]
        add_multiple(rate[len(rate) - held :], 1.0, directions[k])
        add_multiple(rate, -1.0, solve(factor, times(unboxed(mode.gram), rate)))
        add_multiple(row_rates[k], 1.0, linear_predictors(design, rate))

        step = _NUDGE / max(largest(row_rates[k]), _NUDGE)
        nudged_tau = tau.copy()
        add_product(nudged_tau, step, third, row_rates[k])
        nudged = row_variances(design, covariance(factor_at(design, prior, nudged_tau, free)))
        add_multiple(nudged, -1.0, variances)
        bracket = product(weights, row_rates[k])
        add_product(bracket, 0.5 / step, nudged, third)
        dots(bracket, row_rates[: k + 1], hessian[k])
    return hessian, mode_rates
