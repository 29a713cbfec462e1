"""The Kronecker form: against the full form, against its own dense matrix, and in every storage."""

import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from scipy import sparse, stats
from scipy.special import entr, softmax
from sklearn.datasets import load_digits

import fastapprox as fa
from fastapprox import _arguments
from fastapprox.glm.mean_field import costs, passes, route
from fastapprox.glm.mean_field import prior as field_prior
from fastapprox.glm.mean_field.sweeps import Sweeper
from fastapprox.inference import progress

PRIOR = fa.Normal(0, 0.5)


def simulate(n, d, classes, seed=0):
    """Correlated columns, off centre, and classes of unequal size."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) @ (np.eye(d) + 0.6 * rng.normal(size=(d, d)) / d**0.5)
    scores = X @ rng.normal(0, 1.2 / d**0.5, (d, classes)) + np.linspace(0, 1.5, classes)
    return X + 2, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


X, Y = simulate(600, 8, 4)


def fit(X, y, method=fa.vi, prior=PRIOR, **options):
    return method(fa.Softmax(X, y, prior=prior, **options), covariance="kronecker")


@pytest.fixture(scope="module")
def post():
    return fit(X, Y)


def assert_near(post, exact, means, sds):
    assert np.abs((post.mean - exact.mean) / exact.sd).max() < means
    assert post.sd == pytest.approx(exact.sd, rel=sds)


@pytest.mark.parametrize(("method", "means"), [(fa.laplace, 0.002), (fa.vi, 0.15)])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"intercept_prior": fa.Flat()}])
def test_it_is_near_the_full_form(method, means, options):
    options = {"weights": np.arange(600) % 3, **options}
    found = fit(X, Y, method, **options)
    exact = method(fa.Softmax(X, Y, prior=PRIOR, **options), covariance="full")
    assert (found.covariance, found.converged) == ("kronecker", True)
    assert_near(found, exact, means, 0.25)
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=2.5, nan_ok=True)


def test_two_classes_have_it_too():
    exact = fa.vi(fa.Softmax(X, Y > 1, prior=PRIOR))
    assert_near(fit(X, Y > 1), exact, 0.05, 0.1)


def test_its_elbo_is_that_of_its_gaussian(post):
    estimate = fa.elbo(fa.Softmax(X, Y, prior=PRIOR), post, draws=2000, seed=0)
    assert post.log_evidence == pytest.approx(estimate.value, abs=3 * post.log_evidence_se)
    assert post.log_evidence_se < 0.4


def test_everything_agrees_with_its_covariance_matrix(post):
    cov = post.cov
    assert post.sd == pytest.approx(np.sqrt(cov.diagonal()))
    assert post.marginal([0, 3, 11]).cov == pytest.approx(cov[np.ix_([0, 3, 11], [0, 3, 11])])
    weights = np.arange(post.dim) % 5 - 2.0
    assert post.contrast(weights).sd ** 2 == pytest.approx(weights @ cov @ weights)
    draws = post.sample(20_000, seed=0)
    assert np.cov(draws.T) / post.sd / post.sd[:, None] == pytest.approx(
        cov / post.sd / post.sd[:, None], abs=0.04
    )
    normal = stats.multivariate_normal(post.mean, cov)
    assert post.logpdf(draws[:3]) == pytest.approx(normal.logpdf(draws[:3]))
    design = post.design(X[:5])
    variances = np.einsum("nap,pq,naq->na", design, cov, design)
    assert post.linear_predictor(X[:5])[1] ** 2 == pytest.approx(variances)


def test_predictions_average_over_it(post):
    new = np.vstack([X[:3], 6 * X[3:6] - 10])
    scores = np.einsum("nap,sp->sna", post.design(new), post.sample(100_000, seed=0))
    draws = softmax(np.insert(scores, 0, 0, axis=2), axis=2)
    assert post.predict(new) == pytest.approx(draws.mean(0), abs=0.004)
    assert post.predict(sparse.csr_array(new)) == pytest.approx(post.predict(new))
    assert post.predict(new[4:5]) == pytest.approx(post.predict(new)[4:5])
    information = entr(draws.mean(0)).sum(1) - entr(draws).sum(2).mean(0)
    assert post.mutual_information(new) == pytest.approx(information, abs=0.003)


def test_on_separated_classes_it_is_as_unsure_as_the_exact_average():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 5
    X = rng.normal(size=(300, 6)) + 3 * np.eye(5, 6)[y]
    model = fa.Softmax(X[:100], y[:100], prior=fa.Normal(0, 2))
    post = fa.vi(model, covariance="kronecker")
    exact = fa.mcmc(model, ess=500)

    def doubt(post, **options):
        return entr(post.predict(X[100:], **options)).sum(1).mean()

    assert doubt(post) == pytest.approx(doubt(exact), rel=0.1)
    assert doubt(exact) > 1.3 * doubt(exact, average=False)


@pytest.mark.parametrize("groups", [None, [0, 0, 0, 1, 1, 1, 1, 1]])
def test_stating_the_prior_along_the_axes_changes_nothing(groups, monkeypatch):
    quick = fit(X, Y, prior=fa.LearnedNormal(groups=groups))
    monkeypatch.setattr(field_prior, "_along", lambda *_: None)
    plain = fit(X, Y, prior=fa.LearnedNormal(groups=groups))
    assert_near(quick, plain, 0.002, 0.001)
    assert quick.log_evidence == pytest.approx(plain.log_evidence, abs=0.01)


def test_the_order_of_rows_changes_nothing_and_that_of_classes_little(post):
    assert_near(fit(X[::-1], Y[::-1]), post, 0.002, 0.001)
    assert fit(X, 3 - Y).predict(X)[:, ::-1] == pytest.approx(post.predict(X), abs=0.02)


def test_units_and_origins_change_no_prediction():
    moved = X * 10.0 ** np.arange(-4, 4)
    moved[:, 7] += 1.7e9
    plain = fit(X, Y, prior=None).predict(X)
    assert fit(moved, Y, prior=None).predict(moved) == pytest.approx(plain, abs=0.02)


def test_dask_and_memory_maps_give_the_same_fit(post, tmp_path):
    assert_near(fit(da.from_array(X, (250, 8)), Y), post, 0.002, 0.001)
    large, labels = simulate(17_000, 8, 3)
    np.save(tmp_path / "X.npy", large)
    mapped = fit(np.load(tmp_path / "X.npy", mmap_mode="r"), labels)
    assert_near(mapped, fit(large, labels), 0.002, 0.001)


def test_updates_come_near_one_fit_and_can_be_forgotten_and_saved(post, tmp_path):
    chain = PRIOR
    for rows in np.split(np.arange(600), [200, 201, 400]):
        chain = fit(X[rows], Y[rows], prior=chain, classes=range(4))
    assert_near(chain, post, 0.5, 0.15)
    chain.save(tmp_path / "chain.npz")
    loaded = fa.load(tmp_path / "chain.npz")
    assert loaded.covariance == "kronecker"
    assert np.array_equal(loaded.predict(X), chain.predict(X))
    assert np.array_equal(loaded.forget(0.5).sd, chain.forget(0.5).sd)
    full = fa.vi(fa.Softmax(X, Y, prior=PRIOR), covariance="full")
    assert_near(post.forget(0.5), full.forget(0.5), 0.4, 0.25)
    slopes = np.arange(post.dim) % 9 > 0
    assert post.forget(0).sd[slopes] == pytest.approx(0.5, rel=1e-3)


def test_a_file_of_version_3_keeps_its_meaning():
    post = fa.load(Path(__file__).parents[2] / "saving" / "version3" / "kronecker.npz")
    expected = [[[-0.85308079, -5.04615446]], [[1.87550569, 2.37113741]]]
    assert np.array(post.linear_predictor([[0, 1]])) == pytest.approx(np.array(expected))


def test_loo_refuses_it(post):
    with pytest.raises(ValueError, match="log_predictive"):
        fa.loo(fa.Softmax(X, Y, prior=PRIOR), post)


def test_it_continues_a_full_posterior_and_the_reverse(post):
    full = fa.vi(fa.Softmax(X[:300], Y[:300], prior=PRIOR))
    assert_near(fit(X[300:], Y[300:], prior=full), post, 0.4, 0.15)
    first = fit(X[:300], Y[:300])
    assert_near(fa.vi(fa.Softmax(X[300:], Y[300:], prior=first)), post, 0.4, 0.2)


def test_it_learns_the_scale_that_the_full_form_does():
    X, y = simulate(300, 20, 4)
    model = fa.Softmax(X, y, prior=fa.LearnedNormal())
    learned, exact = (fa.vi(model, covariance=form) for form in ("kronecker", "full"))
    assert learned.hyper.mean == pytest.approx(exact.hyper.mean, rel=0.08)


def test_rare_classes_that_own_a_dummy_do_not_overshoot(monkeypatch):
    """Newton's first step would raise such a class's score by hundreds."""
    rng = np.random.default_rng(0)
    level = rng.choice(8, 2000, p=[0.003, 0.003, 0.004, 0.09, 0.1, 0.2, 0.3, 0.3])
    y = np.where(level < 3, level, 3 + (level + rng.integers(4, size=2000)) * 3 % 17)
    monkeypatch.setattr(Sweeper, "_shortened", lambda *_: pytest.fail("A step was too long."))
    post = fit(np.eye(8)[level], y, fa.laplace, fa.Normal(0, 5))
    assert post.converged
    assert (post.predict(np.eye(8)[:3], average=False).diagonal() > 0.9).all()


@pytest.fixture
def impatient(monkeypatch):
    """Every exact fit counts as slow."""
    monkeypatch.setattr(costs, "is_small", lambda *_: False)
    monkeypatch.setattr(costs, "is_slow", lambda *_: True)


@pytest.mark.parametrize("method", [fa.fit, fa.vi, fa.laplace])
def test_auto_takes_it_only_where_its_sds_will_do(impatient, method):
    assert method(fa.Softmax(X, Y, prior=PRIOR)).covariance == "kronecker"
    # Classes that lie in a line tie each one's slope to its intercept, and to its neighbours'.
    x = np.random.default_rng(0).uniform(0, 6, 3000)
    model = fa.Softmax(x, (x + np.random.default_rng(1).normal(0, 0.5, 3000)).clip(0, 5) // 1)
    exact = fa.laplace(model, covariance="full")
    assert fa.laplace(model, covariance="kronecker").sd.min() < exact.sd.min() / 1.5
    assert_near(method(model), exact, 0.5, 0.1)


def in_a_line(kind=np.asarray, n=200):
    """Classes along one column, where a mean field's sds are far too small; and those on Dask."""
    rng = np.random.default_rng(0)
    y = np.arange(n) % 5
    X = rng.normal(size=(n, 3)) + np.outer(y, [4, 0, 0])
    lazy = da.from_array(kind(X), (n, 3), asarray=False)
    return fa.Softmax(X, y, prior=PRIOR), fa.Softmax(lazy, y, prior=PRIOR)


