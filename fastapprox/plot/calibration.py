"""A picture of observed responses against their predictions."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv, stdtrit

from fastapprox._arguments import as_count, as_fraction, as_vector, listing
from fastapprox._types import Array
from fastapprox.design.inputs import check_indexes
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.plot.axes import axes_or_new, check_result, legend
from fastapprox.plot.responses import read_responses
from fastapprox.results.effects import quantity
from fastapprox.results.result import Result
from fastapprox.results.rows import complete_rows, row_counts

_MOST_CLASSES = 10  # beyond this, they are pooled


def calibration(
    post: Result,
    X: Any,
    y: Any,
    *,
    bins: int = 10,
    level: float = 0.95,
    weights: Any = None,
    offset: Any = None,
    groups: str = "fitted",
    ax: Any = None,
) -> Any:
    """The mean of ``y`` against that of its prediction, in bins of rows that are predicted alike.

    A calibrated model's points lie on the diagonal. Use rows that the fit did not see.

    Parameters
    ----------
    post : Posterior or Sample
    X, offset, groups
        As for `Posterior.predict`, but in memory.
    y : array_like of shape (n,)
        Labels or numbers; for a model fitted with ``trials``, each row's successes or their share.
        It is the response as a formula writes it: for ``log(price) ~ x``, the logs.
    bins : int
        They hold about equal numbers of observations, but equal predictions share one.
    level : float
        Of the interval around each bin's observed mean.
    weights
        As for `Posterior.effect`.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_result(post)
    check_indexes(X=X, y=y)
    bins = as_count(bins, "bins")
    level = as_fraction(level, "level")
    X, vectors, _ = complete_rows(post._predictor, X, y=y, weights=weights, offset=offset)
    predicted = np.asarray(post.predict(X, offset=vectors["offset"], groups=groups))
    y, shares = read_responses(post, X, vectors["y"], len(predicted))
    counts = row_counts(post._predictor, X, len(y), vectors["weights"]).values
    predicted = predicted.reshape(len(y), -1)
    spoken, labels = quantity(post._record, predicted.shape[1])
    observed = (
        _indicators(y, post.classes.tolist(), labels)
        if post.classes is not None
        else as_vector(y, "y")[:, None]
    )
    if len(labels) > _MOST_CLASSES:
        counts = counts.repeat(len(labels))
        predicted = predicted.reshape(-1, 1)
        observed = observed.reshape(-1, 1)
        labels = []
    interval = _clopper_pearson if shares else _garwood if _has_counts(post) else _student
    present = counts > 0
    ax = axes_or_new(ax)
    for k, (own, seen) in enumerate(zip(predicted.T, observed.T, strict=True)):
        found = _binned(own[present], seen[present], counts[present], bins)
        x = found.predicted
        (line,) = ax.plot(x, found.mean, "o-", label=str(labels[k]) if labels else None)
        ax.vlines(x, *interval(found, (1 - level) / 2), line.get_color())
    ax.axline((x[0], x[0]), slope=1, color="0.5", linewidth=0.8, zorder=0)
    ax.set_xlabel(f"{spoken}, predicted", parse_math=False)
    ax.set_ylabel(f"observed, with {100 * level:g}% interval")
    if len(labels) > 1:
        legend(ax)
    return ax


def _indicators(y: Array, classes: list[Any], shown: list[Any]) -> Array:
    if unknown := [label for label in dict.fromkeys(y.tolist()) if label not in classes]:
        raise ValueError(f"y has {listing(unknown)}, but the classes are {listing(classes)}.")
    return np.column_stack([y == label for label in shown])


def _has_counts(post: Result) -> bool:
    predictor = post._predictor
    return isinstance(predictor, RegressionPredictor) and not predictor.family.noise.is_continuous


class _Bins(NamedTuple):
    """Each one's mean prediction; and its responses' number, sum, and variance about theirs."""

    predicted: Array
    size: Array
    total: Array
    variance: Array

    @property
    def mean(self) -> Array:
        return self.total / self.size


def _binned(predicted: Array, observed: Array, counts: Array, bins: int) -> _Bins:
    edges = np.quantile(predicted, np.arange(1, bins) / bins, method="inverted_cdf", weights=counts)
    edges += 1e-12 * np.abs(predicted).max()  # rounding can part the predictions of equal rows
    codes = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    count = np.bincount(codes, counts)
    total = np.bincount(codes, counts * observed)
    x = np.bincount(codes, counts * predicted) / count
    residuals = observed - predicted - (total / count - x)[codes]
    variance = np.bincount(codes, counts * np.square(residuals)) / np.maximum(count - 1, 1)
    return _Bins(x, count, total, variance)


def _clopper_pearson(bins: _Bins, tail: float) -> tuple[Array, Array]:
    """The ends of an interval for a probability, each with this chance beyond it."""
    low, rest = (
        np.where(a > 0, betaincinv(np.where(a > 0, a, 1), bins.size - a + 1, tail), 0)
        for a in (bins.total, bins.size - bins.total)
    )
    return low, 1 - rest


def _garwood(bins: _Bins, tail: float) -> tuple[Array, Array]:
    """For a Poisson mean. Overdispersed events count as fewer and larger ones."""
    size = np.maximum(bins.variance / np.where(bins.total > 0, bins.mean, np.inf), 1)
    events = bins.total / size
    low = np.where(events > 0, gammaincinv(events, tail), 0)
    high = gammaincinv(events + 1, 1 - tail)
    return size * low / bins.size, size * high / bins.size


def _student(bins: _Bins, tail: float) -> tuple[Array, Array]:
    """For any other mean. A bin of one observation has none."""
    half = stdtrit(np.maximum(bins.size - 1, 1), 1 - tail) * np.sqrt(bins.variance / bins.size)
    half[bins.size <= 1] = np.nan
    return bins.mean - half, bins.mean + half
