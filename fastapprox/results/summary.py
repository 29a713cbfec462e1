"""A posterior as a table to read."""

from typing import Any

import numpy as np

from fastapprox._arguments import as_flag, as_fraction, listing
from fastapprox._cached import cached
from fastapprox._errors import require
from fastapprox._layout import GAP, Layout, estimate_cells, figure
from fastapprox._types import Array
from fastapprox.inference.pending import PendingRows
from fastapprox.inference.record import FitRecord
from fastapprox.results.selection import level_counts, random_levels, select, uninformed

# The most rows shown whole, and how many stay at each end of a longer table.
_MOST_ROWS = 60
_MOST_CHOSEN = 200
_ENDS = 10
_SIGN = "P(> 0)"
_UNINFORMED = (
    "* Not informed by the data, so the prior decides it: the column is constant, or a combination "
    "of others, as where a cell has no rows."
)
_METHODS = {
    "laplace": ("Laplace's method", "Log evidence"),
    "vi": ("variational inference", "Log evidence (ELBO, a lower bound)"),
    "mcmc": ("Markov chain Monte Carlo", None),
    "ep": ("expectation propagation", "Log evidence"),
}


def summarise(record: FitRecord, level: float, terms: Any, exp: bool, sign: bool) -> "Summary":
    """The table of ``terms``, or of all coefficients if that is None."""
    chosen = None if terms is None else select(record, terms)
    return Summary(
        record, as_fraction(level, "level"), chosen, as_flag(exp, "exp"), as_flag(sign, "sign")
    )


class Summary:
    """A table of coefficients, as `Posterior.summary` returns it.

    It prints as text, and shows as HTML in a notebook. A long one is shortened for display;
    `to_pandas` has every row.
    """

    def __init__(
        self, record: FitRecord, level: float, chosen: Array | None, exp: bool, sign: bool
    ) -> None:
        self._record = record
        self._level = level
        self._chosen = chosen
        self._exp = exp
        self._sign = sign
        self._positions = np.arange(record.distribution.dim) if chosen is None else chosen

    def __str__(self) -> str:
        return self._layout.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._layout.html()

    def to_pandas(self) -> Any:
        """Every row, unrounded, indexed by name.

        Returns
        -------
        pandas.DataFrame
            With the columns ``mean``, ``sd``, ``lower`` and ``upper``; with ``exp=True`` they are
            ``ratio``, ``lower`` and ``upper``. ``sign=True`` adds ``P(> 0)``. Bounded parameters
            follow, on their own scale.
            Under a `SpikeSlab` there is a last column, ``inclusion``. If the data leave some
            coefficients to the prior, a column ``informed`` is False for those.
        """
        pandas = require("pandas", "frames")
        names = self._record.spelled
        own = self._bounded(self._positions)
        index = [*(names[i] for i in self._positions.tolist()), *own]
        values = np.vstack([self._values(self._positions), *own.values()])
        columns = [
            *(["ratio"] if self._exp else ["mean", "sd"]),
            "lower",
            "upper",
            *[_SIGN] * self._sign,
        ]
        frame = pandas.DataFrame(values, pandas.Index(index, name="name"), columns)
        if (marked := np.isin(self._positions, uninformed(self._record))).any():
            frame = frame.assign(informed=~marked)
        inclusion = self._record.inclusion
        return frame if inclusion is None else frame.assign(inclusion=inclusion[self._positions])

    def _values(self, positions: Array) -> Array:
        q = self._record.distribution
        mean = q.mean[positions]
        interval = q._intervals(positions, self._level)
        signs = [q._positive(positions)] if self._sign else []
        if not self._exp:
            return np.column_stack([mean, q.sd[positions], interval, *signs])
        with np.errstate(over="ignore"):
            return np.column_stack([np.exp(mean), np.exp(interval), *signs])

    def _bounded(self, positions: Array) -> dict[str, Array]:
        """The rows of the bounded parameters among these, on their own scale."""
        predictor = self._record.predictor
        if self._exp or not (names := predictor.constrained_names()):
            return {}
        q = self._record.distribution
        rows = q._transformed(predictor.constrain, self._level)
        if self._sign:
            positive = q._transformed(lambda at: 1.0 * (predictor.constrain(at) > 0), self._level)
            rows = np.column_stack([rows, positive[:, 0]])
        return {names[i]: rows[i] for i in positions.tolist() if i in names}

    def _hyper_rows(self) -> list[list[str]]:
        """An sd or a shape is no log ratio, so it stays as it is in a table of ratios."""
        hyper = self._record.hyper
        if self._chosen is not None or not len(hyper):
            return []
        values = np.column_stack([hyper.mean, hyper.sd, hyper.interval(self._level)])
        rows = list(map(estimate_cells, hyper.names[:_MOST_ROWS], values))
        if self._exp:
            rows = [row[:2] + row[3:] for row in rows]
        if self._sign:
            positive = hyper._for_intervals._positive(np.arange(len(rows)))
            rows = [[*row, f"{share:.3f}"] for row, share in zip(rows, positive, strict=True)]
        if len(hyper) > _MOST_ROWS:
            rows.append([f"{GAP} {len(hyper) - _MOST_ROWS:,} more, in post.hyper"])
        return [["Hyperparameters, not exponentiated:" if self._exp else "Hyperparameters:"], *rows]

    @cached
    def _layout(self) -> Layout:
        rows: list[list[str]] = []
        shown = []
        marked = set(uninformed(self._record).tolist())
        inclusion = self._record.inclusion
        most = _MOST_ROWS if self._chosen is None else _MOST_CHOSEN
        for part in _shortened(self._listed, most, inclusion):
            if isinstance(part, str):
                rows.append([part])
                continue
            names = [self._record.names[i] + (" *" if i in marked else "") for i in part.tolist()]
            rows += map(self._cells, names, self._values(part))
            if inclusion is not None:
                for row, value in zip(
                    rows[len(rows) - len(part) :], inclusion[part].tolist(), strict=True
                ):
                    row.append(f"{value:.3f}")
            shown.append(part)
        if own := self._bounded(np.concatenate(shown)):
            rows += [["On the model's own scale:"], *map(self._cells, own, own.values())]
        rows += (hyper := self._hyper_rows())
        spoken = self._record.predictor
        tails = [f"{50 * (1 + sign * self._level):.10g}%" for sign in (-1, 1)]
        header = ["", *([spoken.ratio_name] if self._exp else ["mean", "sd"]), *tails]
        header += [_SIGN] * self._sign
        if inclusion is not None:
            header.append("inclusion")
            rows = [row + [""] * (len(header) - len(row)) if len(row) > 1 else row for row in rows]
        below = _footer(self._record)
        if marked.intersection(np.concatenate(shown).tolist()):
            below.insert(0, _UNINFORMED)
        below += self._record.hyper._remarks if hyper else []
        if self._levels:
            counts = (
                f"{name}, {_count(n, 'level')}" for name, n in level_counts(self._record).items()
            )
            below.insert(
                0, f"Group effects: {'; '.join(counts)}. To see them, use summary(terms=...)."
            )
        if sum(map(len, shown)) < len(self._listed):
            below.insert(0, "For the rows left out, use summary(terms=...) or .to_pandas() on it.")
        below += spoken.ratio_remarks if self._exp else ()
        return Layout(header, rows, _heading(self._record), below)

    def _cells(self, name: str, values: Array) -> list[str]:
        if self._sign:
            return [*self._estimate(name, values[:-1]), f"{values[-1]:.3f}"]
        return self._estimate(name, values)

    def _estimate(self, name: str, values: Array) -> list[str]:
        if self._exp:  # the interval is lopsided, and may span many powers of ten
            half = values[0] - values[1] if np.isfinite(values[0]) else np.inf
            return [name, *(figure(value, min(value, half / 2)) for value in values)]
        return estimate_cells(name, values)

    @cached
    def _levels(self) -> dict[str, Array]:
        """The positions of each grouping factor's effects, which are counted and not shown."""
        return random_levels(self._record) if self._chosen is None else {}

    @cached
    def _listed(self) -> Array:
        """The positions that have a row, unless the table is too long."""
        counted = np.concatenate([np.arange(0), *self._levels.values()])
        return self._positions[~np.isin(self._positions, counted)]


