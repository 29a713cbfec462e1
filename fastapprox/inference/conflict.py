"""How far a batch of data contradicts the Gaussian that is its prior."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastapprox._types import Array
from fastapprox.priors.prior import GaussianPrior

# A batch counts as at least this share of the posterior's precision. A smaller one is lost in the
# fit's tolerance, and such a batch matters only as far as it moves the posterior.
_LEAST_SHARE = 0.01


class Conflict(NamedTuple):
    """The distance between what the prior expected and what the batch says.

    Attributes
    ----------
    sds : float
        Its square is at most a chi-squared variable, if both come from the same parameters.
    freedom : int
        That variable's degrees of freedom.
    """

    sds: float = 0.0
    freedom: int = 0

    @property
    def is_significant(self) -> bool:
        """Whether chance gives it less than once in 10,000 batches."""
        return self.sds > 3 + math.sqrt(self.freedom)

    @property
    def is_gross(self) -> bool:
        """Whether it is also beyond what a roughly right model, as with overdispersion, gives."""
        return self.sds > 8 + 2 * math.sqrt(self.freedom)

    @property
    def message(self) -> str:
        """For a gross one."""
        return (
            f"These rows contradict the prior by {self.sds:,.0f} sds, so the result may suit "
            "neither them nor the earlier data. Check their units, coding and offsets. If the "
            "rows are sorted, shuffle them; if the truth drifts, pass prior=post.forget(keep)."
        )


def conflict_with(
    prior: GaussianPrior, mean: Array, solve: Callable[[Array], Array] | None, observations: int
) -> Conflict:
    """Along the contrast in which the mean moved most, in prior sds.

    That move's variance is the prior's less the posterior's. ``solve`` multiplies by the
    posterior's covariance; without it the whole of the prior's is taken, which errs low.
    """
    half_square, contrast = prior.penalty(mean)
    square = 2 * float(half_square)
    if not square > 0:
        return Conflict()
    share = 1.0
    if solve is not None:
        share = max(1 - float(contrast @ solve(contrast)) / square, _LEAST_SHARE)
    return Conflict(math.sqrt(square / share), min(len(mean), observations))
