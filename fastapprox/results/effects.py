"""The effect of a raw column on the mean response, averaged over rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import as_vector, listing
from fastapprox._layout import Layout, estimate_cells
from fastapprox._types import Array
from fastapprox.gaussian.draws import Draws
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.student import Tails, entry_intervals
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.threads import run, using_threads
from fastapprox.results.columns import RawColumn, raw_column
from fastapprox.results.levels import Levels, levels_of_effect
from fastapprox.results.predictions import representative
from fastapprox.results.rows import Counts, complete_rows, row_counts

_DRAWS = 4000
_FEWEST_DRAWS = 1000
_EVALUATIONS = 10**8
_POPULATION_COST = 25  # evaluations, for a row's integral over group effects
_NEW_LEVELS = 4096  # an average over so many is as steady as one over more
_STEP = 1e-5  # of a central difference, in the column's sds
_SHORTER = 1e-4, 1e-8  # shares of that, which are tried in turn near zero
# Shares by which a slope changes with its step: the most that is ignored, and that is accepted.
_AGREED = 1e-7
_JUMPED = 0.05
_JUMPS = "A term jumps in this column, which a slope leaves out. To count it, pass values=(a, b)."
_FAR_DRAWS = (
    "A few far draws carry the mean and sd, so read the interval. The usual cause is a curve that "
    "is taken far beyond its own level's rows: pass only rows that could have had each value."
)


class Effect:
    """What `Posterior.effect` returns. It prints as a table.

    Attributes
    ----------
    names : list of str
        One for each slope or comparison; with several classes, for each class.
    mean, sd : ndarray of shape (k,)
    """

    def __init__(
        self,
        names: Sequence[str],
        draws: Array,
        title: str,
        remarks: Sequence[str],
        student: Tails | None,
    ) -> None:
        self.names = list(names)
        self._draws = Draws(draws)
        self._words = [title], remarks
        self._student = student  # the t for which normal draws stand
        self.mean = self._draws.mean
        self.sd = self._draws.sd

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
        ends = self._draws.interval(level)
        return entry_intervals(self._student, np.arange(len(ends)), ends, level)


@dataclass(frozen=True)
class Means:
    """E[y] at draws that stay the same however the rows are changed."""

    record: FitRecord
    parameters: Parameters
    offset: Any
    levels: Levels

    @classmethod
    def of(cls, record: FitRecord, rows: int, offset: Any, levels: Levels) -> "Means":
        """With fewer draws for very many rows."""
        work = rows * _POPULATION_COST if levels.averaged else rows
        draws = int(np.clip(_EVALUATIONS // work, _FEWEST_DRAWS, _DRAWS))
        return cls(record, representative(record, draws, _NEW_LEVELS), offset, levels)

    def read(self, X: Any) -> Cases:
        """The rows as the model reads them."""
        predictor: Any = self.record.predictor
        q = self.record.distribution
        if self.levels.averaged:
            return predictor.population_cases(q, X, self.offset, self.levels.averaged)
        return predictor.cases(q, X, self.offset, self.levels.groups)

    def each(self, cases: Cases) -> Array:
        """Of shape (rows, classes or 1, draws)."""
        draws = self.parameters.draws
        outputs = cases.outputs(self.parameters.first(draws))
        means = cases.by_blocks(draws, lambda rows: cases.means(outputs(rows)))
        return means.reshape(cases.n, -1, draws)

    def total(self, cases: Cases, factors: Array, few: bool = False) -> Array:
        """The rows' sum times ``factors``: (classes or 1, draws), or with ``few`` at four draws."""
        parameters = self.parameters.first(4 if few else self.parameters.draws)
        outputs = cases.outputs(parameters)

        @np.errstate(over="ignore", invalid="ignore")
        def part(rows: slice) -> Array:
            return np.tensordot(factors[rows], cases.means(outputs(rows)), 1)

        with using_threads():
            total = sum(run(part, cases.blocks(parameters.draws)))
        if not np.isfinite(total).all():
            raise ValueError(
                "At this value of the column, some rows of X lie so far from the training rows "
                "that predictions overflow. Pass only rows that could have had it."
            )
        return np.reshape(total, (-1, parameters.draws))


