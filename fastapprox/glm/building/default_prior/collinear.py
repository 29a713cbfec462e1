"""Room in the default prior for the combinations of columns that nearly cancel.

Under independent slopes, the prior variance of the linear predictor along an eigenvector of the
columns' correlation matrix is proportional to its eigenvalue. For a year and its square that is a
millionth of the usual, which no amount of data overrides. So the variance along such a *narrow*
direction is raised to what it would be at a larger eigenvalue. Other directions keep theirs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.factored import MOST_DENSE, Matrix
from fastapprox.kernels import default_prior, linalg
from fastapprox.kernels.runtime.jit import frozen

# A direction with a smaller eigenvalue is rounding error: its columns are exact copies, the data
# say nothing of it, and it keeps its prior. The widening sets in over the next factor of ten.
_EXACT_COPY = 1e-13
_STRONG = 0.5  # a correlation that puts two columns in one set; over 5 sds in a sketch
_SKETCH_ROWS = 128
_LOG_RATIO = 15.0  # the evidence that a correlation between sparse columns needs


class Widening(NamedTuple):
    """The factor I + axes diag(stretches - 1) axesᵀ on some slopes, in units of their prior sds."""

    columns: Array
    axes: Array
    stretches: Array

    def excess(self, power: int) -> Array:
        """That factor to a power, less the identity."""
        return (self.axes * (self.stretches**power - 1)) @ self.axes.T


class Sample(NamedTuple):
    """Some rows of the columns, their weights, and whether an intercept absorbs their means."""

    X: Matrix
    weights: Array
    intercept: bool


class Levels(NamedTuple):
    """An eigenvalue below ``narrow`` is raised, and one far below it is raised to ``raised``."""

    narrow: float
    raised: float


def _has_narrow_direction(sample: Sample, floor: float) -> bool:
    """The usual answer is no, and costs a tenth of an eigendecomposition."""
    X = frozen(np.ascontiguousarray(sample.X))
    return not default_prior.eigenvalues_exceed(X, frozen(sample.weights), sample.intercept, floor)


def _standardised(sample: Sample) -> tuple[Array, Array]:
    """Dense columns about their means, over their sds; and those sds, infinite if constant."""
    shares = sample.weights / sample.weights.sum()
    X = sample.X
    if sample.intercept:
        X = X - X[0]  # which leaves a constant column exactly zero
        X -= shares @ X
    sd = np.sqrt(shares @ np.square(X))
    sd[sd == 0] = np.inf
    return X / sd, sd


def _squared_steps(values: Array, shares: Array) -> Array:
    """The square of a typical step in each column of centred values.

    A column that is non-zero in few rows has a small variance, but an ordinary effect on those
    rows. A quarter of E u⁴ / E u² measures that effect: for a rare dummy it is a half, squared.
    """
    squares = np.square(values)
    variances = shares @ squares
    return np.maximum(variances, shares @ np.square(squares) / (4 * variances + 1e-300))


def _widening(sample: Sample, columns: Array, sd: Array, levels: Levels) -> Widening | None:
    """For a set of dense columns, whose slopes have these prior sds."""
    shares = sample.weights / sample.weights.sum()
    Z, spread = _standardised(sample)
    eigenvalues, vectors = np.linalg.eigh((Z.T * shares) @ Z)
    vectors = vectors[:, (eigenvalues < levels.narrow) & (eigenvalues > _EXACT_COPY)]
    combinations = Z @ vectors
    eigenvalues = shares @ np.square(combinations)  # more accurate than eigh's, if they are tiny

    # The dummies of a factor with a rare reference level nearly cancel too, yet need no room.
    steps = _squared_steps(combinations, shares) / (_squared_steps(Z, shares) @ np.square(vectors))
    sizes = np.maximum(eigenvalues, steps)
    ratios = np.minimum(np.square(levels.narrow / sizes), levels.raised / sizes)
    ratios **= np.clip(np.log10(eigenvalues / _EXACT_COPY), 0, 1)
    if not (wanted := ratios > 1).any():
        return None

    # In units of the prior sds, the covariance becomes I + Σ (ratio - 1) u uᵀ, for unit vectors u.
    units = vectors[:, wanted] / (spread * sd)[:, None]
    units *= np.sqrt(ratios[wanted] - 1) / np.linalg.norm(units, axis=0)
    varying = spread < np.inf
    axes, lengths, _ = np.linalg.svd(units[varying], full_matrices=False)
    return Widening(columns[varying], axes, np.hypot(1, lengths))


def _dense_pairs(sample: Sample) -> tuple[Array, Array]:
    """Strongly correlated columns, from sums of rows with random signs (a CountSketch).

    Fewer rows would miss rare features, which the sums keep.
    """
    from scipy.sparse import csr_array

    rows = np.arange(len(sample.weights))
    factors = np.random.default_rng(0).choice([-1, 1], len(rows)) * np.sqrt(sample.weights)
    summing = csr_array((factors, (rows % _SKETCH_ROWS, rows)))
    sketch = summing @ sample.X
    if sample.intercept:
        sketch -= np.outer(summing.sum(1), sample.weights @ sample.X / sample.weights.sum())
    sketch /= np.maximum(np.linalg.norm(sketch, axis=0), 1e-300)
    sketch = sketch.astype(np.float32)
    pairs = []
    for part in linalg.tiles(sketch.shape[1]):
        strong = np.abs(sketch[:, part].T @ sketch[:, : part.stop]) > _STRONG
        i, j = np.divmod(np.flatnonzero(strong), part.stop)
        pairs.append(np.stack([i + part.start, j]))
    first, second = np.hstack(pairs)
    return first, second


def _sparse_pairs(sample: Sample, varied: Array) -> tuple[Array, Array]:
    """Strongly correlated columns. A pair of two-valued ones is never narrow, and is left out."""
    X = sample.X.tocsc()
    shares = sample.weights / sample.weights.sum()
    mean = X.T @ shares if sample.intercept else np.zeros(X.shape[1])
    variance = (X * X).T @ shares - mean**2
    counts = np.diff(X.indptr)
    usable = np.flatnonzero((counts > 2) & (variance > 0))
    partners = usable[varied[usable]]
    products = (X[:, usable].T @ (X[:, partners] * shares[:, None])).tocoo()
    i = usable[products.row]
    j = partners[products.col]
    squared = np.square(products.data - mean[i] * mean[j]) / (variance[i] * variance[j])
    # Few entries correlate by chance. On k of them, the likelihood ratio is (1 - r²)^(-k / 2).
    by_chance = 1 - np.exp(-2 * _LOG_RATIO / np.minimum(counts[i], counts[j]))
    strong = squared > np.maximum(_STRONG**2, by_chance)
    return i[strong], j[strong]


def _sets(sample: Sample, varied: Array) -> Iterator[tuple[Array, Array]]:
    """The sets of columns to look at together, each with its dense rows.

    Few columns are one set. Many are split into those that strong correlations connect.
    """
    X = sample.X
    count = X.shape[1]
    if count <= MOST_DENSE:
        yield np.arange(count), X
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    dense = isinstance(X, np.ndarray)
    i, j = _dense_pairs(sample) if dense else _sparse_pairs(sample, varied)
    if not len(paired := np.unique([i[i != j], j[i != j]])):
        return
    graph = coo_array((np.ones(len(i), bool), (i, j)), shape=(count, count))
    components = connected_components(graph, directed=False)[1][paired]
    order = np.argsort(components, kind="stable")
    X = X if dense else X.tocsc()
    for component in np.split(paired[order], np.flatnonzero(np.diff(components[order])) + 1):
        for columns in np.array_split(component, -(-len(component) // MOST_DENSE)):
            yield columns, X[:, columns] if dense else X[:, columns].toarray()


def widenings(sample: Sample, varied: Array, sd: Array, levels: Levels) -> Iterator[Widening]:
    """Those of disjoint sets of the columns, whose slopes have these prior sds."""
    for columns, X in _sets(sample, varied):
        own = Sample(X, sample.weights, sample.intercept)
        if not _has_narrow_direction(own, levels.narrow):
            continue
        if found := _widening(own, columns, sd[columns], levels):
            yield found
