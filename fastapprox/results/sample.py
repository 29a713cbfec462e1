"""The result of Markov chain Monte Carlo."""

from typing import Any, NoReturn

import numpy as np

from fastapprox._arguments import as_count
from fastapprox._types import Array, Seed
from fastapprox.gaussian.chains import Chains
from fastapprox.inference.diagnostics import diagnose
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.results.export import to_xarray
from fastapprox.results.result import Result


class Sample(Result, Chains):
    """Draws from a posterior, from `mcmc` or `load`.

    It answers what a `Posterior` answers, from its draws: intervals are their quantiles, and
    `sample` picks among them. It has no density, and its ``log_evidence`` is NaN.

    Attributes
    ----------
    converged : bool
        Whether the chains agree, reached the effective sample size asked for, and never diverged.
    """

    def __init__(self) -> None:
        raise TypeError("A Sample comes from fa.mcmc or fa.load.")

    @property
    def ess(self) -> Array:
        """Each coefficient's effective sample size: that of the bulk, as ArviZ gives it."""
        return frozen(self._ess)

    @property
    def rhat(self) -> Array:
        """Each coefficient's rank-normalised split R-hat, which is near 1 if the chains agree."""
        return frozen(self._rhat)

    @property
    def divergences(self) -> int:
        """How many trajectories broke down. With any, the draws may have missed a region."""
        return self._divergences

    @property
    def sd_se(self) -> Array:
        """Roughly, the Monte Carlo standard error of each `sd`."""
        with using_threads():
            effective = np.maximum(diagnose(self._chains).spread_ess, 1)
        return np.square(self._points - self.mean[:, None]).std(1) / (2 * self.sd * effective**0.5)

    def forget(self, keep: float) -> NoReturn:
        """Refuse, since draws have no density to temper.

        Parameters
        ----------
        keep : float
        """
        raise TypeError(
            "Draws cannot be a prior, so they cannot forget. Run the chain of updates with "
            "fa.laplace, fa.vi or fa.ep."
        )

    def to_xarray(self, draws: int | None = None, seed: Seed = None) -> Any:
        """The chains, in the layout that ArviZ takes.

        Parameters
        ----------
        draws : int, optional
            At most this many in all, evenly spaced along each chain. By default, every draw.
        seed : int or numpy.random.Generator, optional
            Unused, since nothing is drawn. It is taken so that any result can be passed one.

        Returns
        -------
        xarray.Dataset
            With dimensions ``chain`` and ``draw``. Sampled hyperparameters are in ``hyper``.
        """
        _, chains, length = self._chains.shape
        count = length if draws is None else min(as_count(draws, "draws", chains) // chains, length)
        kept = np.arange(count) * length // count
        dataset = to_xarray(self._record, self._chains[..., kept].transpose(1, 2, 0))
        if (hyper := self.hyper._draws._points).shape[1] == chains * length:
            values = hyper.reshape(-1, chains, length)[..., kept].transpose(1, 2, 0)
            dataset["hyper"] = ("chain", "draw", "hyperparameter"), values
            dataset.coords["hyperparameter"] = self.hyper.names
        return dataset
