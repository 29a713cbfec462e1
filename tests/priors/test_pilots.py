import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastapprox as fa
from fastapprox.glm import fitters
from fastapprox.glm.fitting import pilots
from fastapprox.glm.mean_field.route import fit_any_size


def inflated():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 16))
    return fa.Logistic(X, 1.5 * X[:, 0] > rng.logistic(size=300))


def standing_out():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 150))
    return fa.Linear(X, X[:, 0] + rng.normal(size=150))


@pytest.fixture
def priors_fitted(monkeypatch):
    priors = []

    def recorded(objective, method, settings):
        priors.append(objective.prior.sd.tobytes())
        return fit_any_size(objective, method, settings)

    monkeypatch.setattr(fitters, "fit_any_size", recorded)
    monkeypatch.setattr(pilots, "fit_any_size", recorded)
    return priors


@pytest.mark.filterwarnings("ignore:Laplace's approximation is biased")
@pytest.mark.parametrize("make", [inflated, standing_out])
class TestThePilotIsTheResult:
    def test_no_prior_is_fitted_twice(self, make, priors_fitted):
        post = fa.laplace(make())
        assert len(set(priors_fitted)) == len(priors_fitted) > 1
        assert post.converged and post.n_iter > 0

    def test_it_is_the_fit_under_its_prior(self, make):
        model = make()
        post = fa.laplace(model)
        finer = fa.laplace(model, tol=1e-6)
        assert np.abs((post.mean - finer.mean) / finer.sd).max() < 2e-3
        assert post.sd == pytest.approx(finer.sd, rel=2e-3)
        assert post.log_evidence == pytest.approx(finer.log_evidence, abs=0.01)

    def test_later_fits_and_copies_repeat_it(self, make):
        model = make()
        post = fa.laplace(model)
        for again in map(fa.laplace, [model, pickle.loads(pickle.dumps(model))]):
            assert_array_equal(again.mean, post.mean)
            assert again.log_evidence == post.log_evidence
            assert again.n_iter > 0

    def test_a_limit_on_the_iterations_still_holds(self, make):
        with pytest.warns(fa.ConvergenceWarning):
            assert not fa.laplace(make(), max_iter=1).converged
