import math

import numba
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import fastapprox as fa


def test_single_precision():
    post = fa.laplace(fa.Density(lambda w: np.float32(9 * w[0] - np.exp(w[0])), 0.0))
    assert post.mean[0] == pytest.approx(np.log(9), abs=1e-3)
    assert post.sd[0] == pytest.approx(1 / 3, rel=5e-3)


def test_errors_from_the_math_module_mean_zero_density():
    post = fa.laplace(fa.Density(lambda w: 2 * math.log(w[0]) - 100 * w[0], 50.0))
    assert post.mean[0] == pytest.approx(0.02, rel=1e-4)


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


@pytest.mark.parametrize("single", ["value", "grad", "both"])
@pytest.mark.parametrize("n", [50, 5000])
def test_single_precision_behind_a_double(single, n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    y = X @ [1.0, -2.0, 0.5] + rng.normal(size=n)

    def residuals(w, part):
        kind = np.float32 if single in (part, "both") else float
        return y.astype(kind) - X.astype(kind) @ w.astype(kind)

    def log_density(w):
        return -0.5 * float(np.square(residuals(w, "value")).sum()) + 0.1

    def grad(w):
        return X.T @ residuals(w, "grad")

    cov = np.linalg.inv(X.T @ X)
    post = fa.laplace(fa.Density(log_density, np.zeros(3), grad=grad))
    assert np.abs((post.mean - cov @ X.T @ y) / post.sd).max() < 0.01
    np.testing.assert_allclose(post.sd, cov.diagonal() ** 0.5, rtol=0.005)
    with pytest.raises(ValueError, match="grad does not match"):
        fa.Density(log_density, np.zeros(3), grad=lambda w: 2 * grad(w))


@pytest.mark.parametrize("form", [sparse.csr_array, aslinearoperator])
def test_a_hessian_need_not_be_an_array(form):
    model = fa.Density(lambda w: -w @ w, [1, 2], hess=lambda w: form(-2 * np.eye(2)))
    np.testing.assert_allclose(fa.laplace(model).cov, np.eye(2) / 2)
