"""How a sweep moves the prior's scales: by MacKay's update.

That rests on the effective number of coefficients, γ = tr(H⁻¹ Zᵀ W Z). Columns that come together,
as words do, are one piece of evidence, but a field that is not rotated counts each of them. It
overstates γ, and the rows' variances, which sum to γ once weighted by τ. So it would learn too
narrow a prior. A solve with the whole Hessian tells the *share* of the field's number which is
real, and both are multiplied by it.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.mean_field.point import Point
from fastapprox.glm.objective import Regression
from fastapprox.priors.hyperparameters import limits, log_hyperprior, table_of
from fastapprox.priors.terms import Moments

LONGEST_STEP = math.log(2)  # in a log sd
_PROBE_RESIDUAL = 0.01
_PROBED = 1000  # informed coefficients in all probes together, for an error of a few percent
_MOST_PROBES = 8
_LEAST_SHARE = 0.1


def informed_share(point: Point) -> float:
    """γ over the field's number, by Hutchinson's estimate."""
    scores = point.matched
    rng = np.random.default_rng(0)
    traces = []
    for _ in range(min(math.ceil(_PROBED / point.informed), _MOST_PROBES)):
        signs = rng.choice([-1.0, 1.0], scores.dim)
        product = point.passes.curvature_times(point.rows.tau, scores.color(signs))
        traces.append(signs @ point.solve(scores.color_transpose(product), _PROBE_RESIDUAL))
    return float(np.clip(np.mean(traces) / point.informed, _LEAST_SHARE, 1))


def squares_and_informed(objective: Regression, point: Point, mean: Array) -> tuple[Array, Array]:
    """For each scale, the sum of its squared means in prior sds, and its part of γ.

    Their difference is the evidence's slope in the log of the scale.
    """
    coordinates = point.passes.coordinates
    theta = coordinates.to_coefficients(mean)
    form = coordinates.form(point.matched)
    moments = Moments(theta, form, theta, objective.predictors, objective.rows.n)
    score = objective.terms.score(point.field.values, moments)
    return score.gradient + score.informed, point.share * score.informed


def next_scales(objective: Regression, point: Point, mean: Array) -> Array:
    """Their logs after a sweep that leads to ``mean``."""
    squares, informed = squares_and_informed(objective, point, mean)
    slope = log_hyperprior(table_of(objective.hyperparameters), point.field.values)[1]
    squares += np.maximum(slope, 0)
    informed += np.maximum(-slope, 0)
    steps = np.log(np.maximum(squares, 1e-12) / np.maximum(informed, 1e-12)) / 2
    steps = np.clip(steps, -LONGEST_STEP, LONGEST_STEP)
    return np.clip(point.field.values + steps, *limits(objective.hyperparameters))
