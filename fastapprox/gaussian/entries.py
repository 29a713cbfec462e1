"""Sums, products and traces of symmetric matrices that are held as their lower entries."""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.split import Split


def joined(*parts: Entries) -> Entries:
    """Those of the sum."""
    return Entries(*map(np.concatenate, zip(*parts, strict=True)))


def symmetric_times(lower: Entries, vector: Array) -> Array:
    """A symmetric matrix times a vector, from its lower triangle."""
    i, j, values = lower
    product = np.bincount(i, values * vector[j], len(vector))
    return product + np.bincount(j, np.where(i == j, 0, values) * vector[i], len(vector))


def difference(a: Split, b: Split) -> Entries:
    """A - B. Their thin parts are as a rule the same, the intercept's prior, and then add none."""
    entries = joined(a.entries, b.entries._replace(values=-b.entries.values))
    thin = np.hstack([a.thin, b.thin])
    signs = np.repeat([1.0, -1.0], [a.thin.shape[1], b.thin.shape[1]])
    products = thin.T @ thin
    if (abs(products * signs @ products) <= 1e-12 * abs(products) @ abs(products)).all():
        return entries
    at = np.flatnonzero(thin.any(1))
    i, j = (at[index] for index in np.tril_indices(len(at)))
    return joined(entries, Entries(i, j, (thin[i] * thin[j]) @ signs))


def entries_trace(lower: Entries, form: Form) -> float:
    """tr(A Σ), from the lower triangle of A."""
    i, j, values = lower
    diagonal = i == j
    trace = values[diagonal] @ form.variances()[i[diagonal]]
    if not diagonal.all():
        trace += 2 * values[~diagonal] @ form.entries(i[~diagonal], j[~diagonal])
    return float(trace)


def split_trace(split: Split, form: Form) -> float:
    """The same with its term of low rank."""
    thin = split.thin
    of_thin = np.vdot(thin, form.solve(thin)) if thin.size else 0.0
    return entries_trace(split.entries, form) + float(of_thin)