class Question(NamedTuple):
    """A column, and the rows and levels over which its effect is averaged."""

    column: RawColumn
    counts: Counts
    dropped: int
    offset: Any
    levels: Levels

    @classmethod
    def read(
        cls, record: FitRecord, X: Any, name: Any, weights: Any, offset: Any, groups: str | None
    ) -> "Question":
        """From the arguments of `Posterior.effect`."""
        predictor = record.predictor
        X, vectors, dropped = complete_rows(predictor, X, weights=weights, offset=offset)
        column = raw_column(predictor, X, name)
        counts = row_counts(predictor, X, len(column.values), vectors["weights"])
        levels = levels_of_effect(predictor, column, groups)
        return cls(column, counts, dropped, vectors["offset"], levels)

    @property
    def shares(self) -> Array:
        """Each row's part in the average."""
        return self.counts.values / self.counts.values.sum()

    @property
    def phrase(self) -> str:
        """What is averaged over, for a title."""
        rows = len(self.column.values)
        noun = "row" if rows == 1 else "rows"
        parts = [f"averaged over {rows:,} {noun}"]
        if self.dropped:
            parts = [f"averaged over {rows:,} complete {noun} of {rows + self.dropped:,}"]
        if self.counts.source:
            parts.append(f"weighted by {self.counts.source}")
        if self.levels.phrase:
            parts.append(self.levels.phrase)
        return ", ".join(parts)

    def means(self, record: FitRecord, values: int = 1) -> Means:
        """The draws at which to evaluate so many values of the column."""
        return Means.of(record, values * len(self.column.values), self.offset, self.levels)

    def held_at(self, means: Means, value: Any) -> Array:
        """The average E[y] if every row had this value, of shape (classes or 1, draws)."""
        return means.total(means.read(self.column.held_at(value)), self.shares)


def _sides(values: Array, share: float, least: float) -> tuple[Array, Array]:
    """Points just below and above each value, but within their range, where splines end.

    A logarithm's slope changes on the scale of the value itself, so near zero the step falls to the
    share ``least`` of the usual one.
    """
    low = values.min()
    high = values.max()
    step: Any = share * (values.std() if low < high else abs(low) or 1.0)
    step = np.clip(share * abs(values), least * step, step)
    step = np.maximum(step, 16 * np.spacing(np.abs(values)))
    if low == high:
        return values - step, values + step
    return np.maximum(values - step, low), np.minimum(values + step, high)


def _slope(means: Means, question: Question) -> Array:
    column = question.column
    values = as_vector(column.values, f"Column {column.name!r} of X")

    def slope(sides: Sequence[Cases], width: Array, few: bool) -> Array:
        factors = question.shares / width
        return means.total(sides[1], factors, few) - means.total(sides[0], factors, few)

    def attempt(least: float) -> tuple[float, Sequence[Cases], Array]:
        """The share by which a longer step changes the slope; and the shorter one's sides."""
        checks = []
        for share in (3 * _STEP, _STEP):
            below, above = _sides(values, share, least)
            sides = [means.read(column.replaced(side)) for side in (below, above)]
            checks.append(slope(sides, above - below, True))
        change, size = np.abs([checks[0] - checks[1], checks[1]]).reshape(2, -1).max(1)
        return change / size if change < size else 1.0, sides, above - below

    # Short steps lose digits to rounding, so they are taken only where they agree better.
    error, sides, width = attempt(1.0)
    for least in _SHORTER:
        if error > _AGREED and (finer := attempt(least))[0] < error:
            error, sides, width = finer
    if error > _JUMPED:
        raise ValueError(
            f"The mean response has no slope in {column.name!r} at these rows: it is flat, or it "
            "jumps. Compare two values instead, with values=(a, b)."
        )
    return slope(sides, width, False)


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


def _has_far_draws(draws: Array) -> bool:
    """Whether some row's sd is more than the width of its 95% interval, and not a quarter of it."""
    low, high = np.quantile(draws, [0.025, 0.975], axis=1)
    with np.errstate(over="ignore"):
        return bool((draws.std(1) > high - low).any())


def effect(record: FitRecord, question: Question, values: Any) -> Effect:
    """The slope of a numeric column, or else the differences between values."""
    column = question.column
    means = question.means(record)
    remarks = [*record.distribution._remarks, *question.counts.remarks]
    if values is None and column.levels is None:
        kind = "Slope of"
        names = [column.name]
        draws = _slope(means, question)[:, None]
        if column.has_steps:
            remarks.append(_JUMPS)
        if np.array_equal(np.unique(column.values), [0, 1]):
            remarks.append("The column holds only 0 and 1. For the difference, pass values=(0, 1).")
    else:
        kind = "Difference in"
        first, *others = _compared(column, values)
        names = [f"{column.name}: {_spelled(value)} vs {_spelled(first)}" for value in others]
        base = question.held_at(means, first)
        draws = np.stack([question.held_at(means, value) - base for value in others], 1)
    spoken, labels = quantity(record, len(draws))
    if len(draws) > 1:
        names = [f"{label}:{name}" for label in labels for name in names]
    title = f"{kind} {spoken}, {question.phrase}"
    q = record.distribution
    draws = draws.reshape(len(names), -1)
    if _has_far_draws(draws):
        remarks.append(_FAR_DRAWS)
    student = None
    if isinstance(q, Gaussian) and q._student:
        student = q._student.of_quantities(means.parameters.theta, draws)
    return Effect(names, draws, title, remarks, student)
