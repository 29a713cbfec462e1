"""What the pictures share."""

from collections.abc import Sequence
from typing import Any

from fastapprox._errors import require


def axes_or_new(ax: Any, height: float = 4.0) -> Any:
    """The user's axes, or those of a new figure."""
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend(ax: Any, **options: Any) -> None:
    """A legend whose labels are never read as mathematics."""
    for text in ax.legend(frameon=False, **options).get_texts():
        text.set_parse_math(False)


def label_levels(ax: Any, levels: Sequence[str]) -> None:
    """Name the positions 0, 1, ... along the horizontal axis."""
    turn = 90 if sum(map(len, levels)) > 60 else 0
    ax.set_xticks(range(len(levels)), levels, parse_math=False, rotation=turn)
    ax.set_xlim(-0.5, len(levels) - 0.5)
