import warnings

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import fastapprox as fa


@pytest.fixture(scope="module")
def post():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 3)), columns=["draw", "chain", "kg/m2"])
    return fa.vi(fa.Logistic(X, rng.logistic(size=200) < X.draw))


def test_the_draws_are_the_posteriors_under_its_names(post):
    dataset = post.to_xarray(50, seed=1)
    assert dict(dataset.sizes) == {"chain": 1, "draw": 50, "parameter": 4}
    assert_array_equal(dataset.w.sel(chain=0, parameter="kg/m2"), post.sample(50, seed=1)[:, 3])
    with pytest.raises(ValueError, match="draws must be at least 1"):
        post.to_xarray(0)


def test_arviz_reads_it(post):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.x announces 1.x
        import arviz

    table = arviz.summary(post.to_xarray(4000, seed=0), kind="stats", round_to="none")
    assert list(table.index) == [f"w[{name}]" for name in post.names]
    assert_allclose((table["mean"] - post.mean) / post.sd, 0, atol=4 / np.sqrt(4000))
    assert_allclose(table["sd"], post.sd, rtol=4 / np.sqrt(8000))


def test_it_goes_to_netcdf(post, tmp_path):
    dataset = post.to_xarray(10)
    dataset.to_netcdf(tmp_path / "draws.nc", engine="scipy")
    assert xarray.load_dataset(tmp_path / "draws.nc").equals(dataset)


def test_bounded_parameters_come_on_both_scales():
    bounds, names = [None, (0, None)], ["mu", "tau"]
    model = fa.Density(lambda w: -(w[0] ** 2) - w[1], [0, 1], bounds=bounds, names=names)
    dataset = fa.laplace(model).to_xarray(20)
    assert_allclose(dataset.constrained.sel(bounded="tau"), np.exp(dataset.w[..., 1]))
