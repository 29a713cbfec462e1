"""The mode by Newton steps that conjugate gradients solve, with no matrix."""

import math

from fastapprox._types import Array
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.search import advance, check_separation, first_point, steering_curvature
from fastapprox.glm.solvers.solver import Mode, Search


def find_mode(
    objective: Regression, theta: Array, search: Search, products: float = math.inf
) -> Mode:
    """Minimise from ``theta``, giving up after this many Hessian products."""
    point = first_point(objective, theta, True)
    tol = search.tol
    count = 0
    converged = False
    drift = math.inf
    last = math.inf
    convex = objective.likelihood.family.convex
    while not converged and count < search.most and products > 0:
        # Newton's own error is about a step times its drift, so solving more finely is waste.
        rough = min(drift / 20, 0.2) ** 2
        solution = objective.operator(steering_curvature(objective, point.tau)).solve(
            -point.gradient[:, None], absolute=(tol / 2) ** 2, rough=rough, most=products
        )
        step = solution.x[:, 0]
        length = math.sqrt(max(-float(step @ point.gradient), 0))
        search.report(length)
        count = count + 1
        products = products - len(solution.steps) - 3
        check_separation(objective, step, length, last)
        last = length
        drift = objective.rows.largest_product(step, objective.predictors)
        moved = advance(objective, point, step, True)
        if moved is None:
            break
        # Steps that only steer converge linearly, and leave an error of several times their length.
        error = drift * max(length, min(drift, 1)) if convex else 10 * length
        converged = solution.solved and error <= tol / 2
        point = moved
    return Mode(point.x, point.loss, point.tau, None, converged, count)
