"""VI and EP: sweeps over all rows' sites at once, mixed by Anderson's acceleration.

A sweep takes the sites to their Gaussian, and that to each row's mean and variance. It then
proposes new sites: for VI, the loss's expected slope and curvature; for EP, those that give the
tilted distribution's moments. `glm.fitting.vi` and `glm.fitting.ep` have the equations.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels import quadrature
from fastapprox.kernels.elementary import log
from fastapprox.kernels.engine.design import Design, Prior, add_transposed, penalty
from fastapprox.kernels.engine.factor import (
    Blocks,
    Factor,
    covariance,
    factor_at,
    row_variances,
    solve,
)
from fastapprox.kernels.engine.laplace import (
    WITH_DISPERSION,
    Fitted,
    Plan,
    Sites,
    newton_step,
    row_terms,
    rows_information,
)
from fastapprox.kernels.runtime.boxes import boxed, unboxed
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.simd import LANES, full, load, pointer, sqrt, store, where
from fastapprox.kernels.simd import total as sum_of_lanes
from fastapprox.kernels.vectors import (
    add_multiple,
    add_product,
    dot,
    inverse,
    largest,
    matrix_times,
    plus,
    total,
)

VI = 0
EP = 1
_MEMORY = 8  # sweeps that are mixed

_expected_terms = quadrature.EXPECTED.call
_tilted_terms = quadrature.TILTED.call


class Method(NamedTuple):
    """VI or EP, the address of the kernel that takes its integrals, and `quadrature.rules`."""

    kind: int
    address: int
    rules: Array


@functools.cache
def method_named(name: str) -> Method:
    """For "vi" or "ep"."""
    if name == "ep":
        return Method(EP, quadrature.TILTED.address(), quadrature.rules())
    return Method(VI, quadrature.EXPECTED.address(), quadrature.rules())


class _Proposal(NamedTuple):
    """New sites, the rows' part of the log evidence, and its derivative in a dispersion."""

    slope: Array
    tau: Array
    log_evidence: float
    by_dispersion: float


class _Sweep(NamedTuple):
    """The Gaussian that some sites give, with those sites at its mean, and its proposal."""

    sites: Sites
    factor: Factor
    covariances: Blocks
    variances: Array
    proposal: _Proposal
    residual: Array
    log_evidence: float


@routine
def _weigh(out: Array, factors: Array, weights: Array) -> None:
    """Multiply the columns by any ``factors``. One of no weight gets 0, even if it overflowed."""
    for term in range(len(out)):
        for i in range(len(factors)):
            out[term, i] = factors[i] * out[term, i] if weights[i] > 0 else 0.0


@routine
def _propose_vi(
    design: Design, link: Array, method: Method, sites: Sites, variances: Array, out: Array
) -> _Proposal:
    n = len(variances)
    sds = np.empty(n)
    for i in range(n):
        sds[i] = math.sqrt(max(variances[i], 0.0))
    means = plus(sites.eta, 1.0, design.offset)
    _expected_terms(method.address, (link, method.rules, means, sds, design.y, out))
    _weigh(out, design.weights, design.weights)
    by_dispersion = -total(out[3]) if len(out) > 3 else 0.0
    # The prior's expected loss has tr(P₀ Σ) = dim - Σ τ v.
    return _Proposal(out[1], out[2], dot(sites.tau, variances) / 2 - total(out[0]), by_dispersion)


