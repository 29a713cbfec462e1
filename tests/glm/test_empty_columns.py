"""A model leaves out the columns that no row touches, and answers as if it had kept them."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.building import narrowing
from fastapprox.sklearn import BayesianLinearRegression, BayesianLogisticRegression
from tests.glm.test_many_dimensions import peak_bytes

WIDTH = 150
FAMILIES = [fa.Logistic, fa.Softmax, fa.Ordinal, fa.Linear, fa.NegativeBinomial]
TIGHT = {"tol": 1e-6}

pytestmark = pytest.mark.filterwarnings("ignore:Laplace's approximation is biased")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(narrowing, "FEWEST_EMPTY", 0)


def hashed(n, words, width=WIDTH, seed=0):
    """Rows with three of the first so many words each, and a y of three values."""
    rng = np.random.default_rng(seed)
    columns = np.random.default_rng(0).permutation(min(width, 10_000))[:words]
    X = sparse.lil_array((n, width))
    for row in range(n):
        X[row, rng.choice(columns, 3, replace=False)] = rng.uniform(0.5, 1.5, 3)
    return X.tocsr(), rng.permutation(np.arange(n) % 3)


def model_of(family, X, y, **options):
    return family(X, y > 0 if family is fa.Logistic else y, **options)


def assert_same(post, other, atol=1e-4):
    assert_allclose(post.mean, other.mean, atol=atol)
    assert_allclose(post.sd, other.sd, atol=atol)
    new = hashed(8, WIDTH, seed=5)[0]
    for rows in (new, new.toarray()):
        assert_allclose(post.linear_predictor(rows), other.linear_predictor(rows), atol=atol)
        assert_allclose(post.predict(rows), other.predict(rows), atol=atol)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_is_that_of_the_dense_rows(family):
    X, y = hashed(60, 12)
    models = [model_of(family, rows, y, prior=fa.Normal(0, 0.7)) for rows in (X, X.toarray())]
    post, dense = (fa.laplace(model, **TIGHT) for model in models)
    assert post._narrow.dim < 30
    assert (models[0].dim, models[0].names, post.names) == (dense.dim, dense.names, dense.names)
    assert_same(post, dense, 2e-3 if dense.hyper else 1e-5)
    assert_allclose(post.cov, dense.cov, atol=1e-3)
    assert_array_equal(post.prior.sd, dense.prior.sd)
    assert post.log_evidence == pytest.approx(dense.log_evidence, abs=0.01)
    assert post.entropy() == pytest.approx(dense.entropy(), abs=0.01)
    assert fa.loo(models[0], post).elpd == pytest.approx(fa.loo(models[1], dense).elpd, abs=0.05)
    assert_same(fa.laplace(models[0], start=dense.sample(1, seed=0)[0], **TIGHT), post)


@pytest.mark.parametrize("family", [fa.Logistic, fa.Softmax, fa.Ordinal])
@pytest.mark.parametrize(
    ("n", "words", "covariance"), [(60, 12, "full"), (9, 50, "full"), (30, 12, "diagonal")]
)
def test_updates_bring_new_columns(family, n, words, covariance, tmp_path):
    post = dense = fa.Normal(0, 0.7)
    for seed in range(3):
        X, y = hashed(n, words + 15 * seed, seed=seed)
        post, dense = (
            fa.laplace(model_of(family, rows, y, prior=prior), covariance=covariance, **TIGHT)
            for rows, prior in ((X, post), (X.toarray(), dense))
        )
        if seed == 1:
            post.forget(0.8).save(tmp_path / "post.npz")
            post = fa.load(tmp_path / "post.npz")
            dense = dense.forget(0.8).without_rows()
    assert post._narrow.dim < post.dim
    if family is fa.Softmax and covariance == "diagonal":  # whose new columns keep their coupling
        assert_allclose(post.mean, dense.mean, atol=0.1)
    else:
        assert_same(post, dense, 1e-2)
        assert_same(post.forget(0.5), dense.forget(0.5), 1e-2)


@pytest.mark.parametrize("family", [fa.Logistic, fa.Ordinal, fa.Linear])
@pytest.mark.parametrize(("n", "words"), [(200, 10), (150, 70)])
def test_empty_columns_that_are_kept_change_nothing_either(family, n, words, monkeypatch):
    """Not the room for twins, nor that for a steep slope, a learned sd or the noise's floor."""
    monkeypatch.setattr(narrowing, "FEWEST_EMPTY", 10**6)
    pair = np.random.default_rng(1).normal(size=(n, 2)) @ [[1, 1], [0, 0.01]]
    X = hashed(n, words)[0]
    X = sparse.hstack([X[:, np.unique(X.indices)], sparse.csr_array(pair)], format="csr")
    y = 100 * (pair[:, 1] - pair[:, 0]) + np.random.default_rng(2).normal(0, 0.3, n)
    y = pair[:, 0] + y / 1000 if family is fa.Linear else np.digitize(y, [0, 1])
    wider = sparse.hstack([X, sparse.csr_array((n, 1100))], format="csr")
    post, wide = (fa.laplace(model_of(family, rows, y)) for rows in (X, wider))
    assert_allclose(wide.prior.sd[: X.shape[1]], post.prior.sd, rtol=0.01)
    assert_allclose(wide.hyper.mode, post.hyper.mode, rtol=0.01)
    assert_allclose((wide.mean[: post.dim] - post.mean) / post.sd, 0, atol=0.02)


