import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import fastapprox as fa
from fastapprox.sklearn import (
    BayesianLinearRegression,
    BayesianLogisticRegression,
    BayesianPoissonRegression,
)


def simulate(classes, n=600):
    rng = np.random.default_rng(classes)
    X = rng.normal(size=(n, 3)) * (rng.random((n, 3)) < 0.7)
    scores = X @ rng.normal(0, 0.7, (3, classes)) + np.arange(classes) / 2
    return X, np.array(list("abcd"))[(scores + rng.gumbel(size=scores.shape)).argmax(axis=1)]


# The checks' data have constant columns, which rightly draw a warning.
@pytest.mark.filterwarnings("ignore:.*constant:UserWarning")
@parametrize_with_checks(
    [
        *(BayesianLogisticRegression(method) for method in ("auto", "vi", "laplace", "ep")),
        BayesianLinearRegression(),
        BayesianPoissonRegression(),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_prior_with_columns_in_another_order_is_refused():
    X, y = load_iris(return_X_y=True, as_frame=True)
    prior = fa.laplace(fa.Logistic(X, y == 1))
    estimator = BayesianLogisticRegression(prior=prior, random_state=np.random.default_rng(0))
    assert (estimator.fit(X, y == 1).posterior_.sd < prior.sd).all()
    with pytest.raises(ValueError, match="in that order"):
        estimator.fit(X[X.columns[::-1]], y == 1)


def test_merged_rows_still_count():
    X, y = simulate(2, 50)
    assert (
        BayesianLogisticRegression().fit(np.tile(X, (2, 1)), np.tile(y, 2)).posterior_.n_obs == 100
    )


def test_column_names_reach_the_posterior():
    check_dataframe_column_names_consistency("it", BayesianLogisticRegression("laplace"))
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    fitted = BayesianLogisticRegression().fit(X, y)
    assert list(fitted.posterior_.names[1:]) == list(X)
    assert_allclose(fitted.predict_proba(X)[:, 1], fa.fit(fa.Logistic(X, y)).predict(X), atol=1e-12)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_flat_prior_gives_scikit_learns_coefficients(classes, intercept):
    X, y = simulate(classes)
    ours = BayesianLogisticRegression("laplace", fa.Flat(), intercept, tol=1e-6).fit(X, y)
    theirs = LogisticRegression(C=np.inf, fit_intercept=intercept, tol=1e-10).fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-5)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_sparse_rows_and_weights(classes):
    X, y = simulate(classes, 200)
    counts = np.arange(200) % 4
    repeated = BayesianLogisticRegression().fit(X.repeat(counts, axis=0), y.repeat(counts))
    weighted = BayesianLogisticRegression().fit(sparse.csc_array(X), y, counts)
    assert_allclose(
        weighted.predict_proba(sparse.coo_array(X)), repeated.predict_proba(X), atol=1e-3
    )


@pytest.mark.parametrize("class_weight", ["balanced", {"a": 3.0}])
def test_class_weights_are_sample_weights(class_weight):
    X, y = simulate(3)
    first = BayesianLogisticRegression("laplace", class_weight=class_weight).fit(X, y)
    second = BayesianLogisticRegression("laplace").fit(X, y, compute_sample_weight(class_weight, y))
    assert_allclose(first.posterior_.mean, second.posterior_.mean)
    assert_allclose(first.posterior_.sd, second.posterior_.sd)


@pytest.mark.parametrize(("classes", "method"), [(2, "vi"), (2, "ep"), (3, "laplace")])
def test_batches_add_up_to_one_fit(classes, method):
    X, y = simulate(classes, 4000)
    whole = BayesianLogisticRegression(method).fit(X, y).posterior_
    online = BayesianLogisticRegression(method)
    for rows in np.split(np.arange(4000), 4):
        online.partial_fit(X[rows], y[rows], classes=np.unique(y))
    assert_allclose((online.posterior_.mean - whole.mean) / whole.sd, 0, atol=0.25)
    assert_allclose(online.posterior_.sd, whole.sd, rtol=0.05)


def test_a_batch_may_lack_a_class_but_not_bring_a_new_one():
    X, y = simulate(2)
    online = BayesianLogisticRegression()
    with pytest.raises(ValueError, match="first call"):
        online.partial_fit(X, y)
    online.partial_fit(X[y == "a"], y[y == "a"], classes=["b", "a"])
    assert (online.predict(X) == "a").all()
    with pytest.raises(ValueError, match="not among the classes"):
        online.partial_fit(X[:1], ["z"])
    with pytest.raises(ValueError, match="earlier calls had 'a', 'b'"):
        online.partial_fit(X, y, classes=["a", "z"])
    with pytest.raises(ValueError, match="pass a dict"):
        BayesianLogisticRegression(class_weight="balanced").partial_fit(X, y, ["a", "b"])


def test_fit_forgets_and_a_failed_fit_leaves_nothing_to_predict_with():
    X, y = simulate(2)
    fitted = BayesianLogisticRegression().fit(X, y)
    assert_array_equal(fitted.posterior_.sd, fitted.fit(X, y).posterior_.sd)
    with pytest.raises(ValueError, match="method must be one of"):
        fitted.set_params(method="nuts").fit(X, y)
    with pytest.raises(NotFittedError):
        fitted.predict(X)


def test_log_odds_stay_finite_and_keep_their_digits():
    X, y = simulate(2)
    far = np.r_[X[:5] * 60, X[:5] * 1e6]
    odds = BayesianLogisticRegression().fit(X, y).decision_function(far)
    flipped = BayesianLogisticRegression().fit(X, y == "a").decision_function(far)
    assert np.isfinite(odds).all()
    assert_allclose(odds, -flipped, rtol=1e-3)


def test_a_pipeline_in_a_parallel_search():
    X, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(StandardScaler(), BayesianLogisticRegression("laplace"))
    grid = {"bayesianlogisticregression__prior": [fa.Normal(0, 0.01), fa.Normal(0, 3)]}
    options = {"scoring": "neg_log_loss", "cv": 3, "error_score": "raise"}
    parallel = GridSearchCV(pipeline, grid, n_jobs=2, **options).fit(X, y)
    serial = GridSearchCV(pipeline, grid, **options).fit(X, y)
    assert parallel.best_index_ == 1 and parallel.best_score_ > -0.25
    assert_allclose(parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"])


@pytest.mark.parametrize("order", ["ba", "cab"])
@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_classes_are_sorted_whatever_their_order_in_the_prior(order, call):
    X, y = simulate(len(order))

    def fitted(classes):
        build = fa.Logistic if len(order) == 2 else fa.Softmax
        prior = fa.laplace(build(X[:300], y[:300], classes=classes), tol=1e-6)
        estimator = BayesianLogisticRegression("laplace", prior, tol=1e-6)
        if call == "fit":
            return estimator.fit(X[300:], y[300:])
        return estimator.partial_fit(X[300:450], y[300:450], classes).partial_fit(X[450:], y[450:])

    found, expected = fitted(list(order)), fitted(sorted(order))
    assert found.classes_.tolist() == sorted(order)
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=2e-3)
    assert_allclose(found.coef_, expected.coef_, atol=2e-3)
    assert_allclose(found.intercept_, expected.intercept_, atol=2e-3)
    assert get_scorer("roc_auc" if len(order) == 2 else "roc_auc_ovr")(found, X, y) > 0.6


@pytest.mark.parametrize("classes", [2, 3])
def test_one_thread_means_one_in_building_fitting_and_predicting(classes, monkeypatch):
    (X, y), started, start = simulate(classes, 50_000), [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(self), start(self)))
    estimator = BayesianLogisticRegression("laplace", threads=1)
    estimator.fit(X, y).partial_fit(X, y).predict(X)
    assert not started
    estimator.set_params(threads=2).predict(X)
    assert started


