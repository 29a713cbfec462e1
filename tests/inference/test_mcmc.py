"""The sampler is exact, and says so only when it is."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import fastapprox as fa
from fastapprox.inference.hamiltonian import Tuning, begin, transition
from tests import hard_densities
from tests.oracles import Oracle, by_quadrature, simulate


def assert_exact(post, mean, sd, positions=slice(None)):
    """Within four Monte Carlo errors."""
    assert post.converged and not post.divergences
    assert (np.abs(post.mean[positions] - mean) < 4 * sd / np.sqrt(post.ess[positions])).all()
    assert (np.abs(post.sd[positions] - sd) < 4 * post.sd_se[positions]).all()


def test_a_gaussian_is_integrated_with_no_error_at_any_step():
    root, rng = np.tril(np.ones((5, 5))), np.random.default_rng(0)
    model = hard_densities.density(
        lambda w: -((w @ np.linalg.inv(root).T) ** 2).sum(1) / 2, np.ones(5)
    )
    target = model._target(fa.Gaussian(np.zeros(5), scale=root), rng, True)
    for angle in 0.1, 0.7, 1.9:
        step = transition(target, begin(target, rng, 16), Tuning(angle), rng)
        assert_allclose(step.acceptance, 1)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("family", "signal"), [("Logistic", 30), ("Probit", 5), ("Poisson", 1)])
def test_skewed_and_separated_regressions(family, signal, store):
    X, y = simulate(family, 14, 1, signal=signal)
    truth = by_quadrature(Oracle(family, X, y, 2.0))
    post = fa.mcmc(getattr(fa, family)(store(X), y, prior=fa.Normal(0, 2)))
    assert post.ess.min() >= 2000 and post.rhat.max() <= 1.01
    assert_exact(post, truth.mean, truth.sd)


@pytest.mark.parametrize("columns", [1, 30, 70])
def test_packed_rows_give_what_a_general_pass_does(columns):
    (X, y), rng = simulate("Poisson", 150, columns), np.random.default_rng(0)
    model = fa.Poisson(X, y, weights=np.arange(150) % 3, offset=X[:, 0] / 9)
    post, position = fa.laplace(model), rng.normal(size=(columns + 1, 16))
    packed, general = (model._target(post, rng, quick).at(position) for quick in (True, False))
    assert not len(packed.pulls) and np.ptp(packed.loss - general.loss) < 1e-9
    assert_allclose([packed.gradient, packed.values], [general.gradient, general.values], atol=1e-9)


@pytest.mark.parametrize("classes", [2, 3])
def test_more_columns_than_rows(classes):
    """Against draws from the prior, weighted by the likelihood."""
    rng, y = np.random.default_rng(0), np.arange(4) % classes
    X = rng.normal(size=(4, 9)) + 1
    each = rng.normal(0, 0.5**0.5, (100_000, classes, 10)) * np.r_[1, [0.6] * 9]
    logs = special.log_softmax(each @ np.c_[np.ones(4), X - X.mean(0)].T, 1)[:, y, range(4)]
    draws = each[:, 1:] - each[:, :1]
    draws[..., 0] -= draws[..., 1:] @ X.mean(0)
    draws, weights = draws.reshape(len(each), -1), special.softmax(logs.sum(1))
    mean = weights @ draws
    post = fa.mcmc(fa.Softmax(X, y, prior=fa.Normal(0, 0.6), intercept_prior=fa.Normal()))
    assert_exact(post, mean, np.sqrt(weights @ (draws - mean) ** 2))


@pytest.mark.parametrize("covariance", ["diagonal", "implicit"])
def test_any_start_gives_the_same_answer(covariance):
    X, y = simulate("Logistic", 40, 1)
    model, truth = fa.Logistic(X, y, prior=fa.Normal()), by_quadrature(Oracle("Logistic", X, y))
    for start in fa.laplace(model, covariance=covariance), fa.Gaussian([3, -3], scale=[0.01, 5]):
        assert_exact(fa.mcmc(model, start=start, ess=500), truth.mean, truth.sd)


def test_simulation_based_calibration():
    """If coefficients come from the prior, their ranks among the draws are uniform."""
    rng, ranks = np.random.default_rng(0), []
    for seed in range(60):
        X, w = rng.normal(size=(10, 4)), rng.normal(0, 3, 4)
        y = X @ w > rng.logistic(size=10)
        model = fa.Logistic(X, y, prior=fa.Normal(0, 3), intercept=False, classes=[False, True])
        ranks.append((fa.mcmc(model, ess=100, seed=seed).sample(400, 0) < w).mean(0))
    assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 0.01


def test_eight_schools():
    """Against quadrature over log tau, with the effects and mu integrated in closed form."""
    y, logs = hard_densities.EFFECTS, np.linspace(-15, 7, 2000)
    precisions = 1 / (hard_densities.ERRORS**2 + np.exp(2 * logs)[:, None])
    total, pull = precisions.sum(1) + 1 / 25, precisions @ y
    evidence = (np.log(precisions).sum(1) - np.log(total) - precisions @ y**2 + pull**2 / total) / 2
    weights = special.softmax(evidence + logs - np.log1p(np.exp(2 * logs) / 25))
    mean = weights @ np.c_[pull / total, logs]
    sd = np.sqrt(weights @ np.c_[(pull / total) ** 2 + 1 / total, logs**2] - mean**2)
    assert_exact(fa.mcmc(hard_densities.eight_schools(), ess=400), mean, sd, slice(2))


def test_a_bounded_curve_with_a_shelf():
    data = hard_densities.DAYS, hard_densities.DEMAND
    model = fa.Curve(
        lambda t, A, k: A * (1 - np.exp(-k * t)), *data, [20, 0.5], bounds=[(0, 60), (0, 6)]
    )
    grid = (np.indices((600, 600)).reshape(2, -1).T + 0.5) * [0.1, 0.01]
    weights = special.softmax(hard_densities.oxygen_log_density(grid))
    mean = weights @ grid
    post, sd = fa.mcmc(model, ess=200), np.sqrt(weights @ grid**2 - mean**2)
    assert post.converged and (np.abs(post.mean - mean) < 4 * sd / np.sqrt(post.ess)).all()
    # The sd of A rests on a thin tail, which so few draws cannot measure.
    assert post.sd[1] == pytest.approx(sd[1], rel=0.15)


def test_a_wall_is_no_divergence():
    model = fa.Density(
        lambda w: np.where(w[:, 0] > -0.5, -(w[:, 0] ** 2) / 2, -np.inf),
        1.0,
        grad=lambda w: -w,
        vectorized=True,
    )
    truth = stats.truncnorm(-0.5, np.inf)
    assert_exact(fa.mcmc(model, ess=500), truth.mean(), truth.std())


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (hard_densities.funnel(), "diverged|disagree"),
        (
            hard_densities.density(lambda w: -0.3 * np.log(1 + w[:, 0] ** 2), 0.5),
            "improper|diverged",
        ),
        (
            hard_densities.density(lambda w: -((w[:, 0] + w[:, 1]) ** 2), [0.5, 1]),
            "improper|diverged",
        ),
    ],
    ids=["funnel", "heavy", "ridge"],
)
def test_what_cannot_be_sampled_ends_in_a_warning(model, reason):
    with pytest.warns(fa.ConvergenceWarning, match=reason):
        post = fa.mcmc(model, ess=400)
    assert not post.converged and "NOT CONVERGED" in str(post)


def test_chains_stuck_in_two_modes_disagree():
    model = hard_densities.density(lambda w: -30 * (w[:, 0] ** 2 - 1) ** 2, 0.5)
    with pytest.warns(fa.ConvergenceWarning):
        post = fa.mcmc(model, start=fa.Gaussian([0], scale=1), max_draws=800)
    assert post.rhat[0] > 1.3


def test_separation_under_a_flat_prior_raises():
    with pytest.raises(fa.FitError, match="eparat"):
        fa.mcmc(fa.Logistic([-2, -1, 1, 2], [0, 0, 1, 1], prior=fa.Flat()))


def test_max_draws_is_kept_and_a_seed_fixes_every_bit():
    model = fa.Logistic(*simulate("Logistic", 50, 2))
    with pytest.warns(fa.ConvergenceWarning, match="Raise max_draws"):
        first, again, other = (fa.mcmc(model, max_draws=200, seed=seed) for seed in (1, 1, 2))
    assert 160 < first._points.shape[1] <= 200 and not first.converged
    assert_array_equal(first._points, again._points)
    assert (first.mean != other.mean).all()


def test_progress_and_an_interruption(capsys):
    calls = iter(range(10**6))

    def log_density(w):
        if next(calls) == 150:
            raise KeyboardInterrupt
        return -(w[:, 0] ** 2)

    model = fa.Density(log_density, 0.0, grad=lambda w: -2 * w, vectorized=True)
    with pytest.raises(KeyboardInterrupt):
        fa.mcmc(model, ess=10**5, progress=True)
    assert "mcmc" in capsys.readouterr().err


def test_refusals():
    X, y = simulate("Logistic", 50, 2)
    model = fa.Logistic(X, y)
    for options, error, message in [
        ({"ess": 10**9}, ValueError, "GB"),
        ({"ess": 0.5}, TypeError, "ess"),
        ({"max_draws": 10}, ValueError, "at least 128"),
        ({"start": [0, 0, 0]}, TypeError, "start must be"),
        ({"start": fa.Gaussian([0], scale=1)}, ValueError, "start has 1 entries"),
    ]:
        with pytest.raises(error, match=message):
            fa.mcmc(model, **options)
    with pytest.raises(ValueError, match=r"weights.*fa\.vi"):
        fa.mcmc(fa.Network(X, y, hidden=[100, 100]))
