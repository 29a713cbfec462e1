"""A column that is constant in the first batches gets its default prior when it first varies."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.building import constant_columns
from fastapprox.sklearn import BayesianLogisticRegression

pytestmark = [
    pytest.mark.filterwarnings("ignore:X has constant", "error:.*were constant"),
    pytest.mark.usefixtures("as_many_rows"),
]
FIRST = 400
CUTS = FIRST // 2, FIRST


def data(sd=0.002, value=0.0, classes=2, n=4000):
    """The second column moves the log odds by 1.2 for each ``sd``, once it starts to vary."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 2))
    X[:FIRST, 1] = 0
    scores = np.outer(X @ [0.5, 1.2], np.arange(classes) == 1) + rng.gumbel(size=(n, classes))
    return X * [1, sd] + [0, value], scores.argmax(1)


def chain(build, X, y, prior=None, between=lambda post: post, cuts=CUTS, **options):
    covariance = options.pop("covariance", "full")
    for rows in np.split(np.arange(len(y)), cuts):
        post = fa.laplace(build(X[rows], y[rows], prior=prior, **options), covariance=covariance)
        prior = between(post)
    return post


def assert_near(post, whole):
    np.testing.assert_allclose((post.mean - whole.mean) / whole.sd, 0, atol=0.3)
    np.testing.assert_allclose(post.sd, whole.sd, rtol=0.05)


@pytest.mark.parametrize(
    ("build", "store", "given", "options"),
    [
        (fa.Logistic, np.asarray, {}, {}),
        (fa.Logistic, np.asarray, {}, {"covariance": "diagonal"}),
        (fa.Logistic, np.asarray, {"sd": 1e-9, "value": 5e-8}, {}),
        (fa.Logistic, np.asarray, {"sd": 1e7}, {}),
        (fa.Logistic, sparse.csr_array, {}, {"intercept": False}),
        (fa.Logistic, np.asarray, {}, {"prior": fa.Normal(1, 0.2, autoscale=True)}),
        (fa.Softmax, np.asarray, {"classes": 3}, {}),
    ],
)
def test_a_chain_agrees_with_one_fit(build, store, given, options):
    X, y = data(**given)
    assert_near(chain(build, store(X), y, **options), chain(build, store(X), y, cuts=[], **options))


def test_a_saved_posterior_remembers_its_constant_columns(tmp_path):
    def reloaded(post):
        post.save(tmp_path / "post.npz")
        return fa.load(tmp_path / "post.npz")

    X, y = data()
    assert_near(chain(fa.Logistic, X, y, between=reloaded), fa.laplace(fa.Logistic(X, y)))


@pytest.mark.parametrize(
    "prior",
    [
        {"x1": fa.Normal(0, 2.5, autoscale=True)},
        {("x0", "x1"): fa.LearnedNormal(autoscale=True)},
        {"x0": fa.Normal(0, 1)},
    ],
)
def test_priors_by_name_wait_for_a_scale_too(prior):
    X, y = data()
    assert_near(chain(fa.Logistic, X, y, prior), fa.laplace(fa.Logistic(X, y, prior=prior)))


@pytest.mark.parametrize(
    ("sd", "prior"), [(0.002, fa.Normal(0, 2.5)), (0.002, {"x1": fa.Normal(0, 2.5)}), (0.5, None)]
)
@pytest.mark.usefixtures("uncorrected")
def test_a_stated_sd_stays_and_so_does_a_scale_near_one(sd, prior):
    X, y = data(sd)
    plain = chain(fa.Logistic, X, y, prior, lambda post: fa.Gaussian(post.mean, cov=post.cov))
    np.testing.assert_allclose(chain(fa.Logistic, X, y, prior).sd, plain.sd, rtol=1e-3)


def test_a_prior_that_cannot_be_rescaled_is_named_in_a_warning(monkeypatch):
    message = "'x1' were constant.*prior=fa.Normal"
    with pytest.warns(UserWarning, match=message):
        chain(fa.Logistic, *data(value=1.0), intercept=False)
    monkeypatch.setattr(constant_columns, "_MOST_DENSE", 2)
    with pytest.warns(UserWarning, match=message):
        chain(fa.Logistic, *data())


@pytest.mark.parametrize(
    ("build", "terms", "origin"),
    [
        (fa.Logistic, "treat * t", 0.2),
        (fa.Logistic, "treat * t", 0.0),
        (fa.Logistic, "0 + C(treat) + t", 0.2),
        (fa.Linear, "C(treat) / t", 2.0),
        (fa.Ordinal, "t + I(t**2)", 0.2),
    ],
)
def test_rows_are_kept_until_a_variable_in_a_product_varies(build, terms, origin):
    rng = np.random.default_rng(0)
    step = np.repeat([0, 0, 1, 2, 3, 4], 500)
    treat = rng.integers(2, size=len(step))
    y = (0.5 * treat * (step - 2) > rng.logistic(size=len(step))).astype(int)
    table = pd.DataFrame({"y": y, "treat": treat, "t": origin + 1e-4 * step})
    post = None
    kept = []
    for first in range(0, len(table), 500):
        post = fa.laplace(build.from_formula(f"y ~ {terms}", table[first:][:500], prior=post))
        kept.append(post._record.pending is not None)
    assert kept[:2] == [True, True]
    assert not kept[-1]
    assert_near(post, fa.laplace(build.from_formula(f"y ~ {terms}", table)))


@pytest.mark.parametrize("terms", ["x * z + never", "x * C(z > 0) * C(z > 1)"])
def test_an_unused_dummy_or_an_empty_cell_keeps_no_rows(terms):
    X, y = data(1.0)
    table = pd.DataFrame({"y": y, "x": X[:, 0], "z": X[:, 1], "never": 0})
    assert fa.laplace(fa.Logistic.from_formula(f"y ~ {terms}", table))._record.pending is None


def test_the_estimator_one_row_at_a_time():
    X, y = (part[FIRST:] for part in data(n=FIRST + 200))
    online, whole = BayesianLogisticRegression("ep"), BayesianLogisticRegression("ep").fit(X, y)
    for i in range(len(y)):
        online.partial_fit(X[i : i + 1], y[i : i + 1], [0, 1])
    gaps = (online.posterior_.mean - whole.posterior_.mean) / whole.posterior_.sd
    np.testing.assert_allclose(gaps, 0, atol=1)
