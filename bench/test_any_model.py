"""VI for a `Density` and a `Network` against NumPyro, as time to the same ELBO.

Both sides' Gaussians are scored here by plain Monte Carlo, on the same draws. NumPyro is given the
fewest steps that bring it near our ELBO, and particles and a rate tuned on a coarse grid. The
peer's error is how far it is still behind, in nats.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, log_softmax
from sklearn.datasets import load_digits, make_moons

import fastapprox as fa
from bench import harness
from bench.peers import numpyro_svi
from bench.peers.numpyro_svi import Tuning

pytestmark = pytest.mark.full  # NumPyro takes ten seconds to compile each

SCHOOLS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])


def schools_density(w, y, sigma):
    mu, tau, z = w[:, 0], w[:, 1], w[:, 2:]
    residual = (y - mu[:, None] - tau[:, None] * z) / sigma
    return -0.5 * (residual**2 + z**2).sum(axis=1) - mu**2 / 50 - np.log1p(tau**2 / 25)


def schools_gradient(w, y, sigma):
    mu, tau, z = w[:, :1], w[:, 1:2], w[:, 2:]
    pull = (y - mu - tau * z) / sigma**2
    by_tau = (pull * z).sum(axis=1, keepdims=True) - 2 * tau / (25 + tau**2)
    return np.hstack([pull.sum(axis=1, keepdims=True) - mu / 25, by_tau, pull * tau - z])


def robust_density(w, X, y):
    """Student's t noise with 4 degrees of freedom and scale exp(w[0])."""
    residual = (y - w[:, 1:] @ X.T) * np.exp(-w[:, :1])
    return -2.5 * np.log(4 + residual**2).sum(axis=1) - len(y) * w[:, 0] - 0.5 * (w**2).sum(axis=1)


def robust_gradient(w, X, y):
    residual = (y - w[:, 1:] @ X.T) * np.exp(-w[:, :1])
    pull = 5 * residual / (4 + residual**2)
    by_scale = (pull * residual).sum(axis=1, keepdims=True) - len(y)
    return np.hstack([by_scale, pull @ X * np.exp(-w[:, :1])]) - w


def network_density(w, X, y, sizes, sds):
    first, last = np.split(w, [(1 + sizes[0]) * sizes[1]], axis=1)
    first, last = first.reshape(len(w), -1, sizes[1]), last.reshape(len(w), -1, sizes[2])
    logits = np.tanh(X @ first[:, 1:] + first[:, :1]) @ last[:, 1:] + last[:, :1]
    if sizes[2] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=2)
    likelihood = log_softmax(logits, axis=2)[:, np.arange(len(y)), y].sum(axis=1)
    return likelihood - 0.5 * ((w / sds) ** 2).sum(axis=1)


def scorer(log_density, dim, draws):
    """The ELBO, up to a constant, of a mean and a scale."""
    white = np.random.default_rng(1).standard_normal((draws // 2, dim))
    parts = np.array_split(np.vstack([white, -white]), 50)

    def elbo(mean, scale):
        mean, scale = np.asarray(mean, float), np.asarray(scale, float)
        offsets = (part * scale if scale.ndim == 1 else part @ scale.T for part in parts)
        expected = sum(log_density(mean + offset).sum() for offset in offsets) / draws
        return expected + np.log(scale if scale.ndim == 1 else scale.diagonal()).sum()

    return elbo


def race(trial, work, fit, elbo, nats, *peer_arguments, target=1):
    ours = trial.time(fit)
    post = ours.result
    assert post.converged
    reached = elbo(post.mean, post.sd if post.covariance == "diagonal" else post.scale)
    work, peer = f"{work}, to within {nats:g} nats", None
    if trial.peers:
        solver, compiling = numpyro_svi.solver(*peer_arguments)
        peer = harness.fastest([solver], lambda q: reached - elbo(*q), accuracy=nats, patience=20)
        peer.error = max(peer.error, 0.0)
    trial.versus(work, ours, peer, target, table="any-model")
    if peer:  # Our kernels are compiled once for all models, and cached on disk.
        cold = replace(
            peer, seconds=peer.seconds + compiling, name=f"{peer.name}, with compilation"
        )
        trial.versus(work, ours, cold, 1, table="any-model")


def schools_case():
    def fit():
        bounds = [(None, None), (0, None)] + [(None, None)] * 8
        options = {"grad": schools_gradient, "args": tuple(SCHOOLS), "vectorized": True}
        return fa.vi(fa.Density(schools_density, np.ones(10), bounds=bounds, **options))

    def free_density(z):
        w = np.column_stack([z[:, 0], np.exp(z[:, 1]), z[:, 2:]])
        return schools_density(w, *SCHOOLS) + z[:, 1]

    start = {"mu": 1.0, "tau": 1.0, "z": np.ones(8)}
    return (
        fit,
        scorer(free_density, 10, 200_000),
        0.01,
        numpyro_svi.eight_schools,
        SCHOOLS,
        start,
        True,
    )


def robust_case():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 30)) + rng.normal(size=(1000, 1))
    y = X @ rng.normal(size=30) / 5 + rng.standard_t(4, 1000)

    def fit():
        options = {"grad": robust_gradient, "args": (X, y), "vectorized": True}
        return fa.vi(fa.Density(robust_density, np.zeros(31), **options))

    elbo = scorer(lambda w: robust_density(w, X, y), 31, 20_000)
    return fit, elbo, 0.1, numpyro_svi.robust_regression, (X, y), {"w": np.zeros(31)}, True


