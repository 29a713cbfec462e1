"""How far Laplace's mode is from the posterior mean, and which method comes nearer.

To leading order the mean is at mode - ½ Σ T[Σ], where T[Σ] is the loss's third derivative
contracted with the covariance (Katsevich, arXiv 2306.07262). That holds to about a tenth of itself
up to an sd. Beyond, as near separation, it is no estimate, but it is still large.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import variances_in
from fastapprox.inference.model import Fit, Objective

_STEP = 0.25  # in sds: short enough to stay where a user's function is defined
_PAIRS = (2, 16)  # of gradients, in each round of an estimate
_VI_REACH = 0.5  # sds; a density whose mean is further than this from its mode is too skewed


class MeanError(NamedTuple):
    """An estimate of the largest error among a fit's means.

    Attributes
    ----------
    size : float
        In posterior sds.
    position : int or None
        The coefficient, if the error lies in one.
    centred : bool
        Whether that is an intercept, and the error is in its value at the column means.
    """

    size: float
    position: int | None = None
    centred: bool = False


NO_ERROR = MeanError(0.0)


def largest_shift(shift: Array, form: Form, centring: Centring) -> MeanError:
    """The coefficient that ``shift`` moves by the most sds.

    An intercept counts both as reported and at the column means, where predictions depend on it.
    """
    centred = np.abs(shift) / np.sqrt(form.variances())
    reported = np.abs(centring.to_user(shift)) / np.sqrt(variances_in(form, centring))
    sizes = np.maximum(centred, reported)
    if not np.isfinite(sizes).all():
        return MeanError(math.inf)
    at = int(sizes.argmax())
    return MeanError(float(sizes[at]), at, bool(centred[at] > reported[at]))


class Accuracy:
    """What `fit` and `laplace` ask about a model. This class knows only its loss and gradient."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    @property
    def asks_for_mode(self) -> bool:
        """Whether the prior is flat, which asks for maximum likelihood."""
        return not self.objective.proper

    def first_method(self, covariance: str) -> str:
        """The method that `fit` begins with. Only Laplace's is ever followed by another."""
        return "laplace"

    def better_methods(self, laplace: Fit, error: MeanError) -> Sequence[str]:
        """The methods to try in turn where Laplace's Gaussian will not do."""
        return ("vi",)

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """The error of a converged fit by Laplace's method. Under ``limit`` it may be a bound."""
        dim = self.objective.dim
        rng = np.random.default_rng(0)
        at_mode = self.objective.at_draws(fit.mean[None], True)[1]
        assert at_mode is not None
        for pairs in _PAIRS:
            exact = dim <= pairs
            if exact:
                offsets = fit.form.square_root() * math.sqrt(dim)
            else:
                offsets = fit.form.whitening().color(rng.choice([-1.0, 1.0], (dim, pairs)))
            shifts = self._shifts(fit, offsets, at_mode[0])
            if not np.isfinite(shifts).all():
                return MeanError(math.inf)
            error = largest_shift(shifts.mean(1), fit.form, Centring())
            if exact:
                break
            standard_error = shifts.std(1, ddof=1) / math.sqrt(pairs)
            noise = largest_shift(standard_error, fit.form, Centring()).size
            if error.size + 2 * noise < limit:
                break
        return error

    @np.errstate(all="ignore")
    def _shifts(self, fit: Fit, offsets: Array, at_mode: Array) -> Array:
        """-½ Σ T[d, d] for each column d of ``offsets``, by a second difference of gradients."""
        steps = _STEP * offsets.T
        points = np.vstack([fit.mean + steps, fit.mean - steps])
        losses, gradients = self.objective.at_draws(points, True)
        assert gradients is not None
        if not np.isfinite(losses).all():  # the density ends within a step of its mode
            return np.full(offsets.shape, np.inf)
        above, below = np.split(gradients, 2)
        third = (above + below - 2 * at_mode) / _STEP**2
        return -fit.form.solve(np.ascontiguousarray(third.T)) / 2

    def too_skewed(self, laplace: Fit, fit: Fit) -> int | None:
        """A coefficient whose posterior no Gaussian suits, judged from a better method's fit."""
        moved = largest_shift(fit.mean - laplace.mean, fit.form, Centring())
        return moved.position if moved.size > _VI_REACH else None
