import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastapprox.gaussian.dense import triangular_solve


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("shape", [(4,), (4, 0), (4, 1), (4, 3)])
def test_a_triangular_solve_inverts_the_product_and_leaves_its_input(shape, lower, order):
    rng = np.random.default_rng(0)
    T = np.array((np.tril if lower else np.triu)(rng.uniform(1, 2, (4, 4))), order=order)
    V = np.array(rng.normal(size=shape), order=order)
    assert_allclose(T @ triangular_solve(T, lower, V), V)


def test_a_singular_triangle_raises():
    with pytest.raises(np.linalg.LinAlgError):
        triangular_solve(np.diag([1.0, 0.0]), True, np.ones(2))
