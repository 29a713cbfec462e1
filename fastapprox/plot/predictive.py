"""A picture of the predictive mean along one column."""

from typing import Any

import numpy as np

from fastapprox._arguments import as_fraction, listing
from fastapprox._types import Array
from fastapprox.design.inputs import check_indexes
from fastapprox.gaussian.draws import central
from fastapprox.plot.axes import (
    MOST_MARKS,
    axes_or_new,
    caption,
    check_result,
    label_levels,
    legend,
)
from fastapprox.plot.grid import Grid, grid_along
from fastapprox.plot.responses import read_responses
from fastapprox.results.effects import Means
from fastapprox.results.levels import Levels, key_columns, levels_of_curve
from fastapprox.results.result import Result
from fastapprox.results.rows import complete_rows


def predictive(
    post: Result,
    X: Any,
    y: Any = None,
    *,
    along: str | int | None = None,
    level: float = 0.95,
    offset: float | None = None,
    groups: str | None = None,
    ax: Any = None,
) -> Any:
    """The predictive mean and its credible band, as one column varies.

    Parameters
    ----------
    post : Posterior or Sample
    X : array_like, sparse matrix or data frame
        Gives the range of that column. The others are held at their median, or their most common
        label, by the model's weights; set a column to a constant to hold it elsewhere.
    y : array_like, optional
        Responses to draw at the rows of ``X``. Successes are drawn as shares of their trials.
        They are as a formula writes them: for ``log(price) ~ x``, the logs.
    along : str or int, optional
        The column's name, or in an array its position. Needed if several columns vary.
    level : float
        The probability inside the band, which is for the mean response and not for new data.
    offset : float, optional
        One offset for the whole curve. By default a model's offset column is held at its median.
    groups : {"fitted", "new", "zero"}, optional
        As for `Posterior.predict`. By default the curve is the mean over the population of levels,
        unless ``X`` has just one level, or ``along`` is the grouping column.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_result(post)
    level = as_fraction(level, "level")
    if offset is not None and np.ndim(offset):
        raise ValueError("offset must be one number, which holds along the whole curve.")
    check_indexes(X=X, y=y)
    X, vectors, _ = complete_rows(post._predictor, X, y=y)
    y = vectors["y"]
    path = grid_along(post, X, along)
    levels = levels_of_curve(post._predictor, path.chosen, groups)
    curves, bands = _curves(post, path, level, offset, levels)
    classes = [] if post.classes is None else post.classes.tolist()
    labels = classes[-curves.shape[1] :] or ["mean"]
    ax = axes_or_new(ax)
    colors = []
    for k, label in enumerate(labels):
        if path.levels is None:
            (line,) = ax.plot(path.grid, curves[:, k], label=str(label))
            ax.fill_between(path.grid, *bands[:, k].T, color=line.get_color(), alpha=0.25, lw=0)
        else:
            x = path.grid + 0.5 * (k - (len(labels) - 1) / 2) / len(labels)
            (line,) = ax.plot(x, curves[:, k], "o", label=str(label))
            ax.vlines(x, *bands[:, k].T, line.get_color())
        colors.append(line.get_color())
    if path.levels is not None:
        label_levels(ax, path.levels)
    if y is not None:
        y = read_responses(post, X, y, len(path.observed))[0]
        _responses(ax, path.observed[path.present], y[path.present], classes, colors)
    quantity = f"P({labels[0]})" if len(labels) == 1 else "probability"
    quantity = quantity if classes else "mean response"
    ax.set_xlabel(path.name, parse_math=False)
    ax.set_ylabel(f"{quantity}, with {100 * level:g}% band", parse_math=False)
    if levels.terms:
        caption(ax, levels.phrase + _held_levels(path, levels))
    if len(labels) > 1:
        legend(ax)
    return ax


def _curves(
    post: Result, path: Grid, level: float, offset: float | None, levels: Levels
) -> tuple[Array, Array]:
    """The means, of shape (points, classes or 1), and their bands."""
    points = len(path.grid)
    if levels.averaged:
        means = Means.of(post._record, points, offset, levels)
        draws = means.each(means.read(path.rows))
        return draws.mean(-1), central(draws, level)
    curves = post.predict(path.rows, offset=offset, groups=levels.groups)
    bands = post.predict_band(path.rows, level, offset=offset, groups=levels.groups)
    return curves.reshape(points, -1), bands.reshape(points, -1, 2)


def _held_levels(path: Grid, levels: Levels) -> str:
    """The fitted levels whose curve this is, to end a caption."""
    if levels.groups != "fitted":
        return ""
    fitted = [term for k, term in enumerate(levels.terms) if k not in levels.averaged]
    names = sorted({name for term in fitted for name in key_columns(term)} - {path.name})
    held = ", ".join(f"{name} = {path.rows[name].iloc[0]}" for name in names)
    return f" ({held})" if held else ""


def _responses(ax: Any, x: Array, y: Array, classes: list[Any], colors: list[Any]) -> None:
    """Numbers as dots; two classes as ticks at 0 and 1, and more as a strip of ticks for each."""
    shown = np.random.default_rng(0).permutation(len(y))[:MOST_MARKS]
    x = x[shown]
    y = y[shown]
    style = {"linestyle": "", "alpha": float(np.clip(10 / np.sqrt(len(y)), 0.1, 0.6)), "zorder": 1}
    if not classes:
        ax.plot(x, y, marker=".", color="0.3", **style)
        return
    if unknown := [label for label in dict.fromkeys(y.tolist()) if label not in classes]:
        raise ValueError(f"y has {listing(unknown)}, but the classes are {listing(classes)}.")
    for k, label in enumerate(classes):
        height, color = (k, "0.3") if len(colors) == 1 else (-0.04 * (k + 1), colors[k])
        here = x[y == label]
        ax.plot(here, np.full(len(here), height), marker="|", color=color, **style)
