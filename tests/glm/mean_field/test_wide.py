"""`fit` on sparse, wide data: means from a mean field, and sds from the precision at its sites."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.gaussian import deferred
from fastapprox.gaussian.block_jacobi import with_blocks
from fastapprox.gaussian.implicit import estimate
from fastapprox.glm.fitting.inflation import Inflation
from fastapprox.glm.mean_field import costs
from fastapprox.glm.updating import chain

pytestmark = pytest.mark.usefixtures("impatient")

WIDTH = 2**16
WORDS = np.sort(np.random.default_rng(0).choice(WIDTH, 120, replace=False))


def simulate(classes, n=500, seed=0):
    """Common and rare words in hashed columns. The first two words always come together."""
    rng = np.random.default_rng(seed)
    counts = 1.0 * (rng.random((n, 120)) < 0.5 / np.arange(1, 121) ** 0.7)
    counts[:, 1] = counts[:, 0]
    scores = counts @ np.random.default_rng(1).normal(0, 0.6, (120, classes))
    rows, words = counts.nonzero()
    X = sparse.csr_array((counts[rows, words], (rows, WORDS[words])), shape=(n, WIDTH))
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


def used(post):
    """The positions of the intercepts and the words."""
    firsts = np.arange(0, post.dim, WIDTH + 1)[:, None]
    return (firsts + np.append(0, WORDS + 1)).ravel()


def exactly(X, y, prior, method=fa.vi):
    """The full form on the words alone, under a fit's prior."""
    narrow = fa.Normal(0, prior.sd[WORDS])
    return method(fa.Softmax(X[:, WORDS].toarray(), y, prior=narrow), covariance="full")


@pytest.mark.parametrize("classes", [2, 4])
def test_it_is_near_full_vi(classes):
    X, y = simulate(classes)
    post = fa.fit(fa.Softmax(X, y))
    exact = exactly(X, y, post.prior)
    assert (post.method, post.covariance, post.hyper.names) == ("vi", "implicit", ["sd(slopes)"])
    assert np.abs((post.mean[used(post)] - exact.mean) / exact.sd).max() < 0.2
    assert np.quantile(np.abs(post.sd[used(post)] / exact.sd - 1), 0.95) < 0.2
    # A mean field would put the twin words' sds at a fraction of this.
    assert post.marginal(WORDS[:2] + 1).cov == pytest.approx(exact.cov[1:3, 1:3], rel=0.05)
    new = simulate(classes, 50, seed=2)[0]
    assert post.predict(new) == pytest.approx(exact.predict(new[:, WORDS]), abs=0.03)


def test_the_commonest_columns_sds_are_not_too_small():
    """The dummies of a factor cancel, along directions that a solve finds last."""
    rng = np.random.default_rng(0)
    n = 4000
    levels = rng.integers([3, 30, 2000, 2000], size=(n, 4))
    columns = np.column_stack([levels, 30 * levels[:, 0] + levels[:, 1]])
    columns += np.array([0, 3, 33, 2033, 4033])
    X = sparse.csr_array((np.ones(columns.size), (np.arange(n).repeat(5), columns.ravel())))
    post = fa.fit(fa.Linear(X, X @ rng.normal(size=X.shape[1]) + rng.normal(size=n)))
    common = np.arange(34)
    assert post.covariance == "implicit"
    # Sixteen draws leave each a standard error of up to 18%.
    assert (post.sd[common] / post.marginal(common).sd).min() > 0.5


@pytest.mark.parametrize(("classes", "intercept"), [(2, True), (5, True), (3, False)])
def test_blocks_shorten_the_solves_and_steady_the_estimates(classes, intercept):
    X, y = simulate(classes)
    model = fa.Softmax(X[:, WORDS], y, prior=fa.Normal(0, 1), intercept=intercept)
    plain = fa.laplace(model, covariance="implicit")._form.operator
    blocks = with_blocks(plain, 30 * (classes - 1))
    precision = plain.times(np.eye(plain.prior.dim))
    variances = np.linalg.inv(precision).diagonal()
    rough = estimate(plain, 0, 64)
    steady = estimate(blocks, 0, 64)
    assert steady.variances == pytest.approx(variances, rel=0.15)
    assert np.mean(steady.variances / variances) == pytest.approx(1, abs=0.005)
    assert np.std(steady.variances / variances) < np.std(rough.variances / variances)
    log_det = np.linalg.slogdet(precision)[1]
    assert steady.log_det == pytest.approx(log_det, abs=3 * steady.log_det_se)
    noise = plain.noise(np.random.default_rng(0), 8)
    assert len(blocks.solve(noise, 0.01).steps) < len(plain.solve(noise, 0.01).steps)


