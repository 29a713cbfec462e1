import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.special import expit

import fastapprox as fa
from tests.results.fits import arrays, curve, fitted, trial


def natural(q):
    precision = np.linalg.inv(q.cov)
    return precision, precision @ q.mean


def assert_same(q, mean, cov, tol=1e-6):
    sd = np.sqrt(cov.diagonal())
    assert_allclose((q.mean - mean) / sd, 0, atol=tol)
    assert_allclose((q.cov - cov) / np.outer(sd, sd), 0, atol=tol)


def assert_blend(post, mean, cov, keep, tol=1e-6):
    own, first = natural(post), natural(fa.Gaussian(mean, cov=cov))
    precision, pull = (keep * a + (1 - keep) * b for a, b in zip(own, first, strict=True))
    assert_same(post.forget(keep), np.linalg.solve(precision, pull), np.linalg.inv(precision), tol)


def stated(X, mean, sd, predictors=1):
    """The moments of fa.Normal(mean, sd), beside the default intercept at the column means."""
    d = X.shape[1]
    shear = np.eye(d + 1)
    shear[0, 1:] = -np.ravel(X.mean(0))
    cov = shear @ np.diag(np.r_[100, np.full(d, sd**2)]) @ shear.T
    return np.tile(shear @ np.r_[0, np.full(d, mean)], predictors), np.kron(
        (np.eye(predictors) + 1) / 2, cov
    )


