import pickle

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit, gammaln

import fastapprox as fa

BOUNDS = [(0, None), (-2, None), (None, 5), (0, 1), (-1, 3), (None, None)]


def bounded(**derivatives):
    return fa.Density(
        lambda w: -0.5 * w @ w + np.sin(w.sum()),
        np.full(6, 0.5),
        bounds=BOUNDS,
        names=["a", "b", "c", "d", "e", "f"],
        **derivatives,
    )


def test_bounds_name_and_undo_their_transforms(tmp_path):
    post = fa.laplace(bounded())
    names = ["log(a)", "log(b + 2)", "log(5 - c)", "logit(d)", "logit((e + 1) / 4)", "f"]
    assert list(post.names) == names
    z = post.sample(5, seed=0)
    a, b, c, d, e, f = z.T
    w = np.array([np.exp(a), np.exp(b) - 2, 5 - np.exp(c), expit(d), 4 * expit(e) - 1, f]).T
    post.save(tmp_path / "post.npz")
    for copy in (post, pickle.loads(pickle.dumps(post)), fa.load(tmp_path / "post.npz")):
        np.testing.assert_allclose(copy.constrain(z), w)


@pytest.mark.parametrize("limits", BOUNDS)
def test_the_jacobian_keeps_the_integral(limits):
    model = fa.Density(lambda w: stats.norm.logpdf(w[0]), 0.5, bounds=[limits])
    integral = integrate.quad(lambda z: np.exp(-model.loss([z])), -30, 30, points=[0, 2])[0]
    low, high = limits
    mass = stats.norm.cdf([-np.inf if low is None else low, np.inf if high is None else high])
    assert integral == pytest.approx(mass[1] - mass[0])


def test_given_and_numerical_derivatives_agree_through_bounds():
    exact = bounded(grad=lambda w: np.cos(w.sum()) - w, hess=lambda w: -np.eye(6) - np.sin(w.sum()))
    z, v = np.random.default_rng(0).normal(size=(2, 6))
    hessian = exact.loss_hessian(z)
    for model in (bounded(), bounded(grad=lambda w: np.cos(w.sum()) - w)):
        np.testing.assert_allclose(model.loss_gradient(z), exact.loss_gradient(z), atol=1e-7)
        np.testing.assert_allclose(model.loss_hessian(z), hessian, atol=1e-6)
        np.testing.assert_allclose(model.loss_hessian_vector(z, v), hessian @ v, atol=1e-5)


def test_laplace_on_a_gamma_is_stirlings_formula():
    post = fa.laplace(fa.Density(lambda w: 49 * np.log(w) - w, 1.0, bounds=(0, None)))
    assert post.log_evidence == pytest.approx(gammaln(50) - 1 / 600, abs=1e-6)


def normal_mean(limits):
    """A posterior of 3 ± 0.125."""
    return fa.Density(lambda w: -32 * (w[0] - 3) ** 2, 1.0, bounds=[limits])


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
@pytest.mark.parametrize("limits", [(-1e10, 1e10), (-1e30, 1e30), (-1e8, None), (-1e8, 3e8)])
def test_wide_bounds_change_nothing(limits, method):
    post = method(normal_mean(limits))
    ends = post.constrain([post.mean - post.sd, post.mean + post.sd])
    np.testing.assert_allclose(ends[:, 0], [2.875, 3.125], atol=1e-3)


@pytest.mark.parametrize("limits", [(-1e13, None), (None, 1e20), (-1e14, 3e14), (-1e300, 1e300)])
def test_bounds_that_round_the_posterior_away_are_refused(limits):
    with pytest.raises(ValueError, match="Leave a distant end open"):
        fa.laplace(normal_mean(limits))
