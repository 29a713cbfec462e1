"""`predict(average=False)`, `log_predictive` and `mutual_information`."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.special import entr, expit, logsumexp, softmax

import fastapprox as fa

rng = np.random.default_rng(0)
X = rng.normal(size=(80, 2))
ETA = 0.5 + X @ [0.8, -0.5]
NEW = np.array([[0.0, 0.0], [1.0, -2.0], [6.0, 3.0]])
LABELS = np.array(["a", "b", "c"])[
    np.argmax(X @ [[1, 0, -1], [0, 1, 0]] + rng.gumbel(size=(80, 3)), 1)
]
HEADS = rng.random(80) < expit(ETA)


def test_without_averaging_it_predicts_at_the_mean():
    post = fa.laplace(fa.Poisson(X, rng.poisson(np.exp(ETA))))
    expected = np.exp(post.mean[0] + NEW @ post.mean[1:] + 2)
    assert post.predict(NEW, offset=2, average=False) == pytest.approx(expected)
    post = fa.laplace(fa.Softmax(X, LABELS))
    scores = np.insert(post.design(NEW) @ post.mean, 0, 0, axis=1)
    assert post.predict(NEW, average=False) == pytest.approx(softmax(scores, axis=1))
    assert post.predict(NEW[:0], average=False).shape == (0, 3)


def test_without_averaging_a_new_level_has_no_effect():
    frame = pd.DataFrame({"x": X[:, 0], "g": np.arange(80) % 8, "y": ETA + np.arange(80) % 8})
    post = fa.laplace(fa.Linear.from_formula("y ~ x + (1 | g)", frame))
    new = pd.DataFrame({"x": [1.0, 1.0], "g": [3, 99]})
    assert post.predict(new, average=False) == pytest.approx(post.predict(new))


@pytest.mark.parametrize(
    ("model", "y", "options", "density"),
    [
        (
            lambda: fa.Poisson(X, rng.poisson(np.exp(ETA))),
            [0, 40, 2000],
            {},
            lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
        ),
        (
            lambda: fa.Gamma(X, rng.gamma(3, np.exp(ETA) / 3), shape=3),
            [0.01, 5.0, 900.0],
            {},
            lambda y, eta: stats.gamma.logpdf(y, 3, scale=np.exp(eta) / 3),
        ),
        (
            lambda: fa.NegativeBinomial(X, rng.poisson(np.exp(ETA)), shape=2),
            [0, 7, 500],
            {},
            lambda y, eta: stats.nbinom.logpmf(y, 2, 2 / (2 + np.exp(eta))),
        ),
        (
            lambda: fa.Logistic(X, HEADS),
            [0, 480, 500],
            {"trials": 500},
            lambda y, eta: stats.binom.logpmf(y, 500, expit(eta)),
        ),
    ],
)
def test_log_densities_are_integrals_over_the_linear_predictor(model, y, options, density):
    post = fa.laplace(model())
    mean, sd = post.linear_predictor(NEW)
    z = np.linspace(-15, 15, 30_001)[:, None]
    logs = density(np.array(y), mean + sd * z) + stats.norm.logpdf(z)
    expected = logsumexp(logs, axis=0) + np.log(1e-3)
    assert post.log_predictive(NEW, y, **options) == pytest.approx(expected, abs=1e-4)


def test_least_squares_has_students_density():
    y = ETA[:20] + rng.normal(size=20)
    post = fa.laplace(fa.Linear(X[:20], y, prior=fa.Flat()))
    Z, new = (np.insert(rows, 0, 1, axis=1) for rows in (X[:20], NEW))
    mean, (squares,), *_ = np.linalg.lstsq(Z, y)
    scale = np.sqrt(squares / 17 * (1 + np.vecdot(new @ np.linalg.inv(Z.T @ Z), new)))
    seen = new @ mean + scale * [0, 1, -2]
    expected = stats.t.logpdf(seen, 17, new @ mean, scale)
    assert post.log_predictive(NEW, seen) == pytest.approx(expected, abs=0.01)


def test_a_sample_scores_rows_as_a_close_gaussian_does():
    model = fa.Poisson(X, np.random.default_rng(1).poisson(np.exp(ETA)))
    exact, close = (fit(model).log_predictive(NEW[:2], [1, 12]) for fit in (fa.mcmc, fa.ep))
    assert exact == pytest.approx(close, abs=0.03)


def test_labels_are_scored_by_their_probabilities():
    post = fa.laplace(fa.Softmax(X, LABELS))
    expected = np.log(post.predict(NEW)[[0, 1, 2], [2, 2, 0]])
    assert post.log_predictive(NEW, ["c", "c", "a"]) == pytest.approx(expected)
    post = fa.laplace(fa.Logistic(X, np.where(HEADS, "yes", "no")))
    assert post.log_predictive(NEW, ["no"] * 3) == pytest.approx(np.log1p(-post.predict(NEW)))


def test_impossible_observations_are_refused():
    post = fa.laplace(fa.Softmax(X, LABELS))
    with pytest.raises(ValueError, match="not among the classes"):
        post.log_predictive(NEW, ["a", "b", "z"])
    with pytest.raises(ValueError, match="y has 2"):
        post.log_predictive(NEW, ["a", "b"])
    post = fa.laplace(fa.Poisson(X, rng.poisson(np.exp(ETA))))
    with pytest.raises(ValueError, match="whole number"):
        post.log_predictive(NEW, [1, 2.5, 3])
    with pytest.raises(ValueError, match="a y that is a class"):
        post.mutual_information(NEW)


@pytest.mark.parametrize("kind", [fa.Logistic, fa.Softmax])
def test_mutual_information_of_two_classes_is_an_integral(kind):
    post = fa.laplace(kind(X, HEADS))
    mean, sd = (part.ravel() for part in post.linear_predictor(NEW))

    def moments(z):
        p = expit(mean + sd * z)
        return np.array([p, entr(p) + entr(1 - p)]) * stats.norm.pdf(z)

    p, entropy = integrate.quad_vec(moments, -9, 9)[0]
    assert post.mutual_information(NEW) == pytest.approx(entr(p) + entr(1 - p) - entropy, rel=0.03)


@pytest.mark.parametrize("kind", [fa.Softmax, fa.Ordinal])
def test_mutual_information_of_more_classes_matches_draws(kind):
    post = fa.laplace(kind(X, np.unique(LABELS, return_inverse=True)[1]))
    draws = post.predict_draws(NEW, 40_000, seed=0)
    expected = entr(draws.mean(0)).sum(1) - entr(draws).sum(2).mean(0)
    assert post.mutual_information(NEW) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize("kind", [fa.Ordinal, fa.Network])
def test_other_models_score_their_labels_too(kind):
    y = np.unique(LABELS, return_inverse=True)[1]
    post = fa.laplace(kind(X, y))
    expected = np.log(post.predict(X[:3])[[0, 1, 2], y[:3]])
    assert post.log_predictive(X[:3], y[:3]) == pytest.approx(expected)
    assert post.predict(X[:3], average=False).sum(1) == pytest.approx(1)


@pytest.mark.parametrize("sds", [2, 6, 40, 1000])
@pytest.mark.parametrize(
    ("method", "prior", "share"),
    [(fa.fit, fa.Flat(), 0.005), (fa.fit, None, 0.1), (fa.mcmc, None, 0.2)],
)
def test_an_outlier_has_student_s_density(method, prior, share, sds):
    """The default prior is slight, but the tail's exponent is read from quantiles of its draws."""
    y = ETA + np.random.default_rng(1).normal(size=80)
    design = np.c_[np.ones(80), X]
    weights, squares = np.linalg.lstsq(design, y)[:2]
    row = np.r_[1, NEW[1]]
    scale = np.sqrt(squares[0] / 77 * (1 + row @ np.linalg.solve(design.T @ design, row)))
    new = row @ weights + sds * scale
    found = method(fa.Linear(X, y, prior=prior)).log_predictive(NEW[1:2], [new])
    assert found[0] == pytest.approx(stats.t.logpdf(new, 77, row @ weights, scale), rel=share)


