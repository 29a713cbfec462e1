import numpy as np
import pytest

import fastapprox as fa
from fastapprox.design import wide


@pytest.mark.parametrize("unit", [1e-30, 1.0, 1e30])
def test_float32_keeps_seven_digits_of_a_wide_fits_sds(unit, monkeypatch):
    """The first columns are large, so the data decide their slopes and they need float64."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((100, 6000)), rng.integers(2, size=100)
    X[:, :3] *= 60
    X[:, -1] = 0
    model = fa.Logistic(X * unit, y, prior=fa.Normal(0, 1 / unit))
    exact = fa.laplace(model).sd
    monkeypatch.setattr(wide, "_WORTH_SINGLE", 0)
    sd = fa.laplace(model).sd
    assert (sd != exact).any()
    np.testing.assert_allclose(sd, exact, rtol=1e-7)
