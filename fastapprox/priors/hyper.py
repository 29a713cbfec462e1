"""The posterior of a model's hyperparameters."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._layout import Layout, estimate_cells
from fastapprox._types import Array, Seed
from fastapprox.gaussian.draws import Draws
from fastapprox.kernels.runtime.jit import frozen


class Hyper:
    """What a fit learned of its hyperparameters, on their natural scale. It prints as a table.

    Parameters
    ----------
    names : sequence of str
    mode : array_like of shape (k,)
    draws : array_like of shape (N, k)
        Equally weighted. A single one stands for values that were held at their mode.

    Attributes
    ----------
    names : list of str
    mode, mean, sd : ndarray of shape (k,)
    """

    def __init__(
        self, names: Sequence[str] = (), mode: ArrayLike = (), draws: ArrayLike = ((),)
    ) -> None:
        self._names, self._mode = tuple(names), np.array(mode, np.float64)
        self._draws = Draws(np.array(draws, np.float64).T)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return self._layout().text() if len(self) else "No hyperparameters were learned."

    def _repr_html_(self) -> str | None:
        return self._layout().html() if len(self) else None

    def _updated(self, later: "Hyper") -> "Hyper":
        """With those that a later fit learned again taken from it, and put last."""
        kept = [i for i, name in enumerate(self._names) if name not in later._names]
        if not (kept and len(later)):
            return later or self
        parts = self._draws._points[kept], later._draws._points
        count = max(part.shape[1] for part in parts)
        # Draws may come sorted, which would correlate the two sets.
        order = np.random.default_rng(0).permutation(count)
        draws = (
            parts[0][:, order % parts[0].shape[1]],
            parts[1][:, np.arange(count) % parts[1].shape[1]],
        )
        names = [*(self._names[i] for i in kept), *later._names]
        return Hyper(names, np.append(self._mode[kept], later._mode), np.vstack(draws).T)

    def _layout(self) -> Layout:
        values = np.column_stack([self.mean, self.sd, self.interval(), self.mode])
        rows = list(map(estimate_cells, self._names, values))
        return Layout(["", "mean", "sd", "2.5%", "97.5%", "mode"], rows, below=self._remarks)

    @property
    def _remarks(self) -> list[str]:
        held = len(self) and not self.sd.all()
        return ["A hyperparameter with an sd of 0 was held at its mode."] * bool(held)

    @property
    def names(self) -> list[str]:
        """The hyperparameters' names."""
        return list(self._names)

    @property
    def mode(self) -> Array:
        """Their most probable values."""
        return frozen(self._mode)

    @property
    def mean(self) -> Array:
        """Their means."""
        return self._draws.mean

    @cached_property
    def sd(self) -> Array:
        """Their sds: 0 for one that was held at its mode."""
        return frozen(self._draws.sd * (np.ptp(self._draws._points, axis=1) > 0))

    def interval(self, level: float = 0.95) -> Array:
        """Central intervals.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (k, 2)
        """
        return self._draws.interval(level)

    def sample(self, size: int, seed: Seed = None) -> Array:
        """Joint draws.

        Parameters
        ----------
        size : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray of shape (size, k)
        """
        return self._draws.sample(size, seed)
