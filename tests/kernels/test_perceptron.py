"""The network kernels, against the same sums in float64 NumPy."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.special import log_softmax

from fastapprox.kernels import perceptron
from fastapprox.kernels.perceptron import Batches, Examples, Penalty

CASES = [
    ((2, 5, 1), perceptron.REAL),
    ((1, 3, 1, 4, 1), perceptron.BINARY),
    ((3, 4, 3), perceptron.MULTICLASS),
    ((2, 1), perceptron.BINARY),
]


def problem(sizes, link, spread=1.0):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(90), rng.normal(size=(90, sizes[0]))])
    y = np.eye(max(2, sizes[-1]))[rng.integers(max(2, sizes[-1]), size=90), : sizes[-1]]
    dim = sum((1 + inputs) * outputs for inputs, outputs in pairwise(sizes))
    state = np.array([spread * rng.normal(size=dim), rng.uniform(-3, -1, dim)])
    normals = rng.standard_normal(2000, np.float32)
    batches = Batches(rng.integers(90, size=(2, 77)), normals, np.array([3, 500]))
    return Examples(np.array(sizes), link, X.astype("f"), y.astype("f")), state, batches


def naive_loss(data, state, batches):
    total = 0.0
    for rows, used in zip(batches.rows, batches.starts, strict=True):
        a, y, first = data.X[rows].astype(float), data.y[rows], 0
        for inputs, units in pairwise(data.sizes):
            last = first + (1 + inputs) * units
            mean, log_sd = state[:, first:last].reshape(2, -1, units)
            noise = batches.normals[used : used + units * len(rows)].reshape(units, -1).T
            z = a @ mean + np.sqrt(a**2 @ np.exp(2 * log_sd)) * noise
            a, first = np.column_stack([np.ones(len(z)), np.tanh(z)]), last
            used += noise.size
        if data.link == perceptron.REAL:
            total += np.square(z - y).sum() / 2
        elif data.link == perceptron.BINARY:
            total += (np.logaddexp(0, z) - y * z).sum()
        else:
            total -= (y * log_softmax(z, axis=1)).sum()
    return total


def differences(function, state):
    steps = 1e-6 * np.eye(state.size).reshape(-1, *state.shape)
    return (
        np.reshape([function(state + h) - function(state - h) for h in steps], state.shape) / 2e-6
    )


@pytest.mark.parametrize(("sizes", "link"), CASES)
def test_the_loss_and_its_gradient_in_the_means(sizes, link):
    data, state, batches = problem(sizes, link)
    gradient = np.zeros(state.shape[1])
    loss = perceptron.expected_loss(data, state, batches, gradient)
    assert loss == pytest.approx(naive_loss(data, state, batches), rel=1e-5)
    expected = differences(lambda moved: naive_loss(data, moved, batches), state)[0]
    np.testing.assert_allclose(gradient, expected, 1e-4, 1e-3)


@pytest.mark.parametrize(("sizes", "link"), CASES)
def test_saturated_units_and_outputs(sizes, link):
    data, state, batches = problem(sizes, link, spread=200.0)
    loss = perceptron.expected_loss(data, state, batches, np.empty(0))
    assert loss == pytest.approx(naive_loss(data, state, batches), rel=1e-3)


@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize(("sizes", "link"), CASES)
def test_a_step_is_adams_on_the_elbo(sizes, link, coupled):
    data, state, (rows, normals, starts) = problem(sizes, link)
    batch, dim = Batches(rows[:1], normals, starts[:1]), state.shape[1]
    mean, precision = np.linspace(-1, 1, dim), 2 * np.eye(dim) + 0.5 * coupled
    coupling = (precision * (1 - np.eye(dim)))[: dim * coupled]

    def minus_elbo(state):
        gap, variances = state[0] - mean, np.exp(2 * state[1])
        prior = gap @ precision @ gap + precision.diagonal() @ variances
        return 3 * naive_loss(data, state, batch) + prior / 2 - state[1].sum()

    gradient, moved, total = differences(minus_elbo, state), state.copy(), np.ones_like(state)
    prior, moments = Penalty(mean, precision.diagonal().copy(), coupling), np.zeros((2, 2 * dim))
    perceptron.adam_steps(data, batch, 3.0, prior, 0.01 + 0 * state, 0, moved, moments, total)
    np.testing.assert_allclose(10 * moments[0], gradient.ravel(), 1e-4, 2e-3)
    np.testing.assert_allclose(moved, state - 0.01 * np.sign(gradient), atol=1e-6)
    np.testing.assert_allclose(total, 1 + moved)