def test_an_outlier_of_a_gamma_has_the_density_of_quadrature():
    y = np.random.default_rng(1).gamma(20, 1 / 20, 60)
    post = fa.fit(fa.Gamma(np.ones(60), y, intercept=False, prior=fa.Normal(0, 10)))
    means = np.exp(np.linspace(-1, 1.5, 400))[:, None, None]
    shapes = np.geomspace(0.2, 100, 400)[:, None]
    logs = stats.gamma.logpdf(np.r_[y, 15], shapes, scale=means / shapes)
    exact = logsumexp(logs.sum(2)) - logsumexp(logs[..., :-1].sum(2))
    assert post.log_predictive([1.0], [15])[0] == pytest.approx(exact, rel=0.15)


def test_a_formula_s_offset_is_not_added_to_unawares():
    data = pd.DataFrame({"x": X[:, 0], "t": 3.0, "k": np.arange(80) % 4, "more": 0.5})
    post = fa.fit(fa.Poisson.from_formula("k ~ x + offset(log(t))", data))
    for offset in 0, np.log(data.t):
        with pytest.raises(ValueError, match="does not replace it"):
            post.predict(data, offset=offset)
    assert post.predict(data.assign(t=1)) == pytest.approx(post.predict(data) / 3)
    both = fa.fit(fa.Poisson.from_formula("k ~ x + offset(log(t))", data, offset="more"))
    assert both.predict(data, offset=0) == pytest.approx(both.predict(data) / np.exp(0.5))


def test_a_dispersion_that_the_rows_hardly_measure_has_no_long_tail():
    """Counts that are nearly Poisson leave the shape vague, but rule out a small one."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = rng.poisson(np.exp(1 + 0.03 * x))
    post, plain = (fa.fit(family(x, y)) for family in (fa.NegativeBinomial, fa.Poisson))
    assert post.joint_test("x0").pvalue == pytest.approx(plain.joint_test("x0").pvalue, rel=0.3)
    assert post.log_predictive([0.0], [100])[0] < -100
