import numpy as np
import pytest
from scipy.special import log_expit

import fastapprox as fa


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
        (lambda w: -(w[0] ** 2) - w[1] if w[1] > 0 else -np.inf, [1, 1], "along b .*bound of b"),
        (lambda w: -((w[0] - w[1] - 1) ** 2) - w[0] ** 2 - 3 * abs(w[1]), [2, 1], "along b:"),
        (lambda w: -((w[0] + w[1]) ** 2) - abs(w[0] - w[1]), [2, 1], "along a and b:"),
        (lambda w: -((w[0] - w[1]) ** 2) - (w[0] + w[1]) ** 4, [2, 1], r"along a \+ b:"),
        (lambda w: -(w.sum() ** 2), [1, 2, 3], "along a - 0.5 b - 0.5 c:"),
        (lambda w: w @ w, [0, 0], "saddle.* along a,"),
    ],
)
def test_no_gaussian_approximation(log_density, start, message):
    # Nudging the start and the function stands in for the rounding of other processors.
    for nudge in 1 + np.array([0, 1e-15, -3e-14, 1e-12, -1e-10, 1e-8]):
        model = fa.Density(
            lambda w, c: c * log_density(w),
            nudge * np.array(start),
            args=(1 / nudge,),
            names=list("abc"[: len(start)]),
        )
        with pytest.raises(fa.FitError, match=message):
            fa.laplace(model)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e5])
@pytest.mark.parametrize("kinked", range(3))
def test_a_kink_is_blamed_on_its_own_parameter(kinked, unit):
    def log_density(w):
        w = w / [1, unit, 1 / unit]
        return 50 - np.square(np.delete(w, kinked)).sum() - abs(w[kinked] - 0.3)

    for start in np.random.default_rng(0).normal(size=(4, 3)) * [1, unit, 1 / unit]:
        with pytest.raises(fa.FitError, match=f"along w{kinked}:.*kink"):
            fa.laplace(fa.Density(log_density, start))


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
