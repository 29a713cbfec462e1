import numpy as np
import pytest
from scipy import integrate, stats

import fastapprox as fa


def random_gaussian(seed, diagonal):
    rng = np.random.default_rng(seed)
    mean, half = rng.normal(size=4), rng.normal(size=(4, 7))
    return (
        fa.Gaussian(mean, scale=np.exp(half[:, 0]))
        if diagonal
        else fa.Gaussian(mean, cov=half @ half.T)
    )


def dense_kl(p, q):
    gap, ratio = p.mean - q.mean, np.linalg.solve(q.cov, p.cov)
    distance = gap @ np.linalg.solve(q.cov, gap)
    return (np.trace(ratio) + distance - len(gap) - np.linalg.slogdet(ratio)[1]) / 2


def assert_all_three(p, q):
    entropy = np.linalg.slogdet(2 * np.pi * np.e * p.cov)[1] / 2
    assert fa.entropy(p) == pytest.approx(entropy)
    assert fa.kl_divergence(p, q) == pytest.approx(dense_kl(p, q), rel=1e-6, abs=1e-8)
    assert fa.cross_entropy(p, q) == pytest.approx(fa.entropy(p) + fa.kl_divergence(p, q))


def test_one_dimension_against_quadrature():
    p, q = stats.norm(1, 2), stats.norm(-3, 0.5)
    cross = integrate.quad(lambda z: -p.pdf(z) * q.logpdf(z), -30, 30)[0]
    ours = fa.Gaussian([1.0], scale=[2.0]), fa.Gaussian([-3.0], cov=[[0.25]])
    assert fa.cross_entropy(*ours) == pytest.approx(cross)
    assert fa.kl_divergence(*ours) == pytest.approx(cross - p.entropy())


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("second", [False, True])
def test_full_and_diagonal_gaussians(first, second):
    p = random_gaussian(0, first)
    assert_all_three(p, random_gaussian(1, second))
    assert 0 <= fa.kl_divergence(p, p) < 1e-12


@pytest.mark.parametrize("shape", [(80, 3), (12, 40)])
def test_posteriors_in_every_exact_form_and_with_different_centres(shape):
    rng = np.random.default_rng(0)
    fits = []
    for centre in (1, -2):
        model = fa.Logistic(rng.normal(centre, size=shape), np.arange(shape[0]) % 2)
        fits += [fa.laplace(model, covariance=form) for form in ("full", "diagonal")]
    fits.append(fa.Gaussian(np.zeros(shape[1] + 1), scale=np.full(shape[1] + 1, 2.0)))
    for p in fits:
        for q in fits:
            assert_all_three(p, q)


def test_a_timestamp_column_loses_no_digits():
    rng = np.random.default_rng(0)
    x = np.round(100 * rng.normal(size=200))
    y = rng.random(200) < 0.4
    near, far = (
        fa.kl_divergence(*(fa.laplace(fa.Logistic(x[:n] + shift, y[:n])) for n in (200, 100)))
        for shift in (0, 1.7e9)
    )
    assert far == pytest.approx(near, rel=1e-4)


def test_large_diagonal_gaussians():
    p, q = (fa.Gaussian(np.zeros(10**6), scale=np.full(10**6, sd)) for sd in (1.0, 2.0))
    assert fa.kl_divergence(p, q) == pytest.approx(10**6 * (np.log(2) - 3 / 8))


def test_discrete_distributions_against_scipy():
    rng = np.random.default_rng(0)
    p, q = rng.dirichlet(np.ones(5), size=(2, 3)), rng.dirichlet(np.ones(5))
    np.testing.assert_allclose(fa.entropy(p), stats.entropy(p, axis=-1))
    np.testing.assert_allclose(fa.kl_divergence(p, q), stats.entropy(p, q, axis=-1))
    np.testing.assert_allclose(fa.cross_entropy(p, q), fa.entropy(p) + fa.kl_divergence(p, q))
    assert isinstance(fa.entropy(q), float)


def test_outcomes_of_probability_zero():
    assert fa.entropy([0, 1]) == 0
    assert fa.kl_divergence([1, 0, 0], [0.5, 0.5, 0]) == pytest.approx(np.log(2))
    assert fa.kl_divergence([0.5, 0.5], [1, 0]) == fa.cross_entropy([0.5, 0.5], [1, 0]) == np.inf


@pytest.mark.parametrize(
    ("p", "q", "error", "message"),
    [
        ([3, 1], [0.5, 0.5], ValueError, "p sums to 4.*divide"),
        ([0.5, 0.5], [1.5, -0.5], ValueError, "q is -0.5 at position 1"),
        ([np.nan, 1], [0.5, 0.5], ValueError, "p is nan"),
        (np.full((2, 2), 0.25), [0.5, 0.5], ValueError, "ravel"),
        ([1.0], [0.5, 0.5], ValueError, "same outcomes"),
        (np.eye(2)[[0, 1, 1]], np.eye(2), ValueError, "broadcast"),
        ([0.5, 0.5], random_gaussian(0, True), TypeError, "one of each"),
        (fa.Gaussian([0.0], scale=[1.0]), random_gaussian(0, True), ValueError, "1 dimensions"),
    ],
)
def test_bad_input(p, q, error, message):
    for function in (fa.kl_divergence, fa.cross_entropy):
        with pytest.raises(error, match=message):
            function(p, q)


def test_names_in_another_order_are_refused():
    p, q = (fa.laplace(fa.Density(lambda w: -w @ w, [1, 1], names=list(n))) for n in ("ab", "ba"))
    with pytest.raises(ValueError, match="different orders"):
        fa.kl_divergence(p, q)
