"""`SpikeSlab` against a sum over every subset of the columns."""

import itertools
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats

import fastapprox as fa

QUIET = pytest.mark.filterwarnings("error::UserWarning")
EXPECTED, SLAB, INTERCEPT = 2, 0.8, 3.0
PRIORS = {
    "prior": fa.SpikeSlab(EXPECTED, SLAB, autoscale=False),
    "intercept_prior": fa.Normal(0, INTERCEPT),
}


def design(n, d, correlation=0.3, seed=0):
    """Centred columns, a linear predictor with a clear, a doubtful and a faint slope, and a rng."""
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(n, d))
    X += np.sqrt(correlation) * rng.normal(size=(n, 1))
    X -= X.mean(0)
    return X, X[:, :3] @ [6.0, -2.5, 1.5] / np.sqrt(n), rng


def enumerated(d, given):
    """Inclusion probabilities, means and the log evidence, from ``given(subset)``'s last two."""
    subsets, p = np.array(list(itertools.product([False, True], repeat=d))), EXPECTED / d
    means, logs = np.zeros(subsets.shape), np.where(subsets, np.log(p), np.log1p(-p)).sum(1)
    for i, subset in enumerate(subsets):
        means[i, subset], evidence = given(subset)
        logs[i] += evidence
    weights = special.softmax(logs)
    return weights @ subsets, weights @ means, special.logsumexp(logs)


def gaussian(X, y, rest, log_weights=(0.0,)):
    """`given` for a normal y, whose covariance besides the slopes' is a mixture of ``rest``."""
    rest = np.array(rest) + INTERCEPT**2
    inverses = np.linalg.inv(rest)
    base = log_weights - (np.linalg.slogdet(2 * np.pi * rest)[1] + inverses @ y @ y) / 2
    grams, pulls = X.T @ inverses @ X, inverses @ y @ X

    def given(subset):
        precision = grams[:, subset][:, :, subset] + np.eye(subset.sum()) / SLAB**2
        means = np.linalg.solve(precision, pulls[:, subset, None])[..., 0]
        gain = np.vecdot(means, pulls[:, subset]) - np.linalg.slogdet(precision * SLAB**2)[1]
        return special.softmax(base + gain / 2) @ means, special.logsumexp(base + gain / 2)

    return given


def sampled(X, log_likelihood):
    """`given` by importance sampling, around the mode."""

    def given(subset):
        Z = np.c_[np.ones(len(X)), X[:, subset]]
        sd = np.r_[INTERCEPT, [SLAB] * subset.sum()]

        def log_density(w):
            prior = -((w / sd) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * sd)
            return log_likelihood(w @ Z.T).sum(-1) + prior.sum(-1)

        mode = optimize.minimize(lambda w: -log_density(w), 0 * sd).x
        above, at, below = (log_likelihood(Z @ mode + h) for h in (1e-3, 0, -1e-3))
        precision = Z.T * (2 * at - above - below) / 1e-6 @ Z + np.diag(sd**-2)
        proposal = stats.multivariate_t(mode, np.linalg.inv(precision), df=10, seed=0)
        draws = proposal.rvs(1000).reshape(1000, -1)
        logs = log_density(draws) - proposal.logpdf(draws)
        return special.softmax(logs) @ draws[:, 1:], special.logsumexp(logs) - np.log(1000)

    return given


def agrees(post, exact, within=0.03):
    inclusion, mean, log_evidence = exact
    slopes = slice(1, 1 + len(mean))
    assert ((inclusion > 0.05) & (inclusion < 0.95)).any()  # or there would be little to test
    assert_allclose(post.inclusion[slopes], inclusion, atol=within)
    assert (abs(post.mean[slopes] - mean) < 5 * within * post.sd[slopes]).all()
    assert_allclose(post.log_evidence, log_evidence, atol=5 * within)
    assert (np.delete(post.inclusion, slopes) == 1).all()


def test_orthogonal_columns_are_exact():
    X, _, rng = design(40, 6)
    X = np.linalg.qr(X)[0] * 4
    y = X[:, :3] @ [1.5, -0.6, 0.3] + rng.normal(size=40)
    post = fa.ep(fa.Linear(X, y, noise_sd=1, **PRIORS), tol=1e-8)
    agrees(post, enumerated(6, gaussian(X, y, [np.eye(40)])), within=1e-7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("n", "within"), [(80, 0.03), (6, 0.1)])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.filterwarnings("ignore:.*near copies")  # as six rows make some
