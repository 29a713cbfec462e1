"""A hyperparameter with a prior is integrated over, even beside one whose prior is flat."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import fastapprox as fa


def test_a_flat_shape_leaves_the_group_sd_its_quadrature():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=400), "g": np.arange(400) % 4})
    mean = np.exp(2 + 0.3 * data.x + np.array([-0.1, 0, 0.05, 0.1])[data.g])
    data["y"] = rng.poisson(mean * rng.gamma(3, 1 / 3, 400))
    options = {"prior": fa.Flat(), "group_prior": fa.GroupPrior()}
    post = fa.laplace(fa.NegativeBinomial.from_formula("y ~ x + (1 | g)", data, **options))
    # With the shape given, the group sd is the only hyperparameter.
    options["shape"] = post.hyper.mode[-1]
    given = fa.laplace(fa.NegativeBinomial.from_formula("y ~ x + (1 | g)", data, **options))
    assert_allclose(post.hyper.interval()[0], given.hyper.interval()[0], 0.05)
    assert_allclose(post.sd, given.sd, 0.02)
