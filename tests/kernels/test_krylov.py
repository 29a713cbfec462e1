import numpy as np
import pytest

from fastapprox.kernels import krylov
from tests.kernels.naive import assert_filled, given, output


@pytest.mark.parametrize("k", [1, 2, 3, 7, 8, 9, 17])
@pytest.mark.parametrize("size", [0, 1, 50])
def test_each_update(size, k):
    rng = np.random.default_rng(0)
    (A, B, C, D), step = rng.normal(size=(4, size, k)), rng.normal(size=k)
    scales = rng.random((2, size))

    krylov.column_dots(output(A), output(B), dots := output(step))
    assert_filled(dots, (A * B).sum(0))

    x, r, norms = output(C), output(D), output(np.ones((2, k)))
    krylov.advance(output(step), output(A), output(B), x, r, output(scales), norms)
    assert_filled(x, C + step * A)
    assert_filled(r, D - step * B)
    assert_filled(norms, scales @ (D - step * B) ** 2)

    krylov.turn(output(step), output(A), output(scales[0]), direction := output(B))
    assert_filled(direction, scales[0][:, None] * A + step * B)

    krylov.add_outer(given(scales[0]), output(step), out := output(A))
    assert_filled(out, A + np.outer(scales[0], step))
