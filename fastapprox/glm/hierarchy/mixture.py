"""The posterior averaged over the hyperparameters θ, which is a mixture, as one Gaussian.

That Gaussian is the one for a central θ, with three changes. It has the mixture's mean. Its fixed
effects, and the levels of small group terms, have the components' average covariance. And the
spread of the components' means is added, as a term of low rank.
"""

import operator

import numpy as np

from fastapprox._later import Later, changed
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.low_rank import with_marginal
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.balanced import balanced_draws, matching_values, skewed, uncertain_sds
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.confidence import Information
from fastapprox.glm.hierarchy.debiased import cheapest_integrand
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.ridge import Ridge
from fastapprox.glm.hierarchy.total_covariance import balanced_shape
from fastapprox.inference.integration.emulation import by_emulation
from fastapprox.inference.integration.nodes import Mixture, Node
from fastapprox.inference.integration.points import normal_points
from fastapprox.inference.integration.rules import integrate
from fastapprox.inference.model import Conditional, Fit
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.scoring import Table
from fastapprox.kernels.runtime.threads import limit_blas
from fastapprox.priors.hyperparameters import central_values

# Newton's steps that take as long as a fit. One takes a nanosecond for each unit of its work.
_STEPS_IN_A_FIT = 3
_STEPS_IN_SWEEPS = 20
_MOST_SAMPLED = 4  # axes. More take hundreds of fits by any other rule.

ROUGH = (
    "The hyperparameters are too many or too skewed to be averaged over well, so means may be off "
    "by 0.3 sd or more. Use fa.mcmc, or fewer correlated effects, as with || for |."
)


def _merged(mixture: Mixture) -> tuple[Node, Array]:
    """One node for all, with E[cov] as its covariance; and cov(E), as B with B Bᵀ.

    Those are the two parts of the law of total covariance.
    """
    weights = mixture.weights
    nodes = mixture.nodes
    means = np.array([node.mean for node in nodes])
    mean = weights @ means
    within = np.zeros(nodes[0].covariance.shape)
    for weight, node in zip(weights.tolist(), nodes, strict=True):
        within += weight * node.covariance
    converged = weights @ [not node.converged for node in nodes] < 0.01
    inclusion = None
    if nodes[0].inclusion is not None:
        exclusion = weights @ (1 - np.array([node.inclusion for node in nodes]))
        inclusion = np.clip(1 - exclusion, 0, 1)
    merged = Node(mixture.log_integral, mean, within, bool(converged), inclusion)
    if mixture.deviations is None:
        return merged, (means - mean).T * np.sqrt(weights)
    return merged, (mixture.deviations @ (means - mean)).T


def _is_costly(evidence: Evidence) -> bool:
    """Whether a fit is predicted to take a millisecond. It is the same for every route."""
    objective = evidence.objective
    largest = max((len(term.positions) for term in objective.terms.partitions()), default=0)
    core = objective.dim - largest * objective.predictors
    steps = _STEPS_IN_A_FIT if evidence.method == "laplace" else _STEPS_IN_SWEEPS
    return steps * (objective.rows.work + objective.dim * core**2 / 6) > 1e6


def _integrated(components: Components, axes: Axes, found: Information) -> tuple[Mixture, Axes]:
    """By the first rule that serves; and the axes, of which it integrated the wide ones.

    Over several axes an emulator needs the fewest fits, but its own work takes as long as a hundred
    small ones.
    """
    count = axes.wide_count
    if count > 1:  # products over many nodes would wake BLAS's threads
        limit_blas()
    if count > _MOST_SAMPLED or (count > 1 and _is_costly(components.evidence)):
        whole = axes._replace(wide_count=axes.values.shape[1])
        if shape_at := balanced_shape(components, whole, found):
            integrand = cheapest_integrand(components, whole)
            if mixture := by_emulation(integrand, shape_at, whole.wide_count):
                return mixture, whole
    return integrate(Ridge(components, axes), count), axes


