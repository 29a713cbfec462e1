"""Pictures of what a posterior says about data: calibration, and the effect of a column."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from fastapprox._arguments import as_count, as_fraction, as_vector, listing
from fastapprox._types import Array
from fastapprox.design.inputs import check_indexes
from fastapprox.gaussian.draws import central
from fastapprox.gaussian.gaussian import normal_quantile
from fastapprox.plot.axes import axes_or_new, label_levels, legend
from fastapprox.results.columns import raw_column
from fastapprox.results.effects import Averages, quantity
from fastapprox.results.result import Result
from fastapprox.tabular.labels import as_labels

_POINTS, _MOST_LEVELS = 25, 200
_MOST_CLASSES = 10  # beyond this, calibration pools them


def _check_result(post: Any) -> None:
    if not isinstance(post, Result):
        raise TypeError(
            f"post must be a fit, such as fa.laplace(model), not {type(post).__name__}."
        )


def calibration(
    post: Result,
    X: Any,
    y: Any,
    *,
    bins: int = 10,
    level: float = 0.95,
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
        Labels or numbers; for a model fitted with ``trials``, each row's share of successes.
    bins : int
        They hold about equal numbers of rows, but equal predictions share one.
    level : float
        Of the interval around each bin's observed mean.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check_result(post)
    check_indexes(X=X, y=y)
    bins, level = as_count(bins, "bins"), as_fraction(level, "level")
    predicted, y = np.asarray(post.predict(X, offset=offset, groups=groups)), np.ravel(as_labels(y))
    if len(y) != len(predicted) or not len(y):
        raise ValueError(
            f"X has {len(predicted)} rows and y has {len(y)}. Pass some, as many of each."
        )
    predicted = predicted.reshape(len(y), -1)
    spoken, labels = quantity(post._record, predicted.shape[1])
    observed = (
        _indicators(y, post.classes.tolist(), labels)
        if post.classes is not None
        else as_vector(y, "y")[:, None]
    )
    if len(labels) > _MOST_CLASSES:
        predicted, observed, labels = predicted.reshape(-1, 1), observed.reshape(-1, 1), []
    ax = axes_or_new(ax)
    for k, (own, seen) in enumerate(zip(predicted.T, observed.T, strict=True)):
        x, mean, ends = _binned(own, seen, bins, level, post.classes is not None)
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
    predicted: Array, observed: Array, bins: int, level: float, shares: bool
) -> tuple[Array, Array, Array]:
    """Each bin's mean prediction and observation, and Clopper-Pearson's or the normal interval."""
    edges = np.quantile(predicted, np.arange(1, bins) / bins)
    codes = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    count, total = np.bincount(codes), np.bincount(codes, observed)
    x, mean = np.bincount(codes, predicted) / count, total / count
    if shares:
        pairs = ((total, count - total + 1), (count - total, total + 1))
        low, rest = (
            np.where(a > 0, betaincinv(np.maximum(a, 1), b, (1 - level) / 2), 0) for a, b in pairs
        )
        return x, mean, np.array([low, 1 - rest])
    squares = np.bincount(codes, np.square(observed - predicted - (mean - x)[codes]))
    half = normal_quantile(level) * np.sqrt(squares / count / np.maximum(count - 1, 1))
    return x, mean, np.array([mean - half, mean + half])


def effect(
    post: Result,
    X: Any,
    column: str | int,
    *,
    level: float = 0.95,
    offset: Any = None,
    groups: str = "fitted",
    ax: Any = None,
) -> Any:
    """The mean response, averaged over the rows of ``X``, as one column is set to each value.

    Differences along it are those of `Posterior.effect`.

    Parameters
    ----------
    post : Posterior or Sample
    X, column, offset, groups
        As for `Posterior.effect`. A number runs over its range in ``X``.
    level : float
        The probability inside the band.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check_result(post)
    level, raw = as_fraction(level, "level"), raw_column(post._predictor, X, column)
    values: Any = raw.levels
    if values is None:
        values = np.unique(as_vector(raw.values, f"Column {raw.name!r} of X"))
        values = values if len(values) <= _POINTS else np.linspace(values[0], values[-1], _POINTS)
    elif len(values) > _MOST_LEVELS:
        raise ValueError(
            f"{raw.name!r} has {len(values):,} levels, too many to draw. Use plot.coefficients."
        )
    averages = Averages.of(post._record, len(raw.values) * len(values), offset, groups)
    draws = np.stack([averages.over(averages.read(raw.held_at(value))) for value in values], 1)
    (spoken, labels), ax = quantity(post._record, len(draws)), axes_or_new(ax)
    for k, own in enumerate(draws):
        label, ends = str(labels[k]) if labels else None, central(own, level).T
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
    if len(draws) > 1:
        legend(ax)
    return ax
