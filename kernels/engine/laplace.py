"""Laplace's method: the mode by Newton's steps, and the gradient of the evidence there."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.engine.design import (
    Design,
    Prior,
    add_transposed,
    linear_predictors,
    penalty,
)
from fastapprox.kernels.engine.factor import (
    Blocks,
    Factor,
    copied,
    covariance,
    eliminate,
    factor_at,
    factor_of,
    gram,
    held_precision,
    row_variances,
    solve,
    times,
    with_prior,
)
from fastapprox.kernels.link import (
    RUN,
    SLOPE,
    copy,
    derivative_space,
    weighted_derivatives,
    weighted_terms,
)
from fastapprox.kernels.runtime.boxes import unboxed
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.simd import pointer
from fastapprox.kernels.vectors import add_multiple, add_product, dot, largest, plus, total

MOST_STEPS = 50
_MOST_HALVINGS = 30
_SOLVE_ERROR = 1e-6  # of a step, relative to its length, at the worst conditioning that is let pass

# The rows of `row_terms`.
_SLOPE, CURVATURE, THIRD, _LOSS_BY_OWN, _SLOPE_BY_OWN, _CURVATURE_BY_OWN = range(6)
# How many of those rows a caller asks for.
_WITH_CURVATURE = 2
WITH_THIRD = 3
WITH_DISPERSION = 6


class Sites(NamedTuple):
    """A point, and a parabola in each row's linear predictor that stands for its loss.

    Attributes
    ----------
    w : ndarray
        The coefficients.
    eta : ndarray
        Z w, without any offset.
    slope, tau : ndarray
        The parabolas' slopes there, and their curvatures.
    """

    w: Array
    eta: Array
    slope: Array
    tau: Array


class Parabola(NamedTuple):
    """The rows' summed loss to second order about a mode, without the prior.

    It predicts the mode for other hyperparameters, and unlike `Sites` takes no memory for each row.

    Attributes
    ----------
    w : ndarray
        The coefficients at that mode.
    gradient : ndarray
        The loss's gradient there, of which only the free coefficients' entries are valid. It is
        empty if no coefficient is held, and the next fit then starts at ``w`` itself.
    gram : Blocks
        The loss's Hessian, over all coefficients.
    """

    w: Array
    gradient: Array
    gram: Blocks


class Fitted(NamedTuple):
    """A method's Gaussian for given hyperparameters, and what its evidence's gradient needs.

    Attributes
    ----------
    sites : Sites or Parabola
        At the mean: `Sites` from VI or EP, and only their sum from Laplace's method.
    log_evidence : float
        Without the constants of the prior and the likelihood. It is NaN if the method failed.
    factor : Factor
        The inverse of the precision.
    covariances : Blocks
        The entries of that inverse on the precision's pattern.
    shift : ndarray
        As in `laplace`, and zero for the other methods.
    held_gradient, held_precision : ndarray
        The evidence's gradient in the held coefficients, and about minus its Hessian.
    dispersion : tuple
        The evidence's gradient in the dispersion, Fisher's information on it, and the rows' summed
        leverage.
    """

    sites: Any
    log_evidence: float
    factor: Factor
    covariances: Blocks
    shift: Array
    held_gradient: Array
    held_precision: Array
    dispersion: tuple[float, float, float]


class Plan(NamedTuple):
    """Which of Laplace's approximations is wanted.

    Attributes
    ----------
    held : int
        How many of the last coefficients are given, and not integrated out.
    restricted : bool
        Whether the evidence's value, and its gradient in the hyperparameters, nevertheless have
        them integrated out, as REML does.
    joint : bool
        Whether the determinant is left out, so that its maximum is the joint mode.
    quadratic : bool
        Whether the loss is quadratic, so that one step reaches the mode.
    dispersed : bool
        Whether the family's own parameter is learned, as the last hyperparameter.
    """

    held: int
    restricted: bool
    joint: bool
    quadratic: bool
    dispersed: bool


@routine
def row_terms(design: Design, link: Array, eta: Array, count: int) -> tuple[float, Array]:
    """The summed loss, and the first ``count`` of each row's weighted derivatives."""
    n = len(eta)
    out = np.empty((count, n))
    space = derivative_space()
    loss = 0.0
    for start in range(0, n, RUN):
        rows = min(RUN, n - start)
        copy(pointer(eta, start), space, rows)
        data = link, start, rows, design.y, design.weights, design.offset, space
        if count <= _WITH_CURVATURE:
            loss += weighted_terms(*data)[0]
        else:
            loss += weighted_derivatives(*data)[0]
        for term in range(count):
            copy(pointer(space, SLOPE + term * RUN), pointer(out, term * n + start), rows)
    return loss, out


