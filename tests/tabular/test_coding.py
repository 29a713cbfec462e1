"""Designs have full rank, and a size that can be held."""

import tracemalloc

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.linalg import orth

import fastapprox as fa

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"x": RNG.uniform(size=400), "z": RNG.uniform(size=400), "g": RNG.choice(["p", "q"], 400)}
)
DATA["y"] = RNG.poisson(np.exp(1 + np.sin(6 * DATA.x)))


@pytest.mark.parametrize(
    "terms",
    [
        "cr(x, df=4)",
        "cc(x, df=4)",
        "bs(x, df=5, include_intercept=True)",
        "0 + cr(x, df=4)",
        "0 + cr(x, df=4) + cc(z, df=3) + g",
        "g * cr(x, df=4)",
        "g + cr(x, df=3):g",
        "z * cc(x, df=4)",
        "cr(x, df=3) * cr(z, df=3)",
    ],
)
def test_a_whole_spline_basis_is_identified_and_loses_no_curve(terms, tmp_path):
    span = orth(formulaic.model_matrix(terms, DATA).to_numpy(float))
    expected = sm.GLM(DATA.y, span, sm.families.Poisson()).fit(tol=1e-12).fittedvalues
    post = fa.laplace(fa.Poisson.from_formula(f"y ~ {terms}", DATA, prior=fa.Flat()), tol=1e-6)
    post.save(tmp_path / "post.npz")
    assert post.dim == span.shape[1]
    for fit in (post, fa.load(tmp_path / "post.npz")):
        assert_allclose(fit.linear_predictor(DATA[:9])[0], np.log(expected[:9]), atol=1e-5)


def test_a_curve_beside_an_intercept_sums_to_zero():
    post = fa.laplace(fa.Poisson.from_formula("y ~ cr(x, df=4)", DATA))
    assert list(post.names)[1:] == [f"cr(x, df=4)[{j}]" for j in (1, 2, 3)]
    assert post.linear_predictor(DATA)[0].mean() == pytest.approx(post.mean[0])


@pytest.mark.parametrize(
    ("model", "formula", "message"),
    [
        (fa.Poisson, "y ~ C(id, contr.sum)", "25,000 levels need a matrix of 5.0 GB"),
        (fa.Poisson, "y ~ C(a):C(b)", r"'C\(a\):C\(b\)' would have 11,996,000 columns"),
        (fa.Poisson, "y ~ (C(a) || b)", "would have 12,000,000 columns"),
        (fa.Poisson, "y ~ poly(a, 10**6)", "limit is"),
        (fa.Poisson, "y ~ cr(a, df=10**6)", "limit is"),
        (fa.Softmax, "id ~ y", "25,000 labels in 25,000 rows, like an id"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*like an id")
def test_a_design_too_large_is_refused_before_it_is_made(model, formula, message):
    ids = np.arange(25_000)
    data = pd.DataFrame({"y": ids % 2, "id": ids, "a": ids % 3000, "b": ids % 4000})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            model.from_formula(formula, data)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