def test_linear_with_known_noise(n, within, seed, storage):
    X, eta, rng = design(n, 10, seed=seed)
    y = eta + rng.normal(size=n)
    post = fa.ep(fa.Linear(storage(X), y, noise_sd=1, **PRIORS))
    agrees(post, enumerated(10, gaussian(X, y, [np.eye(n)])), within)


def exponential_grid(mean, low, high):
    """Sds, and the log of the prior probability around each."""
    logs, step = np.linspace(np.log(low), np.log(high), 40, retstep=True)
    return np.exp(logs), logs + np.log(step / mean) - np.exp(logs) / mean


def test_linear_with_learned_noise():
    X, eta, rng = design(30, 8)
    y = eta + rng.normal(size=30)
    sds, log_weights = exponential_grid(y.std(), 0.3, 4)
    exact = enumerated(8, gaussian(X, y, [sd**2 * np.eye(30) for sd in sds], log_weights))
    agrees(fa.ep(fa.Linear(X, y, **PRIORS)), exact)


def test_beside_group_effects():
    X, eta, rng = design(60, 6)
    g = np.arange(60) % 10
    y = eta + rng.normal(size=10)[g] + rng.normal(size=60)
    sds, log_weights = exponential_grid(1, 0.01, 6)
    rest = [np.eye(60) + sd**2 * (g == g[:, None]) for sd in sds]
    data = pd.DataFrame(X, columns=list("abcdef")).assign(y=y, g=g)
    options = {"noise_sd": 1, "group_prior": fa.GroupPrior(), **PRIORS}
    post = fa.ep(fa.Linear.from_formula("y ~ . - g + (1 | g)", data, **options))
    agrees(post, enumerated(6, gaussian(X, y, rest, log_weights)))
    assert post.linear_predictor(data[:1].assign(g=99))[1] > post.hyper.mean[0]


def simulated(family, eta, rng):
    """The model's class, responses, and their log likelihood given a linear predictor."""
    if family in ("Logistic", "Probit"):
        link = special.log_expit if family == "Logistic" else special.log_ndtr
        y = np.log(rng.random(len(eta))) < link(1.5 * eta)
        return getattr(fa, family), y, lambda eta: link(np.where(y, eta, -eta))
    law, options = {
        "Poisson": (stats.poisson, lambda mean: (mean,)),
        "NegativeBinomial": (stats.nbinom, lambda mean: (3, 3 / (3 + mean))),
        "Gamma": (stats.gamma, lambda mean: (3, 0, mean / 3)),
    }[family]
    y = law.rvs(*options(np.exp(0.7 * eta)), random_state=rng)
    log_density = getattr(law, "logpmf", None) or law.logpdf
    model = fa.Poisson if family == "Poisson" else partial(getattr(fa, family), shape=3)
    return model, y, lambda eta: log_density(y, *options(np.exp(eta)))


@pytest.mark.parametrize("family", ["Logistic", "Probit", "Poisson", "NegativeBinomial", "Gamma"])
@QUIET
def test_other_families(family):
    X, eta, rng = design(80, 4)
    model, y, log_likelihood = simulated(family, eta, rng)
    agrees(fa.ep(model(X, y, **PRIORS)), enumerated(4, sampled(X, log_likelihood)))


@pytest.mark.parametrize("family", ["NegativeBinomial", "Gamma"])
def test_a_learned_shape_is_recovered_beside_the_slopes(family):
    X, _, rng = design(3000, 12)
    y = simulated(family, 1 + X[:, :2] @ [0.5, -0.3], rng)[1]
    post = fa.ep(getattr(fa, family)(X, y, prior=fa.SpikeSlab(2)))
    assert_array_equal(post.inclusion[1:] > 0.5, np.arange(12) < 2)
    assert abs(post.hyper.mean[0] - 3) < 3 * post.hyper.sd[0] < 1


