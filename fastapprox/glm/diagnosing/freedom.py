"""What Satterthwaite's degrees of freedom need of a linear mixed model's fit. It reads no rows.

With the precision P = Q(θ) + Zᵀ Z / σ², the covariance changes by dΣ = -Σ dP Σ. For a group term's
hyperparameter dP is dQ, and for log σ it is -2 (P - Q).
"""

import numpy as np

from fastapprox._later import Later, unread
from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import units
from fastapprox.gaussian.student import Satterthwaite
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Conditional, Fit
from fastapprox.priors.prior import Prior

_MOST_FIXED = 200  # fixed effects; any further ones keep normal intervals
_MOST_VARIANCE = 50.0  # of an unconstrained hyperparameter
_STEP = 1e-4  # in an unconstrained hyperparameter


def satterthwaite(objective: Regression, fit: Fit) -> Satterthwaite | None:
    """For a fit by REML, computed on first use. None if a group sd has a prior, or is given."""
    count = min(objective.dim - objective.levels, _MOST_FIXED)
    learned = objective.terms.hyperparameters
    if not (count and learned and fit.conditional and fit.form.name == "full"):
        return None
    if any(each.prior is not None for each in learned):
        return None
    covariance = unread(fit, "hyper_covariance")
    return Satterthwaite(
        Later(_moments, objective.terms, fit.conditional, covariance, count),
        Later(_loadings, fit.centring or objective.centring, objective.dim, count),
    )


def _loadings(centring: Centring, dim: int, count: int) -> Array:
    """The user's first coefficients, as combinations of the centred ones."""
    return centring.gradient_from_user(units(dim, np.arange(count)))[:count].copy()


def _moments(terms: Prior, conditional: Conditional, covariance: Array, count: int) -> Array:
    """The first coefficients' covariance, then its change for each standard error of θ."""
    values, _, form, _ = conditional
    columns = form.solve(units(form.dim, np.arange(count)))

    def prior_part(at: Array) -> Array:
        return columns.T @ terms.at(at).precision.times(columns)

    steps = _STEP * np.eye(len(values))[:-1]
    rates = [
        (prior_part(values - step) - prior_part(values + step)) / (2 * _STEP) for step in steps
    ]
    rates.append(2 * (columns[:count] - prior_part(values)))

    # One that ended on a limit, as an sd of zero, has no standard error, and counts as given.
    known = np.flatnonzero(covariance.diagonal() < _MOST_VARIANCE)
    root = np.linalg.cholesky(covariance[np.ix_(known, known)])
    return np.concatenate([columns[None, :count], np.tensordot(root.T, np.array(rates)[known], 1)])
