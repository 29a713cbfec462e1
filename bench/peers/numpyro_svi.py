"""NumPyro's SVI on any model: Adam with a falling rate, in one compiled loop, in float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_value
from numpyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal

from bench.harness import Solver, time_once

STEPS = tuple(round(100 * 2 ** (k / 2)) for k in range(21))


class Tuning(NamedTuple):
    particles: int
    rate: float  # the first; the last is `fall` times this
    fall: float = 0.02
    scale: float = 0.1  # the guide's first sd


def eight_schools(y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal().expand([8]).to_event(1))
    numpyro.sample("y", dist.Normal(mu + tau * z, sigma).to_event(1), obs=y)


def robust_regression(X, y):
    w = numpyro.sample("w", dist.Normal().expand([X.shape[1] + 1]).to_event(1))
    numpyro.sample("y", dist.StudentT(4, X @ w[1:], jnp.exp(w[0])).to_event(1), obs=y)


def network(sizes, sds, batch=None):
    """One hidden layer, with the weights in fastapprox's order. `X` is standardised."""
    inputs, hidden, outputs = sizes

    def model(X, y):
        w = numpyro.sample("w", dist.Normal(0, jnp.asarray(sds, jnp.float32)).to_event(1))
        first = w[: (1 + inputs) * hidden].reshape(-1, hidden)
        last = w[(1 + inputs) * hidden :].reshape(-1, outputs)
        if batch:  # With replacement, which is far cheaper here than a subsampled plate.
            rows = jax.random.randint(numpyro.prng_key(), [batch], 0, len(y))
        X, labels = (X[rows], y[rows]) if batch else (X, y)
        logits = jnp.tanh(X @ first[1:] + first[0]) @ last[1:] + last[0]
        kind = (
            dist.Categorical(logits=logits) if outputs > 1 else dist.Bernoulli(logits=logits[:, 0])
        )
        numpyro.factor("y", kind.log_prob(labels).sum() * len(y) / len(labels))

    return model


def _compile(model, data, start, full, tuning):
    start = init_to_value(values={k: jnp.asarray(v, jnp.float32) for k, v in start.items()})
    family = AutoMultivariateNormal if full else AutoDiagonalNormal
    guide = family(model, init_loc_fn=start, init_scale=tuning.scale)

    def optimiser(steps):
        adam = numpyro.optim.Adam(
            lambda step: tuning.rate * tuning.fall ** (step / steps), 0.9, 0.99
        )
        return SVI(model, guide, adam, Trace_ELBO(tuning.particles))

    @jax.jit
    def fit(steps, state, *data):
        svi = optimiser(steps)
        svi.constrain_fn = first.constrain_fn
        state = jax.lax.fori_loop(0, steps, lambda _, old: svi.update(old, *data)[0], state)
        found = svi.get_params(state)
        return found["auto_loc"], found["auto_scale_tril" if full else "auto_scale"]

    first = optimiser(1)
    state = first.init(jax.random.key(0), *data)  # its time counts as compilation
    jax.block_until_ready(fit(1, state, *data))
    return lambda steps: jax.block_until_ready(fit(steps, state, *data))


def solver(model, data, start, full, tuning):
    """A `Solver` that gives the mean and scale, and the seconds that it took to compile."""
    data = [jnp.asarray(a, jnp.float32 if a.dtype.kind == "f" else jnp.int32) for a in data]
    jax.clear_caches()  # so that no case gains from the one before
    compiled = time_once(lambda: _compile(model, data, start, full, tuning))
    return Solver("NumPyro SVI", compiled.result, STEPS), compiled.seconds
