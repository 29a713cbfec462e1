"""Predictions, against averages over the posterior's own draws."""

import numpy as np
import pytest
from scipy import sparse, special

import fastapprox as fa
from tests.oracles import simulate

RESPONSES = {
    "Logistic": special.expit,
    "Probit": special.ndtr,
    "Poisson": np.exp,
    "Softmax": lambda eta: special.softmax(np.insert(eta, 0, 0, -1), -1),
}


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("shape", [(40, 3), (12, 25)])
@pytest.mark.parametrize("family", RESPONSES)
def test_predictions(family, shape, covariance, store):
    X, y = simulate(family, shape[0] + 4, shape[1])
    post = fa.laplace(getattr(fa, family)(X[4:], y[4:]), covariance=covariance)
    new, draws = store(X[:4]), post.sample(100_000, seed=0).reshape(100_000, -1, shape[1] + 1)
    eta = (draws @ np.c_[np.ones(4), X[:4]].T).transpose(0, 2, 1).squeeze()
    response = RESPONSES[family](eta)
    mean, sd = post.linear_predictor(new)
    assert np.abs((mean - eta.mean(0)) / sd).max() < 0.02
    np.testing.assert_allclose(sd, eta.std(0), rtol=0.01)
    np.testing.assert_allclose(post.predict(new), response.mean(0), rtol=0.01, atol=0.007)
    band = post.predict_band(new, 0.8)
    for end, level in enumerate([0.1, 0.9]):
        low, high = np.quantile(response, [level - 0.015, level + 0.015], 0)
        assert np.all((low <= band[..., end]) & (band[..., end] <= high))
    for count in 0, 1:
        assert post.predict(store(X[:count])).shape == (count, *response.shape[2:])


def test_offsets_names_and_bad_rows():
    X, y = simulate("Poisson", 40, 3)
    post = fa.vi(fa.Poisson(X, y))
    np.testing.assert_allclose(post.predict(X, offset=np.log(2)), 2 * post.predict(X))
    assert post.names == ["intercept", "x0", "x1", "x2"]
    assert post.contrast({"x0": 1, "x2": -1}).cov == post.contrast([0, 1, 0, -1]).cov
    with pytest.raises(ValueError, match="No coefficient is named 'x3'"):
        post.marginal("x3")
    with pytest.raises(ValueError, match="2 columns, but the model has 3"):
        post.predict(X[:, :2])
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 1"):
        post.predict(X)
