"""What goes with the rows of a question: their counts, trials and noise sds, and their gaps."""

from typing import Any, NamedTuple

import numpy as np

from fastapprox._arguments import is_dask, listing, refuse_where
from fastapprox._types import Array
from fastapprox.design.inputs import as_rows, check_indexes, per_row_numbers
from fastapprox.inference.cases import Cases
from fastapprox.inference.model import Predictor
from fastapprox.tabular import columns as frames
from fastapprox.tabular.complete import attach
from fastapprox.tabular.gaps import Need
from fastapprox.tabular.libraries import pandas
from fastapprox.tabular.table import Table

_COUNTING = ("weights", "trials")  # whose product is the number of observations in a row


def _has_column(X: Any, name: str) -> bool:
    return frames.is_frame(X) and name in Table(X, "X")


def _numbers(value: Any, argument: str, X: Any, n: int) -> Array:
    """A value for each row, from a column's name, a number or an array."""
    if isinstance(value, str):
        if not frames.is_frame(X):
            raise TypeError(f"{argument} names a column, but X is no data frame. Pass values.")
        value = frames.column(X, value, argument)
    check_indexes(X=X, **{argument: value})
    return per_row_numbers(value, argument, as_rows(np.empty((n, 0))))


class Complete(NamedTuple):
    """The rows that have all that a model reads, their ``vectors``, and how many others went."""

    X: Any
    vectors: dict[str, Any]
    dropped: int = 0


def complete_rows(predictor: Predictor, X: Any, **vectors: Any) -> Complete:
    """Leave out the rows with missing values, if the model was built to drop them."""
    if not (predictor.arguments.drops_missing and frames.is_frame(X)):
        return Complete(X, vectors)
    table = Table(X, "X")
    attach(vectors, table)
    model: Any = predictor
    named = [*predictor.arguments.columns.values(), model.offset, *vectors.values()]
    needs = [need for source in model.encoding.sources for need in source.needs]
    needs += [Need.of(name) for name in named if isinstance(name, str)]

    lost = np.zeros(len(table), bool)
    for need in needs:
        if all(name in table for name in need.lacking | need.having):
            lost |= need.unmet(table)
    for values in table.vectors.values():
        lost |= pandas().isna(values).reshape(len(table), -1).any(axis=1)
    if not lost.any():
        return Complete(X, vectors)
    if lost.all():
        raise ValueError("Every row of X has a missing value. Fill some in.")
    kept = table.take(np.flatnonzero(~lost))
    return Complete(kept.select(kept.names), vectors | kept.vectors, int(lost.sum()))


class Counts(NamedTuple):
    """How many observations each row stands for.

    Attributes
    ----------
    values : ndarray of shape (n,)
    source : str
        Where they came from, in words; empty if each row counts once.
    remarks : tuple of str
    """

    values: Array
    source: str = ""
    remarks: tuple[str, ...] = ()


def remembered_counts(predictor: Predictor, X: Any, n: int) -> Counts:
    """The model's weights times its trials, as far as ``X`` has their columns."""
    arguments = predictor.arguments
    values = np.full(n, arguments.numbers.get("trials", 1.0))
    used = []
    remarks = []
    for argument in _COUNTING:
        name = arguments.columns.get(argument)
        if name is None:
            continue
        if _has_column(X, name):
            values *= _numbers(name, argument, X, n)
            used.append(repr(name))
        else:
            remarks.append(f"X has no column {name!r}, so each row's {argument} count as 1.")
    return Counts(values, " times ".join(used), tuple(remarks))


def row_counts(predictor: Predictor, X: Any, n: int, weights: Any) -> Counts:
    """``weights`` if they are given, and else what the model remembers."""
    lost = [name for name in _COUNTING if name in predictor.arguments.arrays]
    if weights is not None:
        source = repr(weights) if isinstance(weights, str) else "the given weights"
        values = _numbers(weights, "weights", X, n)
        counts = Counts(values, source if np.ptp(values) else "")
    elif lost and n > 1:
        raise ValueError(
            f"The model was given {listing(lost)} as an array, so it does not know how many "
            "observations each row of X stands for. Pass those numbers as weights=, or weights=1 "
            "to count each row once."
        )
    else:
        counts = remembered_counts(predictor, X, n)
    if not counts.values.any():
        raise ValueError("Every row of X has zero weight or zero trials. Pass others.")
    return counts


def knows_trials(predictor: Predictor, X: Any) -> bool:
    """Whether the model's memory and the columns of ``X`` tell each row's trials."""
    arguments = predictor.arguments
    if name := arguments.columns.get("trials"):
        return _has_column(X, name)
    return "trials" in arguments.numbers


def read_trials(predictor: Predictor, X: Any, n: int, trials: Any, remedy: str) -> Array | None:
    """Each row's trials, as given or as the model remembers them; None if it had none."""
    arguments = predictor.arguments
    if trials is None and "trials" in arguments:
        name = arguments.columns.get("trials")
        if not knows_trials(predictor, X):
            source = f"the column {name!r}, which X lacks" if name else "an array"
            raise ValueError(f"The model's trials were given as {source}. {remedy}")
        trials = name or arguments.numbers["trials"]
    if trials is None:
        return None
    values = _numbers(trials, "trials", X, n)
    refuse_where(values % 1 != 0, values, "trials", "It must be a whole number.")
    return values.astype(np.int64)


def with_noise_sds(cases: Cases, predictor: Predictor, X: Any) -> Cases:
    """With each row's own noise sd, if the model took it from a column that ``X`` has."""
    name = predictor.arguments.columns.get("noise_sd")
    if name is None or is_dask(X) or not _has_column(X, name):
        return cases
    return cases._replace(dispersion=_numbers(name, "noise_sd", X, cases.n))
