"""How far Laplace's mode is from the posterior mean, and which method comes nearer.

To leading order the mean is at mode - ½ Σ T[Σ], where T[Σ] is the loss's third derivative
contracted with the covariance (Katsevich, arXiv 2306.07262). That is close up to half an sd.
Beyond, as near separation, it is no estimate, but it is still large.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.recentred import variances_in
from fastapprox.inference.model import Fit, Objective

_STEP = 0.25  # in sds: short enough to stay where a user's function is defined
_PAIRS = (4, 32)  # of gradients, in each round of an estimate
_LEAST_MOVE = 0.25  # sds
_MOST_SUSPECTS = 3
_MOST_SKEWNESS = 0.6  # beyond, an end of a 95% interval is off by about half an sd
_SKEWNESS_PAIRS = 100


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
    sizes = centred = reported = np.abs(shift) / np.sqrt(form.variances())
    if centring.centre is not None:
        reported = np.abs(centring.to_user(shift)) / np.sqrt(variances_in(form, centring))
        sizes = np.maximum(centred, reported)
    at = int(sizes.argmax())  # which is that of a NaN, if there is one
    if not math.isfinite(sizes[at]):
        return MeanError(math.inf)
    return MeanError(float(sizes[at]), at, bool(centred[at] > reported[at]))


class Accuracy:
    """What `fit` and `laplace` ask about a model. This class knows only its loss and gradient."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    @property
    def asks_for_mode(self) -> bool:
        """Whether the prior is flat, which asks for maximum likelihood."""
        return not self.objective.proper

    @property
    def misleads_laplace(self) -> bool:
        """Whether Laplace's method may learn another prior than the exact evidence would."""
        return False

    @property
    def averages_slowly(self) -> bool:
        """Whether Laplace's error is worth finding before its average over hyperparameters."""
        return False

    def keeps_widths(self, laplace: Fit) -> bool:
        """Whether its sds will do, given that its means do."""
        return True

    def first_method(self, covariance: str) -> str:
        """The method that `fit` begins with. Only Laplace's is ever followed by another."""
        return "laplace"

    def better_methods(self, laplace: Fit) -> Sequence[str]:
        """The methods to try in turn where Laplace's Gaussian will not do."""
        return ("vi",)

    def laplace_error(self, fit: Fit, limit: float) -> MeanError:
        """The error of a converged fit by Laplace's method. Under ``limit`` it may be a bound."""
        return self._error_by_differences(fit, limit, _STEP)

    def _error_by_differences(self, fit: Fit, limit: float, step: float) -> MeanError:
        """From points at ``step`` sds from the mode: by the model's formula, or else gradients."""
        if fit.mean_shift:
            return largest_shift(fit.mean_shift(step), fit.form, Centring())
        dim = self.objective.dim
        for pairs in _PAIRS:
            exact = dim <= pairs + 2  # which is cheaper than the risk of another round
            if exact:
                offsets = fit.form.square_root() * math.sqrt(dim)
            else:
                signs = np.random.default_rng(0).choice([-1.0, 1.0], (dim, pairs))
                offsets = fit.form.whitening().color(signs)
            shifts = self._shifts(fit, offsets, step)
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
    def _shifts(self, fit: Fit, offsets: Array, step: float) -> Array:
        """-½ Σ T[d, d] for each column d of ``offsets``, by a second difference of gradients."""
        steps = step * offsets.T
        points = np.vstack([fit.mean, fit.mean + steps, fit.mean - steps])
        losses, gradients = self.objective.at_draws(points, True)
        assert gradients is not None
        if not np.isfinite(losses).all():  # the density ends within a step of its mode
            return np.full(offsets.shape, np.inf)
        above, below = np.split(gradients[1:], 2)
        third = (above + below - 2 * gradients[0]) / step**2
        return -fit.form.solve(np.ascontiguousarray(third.T)) / 2

    def too_skewed(self, laplace: Fit, fit: Fit) -> int | None:
        """The coefficient of greatest skewness, if that is too great for Gaussian intervals.

        ``fit`` is a better method's. A mean is about half its skewness from the mode, so only
        coefficients that have moved are looked at.
        """
        centring = fit.centring or self.objective.centring
        mode = (laplace.centring or self.objective.centring).to_user(laplace.mean)
        moves = np.abs(centring.to_user(fit.mean) - mode) / np.sqrt(
            variances_in(fit.form, centring)
        )
        for positions in self._by_importance():
            moved = positions[moves[positions] > _LEAST_MOVE]
            if not len(moved):
                continue
            suspects = moved[np.argsort(-moves[moved])[:_MOST_SUSPECTS]]
            skewness = self._skewness(fit, suspects)
            if not skewness.max() <= _MOST_SKEWNESS:  # or it is NaN
                return int(suspects[skewness.argmax()])
        return None

    def _by_importance(self) -> Sequence[Array]:
        """The coefficients' positions, in sets of which the first matters most to users."""
        return [np.arange(self.objective.dim)]

    @np.errstate(all="ignore")
    def _skewness(self, fit: Fit, positions: Array) -> Array:
        """The size of these coefficients' skewness, or of a bend or funnel that does as much harm.

        The part of the gradient that is even about the mean is zero for a Gaussian. For skewness γ
        it is γ (z² - 1) / 2 at z sds, whose mean square is γ² / 2.
        """
        offsets = fit.form.draw(np.random.default_rng(0), _SKEWNESS_PAIRS).T
        points = np.vstack([fit.mean + offsets, fit.mean - offsets])
        losses, gradients = self.objective.at_draws(points, True)
        assert gradients is not None
        above, below = np.split(gradients, 2)
        defined = np.isfinite(losses).reshape(2, -1).all(0)
        if defined.mean() < 0.95:  # the Gaussian reaches well past the density's edge
            return np.full(len(positions), np.inf)
        even = (above + below)[defined].T / 2
        in_sds = fit.form.solve(even)[positions].T / np.sqrt(fit.form.variances()[positions])
        return np.sqrt(2 * np.square(in_sds).mean(0))
