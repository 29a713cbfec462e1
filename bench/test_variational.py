"""VI against NumPyro, and the Monte Carlo ELBO against JAX. Errors here are in nats."""

import math

import pytest
from sklearn.datasets import load_digits

import fastapprox as fa
from bench import harness, problems, reference
from bench.peers import jax_elbo, numpyro_logistic

PRIORS = {"intercept_prior": fa.Normal(0, 1)}


@pytest.fixture
def problem(trial):
    """With centred columns, our prior at the column means is the peers' prior on the intercept."""
    made = problems.dense(trial.size(100_000), 50)
    return problems.Problem(made.X - made.X.mean(axis=0), made.y)


def test_full_vi(trial, problem):
    def fit():
        post = fa.vi(problem.model(**PRIORS))
        return post, post.sd

    ours = trial.time(fit)
    post, _ = ours.result
    best = reference.best_elbo(problem, post.mean, post.scale)

    def shortfall(q):
        return best - reference.elbo(problem, *q)

    ours.error = abs(shortfall((post.mean, post.scale)))
    assert ours.error < 0.01
    assert post.log_evidence == pytest.approx(best, abs=0.01)
    peer = None
    if trial.peers:
        peer = harness.fastest([numpyro_logistic.svi_solver(problem)], shortfall, accuracy=1.0)
    trial.versus(f"Full VI to within 1 nat, {problem.shape}", ours, peer, 100)


def test_monte_carlo_elbo(trial, problem):
    model = problem.model(**PRIORS)
    post = fa.laplace(model)
    q = fa.Gaussian(post.mean, scale=post.scale)
    exact = reference.elbo(problem, q.mean, q.scale)

    ours = trial.time(lambda: fa.elbo(model, q, draws=64, gradient=True))
    ours.error = abs(ours.result.value - exact)
    assert ours.error < 5 * ours.result.se + 1e-3
    peer = None
    if trial.peers:
        peer = harness.measure(jax_elbo.elbo_and_gradient(problem, q.mean, q.scale, 64))
        peer.name, peer.error = "JAX", abs(float(peer.result[0]) - exact)
        assert peer.error < 4  # six standard errors
    trial.versus(f"ELBO and gradient, 64 draws, {problem.shape}", ours, peer, 5)


def test_softmax_vi(trial):
    model = fa.Softmax(*load_digits(return_X_y=True))
    ours, laplace = trial.time(lambda: fa.vi(model)), harness.measure(lambda: fa.laplace(model))
    post = ours.result
    drawn = fa.elbo(model, post, draws=4000, seed=0)
    assert post.converged
    assert abs(post.log_evidence - drawn.value) < 5 * math.hypot(drawn.se, post.log_evidence_se)
    trial.ratio("Softmax on digits: VI's time over Laplace's", ours, laplace, at_most=20)
