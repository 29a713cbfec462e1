from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose

from fastapprox.kernels.hyper.ascent import Limits, Trial, ascend

HESSIAN = np.array([[4.0, 1.9, 0], [1.9, 1, 0], [0, 0, 1]])


def test_ascent_finds_the_maximum_in_a_box_from_a_poor_preconditioner():
    def evaluate(x, near=None, accuracy=0):
        gradient = HESSIAN @ ([30, 2, 9] - x)
        value = -gradient @ ([30, 2, 9] - x) / 2
        return Trial(x, value, 0.0, 0.0, gradient, np.ones(3), None)

    steps = []
    function = SimpleNamespace(
        evaluate=evaluate, precondition=lambda _, g: g / [1, 1, 9], report=steps.append
    )
    limits = Limits(np.array([-np.inf, -90, -5]), np.array([np.inf, 90, 5]), 1e-6, 1, 200)
    best, converged = ascend(function, evaluate(np.zeros(3)), limits)
    assert converged and steps[-1] <= 1e-6
    assert_allclose(best.x, [30, 2, 5], atol=1e-5)


def test_ascent_does_not_crawl_up_a_convex_slope():
    """The guessed curvature makes each step 0.01, and the maximum is at 2."""

    def evaluate(x, near=None, accuracy=0):
        return Trial(
            x, -np.cos(x[0] + np.pi - 2), 0.0, 0.0, np.sin(x + np.pi - 2), np.ones(1), None
        )

    steps = []
    function = SimpleNamespace(
        evaluate=evaluate, precondition=lambda _, g: g / 50, report=steps.append
    )
    limits = Limits(np.array([-1.0]), np.array([4.0]), 1e-6, 1, 200)
    best, converged = ascend(function, evaluate(np.array([-0.6])), limits)
    assert converged and len(steps) < 20
    assert_allclose(best.x, 2, atol=1e-4)


def test_a_slope_that_ends_at_a_wall_is_no_maximum():
    """The steps towards it shrink until their secants are all rounding."""
    for seed in range(20):
        rng = np.random.default_rng(seed)

        def evaluate(x, near=None, accuracy=0, rng=rng):
            value = x[0] if x[0] < 0.7 else np.nan
            return Trial(x, value, 0.0, 0.0, 1 + 1e-3 * rng.normal(size=1), np.ones(1), None)

        steps = []
        function = SimpleNamespace(
            evaluate=evaluate, precondition=lambda _, g: 1.0 * g, report=steps.append
        )
        limits = Limits(np.array([-9.0]), np.array([9.0]), 1e-3, 1, 200)
        best, converged = ascend(function, evaluate(np.zeros(1)), limits)
        assert not converged and len(steps) < 100
        assert_allclose(best.x, 0.7, atol=1e-3)


def test_a_ridge_that_runs_into_a_limit():
    """The maximum is on the limit of the first coordinate, where the ridge would pass it."""
    hessian = np.array([[200.0, 150], [150, 170]])
    limits = Limits(np.array([0.0, -9]), np.array([9.0, 9]), 1e-3, 1, 100)
    rng = np.random.default_rng(0)
    for _ in range(200):
        peak = np.array([-rng.uniform(0, 0.1), 0])

        def evaluate(x, near=None, accuracy=0, peak=peak):
            gradient = hessian @ (peak - x)
            return Trial(x, -gradient @ (peak - x) / 2, 0.03, 0.0, gradient, np.full(2, 10.0), None)

        function = SimpleNamespace(
            evaluate=evaluate, precondition=lambda _, g: g / [120, 200], report=lambda _: None
        )
        best, converged = ascend(function, evaluate(rng.uniform(0, 0.5, 2) * [1, -1]), limits)
        assert converged
        assert_allclose(best.x, [0, peak[0] * 150 / 170], atol=1e-3)
