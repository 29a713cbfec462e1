"""The effect of a raw column on the mean response, averaged over rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._arguments import as_vector, listing
from fastapprox._layout import Layout, estimate_cells
from fastapprox._types import Array
from fastapprox.gaussian.draws import Draws
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.threads import run, using_threads
from fastapprox.results.columns import RawColumn, raw_column
from fastapprox.results.predictions import representative

_DRAWS, _FEWEST_DRAWS, _EVALUATIONS = 4000, 1000, 10**8
_NEW_LEVELS = 4096  # an average over so many is as steady as one over more
_STEP = 1e-5  # of a central difference, in the column's sds


class Effect:
    """What `Posterior.effect` returns. It prints as a table.

    Attributes
    ----------
    names : list of str
        One for each slope or comparison; with several classes, for each class.
    mean, sd : ndarray of shape (k,)
    """

    def __init__(
        self, names: Sequence[str], draws: Array, title: str, remarks: Sequence[str]
    ) -> None:
        self.names, self._draws, self._words = list(names), Draws(draws), ([title], remarks)
        self.mean, self.sd = self._draws.mean, self._draws.sd

    def __repr__(self) -> str:
        return self._layout().text()

    def _repr_html_(self) -> str:
        return self._layout().html()

    def _layout(self) -> Layout:
        values = np.column_stack([self.mean, self.sd, self.interval()])
        rows = list(map(estimate_cells, self.names, values))
        return Layout(["", "mean", "sd", "2.5%", "97.5%"], rows, *self._words)

    def interval(self, level: float = 0.95) -> Array:
        """Central intervals.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (k, 2)
        """
        return self._draws.interval(level)


@dataclass(frozen=True)
class Averages:
    """Averages of E[y] over rows, at draws that stay the same however the rows are changed."""

    record: FitRecord
    parameters: Parameters
    offset: Any
    groups: str

    @classmethod
    def of(cls, record: FitRecord, rows: int, offset: Any, groups: str) -> "Averages":
        """With fewer draws for very many rows."""
        draws = int(np.clip(_EVALUATIONS // rows, _FEWEST_DRAWS, _DRAWS))
        return cls(record, representative(record, draws, _NEW_LEVELS), offset, groups)

    def read(self, X: Any) -> Cases:
        """The rows as the model reads them."""
        return self.record.predictor.cases(self.record.distribution, X, self.offset, self.groups)

    def over(self, cases: Cases, weights: Array | None = None, few: bool = False) -> Array:
        """Of shape (classes or 1, draws); with ``few``, at only the first draws."""
        parameters = self.parameters.first(4 if few else self.parameters.draws)
        outputs, factors = (
            cases.outputs(parameters),
            np.ones(cases.n) if weights is None else weights,
        )

        def total(rows: slice) -> Array:
            return np.tensordot(factors[rows], cases.means(outputs(rows)), 1)

        with using_threads():
            average = sum(run(total, cases.blocks(parameters.draws))) / cases.n
        if not np.isfinite(average).all():
            raise ValueError("X has values so large that predictions overflow. Leave them out.")
        return np.reshape(average, (-1, parameters.draws))


def _sides(values: Array, share: float) -> tuple[Array, Array]:
    """Points just below and above each value, but within their range, where splines end."""
    low, high = values.min(), values.max()
    step: Any = share * (values.std() if low < high else abs(low) or 1.0)
    if low > 0:  # as under a logarithm, whose slope changes on the scale of the value itself
        step = np.clip(share * values, 1e-4 * step, step)
    step = np.maximum(step, 16 * np.spacing(np.abs(values)))
    if low == high:
        return values - step, values + step
    return np.maximum(values - step, low), np.minimum(values + step, high)


def _slope(averages: Averages, column: RawColumn) -> Array:
    values = as_vector(column.values, f"Column {column.name!r} of X")

    def slope(sides: Sequence[Cases], width: Array, few: bool) -> Array:
        return averages.over(sides[1], 1 / width, few) - averages.over(sides[0], 1 / width, few)

    checks = []
    for share in (3 * _STEP, _STEP):
        below, above = _sides(values, share)
        sides = [averages.read(column.replaced(side)) for side in (below, above)]
        checks.append(slope(sides, above - below, True))
    if not np.abs(checks[0] - checks[1]).max() < 0.05 * np.abs(checks[1]).max():
        raise ValueError(
            f"The mean response has no slope in {column.name!r} at these rows: it is flat, or it "
            "jumps. Compare two values instead, with values=(a, b)."
        )
    return slope(sides, above - below, False)


def _compared(column: RawColumn, values: Any) -> list[Any]:
    """The value to compare with, and then the others."""
    if values is not None:
        pair = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if len(pair) != 2 or any(map(np.ndim, pair)):
            raise ValueError(f"values must be a pair (a, b), for b against a, not {values!r:.80}.")
        return pair if column.levels else as_vector(pair, "values").tolist()
    assert column.levels is not None
    if column.grouping or len(column.levels) < 2:
        raise ValueError(
            f"{column.name!r} has the levels {listing(column.levels)}, and no reference to compare "
            "others with. Name two, with values=(a, b)."
        )
    others = list(column.levels)
    return [others.pop(column.reference), *others]


def _spelled(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def quantity(record: FitRecord, count: int) -> tuple[str, list[Any]]:
    """What E[y] is called, and the labels of its ``count`` parts."""
    classes = [] if record.classes is None else record.classes.tolist()
    if count > 1:
        return "each class's probability", classes
    return f"P({classes[-1]})" if classes else "the mean response", classes[-1:]


def effect(record: FitRecord, X: Any, name: Any, values: Any, offset: Any, groups: str) -> Effect:
    """The slope of a numeric column, or else the differences between values."""
    column = raw_column(record.predictor, X, name)
    rows, remarks = len(column.values), list(record.distribution._remarks)
    averages = Averages.of(record, rows, offset, groups)
    if values is None and column.levels is None:
        names, draws, kind = [column.name], _slope(averages, column)[:, None], "Slope of"
        if np.array_equal(np.unique(column.values), [0, 1]):
            remarks.append("The column holds only 0 and 1. For the difference, pass values=(0, 1).")
    else:
        first, *others = compared = _compared(column, values)
        base, *rest = (averages.over(averages.read(column.held_at(value))) for value in compared)
        names = [f"{column.name}: {_spelled(value)} vs {_spelled(first)}" for value in others]
        draws, kind = np.stack(rest, 1) - base[:, None], "Difference in"
    spoken, labels = quantity(record, len(draws))
    if len(draws) > 1:
        names = [f"{label}:{name}" for label in labels for name in names]
    title = f"{kind} {spoken}, averaged over {rows:,} row{'s' * (rows > 1)}"
    return Effect(names, draws.reshape(len(names), -1), title, remarks)