@routine
def newton_step(
    design: Design, prior: Prior, sites: Sites, factor: Factor
) -> tuple[Array, Array, float]:
    """Minus the step to the minimum of the sites and the prior; Z times it; its length in sds."""
    gradient = penalty(design, prior, sites.w)[1]
    add_transposed(design, sites.slope, gradient, design.core - len(factor.core))
    step = solve(factor, gradient)
    return step, linear_predictors(design, step), math.sqrt(abs(dot(step, gradient)))


@routine
def evaluated(design: Design, prior: Prior, link: Array, w: Array) -> tuple[float, Sites]:
    """Minus the log posterior at ``w``, and the parabolas that touch the rows' losses there."""
    eta = linear_predictors(design, w)
    loss, terms = row_terms(design, link, eta, _WITH_CURVATURE)
    return loss + penalty(design, prior, w)[0], Sites(w, eta, terms[_SLOPE], terms[CURVATURE])


@routine
def coefficient_mode(
    design: Design, prior: Prior, link: Array, plan: Plan, w: Array, tol: float, lengths: Array
) -> tuple[Array, Array, int]:
    """Newton's method from ``w``, over the free coefficients.

    Returns the mode, Z times it, and the number of steps, which is 0 on failure. The mode is within
    ``tol`` in sds and in every linear predictor. ``lengths`` receives each step's length, and its
    size limits their number. Under separation the linear predictors never converge.
    """
    free = design.core - plan.held
    loss, sites = evaluated(design, prior, link, w)
    for count in range(len(lengths)):
        factor = factor_at(design, prior, sites.tau, free)
        step, moves, length = newton_step(design, prior, sites, factor)
        if not math.isfinite(loss + length + factor.log_det):
            break
        lengths[count] = length
        # A step's error is its length times the relative change in the curvature over it, and a
        # row's curvature changes by no larger a share than its linear predictor does.
        drift = 0.0 if plan.quadratic else largest(moves)
        if max(length, drift) * max(drift, _SOLVE_ERROR) <= tol:
            return plus(sites.w, -1.0, step), plus(sites.eta, -1.0, moves), count + 1

        w = sites.w
        highest = loss + 1e-12 * abs(loss) + 1e-9  # which allows for rounding
        for halvings in range(_MOST_HALVINGS):
            loss, sites = evaluated(design, prior, link, plus(w, -(0.5**halvings), step))
            if loss <= highest:
                break
    return sites.w, sites.eta, 0


@routine
def point_alone(w: Array) -> Parabola:
    """A start with no gradient or Hessian. Its held coefficients must have their values already."""
    return Parabola(w, np.empty(0), Blocks(np.empty((0, 0, 0)), np.empty((0, 0))))


@routine
def _predicted_mode(design: Design, prior: Prior, near: Parabola, held: Array) -> Array:
    """The minimum of the old parabola plus the new prior, with the new ``held`` values."""
    if not len(near.gradient):
        return near.w
    free = design.core - len(held)
    move = np.zeros(len(near.w))
    for k in range(len(held)):
        move[k - len(held)] = held[k] - near.w[k - len(held)]
    w = plus(near.w, 1.0, move)
    hessian = unboxed(near.gram)
    gradient = penalty(design, prior, w)[1]
    add_multiple(gradient, 1.0, near.gradient)
    add_multiple(gradient, 1.0, times(hessian, move))
    factor = factor_of(eliminate(with_prior(copied(hessian, free), prior)), free)
    return plus(w, -1.0, solve(factor, gradient))


