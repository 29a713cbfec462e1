"""The posterior of a model's hyperparameters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._cached import cached
from fastapprox._later import Later, value_of
from fastapprox._layout import Layout, estimate_cells
from fastapprox._types import Array, Seed
from fastapprox.gaussian.draws import Draws
from fastapprox.kernels.runtime.jit import frozen


def _side_by_side(first: Array, second: Array) -> Array:
    """Joint draws, as rows, from two independent sets of draws that are held as columns."""
    count = max(first.shape[1], second.shape[1])
    # Draws may come sorted, which would correlate the two sets.
    order = np.random.default_rng(0).permutation(count)
    return np.vstack(
        [first[:, order % first.shape[1]], second[:, np.arange(count) % second.shape[1]]]
    ).T


class Hyper:
    """What a fit learned of its hyperparameters, on their natural scale. It prints as a table.

    Parameters
    ----------
    names : sequence of str
    mode : array_like of shape (k,)
    draws : array_like of shape (N, k)
        Equally weighted. A single one stands for values that were held at their mode.
    confidence : array_like of shape (M, k), optional
        Draws whose quantiles are the intervals, where those of ``draws`` are not.
    notes : sequence of str
        On those that ended on a limit.

    Attributes
    ----------
    names : list of str
    mode, mean, sd : ndarray of shape (k,)
    """

    def __init__(
        self,
        names: Sequence[str] = (),
        mode: ArrayLike | Later[Array] = (),
        draws: ArrayLike | Later[Array] = ((),),
        confidence: Array | Later[Array | None] | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self._names = tuple(names)
        self._given = mode, draws, confidence
        self._notes = tuple(notes)

    @cached
    def _mode(self) -> Array:
        return np.array(value_of(self._given[0]), np.float64)

    @cached
    def _draws(self) -> Draws:
        return Draws(np.array(value_of(self._given[1]), np.float64).T)

    @cached
    def _confidence(self) -> Array | None:
        return value_of(self._given[2])

    @property
    def _for_intervals(self) -> Draws:
        return self._draws if self._confidence is None else Draws(self._confidence.T)

    def __reduce__(self) -> tuple[object, ...]:
        return Hyper, (
            self._names,
            self._mode,
            self._draws._points.T,
            self._confidence,
            self._notes,
        )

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
        names = [*(self._names[i] for i in kept), *later._names]
        mode = np.append(self._mode[kept], later._mode)
        draws = _side_by_side(self._draws._points[kept], later._draws._points)
        confidence = None
        if not (self._confidence is None and later._confidence is None):
            confidence = _side_by_side(
                self._for_intervals._points[kept], later._for_intervals._points
            )
        return Hyper(names, mode, draws, confidence, later._notes)

    def _scaled(self, names: Sequence[str], factor: float) -> "Hyper":
        """With any that have these names multiplied by the factor."""
        factors = np.where([name in names for name in self._names], factor, 1)
        confidence = None if self._confidence is None else factors * self._confidence
        draws = factors * self._draws._points.T
        return Hyper(self._names, factors * self._mode, draws, confidence, self._notes)

    def _with_draws(self, names: Sequence[str], points: Array) -> "Hyper":
        """With these draws, as columns, for those named. The others keep their mode."""
        at = [self._names.index(name) for name in names]
        draws = np.tile(self._mode, (points.shape[1], 1))
        draws[:, at] = points.T
        confidence = None
        if self._confidence is not None and len(at) < len(self):
            # Quantiles stand for the draws, whose number differs from that of the others'.
            confidence = self._for_intervals._points.T.copy()
            shares = (np.arange(len(confidence)) + 0.5) / len(confidence)
            confidence[:, at] = np.quantile(points, shares, axis=1)
        return Hyper(self._names, self._mode, draws, confidence, self._notes)

    def _layout(self) -> Layout:
        values = np.column_stack([self.mean, self.sd, self.interval(), self.mode])
        rows = list(map(estimate_cells, self._names, values))
        return Layout(["", "mean", "sd", "2.5%", "97.5%", "mode"], rows, below=self._remarks)

    @property
    def _remarks(self) -> list[str]:
        if self.sd.all():
            return []
        held = "A hyperparameter with an sd of 0 was held at its mode."
        if self._confidence is None:
            return [held]
        return [f"{held} If its prior is flat, its interval is a confidence interval."]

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

    @cached
    def sd(self) -> Array:
        """Their sds: 0 for one that was held at its mode."""
        return frozen(self._draws.sd * (np.ptp(self._draws._points, axis=1) > 0))

    def interval(self, level: float = 0.95) -> Array:
        """Central intervals: credible ones, or under a flat prior, confidence intervals.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (k, 2)
        """
        return self._for_intervals.interval(level)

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
