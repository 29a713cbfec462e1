"""Pictures of what a posterior says about data: calibration, and the effect of a column."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from fastapprox._arguments import as_count, as_fraction, as_vector, listing
from fastapprox._types import Array
from fastapprox.design.inputs import check_indexes
from fastapprox.gaussian.draws import central
from fastapprox.gaussian.gaussian import normal_quantile
from fastapprox.plot.axes import axes_or_new, caption, check_result, label_levels, legend
from fastapprox.plot.responses import read_responses
from fastapprox.results.effects import Question, quantity
from fastapprox.results.result import Result
from fastapprox.results.rows import complete_rows, row_counts

_POINTS = 25
_MOST_LEVELS = 200
_MOST_CLASSES = 10  # beyond this, calibration pools them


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
    present = counts > 0
    ax = axes_or_new(ax)
    for k, (own, seen) in enumerate(zip(predicted.T, observed.T, strict=True)):
        x, mean, ends = _binned(own[present], seen[present], counts[present], bins, level, shares)
        (line,) = ax.plot(x, mean, "o-", label=str(labels[k]) if labels else None)
        ax.vlines(x, *ends, line.get_color())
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


def _binned(
    predicted: Array, observed: Array, counts: Array, bins: int, level: float, shares: bool
) -> tuple[Array, Array, Array]:
    """Each bin's mean prediction and observation, and Clopper-Pearson's or the normal interval."""
    edges = np.quantile(predicted, np.arange(1, bins) / bins, method="inverted_cdf", weights=counts)
    edges += 1e-12 * np.abs(predicted).max()  # rounding can part the predictions of equal rows
    codes = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    count = np.bincount(codes, counts)
    total = np.bincount(codes, counts * observed)
    x = np.bincount(codes, counts * predicted) / count
    mean = total / count
    if shares:
        pairs = ((total, count - total + 1), (count - total, total + 1))
        low, rest = (
            np.where(a > 0, betaincinv(np.where(a > 0, a, 1), b, (1 - level) / 2), 0)
            for a, b in pairs
        )
        return x, mean, np.array([low, 1 - rest])
    squares = np.bincount(codes, counts * np.square(observed - predicted - (mean - x)[codes]))
    half = normal_quantile(level) * np.sqrt(squares / count / np.maximum(count - 1, 1))
    return x, mean, np.array([mean - half, mean + half])


def effect(
    post: Result,
    X: Any,
    column: str | int,
    *,
    level: float = 0.95,
    weights: Any = None,
    offset: Any = None,
    groups: str | None = None,
    ax: Any = None,
) -> Any:
    """The mean response, averaged over the rows of ``X``, as one column is set to each value.

    Differences along it are those of `Posterior.effect`.

    Parameters
    ----------
    post : Posterior or Sample
    X, column, weights, offset, groups
        As for `Posterior.effect`. A number runs over its range in ``X``.
    level : float
        The probability inside the band.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_result(post)
    level = as_fraction(level, "level")
    question = Question.read(post._record, X, column, weights, offset, groups)
    raw = question.column
    values: Any = raw.levels
    if values is None:
        values = np.unique(as_vector(raw.values, f"Column {raw.name!r} of X")[question.shares > 0])
        values = values if len(values) <= _POINTS else np.linspace(values[0], values[-1], _POINTS)
    elif len(values) > _MOST_LEVELS:
        raise ValueError(
            f"{raw.name!r} has {len(values):,} levels, too many to draw. Use plot.coefficients."
        )
    means = question.means(post._record, len(values))
    draws = np.stack([question.held_at(means, value) for value in values], 1)
    spoken, labels = quantity(post._record, len(draws))
    ax = axes_or_new(ax)
    for k, own in enumerate(draws):
        label = str(labels[k]) if labels else None
        ends = post._as_student(central(own, level), level).T
        if raw.levels is None and len(values) > 1:
            (line,) = ax.plot(values, own.mean(1), label=label)
            ax.fill_between(values, *ends, color=line.get_color(), alpha=0.25, lw=0)
        else:
            x = np.arange(len(values)) + 0.5 * (k - (len(draws) - 1) / 2) / len(draws)
            (line,) = ax.plot(x, own.mean(1), "o", label=label)
            ax.vlines(x, *ends, line.get_color())
            label_levels(ax, list(map(str, values)))
    ax.set_xlabel(raw.name, parse_math=False)
    ax.set_ylabel(f"{spoken}, averaged, with {100 * level:g}% band", parse_math=False)
    caption(ax, question.phrase)
    if len(draws) > 1:
        legend(ax)
    return ax
