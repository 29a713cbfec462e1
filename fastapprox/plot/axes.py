"""What the pictures share."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastapprox._errors import require
from fastapprox.results.result import Result

_METHODS = {"laplace": "Laplace", "vi": "VI", "ep": "EP", "mcmc": "MCMC"}
MOST_MARKS = 5000  # beyond this, marks only hide one another


def check_result(post: object) -> None:
    """Refuse anything but a fit."""
    if not isinstance(post, Result):
        raise TypeError(
            f"post must be a fit, such as fa.laplace(model), not {type(post).__name__}."
        )


def axes_or_new(ax: Any, height: float = 4.0) -> Any:
    """The user's axes, or those of a new figure."""
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def caption(ax: Any, text: str) -> None:
    """Say above the axes what they show."""
    lines = textwrap.fill(text[0].upper() + text[1:], 70)
    ax.set_title(lines, fontsize="medium", parse_math=False)


def legend(ax: Any, **options: Any) -> None:
    """A legend whose labels are never read as mathematics."""
    for text in ax.legend(frameon=False, **options).get_texts():
        text.set_parse_math(False)


def label_levels(ax: Any, levels: Sequence[str]) -> None:
    """Name the positions 0, 1, ... along the horizontal axis."""
    turn = 90 if sum(map(len, levels)) > 60 else 0
    ax.set_xticks(range(len(levels)), levels, parse_math=False, rotation=turn)
    ax.set_xlim(-0.5, len(levels) - 0.5)


def labelled(given: Iterable[Any], kind: type, argument: str) -> dict[str, Any]:
    """Single results, lists and dicts as one dict, labelled by method where they have no key."""
    pairs: list[tuple[Any, Any]] = []
    for item in given:
        if isinstance(item, Mapping):
            pairs += item.items()
        else:
            pairs += [(None, one) for one in (item if isinstance(item, list | tuple) else [item])]
    if not pairs:
        raise ValueError(f"{argument} is empty. Pass a fit, such as fa.laplace(model).")
    result: dict[str, Any] = {}
    for key, one in pairs:
        if not isinstance(one, kind):
            wanted = "Posterior" if kind is Result else kind.__name__
            raise TypeError(
                f"{argument} must be a {wanted}, such as fa.laplace(model) returns, not "
                f"{type(one).__name__}."
            )
        label = _METHODS.get(getattr(one, "method", ""), "Gaussian") if key is None else str(key)
        if key is None and getattr(one, "covariance", None) == "diagonal":
            label += ", diagonal"
        result[f"{label} ({len(result) + 1})" if label in result else label] = one
    return result
