"""The result of a Gaussian approximation."""

from typing import Any

from fastapprox._arguments import as_count
from fastapprox._cached import cached
from fastapprox._types import Array, Seed
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.results.export import to_xarray
from fastapprox.results.forgetting import forget
from fastapprox.results.result import Result


class Posterior(Result, Gaussian):
    """A Gaussian approximation to a posterior, from `fit`, `laplace`, `vi`, `ep` or `load`.

    Attributes
    ----------
    method : {"laplace", "vi", "ep"}
    covariance : {"full", "diagonal", "implicit"}
        The form used.
    log_evidence : float
        Laplace's estimate, the ELBO, or EP's estimate. NaN under a flat prior.
    log_evidence_se : float
        Its Monte Carlo standard error; 0 where nothing is random.
    converged : bool
    n_iter : int
    n_obs : int or None
        Rows of data.
    classes : ndarray or None
        The labels, in order.
    prior : Normal, Flat, SpikeSlab, Gaussian or None
        The slopes' prior as used.
    hyper : Hyper
        The hyperparameters that the fit learned, if any.
    """

    def __init__(self) -> None:
        raise TypeError("A Posterior comes from fa.fit, fa.laplace, fa.vi, fa.ep or fa.load.")

    @property
    def _forecast(self) -> Any:
        return self._predictor

    @property
    def _normal_outputs(self) -> bool:
        return getattr(self._predictor, "linearised", False)

    @cached
    def sd_se(self) -> Array:
        """Standard error of each `sd`: zero unless the covariance is implicit."""
        errors = self._form.sd_se()
        errors[self._centring.intercepts(self.dim)] = 0  # these sds come from exact solves
        return frozen(errors)

    def forget(self, keep: float) -> "Posterior":
        """The posterior with the weight of its data times ``keep``, to follow what drifts.

        Parameters
        ----------
        keep : float
            1 changes nothing, and 0 gives the first prior of the chain of updates. Applied at
            each update, it leaves a memory of about 1 / (1 - keep) of them.

        Returns
        -------
        Posterior
            With no evidence. Its group sds are unchanged, but the next update holds them less
            firmly.
        """
        return self._wrap(forget(self._record, keep))

    def without_rows(self) -> "Posterior":
        """The same posterior, less any training rows that it keeps for its next update.

        Its summary says if a pickle would hold any; `save` leaves them out by itself. An update
        that needs them says so. The implicit form, and the full one with more columns than rows,
        hold ``X`` as part of the covariance, and go on doing so.

        Returns
        -------
        Posterior
        """
        return self._wrap(self._record.without_rows())

    def to_xarray(self, draws: int = 1000, seed: Seed = None) -> Any:
        """Draws in the layout that ArviZ takes.

        Parameters
        ----------
        draws : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.Dataset
            With dimensions ``chain`` and ``draw``.
        """
        return to_xarray(self._record, self.sample(as_count(draws, "draws"), seed)[None])
