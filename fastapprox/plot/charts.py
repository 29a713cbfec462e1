"""Pictures of a fit: its coefficients, and its convergence."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastapprox._arguments import as_fraction
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.plot.axes import MOST_MARKS, axes_or_new, labelled, legend
from fastapprox.results.result import Result
from fastapprox.results.selection import intercepts, random_levels, select, uninformed

_MOST_LABELS = 60


def coefficients(
    post: Result | Iterable[Result] | Mapping[str, Result],
    *,
    terms: str | Iterable[str] | None = None,
    level: float = 0.95,
    exp: bool = False,
    sort: bool = False,
    ax: Any = None,
) -> Any:
    """A forest plot: each coefficient's mean and interval.

    Parameters
    ----------
    post : Posterior or Sample, or a list or dict of them
        Several are drawn side by side, matched by name. A dict's keys label them.
    terms : str or list of str, optional
        Names, columns or factors, as in `Posterior.summary`. By default all but the intercept and
        the levels of random factors.
    level : float
        The probability inside each interval.
    exp : bool
        Show odds ratios or rate ratios, on a log axis.
    sort : bool
        Order by the mean. More than 60 coefficients are always sorted, and go unlabelled.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    posts = labelled([post], Result, "post")
    level = as_fraction(level, "level")
    chosen = [_chosen(one, terms) for one in posts.values()]
    means: dict[str, float] = {}
    for one, positions in zip(posts.values(), chosen, strict=True):
        means |= {
            one._record.spelled[i]: one.mean[i]
            for i in positions
            if one._record.spelled[i] not in means
        }
    crowded = len(means) > _MOST_LABELS
    names = sorted(means, key=means.__getitem__, reverse=True) if sort or crowded else list(means)
    rows = {name: row for row, name in enumerate(names)}
    ax = axes_or_new(ax, height=4.8 if crowded else 1.1 + len(names) * (0.16 + 0.1 * len(posts)))
    scale = np.exp if exp else np.asarray
    for k, ((label, one), positions) in enumerate(zip(posts.items(), chosen, strict=True)):
        y = np.array([rows[one._record.spelled[i]] for i in positions])
        y = y + 0.7 * (k - (len(posts) - 1) / 2) / len(posts)
        mean = one.mean[positions]
        ends = one._intervals(positions, level)
        (dots,) = ax.plot(scale(mean), y, "o", markersize=1.5 if crowded else 4.5, label=label)
        lines = {"linewidth": 0.5, "alpha": 0.3} if crowded else {}
        ax.hlines(y, *scale(ends.T), dots.get_color(), zorder=1, **lines)
    ax.axvline(scale(0.0), color="0.5", linewidth=0.8, zorder=0)
    if crowded:
        ax.set(yticks=[], ylabel=f"{len(names):,} coefficients, by mean")
    else:
        marked = {one._record.spelled[i] for one in posts.values() for i in uninformed(one._record)}
        labels = [f"{name} (not informed)" if name in marked else name for name in names]
        ax.set_yticks(range(len(names)), labels, parse_math=False)
    margin = 0.6 + crowded * len(names) / 100
    ax.set_ylim(len(names) - 1 + margin, -margin)
    if exp:
        _ratio_axis(ax)
    quantity = next(iter(posts.values()))._predictor.ratio_name if exp else "mean"
    ax.set_xlabel(f"{quantity}, with {100 * level:g}% interval")
    if len(posts) > 1:  # beside the axes, where its dots cannot pass for coefficients
        legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _chosen(post: Result, terms: Any) -> Array:
    if terms is not None:
        positions = select(post._record, terms)
    else:
        hidden = [intercepts(post._record), *random_levels(post._record).values()]
        positions = np.setdiff1d(np.arange(post.dim), np.concatenate(hidden))
        positions = positions if len(positions) else np.arange(post.dim)
    if len(positions) > MOST_MARKS:  # evenly by rank, with both extremes
        ranks = np.linspace(0, len(positions) - 1, MOST_MARKS).astype(int)
        positions = positions[np.argsort(post.mean[positions])[ranks]]
    return positions


def _ratio_axis(ax: Any) -> None:
    """A log axis labelled 0.5, 1, 2 and not in powers of ten."""
    ticker = require("matplotlib.ticker", "plot")
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    if decades < 0.5:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    elif decades < 3:
        steps = (1, 1.5, 2, 3, 5, 7) if decades < 1.2 else (1, 2, 5)
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def convergence(post: Result | Iterable[Result] | Mapping[str, Result], *, ax: Any = None) -> Any:
    """A fit's estimated distance from its answer at each iteration, in posterior sds.

    Parameters
    ----------
    post : Posterior, or a list or dict of them
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    posts = labelled([post], Result, "post")
    ax = axes_or_new(ax)
    for label, one in posts.items():
        distances = np.maximum(
            one._record.history, np.finfo(np.float64).eps
        )  # a log axis has no zero
        label += "" if one.converged else " (did not converge)"
        marker = "o" if len(distances) <= _MOST_LABELS else ""
        ax.plot(np.arange(1, len(distances) + 1), distances, marker=marker, ms=4, label=label)
    ax.set(yscale="log", xlabel="iteration", ylabel="estimated distance from the answer, in sds")
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    legend(ax)
    return ax