def _narrow_draws(table: Table, found: Information, top: Array, axes: Array) -> Array:
    """Draws of θ along these axes alone, as rows."""
    if not axes.size:
        return top[None]
    return top + skewed(table, found, top, normal_points(axes.shape[1], 1) @ axes.T)


def _conditional(evidence: Evidence, mean: Array, trial: Trial) -> Conditional:
    density = Later(operator.add, trial.value, evidence.constant)
    form = evidence.solved(trial).fit.form
    return Conditional(evidence.hyperparameters_in(trial.x), mean, form, density)


def _carried(components: Components, node: Node, trial: Trial) -> Conditional:
    """See `Fit.carried`. It differs from the central component in two ways.

    Its group covariances are not nearly singular, since no digits of the rows' curvature would be
    left once their precision was subtracted.

    And its levels are moved by their skew. Held fixed effects are not at the joint mode, so at the
    levels' modes the rows would seem to have a slope where they have no curvature: along the
    intercept less all of a factor's levels. The evidence would then grow without end in that sd.
    """
    evidence = components.evidence
    values = evidence.hyperparameters_in(trial.x).tolist()
    pairs = zip(values, evidence.objective.hyperparameters, strict=True)
    regular = [each.regular(value) for value, each in pairs]
    if regular != values:
        node, trial = components.at(np.array(regular), node.mean, trial, components.tol)
    skew = evidence.solved(trial).fit.level_skew
    return _conditional(evidence, node.mean if skew is None else node.mean - skew, trial)


def averaged_fit(
    components: Components, axes: Axes, found: Information
) -> tuple[Fit, Array | Later[Array]]:
    """The mixture over these axes as one Gaussian, and equally weighted draws of θ as rows."""
    evidence = components.evidence
    table = evidence.table
    peak = components.peak
    scoring = found.scoring
    mixture = None
    if axes.wide_count:
        mixture, axes = _integrated(components, axes, found)
    narrow = axes.narrow_count
    top = evidence.hyperparameters_in(peak.x)
    along = axes.values[:, : narrow if evidence.has_hyperprior else 0]
    spread = axes.means[:, :narrow]  # along these axes the mean is linear in θ
    draws: Array | Later[Array]
    warnings: tuple[str, ...] = ()
    if mixture:
        if mixture.is_rough:
            warnings = (ROUGH,)
        draws = mixture.draws @ axes.values[:, narrow:].T + mixture.offsets()
        draws += _narrow_draws(table, found, top, along)[: len(draws)]
        # Below its floor an sd is as good as zero, so draws may go there, but must not underflow.
        draws = np.clip(draws, table.low - 10, table.high)
        central = matching_values(evidence.objective.terms, table, found, top, draws)
        centre, trial = components.at(central, peak.mean, components.top, components.tol)
        merged, between = _merged(mixture)
        spread = np.hstack([between, spread])
    elif not len(peak.measured) and len(uncertain := uncertain_sds(table, scoring)):
        # With few levels the fixed effects' variances are nearly linear in the levels' prior
        # variance. So the fit at the root mean square has about the mixture's covariance,
        # though the mode's mean is the nearer.
        draws = balanced_draws(table, scoring, top, uncertain)
        central = central_values(table, draws, 2)
        centre, trial = components.at(central, peak.mean, components.top, components.tol)
        merged = centre._replace(log_density=peak.value, mean=peak.mean)
    else:
        draws = Later(_narrow_draws, table, found, top, along)
        centre, trial = components.at_top()
        merged = centre._replace(mean=centre.mean + (peak.mean - peak.conditional_mean))

    fit = evidence.solved(trial).fit
    averaged = changed(
        fit,
        mean=merged.mean + evidence.mean_shift(trial),
        form=with_marginal(fit.form, components.matched, merged.covariance, spread),
        log_evidence=merged.log_density + axes.log_volume + narrow * LOG_2PI / 2,
        converged=centre.converged and merged.converged,
        inclusion=merged.inclusion,
        warnings=fit.warnings + warnings,
        conditional=_conditional(evidence, centre.mean, trial),
        carried=_carried(components, centre, trial) if evidence.objective.levels else None,
    )
    return averaged, draws