def test_solves_are_short_where_few_rows_are_fitted_exactly():
    """Scaled by the diagonal, the directions that no row informs take hundreds of steps."""
    rng = np.random.default_rng(0)
    X = sparse.random_array((30, 1500), density=0.05, rng=rng, format="csr")
    model = fa.Linear(X, rng.normal(size=30), noise_sd=0.01, prior=fa.Normal(0, 1))
    post = fa.laplace(model, covariance="implicit")
    exact = fa.laplace(model, covariance="full")
    assert abs(post.log_evidence - exact.log_evidence) < 4 * post.log_evidence_se
    operator = post._form.operator
    assert operator.solve(operator.noise(rng, 8), absolute=0.01, most=100).solved


def test_few_coefficients_are_factored_once_an_sd_is_read(monkeypatch):
    X, y = simulate(3)
    drawn = fa.fit(fa.Softmax(X, y))
    solved = drawn.marginal(used(drawn)[::20])
    monkeypatch.setattr(deferred, "_MOST_FACTORED", 1000)
    monkeypatch.setattr(deferred, "estimate", lambda *_: pytest.fail("It took draws."))
    post = fa.fit(fa.Softmax(X, y))
    assert post.sd[used(post)[::20]] == pytest.approx(solved.sd, rel=1e-4)
    assert post.marginal(used(post)[::20]).cov == pytest.approx(solved.cov, abs=1e-4)
    assert not post.sd_se.any()
    assert np.array_equal(post.predict(X), drawn.predict(X))


def test_words_that_come_together_do_not_narrow_the_learned_prior():
    rng = np.random.default_rng(0)
    X = np.repeat(1.0 * (rng.random((400, 100)) < 0.1), 3, axis=1)
    y = X @ rng.normal(0, 0.4, 300) + rng.logistic(size=400) > 0
    learned = fa.fit(fa.Logistic(sparse.csr_array(X), y, prior=fa.LearnedNormal()))
    exact = fa.vi(fa.Logistic(X, y, prior=fa.LearnedNormal()), covariance="full")
    assert learned.hyper.mean == pytest.approx(exact.hyper.mean, rel=0.1)


def test_laplace_keeps_its_mode_and_its_evidence():
    X, y = simulate(2)
    post = fa.laplace(fa.Logistic(X, y))
    exact = exactly(X, y, post.prior, fa.laplace)
    assert np.abs((post.mean[used(post)] - exact.mean) / exact.sd).max() < 0.002
    assert post.log_evidence == pytest.approx(exact.log_evidence, abs=4 * post.log_evidence_se)


def test_counts_with_an_offset_are_near_full_vi():
    X, _ = simulate(2)
    rng = np.random.default_rng(0)
    offset = rng.normal(3, 1, 500)
    y = rng.poisson(np.exp(offset + X @ rng.normal(0, 0.3, WIDTH)))
    post = fa.fit(fa.Poisson(X, y, offset=offset))
    prior = fa.Normal(0, post.prior.sd[WORDS])
    exact = fa.vi(fa.Poisson(X[:, WORDS], y, offset=offset, prior=prior), covariance="full")
    assert np.abs((post.mean[used(post)] - exact.mean) / exact.sd).max() < 0.2
    assert post.prior.sd[WORDS] == pytest.approx(0.3, rel=0.2)


