"""The curvature of Laplace's evidence in the held coefficients, with no further fit.

The evidence is -(loss + ½ log det P) at the mode of the free coefficients. The loss's part of its
curvature is `factor.held_precision`, and this module finds the determinant's.

When the held coefficients move along a direction k, the mode of the free ones moves too, and each
row's linear predictor changes at a rate ηₖ. Let t₃ and t₄ be the third and fourth derivatives of a
row's loss, and v the variance of its linear predictor under P⁻¹. With sums over the rows,
½ log det P changes at the rate ½ Σ v t₃ ηₗ along a direction l, and its derivative along k is

    Σ (½ v t₄ ηₖ + ½ vₖ t₃ - s t₃ ηₖ) ηₗ,

where vₖ is the derivative of v along k. The last term comes from the mode's second derivative, and
its s is the row's entry of Z times the ``shift`` of `laplace`.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import Design, Prior, linear_predictors
from fastapprox.kernels.engine.factor import covariance, factor_at, row_variances, solve, times
from fastapprox.kernels.engine.laplace import CURVATURE, THIRD, WITH_THIRD, Parabola, row_terms
from fastapprox.kernels.runtime.boxes import unboxed
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, add_product, dots, largest, plus, product

# t₄ and vₖ are forward differences over this step in the linear predictors. Their relative error is
# about as large as the step.
_NUDGE = 1e-4


@routine
def held_curvature(
    design: Design, prior: Prior, link: Array, mode: Parabola, shift: Array, directions: Array
) -> tuple[Array, Array]:
    """The Hessian of ½ log det P (its lower triangle), and the mode's derivatives as rows.

    Both are along the rows of ``directions``, a square matrix over the held coefficients.
    """
    held = len(directions)
    free = design.core - held
    eta = linear_predictors(design, mode.w)
    terms = row_terms(design, link, eta, WITH_THIRD)[1]
    tau = terms[CURVATURE]
    third = terms[THIRD]
    factor = factor_at(design, prior, tau, free)
    variances = row_variances(design, covariance(factor))

    for i in range(len(eta)):
        eta[i] += _NUDGE
    nudged_third = row_terms(design, link, eta, WITH_THIRD)[1][THIRD]
    third_change = plus(nudged_third, -1.0, third)
    weights = np.zeros(len(eta))  # ½ v t₄ - s t₃
    add_product(weights, 0.5 / _NUDGE, variances, third_change)
    add_product(weights, -1.0, linear_predictors(design, shift), third)

    hessian = np.zeros((held, held))
    mode_rates = np.zeros((held, len(shift)))
    row_rates = np.zeros((held, len(eta)))
    for k in range(held):
        # The free coefficients move so that their gradient stays zero.
        rate = mode_rates[k]
        add_multiple(rate[len(rate) - held :], 1.0, directions[k])
        add_multiple(rate, -1.0, solve(factor, times(unboxed(mode.gram), rate)))
        add_multiple(row_rates[k], 1.0, linear_predictors(design, rate))

        step = _NUDGE / max(largest(row_rates[k]), _NUDGE)
        nudged_tau = tau.copy()
        add_product(nudged_tau, step, third, row_rates[k])
        nudged_factor = factor_at(design, prior, nudged_tau, free)
        variance_change = row_variances(design, covariance(nudged_factor))
        add_multiple(variance_change, -1.0, variances)
        bracket = product(weights, row_rates[k])  # the parenthesis in the formula above
        add_product(bracket, 0.5 / step, variance_change, third)
        dots(bracket, row_rates[: k + 1], hessian[k])
    return hessian, mode_rates
