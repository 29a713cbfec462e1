"""What Python calls for a fit by VI or EP."""

from fastapprox._types import Array
from fastapprox.kernels.engine.evidence import (
    Part,
    Result,
    link_at,
)
from fastapprox.kernels.engine.laplace import Sites, evaluated
from fastapprox.kernels.engine.sweeps import Method, settle
from fastapprox.kernels.engine.terms import prior_at, sums_of
from fastapprox.kernels.runtime.boxes import boxed
from fastapprox.kernels.runtime.jit import kernel


@kernel
def by_sweeps(
    given: Part, values: Array, near: Sites, tol: float, method: Method, distances: Array
) -> Result:
    """A fit by VI or EP at these hyperparameters. ``distances`` is as in `settle`.

    If ``near`` has only a point, then the first sites touch the rows' losses there.
    """
    part = boxed(given)
    prior, log_constant = prior_at(part.design, part.terms, values)
    link = link_at(part.link, part.plan.dispersed, values)
    prior_box = boxed(prior)
    if not len(near.tau):
        near = evaluated(part.design, prior_box, link, near.w)[1]
    fitted = settle(part.design, prior_box, link, part.plan, method, near, tol, distances)
    sums = sums_of(part.design, part.terms, values, boxed(fitted), log_constant)
    return Result(sums, fitted.sites, fitted.shift, prior, fitted.factor)
