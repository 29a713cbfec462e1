"""The exact posterior of a few coefficients, with the hyperparameters summed over a grid."""

from itertools import product

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.objective import Regression
from fastapprox.priors.dispersion import integrable
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import log_hyperprior, table_of

# In sds. Given coefficients far in their tails, a noise sd lies far in its own.
_NODES = np.arange(-4, 10, 0.7)
_NARROW = 0.03  # in a log sd, which changes the density by under a percent within 2 sds


def integrated_loss(objective: Regression, hyper: Hyper, points: Array) -> Array:
    """Minus its log at each column of ``points``, but for a constant. ``hyper`` places the grid."""
    table = table_of(objective.hyperparameters)
    centre = objective.central_values(hyper)
    sds = objective.unconstrained_draws(hyper).std(0)
    axes = []
    for k, each in enumerate(objective.hyperparameters):
        sd = sds[k] or (2 * objective.likelihood.total) ** -0.5  # if the fit held it
        nodes = centre[k] + sd * _NODES if integrable(each) and sd > _NARROW else centre[k : k + 1]
        axes.append(nodes)
    log_density = np.full(points.shape[1], -np.inf)
    for values in map(np.array, product(*axes)):
        given = objective.at(values.clip(table.low, table.high))
        log_joint = log_hyperprior(table, values)[0].sum() - given.at_user_points(points)
        log_density = np.logaddexp(log_density, log_joint)
    return -log_density
