"""A posterior as a table to read."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastapprox._arguments import as_flag, listing
from fastapprox._errors import require
from fastapprox._layout import GAP, Layout, figure
from fastapprox._types import Array
from fastapprox.density.bounds import Bounds
from fastapprox.gaussian.gaussian import normal_quantile
from fastapprox.results.selection import exp_label, random_levels, select

if TYPE_CHECKING:
    from fastapprox.results.posterior import Posterior

# The most rows shown whole, and how many stay at each end of a longer table.
_MOST_ROWS, _MOST_CHOSEN, _ENDS = 60, 200, 10
_EXTREMES = 2  # levels shown at each end of a random factor
_METHODS = {
    "laplace": ("Laplace's method", "Log evidence"),
    "vi": ("variational inference", "Log evidence (ELBO, a lower bound)"),
    "ep": ("expectation propagation", "Log evidence"),
}
_FORMS = {
    "full": (),
    "diagonal": (
        'The sds are too small where columns or parameters correlate: covariance="diagonal" treats '
        "them as independent.",
    ),
    "implicit": (
        "The sds are estimates, with standard errors in sd_se; marginal and contrast are exact.",
    ),
}


def summarise(post: "Posterior", level: float, terms: Any, exp: bool) -> "Summary":
    """The table of ``terms``, or of all coefficients if that is None."""
    normal_quantile(level)  # a bad level should raise here, not when the table is printed
    chosen = None if terms is None else select(post, terms)
    return Summary(post, float(level), chosen, as_flag(exp, "exp"))


class Summary:
    """A table of coefficients, as `Posterior.summary` returns it.

    It prints as text, and shows as HTML in a notebook. A long one is shortened for display;
    `to_pandas` has every row.
    """

    def __init__(self, post: "Posterior", level: float, chosen: Array | None, exp: bool) -> None:
        self._post, self._level, self._chosen, self._exp = post, level, chosen, exp
        self._positions = np.arange(post.dim) if chosen is None else chosen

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
            ``ratio``, ``lower`` and ``upper``. Bounded parameters follow, on their own scale.
        """
        pandas = require("pandas", "frames")
        names, own = self._post._spelled, self._bounded(self._positions)
        index = [*(names[i] for i in self._positions.tolist()), *own]
        values = np.vstack([self._values(self._positions), *own.values()])
        columns = [*(["ratio"] if self._exp else ["mean", "sd"]), "lower", "upper"]
        return pandas.DataFrame(values, pandas.Index(index, name="name"), columns)

    def _values(self, positions: Array) -> Array:
        mean, sd = self._post.mean[positions], self._post.sd[positions]
        reach = normal_quantile(self._level) * sd
        if not self._exp:
            return np.column_stack([mean, sd, mean - reach, mean + reach])
        with np.errstate(over="ignore"):
            return np.exp(np.column_stack([mean, mean - reach, mean + reach]))

    def _bounded(self, positions: Array) -> dict[str, Array]:
        """The rows of the bounded parameters among these, on their own scale."""
        bounds, post, rows = self._post._predictor, self._post, {}
        if isinstance(bounds, Bounds) and not self._exp:
            limited = np.isfinite(bounds.low[positions]) | np.isfinite(bounds.high[positions])
            for i in positions[limited]:
                one = Bounds(bounds.low[[i]], bounds.high[[i]], (bounds.names[i],))
                rows[bounds.names[i]] = _constrained(one, post.mean[i], post.sd[i], self._level)
        return rows

    @cached_property
    def _layout(self) -> Layout:
        rows: list[list[str]] = []
        shown = []
        for part in self._parts():
            if isinstance(part, str):
                rows.append([part])
                continue
            names = [self._post._names[i] for i in part.tolist()]
            rows += map(self._cells, names, self._values(part))
            shown.append(part)
        if own := self._bounded(np.concatenate(shown)):
            rows += [["On the model's own scale:"], *map(self._cells, own, own.values())]
        tails = [f"{50 * (1 + sign * self._level):.10g}%" for sign in (-1, 1)]
        header = ["", *([exp_label(self._post)] if self._exp else ["mean", "sd"]), *tails]
        below = _footer(self._post)
        if sum(map(len, shown)) < len(self._positions):
            below.insert(0, "For the rows left out, use summary(terms=...) or .to_pandas() on it.")
        if self._exp and self._post._predictor.model_name == "Probit":
            below.append("A probit model's exp(mean) is not an odds ratio.")
        return Layout(header, rows, _heading(self._post), below)

    def _cells(self, name: str, values: Array) -> list[str]:
        if self._exp:  # the interval is lopsided, and may span many powers of ten
            half = values[0] - values[1] if np.isfinite(values[0]) else np.inf
            return [name, *(figure(value, min(value, half / 2)) for value in values)]
        spread = min(values[1], (values[3] - values[2]) / 2)
        return [name, *(figure(value, spread) for value in values)]

    def _parts(self) -> list[Array | str]:
        """Runs of positions to show, and remarks to put between them."""
        if self._chosen is not None:
            return _shortened(self._chosen, _MOST_CHOSEN)
        groups, fixed = random_levels(self._post), np.ones(self._post.dim, dtype=bool)
        for positions in groups.values():
            fixed[positions] = False
        parts = _shortened(np.flatnonzero(fixed), _MOST_ROWS)
        for name, positions in groups.items():
            if len(positions) <= _ENDS:
                parts += [f"Random factor {name}:", positions]
            else:
                ranked = positions[np.argsort(self._post.mean[positions], kind="stable")]
                remark = f"Random factor {name}, the lowest and highest of {len(positions):,}:"
                parts += [remark, np.r_[ranked[:_EXTREMES], ranked[-_EXTREMES:]]]
        return parts


