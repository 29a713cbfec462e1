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
