"""A family of one's own whose loss is not convex: Student's t, on data with a fifth of outliers."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, stats

import fastapprox as fa
from fastapprox.families.linear import LinearFamily
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.kernels.elementary import exp, log
from fastapprox.kernels.link import Link

DF = 3.0
LOG_PEAK = float(stats.t.logpdf(0, DF))
pytestmark = pytest.mark.filterwarnings("ignore:Laplace's approximation")


def student(eta, y, own):
    spread = DF * exp(2.0 * own)
    r = eta - y
    total = spread + r * r
    curvature = (DF + 1) * (spread - r * r) / (total * total)
    return 0.5 * (DF + 1) * log(total / spread), (DF + 1) * r / total, curvature


def student_derivatives(eta, y, own):
    spread = DF * exp(2.0 * own)
    r = eta - y
    total = spread + r * r
    unit = 2.0 * (DF + 1) / (total * total)
    return (
        unit * r * (r * r - 3.0 * spread) / total,
        -(DF + 1) * r * r / total,
        -unit * r * spread,
        unit * spread * (3.0 * r * r - spread) / total,
        unit * r * r * spread,
    )


def student_constant(y, own):
    return own - LOG_PEAK, 1.0, 0.0


class StudentFamily(LinearFamily):
    convex = quadratic = scales_loss = False
    link = Link(student, student_derivatives, own=1, constant=student_constant)
    expected, tilted = Pointwise.expected, Pointwise.tilted


class Student(fa.Linear):
    _family = StudentFamily
    _served = {"laplace": ("full", "diagonal")}  # noqa: RUF012


def contaminated(n, d, seed, density=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < density)
    truth = np.r_[2, rng.normal(0, 2, d)]
    y = truth[0] + X @ truth[1:] + 0.5 * rng.normal(size=n)
    y[::5] += rng.normal(30, 30, len(y[::5]))
    return X, y, truth


def derivatives(X, y, w, scale):
    """The gradient and the Hessian of minus the log likelihood."""
    Z = np.column_stack([np.ones(len(y)), X])
    r = Z @ w - y
    total = DF * scale**2 + r**2
    curvature = (DF + 1) * (total - 2 * r**2) / total**2
    assert (curvature < 0).mean() > 0.1
    return Z.T @ ((DF + 1) * r / total), Z.T * curvature @ Z


@pytest.mark.parametrize(
    ("n", "d", "store", "seeds"),
    [(200, 3, np.asarray, 30), (100_000, 10, np.asarray, 1), (3000, 30, sparse.csr_array, 2)],
)
def test_laplace_has_the_observed_curvature_at_the_mode(n, d, store, seeds):
    for seed in range(seeds):
        X, y, truth = contaminated(n, d, seed, 1.0 if store is np.asarray else 0.2)
        post = fa.laplace(Student(store(X), y, noise_sd=0.5, prior=fa.Flat()))
        gradient, hessian = derivatives(X, y, post.mean, 0.5)
        assert post.converged
        assert_allclose(np.linalg.solve(hessian, gradient) / post.sd, 0, atol=1e-3)
        assert_allclose(post.sd, np.sqrt(np.linalg.inv(hessian).diagonal()), 2e-3)
        assert_allclose((post.mean - truth) / post.sd, 0, atol=5)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_many_sparse_columns(covariance):
    X, y, _ = contaminated(12_000, 500, 0, 0.004)
    priors = {"prior": fa.Normal(0, 2), "intercept_prior": fa.Flat()}
    post = fa.laplace(
        Student(sparse.csr_array(X), y, noise_sd=0.5, **priors), covariance=covariance
    )
    gradient, hessian = derivatives(X, y, post.mean, 0.5)
    precision = np.r_[0, np.full(500, 0.25)]
    inverse = np.linalg.inv(hessian := hessian + np.diag(precision))
    sd = np.sqrt(inverse.diagonal())
    assert post.converged
    assert_allclose(inverse @ (gradient + precision * post.mean) / sd, 0, atol=2e-3)
    expected = sd if covariance == "full" else hessian.diagonal() ** -0.5
    assert_allclose(post.sd[1:], expected[1:], 5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_scale_is_learned_by_maximum_likelihood(seed):
    X, y, truth = contaminated(300, 2, seed)

    def loss(x):
        return -stats.t.logpdf(y, DF, x[0] + X @ x[1:3], math.exp(x[3])).sum()

    best = optimize.minimize(loss, np.r_[truth, 0], method="BFGS").x
    post = fa.laplace(Student(X, y, prior=fa.Flat()))
    assert post.converged
    assert_allclose((post.mean - best[:3]) / post.sd, 0, atol=5e-3)
    assert post.hyper.mode[0] == pytest.approx(math.exp(best[3]), rel=2e-3)


@pytest.mark.parametrize("unit", [1e-7, 1e9])
def test_the_responses_unit_changes_nothing(unit):
    X, y, _ = contaminated(200, 3, 0)
    base = fa.laplace(Student(X, y, noise_sd=0.5, prior=fa.Flat()))
    post = fa.laplace(Student(X, unit * y, noise_sd=unit * 0.5, prior=fa.Flat()))
    assert_allclose((post.mean / unit - base.mean) / base.sd, 0, atol=1e-3)
    assert_allclose(post.sd / unit, base.sd, 2e-3)


def test_a_saddle_is_named_and_a_start_leaves_it():
    X, y = np.empty((20, 0)), np.repeat([-10.0, 10.0], 10)
    model = Student(X, y, noise_sd=0.5, prior=fa.Flat())
    with pytest.raises(fa.FitError, match="saddle"):
        fa.laplace(model)
    assert fa.laplace(model, start=[5.0]).mean[0] == pytest.approx(10, abs=0.05)
