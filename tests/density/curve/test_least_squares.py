"""Laplace's method on a curve, against certified values and `curve_fit`."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import curve_fit

import fastapprox as fa
from tests.nist import PROBLEMS

T = np.linspace(0, 4, 30)
Y = 5 * np.exp(-0.8 * T) + 1 + 0.1 * np.random.default_rng(0).normal(size=30)


def decay(t, size, rate, floor):
    return size * np.exp(-rate * t) + floor


def decay_jac(t, size, rate, floor):
    return np.column_stack([np.exp(-rate * t), -size * t * np.exp(-rate * t), np.ones_like(t)])


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("start", ["far", "near"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_nists_certified_values(name, start, bounded):
    problem = PROBLEMS[name]
    bounds = [(None, 1e7)] * len(problem.far) if bounded else None
    model = fa.Curve(problem.f, problem.x, problem.y, getattr(problem, start), bounds=bounds)
    post = fa.laplace(model)
    assert problem.error(post.mean, post.sd) < 0.002


def test_the_noise_has_nists_value_and_the_chi_square_interval():
    f, x, y, start, *_ = PROBLEMS["Misra1a"]
    post = fa.laplace(fa.Curve(f, x, y, start))
    assert post.hyper.names == ["noise_sd"]
    assert post.hyper.mode[0] == pytest.approx(1.0187876330e-01)
    exact = 0.10187876 * np.sqrt(12 / stats.chi2.ppf([0.975, 0.025], 12))
    np.testing.assert_allclose(post.hyper.interval()[0], exact, rtol=0.003)
    assert "12 degrees of freedom" in " ".join(str(post).split())


@pytest.mark.parametrize("jac", [None, decay_jac])
@pytest.mark.parametrize("noise_sd", [None, 0.3, 0.05 + 0.1 * T])
def test_it_agrees_with_curve_fit(noise_sd, jac):
    values, cov = curve_fit(decay, T, Y, [1, 1, 0], noise_sd, absolute_sigma=noise_sd is not None)
    model = fa.Curve(decay, T, Y, [1, 1, 0], noise_sd=noise_sd, jac=jac)
    post = fa.laplace(model)
    assert post.names == ["size", "rate", "floor"] and len(post.hyper) == (noise_sd is None)
    np.testing.assert_allclose(post.mean, values, rtol=1e-5)
    np.testing.assert_allclose(post.cov, cov, rtol=1e-4)
    assert np.isnan(post.log_evidence)
    diagonal = fa.laplace(model, covariance="diagonal")
    np.testing.assert_allclose(diagonal.sd**-2, np.linalg.inv(cov).diagonal(), rtol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(-12, 12), st.integers(-12, 12), st.sampled_from([0, 1e6]))
def test_units_change_nothing(x_power, y_power, level):
    t_unit, y_unit = 10.0**x_power, 10.0**y_power
    units, shift = np.array([y_unit, 1 / t_unit, y_unit]), np.array([0, 0, level])
    plain = fa.laplace(fa.Curve(decay, T, Y, [1, 1, 0]))
    post = fa.laplace(fa.Curve(decay, T * t_unit, (Y + level) * y_unit, (shift + 1) * units))
    assert np.abs((post.mean / units - shift - plain.mean) / plain.sd).max() < 0.002
    np.testing.assert_allclose(post.sd / units, plain.sd, rtol=0.002)


def peak(t, height, centre, width):
    return height * np.exp(-0.5 * ((t - centre) / width) ** 2)


@pytest.mark.parametrize(
    ("f", "origin"),
    [(peak, 1.7e9), (lambda *arguments: peak(*arguments).astype(np.float32), 0.0)],
    ids=["far from zero", "single precision"],
)
def test_curves_that_defeat_the_usual_differences(f, origin):
    y = peak(T, 3, 2, 0.5) + 0.1 * np.random.default_rng(0).normal(size=len(T))
    values, cov = curve_fit(peak, T, y, [3, 2, 0.5])
    post = fa.laplace(fa.Curve(f, T + origin, y, [2, origin + 1.7, 1]))
    assert np.abs((post.mean - [0, origin, 0] - values) / post.sd).max() < 0.005
    np.testing.assert_allclose(post.sd, cov.diagonal() ** 0.5, rtol=0.005)


@pytest.mark.parametrize("truth", [[5, 0.8, 1], [5, 0.8, 0]])
def test_points_without_noise(truth):
    post = fa.laplace(fa.Curve(decay, T, decay(T, *truth), [1, 1, 1]))
    np.testing.assert_allclose(post.mean, truth, atol=1e-12)
    assert (post.sd > 0).all() and post.sd.max() < 1e-12


def test_intervals_and_bands_cover_the_truth():
    rng, t, truth, hits = np.random.default_rng(0), np.linspace(0, 4, 200), (5, 0.8, 1), []
    targets = [*truth, decay(2.0, *truth), decay(6.0, *truth), 0.2]
    for _ in range(400):
        y = decay(t, *truth) + 0.2 * rng.normal(size=len(t))
        post = fa.laplace(fa.Curve(decay, t, y, [1, 1, 0]))
        ends = [post.interval(0.8), post.predict_band([2, 6], 0.8), post.hyper.interval(0.8)]
        low, high = np.vstack(ends).T
        hits.append((low < targets) & (targets < high))
    np.testing.assert_allclose(np.mean(hits, axis=0), 0.8, atol=0.06)


@pytest.mark.parametrize("start", [[1, 1, 2], [1, 1, 1.2]])
def test_a_mode_on_a_bound_is_found_and_warned_of(start):
    def guarded(t, size, rate, floor):
        assert floor >= 1.2 and rate >= 0
        return decay(t, size, rate, floor)

    model = fa.Curve(guarded, T, Y, start, bounds=[None, (0, None), (1.2, None)])
    with pytest.warns(UserWarning, match="floor is on a bound.*fa.mcmc"):
        post = fa.laplace(model)
    values = curve_fit(lambda t, size, rate: decay(t, size, rate, 1.2), T, Y, [1, 1])[0]
    assert post.names == ["size", "rate", "floor"] and post.converged
    np.testing.assert_allclose(post.mean, [*values, 1.2], rtol=1e-4)
    assert np.isfinite(post.predict_band(T)).all()


def test_errors_from_the_math_module_mark_where_the_curve_is_undefined():
    post = fa.laplace(fa.Curve(lambda t, a: math.log(a) * t, T, -5 * T + Y - Y.mean(), [50.0]))
    assert math.log(post.mean[0]) == pytest.approx(T @ (-5 * T + Y - Y.mean()) / (T @ T))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda t, a, b: (a + 2 * b) * t, "along a - 0.5 b "),
        (lambda t, a, b: a * b * t, "along a - "),
        (lambda t, a, b: a * t, "along b "),
        (lambda t, a, b: a * np.exp(-((t - 1000 * b) ** 2)), "along a .*better start"),
    ],
)
def test_a_parameter_that_the_data_do_not_determine(f, message):
    with pytest.raises(fa.FitError, match=message):
        fa.laplace(fa.Curve(f, T, Y, [1, 1]))


def test_max_iter_warns():
    with pytest.warns(fa.ConvergenceWarning):
        assert not fa.laplace(fa.Curve(decay, T, Y, [1, 3, 0]), max_iter=1).converged


@pytest.mark.filterwarnings("error:Laplace.s approximation is biased")
@pytest.mark.parametrize(("seed", "knot"), [(5, 7), (52, 8), (76, 9), (95, 9)])
def test_a_minimum_on_a_kink_is_found_and_not_called_biased(seed, knot):
    x = np.arange(20.0)
    y = 1 + 0.5 * np.maximum(x - 8, 0) + 0.5 * np.random.default_rng(seed).normal(size=20)
    post = fa.laplace(fa.Curve(lambda x, a, b, k: a + b * np.maximum(x - k, 0), x, y, [0, 1, 7.3]))
    slope, level = np.polyfit(np.maximum(x - knot, 0), y, 1)
    assert post.converged
    assert np.abs((post.mean - [level, slope, knot]) / post.sd).max() < 1e-3


@pytest.mark.parametrize("seed", range(4))
def test_a_curve_in_float32_converges(seed):
    x = np.linspace(0, 5, 200, dtype=np.float32)
    y = 8 * np.exp(-0.7 * x) + 0.1 * np.random.default_rng(seed).normal(size=200)

    def decay(x, a, b):
        return np.float32(a) * np.exp(-np.float32(b) * x.astype(np.float32))

    post = fa.laplace(fa.Curve(decay, x, y, [1, 1]))
    exact = curve_fit(lambda x, a, b: a * np.exp(-b * x), x.astype(float), y, [1, 1])[0]
    assert post.converged
    assert np.abs((post.mean - exact) / post.sd).max() < 0.04