@routine
def rows_information(design: Design, terms: Array, variances: Array) -> tuple[float, float]:
    """Fisher's information on the dispersion, and the rows' summed leverage.

    A row's slope is its residual over its variance, so the slope's relative change r is that of
    the variance. A normal variable has the information r² / 2. Each row counts for its residual
    degrees of freedom: its frequency less its leverage.
    """
    information = informed = 0.0
    for i in range(len(variances)):
        copies = design.frequencies[i] if design.frequencies.size else 1.0
        leverage = terms[CURVATURE, i] * variances[i]
        change = terms[_SLOPE_BY_OWN, i] / terms[_SLOPE, i] if terms[_SLOPE, i] != 0 else 2.0
        information += change * change / 2 * max(copies - leverage, 1e-4 * copies)
        informed += leverage
    return information, informed


@routine
def dispersion_score(
    design: Design, terms: Array, shift: Array, variances: Array, log_det_weight: float
) -> tuple[float, float, float]:
    """`Fitted.dispersion`, where the evidence has -``log_det_weight`` × log det P."""
    slope = dot(terms[_SLOPE_BY_OWN], linear_predictors(design, shift))
    slope -= log_det_weight * dot(terms[_CURVATURE_BY_OWN], variances)
    slope -= total(terms[_LOSS_BY_OWN])
    information, informed = rows_information(design, terms, variances)
    return slope, information, informed


@routine
def laplace(
    design: Design, prior: Prior, link: Array, plan: Plan, near: Parabola, held: Array, tol: float
) -> Fitted:
    """The log evidence -(loss + ½ log det P) at the mode of the free coefficients.

    The determinant depends on the mode through each row's curvature, and its gradient there is
    g = ½ Zᵀ (third derivative × row variance). A parameter that changes the loss's gradient by c
    moves the mode by -P⁻¹ c, and so the determinant by -cᵀ P⁻¹ g. P⁻¹ g is the ``shift``.
    """
    start = _predicted_mode(design, prior, near, held)
    w, eta, steps = coefficient_mode(design, prior, link, plan, start, tol, np.empty(MOST_STEPS))
    loss, terms = row_terms(design, link, eta, WITH_DISPERSION if plan.dispersed else WITH_THIRD)
    prior_loss, gradient = penalty(design, prior, w)
    # At the mode, the rows' gradient cancels the prior's. Only `_predicted_mode` reads it.
    rows_gradient = np.zeros(len(w) if plan.held else 0)
    add_multiple(rows_gradient, -1.0, gradient[: len(rows_gradient)])
    rows_hessian = gram(design, terms[CURVATURE], design.core)
    elimination = eliminate(with_prior(copied(rows_hessian, design.core), prior))
    factor = factor_of(elimination, design.core - plan.held)
    covariances = covariance(factor)
    variances = row_variances(design, covariances)
    log_det_weight = 0.0 if plan.joint else 0.5

    # With the loss's own gradient in g, the shift also makes up for a mode that is not exact.
    slopes = terms[_SLOPE].copy()
    add_product(slopes, log_det_weight, terms[THIRD], variances)
    add_transposed(design, slopes, gradient, 0)
    shift = solve(factor, gradient)
    held_gradient = np.empty(plan.held)
    if plan.held:
        through_mode = times(rows_hessian, shift)
        for k in range(-plan.held, 0):
            held_gradient[k] = through_mode[k] - gradient[k]

    # If restricted, the held coefficients keep the gradient above, which is glmer's, and only the
    # hyperparameters get REML's. The two are then no one function's gradient.
    curvature = held_precision(elimination, factor)
    if plan.restricted:
        factor = factor_of(elimination, design.core)
        covariances = covariance(factor)
    dispersion = 0.0, 0.0, 0.0
    if plan.dispersed:
        if plan.restricted:
            variances = row_variances(design, covariances)
        dispersion = dispersion_score(design, terms, shift, variances, log_det_weight)

    return Fitted(
        Parabola(w, rows_gradient, rows_hessian),
        -(loss + prior_loss + log_det_weight * factor.log_det) if steps else math.nan,
        factor,
        covariances,
        shift,
        held_gradient,
        curvature,
        dispersion,
    )
