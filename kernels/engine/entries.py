"""What Python calls: a whole fit for given hyperparameters, with the evidence's score."""

from typing import NamedTuple

from fastapprox._types import Array
from fastapprox.kernels.engine import factor
from fastapprox.kernels.engine.design import Design, Prior
from fastapprox.kernels.engine.laplace import Plan, Sites, evaluated, find_mode, laplace
from fastapprox.kernels.engine.sweeps import Method, settle
from fastapprox.kernels.engine.terms import Sums, Terms, prior_at, sums_of
from fastapprox.kernels.link import OWN
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine


class Part(NamedTuple):
    """Rows, their family's `link.Link.handle`, and the prior of their coefficients."""

    design: Design
    link: Array
    terms: Terms
    plan: Plan


class Result(NamedTuple):
    """A part's fit, as in `Fitted`, and the prior that it had."""

    sums: Sums
    sites: Sites
    shift: Array
    prior: Prior
    factor: factor.Factor


@routine
def _link_at(part: Part, values: Array) -> Array:
    """The family's handle, with the dispersion that these hyperparameters have."""
    link = part.link.copy()
    if part.plan.dispersed:
        link[OWN] = values[-1]
    return link


@kernel
def mode_alone(
    design: Design, prior: Prior, link: Array, plan: Plan, w: Array, tol: float, lengths: Array
) -> tuple[Sites, int, float]:
    """`find_mode`, with the curvatures of the mode itself, and minus the log posterior there."""
    mode, steps = find_mode(design, prior, link, plan, w, tol, lengths)
    loss, sites = evaluated(design, prior, link, mode.w)
    return sites, steps, loss


@kernel
def by_laplace(part: Part, x: Array, near: Sites, tol: float) -> Result:
    """For ``x``, which has the values of the held coefficients and then the hyperparameters."""
    design, _, terms, plan = part
    values = x[plan.held :]
    prior, log_constant = prior_at(design, terms, values)
    fitted = laplace(design, prior, _link_at(part, values), plan, near, x[: plan.held], tol)
    sums = sums_of(design, terms, values, fitted, log_constant)
    return Result(sums, fitted.sites, fitted.shift, prior, fitted.factor)


@kernel
def by_sweeps(
    part: Part, values: Array, near: Sites, tol: float, method: Method, distances: Array
) -> Result:
    """By VI or EP. Sweeps get their distances in ``distances``, and are as many at most."""
    design, _, terms, plan = part
    prior, log_constant = prior_at(design, terms, values)
    fitted = settle(design, prior, _link_at(part, values), plan, method, near, tol, distances)
    sums = sums_of(design, terms, values, fitted, log_constant)
    return Result(sums, fitted.sites, fitted.shift, prior, fitted.factor)


@kernel
def precision(design: Design, prior: Prior, tau: Array) -> factor.Blocks:
    """That of all coefficients."""
    return factor.precision(design, prior, tau, design.core)


@kernel
def solve(inverse: factor.Factor, vector: Array) -> Array:
    """See `factor.solve`."""
    return factor.solve(inverse, vector)