@routine
def _propose_ep(
    design: Design,
    link: Array,
    method: Method,
    sites: Sites,
    variances: Array,
    tol: float,
    out: Array,
) -> _Proposal:
    n = len(variances)
    # A row of frequency f is f identical sites, of which the cavity lacks one.
    frequencies = design.frequencies
    weights = design.weights
    copies = np.empty(n)
    powers = np.empty(n)
    for i in range(n):
        copies[i] = max(frequencies[i], 1.0) if frequencies.size else 1.0
        powers[i] = weights[i] / copies[i] if weights.size else 1.0
    sds = np.empty(n)
    gaps = np.empty(n)  # from the mean to the cavity's
    summed = full(0.0)
    for i in range(0, n, LANES):
        count = load(pointer(copies, 0), i, n - i)
        share = where(count > 0.0, 1.0 / count, 0.0)
        slope = load(pointer(sites.slope, 0), i, n - i)
        variance = load(pointer(variances, 0), i, n - i)
        variance = where(variance < 0.0, 0.0, variance)
        # The cavity's precision, as a share of the marginal's.
        cavity_share = 1.0 - share * variance * load(pointer(sites.tau, 0), i, n - i)
        cavity_share = where(cavity_share < 1e-8, 1e-8, cavity_share)
        cavity_variance = variance / cavity_share
        gap = cavity_variance * slope * share
        store(pointer(sds, 0), i, n - i, sqrt(cavity_variance))
        store(pointer(gaps, 0), i, n - i, gap)
        summed += gap * slope - count * log(cavity_share)
    means = plus(sites.eta, 1.0, gaps)
    add_multiple(means, 1.0, design.offset)
    error = quadrature.row_error(tol, total(copies))
    _tilted_terms(method.address, (link, method.rules, means, sds, design.y, powers, error, out))

    _weigh(out, copies, powers)
    slopes = out[1]
    taus = out[2]
    for i in range(n):  # from the slope of `quadrature.tilted` to the site's slope at the mean
        slopes[i] -= taus[i] * (gaps[i] - sds[i] * sds[i] * slopes[i] / copies[i])
    log_evidence = sum_of_lanes(summed) / 2 + total(out[0])
    return _Proposal(slopes, taus, log_evidence, total(out[3]) if len(out) > 3 else 0.0)


@routine
def _residual(sites: Sites, proposal: _Proposal, variances: Array) -> Array:
    """The proposed changes in the sites, each by its effect on its own row."""
    n = len(variances)
    out = np.empty(2 * n)
    for i in range(n):
        out[i] = (proposal.tau[i] - sites.tau[i]) * variances[i]
    of_slopes = out[n:]
    for i in range(n):
        of_slopes[i] = (proposal.slope[i] - sites.slope[i]) * math.sqrt(abs(variances[i]))
    return out


@routine
def _sweep(
    design: Design, prior: Prior, link: Array, plan: Plan, method: Method, given: Sites, tol: float
) -> _Sweep:
    """The Gaussian that these sites give, and the sites that it proposes, in a box."""
    factor = factor_at(design, prior, given.tau, design.core)
    step, moves, _ = newton_step(design, prior, given, factor)
    slope = given.slope.copy()
    add_product(slope, -1.0, given.tau, moves)
    sites = Sites(plus(given.w, -1.0, step), plus(given.eta, -1.0, moves), slope, given.tau)
    covariances = covariance(factor)
    variances = row_variances(design, covariances)
    out = np.empty((4 if plan.dispersed else 3, len(variances)))
    if method.kind == EP:
        proposal = _propose_ep(design, link, method, sites, variances, tol, out)
    else:
        proposal = _propose_vi(design, link, method, sites, variances, out)
    log_evidence = proposal.log_evidence - penalty(design, prior, sites.w)[0] - factor.log_det / 2
    residual = _residual(sites, proposal, variances)
    return boxed(_Sweep(sites, factor, covariances, variances, proposal, residual, log_evidence))


@routine
def _effect(design: Design, sweep: _Sweep, slope: Array, tau: Array) -> float:
    """By how many sds other sites would move a mean, or by what share an sd, at most.

    Half the largest relative change in a τ bounds the second, but for rows too light to matter.
    """
    n = len(tau)
    changes = plus(slope, -1.0, sweep.sites.slope)
    gradient = np.zeros(len(sweep.sites.w))
    add_transposed(design, changes, gradient, 0)
    on_means = math.sqrt(abs(dot(gradient, solve(unboxed(sweep.factor), gradient))))
    variances = sweep.variances
    present = sweep.sites.tau
    for i in range(n):
        changes[i] = (tau[i] - present[i]) * variances[i]
        changes[i] /= 2 * present[i] * variances[i] + 0.2 / n
    return max(on_means, largest(changes))


@routine
def _mixing_weights(products: Array, count: int) -> Array:
    """The weights, of sum 1, that make the shortest mixture of residuals with these products."""
    scaled = np.empty((count, count))
    scales = np.empty(count)
    for a in range(count):
        scales[a] = 1 / math.sqrt(max(products[a, a], 1e-300))
        for b in range(a + 1):
            scaled[a, b] = products[a, b] * scales[a] * scales[b]
        scaled[a, a] += 1e-10
    weights = matrix_times(inverse(scaled, count)[0], scales)
    summed = dot(weights, scales)
    for a in range(count):
        weights[a] *= scales[a] / summed
    return weights