def _shortened(positions: Array, most: int) -> list[Array | str]:
    if len(positions) <= most:
        return [positions]
    return [positions[:_ENDS], f"{GAP} {len(positions) - 2 * _ENDS:,} more", positions[-_ENDS:]]


@np.errstate(over="ignore", invalid="ignore")
def _constrained(bounds: Bounds, mean: float, sd: float, level: float) -> Array:
    """Mean, sd and interval of one transformed Gaussian. Quantiles map exactly."""
    reach = normal_quantile(level) * sd
    ends = np.sort(bounds.constrain(np.array([[mean - reach], [mean + reach]]))[:, 0])
    # The trapezoid rule, out to where exp(2 sd z) has lost to the normal density.
    limit = min(2 * sd + 9, 37)
    z = np.linspace(-limit, limit, 4001)
    weights = np.exp(-(z**2) / 2)
    weights /= weights.sum()
    values = bounds.constrain((mean + sd * z)[:, None])[:, 0]
    average = weights @ values
    spread = (
        np.linalg.norm(np.sqrt(weights) * (values - average)) if np.isfinite(average) else np.inf
    )
    return np.array([average, spread, *ends])


def _count(number: float, noun: str) -> str:
    return f"{number:,.15g} {noun}{'' if number == 1 else 's'}"


def _heading(post: "Posterior") -> list[str]:
    model = post._predictor.model_name
    lines = [f"{model} posterior by {_METHODS[post.method][0]}, {post.covariance} covariance"]
    sizes = [] if post.n_obs is None else [_count(post.n_obs, "observation")]
    sizes.append(
        _count(post.dim, "parameter" if model in ("Density", "Network") else "coefficient")
    )
    if post.classes is not None and len(post.classes) == 2:
        sizes.append("{1!r} against {0!r}".format(*post.classes.tolist()))
    elif post.classes is not None:
        first = f" (each against {post.classes.tolist()[0]!r})" if model == "Softmax" else ""
        sizes.append(f"classes {listing(post.classes)}{first}")
    return [*lines, "; ".join(sizes)]


def _footer(post: "Posterior") -> list[str]:
    name, value, se = _METHODS[post.method][1], post.log_evidence, post.log_evidence_se
    if np.isnan(value):
        evidence = "No evidence, as the prior is flat."
    else:
        error = f" (standard error {figure(se, se, 2)})" if se else ""
        evidence = f"{name}: {figure(value, se, 2)}{error}."
    steps = _count(post.n_iter, "iteration")
    state = f"Converged in {steps}."
    if not post.converged:
        state = f"NOT CONVERGED after {steps}: do not rely on these figures."
    return [evidence, state, *_FORMS[post.covariance], *post._notes]
