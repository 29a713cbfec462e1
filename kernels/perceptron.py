"""A tanh perceptron with independent Gaussian weights: its expected loss, and Adam's steps on it.

Each unit's input is drawn in place of its weights, which costs one number a unit and row (the
local reparameterisation of Kingma, Salimans and Welling). That noise dwarfs rounding, so all is in
float32: products go to BLAS, and the loops between them are plain enough for LLVM to vectorise.

Layer ``l`` is a (1 + inputs, outputs) block of the parameters, biases first. Activations have one
row for each unit, and a column for each row of the data.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper

REAL, BINARY, MULTICLASS = range(3)
_ONE = np.float32(1)
_HALF = np.float32(0.5)
# Lambert's continued fraction for tanh, to eleven terms: within 5e-7 if held at this argument.
_TANH_LIMIT = np.float32(7.6)
_NUMERATOR = tuple(map(np.float32, [13749310575, 1964187225, 64324260, 675675, 2145, 1]))
_DENOMINATOR = tuple(map(np.float32, [13749310575, 6547290750, 413513100, 7567560, 45045, 66]))


class Examples(NamedTuple):
    """A network's layer sizes, its kind of output, and its data in float32.

    ``X`` has a leading column of ones, and ``y`` a column for each output.
    """

    sizes: Array
    link: int
    X: Array
    y: Array


class Batches(NamedTuple):
    """For each batch, a row of ``rows`` and the place in ``normals`` where its noise begins."""

    rows: Array
    normals: Array
    starts: Array


class Penalty(NamedTuple):
    """A Gaussian prior, with its precision's diagonal and the rest, which may have no rows."""

    mean: Array
    diagonal: Array
    coupling: Array


@helper
def _tanh(z: np.float32) -> np.float32:
    z = min(max(z, -_TANH_LIMIT), _TANH_LIMIT)
    square = z * z
    numerator = _NUMERATOR[5]
    denominator = _DENOMINATOR[5]
    for k in range(4, -1, -1):
        numerator = numerator * square + _NUMERATOR[k]
        denominator = denominator * square + _DENOMINATOR[k]
    return z * numerator / denominator


@helper
def _tape(sizes: Array, count: int) -> Array:
    """Activations, their squares, noise over sd, and slopes. Layers lie one below the other."""
    return np.ones((4, sizes.sum() + len(sizes), count), np.float32)


@kernel
def _forward(data: Examples, weights: Array, rows: Array, normals: Array, tape: Array) -> None:
    """Fill the tape, for ``weights`` that hold the means and the variances."""
    sizes = data.sizes
    count = len(rows)
    values = tape[0]
    squares = tape[1]
    ratios = tape[2]
    for i in range(1, 1 + sizes[0]):
        for k in range(count):
            values[i, k] = data.X[np.uintp(rows[k]), i]
        for k in range(count):
            squares[i, k] = values[i, k] * values[i, k]
    top = first = used = 0
    for layer in range(len(sizes) - 1):
        height = 1 + sizes[layer]
        units = sizes[layer + 1]
        block = slice(first, first + height * units)
        below = top + height + 1
        out = values[below : below + units]
        ratio = ratios[below : below + units]
        np.dot(weights[0][block].reshape(height, units).T, values[top : top + height], out)
        np.dot(weights[1][block].reshape(height, units).T, squares[top : top + height], ratio)
        z = out.ravel()
        r = ratio.ravel()
        square = squares[below : below + units].ravel()
        noise = normals[used : used + len(z)]
        for k in range(len(z)):
            variance = r[k]
            r[k] = noise[k] / np.sqrt(variance)
            z[k] += r[k] * variance
        if layer < len(sizes) - 2:
            for k in range(len(z)):
                z[k] = _tanh(z[k])
                square[k] = z[k] * z[k]
        top += height
        first += height * units
        used += len(z)


@kernel
def _residuals(data: Examples, rows: Array, tape: Array, scored: bool) -> float:
    """Write the loss's slope in the outputs. Return the loss; of two classes, if ``scored``."""
    units = data.sizes[-1]
    loss = 0.0
    out = tape[0][-units:]
    slope = tape[3][-units:]
    if data.link == REAL:
        for k in range(len(rows)):
            slope[0, k] = out[0, k] - data.y[rows[k], 0]
            loss += 0.5 * slope[0, k] ** 2
    elif data.link == BINARY:
        for k in range(len(rows)):
            slope[0, k] = _HALF * _tanh(_HALF * out[0, k]) + _HALF
        for k in range(len(rows)):
            slope[0, k] -= data.y[rows[k], 0]
        if scored:
            # A log for every 64 rows: no factor exceeds 2, so their product cannot overflow.
            for first in range(0, len(rows), 64):
                product = 1.0
                for k in range(first, min(first + 64, len(rows))):
                    loss += max((1 - 2 * data.y[rows[k], 0]) * out[0, k], 0.0)
                    product *= _ONE + np.exp(-abs(out[0, k]))
                loss += np.log(product)
    else:
        for k in range(len(rows)):
            top = out[0, k]
            total = np.float32(0)
            for u in range(units):
                top = max(top, out[u, k])
            for u in range(units):
                slope[u, k] = np.exp(out[u, k] - top)
                total += slope[u, k]
            for u in range(units):
                slope[u, k] = slope[u, k] / total - data.y[rows[k], u]
                loss += data.y[rows[k], u] * (top - out[u, k])
            loss += np.log(total)
    return loss


