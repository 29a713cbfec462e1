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
from fastapprox.kernels.engine.design import Design, Prior, add_transposed, penalty
from fastapprox.kernels.engine.factor import (
    Blocks,
    Factor,
    covariance,
    eliminate,
    factor_of,
    row_variances,
    solve,
)
from fastapprox.kernels.engine.laplace import (
    Fitted,
    Plan,
    Sites,
    newton_step,
    row_terms,
    rows_information,
)
from fastapprox.kernels.runtime.routines import routine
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
    log_evidence: float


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
    loss = by_dispersion = 0.0
    for i in range(n):
        weight = design.weights[i] if design.weights.size else 1.0
        for term in range(len(out)):
            out[term, i] = weight * out[term, i] if weight > 0 else 0.0
        loss += out[0, i]
        by_dispersion -= out[3, i] if len(out) > 3 else 0.0
    # The prior's expected loss has tr(P₀ Σ) = dim - Σ τ v.
    return _Proposal(out[1], out[2], dot(sites.tau, variances) / 2 - loss, by_dispersion)


@routine
def _propose_ep(
    design: Design, link: Array, method: Method, sites: Sites, variances: Array, out: Array
) -> _Proposal:
    n = len(variances)
    copies = np.ones(n)  # a row of frequency f is f like sites, of which the cavity lacks one
    powers = np.ones(n)
    sds = np.empty(n)
    gaps = np.empty(n)  # from the mean to the cavity's
    log_evidence = by_dispersion = 0.0
    for i in range(n):
        if design.frequencies.size:
            copies[i] = max(design.frequencies[i], 1.0)
        if design.weights.size:
            powers[i] = design.weights[i] / copies[i]
        variance = max(variances[i], 0.0)
        left = max(1 - sites.tau[i] / copies[i] * variance, 1e-8)
        sds[i] = math.sqrt(variance / left)
        gaps[i] = variance / left * sites.slope[i] / copies[i]
        log_evidence += (gaps[i] * sites.slope[i] - copies[i] * math.log(left)) / 2
    means = plus(plus(sites.eta, 1.0, design.offset), 1.0, gaps)
    _tilted_terms(method.address, (link, method.rules, means, sds, design.y, powers, out))
    for i in range(n):
        if powers[i] > 0:
            log_evidence += copies[i] * out[0, i]
            by_dispersion += copies[i] * out[3, i] if len(out) > 3 else 0.0
            pull = out[1, i]
            out[1, i] = copies[i] * (pull - out[2, i] * (gaps[i] - sds[i] ** 2 * pull))
            out[2, i] *= copies[i]
        else:
            out[1, i] = out[2, i] = 0.0
    return _Proposal(out[1], out[2], log_evidence, by_dispersion)


@routine
def _sweep(
    design: Design, prior: Prior, link: Array, plan: Plan, method: Method, given: Sites
) -> _Sweep:
    factor = factor_of(eliminate(design, prior, given.tau, design.core), design.core)
    sites = newton_step(design, prior, given, factor)[0]
    covariances = covariance(factor)
    variances = row_variances(design, covariances)
    out = np.zeros((4 if plan.dispersed else 3, len(variances)))
    if method.kind == EP:
        proposal = _propose_ep(design, link, method, sites, variances, out)
    else:
        proposal = _propose_vi(design, link, method, sites, variances, out)
    log_evidence = proposal.log_evidence - penalty(design, prior, sites.w)[0] - factor.log_det / 2
    return _Sweep(sites, factor, covariances, variances, proposal, log_evidence)


@routine
def _effect(design: Design, sweep: _Sweep, slope: Array, tau: Array) -> float:
    """By how many sds other sites would move a mean, or by what share an sd, at most.

    Half the largest relative change in a τ bounds the second, but for rows too light to matter.
    """
    gradient = np.zeros(len(sweep.sites.w))
    add_transposed(design, plus(slope, -1.0, sweep.sites.slope), gradient)
    effect = math.sqrt(abs(dot(gradient, solve(sweep.factor, gradient))))
    for i, variance in enumerate(sweep.variances):
        leverage = sweep.sites.tau[i] * variance
        effect = max(effect, abs(tau[i] * variance - leverage) / (2 * leverage + 0.2 / len(tau)))
    return effect


@routine
def _residual(sweep: _Sweep) -> Array:
    """The proposed changes in the sites, each by its effect on its own row."""
    n = len(sweep.variances)
    out = np.empty(2 * n)
    for i, variance in enumerate(sweep.variances):
        out[i] = (sweep.proposal.tau[i] - sweep.sites.tau[i]) * variance
        out[n + i] = (sweep.proposal.slope[i] - sweep.sites.slope[i]) * math.sqrt(abs(variance))
    return out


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
    for a, weight in enumerate(_mixing_weights(products, len(sweeps))):
        sites = sweeps[a].sites
        proposal = sweeps[a].proposal
        damped = plus(sites.tau, damping, plus(proposal.tau, -1.0, sites.tau))
        add_multiple(tau, weight, damped)
        add_multiple(slope, weight * (1 - damping), sites.slope)
        add_multiple(slope, weight * damping, proposal.slope)
        add_product(slope, weight, damped, plus(latest.sites.eta, -1.0, sites.eta))
    for i in range(len(tau)):
        tau[i] = max(tau[i], min(latest.sites.tau[i], latest.proposal.tau[i]) / 10)
    return Sites(latest.sites.w, latest.sites.eta, slope, tau)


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

    Sweeps get their distances in ``distances``, and are as many at most.
    """
    sweep = _sweep(design, prior, link, plan, method, start)
    sweeps = [sweep]
    residuals = [_residual(sweep)]
    slot = 0  # of the latest sweep. Once the lists are full, a new one takes the oldest's.
    products = np.zeros((_MEMORY, _MEMORY))
    damping = 1.0
    log_evidence = math.nan
    count = 0
    while count < len(distances) and math.isfinite(sweep.log_evidence):
        for a in range(len(sweeps)):
            products[slot, a] = products[a, slot] = dot(residuals[slot], residuals[a])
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

        trial = _sweep(design, prior, link, plan, method, following)
        residual = _residual(trial)
        if not (
            math.isfinite(trial.log_evidence)
            and dot(residual, residual) <= 4 * products[slot, slot]
        ):
            # Take it back, and forget the history. If there was none, take a shorter step.
            damping /= 2 if len(sweeps) == 1 else 1
            sweeps = [sweep]
            residuals = [residuals[slot]]
            slot = 0
            continue
        sweep = trial
        damping = min(1.25 * damping, 1.0)
        slot = (slot + 1) % _MEMORY
        if slot == len(sweeps):
            sweeps.append(sweep)
            residuals.append(residual)
        else:
            sweeps[slot] = sweep
            residuals[slot] = residual

    dispersion = 0.0, 0.0, 0.0
    if plan.dispersed:
        terms = row_terms(design, link, sweep.sites.eta, 6)[1]
        information, informed = rows_information(design, terms, sweep.variances)
        dispersion = sweep.proposal.by_dispersion, information, informed
    return Fitted(
        sweep.sites,
        log_evidence,
        sweep.factor,
        sweep.covariances,
        np.zeros(len(start.w)),
        total(sweep.variances),
        np.empty(0),
        np.empty((0, 0)),
        dispersion,
    )
