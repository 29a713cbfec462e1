"""NumPyro on logistic regression: full-covariance SVI, and NUTS. Compilation is never timed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoMultivariateNormal
from numpyro.infer.hmc import hmc

from bench.harness import Solver, Timing, time_once

# The best of a grid over particles, the rate, its decay, Adam's betas and the first scale.
PARTICLES, FIRST_RATE, LAST_RATE, BETAS, FIRST_SCALE = 16, 0.03, 0.0006, (0.8, 0.9), 0.01
STEPS = tuple(round(100 * 2 ** (k / 3)) for k in range(7))


def _log_likelihood(w, X, y):
    eta = X @ w[1:] + w[0]
    return y @ eta - jax.nn.softplus(eta).sum()


def _model(X, y):
    w = numpyro.sample("w", distributions.Normal().expand([X.shape[1] + 1]).to_event(1))
    numpyro.factor("y", _log_likelihood(w, X, y))


def svi_solver(problem):
    """Adam in one compiled loop, in float32, under N(0, 1) priors. Gives the mean and scale."""
    data = jnp.asarray(problem.X, jnp.float32), jnp.asarray(problem.y, jnp.float32)
    start = init_to_value(values={"w": jnp.zeros(problem.X.shape[1] + 1, jnp.float32)})
    guide = AutoMultivariateNormal(_model, init_loc_fn=start, init_scale=FIRST_SCALE)

    def optimiser(steps):
        adam = numpyro.optim.Adam(
            lambda step: FIRST_RATE * (LAST_RATE / FIRST_RATE) ** (step / steps), *BETAS
        )
        return SVI(_model, guide, adam, Trace_ELBO(PARTICLES))

    @jax.jit
    def fit(steps, X, y):
        svi = optimiser(steps)
        state = svi.init(jax.random.key(0), X, y)
        state = jax.lax.fori_loop(0, steps, lambda _, old: svi.update(old, X, y)[0], state)
        found = svi.get_params(state)
        return found["auto_loc"], found["auto_scale_tril"]

    optimiser(1).init(jax.random.key(0), *data)  # the guide must meet the model outside jit
    jax.block_until_ready(fit(1, *data))
    return Solver("NumPyro SVI", lambda steps: jax.block_until_ready(fit(steps, *data)), STEPS)


@partial(jax.jit, static_argnames="warmup")
def _chain(X, y, prior_sd, draws, out, warmup):
    def potential(w):
        return jnp.sum((w / prior_sd) ** 2) / 2 - _log_likelihood(w, X, y)

    start, step = hmc(potential, algo="NUTS")
    state = start(jnp.zeros(len(prior_sd)), warmup, dense_mass=True, rng_key=jax.random.key(0))

    def advance(i, carry):
        state = step(carry[0])
        return state, carry[1].at[jnp.maximum(i - warmup, 0)].set(state.z)

    return jax.lax.fori_loop(0, warmup + draws, advance, (state, out))[1]


def nuts(X, y, prior_sd, draws):
    """A long chain's draws, with the time of an ordinary run: 1,000 to warm up and 4,000 draws."""
    with jax.enable_x64(True):
        data, out = jax.device_put((X, y, prior_sd)), jnp.zeros((draws, len(prior_sd)))

        def run(count):
            return np.asarray(_chain(*data, count, out, warmup=1000))

        chain = run(draws)
        seconds = time_once(lambda: run(4000)).seconds
    ess = float(effective_sample_size(chain[None]).min())
    return Timing(seconds, chain, "NumPyro NUTS", error=ess**-0.5)
