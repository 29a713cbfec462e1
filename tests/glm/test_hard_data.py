"""Data that other tools fail on: separation, collinearity, extreme scales and rare events."""

import warnings
from functools import partial

import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian import implicit
from tests.oracles import Oracle, assert_close, assert_same, simulate

BINARY, FAMILIES = ["Logistic", "Probit"], ["Logistic", "Probit", "Poisson", "Softmax"]
FITS = {
    "laplace": fa.laplace,
    "vi": fa.vi,
    "ep": fa.ep,
    "laplace-diagonal": partial(fa.laplace, covariance="diagonal"),
    "vi-diagonal": partial(fa.vi, covariance="diagonal"),
    "laplace-implicit": partial(fa.laplace, covariance="implicit"),
    "vi-implicit": partial(fa.vi, covariance="implicit"),
}
full_fits = pytest.mark.parametrize("fit", [fa.laplace, fa.vi, fa.ep])
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
every_cell = pytest.mark.parametrize(
    ("family", "fit"),
    [
        pytest.param(family, fit, id=f"{family}-{name}")
        for family in FAMILIES
        for name, fit in FITS.items()
        if family != "Softmax" or name.startswith("laplace")
    ],
)
every_storage = pytest.mark.parametrize(
    "store", [np.asarray, sparse.csr_array], ids=["dense", "sparse"]
)


@pytest.fixture
def exact_implicit_draws(monkeypatch):
    """Rounding decides whether a rough solve takes one more step, which can move an sd by 0.5%."""
    monkeypatch.setattr(implicit, "_DRAW_ERROR", 1e-6)


def is_sound(post):
    return post.converged and np.isfinite([*post.mean, *post.sd, post.log_evidence]).all()


def agree(post, other):
    """Implicit estimates hang on their draws, which row order and storage change."""
    if post.covariance != "implicit":
        return assert_same(post, other)
    assert post.converged
    exact = (p.marginal(slice(None)) for p in (post, other))
    assert_close(*exact, 2e-3 if post.method == "laplace" else 0.05, None)


@every_cell
def test_the_start_does_not_change_the_answer(family, fit):
    model = getattr(fa, family)(*simulate(family, 300, 6, correlation=0.95))
    post = fit(model, start=np.zeros(model.dim))
    for start in post.mean, np.full(model.dim, 300.0):
        agree(fit(model, start=start), post)


@every_cell
@every_storage
def test_huge_weights(family, fit, store):
    X, y = simulate(family, 200, 4)
    post = fit(getattr(fa, family)(store(X), y, weights=np.full(200, 1e7)))
    most_likely = fa.laplace(getattr(fa, family)(X, y, prior=fa.Flat()), tol=1e-9)
    assert is_sound(post) and np.abs((post.mean - most_likely.mean) / post.sd).max() < 0.02


@every_cell
def test_one_iteration_warns(family, fit):
    model = getattr(fa, family)(*simulate(family, 40, 6, signal=5), prior=fa.Normal(0, 30))
    with pytest.warns(fa.ConvergenceWarning, match="max_iter"):
        post = fit(model, max_iter=1)
    assert not post.converged and post.n_iter == 1


@every_fit
@every_storage
def test_an_offset_of_a_thousand_is_not_clipped(fit, store):
    model = fa.Logistic(
        store([[1.0], [1.0]]), [0, 1], offset=[1000, 1000], intercept=False, prior=fa.Normal()
    )
    post = fit(model)
    assert model.loss([0.0]) == pytest.approx(1000 + np.log(2 * np.pi) / 2)
    assert post.mean[0] == pytest.approx(-1, abs=1e-3) and post.sd[0] == pytest.approx(1, abs=1e-3)
    assert post.log_evidence == pytest.approx(-999.5, abs=0.01)


