"""What Python calls. Each boxes the tuples that it is given, and runs routines on them."""

from fastapprox._types import Array
from fastapprox.kernels.engine import factor
from fastapprox.kernels.engine.design import Design, Prior
from fastapprox.kernels.engine.evidence import (
    LaplaceEvidence,
    Part,
    Result,
    Shared,
    curvature_at,
    fit_by_laplace,
    judged,
    restricted_sums,
)
from fastapprox.kernels.engine.laplace import Parabola, Plan, Sites, coefficient_mode, evaluated
from fastapprox.kernels.engine.terms import Sums, prior_at
from fastapprox.kernels.hyper import mode, peak
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.scoring import Scoring
from fastapprox.kernels.runtime.boxes import boxed, unboxed
from fastapprox.kernels.runtime.jit import kernel


@kernel
def mode_alone(
    design: Design, prior: Prior, link: Array, plan: Plan, w: Array, tol: float, lengths: Array
) -> tuple[Sites, int, float, Array]:
    """`coefficient_mode`, with the curvatures, minus the log posterior and the precision there."""
    design_box = boxed(design)
    prior_box = boxed(prior)
    w, _, steps = coefficient_mode(design_box, prior_box, link, boxed(plan), w, tol, lengths)
    loss, sites = evaluated(design_box, prior_box, link, w)
    blocks = factor.gram(design_box, sites.tau, design.core)
    return sites, steps, loss, factor.with_prior(blocks, prior_box).core


@kernel
def laplace_peak(
    part: Part, shared: Shared, start: Array, distances: Array
) -> tuple[peak.Peak, Trial, float]:
    """The whole search for the peak of Laplace's evidence.

    The last result is the prior's log constant at the first guesses.
    """
    evidence = boxed(LaplaceEvidence(part, shared, shared.search, start, distances, True))
    found, top = peak.measure_peak(evidence, mode.find_mode(evidence))
    first_guesses = shared.search.table.start
    return (
        found,
        unboxed(top),
        prior_at(evidence.part.design, evidence.part.terms, first_guesses)[1],
    )


@kernel
def by_laplace(part: Part, x: Array, near: Parabola, tol: float) -> Result:
    """See `fit_by_laplace`."""
    return fit_by_laplace(boxed(part), x, boxed(near), tol)


@kernel
def restricted(part: Part, x: Array, result: Result, core: Array) -> Sums:
    """See `restricted_sums`."""
    return restricted_sums(boxed(part), x, boxed(result), core)


@kernel
def curvature(part: Part, x: Array, result: Result, directions: Array) -> tuple[Array, Array]:
    """See `curvature_at`."""
    return curvature_at(boxed(part), x, boxed(result), directions)


@kernel
def judge(
    shared: Shared, link: Array, x: Array, sums: Sums
) -> tuple[float, Array, Array, Scoring, Array]:
    """See `judged`."""
    return judged(boxed(shared), link, x, boxed(sums))


@kernel
def gram(design: Design, tau: Array) -> factor.Blocks:
    """Zᵀ diag(τ) Z, over all coefficients."""
    return factor.gram(boxed(design), tau, design.core)


@kernel
def row_variances(design: Design, result: Result) -> Array:
    """Those of the linear predictors, in a fit that holds no coefficient."""
    return factor.row_variances(boxed(design), factor.covariance(result.factor))


@kernel
def precision(gram: factor.Blocks, prior: Prior) -> factor.Blocks:
    """The sum of a `gram` and the prior's precision."""
    return factor.with_prior(factor.copied(gram, len(gram.core)), boxed(prior))
