"""What the models of two outcomes share."""

from typing import Any

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.families.responses import log_factorial, read_classes, read_counts
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.glm.model import RegressionModel
from fastapprox.priors.stated import Flat, GroupPrior, Normal


class BinaryModel(RegressionModel):
    """A model of two labels, or of successes in trials."""

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        trials: Any = None,
        classes: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        vectors = {"weights": weights, "offset": offset, "trials": trials}
        self._build(
            X, y, intercept, Stated(prior, intercept_prior, group_prior), classes, **vectors
        )

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        if trials is None:
            return read_classes(y, rows, classes, binary=True, order=self._order)
        if classes is not None:
            raise ValueError("With trials, y counts successes and has no classes. Leave them out.")
        return _read_successes(y, trials, rows)


def _binomial_constants(share: Array, trials: Array) -> Array:
    successes = np.rint(share * trials)
    logs = log_factorial(np.array([successes, trials - successes, trials]))
    return logs[0] + logs[1] - logs[2]


def _read_successes(y: Any, trials: Any, rows: Rows) -> Outcome:
    """Each row's share of successes."""
    trials = read_counts(trials, "trials", rows, "For other weights, use weights=.")
    successes = read_counts(y, "y", rows, "With trials, pass the successes, not their proportion.")
    refuse_where(successes > trials, successes, "y", "That exceeds trials, of which y is a part.")
    return Outcome(rows.place(successes / np.maximum(trials, 1)), None, trials, _binomial_constants)
