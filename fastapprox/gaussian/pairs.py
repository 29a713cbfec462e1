"""The covariances of many linear predictors, from the products of each two of a few columns."""

from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.gaussian import Gaussian


def projection_by_pairs(
    q: Gaussian, intercept: bool, predictors: int
) -> Callable[[LocalRows], tuple[Array, Array]]:
    """Like `project`, but a row costs (columns × predictors)², not columns × predictors³."""
    root = q._square_root()
    p = q.dim // predictors
    blocks = (root @ root.T).reshape(predictors, p, predictors, p).transpose(1, 3, 0, 2)
    table = blocks.reshape(p * p, -1)
    identity = np.eye(p)

    @np.errstate(invalid="ignore", over="ignore")
    def project(rows: LocalRows) -> tuple[Array, Array]:
        design = rows.centred(intercept, q._centring.centre, q._centring.far).times(identity)
        products = (design[:, :, None] * design[:, None]).reshape(rows.n, -1)
        covariances = (products @ table).reshape(rows.n, predictors, predictors)
        return design @ q._theta.reshape(predictors, p).T, covariances

    return project
