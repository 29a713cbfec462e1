"""The posterior averaged over the hyperparameters θ, which is a mixture, as one Gaussian.

That Gaussian is the one for a central θ, with three changes. It has the mixture's mean. Its fixed
effects have the components' average covariance. And the spread of the components' means is added,
as a term of low rank.
"""

from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.low_rank import with_marginal
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.inference.integration import Mixture, Node, integrate, normal_points
from fastapprox.inference.model import Conditional, Fit
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.priors.hyperparameters import central_values

# A point on the wide axes, the coefficients' mean there, and its trial.
_Visited = tuple[Array, Array, Trial]


def _over_wide_axes(components: Components, axes: Axes) -> Mixture:
    """Quadrature, in which each point's fit starts from that of a neighbour."""
    peak = components.peak
    top = components.evidence.hyperparameters_in(peak.x)
    count = int(axes.wide.sum())

    def component(place: Array, neighbour: _Visited | None) -> tuple[Node, _Visited]:
        if neighbour is None:  # the first is the centre
            node, trial = components.at_top()
            return node, (place, node.mean, trial)
        origin, guess, near = neighbour
        if abs(origin).max() < 2:  # further out, the mean's rates at the mode no longer hold
            guess = guess + axes.means[:, axes.wide] @ (place - origin)
        values = top + axes.values[:, axes.wide] @ place
        node, trial = components.at(values, guess, near, 3 * components.tol)
        return node, (place, node.mean, trial)

    return integrate(component, count)


def _moments(mixture: Mixture, axes: Axes) -> tuple[Array, Array, Array]:
    """The mean, and the two parts of the law of total covariance.

    The first is E[cov], for the matched coefficients. The second is cov(E), as B with B Bᵀ.
    """
    weights = mixture.weights
    means = np.array([node.mean for node in mixture.nodes])
    mean = weights @ means
    within = np.tensordot(weights, [node.covariance for node in mixture.nodes], 1)
    between = axes.means[:, ~axes.wide]  # along which the mean is linear in θ
    if axes.wide.any():
        between = np.hstack([(means - mean).T * np.sqrt(weights), between])
    return mean, within, between


def averaged_fit(components: Components, axes: Axes) -> tuple[Fit, Array]:
    """The mixture over these axes as one Gaussian, and equally weighted draws of θ as rows."""
    evidence = components.evidence
    table = evidence.table
    narrow = ~axes.wide
    draws = evidence.hyperparameters_in(components.peak.x)[None]
    if narrow.any() and table.density.any():
        draws = draws + normal_points(int(narrow.sum()), 1) @ axes.values[:, narrow].T
    if axes.wide.any():
        mixture = _over_wide_axes(components, axes)
        draws = draws + mixture.draws @ axes.values[:, axes.wide].T
        draws = np.clip(draws, table.low - 10, table.high)
        central = central_values(table, draws)
        centre, trial = components.at(central, components.peak.mean, components.top, components.tol)
    else:
        centre, trial = components.at_top()
        mixture = Mixture([centre], np.ones(1), centre.log_density, draws)

    fit = evidence.solved(trial).fit
    mean, within, between = _moments(mixture, axes)
    inclusion = fit.inclusion
    if inclusion is not None:
        exclusion = mixture.weights @ (1 - np.array([node.inclusion for node in mixture.nodes]))
        inclusion = np.clip(1 - exclusion, 0, 1)
    failed = mixture.weights @ [not node.converged for node in mixture.nodes]
    averaged = replace(
        fit,
        mean=mean,
        form=with_marginal(fit.form, components.matched, within, between),
        log_evidence=mixture.log_integral + axes.log_volume + narrow.sum() * LOG_2PI / 2,
        converged=bool(centre.converged and failed < 0.01),
        inclusion=inclusion,
        conditional=Conditional(evidence.hyperparameters_in(trial.x), centre.mean, fit.form),
    )
    return averaged, draws
