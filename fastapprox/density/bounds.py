"""Log and logit transforms that free bounded parameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.inference.model import Predictor


def read_pairs(bounds: Any, dim: int) -> tuple[Array, Array]:
    """Lower and upper limits, infinite where open, from pairs or a `scipy.optimize.Bounds`."""
    if bounds is None:
        return np.full(dim, -np.inf), np.full(dim, np.inf)
    try:
        if hasattr(bounds, "lb"):
            bounds = zip(*(np.broadcast_to(b, dim) for b in (bounds.lb, bounds.ub)), strict=True)
        pairs = list(bounds)
        if dim == 1 and len(pairs) == 2 and all(np.ndim(limit) == 0 for limit in pairs):
            pairs = [pairs]
        pairs = [(None, None) if pair is None else pair for pair in pairs]
        low = np.array([_limit(limit, -np.inf) for limit, _ in pairs])
        high = np.array([_limit(limit, np.inf) for _, limit in pairs])
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"bounds must hold a (low, high) pair for each of the {dim} parameters, with None for "
            "an open end."
        ) from error
    for i in np.flatnonzero(~(low <= high)):
        raise ValueError(f"bounds[{i}] is ({low[i]:g}, {high[i]:g}), but low must be below high.")
    return low, high


def _limit(value: Any, if_open: float) -> float:
    return if_open if value is None else float(np.asarray(value).item())


def read_bounds(bounds: Any, dim: int) -> tuple[Array, Array]:
    """As `read_pairs`, with one pair for each parameter and room between its limits."""
    low, high = read_pairs(bounds, dim)
    if len(low) != dim:
        raise ValueError(
            f"bounds has {len(low)} pairs for {dim} parameters. Give (None, None) for a free one."
        )
    for i in np.flatnonzero(low == high):
        raise ValueError(
            f"bounds[{i}] is ({low[i]:g}, {high[i]:g}), but low must be below high. To fix a "
            "parameter, make it a constant of the function."
        )
    return low, high


def sigmoid(z: Array) -> Array:
    """1 / (1 + exp(-z)), with all its digits in both tails."""
    tail = np.exp(-np.abs(z))
    return np.where(z < 0, tail, 1.0) / (1 + tail)


@dataclass(frozen=True, eq=False)
class Bounds(Predictor):
    """The map from free parameters ``z`` to bounded ones ``w``, along the last axis.

    It is ``low + exp(z)`` or ``high - exp(z)`` for one limit, and a scaled sigmoid for two.
    """

    low: Array
    high: Array
    names: tuple[str, ...]

    def constrain(self, draws: Array) -> Array:
        """``w`` for each ``z``, in a new array."""
        w = np.array(draws, dtype=np.float64, order="C")
        one, two = self._kinds
        if one.size:
            edge, sign = self._edge(one)
            w[..., one] = edge + sign * np.exp(w[..., one])
        if two.size:
            z = w[..., two]
            low = self.low[two]
            high = self.high[two]
            # From the nearest of the limits and their middle, to keep digits.
            gap = (high - low) * sigmoid(-np.abs(z))
            middle = (low + high) / 2 + (high - low) / 2 * np.tanh(z / 2)
            w[..., two] = np.where(np.abs(z) < 1, middle, np.where(z < 0, low + gap, high - gap))
        return w

    def constrained_names(self) -> dict[int, str]:
        """Position and plain name of each bounded parameter."""
        return {int(i): self.names[i] for i in np.sort(np.concatenate(self._kinds))}

    def free(self, w: Array) -> Array:
        """``z`` for one ``w`` strictly inside the bounds."""
        z = w.copy()
        one, two = self._kinds
        z[one] = np.log(np.abs(w[one] - self._edge(one)[0]))
        inner = w[two]
        low = self.low[two]
        high = self.high[two]
        offset = 2 * inner - (low + high)
        z[two] = np.sign(offset) * np.log1p(np.abs(offset) / np.minimum(inner - low, high - inner))
        return z

    def free_names(self) -> list[str]:
        """Names that say which transform was applied."""
        names = list(self.names)
        for i, name in self.constrained_names().items():
            low = self.low[i]
            high = self.high[i]
            above = name if low == 0 else f"{name} {'-' if low > 0 else '+'} {abs(low):g}"
            if np.isinf(high):
                names[i] = f"log({above})"
            elif np.isinf(low):
                names[i] = f"log(-{name})" if high == 0 else f"log({high:g} - {name})"
            elif high - low == 1:
                names[i] = f"logit({above})"
            else:
                names[i] = f"logit({above if low == 0 else f'({above})'} / {high - low:g})"
        return names

    def are_distant(self, z: Array) -> Array:
        """Marks the parameters that have a finite limit of greater size than their value."""
        limits = np.nan_to_num([self.low, self.high], posinf=0, neginf=0)
        return abs(limits).max(0) > abs(self.constrain(z))

    def too_distant(self, i: int) -> ValueError:
        """The error for limits whose transform has too few digits for a parameter's density."""
        return ValueError(
            f"The bounds of {self.names[i]}, ({self.low[i]:g}, {self.high[i]:g}), are so far off, "
            "for the width of its density, that its log or logit has too few digits to describe "
            "it. Leave a distant end open, with None."
        )

    def log_jacobian(self, z: Array) -> Array:
        """The log of the absolute determinant of ``dw/dz``."""
        one, two = self._kinds
        total = z[..., one].sum(axis=-1)
        if two.size:
            size = np.abs(z[..., two])
            width = self.high[two] - self.low[two]
            total += (np.log(width) - size - 2 * np.log1p(np.exp(-size))).sum(axis=-1)
        return total

    def pull_back(self, z: Array, gradient: Array) -> Array:
        """Turn a log density's gradient in ``w`` into that in ``z``, in place."""
        one, two = self._kinds
        gradient = self._stretch(z, gradient)
        gradient[..., one] += 1
        if two.size:
            gradient[..., two] -= np.tanh(z[..., two] / 2)
        return gradient

    def pull_back_hessian(self, z: Array, hessian: Array, gradient: Array) -> Array:
        """A loss's Hessian in ``z``, from its Hessian in ``w`` and its gradient in ``z``."""
        # The first and second derivatives of the log Jacobian.
        first = self.pull_back(z, np.zeros_like(z))
        second = np.zeros_like(z)
        two = self._kinds[1]
        second[two] = -2 * sigmoid(z[two]) * sigmoid(-z[two])
        slope = self.slopes(z)
        return hessian * (slope * slope[:, None]) + np.diag((gradient + first) * first - second)

    def slopes(self, z: Array) -> Array:
        """``dw/dz``."""
        return self._stretch(z, np.ones_like(z))

    def _stretch(self, z: Array, values: Array) -> Array:
        """Multiply by ``dw/dz``, in place."""
        one, two = self._kinds
        if one.size:
            values[..., one] *= self._edge(one)[1] * np.exp(z[..., one])
        if two.size:
            width = self.high[two] - self.low[two]
            values[..., two] *= width * sigmoid(z[..., two]) * sigmoid(-z[..., two])
        return values

    @cached
    def _kinds(self) -> tuple[Array, Array]:
        """Positions with one limit, and with two."""
        below = np.isfinite(self.low)
        above = np.isfinite(self.high)
        return np.flatnonzero(below ^ above), np.flatnonzero(below & above)

    def _edge(self, one: Array) -> tuple[Array, Array]:
        below = np.isfinite(self.low[one])
        return np.where(below, self.low[one], self.high[one]), np.where(below, 1.0, -1.0)
