"""Entropy, cross-entropy and KL divergence, of Gaussians and of discrete distributions."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import MOST_SQUARE, as_real
from fastapprox._types import Array
from fastapprox.design.inputs import check_indexes
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import LOG_2PI, Form, units
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.recentred import Recentred, variances_in
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import using_threads

# How far a sum of probabilities may be from 1: what single precision loses, but no typing error.
_SUM_SLACK = 1e-5


def entropy(p: Gaussian | ArrayLike) -> Any:
    """The entropy H(p) = -E[log p], in nats.

    Parameters
    ----------
    p : Gaussian or array_like of shape (..., K)
        A Gaussian, such as a posterior, or probabilities that sum to 1 along the last axis.

    Returns
    -------
    float or ndarray of shape (...)

    Examples
    --------
    >>> import fastapprox as fa
    >>> round(fa.entropy([0.5, 0.5, 0.0]), 4)
    0.6931
    """
    if isinstance(p, Gaussian):
        return float(p.entropy())
    chances = _probabilities(p, "p")
    return _expectation(chances, -_log(chances))


def cross_entropy(p: Gaussian | ArrayLike, q: Gaussian | ArrayLike) -> Any:
    """The cross-entropy H(p, q) = -E[log q] under ``p``, in nats. It equals H(p) + KL(p, q).

    Parameters
    ----------
    p, q : Gaussian or array_like of shape (..., K)
        As for `kl_divergence`.

    Returns
    -------
    float or ndarray of shape (...)
    """
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        return float(_expected_square(p, q) + q.dim * LOG_2PI - q._form.log_det) / 2
    chances, other = _discrete_pair(p, q)
    return _expectation(chances, -_log(other))


def kl_divergence(p: Gaussian | ArrayLike, q: Gaussian | ArrayLike) -> Any:
    """The Kullback-Leibler divergence KL(p, q) = E[log p - log q] under ``p``, in nats.

    Parameters
    ----------
    p, q : Gaussian or array_like of shape (..., K)
        Two Gaussians of one dimension, or two arrays of probabilities that sum to 1 along the last
        axis. The other axes broadcast.

    Returns
    -------
    float or ndarray of shape (...)
        Infinite if ``p`` has mass where ``q`` has none.

    Notes
    -----
    If either Gaussian is diagonal, no square matrix is formed for it and any size is served.
    Otherwise the limit is 20,000 dimensions. With an implicit posterior the result is an estimate,
    as its ``sd`` and ``log_evidence`` are.

    Examples
    --------
    >>> import fastapprox as fa
    >>> fa.kl_divergence(fa.Gaussian([0.0], scale=[1.0]), fa.Gaussian([2.0], scale=[1.0]))
    2.0
    """
    # Rounding can take the divergence of two nearly equal distributions below zero.
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        excess = _expected_square(p, q) - p.dim
        return max(float(excess + (p._form.log_det - q._form.log_det)) / 2, 0.0)
    chances, other = _discrete_pair(p, q)
    divergence = _expectation(chances, _log(np.where(chances > 0, chances, 1.0)) - _log(other))
    return max(divergence, 0.0) if isinstance(divergence, float) else np.maximum(divergence, 0.0)


def _expected_square(p: Gaussian, q: Gaussian) -> float:
    """The mean under ``p`` of the squared distance from ``q``'s mean, in ``q``'s sds."""
    _check_comparable(p, q)
    q._check_density()
    shear = p._centring.seen_from(q._centring)
    gap = shear.to_user(p._theta) - q._theta
    with using_threads():
        return float(gap @ q._form.times(gap)) + _trace(p._form, q._form, shear)


def _trace(p: Form, q: Form, shear: Centring) -> float:
    """The trace of ``q``'s precision times ``p``'s covariance; ``shear`` takes p's axes to q's."""
    if p.independent:
        seen = q if shear.centre is None else Recentred(q, shear)
        return float(p.variances() @ seen.precision_diagonal())
    if q.independent:
        return float(variances_in(p, shear) @ q.precision_diagonal())
    if p.dim > MOST_SQUARE:
        raise ValueError(
            f"p and q both have correlations, so comparing them takes one solve for each of their "
            f"{p.dim:,} dimensions; the limit is {MOST_SQUARE:,}. Compare marginals, as in "
            "p.marginal(indices)."
        )
    total = 0.0
    for part in tiles(p.dim):
        left, right = map(shear.to_user, p.factors(units(p.dim, np.r_[part])))
        total += float(np.vdot(left, q.times(right)))
    return total


def _check_comparable(p: Gaussian, q: Gaussian) -> None:
    if p.dim != q.dim:
        raise ValueError(
            f"p has {p.dim} dimensions and q has {q.dim}. Compare the parameters that they share, "
            "as in p.marginal(indices)."
        )
    if len({len(g._centring.centre) for g in (p, q) if g._centring.centre is not None}) > 1:
        raise ValueError(
            "p and q are posteriors of models with different numbers of columns, so their "
            "coefficients do not correspond. Compare two fits to the same columns."
        )
    first, second = (list(g._labels or ()) for g in (p, q))
    if first != second and set(first) == set(second):
        raise ValueError(
            "p and q name the same parameters in different orders. Put them in one order, as "
            "q.marginal(p.names) does."
        )


def _discrete_pair(p: Any, q: Any) -> tuple[Array, Array]:
    if isinstance(p, Gaussian) or isinstance(q, Gaussian):
        raise TypeError(
            "p and q must be two Gaussians or two arrays of probabilities, not one of each."
        )
    check_indexes(p=p, q=q)
    chances = _probabilities(p, "p")
    other = _probabilities(q, "q")
    sides = zip(chances.shape[-2::-1], other.shape[-2::-1], strict=False)
    if chances.shape[-1] != other.shape[-1] or any(a != b and 1 not in (a, b) for a, b in sides):
        raise ValueError(
            f"p has shape {chances.shape} and q has shape {other.shape}. Give both the same "
            "outcomes, along the last axis; the other axes must broadcast."
        )
    return chances, other


def _probabilities(value: Any, name: str) -> Array:
    chances = np.array(as_real(value, name), dtype=np.float64, ndmin=1)
    for index in np.argwhere(~((chances >= 0) & (chances < np.inf)))[:1]:
        raise ValueError(
            f"{name} is {chances[tuple(index)]} at position {', '.join(map(str, index))}. "
            "Probabilities must be finite and not negative."
        )
    total = chances.sum(axis=-1, keepdims=True)
    for index in np.argwhere(np.abs(total - 1) > _SUM_SLACK)[:1]:
        row = f"[{', '.join(map(str, index[:-1]))}]" if chances.ndim > 1 else ""
        advice = f"A joint table is one distribution: pass {name}.ravel()."
        if not np.isclose(total.sum(), 1):
            advice = "Give a probability for every outcome, and divide counts by their total."
        raise ValueError(f"{name}{row} sums to {total[tuple(index)]:.6g}, not 1. {advice}")
    return chances / total


def _log(chances: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(chances)


def _expectation(chances: Array, values: Array) -> Any:
    """An outcome of probability zero adds nothing, even if its value is infinite."""
    total = (chances * np.where(chances > 0, values, 0.0)).sum(axis=-1) + 0.0  # never -0.0
    return total if total.ndim else float(total)