def network_case(X, y, outputs, first_sd, last_sd, *, draws, nats, batch):
    """The prior is fixed, so that both sides maximise one function. `nats` is 1% of the ELBO."""
    sizes = X.shape[1], 32, outputs
    counts = [32, 32 * sizes[0], outputs, 32 * outputs]
    sds = np.repeat([1, first_sd, 1, last_sd], counts)
    prior = fa.Normal(0, np.repeat([first_sd, last_sd], counts[1::2]))
    standard = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
    spread = np.repeat([sizes[0] + 1, sizes[0] + 1, 33, 33], counts) ** -0.5
    start = {"w": spread * np.random.default_rng(0).normal(size=len(sds))}
    elbo = scorer(lambda w: network_density(w, standard, y, sizes, sds), len(sds), draws)
    model = numpyro_svi.network(sizes, sds, batch)
    return (
        lambda: fa.vi(fa.Network(X, y, prior=prior)),
        elbo,
        nats,
        model,
        (standard, y),
        start,
        False,
    )


def test_eight_schools(trial):
    race(trial, "Density, full VI: eight schools", *schools_case(), Tuning(64, 0.2))


def test_robust_regression(trial):
    race(
        trial,
        "Density, full VI: Student-t regression, 1,000 x 30",
        *robust_case(),
        Tuning(16, 0.04),
    )


def test_network_on_moons(trial):
    case = network_case(
        *make_moons(1000, noise=0.2, random_state=0), 1, 2.0, 2.0, draws=2000, nats=2, batch=128
    )
    race(trial, "Network, diagonal VI: two moons, 1,000 x 2", *case, Tuning(1, 0.1), target=3)


def test_network_on_moons_by_held_out_loss(trial):
    X, y = make_moons(1000, noise=0.2, random_state=0)
    fit, _, _, *peer = network_case(X, y, 1, 2.0, 2.0, draws=2, nats=2, batch=128)
    new, labels = make_moons(2000, noise=0.2, random_state=1)
    new = (new - X.mean(axis=0)) / X.std(axis=0)
    white = np.random.default_rng(1).standard_normal((250, 129))

    def held_out(mean, sd):
        """The predictions' log likelihood for each new row."""
        p = 0.0
        for w in np.asarray(mean) + np.asarray(sd) * np.vstack([white, -white]):
            first = w[:96].reshape(3, 32)
            p += expit(np.tanh(new @ first[1:] + first[0]) @ w[97:] + w[96]) / 500
        return np.log(np.where(labels, p, 1 - p)).mean()

    work = "Network, diagonal VI: two moons, by held-out loss a row"
    race(trial, work, fit, held_out, 0.001, *peer, Tuning(1, 0.1), target=3)


def test_network_on_digits(trial):
    case = network_case(*load_digits(return_X_y=True), 10, 0.5, 1.0, draws=500, nats=10, batch=256)
    race(trial, "Network, diagonal VI: digits, 1,797 x 64", *case, Tuning(1, 0.15))