@pytest.mark.parametrize("kind", [BayesianLinearRegression, BayesianPoissonRegression])
def test_a_regressors_sd_is_that_of_simulated_observations(kind):
    X, _ = simulate(2, 60)
    y = np.random.default_rng(0).poisson(np.exp(1 + X[:, 0] / 2))
    fitted = kind().fit(X, y)
    mean, sd = fitted.predict(3 * X[:4], return_std=True)
    draws = fitted.posterior_.simulate(3 * X[:4], 20_000, seed=0)
    assert_allclose(mean, draws.mean(0), atol=0.03 * sd.max())
    assert_allclose(sd, draws.std(0), rtol=0.03, atol=0.01)
    batches = kind().partial_fit(X[:30], y[:30]).partial_fit(X[30:], y[30:])
    assert (abs(batches.coef_ - fitted.coef_) < 0.5 * fitted.posterior_.sd[1:]).all()


def test_rates_with_exposures_as_weights_are_counts_with_an_offset():
    X, _ = simulate(2, 200)
    rng = np.random.default_rng(0)
    exposure = rng.uniform(0.5, 3, 200)
    counts = rng.poisson(exposure * np.exp(X[:, 0] / 2))
    rates = BayesianPoissonRegression(prior=fa.Flat()).fit(X, counts / exposure, exposure)
    post = fa.laplace(fa.Poisson(X, counts, offset=np.log(exposure), prior=fa.Flat()))
    assert_allclose([rates.intercept_, *rates.coef_], post.mean, atol=1e-4)
    assert_allclose(rates.posterior_.sd, post.sd, rtol=1e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_soft_labels_are_shares_of_repeated_rows(classes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    votes = rng.integers(classes, size=(30, 4))
    chances = (votes[:, :, None] == np.arange(classes)).mean(1)
    soft = BayesianLogisticRegression().fit(X, chances, sample_weight=4)
    repeated = BayesianLogisticRegression().fit(X.repeat(4, 0), votes.ravel())
    assert soft.predict_proba(X) == pytest.approx(repeated.predict_proba(X))
    named = BayesianLogisticRegression().partial_fit(X, chances, list("cab")[:classes], 4)
    assert named.coef_ == pytest.approx(soft.coef_)
    with pytest.raises(ValueError, match="sum to 1, but row 0 does not"):
        soft.fit(X, 2 * chances)
    with pytest.raises(ValueError, match=f"4 columns, but there are {classes} classes"):
        named.partial_fit(X, np.full((30, 4), 0.25))
