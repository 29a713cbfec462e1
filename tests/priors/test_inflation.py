"""The default prior of a model of classes cancels the inflation that many columns cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastapprox as fa
from fastapprox.glm.fitting import pilots
from tests.priors.test_learned_default import RESPONSES
from tests.priors.test_tails import assert_every_use_agrees

pytestmark = pytest.mark.filterwarnings("ignore:The posterior of .* is too skewed")


def simulate(n, d, kind=fa.Logistic, seed=0, correlation=0.0):
    """The first two slopes are 1 and -1, and the rest are zero."""
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(n, d))
    X += np.sqrt(correlation) * rng.normal(size=(n, 1))
    return X, RESPONSES[kind](X[:, 0] - X[:, 1], rng)


@pytest.mark.parametrize("correlation", [0, 0.7])
@pytest.mark.parametrize(
    ("kind", "n", "d"),
    [(fa.Logistic, 200, 16), (fa.Logistic, 800, 50), (fa.Probit, 800, 50), (fa.Ordinal, 600, 40)],
)
def test_slopes_are_the_true_ones_on_average(kind, n, d, correlation):
    """A wide prior leaves them 12 to 25% too large."""
    posts = [fa.fit(kind(*simulate(n, d, kind, seed, correlation))) for seed in range(40)]
    assert_unbiased([post.marginal(["x0", "x1"]) for post in posts], [1, -1])


def assert_unbiased(found, truth):
    """From Gaussians of the same slopes."""
    means = np.array([each.mean for each in found])
    sds = np.array([each.sd for each in found])
    assert np.mean(means / truth) == pytest.approx(1, abs=0.08)
    assert np.mean(abs(means - truth) < 1.96 * sds) > 0.85


def test_so_are_those_of_several_classes():
    """A wide prior leaves them a quarter too large."""
    found = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(400, 25))
        y = (X[:, :1] * [0, 1, -1, 0] + rng.gumbel(size=(400, 4))).argmax(1)
        found.append(fa.fit(fa.Softmax(X, y)).marginal(["1:x0", "2:x0"]))
    assert_unbiased(found, [1, -1])


@pytest.mark.parametrize("levels", ["(1 | g)", "C(g)"])
def test_and_those_beside_levels(levels):
    """A wide prior leaves them a fifth too large."""
    found = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(rng.normal(size=(800, 40))).add_prefix("x")
        formula = f"y ~ {' + '.join(data)} + {levels}"
        data["g"] = rng.integers(40, size=800)
        data["y"] = data.x0 - data.x1 + rng.normal(0, 0.5, 40)[data.g] > rng.logistic(size=800)
        found.append(fa.fit(fa.Logistic.from_formula(formula, data)).marginal(["x0", "x1"]))
    assert_unbiased(found, [1, -1])


def test_the_names_of_the_classes_change_no_prediction():
    X = simulate(200, 12)[0]
    y = (X[:, :1] * [0, 1, -1, 2] + np.random.default_rng(1).gumbel(size=(200, 4))).argmax(1)
    first, last = (fa.laplace(fa.Softmax(X, each)) for each in (y, 3 - y))
    assert first.prior.sd.max() < 1
    assert_allclose(
        first.predict(X, average=False), last.predict(X, average=False)[:, ::-1], atol=1e-3
    )


@pytest.mark.parametrize(("n", "d"), [(60, 5), (3000, 20)])
def test_few_columns_or_many_events_need_no_pilot(n, d, monkeypatch):
    monkeypatch.setattr(pilots, "fit_any_size", None)
    assert fa.fit(fa.Logistic(*simulate(n, d))).prior.sd.min() > 2


def test_classes_that_truly_lie_apart_keep_their_sharp_predictions():
    X = simulate(2600, 18)[0]
    X[:, 0] += np.sign(X[:, 0])
    y = X[:, 0] > 0
    post = fa.fit(fa.Logistic(X[:600], y[:600]))
    assert -post.log_predictive(X[600:], y[600:]).mean() < 0.015


def test_origins_units_and_storage_change_no_prediction():
    X, y = simulate(250, 16)
    data = pd.DataFrame(X).add_prefix("x").assign(y=y)
    formula = "y ~ x0 * x1 + " + " + ".join(data.columns[2:-1])
    moved = data.assign(x0=2010 + 6 * data.x0, x5=data.x5 / 1e4)
    found = [fa.fit(fa.Logistic.from_formula(formula, d)).predict(d) for d in (data, moved)]
    assert_allclose(*found, atol=1e-3)
    wide = sparse.hstack([sparse.csr_array(X), sparse.csr_array((250, 3000))], format="csr")
    assert_allclose(*(fa.fit(fa.Logistic(each, y)).predict(each) for each in (X, wide)), atol=1e-3)


def test_weights_are_repeated_rows():
    X, y = simulate(120, 16)
    weights = np.arange(120) % 3 + 1
    repeated = fa.fit(fa.Logistic(X.repeat(weights, 0), y.repeat(weights)))
    assert_allclose(fa.fit(fa.Logistic(X, y, weights=weights)).mean, repeated.mean, atol=1e-3)


def test_it_is_sampled_saved_passed_back_and_updated(tmp_path):
    assert_every_use_agrees(*simulate(250, 16), 100, tmp_path)


@pytest.mark.filterwarnings("ignore:Laplace's approximation is biased")
@pytest.mark.parametrize("d", [16, 24])
def test_the_loss_is_least_at_laplace_s_mean(d):
    model = fa.Logistic(*simulate(250, d))
    gradient = model.loss_gradient(fa.laplace(fa.Logistic(*simulate(250, d))).mean)
    assert abs(gradient).max() < 0.05


@pytest.mark.parametrize("terms", ["(year + I(year**2)) * x0", "year + I(year**2) + I(year**3)"])
def test_products_of_raw_years(terms):
    X, y = simulate(250, 10)
    data = pd.DataFrame(X).add_prefix("x")
    formula = f"y ~ {terms} + {' + '.join(data)}"
    data = data.assign(y=y, year=np.arange(250) % 21 - 10.0)
    raw = data.assign(year=data.year + 2010)
    found = [fa.fit(fa.Logistic.from_formula(formula, d)).predict(d) for d in (data, raw)]
    assert_allclose(*found, atol=0.01)


def test_neither_the_evidence_nor_loo_favours_columns_of_noise():
    gains = []
    for seed in range(20):
        X, y = simulate(150, 16, seed=seed)
        models = fa.Logistic(X[:, :6], y), fa.Logistic(X, y)
        posts = [fa.fit(model) for model in models]
        scores = [(p.log_evidence, fa.loo(m, p).elpd) for m, p in zip(models, posts, strict=True)]
        gains.append(np.subtract(scores[1], scores[0]))
    assert (np.mean(np.less(gains, 0), 0) >= 0.85).all()


def test_every_estimate_of_the_evidence_is_the_same_one():
    model = fa.Logistic(*simulate(200, 14))
    post = fa.fit(model)
    assert fa.check(model, post).log_evidence == pytest.approx(post.log_evidence, abs=0.1)
    assert post.log_evidence - 0.3 < fa.elbo(model, post, draws=4000).value < post.log_evidence
    assert fa.vi(model, draws=64, tol=0.05).log_evidence == pytest.approx(
        post.log_evidence, abs=0.3
    )
