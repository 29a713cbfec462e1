import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import Bounds, OptimizeWarning, minimize, rosen, rosen_der, rosen_hess
from scipy.sparse.linalg import LinearOperator

import fastapprox as fa

START = np.array([-1.2, 1.0, 0.5])


def weibull_loss(x, t):
    shape, scale = x
    return -np.sum(np.log(shape / scale) + (shape - 1) * np.log(t / scale) - (t / scale) ** shape)


def weibull_hessian(x, t):
    (k, scale), n = x, len(t)
    log, power = np.log(t / scale), (t / scale) ** k
    cross = (n - np.sum(power * (1 + k * log))) / scale
    return [[n / k**2 + power @ log**2, cross], [cross, k * ((k + 1) * power.sum() - n) / scale**2]]


@pytest.mark.parametrize("units", [1e-5, 1.0, 1e5])
@pytest.mark.parametrize("bounds", [None, [(1e-9, None)] * 2])
def test_hess_inv_is_the_true_inverse_hessian(units, bounds):
    t = units * np.random.default_rng(0).weibull(1.7, 300)
    result = minimize(weibull_loss, [1, 1], args=(t,), bounds=bounds, method=fa.scipy_laplace)
    assert result.success
    assert result.x[1] ** result.x[0] == pytest.approx(np.mean(t ** result.x[0]))
    exact = np.linalg.inv(weibull_hessian(result.x, t))
    np.testing.assert_allclose(result.hess_inv, exact, rtol=1e-5)
    np.testing.assert_array_equal(result.posterior.mean, result.x)
    again = minimize(weibull_loss, result.x, args=(t,), method=fa.scipy_laplace)
    np.testing.assert_allclose(again.hess_inv, exact, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"jac": rosen_der},
        {"jac": "3-point", "hess": "2-point"},
        {"jac": rosen_der, "hess": rosen_hess},
        {"fun": lambda x: (rosen(x), rosen_der(x)), "jac": True},
        {"jac": rosen_der, "bounds": Bounds(-1.2, 2)},
        {"tol": 1e-14},
        {"options": {"maxiter": 1e4}},
        {"options": {"maxiter": np.inf}},
        {"bounds": [(-2, 2)]},
        {"bounds": [(np.array([-2.0]), None)] * 3},
        {"jac": rosen_der, "hess": lambda x: sparse.csr_matrix(rosen_hess(x))},
        {"jac": rosen_der, "hess": lambda x: LinearOperator((3, 3), rosen_hess(x).dot)},
    ],
)
def test_the_ways_to_call_minimize(options):
    result = minimize(**{"fun": rosen, **options}, x0=START, method=fa.scipy_laplace)
    assert (result.success, result.status) == (True, 0)
    np.testing.assert_allclose(result.x, 1, atol=1e-6)
    np.testing.assert_allclose(result.hess_inv, np.linalg.inv(rosen_hess(np.ones(3))), rtol=1e-4)
    assert result.fun == rosen(result.x)
    assert result.nfev > result.nit == result.posterior.n_iter


@pytest.mark.parametrize("jac", [None, lambda x: 2 * (x - [2, -1]) + x[::-1]])
def test_a_minimum_on_a_bound_is_found_but_is_no_success(jac):
    def fun(x):
        assert x[1] >= 0
        return (x[0] - 2) ** 2 + (x[1] + 1) ** 2 + x[0] * x[1]

    bounds = [(None, None), (0, None)]
    result = minimize(fun, [5, 5], jac=jac, bounds=bounds, method=fa.scipy_laplace)
    assert not result.success
    assert "bound of x1" in result.message
    np.testing.assert_allclose(result.x, [2, 0], atol=1e-4)
    assert result.posterior is None
    assert np.isnan(result.hess_inv).all()


@pytest.mark.parametrize("derivatives", [{}, {"jac": rosen_der, "hess": rosen_hess}])
def test_equal_bounds_hold_a_parameter(derivatives, tmp_path):
    bounds, seen = [(0, None), (0.8, 0.8), (None, None)], []
    peer = minimize(rosen, [1, 1, 1], jac=rosen_der, bounds=bounds, tol=1e-14)
    result = minimize(
        rosen,
        [1, 1, 1],
        bounds=bounds,
        callback=seen.append,
        method=fa.scipy_laplace,
        **derivatives,
    )
    assert result.success and result.x[1] == seen[0][1] == 0.8
    np.testing.assert_allclose(result.x, peer.x, atol=1e-6)
    cov = np.zeros((3, 3))
    cov[::2, ::2] = np.linalg.inv(rosen_hess(peer.x)[::2, ::2])
    np.testing.assert_allclose(result.hess_inv, cov, atol=1e-8)
    result.posterior.save(tmp_path / "held.npz")
    post = fa.load(tmp_path / "held.npz")
    assert (post.sample(5)[:, 1] == 0.8).all() and "x2" in str(post)


@pytest.mark.parametrize("jac", [None, rosen_der])
def test_a_loss_in_single_precision(jac):
    def fun(x):
        return float(np.float32(100) + rosen(x.astype(np.float32)))

    result = minimize(fun, START, jac=jac, tol=None if jac else 0.01, method=fa.scipy_laplace)
    sd = np.linalg.inv(rosen_hess(np.ones(3))).diagonal() ** 0.5
    assert result.success
    assert np.abs((result.x - 1) / sd).max() < 0.02


def test_callbacks_of_both_kinds():
    seen = []
    result = minimize(rosen, START, method=fa.scipy_laplace, callback=seen.append)
    assert len(seen) == result.nit
    np.testing.assert_array_equal(seen[-1], result.x)

    def stop(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    result = minimize(rosen, START, method=fa.scipy_laplace, callback=stop)
    assert (result.success, result.status) == (False, 99)
    assert 1e-3 < result.fun < 1


def test_options(capsys):
    def run(**options):
        return minimize(rosen, START, jac=rosen_der, method=fa.scipy_laplace, options=options)

    result = run(maxiter=2, disp=True)
    assert (result.success, result.status, result.nit) == (False, 1, 2)
    assert not result.posterior.converged
    assert "Maximum number" in capsys.readouterr().out
    assert np.abs(run(gtol=1e-11, tol=0.5).jac).max() <= 1e-11
    with pytest.warns(OptimizeWarning, match="ftol"):
        run(ftol=1e-3)


def test_refusals_name_scipys_arguments():
    with pytest.raises(ValueError, match="constraints"):
        minimize(rosen, START, method=fa.scipy_laplace, constraints={"type": "eq", "fun": sum})
    with pytest.raises(ValueError, match="jac does not match"):
        minimize(rosen, START, method=fa.scipy_laplace, jac=lambda x: 2 * rosen_der(x))
    with pytest.raises(ValueError, match="fun must return one number"):
        minimize(lambda x: x, START, method=fa.scipy_laplace)
