"""The Monte Carlo ELBO of a logistic regression and its gradient, jitted by JAX in float64."""

import jax
import jax.numpy as jnp


def _elbo(mean, scale, key, X, y, draws):
    W = mean[:, None] + jnp.tril(scale) @ jax.random.normal(key, (len(mean), draws))
    eta = X @ W[1:] + W[0]
    likelihood = (y @ eta - jax.nn.softplus(eta).sum(axis=0)).mean()
    kl = (jnp.sum(scale**2) + mean @ mean - len(mean)) / 2 - jnp.log(jnp.diag(scale)).sum()
    return likelihood - kl


def elbo_and_gradient(problem, mean, scale, draws):
    """A function to time. The data are already on the device, and N(0, 1) priors are assumed."""
    compiled = jax.jit(jax.value_and_grad(_elbo, argnums=(0, 1)), static_argnums=5)
    with jax.enable_x64(True):
        arrays = jax.device_put((mean, scale, jax.random.key(0), problem.X, problem.y))

    def run():
        with jax.enable_x64(True):
            return jax.block_until_ready(compiled(*arrays, draws))

    return run