@every_fit
@every_storage
@pytest.mark.parametrize("family", BINARY)
@pytest.mark.parametrize("complete", [True, False])
def test_separation(family, fit, store, complete):
    X, y, culprit = np.array([[-2.0], [-1], [1], [2]]), np.array([0, 0, 1, 1]), "x0"
    if not complete:
        X, y = simulate(family, 100, 2)
        X, culprit = np.c_[X, y * (np.arange(100) < 12)], "x2"
    for prior in None, fa.Normal(0, 100):
        assert is_sound(fit(getattr(fa, family)(store(X), y, prior=prior)))
    with pytest.raises(fa.FitError, match=f"separation: '{culprit}' "):
        fit(getattr(fa, family)(store(X), y, prior=fa.Flat()))


@pytest.mark.parametrize("family", ["Poisson", "Softmax"])
def test_separation_in_counts_and_classes(family):
    X, y = simulate(family, 100, 2)
    X = np.c_[X, (y == 0) * (np.arange(100) < 40)]
    with pytest.raises(fa.FitError, match=r"separation.*x2"):
        fa.laplace(getattr(fa, family)(X, y, prior=fa.Flat()))


@every_cell
@every_storage
def test_identical_columns(family, fit, store):
    X, y = simulate(family, 100, 2)
    X = store(X[:, [0, 1, 1]])
    post = fit(getattr(fa, family)(X, y, prior=fa.Normal(0, 3)))
    gap = post.contrast(np.eye(post.dim)[2] - np.eye(post.dim)[3])
    assert abs(gap.mean[0]) < 1e-3 * post.sd[2]
    if post.covariance != "diagonal":
        assert gap.sd[0] == pytest.approx(3 * np.sqrt(2), rel=1e-3)
    with pytest.raises(fa.FitError, match=r"collinear.*x[12].*x[12]"):
        fit(getattr(fa, family)(X, y, prior=fa.Flat()))


@every_fit
def test_nearly_collinear_float32(fit):
    X, y = simulate("Logistic", 40_000, 24, correlation=0.9999)
    X = X.astype(np.float32)
    post = fit(fa.Logistic(X, y))
    agree(post, fit(fa.Logistic(X.astype(float), y), tol=1e-4))


@full_fits
def test_a_million_float32_rows_with_all_but_constant_columns(fit):
    X, y = simulate("Logistic", 1_000_000, 1)
    X = np.c_[X, np.zeros(len(y)), np.arange(len(y)) % 100_000 > 0].astype(np.float32)
    post = fit(fa.Logistic(X, y))
    assert is_sound(post)
    assert (post.mean[2], post.sd[2]) == pytest.approx((0, post.prior.sd[1]))


@every_cell
@every_storage
@pytest.mark.parametrize("shape", [(200, 3), (15, 40)])
@pytest.mark.usefixtures("exact_implicit_draws")
def test_a_columns_units_do_not_matter(family, fit, store, shape):
    X, y = simulate(family, *shape)
    units = np.r_[1e6, 1e-6, np.ones(shape[1] - 2)]
    post, scaled = (fit(getattr(fa, family)(store(Z), y)) for Z in (X, X * units))
    np.testing.assert_allclose(scaled.predict(X * units), post.predict(X), rtol=2e-3)
    assert scaled.log_evidence == pytest.approx(post.log_evidence, abs=2e-3)


@every_cell
@every_storage
@pytest.mark.parametrize("spread", [100, 1])
@pytest.mark.parametrize("shape", [(200, 3), (16, 40)])
@pytest.mark.usefixtures("exact_implicit_draws")
def test_a_timestamp(family, fit, store, spread, shape, tmp_path):
    raw, y = simulate(family, *shape)
    shift = np.r_[1.7e9, np.zeros(shape[1] - 1)]
    raw[:, 0] = raw[:, 0] * spread + shift[0]
    results = []
    for X in raw, raw - shift:
        fit(getattr(fa, family)(store(X), y)).save(tmp_path / "first.npz")
        first = fa.load(tmp_path / "first.npz")
        second = fit(getattr(fa, family)(store(X[1::2]), y[1::2], prior=first))
        results.append(
            [(p.mean[1], p.sd[1], *p.linear_predictor(store(X))) for p in (first, second)]
        )
    for (slope, sd, eta, eta_sd), expected in zip(*results, strict=True):
        assert abs(slope - expected[0]) < 2e-3 * sd and sd == pytest.approx(expected[1], rel=2e-3)
        assert np.abs((eta - expected[2]) / eta_sd).max() < 4e-3
        np.testing.assert_allclose(eta_sd, expected[3], rtol=2e-3)