@pytest.mark.filterwarnings("ignore:The posterior of")
def test_empty_columns_that_are_kept_do_not_hide_laplaces_error(monkeypatch):
    monkeypatch.setattr(narrowing, "FEWEST_EMPTY", 10**6)
    X, y = hashed(100, 12, 400)
    y[X[:, [X.indices[0]]].toarray()[:, 0] > 0] = 2  # all but separated
    wide = fa.fit(fa.Ordinal(X, y))
    post = fa.fit(fa.Ordinal(X[:, np.unique(X.indices)], y))
    assert (wide.method, post.method) == ("ep", "ep")


def test_the_default_prior_ignores_how_many_columns_are_empty():
    X, y = hashed(200, 10)
    pair = np.random.default_rng(1).normal(size=(200, 2)) @ [[1, 1], [0, 0.01]]
    twins = sparse.hstack([X, sparse.csr_array(pair)], format="csr")
    wider = sparse.hstack([twins, sparse.csr_array((200, 500))], format="csr")
    model = fa.Logistic(wider, y > 0)
    post = fa.laplace(model, **TIGHT)
    assert "correlations" in repr(post.prior)
    assert_allclose(post.mean[: WIDTH + 3], fa.laplace(fa.Logistic(twins, y > 0), **TIGHT).mean)
    assert abs(model.loss_gradient(post.mean)).max() < 1e-4
    assert_allclose(model.loss_hessian(post.mean) @ post.cov, np.eye(post.dim), atol=1e-4)
    assert_allclose(fa.laplace(fa.Logistic(wider, y > 0, prior=post.prior)).sd, post.sd, rtol=1e-2)
    assert_allclose(post.forget(0).sd[1:], post.prior.sd)


@pytest.mark.filterwarnings("ignore:.*(contradict|This update may be off)")
def test_kept_rows_carry_their_earlier_posterior_to_new_columns(tmp_path):
    X, y = hashed(150, 10)
    first = fa.laplace(fa.Logistic(X, y > 0, prior=fa.Normal(0, 0.7))).without_rows()
    later = [hashed(150, words, seed=words)[0] for words in (20, 30)]
    post = first
    for X in later:
        post = fa.laplace(fa.Logistic(X, np.zeros(150, bool), prior=post), **TIGHT)
    post.save(tmp_path / "post.npz", keep_rows=True)
    both = fa.Logistic(sparse.vstack(later), np.zeros(300, bool), prior=first)
    expected = fa.laplace(both, **TIGHT).forget(0.5)
    assert_same(fa.load(tmp_path / "post.npz").forget(0.5), expected)


def test_the_loss_is_least_at_the_mode_under_a_learned_scale():
    X, y = hashed(80, 100)
    model = fa.Logistic(X, y > 0)
    post = fa.laplace(model)
    assert post.hyper.names == ["sd(slopes)"]
    assert abs(model.loss_gradient(post.mean) * post.sd).max() < 0.01


