"""NumPyro's NUTS and nutpie on one logistic regression, with or without random intercepts.

Each runs a chain on every core, in its usual variants. Compilation is never timed.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
import nutpie
from numpyro.infer.hmc import hmc
from nutpie.compiled_pyfunc import from_pyfunc
from threadpoolctl import threadpool_limits

from fastapprox.kernels.runtime.cores import allowed_cores

CHAINS = allowed_cores()


class Posterior(NamedTuple):
    """N(0, 1) coefficients. Each factor's effects have an sd that is exponential with mean 1.

    The sampled vector has the coefficients, the effects over their sd, and the log sds.
    """

    X: np.ndarray  # with its column of ones
    y: np.ndarray
    levels: np.ndarray  # (factors, n), numbered on from one factor to the next
    factor: np.ndarray  # of each level

    @property
    def dim(self):
        return self.X.shape[1] + len(self.factor) + len(self.levels)

    def natural(self, draws):
        """With the effects and sds on their own scale."""
        w, z, logs = np.split(draws, np.cumsum([self.X.shape[1], len(self.factor)]), -1)
        return np.concatenate([w, z * np.exp(logs)[..., self.factor], np.exp(logs)], -1)


@numba.njit(nogil=True, fastmath=True)
def _log_density(point, X, y, levels, factor):
    d, end = X.shape[1], len(point) - len(levels)
    w, z, sds = point[:d], point[d:end], np.exp(point[end:])
    eta, effects = X @ w, z * sds[factor]
    value = (point[end:] - sds).sum() - point[:end] @ point[:end] / 2
    gradient, by_effect = np.concatenate((-point[:end], 1 - sds)), np.zeros(len(z))
    for i in range(len(y)):
        own = eta[i]
        for f in range(len(levels)):
            own += effects[levels[f, i]]
        tail = np.exp(-abs(own))
        value += y[i] * own - max(own, 0) - np.log(1 + tail)
        eta[i] = y[i] - (1 if own > 0 else tail) / (1 + tail)
        for f in range(len(levels)):
            by_effect[levels[f, i]] += eta[i]
    gradient[:d] += eta @ X
    for j, f in enumerate(factor):
        gradient[d + j] += by_effect[j] * sds[f]
        gradient[end + f] += by_effect[j] * effects[j]
    return value, gradient


def _nutpie(posterior, draws, **variant):
    model = from_pyfunc(
        posterior.dim,
        lambda: lambda point: _log_density(point, *posterior),
        lambda *_: lambda point: {"point": point.copy()},
        [np.dtype(float)],
        [(posterior.dim,)],
        ["point"],
    )
    options = {"chains": CHAINS, "seed": 0, "progress_bar": False, **variant}
    _log_density(np.zeros(posterior.dim), *posterior)

    def run():
        with threadpool_limits(1):
            trace = nutpie.sample(model, draws=draws, save_warmup=False, **options)
        return trace.posterior["point"].to_numpy()

    return run


@partial(jax.jit, static_argnames="dense")
def _chain(posterior, key, steps, out, dense):
    X, y, levels, factor = posterior
    d, end, warmup = X.shape[1], X.shape[1] + len(factor), 500

    def potential(point):
        eta, sds = X @ point[:d], jnp.exp(point[end:])
        if len(levels):
            eta += (point[d:end] * sds[factor])[levels].sum(0)
        prior = point[:end] @ point[:end] / 2 + (sds - point[end:]).sum()
        return prior + jax.nn.softplus(eta).sum() - y @ eta

    start, step = hmc(potential, algo="NUTS")
    state = start(jnp.zeros(posterior.dim), warmup, dense_mass=dense, rng_key=key)

    def advance(i, carry):
        state = step(carry[0])
        return state, carry[1].at[jnp.maximum(i - warmup, 0)].set(state.z)

    return jax.lax.fori_loop(0, steps * (warmup + len(out)), advance, (state, out))[1]


def _numpyro(posterior, draws, dense):
    def chain(seed, steps=1):
        with jax.enable_x64(True):
            out = jnp.zeros((draws, posterior.dim))
            return np.asarray(_chain(posterior, jax.random.key(seed), steps, out, dense))

    def run():
        with ThreadPoolExecutor(CHAINS) as pool:
            return np.array(list(pool.map(chain, range(CHAINS))))

    chain(0, steps=0)
    return run


def samplers(posterior, draws):
    """Names, and functions that give at least ``draws`` draws, of shape (chains, each, dim)."""
    each = max(draws // CHAINS, 100)
    yield "nutpie", _nutpie(posterior, each)
    yield "nutpie, low rank", _nutpie(posterior, each, low_rank_modified_mass_matrix=True)
    yield "NumPyro", _numpyro(posterior, each, False)
    if posterior.dim <= 100:
        yield "NumPyro, dense", _numpyro(posterior, each, True)
