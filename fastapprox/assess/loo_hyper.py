"""Leave-one-out densities in which the hyperparameters, too, are learned without the row.

A row's density given the others is the harmonic mean, over their posterior, of that density at
each value of them. The one Gaussian of the result cannot give those, so each takes a fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from fastapprox._arguments import lazy_rng
from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.assess.loo_dispersion import LEAST_EFFECTIVE
from fastapprox.assess.loo_sites import LooTerms
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import limit_blas
from fastapprox.results.posterior import Posterior

_FITS = 32
_FEW_FITS = 4
_TOL = 0.01
# The one Gaussian costs `elpd` a few nats however many the rows, while its standard error grows as
# their root. Beyond this many, the first is under a tenth of the second.
_MOST_ROWS = 1000
_MOST_LEVERAGE = 0.25  # of the average row


def dispersion_moves_fit(objective: Regression, post: Posterior, terms: LooTerms) -> bool:
    """Whether a learned dispersion does more than rescale the posterior, as on wide data.

    It weighs the rows against the prior, and a high leverage magnifies any error in that.
    """
    if not (objective.likelihood.dispersion and post.hyper.sd[-1]):
        return False
    return terms.informed > _MOST_LEVERAGE * objective.observations.total


def count_of_fits(objective: Regression, post: Posterior, terms: LooTerms) -> int:
    """How many values of the hyperparameters are worth a fit; 0 if the one Gaussian will do.

    With skewed levels its mean is a corrected one, at which EP's sites do not balance the prior.
    """
    if objective.terms.spiked or post.covariance != "full":
        return 0
    has_priors = any(each.prior is not None for each in objective.terms.hyperparameters)
    has_group_sds = objective.levels > 0 and has_priors
    moves = dispersion_moves_fit(objective, post, terms)
    if not (has_group_sds or moves):
        return 0
    rows = objective.observations.rows
    if rows.in_memory and rows.n <= _MOST_ROWS:
        return _FITS
    return _FEW_FITS if terms.has_skewed_levels or moves else 0


def _representatives(draws: Array, count: int) -> Array:
    """A few of these rows, stratified on the widest column and given each column's mean and sd."""
    order = np.argsort(draws[:, draws.std(0).argmax()], kind="stable")
    chosen = draws[order[(2 * np.arange(count) + 1) * len(draws) // (2 * count)]]
    stretch = draws.std(0) / np.maximum(chosen.std(0), 1e-300)
    return draws.mean(0) + (chosen - chosen.mean(0)) * stretch


def fits_given_values(
    objective: Regression, post: Posterior, count: int, holds_dispersion: bool
) -> Iterator[tuple[Regression, Gaussian]]:
    """Equally weighted objectives and their fits. A held dispersion stays at its central value."""
    values = _representatives(objective.unconstrained_draws(post.hyper), count)
    if objective.likelihood.dispersion and holds_dispersion:
        values[:, -1] = objective.central_values(post.hyper)[-1]
    name = "laplace" if objective.likelihood.family.quadratic else post.method
    method = {"laplace": laplace, "vi": vi, "ep": ep}[name]
    settings = Settings("full", _TOL, None, objective.centring.from_user(post.mean), lazy_rng(0))
    limit_blas()
    solver = choose_solver(objective, name, settings)
    warm = None
    for own in values:
        given = objective.at(own)
        if not holds_dispersion:
            given = replace(given, likelihood=changed(given.likelihood, dispersion=None))
        fit, warm = solver.run(method, given, settings, warm)
        settings = replace(settings, start=fit.mean)
        yield given, Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring)


def without_row(log_densities: Sequence[Array], frequencies: Array | None) -> tuple[Array, Array]:
    """From each row's log density given the others, under each of those fits.

    The second result says whether the row all but decides the hyperparameters.
    """
    logs = np.array(log_densities)
    part = 1.0 if frequencies is None else np.minimum(np.asarray(frequencies), 1)

    def log_sum(power: Array | float) -> Array:
        return logsumexp(power * logs, axis=0)

    effective = np.exp(2 * log_sum(-part) - log_sum(-2 * part)) / len(logs)
    return log_sum(1 - part) - log_sum(-part), ~(effective >= LEAST_EFFECTIVE) & (part > 0)