def test_the_sampler_and_the_check_cover_every_column():
    X, y = hashed(40, 5, 12)
    model = fa.Logistic(X, y > 0, prior=fa.Normal(0, 0.5))
    post = fa.fit(model)
    assert_allclose(fa.mcmc(model, ess=400, seed=0).sd, post.sd, rtol=0.15)
    assert fa.check(model, post).log_evidence == pytest.approx(post.log_evidence, abs=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_answer_for_sparse_rows_is_that_for_dense_ones(family):
    post = fa.fit(model_of(family, *hashed(60, 12)))
    new, y = hashed(8, WIDTH, seed=5)
    y = y > 0 if family is fa.Logistic else y
    questions = [
        post.predict_band,
        lambda rows: post.predict(rows, average=False),
        lambda rows: post.log_predictive(rows, y),
        post.predict_interval if post.classes is None else post.mutual_information,
    ]
    for ask in questions:
        assert_allclose(ask(new), ask(new.toarray()), atol=0.02)


def test_new_rows_share_an_unseen_column_in_joint_draws():
    X, y = hashed(60, 12)
    post = fa.fit(fa.Linear(X, y, noise_sd=1, prior=fa.Normal(0, 5)))
    first, second = np.setdiff1d(np.arange(WIDTH), X.indices)[-2:]
    new = sparse.csr_array(np.eye(WIDTH)[[first, first, second]])
    correlations = np.corrcoef(post.predict_draws(new, 400, seed=0).T)[0]
    assert correlations == pytest.approx([1, 1, 0], abs=0.15)


def test_errors_name_the_users_column():
    X, y = hashed(60, 12)
    post = fa.fit(fa.Logistic(X, y > 0))
    X.data[0] = np.nan
    with pytest.raises(ValueError, match=f"NaN at row 0, column 'x{X.indices[0]}'"):
        fa.Logistic(X, y > 0)
    with pytest.raises(ValueError, match=f"NaN at row 0, column {X.indices[0]}"):
        post.predict(X)
    with pytest.raises(ValueError, match="prior has 151 coefficients"):
        fa.Logistic(X[1:, :100], y[1:] > 0, prior=post)


def test_too_many_classes_for_the_touched_columns_are_refused_at_once():
    X = sparse.eye_array(30_000, 2**20, format="csr")

    def build():
        with pytest.raises(ValueError, match="merge the rare classes"):
            fa.Softmax(X, np.arange(30_000) % 3000)

    assert peak_bytes(build)[1] < 2e7


def test_dask_rows_are_narrowed_too():
    X, y = hashed(60, 12)
    lazy = da.from_array(sparse.csr_matrix(X), (25, WIDTH), asarray=False)
    post = fa.laplace(fa.Logistic(lazy, y > 0), **TIGHT)
    assert post._narrow.dim == 14
    assert_same(post, fa.laplace(fa.Logistic(X, y > 0), **TIGHT))
    assert_allclose(post.predict(lazy).compute(), post.predict(X))


def test_an_empty_column_takes_a_few_bytes_until_an_array_of_all_is_read(tmp_path):
    width = 2**22
    X, y = hashed(60, 12, width)

    def use():
        post = fa.fit(fa.Softmax(X, y))
        post = fa.fit(fa.Softmax(X, y, prior=post.forget(0.9).without_rows()))
        post.save(tmp_path / "post.npz")
        return pickle.loads(pickle.dumps(fa.load(tmp_path / "post.npz"))).predict(X)

    use()
    assert peak_bytes(use)[1] < 6 * width
    assert (tmp_path / "post.npz").stat().st_size < 30_000


@pytest.mark.filterwarnings("ignore:.*This update may be off")
@pytest.mark.parametrize("kind", [BayesianLogisticRegression, BayesianLinearRegression])
def test_an_estimator_has_no_array_of_all_the_columns_until_it_is_read(kind):
    X, y = hashed(60, 12, 2**18)
    estimator = kind().fit(X[:30], y[:30])
    assert len(pickle.dumps(estimator)) < 100_000
    for _ in range(2):
        slopes = np.atleast_2d(estimator.coef_)
        contrast = slopes[-1] - slopes[0] if len(slopes) > 1 else slopes[0]
        assert_allclose(contrast, estimator.posterior_.mean[-X.shape[1] :], atol=1e-12)
        estimator.partial_fit(X[30:], y[30:])


@pytest.mark.parametrize(("n", "d"), [(250, 16), (200, 60)])
def test_a_prior_that_pilots_adjust_is_adjusted_once(n, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = 2 * X[:, 0] > rng.logistic(size=n)
    model = fa.Logistic(sparse.hstack([sparse.csr_array(X), sparse.csr_array((n, 99))]).tocsr(), y)
    post = fa.laplace(model)
    assert abs(model.loss_gradient(post.mean) * post.sd).max() < 0.01
