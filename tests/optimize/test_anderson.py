import numpy as np
from numpy.testing import assert_allclose

from fastapprox.optimize.anderson import Anderson

HESSIAN = np.array([[4.0, 1.9, 0], [1.9, 1, 0], [0, 0, 1]])


def test_anderson_solves_a_linear_problem_whose_plain_iteration_diverges():
    def image(x):
        return x - HESSIAN @ x + 1

    def products(*vectors):
        residuals = np.subtract(vectors[1::2], vectors[::2])
        return residuals @ residuals.T

    history = Anderson((np.zeros(3), image(np.zeros(3))))
    for _ in range(6):
        x = history.weights() @ history.vectors
        history = history.extended(x, image(x), products)
    assert_allclose(HESSIAN @ x, 1, 1e-5)
    assert history.restarted().damping == 1 == 2 * history.restarted().restarted().damping
