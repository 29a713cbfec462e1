"""Observed responses, on the scale of their predictions."""

from typing import Any

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array
from fastapprox.results.result import Result
from fastapprox.results.rows import knows_trials, read_trials
from fastapprox.tabular.labels import as_labels


def read_responses(post: Result, X: Any, y: Any, n: int) -> tuple[Array, bool]:
    """``y``, with successes as shares of their trials; and whether its mean is a probability."""
    y = np.ravel(as_labels(y))
    if len(y) != n or not n:
        raise ValueError(f"X has {n} rows and y has {len(y)}. Pass some, as many of each.")
    if "trials" not in post._predictor.arguments:
        return y, post.classes is not None
    # A share comes from a division, so it is a float even if it is 0 or 1.
    may_be_shares = y.dtype.kind == "f" and not (y > 1).any()
    if may_be_shares and ((y % 1 > 0).any() or not knows_trials(post._predictor, X)):
        return y, True
    remedy = "Pass y as each row's share of successes, y / trials."
    trials = read_trials(post._predictor, X, n, None, remedy)
    assert trials is not None
    if may_be_shares and (trials[y == 1] > 1).any():
        raise ValueError(
            "y holds only 0.0 and 1.0, which could be successes or their shares. Pass the "
            "successes as integers."
        )
    refuse_where(y > trials, y, "y", "That exceeds trials, of which y is a part.")
    return y / np.maximum(trials, 1), True