@pytest.mark.parametrize("family", [fa.Linear, fa.Logistic])
@QUIET
def test_a_few_slopes_are_found_among_many(family):
    X, _, rng = design(100, 600, correlation=0.1)
    eta = X[:, :3] @ [3.0, -3.0, 3.0] + rng.logistic(size=100)
    post = fa.ep(family(X, eta if family is fa.Linear else eta > 0, prior=fa.SpikeSlab(3)))
    assert_array_equal(post.inclusion[1:] > 0.5, np.arange(600) < 3)
    shown = [line.split()[0] for line in str(post).splitlines()[4:8]]
    assert set(shown) == {"intercept", "x0", "x1", "x2"}


@pytest.mark.parametrize("shape", [(40, 150), (4000, 700)])
def test_sparse_storage_changes_nothing(shape):
    rng = np.random.default_rng(0)
    X = sparse.random_array(shape, density=max(8 / shape[0], 0.003), rng=rng, format="csr") > 0
    y = rng.poisson(np.exp(X[:, :3] @ [1.5, 1.5, 1.0]))
    first, second = (
        fa.ep(fa.Poisson(each, y, prior=fa.SpikeSlab(3)), tol=0.01) for each in (X, X.toarray())
    )
    assert_allclose(first.inclusion, second.inclusion, atol=0.01)
    assert first.inclusion[1] > 0.5


def test_an_effect_that_is_shared_among_near_copies_is_reported():
    X, _, rng = design(500, 6, correlation=0)
    X[:, 4] = X[:, 1] + 1e-3 * X[:, 4]
    model = fa.Linear(X, X[:, 1] + rng.normal(size=500), noise_sd=1, **PRIORS)
    with pytest.warns(UserWarning, match="'x1', 'x4' have near copies"):
        assert "Keep one" in " ".join(str(fa.ep(model)).split())


@pytest.mark.filterwarnings("ignore:.*near copies")
@pytest.mark.parametrize("seed", range(4))
def test_nearly_equal_columns_converge(seed):
    X, _, rng = design(300, 20, correlation=0.97, seed=seed)
    y = rng.logistic(size=300) < 2 * X[:, 0]
    post = fa.ep(fa.Logistic(X, y, prior=fa.SpikeSlab(2)))
    assert post.converged
    assert_allclose(post.mean[1:].sum(), 2, atol=0.7)