def _shortened(positions: Array, most: int, inclusion: Array | None) -> list[Array | str]:
    if len(positions) <= most:
        return [positions]
    if inclusion is not None:
        likeliest = positions[np.argsort(-inclusion[positions], kind="stable")[: 2 * _ENDS]]
        return [likeliest, f"{GAP} {len(positions) - 2 * _ENDS:,} more, of no higher inclusion"]
    return [positions[:_ENDS], f"{GAP} {len(positions) - 2 * _ENDS:,} more", positions[-_ENDS:]]


def _count(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def _heading(record: FitRecord) -> list[str]:
    model = record.predictor.model_name
    method, evidence = _METHODS[record.method]
    lines = [
        f"{model} posterior by {method}" + f", {record.covariance} covariance" * bool(evidence)
    ]
    sizes = [] if record.n_obs is None else [_count(record.n_obs, "observation")]
    sizes.append(_count(record.distribution.dim, record.predictor.noun))
    if record.classes is not None and len(record.classes) == 2:
        sizes.append("{1!r} against {0!r}".format(*record.classes.tolist()))
    elif record.classes is not None:
        first = (
            f" (each against {record.classes.tolist()[0]!r})"
            if record.predictor.against_first
            else ""
        )
        sizes.append(f"classes {listing(record.classes)}{first}")
    return [*lines, "; ".join(sizes)]


def _kept_rows(record: FitRecord) -> list[str]:
    if not (isinstance(record.pending, PendingRows) and record.pending.essential):
        return []
    rows = _count(len(record.pending.y), "training row")
    return [f"It keeps {rows} for the next update. A pickle holds them; save() does not."]


def _footer(record: FitRecord) -> list[str]:
    name = _METHODS[record.method][1]
    value = record.log_evidence
    se = record.log_evidence_se
    if record.kept < 1:
        evidence = f"No evidence, as the data's weight has been multiplied by {record.kept:.4g}."
    elif np.isnan(value):
        evidence = "No evidence, as the prior is flat."
    else:
        error = f" (standard error {figure(se, se, 2)})" if se else ""
        evidence = f"{name}: {figure(value, se, 2)}{error}."
    steps = _count(record.n_iter, "iteration")
    state = f"Converged in {steps}."
    if not record.converged:
        state = f"NOT CONVERGED after {steps}: do not rely on these figures."
    return [
        *[evidence] * bool(name),
        state,
        *record.distribution._remarks,
        *record.notes,
        *_kept_rows(record),
    ]
