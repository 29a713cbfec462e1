"""A picture of the average response as one column is set to each value."""

from typing import Any

import numpy as np

from fastapprox._arguments import as_fraction, as_vector
from fastapprox.gaussian.draws import central
from fastapprox.plot.axes import axes_or_new, caption, check_result, label_levels, legend
from fastapprox.plot.grid import are_times, occurring
from fastapprox.results.effects import Question, quantity
from fastapprox.results.result import Result

_POINTS = 25
_MOST_LEVELS = 200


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
    if are_times(raw.values) and (values is None or len(values) > _MOST_LEVELS):
        values = occurring(raw.values[question.shares > 0])
    elif values is None:
        values = occurring(as_vector(raw.values, f"Column {raw.name!r} of X")[question.shares > 0])
        if len(values) > _POINTS and not raw.has_steps:
            values = np.linspace(values[0], values[-1], _POINTS)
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
        if values is not raw.levels and len(values) > 1:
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
