"""Batches for which no Gaussian can stand: a posterior keeps their rows until one can."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

import fastapprox as fa
from fastapprox.glm.updating import chain
from tests.oracles import assert_close, simulate


def in_order(family, n=2000, d=2):
    X, y = simulate(family, n, d)
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def chained(method, build, X, y, size, post=None, **options):
    for first in range(0, len(y), size):
        rows = slice(first, first + size)
        post = method(build(X[rows], y[rows], prior=post, **options))
    return post


def without_rows(model):
    return fa.fit(model).without_rows()


def kept(post):
    pending = post._record.pending
    return 0 if pending is None else len(pending.y)


def reloaded(post, folder):
    post.save(folder / "post.npz", keep_rows=True)
    return fa.load(folder / "post.npz")


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("Logistic", fa.laplace),
        ("Logistic", fa.vi),
        ("Probit", fa.ep),
        ("Softmax", fa.laplace),
        ("Poisson", fa.laplace),
    ],
)
def test_batches_sorted_by_response_end_at_the_one_fit(family, method, storage):
    X, y = in_order(family, 1000)
    build = getattr(fa, family)
    options = {} if family == "Poisson" else {"classes": np.unique(y)}
    post = chained(method, build, storage(X), y, 100, **options)
    assert_close(post, method(build(X, y)), 0.01, None)
    assert post.n_obs == 100


@pytest.mark.parametrize("covariance", ["diagonal", "implicit"])
def test_every_form_keeps_its_rows(covariance):
    X, y = in_order("Logistic", 400)

    def method(model):
        return fa.laplace(model, covariance=covariance)

    post = chained(method, fa.Logistic, X, y, 100, classes=[0, 1])
    assert_close(post, method(fa.Logistic(X, y)), 0.01, None)


def test_sorted_rows_may_come_one_at_a_time():
    X, y = in_order("Logistic", 120, 1)
    post = fa.laplace(fa.Logistic(X[:5], y[:5], classes=[0, 1]))
    post = chained(fa.laplace, fa.Logistic, X[5:], y[5:], 1, post)
    assert_close(post, fa.laplace(fa.Logistic(X, y)), 0.01, None)


def test_the_evidences_sum_to_that_of_all_rows():
    X, y = in_order("Logistic", 400)
    post, total = None, 0.0
    for rows in np.split(np.arange(400), 4):
        post = fa.ep(fa.Logistic(X[rows], y[rows], prior=post, classes=[0, 1]))
        total += post.log_evidence
    assert total == pytest.approx(fa.ep(fa.Logistic(X, y)).log_evidence, abs=0.01)


def test_all_zero_counts_keep_their_weights_and_offsets():
    rng = np.random.default_rng(0)
    X, offset, weights = rng.normal(size=(300, 1)), rng.normal(size=300), rng.integers(3, size=300)
    y = rng.negative_binomial(2, 0.5, 300) * (np.arange(300) >= 100)
    weights[100:200] = 1
    post = None
    for rows in np.split(np.arange(300), 3):
        given = None if rows[0] == 100 else weights[rows]
        model = fa.NegativeBinomial(
            X[rows], y[rows], offset=offset[rows], weights=given, prior=post
        )
        post = fa.laplace(model)
    whole = fa.laplace(fa.NegativeBinomial(X, y, offset=offset, weights=weights))
    assert_close(post, whole, 0.02, None)
    assert_allclose(post.hyper.mean, whole.hyper.mean, rtol=0.02)


@pytest.mark.filterwarnings("ignore:X has constant columns")
def test_a_linear_chain_keeps_its_first_rows_until_it_knows_the_noise():
    X, _ = simulate("Poisson", 100, 2)
    y = 50 + X[:, 0] + np.random.default_rng(1).normal(size=100)
    post = chained(fa.laplace, fa.Linear, X[:4], y[:4], 2)
    assert kept(post) == 4
    post = fa.laplace(fa.Linear(X[4:], y[4:], prior=post))
    assert kept(post) == 0
    assert_close(post, fa.laplace(fa.Linear(X, y)), 0.01, None)


@pytest.mark.usefixtures("as_many_rows")
def test_separated_rows_are_kept_until_the_classes_overlap():
    X, y = simulate("Logistic", 600, 1)
    y[:40] = X[:40, 0] > 0
    post = fa.laplace(fa.Logistic(X[:40], y[:40]))
    assert kept(post) == 40 and "keeps 40 training rows" in str(post)
    post = fa.laplace(fa.Logistic(X[40:], y[40:], prior=post))
    assert kept(post) == 0
    assert_close(post, fa.laplace(fa.Logistic(X, y)), 0.01, None)


@pytest.mark.parametrize(
    "family", ["Logistic", "Probit", "Poisson", "Softmax", "Ordinal", "Linear"]
)
@pytest.mark.usefixtures("as_many_rows")
def test_an_ordinary_chain_keeps_no_rows(family):
    # The order within one batch is no reason, if it has every class.
    X, y = in_order("Softmax" if family in ("Ordinal", "Linear") else family, 300)
    if family == "Poisson":
        X, y = simulate(family, 300, 2)
    post = fa.laplace(getattr(fa, family)(X, y))
    assert kept(post) == 0
    for row in np.random.default_rng(0).integers(300, size=30):
        post = fa.laplace(getattr(fa, family)(X[[row]], y[[row]], prior=post))
        assert kept(post) == 0


@pytest.mark.usefixtures("as_many_rows")
def test_a_rare_level_without_events_is_no_reason_to_keep_rows():
    X, y = simulate("Logistic", 2000, 2)
    rare = (y == 0) & (np.arange(2000) < 40)
    assert kept(fa.laplace(fa.Logistic(np.c_[X, rare], y))) == 0


@pytest.mark.filterwarnings("ignore:These rows contradict")
def test_sorted_batches_may_follow_an_ordinary_one():
    X, y = simulate("Logistic", 2200, 2)
    order = np.r_[:200, 200 + np.argsort(y[200:], kind="stable")]
    post = chained(fa.laplace, fa.Logistic, X[order], y[order], 200)
    assert_close(post, fa.laplace(fa.Logistic(X, y)), 0.1, None)


@pytest.mark.filterwarnings("ignore:X has constant", "error:These rows contradict")
@pytest.mark.parametrize("family", ["Logistic", "Probit", "Poisson", "Softmax", "Ordinal"])
def test_a_chain_of_few_rows_is_one_fit_and_no_pickle_has_them(family):
    X, y = simulate("Softmax" if family == "Ordinal" else family, 1200, 2)
    X = X * [1e-3, 1]
    X[:400, 0] = 0  # so that its slope moves by hundreds of sds, with no contradiction
    build = getattr(fa, family)
    post = chained(fa.laplace, build, X, y, 400)
    assert_close(post, fa.laplace(build(X, y)), 0.002, None)
    assert X[-1].tobytes() not in pickle.dumps(post)


def visits(n=240):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "t": 3})
    data["g"] = rng.integers(30, size=n)
    data["y"] = rng.binomial(3, expit(data.x + rng.normal(size=30)[data.g] - 1))
    return data.sort_values("y", kind="stable")


@pytest.mark.parametrize(
    "priors",
    [
        {"group_prior": fa.GroupPrior(0.3), "intercept_prior": fa.Normal(1, 2)},
        {"prior": {("x",): fa.LearnedNormal(), "z": fa.Normal(1, 0.1)}},
        {"prior": fa.Normal(pd.Series({"z": 1.0, "x": -1.0}), 0.2)},
    ],
)
def test_saved_rows_keep_their_priors_and_take_new_levels(priors, tmp_path):
    data, formula = visits(), "y ~ x + z + (1 | g)"
    post = fa.laplace(fa.Logistic.from_formula(formula, data[:20], trials="t", **priors))
    for prior in (reloaded(post, tmp_path), pickle.loads(pickle.dumps(post))):
        later = fa.laplace(fa.Logistic.from_formula(formula, data[20:], trials="t", prior=prior))
        whole = fa.laplace(fa.Logistic.from_formula(formula, data, trials="t", **priors))
        assert_close(later.marginal(whole.names), whole, 0.02, None)
        assert_allclose(later.hyper.mean, whole.hyper.mean, rtol=0.02)


def test_forgetting_weighs_down_the_kept_rows(tmp_path):
    X, y = in_order("Logistic", 400)
    post, weights = None, np.repeat(0.5 ** np.arange(3, -1, -1), 100)
    for rows in np.split(np.arange(400), 4):
        prior = post and reloaded(post.forget(0.5), tmp_path)
        post = fa.laplace(fa.Logistic(X[rows], y[rows], prior=prior, classes=[0, 1]))
    assert_close(post, fa.laplace(fa.Logistic(X, y, weights=weights)), 0.01, None)
    assert np.isfinite(post.log_evidence)
    assert kept(post.forget(0)) == 0


def test_rows_that_are_all_but_forgotten_go():
    post = fa.laplace(fa.Poisson(np.empty((2, 0)), [0, 0]))
    for _ in range(30):
        post = fa.laplace(fa.Poisson(np.empty((2, 0)), [0, 0], prior=post.forget(0.5)))
    assert kept(post) == 28  # 0.5 ** 14 is under 1e-4


def test_the_kept_rows_are_a_copy_and_can_be_dropped(tmp_path):
    X, y = in_order("Logistic", 400)
    first = X[:100].copy()
    post = fa.laplace(fa.Logistic(first, y[:100], classes=[0, 1]))
    first[:] = 0
    assert_close(
        fa.laplace(fa.Logistic(X[100:], y[100:], prior=post)),
        fa.laplace(fa.Logistic(X, y)),
        0.01,
        None,
    )
    for result, holds in ((post, True), (post.without_rows(), False)):
        result.save(tmp_path / "post.npz", keep_rows=True)
        assert (X[0].tobytes() in (tmp_path / "post.npz").read_bytes()) == holds
        assert (X[0].tobytes() in pickle.dumps(result)) == holds
        assert_allclose(result.predict(X), post.predict(X))


@pytest.mark.parametrize("family", ["Logistic", "Softmax"])
def test_a_file_has_no_rows_unless_asked_and_the_chain_is_then_refused(family, tmp_path):
    X, y = in_order(family)
    build = getattr(fa, family)
    path = tmp_path / "post.npz"
    post = None
    with pytest.raises(ValueError, match="keep_rows=True"):
        for rows in np.split(np.arange(len(y)), 10):
            fa.fit(build(X[rows], y[rows], prior=post, classes=np.unique(y))).save(path)
            assert not any(row.tobytes() in path.read_bytes() for row in X[: rows[-1] : 50])
            post = fa.load(path)


def test_separated_rows_that_were_not_saved_still_take_an_ordinary_update(tmp_path):
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = X[:, 0] > 0
    first = fa.ep(fa.Logistic(X[:200], y[:200]))
    assert kept(first) == 200
    first.save(tmp_path / "post.npz")
    later = fa.ep(fa.Logistic(X[200:], y[200:], prior=fa.load(tmp_path / "post.npz")))
    assert_close(later, fa.ep(fa.Logistic(X, y)), 0.5, None)


def test_separated_rows_that_were_not_saved_are_missed_by_a_batch_that_overturns_them(tmp_path):
    x = np.array([0.0, 1.0])
    fa.fit(fa.Logistic(x, [0, 1], weights=[300, 200])).save(tmp_path / "post.npz")
    later = fa.Logistic(x, [1, 0], weights=[100, 150], prior=fa.load(tmp_path / "post.npz"))
    with pytest.raises(ValueError, match="keep_rows=True"):
        fa.fit(later)


@pytest.mark.parametrize("method", [fa.laplace, fa.vi, fa.ep])
@pytest.mark.parametrize("family", [fa.Logistic, fa.Probit])
def test_a_table_of_counts_may_come_in_halves_that_are_each_separated(family, method):
    x = np.array([0.0, 1, 0, 1])
    y = np.array([0, 1, 1, 0])
    counts = np.array([300, 200, 100, 150])
    first = method(family(x[:2], y[:2], weights=counts[:2]))
    post = method(family(x[2:], y[2:], weights=counts[2:], prior=first))
    assert_close(post, method(family(x, y, weights=counts)), 0.01, None)


def test_rows_kept_for_the_scale_alone_are_not_missed(tmp_path):
    X, y = simulate("Logistic", 1100, 80)
    first = fa.fit(fa.Logistic(X[:100], y[:100]))
    assert kept(first) == 100
    first.save(tmp_path / "post.npz")
    assert X[0].tobytes() not in (tmp_path / "post.npz").read_bytes()
    assert fa.fit(fa.Logistic(X[100:], y[100:], prior=fa.load(tmp_path / "post.npz"))).converged


def test_a_wide_chain_that_cannot_keep_its_rows_predicts_as_one_fit_does(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 150))
    y = X @ rng.normal(0, 0.15, 150) > rng.logistic(size=3000)
    monkeypatch.setattr(chain, "MOST_VALUES", 20_000)
    post = chained(fa.fit, fa.Logistic, X[:1000], y[:1000], 100)
    assert kept(post) == 0
    whole = fa.fit(fa.Logistic(X[:1000], y[:1000]))
    loss, least = (-each.log_predictive(X[1000:], y[1000:]).mean() for each in (post, whole))
    assert loss < 1.03 * least


def test_a_fitted_estimator_has_no_rows():
    from fastapprox.sklearn import BayesianLogisticRegression

    X = np.random.default_rng(0).normal(size=(100, 2))
    y = X[:, 0] > 0
    assert X[0].tobytes() not in pickle.dumps(BayesianLogisticRegression().fit(X, y))
    assert X[0].tobytes() in pickle.dumps(BayesianLogisticRegression().partial_fit(X, y, [0, 1]))


def test_past_the_bound_a_batch_that_needs_the_rows_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(chain, "MOST_VALUES", 500)
    X, y = in_order("Logistic", 1000)
    post = chained(fa.laplace, fa.Logistic, X[:200], y[:200], 100, classes=[0, 1])
    assert len(pickle.dumps(post)) < 4000
    with pytest.raises(ValueError, match=r"without some class.*Shuffle"):
        fa.laplace(fa.Logistic(X[-100:], y[-100:], prior=reloaded(post, tmp_path)))


def test_loo_is_of_the_rows_that_were_passed():
    X, y = in_order("Logistic", 200)
    first = fa.laplace(fa.Logistic(X[:50], y[:50], classes=[0, 1]))
    model, whole = fa.Logistic(X[50:], y[50:], prior=first), fa.Logistic(X, y)
    found, expected = (fa.loo(each, fa.ep(each)) for each in (model, whole))
    assert_allclose(found.pointwise, expected.pointwise[50:], atol=1e-3)
    assert found.elpd == pytest.approx(found.pointwise.sum())


def test_dask_batches_are_kept_too():
    da = pytest.importorskip("dask.array")
    X, y = in_order("Logistic", 200)
    post = fa.laplace(fa.Logistic(da.from_array(X[:60], (30, 2)), y[:60], classes=[0, 1]))
    later = fa.Logistic(da.from_array(X[60:], (70, 2)), y[60:], prior=post, weights=1.0)
    assert_close(fa.laplace(later), fa.laplace(fa.Logistic(X, y)), 0.01, None)


def test_an_ordinal_chain_starts_with_every_class_listed():
    X, y = in_order("Softmax", 400)
    first = fa.fit(fa.Ordinal(X[:50], y[:50], classes=np.unique(y)))
    post = chained(fa.fit, fa.Ordinal, X[50:], y[50:], 50, first)
    assert_close(post, fa.fit(fa.Ordinal(X, y)), 0.01, None)
    with pytest.raises(ValueError, match="all its labels in classes="):
        fa.Ordinal(X, y, prior=fa.laplace(fa.Ordinal(X[y < y.max()], y[y < y.max()])))
    firsts = np.unique(y, return_index=True)[1]
    order = np.r_[firsts, np.delete(np.arange(400), firsts)]
    post = chained(fa.laplace, fa.Ordinal, X[order], y[order], 100)
    assert_close(post, fa.laplace(fa.Ordinal(X, y)), 0.01, None)


def test_partial_fit_learns_iris_in_its_stored_order():
    X, y = pytest.importorskip("sklearn.datasets").load_iris(return_X_y=True)
    from fastapprox.sklearn import BayesianLogisticRegression

    online = BayesianLogisticRegression("laplace")
    for rows in np.split(np.arange(150), 15):
        online.partial_fit(X[rows], y[rows], classes=[0, 1, 2])
    whole = BayesianLogisticRegression("laplace").fit(X, y)
    assert online.score(X, y) > 0.95
    assert_allclose(online.predict_proba(X), whole.predict_proba(X), atol=0.01)


@pytest.mark.parametrize("name", ["BayesianLinearRegression", "BayesianPoissonRegression"])
def test_the_regressors_learn_from_sorted_counts(name):
    estimator = getattr(pytest.importorskip("fastapprox.sklearn"), name)
    X, y = in_order("Poisson", 500)
    online = estimator()
    for rows in np.split(np.arange(500), 10):
        online.partial_fit(X[rows], y[rows])
    assert_allclose(online.predict(X), estimator().fit(X, y).predict(X), atol=0.01)


@pytest.mark.filterwarnings("ignore:(This update|These rows|The posterior of)")
@pytest.mark.parametrize("family", ["Logistic", "Probit"])
def test_small_sorted_batches_without_rows_are_refused_too(family):
    X, y = in_order(family, 400)
    with pytest.raises(ValueError, match="keep_rows=True"):
        chained(without_rows, getattr(fa, family), X, y, 30, classes=[0, 1])


@pytest.mark.filterwarnings("ignore:(This update|These rows|The posterior of)")
@pytest.mark.parametrize("build", [fa.Ordinal, fa.Softmax])
def test_a_rare_class_that_comes_late_does_not_stop_a_chain(build):
    X, y = simulate("Logistic", 800, 2)
    y = y.astype(int)
    y[700] = 2
    post = chained(without_rows, build, X, y, 200, classes=[0, 1, 2])
    whole = fa.fit(build(X, y))
    new = X[:50]
    assert_allclose(post.predict(new), whole.predict(new), atol=0.02)


@pytest.mark.filterwarnings("ignore:(This update|These rows|The posterior of)")
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array, dask.array.from_array])
@pytest.mark.parametrize("family", ["Logistic", "Softmax", "Ordinal"])
def test_overturning_is_seen_in_any_family_and_storage(family, storage):
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = np.concatenate([np.zeros(200, int), np.arange(200) % 2])
    build = getattr(fa, family)
    first = without_rows(build(X[:200], y[:200], classes=[0, 1]))
    with pytest.raises(ValueError, match="keep_rows=True"):
        fa.fit(build(storage(X[200:]), y[200:], prior=first))


@pytest.mark.filterwarnings("ignore:(These rows|The posterior of)")
def test_counts_that_follow_only_zeros_need_no_refusal():
    X = np.random.default_rng(0).normal(size=(400, 2))
    y = np.concatenate([np.zeros(200), np.arange(200) % 2])
    first = without_rows(fa.Poisson(X[:200], y[:200]))
    post = fa.fit(fa.Poisson(X[200:], y[200:], prior=first))
    assert_close(post, fa.fit(fa.Poisson(X, y)), 0.25, None)


@pytest.mark.filterwarnings("ignore:(This update|These rows|The posterior of)")
def test_two_first_events_of_large_weight_are_not_refused():
    X = np.random.default_rng(0).normal(size=(400, 1))
    y = np.arange(400) >= 398
    first = without_rows(fa.Logistic(X[:360], y[:360], weights=5, classes=[False, True]))
    post = fa.fit(fa.Logistic(X[360:], y[360:], weights=5, prior=first))
    whole = fa.fit(fa.Logistic(X, y, weights=5))
    assert post.predict(X).mean() == pytest.approx(whole.predict(X).mean(), rel=0.5)