@full_fits
@every_storage
@pytest.mark.parametrize("kind", ["sorted", "rare outcome", "rare column"])
def test_what_a_sample_of_rows_would_miss(fit, store, kind):
    n = 1_000_000 if kind == "rare column" else 200_000
    X, y = simulate("Logistic", n, 2)
    if kind == "rare outcome":
        y = np.arange(n) < 10
    elif kind == "rare column":
        X[:, 1] = np.arange(n) < 5
    order = np.argsort(y, kind="stable") if kind == "sorted" else np.arange(n)
    shuffle = np.random.default_rng(1).permutation(n)
    post = fit(fa.Logistic(store(X[order]), y[order]))
    assert_same(post, fit(fa.Logistic(X[shuffle], y[shuffle]), tol=1e-5), 1e-3)


@every_cell
def test_outliers(family, fit):
    X, y = simulate(family, 2000, 5, correlation=0.9)
    X += 4000
    X[[3, 500, 1200], [0, 2, 4]] *= 100
    for prior in None, fa.Normal():
        assert is_sound(fit(getattr(fa, family)(X, y, prior=prior)))


@every_cell
@every_storage
@pytest.mark.parametrize("shape", [(80, 3), (16, 60)])
def test_weights_are_repeats(family, fit, store, shape):
    X, y = simulate(family, *shape)
    weights = np.arange(len(y)) % 4
    X[0] = 1e6  # a row of no weight must change nothing
    post = fit(getattr(fa, family)(store(X), y, weights=weights))
    agree(post, fit(getattr(fa, family)(X.repeat(weights, 0), y.repeat(weights))))


@pytest.mark.parametrize("family", BINARY)
@pytest.mark.parametrize("method", ["laplace", "vi"])
def test_trials_are_rows_apart_from_a_constant(family, method):
    from scipy.special import comb

    rng = np.random.default_rng(0)
    x, trials = rng.normal(size=(20, 1)), rng.integers(0, 6, 20)
    successes = rng.binomial(trials, 0.4)
    y = np.concatenate([np.arange(t) < s for s, t in zip(successes, trials, strict=True)])
    expected = getattr(Oracle(family, x.repeat(trials, 0), 1.0 * y), method)()
    expected.log_evidence += np.log(comb(trials, successes)).sum()
    model = getattr(fa, family)(x, successes, trials=trials, prior=fa.Normal())
    assert_close(getattr(fa, method)(model), expected)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e5, 1e7])
def test_a_vast_row_in_wide_data_is_right_or_flagged(size):
    X, y = simulate("Logistic", 16, 60)
    X[0] *= size
    model = fa.Logistic(X, y, prior=fa.Normal())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = fa.laplace(model)
    if post.converged:
        exact = fa.laplace(model, covariance="implicit", tol=1e-5).marginal(slice(None))
        assert_close(post, exact, 1e-3, None)
    else:
        assert size > 1e2 and "outliers" in str(caught[0].message)


def test_ep_copes_with_cavities_far_up_an_exponential():
    X, y = simulate("Poisson", 7, 33, signal=0)
    y[::2] = 0
    assert is_sound(fa.ep(fa.Poisson(X * np.logspace(-3, 2, 33), y, prior=fa.Normal())))


def test_separated_classes_are_found_although_rounding_stalls_the_search():
    with pytest.raises(fa.FitError, match="separation"):
        fa.laplace(fa.Softmax(*simulate("Softmax", 200, 60, signal=3), prior=fa.Flat()))