class TestUse:
    X, eta, rng = design(150, 6)
    y = rng.logistic(size=150) < 2 * eta
    prior = fa.SpikeSlab(2)

    @pytest.fixture
    def fitted(self):
        model = fa.Logistic(self.X, self.y, prior=self.prior)
        return model, fa.ep(model)

    def test_units_and_order_do_not_matter(self, fitted):
        X = (self.X * 10.0 ** np.arange(-3, 3) + 50)[:, ::-1]
        post = fa.ep(fa.Logistic(X, self.y, prior=self.prior))
        assert_allclose(post.inclusion[:0:-1], fitted[1].inclusion[1:], atol=2e-3)

    def test_the_units_of_a_linear_response_do_not_matter(self):
        y = self.eta + np.random.default_rng(1).normal(size=150)
        first, second = (fa.ep(fa.Linear(self.X, v, prior=self.prior)) for v in (y, 1e4 * y + 1e7))
        assert_allclose(first.inclusion, second.inclusion, atol=2e-3)

    def test_weights_are_repeats(self):
        counts = np.arange(150) % 3
        repeated = fa.Logistic(self.X.repeat(counts, 0), self.y.repeat(counts), prior=self.prior)
        weighted = fa.Logistic(self.X, self.y, weights=counts, prior=self.prior)
        assert_allclose(fa.ep(weighted).inclusion, fa.ep(repeated).inclusion, atol=2e-3)

    def test_an_empty_column_keeps_its_prior_probability(self):
        post = fa.ep(fa.Logistic(np.c_[self.X, np.zeros(150)], self.y, prior=self.prior))
        assert_allclose(post.inclusion[-1], 2 / 7)

    def test_expecting_every_slope_is_a_normal_prior(self):
        first, second = (
            fa.ep(fa.Logistic(self.X, self.y, prior=prior))
            for prior in (fa.SpikeSlab(6), fa.Normal(0, 1.5, autoscale=True))
        )
        assert_array_equal(first.mean, second.mean)
        assert (first.inclusion == 1).all()
        assert "inclusion" not in str(first)

    def test_by_name_and_again_from_the_prior_as_used(self):
        prior = {("x1", "x2", "x3"): fa.SpikeSlab(1), "x4": fa.Normal(1, 0.1), "x5": fa.Flat()}
        post = fa.ep(fa.Logistic(self.X, self.y, prior=prior))
        assert_array_equal(post.inclusion < 1, [0, 0, 1, 1, 1, 0, 0])
        assert post.prior.expected == 1
        assert_array_equal(fa.ep(fa.Logistic(self.X, self.y, prior=post.prior)).mean, post.mean)

    def test_inclusion_is_saved_and_tabulated(self, fitted, tmp_path):
        post = fitted[1]
        post.save(tmp_path / "post.npz")
        for copy in (fa.load(tmp_path / "post.npz"), pickle.loads(pickle.dumps(post))):
            assert_array_equal(copy.inclusion, post.inclusion)
            assert (str(copy), repr(copy.prior)) == (str(post), repr(post.prior))
        table = post.summary(terms=["x3", "x1"], exp=True)
        assert_array_equal(table.to_pandas().inclusion, post.inclusion[[4, 2]])
        assert f"{post.inclusion[4]:.3f}" in str(table)

    def test_loo_is_near_refitting(self, fitted):
        pointwise = fa.loo(*fitted).pointwise
        for row in np.argsort(pointwise)[[2, 20, 75]]:
            model = fa.Logistic(self.X, self.y, weights=np.arange(150) != row, prior=self.prior)
            share = fa.ep(model).predict(self.X[[row]])[0]
            assert_allclose(pointwise[row], np.log(share if self.y[row] else 1 - share), rtol=0.05)

    def test_what_needs_a_density_names_ep(self, fitted):
        model, post = fitted
        calls = [partial(method, model) for method in (fa.laplace, fa.vi, fa.mcmc)]
        calls += [partial(fa.mcmc, model, start=post), partial(model.loss, post.mean)]
        for call in [*calls, partial(fa.check, model, post), partial(fa.elbo, model, post)]:
            with pytest.raises(ValueError, match=r"point mass at zero.*fa\.ep"):
                call()
        with pytest.raises(ValueError, match=r"fa\.ep, which does not serve Softmax"):
            fa.Softmax(self.X, np.arange(150) % 3, prior=self.prior)

    def test_forgetting_and_updating_are_refused(self, fitted):
        with pytest.raises(ValueError, match="forget needs a Gaussian prior"):
            fitted[1].forget(0.5)
        with pytest.raises(ValueError, match="SpikeSlab cannot be updated"):
            fa.Logistic(self.X, self.y, prior=fitted[1])

    def test_wrong_arguments_are_refused(self):
        for expected in (0, -1, np.nan, "5", [1, 2], True):
            with pytest.raises(ValueError, match="expected must be one positive number"):
                fa.SpikeSlab(expected)
        with pytest.raises(ValueError, match="sd must be positive"):
            fa.SpikeSlab(sd=0)
        with pytest.raises(ValueError, match=r"expects 7 slopes .* only 6 columns"):
            fa.Logistic(self.X, self.y, prior=fa.SpikeSlab(7))


def test_a_saved_file_keeps_its_meaning():
    post = fa.load(Path(__file__).parents[1] / "saving" / "version2" / "spike_slab.npz")
    again = fa.ep(fa.Logistic(TestUse.X, TestUse.y, prior=post.prior))
    assert post.prior.expected == 2
    assert_allclose(post.inclusion, again.inclusion, atol=2e-3)


@pytest.mark.parametrize("seed", [0, 2])
def test_many_strong_slopes_are_not_taken_for_noise(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 500))
    y = X[:, :20] @ rng.choice([-2, 2], 20) + rng.normal(size=100)
    post = fa.ep(fa.Linear(X, y, prior=fa.SpikeSlab(20)))
    assert np.flatnonzero(post.inclusion[1:] > 0.9).tolist() == list(range(20))
    assert abs(post.hyper.mean[0] - 1) < 3 * post.hyper.sd[0]
