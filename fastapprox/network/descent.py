"""Descent on a network's weights, with its sds held."""

from itertools import islice

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Rooted
from fastapprox.network.objective import NetworkObjective
from fastapprox.optimize.lbfgs import InverseHessian, descend
from fastapprox.optimize.line_search import LossAndGradient, Point


def descend_weights(
    objective: NetworkObjective,
    function: LossAndGradient,
    theta: Array,
    steering: Rooted | None,
    aim: float,
    steps: int,
) -> Point:
    """Take quasi-Newton steps down the objective's ``function``, until within ``aim`` sds.

    They are preconditioned by ``steering``, or else by the prior, which alone holds most weights.
    In whitened coordinates a step takes two products with the root, and not four.
    """
    form = steering or Diagonal((objective.n_rows * objective.precisions) ** -0.5)

    def whitened(z: Array) -> tuple[float, Array]:
        loss, gradient = function(theta + form.color(z))
        return loss, form.color_transpose(gradient)

    point = Point.at(whitened, np.zeros(objective.dim))
    inverse = InverseHessian(np.asarray, objective.dim)
    for new, length in islice(descend(whitened, point, inverse), steps):
        point = new
        # Where the Hessian is far from Gauss-Newton's, steps may be short though the mode is far.
        distance = length if steering is None else np.linalg.norm(point.gradient)
        if distance < aim:
            break
    return Point.at(function, theta + form.color(point.x))