def test_few_dense_dask_rows_are_gathered_for_the_implicit_form(impatient, monkeypatch):
    local, lazy = in_a_line(n=80)
    exact = fa.laplace(local, covariance="full")
    monkeypatch.setattr(route, "_exact_solver", lambda *_: None)
    post = fa.laplace(lazy)
    assert post.covariance == "implicit"
    assert post.sd == pytest.approx(exact.sd, rel=0.01)


def test_past_the_usual_limit_dask_still_gets_sound_sds(impatient, monkeypatch):
    local, lazy = in_a_line()
    exact = fa.laplace(local, covariance="full")
    monkeypatch.setattr(route, "AUTO_FULL", 10)
    post = fa.laplace(lazy)
    assert post.covariance == "full"
    assert post.sd == pytest.approx(exact.sd, rel=0.01)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix])
def test_auto_refuses_where_no_form_has_sound_sds(impatient, kind, monkeypatch):
    lazy = in_a_line(kind)[1]
    monkeypatch.setattr(route, "AUTO_FULL", 10)
    monkeypatch.setattr(route, "MOST_SQUARE", 10)
    monkeypatch.setattr(route, "sparse_solver", lambda *_: None)
    monkeypatch.setattr(costs, "has_quick_factor", lambda *_: False)
    if kind is sparse.csr_matrix:
        monkeypatch.setattr(costs, "_MOST_FILLED", 0)
        monkeypatch.setattr(passes.Passes, "of", lambda *_: pytest.fail("The fit began."))
    with pytest.raises(ValueError, match=r'too large to gather.*covariance="diagonal"'):
        fa.fit(lazy)


