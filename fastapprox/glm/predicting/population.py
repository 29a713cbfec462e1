"""E[y] averaged over the distribution of group effects, at each draw of the rest.

The effects add a normal term to a row's linear predictor, and that term is integrated out. Drawing
new levels instead would add the variance of one more sample of levels to that of the posterior.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fastapprox._types import Array
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.glm.building.groups import is_learned
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.predicting.new_rows import NewLevels
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.integration.points import sobol_points

# Under a log link E[y] grows as exp(sd² / 2), so with few levels its posterior mean is infinite.
# Capping the variance at the end of its 95% interval keeps the mean finite, and intervals close.
_CAP = 0.975
# Classes' probabilities are averaged at antithetic pairs of quasi-random points. A few rows share
# one set, so that a curve through them is smooth. Many take short runs of a longer set in turn,
# and their errors cancel in the average.
_FEW_ROWS = 256
_SHARED_POINTS = 32
_POINTS = 1024
_RUN = 4


class Population(NamedTuple):
    """A group term to average over, and the positions of its fitted effects.

    Attributes
    ----------
    rows : NewLevels
    positions : ndarray of shape (levels × predictors, effects)
    """

    rows: NewLevels
    positions: Array

    def covariances(self, parameters: Parameters, paired: bool) -> Array:
        """Of one level's effects, with the shape (effects, effects, draws).

        Each draw's matrix is only scaled or moved as a whole, and is measured against the average
        one, so that nothing depends on the origin of a slope's column.
        """
        average = self.rows.prior.covariance
        if not is_learned(self.rows.term, parameters.hyper):
            return average[:, :, None]
        covariances = np.moveaxis(self.rows.covariances(parameters), 0, -1)

        units = np.sqrt(np.outer(average.diagonal(), average.diagonal()))
        precision = np.linalg.pinv(average / units, hermitian=True) / units
        sizes = np.tensordot(precision, covariances)
        covariances *= np.minimum(np.quantile(sizes, _CAP) / sizes, 1)
        if paired:
            return covariances
        return covariances[:, :, sizes.argsort()[self._ranks(precision, parameters)]]

    def _ranks(self, precision: Array, parameters: Parameters) -> Array:
        """For each draw of the coefficients, the rank in size of the covariance to go with it.

        A Gaussian posterior holds the two apart, but they are far from independent: under a logit
        link a larger sd goes with larger coefficients, and the two cancel in the population's
        mean. Given the effects, a variance is their sum of squares over a chi-squared variable.
        """
        effects = parameters.theta[self.positions]
        squares = np.einsum("las,las->s", effects, precision @ effects)
        sizes = squares / parameters.rng.chisquare(self.positions.size, parameters.draws)
        return sizes.argsort().argsort()


@cache
def _normal_points(count: int, predictors: int) -> Array:
    """Sobol's points as normal contrasts between classes, of shape (count, predictors)."""
    points = ndtri(sobol_points(predictors, count, 0))
    if count >= 2 * predictors:  # enough to be given the exact covariance
        points = np.linalg.solve(np.linalg.cholesky(points.T @ points / count), points.T).T
    return points @ np.linalg.cholesky(coupling(predictors)).T


def _class_probabilities(
    cases: Cases, predictors: int, eta: Array, variance: Array, rows: slice
) -> Array:
    """Their averages over normal terms with these variances."""
    if cases.n <= _FEW_ROWS:
        count = each = _SHARED_POINTS
    else:
        count = _POINTS
        each = _RUN
    points = _normal_points(count, predictors)
    firsts = np.arange(*rows.indices(cases.n)) * each
    sd = np.sqrt(variance)[:, None]
    total = np.zeros((len(eta), *cases.shape, eta.shape[-1]))
    for k in range(each):
        shift = sd * points[(firsts + k) % count, :, None]
        total += cases.means(eta + shift)
        total += cases.means(eta - shift)
    return total / (2 * each)


def over_populations(
    cases: Cases, family: Family, populations: Sequence[Population], paired: bool
) -> Cases:
    """Cases whose outputs are E[y], from ``cases`` that read no level of these terms.

    ``paired`` says that the draws of the hyperparameters go with those of the coefficients.
    """

    def outputs(parameters: Parameters) -> Callable[[slice], Array]:
        covariances = [each.covariances(parameters, paired) for each in populations]
        theta = parameters.theta.copy()
        for each in populations:
            theta[each.positions] = 0
        rest = cases.outputs(parameters._replace(theta=theta))

        def means(rows: slice) -> Array:
            eta = rest(rows)
            variance = np.zeros((len(eta), parameters.draws))
            for each, covariance in zip(populations, covariances, strict=True):
                values = each.rows.values[rows]
                eta = (eta.T + values @ each.rows.prior.mean).T
                variance += np.tensordot(values[:, :, None] * values[:, None], covariance)
            np.maximum(variance, 0, out=variance)  # rounding, at a correlation of ±1
            if cases.shape:
                return _class_probabilities(cases, family.predictors, eta, variance, rows)
            return family.predict(eta.ravel(), variance.ravel()).reshape(eta.shape)

        return means

    return cases._replace(outputs=outputs, means=np.asarray)