def test_an_unseen_word_has_the_prior_of_the_others():
    X, y = simulate(3)
    post = fa.fit(fa.Softmax(X, y))
    unseen = int(np.setdiff1d(np.arange(200), WORDS)[-1])
    sd = post.prior.sd[WORDS[50]]
    assert (post.mean[unseen + 1], post.sd[unseen + 1]) == pytest.approx((0, sd))
    assert post.sample(2, seed=0)[0, unseen + 1 : WIDTH].std() == pytest.approx(sd, rel=0.02)
    row = X[:1].toarray()
    before = post.linear_predictor(row)[1] ** 2
    row[0, unseen] = 3
    for new in (row, sparse.csr_array(row)):
        assert post.linear_predictor(new)[1] ** 2 - before == pytest.approx(9 * sd**2)


def test_empty_columns_take_no_space_in_a_file(tmp_path):
    X, y = simulate(2)
    post = fa.fit(fa.Logistic(X, y))
    post.save(tmp_path / "post.npz")
    assert (tmp_path / "post.npz").stat().st_size < 8 * WIDTH / 2
    loaded = fa.load(tmp_path / "post.npz")
    assert np.array_equal(loaded.predict(X), post.predict(X))
    assert np.array_equal(loaded.sd, post.sd)
    assert np.array_equal(loaded.prior.sd, post.prior.sd)


@pytest.mark.parametrize("classes", [2, 3])
def test_updates_bring_new_words_and_can_be_forgotten_and_saved(classes, tmp_path):
    X, y = simulate(classes)
    early = X[:, WORDS[-10:]].sum(1) == 0
    first = fa.fit(fa.Softmax(X[early], y[early])).without_rows()
    post = fa.fit(fa.Softmax(X[~early], y[~early], prior=first))
    exact = exactly(X, y, first.prior)
    assert np.abs((post.mean[used(post)] - exact.mean) / exact.sd).max() < 0.3
    assert post.predict(X) == pytest.approx(exact.predict(X[:, WORDS]), abs=0.04)
    post.forget(0.5).save(tmp_path / "post.npz")
    halved = fa.load(tmp_path / "post.npz")
    prior = fa.Normal(0, first.prior.sd[WORDS])
    model = fa.Softmax(X[:, WORDS], y, prior=prior, weights=np.full(500, 0.5))
    exact = fa.vi(model, covariance="full")
    assert np.abs((halved.mean[used(post)] - exact.mean) / exact.sd).max() < 0.3


def updated(X, y, batches, post=None):
    for rows in np.array_split(np.arange(len(y)), batches):
        post = fa.fit(fa.Softmax(X[rows], y[rows], prior=post, classes=range(3)))
    return post


@pytest.mark.parametrize("dense", [False, True])
def test_updates_go_on_learning_the_scale(dense, tmp_path):
    X, y = simulate(3)
    X = X[:, WORDS].toarray() if dense else X
    whole = updated(X, y, 1)
    first = updated(X[:60], y[:60], 1)
    assert first.hyper.mean != pytest.approx(whole.hyper.mean, rel=0.02)
    first.save(tmp_path / "first.npz", keep_rows=True)
    post = updated(X[60:], y[60:], 2, fa.load(tmp_path / "first.npz"))
    assert post.hyper.mean == pytest.approx(whole.hyper.mean, rel=0.01)
    assert post.predict(X) == pytest.approx(whole.predict(X), abs=0.005)


def test_too_many_rows_hold_the_scale_and_draw_nothing(monkeypatch):
    X, y = simulate(3)
    monkeypatch.setattr(chain, "MOST_VALUES", X[:150].nnz + 150)
    monkeypatch.setattr(deferred, "estimate", lambda *_: pytest.fail("An update took draws."))
    early = updated(X[:200], y[:200], 2)
    assert early._record.pending is None
    post = fa.fit(fa.Softmax(X[200:], y[200:], prior=early))
    assert post.hyper.mean == early.hyper.mean
    held = fa.Normal(0, early.prior.sd)
    whole = fa.fit(fa.Softmax(X, y, prior=held))
    assert post.predict(X) == pytest.approx(whole.predict(X), abs=0.08)