@kernel
def _backward(sizes: Array, weights: Array, tape: Array, gradients: Array) -> None:
    """The loss's gradient in the means, and twice that in the variances. It spoils the tape."""
    values = tape[0]
    squares = tape[1]
    ratios = tape[2]
    slopes = tape[3]
    end = tape.shape[1]
    last = weights.shape[1]
    for layer in range(len(sizes) - 2, -1, -1):
        height = 1 + sizes[layer]
        units = sizes[layer + 1]
        block = slice(last - height * units, last)
        top = end - units - 1 - height
        slope = slopes[end - units : end]
        variance_slope = ratios[end - units : end]
        d = slope.ravel()
        r = variance_slope.ravel()
        for k in range(len(d)):
            r[k] *= d[k]
        np.dot(values[top : top + height], slope.T, gradients[0][block].reshape(height, units))
        np.dot(
            squares[top : top + height],
            variance_slope.T,
            gradients[1][block].reshape(height, units),
        )
        if layer:
            hidden = slice(top + 1, top + height)
            np.dot(weights[0][block].reshape(height, units)[1:], slope, slopes[hidden])
            np.dot(weights[1][block].reshape(height, units)[1:], variance_slope, squares[hidden])
            d = slopes[hidden].ravel()
            a = values[hidden].ravel()
            r = squares[hidden].ravel()
            for k in range(len(d)):
                d[k] = (d[k] + a[k] * r[k]) * (_ONE - a[k] * a[k])
        end = top + height
        last -= height * units


@helper
def _set_weights(state: Array, weights: Array) -> None:
    """From the means and log sds in ``state``, to means and variances."""
    for i in range(state.shape[1]):
        weights[0, i] = state[0, i]
        weights[1, i] = np.exp(np.float32(max(2 * state[1, i], -60)))


@kernel
def expected_loss(data: Examples, state: Array, batches: Batches, gradient: Array) -> float:
    """An unbiased estimate of the batches' loss with unit noise, for these means and log sds.

    Its gradient in the means is added to ``gradient``, unless that is empty.
    """
    weights = np.empty(state.shape, np.float32)
    gradients = np.empty(state.shape, np.float32)
    tape = _tape(data.sizes, batches.rows.shape[1])
    loss = 0.0
    _set_weights(state, weights)
    for step in range(len(batches.rows)):
        _forward(data, weights, batches.rows[step], batches.normals[batches.starts[step] :], tape)
        loss += _residuals(data, batches.rows[step], tape, True)
        if len(gradient):
            _backward(data.sizes, weights, tape, gradients)
            for i in range(len(gradient)):
                gradient[i] += gradients[0, i]
    return loss


@kernel
def adam_steps(
    data: Examples,
    batches: Batches,
    weight: float,
    prior: Penalty,
    rates: Array,
    done: int,
    state: Array,
    moments: Array,
    total: Array,
) -> float:
    """Take a step up the ELBO for each batch, whose loss counts ``weight`` times.

    ``state`` holds the means and log sds, ``rates`` their learning rates, and ``moments`` Adam's
    two running averages after ``done`` steps. Each new state is added to ``total``. For a
    regression, it returns the batches' loss with unit noise.
    """
    weights = np.empty(state.shape, np.float32)
    gradients = np.empty(state.shape, np.float32)
    tape = _tape(data.sizes, batches.rows.shape[1])
    slopes = np.empty(state.shape)
    loss = 0.0
    for step in range(len(batches.rows)):
        _set_weights(state, weights)
        _forward(data, weights, batches.rows[step], batches.normals[batches.starts[step] :], tape)
        loss += _residuals(data, batches.rows[step], tape, False)
        _backward(data.sizes, weights, tape, gradients)
        for i in range(state.shape[1]):
            prior_slope = prior.diagonal[i] * (state[0, i] - prior.mean[i])
            slopes[0, i] = weight * gradients[0, i] + prior_slope
            slopes[1, i] = (weight * gradients[1, i] + prior.diagonal[i]) * weights[1, i] - 1
        if len(prior.coupling):
            coupled_slopes = prior.coupling @ (state[0] - prior.mean)
            for i in range(len(coupled_slopes)):
                slopes[0, i] += coupled_slopes[i]
        _adam(slopes.ravel(), rates.ravel(), done + step + 1, state.ravel(), moments, total.ravel())
    return loss


@kernel
def _adam(slopes: Array, rates: Array, count: int, x: Array, moments: Array, total: Array) -> None:
    """Adam's step number ``count``, with the decay rates β₁ = 0.9 and β₂ = 0.99."""
    first = moments[0]
    second = moments[1]
    bias_correction = (1 - 0.99**count) ** 0.5 / (1 - 0.9**count)
    for i in range(len(x)):
        first[i] += 0.1 * (slopes[i] - first[i])
        second[i] += 0.01 * (slopes[i] * slopes[i] - second[i])
        x[i] -= rates[i] * bias_correction * first[i] / np.sqrt(second[i] + 1e-16)
        total[i] += x[i]
