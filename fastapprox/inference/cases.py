"""New rows as a model has read them, and the draws at which they are evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.noise import Noise
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import run, using_threads

_BLOCK = 2**17  # values in a block of rows by draws, which stays in cache


class Parameters(NamedTuple):
    """Joint draws of all that a fit learned.

    Attributes
    ----------
    theta : ndarray of shape (dim, draws)
        The coefficients, in their distribution's own coordinates.
    hyper : dict
        Each hyperparameter's draws.
    rng : numpy.random.Generator
        For the effects of levels that the fit did not see.
    levels : int or None
        If given, only so many of those are drawn, and further levels take them in turn.
    at_mean : bool
        Whether ``theta`` is the posterior mean, so that those levels stay at theirs.
    """

    theta: Array
    hyper: dict[str, Array]
    rng: np.random.Generator
    levels: int | None = None
    at_mean: bool = False

    @property
    def draws(self) -> int:
        """How many there are."""
        return self.theta.shape[1]

    def first(self, draws: int) -> "Parameters":
        """So many of them, which give new levels the same effects every time."""
        hyper = {name: values[:draws] for name, values in self.hyper.items()}
        return Parameters(self.theta[:, :draws], hyper, np.random.default_rng(1), self.levels)


class Cases(NamedTuple):
    """Rows to predict. In the arrays here, rows are on the first axis and draws on the last.

    Attributes
    ----------
    n : int
    shape : tuple
        Of E[y] for one row: () or (K,).
    outputs : callable
        From `Parameters` to a function that gives a slice of the rows' linear predictors.
    moments : callable
        Gives the mean and sd of each row's, under a Gaussian.
    means : callable
        From linear predictors to E[y].
    noise : Noise
    dispersion : float, ndarray or None
        The noise's parameter, for a fit that did not learn it: a number, or one a row.
    linear : callable
        From ``outputs`` to the linear predictors, where they hold more than those.
    """

    n: int
    shape: tuple[int, ...]
    outputs: Callable[[Parameters], Callable[[slice], Array]]
    moments: Callable[[], tuple[Array, Array]]
    means: Callable[[Array], Array]
    noise: Noise
    dispersion: Any
    linear: Callable[[Array], Array] = np.asarray

    def blocks(self, draws: int) -> list[slice]:
        """Runs of rows whose values at so many draws are small."""
        return tiles(self.n, step=max(8, _BLOCK // (draws * max(self.shape, default=1))))

    def by_blocks(self, draws: int, compute: Callable[[slice], Array]) -> Array:
        """Values for all the rows, from those for each of the `blocks`, which threads share."""
        with using_threads():
            return np.concatenate(run(compute, self.blocks(draws) or [slice(0, 0)]))

    def dispersion_at(self, hyper: dict[str, Array]) -> Any:
        """One for each draw, a column with one for each row, a number, or None if there is none."""
        if self.noise.parameter is None:
            return None
        if self.noise.parameter in hyper:
            return hyper[self.noise.parameter]
        given = self.dispersion
        if given is None:
            raise ValueError(
                f"{self.noise.parameter} was given for each training row, so that of a new row is "
                "unknown. Give it as the name of a column, and pass an X in memory that has that "
                "column; or add your own noise to predict_draws."
            )
        return given[:, None] if np.ndim(given) else given
