"""Each family against statsmodels on real data, and Poisson's default prior."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("model", "theirs", "dataset"),
    [
        (fa.Logistic, sm.Logit, "spector"),
        (fa.Probit, sm.Probit, "spector"),
        (fa.Poisson, sm.Poisson, "randhie"),
        (fa.Softmax, sm.MNLogit, "anes96"),
    ],
)
def test_a_flat_prior_gives_statsmodels_fit(model, theirs, dataset, storage):
    data = getattr(sm.datasets, dataset).load_pandas()
    X, y = data.exog.to_numpy(), data.endog.to_numpy()
    expected = theirs(y, sm.add_constant(X)).fit(disp=False, tol=1e-12)
    model = model(storage(X), y, prior=fa.Flat())
    post, sd = fa.laplace(model, tol=1e-6), expected.bse.T.ravel()
    assert_allclose((post.mean - expected.params.T.ravel()) / sd, 0, atol=1e-6)
    assert_allclose((post.cov - expected.cov_params()) / np.outer(sd, sd), 0, atol=2e-6)
    assert_allclose(-model.loss(post.mean), expected.llf)


WIDE = {
    "independent": lambda rng: rng.normal(size=(200, 3000)),
    "correlated": lambda rng: 0.3 * rng.normal(size=(200, 1000)) + rng.normal(size=(200, 1)),
    "rare": lambda rng: sparse.csr_array(rng.random((200, 3000)) < 0.01),
    "skewed": lambda rng: rng.lognormal(size=(200, 1000)),
}


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize("kind", WIDE)
def test_poissons_default_prior_keeps_predictions_sane_on_wide_data(kind, method):
    rng = np.random.default_rng(0)
    X, y = WIDE[kind](rng), rng.poisson(3 * rng.lognormal(0, 0.4, 200))
    predicted = method(fa.Poisson(X[:100], y[:100])).predict(X[100:])
    assert 0.5 < np.median(predicted) / y.mean() < 2
    assert y.mean() / 5 < predicted.min() and predicted.max() < 5 * y.mean()


def test_the_prior_of_a_logistic_model_would_not():
    rng = np.random.default_rng(0)
    X, y = WIDE["independent"](rng), rng.poisson(3, 100)
    prior = fa.Normal(0, 10 / np.sqrt(3000), autoscale=True)
    assert fa.laplace(fa.Poisson(X[:100], y, prior=prior)).predict(X[100:]).min() > 1e10
