"""Leave-one-out densities in which the group sds, too, are learned without the row.

A row's density given the others is the harmonic mean, over the sds' posterior, of that density at
each value of them. The one Gaussian of the result cannot give those, so each takes a fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from fastapprox._arguments import lazy_rng
from fastapprox._types import Array
from fastapprox.assess.loo_dispersion import LEAST_EFFECTIVE
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.inference.settings import Settings
from fastapprox.results.posterior import Posterior

_FITS = 32
_FEW_FITS = 4
_TOL = 0.01
# The one Gaussian costs `elpd` a few nats however many the rows, while its standard error grows as
# their root. Beyond this many, the first is under a tenth of the second.
_MOST_ROWS = 1000


def count_of_fits(objective: Regression, post: Posterior, has_skewed_levels: bool) -> int:
    """How many values of the group sds are worth a fit; 0 if the one Gaussian will do.

    With skewed levels its mean is a corrected one, at which EP's sites do not balance the prior.
    """
    rows = objective.observations.rows
    if not objective.levels:
        return 0
    if objective.terms.spiked or post.covariance != "full":
        return 0
    if all(each.prior is None for each in objective.terms.hyperparameters):
        return 0
    if rows.in_memory and rows.n <= _MOST_ROWS:
        return _FITS
    return _FEW_FITS if has_skewed_levels else 0


def _representatives(draws: Array, count: int) -> Array:
    """A few of these rows, stratified on the widest column and given each column's mean and sd."""
    order = np.argsort(draws[:, draws.std(0).argmax()], kind="stable")
    chosen = draws[order[(2 * np.arange(count) + 1) * len(draws) // (2 * count)]]
    stretch = draws.std(0) / np.maximum(chosen.std(0), 1e-300)
    return draws.mean(0) + (chosen - chosen.mean(0)) * stretch


def fits_given_sds(
    objective: Regression, post: Posterior, count: int
) -> Iterator[tuple[Regression, Gaussian]]:
    """Equally weighted objectives and their fits. Any dispersion stays as the objective has it."""
    values = _representatives(objective.unconstrained_draws(post.hyper), count)
    if objective.likelihood.dispersion:
        values[:, -1] = objective.central_values(post.hyper)[-1]
    name = "laplace" if objective.likelihood.family.quadratic else post.method
    method = {"laplace": laplace, "vi": vi, "ep": ep}[name]
    settings = Settings("full", _TOL, None, objective.centring.from_user(post.mean), lazy_rng(0))
    solver = choose_solver(objective, name, settings)
    warm = None
    for own in values:
        given = objective.at(own)
        fit, warm = solver.run(method, given, settings, warm)
        settings = replace(settings, start=fit.mean)
        yield given, Gaussian._of(fit.mean, fit.form, fit.centring or objective.centring)


def without_row(log_densities: Sequence[Array], frequencies: Array | None) -> tuple[Array, Array]:
    """From each row's log density given the others, under each of those fits.

    The second result says whether the row all but decides the sds.
    """
    logs = np.array(log_densities)
    part = 1.0 if frequencies is None else np.minimum(np.asarray(frequencies), 1)

    def log_sum(power: Array | float) -> Array:
        return logsumexp(power * logs, axis=0)

    effective = np.exp(2 * log_sum(-part) - log_sum(-2 * part)) / len(logs)
    return log_sum(1 - part) - log_sum(-part), ~(effective >= LEAST_EFFECTIVE) & (part > 0)