def test_batches_keep_their_own_noise_sds():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 150))
    y = rng.normal(size=60)
    noise = np.append(np.full(30, 0.5), rng.uniform(1, 2, 30))
    first = fa.fit(fa.Linear(X[:30], y[:30], noise_sd=0.5))
    post = fa.fit(fa.Linear(X[30:], y[30:], noise_sd=noise[30:], prior=first))
    design = np.column_stack([np.ones(30), X[30:]]) / noise[30:, None]
    precision = np.linalg.inv(first.cov) + design.T @ design
    assert post.sd == pytest.approx(np.sqrt(np.linalg.inv(precision).diagonal()), rel=1e-4)


def test_a_file_holds_counted_rows_once_and_in_few_bytes(tmp_path):
    X, y = simulate(2, n=700)
    X = sparse.hstack([X[:, WORDS]] * 8 + [X], format="csr")
    post = fa.fit(fa.Logistic(X, y))
    post.save(tmp_path / "post.npz", keep_rows=True)
    with np.load(tmp_path / "post.npz") as file:
        entries = [file[name] for name in file if len(file[name]) == X.nnz]
    assert sum(each.nbytes for each in entries) <= 2 * X.nnz
    loaded = fa.load(tmp_path / "post.npz")
    assert (loaded._record.pending.X.matrix() != X).nnz == 0
    assert np.array_equal(loaded.marginal([1, 2]).cov, post.marginal([1, 2]).cov)


def test_a_file_of_version_3_keeps_its_meaning():
    post = fa.load(Path(__file__).parents[2] / "saving" / "version3" / "hashed.npz")
    assert post.marginal([1, 3]).sd == pytest.approx([0.79836316, 1])
    expected = [[[-0.44783872, -1.86486711]], [[1.46972823, 1.5812978]]]
    row = np.eye(1, 2**14 + 2, 1)
    assert np.array(post.linear_predictor(row)) == pytest.approx(np.array(expected))


def test_ordered_classes_are_near_ep(monkeypatch):
    X = simulate(2, n=1000)[0]
    rng = np.random.default_rng(0)
    y = np.digitize(X @ rng.normal(0, 0.6, WIDTH) + rng.logistic(size=1000), np.arange(-3, 4))
    post = fa.fit(fa.Ordinal(X, y))
    assert (post.method, post.covariance) == ("ep", "implicit")
    monkeypatch.setattr(costs, "is_slow", lambda *_: False)
    monkeypatch.setattr(Inflation, "of", lambda _: None)  # as under the implicit form
    exact = fa.ep(fa.Ordinal(X[:, WORDS].toarray(), y))
    kept = np.append(np.arange(7), WORDS + 7)
    assert post.prior.sd[WORDS] == pytest.approx(exact.prior.sd, rel=0.05)
    assert np.abs((post.mean[kept] - exact.mean) / exact.sd).max() < 0.2
    assert post.sd[:7] == pytest.approx(exact.sd[:7], rel=0.05)
    assert post.predict(X[:50]) == pytest.approx(exact.predict(X[:50, WORDS].toarray()), abs=0.02)


def test_sparse_dask_rows_end_in_the_implicit_form():
    X, y = simulate(3)
    local = fa.fit(fa.Softmax(X, y))
    lazy = fa.fit(fa.Softmax(da.from_array(sparse.csr_matrix(X), (250, WIDTH), asarray=False), y))
    assert lazy.covariance == "implicit"
    assert lazy.mean == pytest.approx(local.mean, abs=1e-4)
    assert lazy.sd == pytest.approx(local.sd, rel=1e-3)


def test_dask_learns_the_same_scale(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(costs, "is_slow", lambda *_: True)
    X, y = simulate(2)
    X = sparse.csr_matrix(X[:, WORDS])
    local = fa.fit(fa.Logistic(X, y))
    lazy = fa.fit(fa.Logistic(da.from_array(X, (250, 120), asarray=False), y))
    assert (lazy.covariance, local.covariance) == ("full", "full")
    assert lazy.hyper.mean == pytest.approx(local.hyper.mean, rel=1e-4)
    assert lazy.sd == pytest.approx(local.sd, rel=1e-3)