def test_it_steers_other_forms_to_the_same_mode(impatient):
    model = fa.Softmax(X, Y, prior=PRIOR)
    steered = fa.laplace(model, covariance="full")
    assert np.abs(model.loss_gradient(steered.mean) * steered.sd).max() < 0.01


@pytest.mark.parametrize(
    ("patience", "terminal", "shown"), [(-1, True, True), (-1, False, False), (1e9, True, False)]
)
def test_a_long_fit_shows_its_progress_in_a_terminal(
    patience, terminal, shown, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    fit(X, Y, fa.fit)
    assert ("it/s" in capsys.readouterr().err) == shown


def test_working_arrays_past_the_size_limit_are_refused_before_any_pass(monkeypatch):
    model = fa.Softmax(X, Y, prior=PRIOR)
    monkeypatch.setattr(_arguments, "MOST_SQUARE", 20)
    monkeypatch.setattr(passes.Passes, "of", lambda *_: pytest.fail("The fit began."))
    with pytest.raises(ValueError, match=r"A fit of 27 coefficients would need .* fewer columns"):
        fa.fit(model, covariance="kronecker")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: fa.Softmax(sparse.eye_array(600, 40), Y), "sparse X"),
        (lambda: fa.Softmax(X, Y, prior=fa.Flat()), "flat prior"),
        (lambda: fa.Logistic(X, Y > 1), "no kronecker form for Logistic"),
        (lambda: fa.Softmax(np.eye(3, 20_001), [0, 1, 2]), "20,002 x 20,002"),
    ],
)
def test_what_it_does_not_serve_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        fa.fit(model(), covariance="kronecker")


@pytest.mark.filterwarnings("ignore:.*constant")
def test_a_well_filled_sparse_matrix_has_the_dense_one_s_fit(tmp_path):
    pixels, digit = load_digits(return_X_y=True)
    stored = sparse.csr_array(pixels)
    dense = fa.fit(fa.Softmax(pixels[:1500], digit[:1500]))
    fa.fit(fa.Softmax(stored[:1500], digit[:1500])).save(tmp_path / "post.npz")
    post = fa.load(tmp_path / "post.npz")
    assert post.hyper.mode == pytest.approx(dense.hyper.mode, rel=0.01)
    assert post.predict(stored[1500:]) == pytest.approx(dense.predict(pixels[1500:]), abs=0.01)

    full = fa.vi(fa.Softmax(pixels[1500:], digit[1500:], prior=post), covariance="full")
    post = fa.fit(fa.Softmax(stored[1500:], digit[1500:], prior=post))
    assert abs((post.mean - full.mean) / full.sd).max() < 0.3