CASES = {
    "Dense": ((200, 4), "full"),
    "Implicit": ((200, 4), "implicit"),
    "Subspace": ((20, 80), "full"),
    "Sparse": ((900, 600, 0, 0.002), "full"),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("form", CASES)
def test_forgetting_averages_the_natural_parameters_all_along_a_chain(
    form, classes, tmp_path, by_passes
):
    size, covariance = CASES[form]
    (X, y), half = arrays(*size), size[0] // 2
    y = y * (1 + np.arange(len(y)) % (classes - 1))
    first, post = stated(X[:half], 0.1, 0.8, classes - 1), fa.Normal(0.1, 0.8)
    for rows in (slice(half), slice(half, None)):
        post = fa.laplace(fa.Softmax(X[rows], y[rows], prior=post), covariance=covariance)
        assert_blend(post, *first, 0.7, tol=1e-3 if form == "Implicit" else 1e-6)
        post = post.forget(0.7).without_rows()
        assert type(post._form).__name__ == form
        post.save(tmp_path / "post.npz")
        post = fa.load(tmp_path / "post.npz")
    assert_same(post.forget(0), *first, tol=1e-3 if form == "Implicit" else 1e-6)
    assert_allclose(post.forget(1).mean, post.mean)


def test_forgetting_is_a_weight_on_the_data_of_a_linear_model():
    data = trial()
    options = {"noise_sd": 0.7, "prior": fa.Normal(0, 0.01), "intercept_prior": fa.Normal(1, 0.1)}
    whole, light = (
        fa.laplace(fa.Linear.from_formula("weight ~ age + drug", data, weights=weight, **options))
        for weight in (1.0, 0.06)
    )
    assert_same(whole.forget(0.3).forget(0.2), light.mean, light.cov)
    assert "weight has been multiplied by 0.06" in str(whole.forget(0.3).forget(0.2))
    assert np.isnan(whole.forget(0.5).log_evidence)


@pytest.mark.usefixtures("as_many_rows")
def test_a_diagonal_posterior_stays_diagonal():
    X, y = arrays(200, 3)
    post = fa.laplace(
        fa.Logistic(X, y, prior=fa.Normal(0.1, 0.8), intercept=False), covariance="diagonal"
    )
    assert_blend(post, np.full(3, 0.1), 0.64 * np.eye(3), 0.2)
    post = fa.laplace(fa.Logistic(X[:99], y[:99], prior=fa.Normal(0.1, 0.8)), covariance="diagonal")
    post = fa.laplace(fa.Logistic(X[99:], y[99:], prior=post), covariance="diagonal")
    assert post.forget(0.5).covariance == "diagonal"
    assert_same(post.forget(0), *stated(X[:99], 0.1, 0.8))


@pytest.mark.parametrize("size", [(200, 3), (10, 40), (900, 600, 0, 0.002)])
def test_a_chain_may_begin_with_a_gaussian(size):
    X, y = arrays(*size)
    mean, cov = np.full(size[1] + 1, 0.1), np.eye(size[1] + 1) + 0.2 * (size[1] == 3)
    prior = fa.Gaussian(mean, cov=cov) if size[1] == 3 else fa.Gaussian(mean, scale=1.0)
    post = fa.laplace(fa.Logistic(X, y, prior=prior))
    post = pickle.loads(pickle.dumps(fa.laplace(fa.Logistic(X[:5], y[:5], prior=post))))
    assert_blend(post, mean, cov, 0.4)


def test_under_a_flat_prior_only_the_spread_changes():
    for post in (fa.laplace(fa.Logistic(*arrays(200, 3), prior=fa.Flat())), fa.laplace(curve())):
        assert_same(post.forget(0.25), post.mean, 4 * post.cov)
        with pytest.raises(ValueError, match="first prior is flat"):
            post.forget(0)


def test_curves_networks_and_learned_priors_forget():
    post = fa.laplace(curve(prior=fa.Normal([5, 1], [3, 1])))
    assert_blend(fa.laplace(curve(seed=1, prior=post)), np.array([5, 1]), np.diag([9, 1]), 0.01)
    post = fitted("network weight")[0]
    sd = np.ones(post.dim)
    sd[[name.startswith("W") for name in post.names]] = post.prior.sd
    assert_blend(post, 0 * sd, np.diag(sd**2), 0.5)
    post = fa.laplace(fa.Logistic(*arrays(200, 3), prior=fa.LearnedNormal()))
    assert_allclose(post.forget(0).sd[1:], post.prior.sd)


def test_the_first_prior_takes_a_scale_that_a_later_batch_gives():
    X, y = arrays(200, 2)
    X[:, 1] *= 1e-4 * (np.arange(200) >= 100)
    post = fa.laplace(fa.Logistic(X[:100], y[:100]))
    assert fa.laplace(fa.Logistic(X[100:], y[100:], prior=post)).forget(0).sd[2] > 1e4


def test_forgetting_lets_the_noise_drift():
    post = fitted("linear")[0]
    after = post.forget(0.25).hyper
    assert_allclose(after.sd / post.hyper.sd, [1, 2], rtol=0.01)
    assert_allclose(after.mean, post.hyper.mean, rtol=0.01)


@pytest.mark.parametrize("keep", [-0.1, 1.1, np.nan, "1", True, None])
def test_keep_is_a_share(keep):
    with pytest.raises(ValueError, match="from 0 to 1"):
        fitted("dense")[0].forget(keep)


def test_what_knows_no_first_prior_says_so():
    old = next((Path(__file__).parents[1] / "saving" / "version1").glob("*.npz"))
    for post in (fa.load(old), fa.laplace(fa.Density(lambda w: -w @ w, [1.0]))):
        with pytest.raises(ValueError, match="knows none"):
            post.forget(0.5)
    with pytest.raises(TypeError, match="cannot forget"):
        fitted("mcmc")[0].forget(0.5)


def test_a_saved_sample_still_returns_to_its_first_prior():
    post = fa.load(Path(__file__).parents[1] / "saving" / "version2" / "forgotten.npz")
    X = np.sin(np.arange(1, 25).reshape(12, 2) ** 2)
    assert_blend(post, *stated(X, 0, 2), 0.5, tol=1e-3)
    assert "multiplied by 0.5" in str(post)


def newton(Z, y, mean, cov):
    precision, w = np.linalg.inv(cov), mean
    for _ in range(30):
        p = expit(Z @ w)
        hessian = precision + Z.T @ (Z * (p * (1 - p))[:, None])
        w = w - np.linalg.solve(hessian, Z.T @ (p - y) + precision @ (w - mean))
    return w, np.linalg.inv(hessian)


def with_sds_held(post):
    """As from a file of version 2, whose group sds an update cannot go on learning."""
    predictor = replace(post._predictor, given_sds=None)
    return post._wrap(replace(post._record, predictor=predictor))


def grown(mean, cov, old, new, unseen):
    """By name, with an independent block for each new level."""
    added = [name for name in new if name not in old]
    blocks = [unseen[name.split("[")[0]] for name in added if name.endswith("]")]
    order = [(old + added).index(name) for name in new]
    return np.r_[mean, np.zeros(len(added))][order], block_diag(cov, *blocks)[np.ix_(order, order)]


@pytest.mark.parametrize(
    ("terms", "clinics", "covariance"),
    [
        ("(1 | clinic)", 12, "full"),
        ("(x | clinic) + (1 | drug)", 12, "full"),
        ("(1 | clinic) + (1 | drug)", 12, "implicit"),
        ("(x | clinic) + (1 | drug)", 300, "full"),
    ],
)
@pytest.mark.filterwarnings("ignore:fa.laplace is biased")
def test_an_update_takes_new_levels_and_then_forgets(terms, clinics, covariance, tmp_path):
    data = trial(1500, clinics).assign(x=lambda d: (d.age - 45) / 20)
    late = data.clinic.isin(["c3", "c7"]) | (data.drug == "low") | (data.index % 9 == 0)
    formula = f"ill ~ x + {terms}"
    before = fa.vi(
        fa.Logistic.from_formula(formula, data[~late], prior=fa.Normal(0, 2)), covariance=covariance
    )
    with_sds_held(before).save(tmp_path / "post.npz")
    model = fa.Logistic.from_formula(formula, data[late], prior=fa.load(tmp_path / "post.npz"))
    post = fa.laplace(model, covariance=covariance, tol=1e-6)
    assert {"clinic[c3]", "clinic[c7]"} <= set(post.names) - set(before.names)
    assert post.hyper.names == before.hyper.names

    draws = dict(zip(before.hyper.names, before.hyper._draws._points, strict=True))
    unseen = {g: np.mean(draws[f"sd({g})"] ** 2) for g in ("clinic", "drug") if g in terms}
    if "x |" in terms:
        a, b = draws["sd(clinic)"], draws["sd(x|clinic)"]
        both = np.mean(a * b * draws["cor(intercept,x|clinic)"])
        unseen["clinic"] = np.array([[np.mean(a * a), both], [both, np.mean(b * b)]])
    Z = post.design(data[late])
    prior = grown(before.mean, before.cov, before.names, post.names, unseen)
    assert_same(post, *newton(Z, data.ill[late].to_numpy(), *prior), tol=2e-3)

    fixed = stated(data[~late][["x"]].to_numpy(), 0, 2)
    first = grown(*fixed, post.names[:2], post.names, unseen)
    for keep in (0.6, 0):
        assert_blend(post, *first, keep, tol=2e-3)
    assert post.forget(0.6).covariance == covariance


def test_an_ordinal_model_takes_new_levels_and_forgets():
    before = with_sds_held(fitted("ordinal")[0].without_rows())
    batch = trial()[:40].assign(clinic="new", w=1e-9)
    post = fa.laplace(
        fa.Ordinal.from_formula("grade ~ age + (1 | clinic)", batch, prior=before, weights="w")
    )
    assert_allclose(post.predict(batch), before.predict(batch), atol=1e-3)
    first = post.forget(0)
    assert_allclose(first.sd[:-1], before.forget(0).sd)
    assert_blend(post, first.mean, first.cov, 0.5, tol=1e-4)
    assert_allclose(
        np.ravel(post.design(batch) @ post.mean), np.ravel(post.linear_predictor(batch)[0])
    )


def test_a_softmax_takes_new_levels():
    data, formula = trial(), "grade ~ age + (1 | clinic)"
    before = with_sds_held(fitted("softmax")[0].without_rows())
    batch = data[:40].assign(clinic="new")
    post = fa.laplace(
        fa.Softmax.from_formula(formula, batch.assign(w=1e-9), prior=before, weights="w")
    )
    assert_allclose(post.linear_predictor(batch), before.linear_predictor(batch), rtol=1e-3)
    levels = post.forget(0).marginal(["fair:clinic[new]", "good:clinic[new]"])
    assert_allclose(
        levels.cov, np.mean(before.hyper._draws._points**2) * np.array([[1, 0.5], [0.5, 1]])
    )


def test_a_long_chain_stays_level_and_follows_a_drift():
    rng, steps = np.random.default_rng(0), 1500
    slopes = 1.5 * np.cos(np.arange(steps) / 600)
    X = rng.normal(size=(steps, 8, 3)) * [1, 1, 0]  # the last column only ever has its prior
    y = 1 * (rng.random((steps, 8)) < expit(X[..., 0] * slopes[:, None] - X[..., 1]))
    post, scores, sizes = fa.laplace(fa.Logistic(X[0], y[0], classes=[0, 1])), [], set()
    for step in range(1, steps):
        post = fa.laplace(fa.Logistic(X[step], y[step], prior=post.forget(0.98)))
        if step % 150 == 0:
            scores.append((post.mean[1] - slopes[step]) / post.sd[1])
            sizes.add(len(pickle.dumps(post)) // 200)
            assert np.linalg.eigvalsh(post.cov).min() > 1e-3
            assert post.sd[1] < 0.25
    assert np.abs(scores).max() < 3
    assert max(sizes) - min(sizes) <= 1
    assert_allclose(post.sd[3], 2.5)


def test_a_sparse_chain_with_new_levels_keeps_its_rank():
    data, formula = trial(3000, 600), "ill ~ age + (1 | clinic)"
    post, rng = fa.laplace(fa.Logistic.from_formula(formula, data)), np.random.default_rng(0)
    sizes = []
    for step in range(20):
        batch = data.iloc[rng.integers(3000, size=10)]
        batch = batch.assign(clinic=batch.clinic + "x" * (step % 2))
        post = fa.laplace(fa.Logistic.from_formula(formula, batch, prior=post.forget(0.95)))
        sizes.append(len(pickle.dumps(post.forget(0.95)._form)) / post.dim)
    assert sizes[-1] < 1.2 * sizes[1] < 500
