import math
import pickle

import numba
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit, gammaln, log_expit

import fastapprox as fa


def bishop(z):
    return -0.5 * z**2 + log_expit(20 * z + 4)


def eight_schools():
    """Rubin's data, non-centred, with mu ~ N(0, 5²) and tau ~ half-Cauchy(5)."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(w):
        mu, tau, z = w[:, :1], w[:, 1:2], w[:, 2:]
        rows = -0.5 * ((y - mu - tau * z) / sigma) ** 2 - 0.5 * z**2 - np.log(2 * np.pi * sigma)
        prior = -(mu**2) / 50 - np.log1p((tau / 5) ** 2) + np.log(2 / (25 * np.pi))
        return rows.sum(axis=1) + prior[:, 0] - 0.5 * np.log(2 * np.pi)

    names = ["mu", "tau", *(f"z{i}" for i in range(8))]
    bounds = [(None, None), (0, None)] + [(None, None)] * 8
    return fa.Density(log_density, np.ones(10), bounds=bounds, names=names, vectorized=True)


def test_bishops_example():
    model = fa.Density(bishop, 0.0)
    laplace, vi = fa.laplace(model), fa.vi(model)
    assert laplace.mean[0] == pytest.approx(0.077480, abs=1e-6)
    assert laplace.sd[0] ** -2 == pytest.approx(2.543589, rel=1e-5)
    assert laplace.log_evidence == pytest.approx(0.445268, abs=1e-5)
    assert vi.mean[0] == pytest.approx(0.7071, abs=0.04 * 0.4937)
    assert vi.sd[0] == pytest.approx(0.4937, rel=0.04)
    assert vi.log_evidence == pytest.approx(0.2004, abs=4 * vi.log_evidence_se)


def test_eight_schools():
    model = eight_schools()
    laplace, vi = fa.laplace(model), fa.vi(model)
    assert laplace.mean[1] == pytest.approx(3.37, abs=0.01)
    assert laplace.log_evidence == pytest.approx(-37.08, abs=0.01)
    # posteriordb's reference draws have mu 4.41 ± 3.31 and log tau 0.81 ± 1.17.
    assert np.abs((vi.mean[:2] - [4.41, 0.81]) / [3.31, 1.17]).max() < 0.1
    assert vi.log_evidence == pytest.approx(-31.53, abs=0.04)
    verdict = fa.check(model, laplace)
    assert not verdict.reliable
    assert "fa.vi" in str(verdict)
    assert fa.check(model, vi).log_evidence == pytest.approx(-31.31, abs=0.08)
    found = fa.elbo(model, vi)
    assert found.value == pytest.approx(-31.53, abs=4 * found.se)


@pytest.mark.parametrize("given", ["nothing", "grad", "hess", "both"])
@pytest.mark.parametrize("rho", [0.5, 1 - 1e-8])
def test_laplace_recovers_a_gaussian_and_its_log_z(given, rho):
    sd, mean = np.array([1e-3, 1.0, 50.0]), np.array([0.01, -4.0, 300.0])
    cov = (rho + (1 - rho) * np.eye(3)) * sd * sd[:, None]
    white = np.linalg.inv(np.linalg.cholesky(cov))
    model = fa.Density(
        lambda w, c: c - 0.5 * np.sum((white @ (w - mean)) ** 2),
        np.zeros(3),
        grad=(lambda w, c: white.T @ (white @ (mean - w))) if given in ("grad", "both") else None,
        hess=(lambda w, c: -white.T @ white) if given in ("hess", "both") else None,
        args=(7.0,),
    )
    post = fa.laplace(model)
    assert np.abs((post.mean - mean) / sd).max() < 1e-4
    np.testing.assert_allclose(post.cov, cov, rtol=1e-4)
    log_z = 7 + 0.5 * np.linalg.slogdet(2 * np.pi * cov)[1]
    assert post.log_evidence == pytest.approx(log_z, abs=1e-4)


@pytest.mark.parametrize("start", [[1e-6, 1e6], [3e-5, 1e4], [1.0, 1.0]])
@pytest.mark.parametrize("constant", [0.0, 1e7])
def test_parameters_of_very_different_size(start, constant):
    units = np.array([1e-6, 1e6])
    model = fa.Density(lambda w: constant + np.sum(9 * np.log(w / units) - 3 * w / units), start)
    post = fa.laplace(model)
    np.testing.assert_allclose(post.mean, 3 * units, rtol=1e-4)
    np.testing.assert_allclose(post.sd, units, rtol=1e-3)


def test_a_narrow_peak_far_from_zero():
    post = fa.laplace(fa.Density(lambda w: -np.log(np.cosh(w[0] - 1.7e9)), 1.7e9 + 5))
    assert post.mean[0] == pytest.approx(1.7e9, abs=1e-3)
    assert post.sd[0] == pytest.approx(1, rel=1e-3)


def test_single_precision():
    post = fa.laplace(fa.Density(lambda w: np.float32(9 * w[0] - np.exp(w[0])), 0.0))
    assert post.mean[0] == pytest.approx(np.log(9), abs=1e-3)
    assert post.sd[0] == pytest.approx(1 / 3, rel=5e-3)


def two_modes(w):
    return np.logaddexp(-0.5 * (w[0] - 3) ** 2, -0.5 * (w[0] + 3) ** 2)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi])
def test_start_selects_the_mode(method):
    for start, mode in [(-1.0, -3), (0.5, 3), (40.0, 3)]:
        assert method(fa.Density(two_modes, start)).mean[0] == pytest.approx(mode, abs=0.05)
    assert method(fa.Density(two_modes, 1.0), start=[-2.0]).mean[0] < 0


def test_a_start_midway_finds_a_mode_and_says_there_may_be_others():
    post = fa.laplace(fa.Density(two_modes, 0.0))
    assert abs(post.mean[0]) == pytest.approx(3, abs=1e-3)
    assert post.sd[0] == pytest.approx(1, abs=1e-3)
    assert "other modes" in " ".join(str(post).split())


@pytest.mark.parametrize(
    ("log_density", "start", "message"),
    [
        (lambda w: w[1] - w[0] ** 2, [1, 1], "unbounded above.* along b"),
        (lambda w: w @ w, [1, 1], "unbounded above"),
        (lambda w: w[1] ** 2 - w[0] ** 2, [0, 0], "saddle.* along b"),
        (lambda w: np.log1p(w[1] ** 2) - w[0] ** 2, [1, 1], "along b"),
        (lambda w: -((w[0] + 2 * w[1]) ** 2), [1, 1], "not positive definite.* a - 0.5 b"),
        (lambda w: -((w[0] * w[1] - 1) ** 2), [2, 2], "not positive definite.* a - b"),
        (lambda w: -(w[0] ** 2), [1, 1], "not positive definite.* along b"),
        (lambda w: -(w[0] ** 2) - w[1] ** 4, [1, 1], "along b"),
        (lambda w: -(w[0] ** 2) - w[1] ** 4, [0, 0], "along b"),
        (lambda w: -(w[0] ** 2) + log_expit(w[1]), [1, 1], "along b"),
        (lambda w: -(w[0] ** 2) - abs(w[1]), [1, 1], "along b.* kink"),
        (lambda w: -(w[0] ** 2) - w[1] if w[1] > 0 else -np.inf, [1, 1], "bound of b"),
    ],
)
def test_no_gaussian_approximation(log_density, start, message):
    with pytest.raises(fa.FitError, match=message):
        fa.laplace(fa.Density(log_density, start, names=["a", "b"]))


def test_a_straight_line_is_unbounded():
    with pytest.raises(fa.FitError, match="unbounded above"):
        fa.laplace(fa.Density(lambda w: w[0], 1.0))


def test_max_iter_warns():
    model = fa.Density(lambda w: -100 * (w[1] - w[0] ** 2) ** 2 - (1 - w[0]) ** 2, [-1.2, 3.0])
    with pytest.warns(fa.ConvergenceWarning):
        post = fa.laplace(model, max_iter=1)
    assert not post.converged
    assert (post.sd > 0).all()
    np.testing.assert_allclose(fa.laplace(model).mean, 1, atol=1e-4)


@pytest.mark.parametrize("dim", [3, 600])
def test_diagonal_laplace(dim):
    a = np.linspace(2, 50, dim)
    model = fa.Density(
        lambda w: a @ w - np.exp(w).sum(), np.zeros(dim), grad=lambda w: a - np.exp(w)
    )
    post = fa.laplace(model, covariance="diagonal")
    np.testing.assert_allclose(post.mean, np.log(a), atol=1e-4)
    np.testing.assert_allclose(post.sd, a**-0.5, rtol=1e-4)


def test_errors_from_the_math_module_mean_zero_density():
    post = fa.laplace(fa.Density(lambda w: 2 * math.log(w[0]) - 100 * w[0], 50.0))
    assert post.mean[0] == pytest.approx(0.02, rel=1e-4)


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


def test_plain_jitted_and_vectorised_functions_give_one_fit():
    def log_density(w, a):
        return a * (w[0] + w[1]) - np.exp(w[0]) - np.exp(w[1])

    def grad(w, a):
        return a - np.exp(w)

    plain = fa.vi(fa.Density(log_density, [0, 0], grad=grad, args=(6.0,)))
    jitted = fa.Density(numba.njit(log_density), [0, 0], grad=numba.njit(grad), args=(6.0,))
    rows = fa.Density(lambda w: log_density(w.T, 6.0), [0, 0], vectorized=True)
    for model in (jitted, rows):
        np.testing.assert_allclose(fa.vi(model).mean, plain.mean, atol=1e-4)


def test_a_function_may_overwrite_its_argument():
    def log_density(w):
        w -= 2
        return -w @ w

    start = np.zeros(2)
    np.testing.assert_allclose(fa.laplace(fa.Density(log_density, start)).mean, 2)
    assert not start.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"log_density": lambda w: np.nan}, ValueError, "nan at start"),
        ({"log_density": lambda w: np.log(w[0])}, ValueError, "-inf at start"),
        ({"log_density": lambda w: -w * w}, ValueError, "one number.*Sum"),
        ({"log_density": lambda w: None}, TypeError, "real numbers"),
        ({"log_density": 3.0}, TypeError, "log_density must be a function"),
        ({"log_density": lambda w: -(w * w).sum(0), "vectorized": True}, ValueError, "as rows"),
        ({"grad": lambda w: 2 * w}, ValueError, "grad does not match.*sign"),
        ({"grad": lambda w: -w * [2, 2.1]}, ValueError, "grad does not match.* w1 "),
        ({"grad": lambda w: np.zeros(3)}, ValueError, r"grad must return shape \(2,\)"),
        ({"hess": lambda w: -np.eye(2)}, ValueError, "hess does not match"),
        ({"start": [0, np.nan]}, ValueError, "start"),
        ({"start": []}, ValueError, "start"),
        ({"bounds": [(0, 1), (None, 1)]}, ValueError, "w0 = 0.*strictly inside"),
        ({"bounds": [(-1, 1)]}, ValueError, "1 pairs for 2"),
        ({"bounds": [(-1, 1), (1, -1)]}, ValueError, r"bounds\[1\]"),
        ({"bounds": (-1, 1)}, ValueError, "pair for each"),
        ({"names": ["a", "a"]}, ValueError, "different names"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fa.Density(**{"log_density": lambda w: -w @ w, "start": [0, 0], **options})