@routine
def _mixed(sweeps: list[_Sweep], latest: _Sweep, products: Array, damping: float) -> Sites:
    """The next sites, at the latest mean. Their curvatures stay positive."""
    tau = np.zeros(len(latest.variances))
    slope = np.zeros(len(tau))
    weights = _mixing_weights(products, len(sweeps))
    eta = latest.sites.eta
    for a in range(len(sweeps)):
        sites = unboxed(sweeps[a].sites)
        proposal = unboxed(sweeps[a].proposal)
        kept = weights[a] * (1 - damping)
        taken = weights[a] * damping
        for i in range(len(tau)):
            damped = kept * sites.tau[i] + taken * proposal.tau[i]
            tau[i] += damped
            slope[i] += kept * sites.slope[i] + taken * proposal.slope[i]
            slope[i] += damped * (eta[i] - sites.eta[i])
    present = latest.sites.tau
    proposed = latest.proposal.tau
    for i in range(len(tau)):
        tau[i] = max(tau[i], 0.1 * min(present[i], proposed[i]))
    return Sites(latest.sites.w, eta, slope, tau)


@routine
def settle(
    design: Design,
    prior: Prior,
    link: Array,
    plan: Plan,
    method: Method,
    start: Sites,
    tol: float,
    distances: Array,
) -> Fitted:
    """Sweep until the Gaussian is within ``tol`` of the fixed point.

    ``distances`` receives each sweep's distance from it, and its size limits their number.
    """
    sweep = _sweep(design, prior, link, plan, method, start, tol)
    sweeps = [sweep]
    slot = 0  # of the latest sweep. Once the list is full, a new one takes the oldest's.
    products = np.zeros((_MEMORY, _MEMORY))
    damping = 1.0
    log_evidence = math.nan
    count = 0
    while count < len(distances) and math.isfinite(sweep.log_evidence):
        for a in range(len(sweeps)):
            products[slot, a] = products[a, slot] = dot(sweep.residual, sweeps[a].residual)
        following = _mixed(sweeps, sweep, products, damping)
        # Where sweeps converge slowly the residual is small, but the mixed step is not. With no
        # history to mix, only narrow rows show that convergence is fast.
        distance = _effect(design, sweep, sweep.proposal.slope, sweep.proposal.tau)
        if len(sweeps) > 1:
            distance = 2 * max(distance, _effect(design, sweep, following.slope, following.tau))
        else:
            widest = largest(sweep.variances)
            distance *= 1 + min(2 * math.sqrt(len(start.w) * widest) + 100 * widest, 30.0)
        distances[count] = distance
        count += 1
        if distance <= tol:
            log_evidence = sweep.log_evidence
            break

        trial = _sweep(design, prior, link, plan, method, following, tol)
        if not (
            math.isfinite(trial.log_evidence)
            and dot(trial.residual, trial.residual) <= 4 * products[slot, slot]
        ):
            # The sweep failed, or more than doubled the residual's length.
            # Take it back, and forget the history. If there was none, take a shorter step.
            if len(sweeps) == 1:
                damping /= 2
            sweeps = [sweep]
            slot = 0
            continue
        sweep = trial
        damping = min(1.25 * damping, 1.0)
        slot = (slot + 1) % _MEMORY
        if slot == len(sweeps):
            sweeps.append(sweep)
        else:
            sweeps[slot] = sweep

    dispersion = 0.0, 0.0, 0.0
    if plan.dispersed:
        terms = row_terms(design, link, sweep.sites.eta, WITH_DISPERSION)[1]
        information, informed = rows_information(design, terms, sweep.variances)
        dispersion = sweep.proposal.by_dispersion, information, informed
    return Fitted(
        unboxed(sweep.sites),
        log_evidence,
        unboxed(sweep.factor),
        unboxed(sweep.covariances),
        np.zeros(len(start.w)),
        np.empty(0),
        np.empty((0, 0)),
        dispersion,
    )
