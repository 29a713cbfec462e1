"""Predictions from a regression's posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._arguments import FILL_OR_DROP, is_dask
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import (
    check_indexes,
    dask_columns,
    per_row_numbers,
    read_design,
    refuse_non_finite,
)
from fastapprox.design.local import LocalRows
from fastapprox.families import class_probabilities
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.form import Rooted
from fastapprox.gaussian.gaussian import Gaussian, normal_quantile
from fastapprox.inference.model import Predictor
from fastapprox.kernels.families.base import Family
from fastapprox.kernels.families.logistic import LogisticFamily
from fastapprox.kernels.families.poisson import PoissonFamily
from fastapprox.kernels.families.probit import ProbitFamily
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.priors.stated import Normal
from fastapprox.tabular import columns as frames
from fastapprox.tabular.encoding import Encoding

FAMILIES: dict[str, Family] = {
    "Logistic": LogisticFamily(),
    "Probit": ProbitFamily(),
    "Poisson": PoissonFamily(),
    "Softmax": LogisticFamily(),  # with two classes
}
_FEW = 2**13  # entries of X so few that a pass's bookkeeping would cost more than its arithmetic


@dataclass(frozen=True, eq=False)
class RegressionPredictor(Predictor):
    """What a regression needs to turn new rows into predictions.

    Attributes
    ----------
    family : {"Logistic", "Probit", "Poisson", "Softmax"}
    width : int
        Columns of X.
    intercept : bool
    predictors : int
        Linear predictors for each row.
    encoding : Encoding or None
    offset : str or None
        The column that held the offset.
    unseen : dict
        For each random factor, the prior mean and variance of a new level.
    """

    family: str
    width: int
    intercept: bool
    predictors: int
    encoding: Encoding | None
    offset: str | None
    unseen: dict[str, list[float]]

    @property
    def model_name(self) -> str:  # type: ignore[override]
        """The model's class."""
        return self.family

    def under(self, prior: object) -> "RegressionPredictor":
        """A copy with the prior of each random factor's new levels."""
        groups = self.encoding and self.encoding.groups
        if not groups or not isinstance(prior, Normal):
            return self
        levels = {name: np.array(groups, object) == name for name in dict.fromkeys(groups) if name}
        unseen = {
            name: [float(prior.mean[own].mean()), float((prior.sd[own] ** 2).mean())]
            for name, own in levels.items()
        }
        return replace(self, unseen=unseen)

    @property
    def _classes_shape(self) -> tuple[int, ...]:
        return (self.predictors + 1,) if self.family == "Softmax" else ()

    def linear_predictor(self, q: Gaussian, X: Any, offset: Any) -> tuple[Array, Array]:
        """Mean and sd of the linear predictor."""
        shape = (self.predictors,) if self.family == "Softmax" else ()

        def finish(mean: Array, variance: Array) -> Array:
            variance = variance if variance.ndim == 1 else variance.diagonal(0, 1, 2)
            return np.stack([mean, np.sqrt(variance)], -1).reshape(len(mean), *shape, 2)

        both = self._apply(q, X, offset, finish, (*shape, 2))
        return both[..., 0], both[..., 1]

    def predict(self, q: Gaussian, X: Any, offset: Any) -> Array:
        """Posterior predictive mean."""
        family = FAMILIES[self.family]

        def finish(mean: Array, variance: Array) -> Array:
            if self.predictors > 1:
                return class_probabilities.expected(mean, variance)
            if self.family == "Softmax":
                return np.stack([family.predictive(m, variance) for m in (-mean, mean)], -1)
            return family.predictive(mean, variance)

        return self._apply(q, X, offset, finish, self._classes_shape)

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any) -> Array:
        """Credible interval of the response's mean."""
        family, sides = FAMILIES[self.family], normal_quantile(level) * np.array([-1, 1])

        def finish(mean: Array, variance: Array) -> Array:
            if self.predictors > 1:
                return class_probabilities.band(mean, variance, level)
            ends = mean[:, None] + np.sqrt(variance)[:, None] * sides
            if self.family == "Softmax":
                ends = np.stack([-ends[:, ::-1], ends], 1)
            return family.response(ends)

        return self._apply(q, X, offset, finish, (*self._classes_shape, 2))

    def _apply(
        self, q: Gaussian, X: Any, offset: Any, finish: Callable[..., Array], shape: tuple[int, ...]
    ) -> Any:
        """``finish(mean, variance)`` of each row's linear predictor."""
        offset = self._offset(X, offset)
        if is_dask(X):
            return self._lazily(
                Gaussian._of(q._theta, q._form, q._centring), X, offset, finish, shape
            )
        matrix, unseen, _ = read_design(X, self.encoding)
        self._check_width(matrix.shape, np.ndim(X) if type(X) is np.ndarray else 2)
        if not matrix.shape[0]:
            return np.empty((0, *shape))
        mean, variance = self._moments(q, matrix, offset, 0)
        for term, (codes, values) in zip(getattr(self.encoding, "random", ()), unseen, strict=True):
            if (new := codes >= 0).any():
                if not set(term.components) <= set(self.unseen):
                    raise ValueError(
                        f"X has a new level of {term.name!r}, for which no prior is known."
                    )
                means, variances = np.array([self.unseen[name] for name in term.components]).T
                mean[new] = (mean[new].T + values[new] @ means).T
                spread = coupling(self.predictors).squeeze()
                variance[new] += np.multiply.outer(values[new] ** 2 @ variances, spread)
        return finish(mean, variance)

    def _offset(self, X: Any, offset: Any) -> Any:
        if offset is None and self.offset is None:
            return None
        if self.family == "Softmax":
            raise ValueError("Softmax has no offset. Leave it out.")
        offset = self.offset if offset is None else offset
        if not isinstance(offset, str):
            check_indexes(X=X, offset=offset)
            return offset
        if is_dask(X) and offset in getattr(X, "columns", ()):
            return X[offset]
        if not frames.is_frame(X):
            raise ValueError(f"The offset is the column {offset!r}, which X lacks. Pass offset=.")
        return frames.column(X, offset, "offset")

    def _check_width(self, shape: tuple[int, ...], ndim: int) -> None:
        if shape[1] != self.width:
            hint = " A 1-D X is one column; for one row, pass X[None, :]." if ndim == 1 else ""
            raise ValueError(f"X has {shape[1]} columns, but the model has {self.width}.{hint}")

    def _lazily(
        self, q: Gaussian, X: Any, offset: Any, finish: Callable[..., Array], shape: tuple[int, ...]
    ) -> Any:
        require("dask.array", "dask")
        from fastapprox.design.dask_arrays import as_dask_matrix
        from fastapprox.design.dask_rows import DaskRows, map_rows

        matrix = as_dask_matrix(dask_columns(X, self.encoding))
        self._check_width(matrix.shape, X.ndim)
        if offset is not None:
            offset = per_row_numbers(offset, "offset", DaskRows(matrix), signed=True)

        def compute(block: Any, offset: Array | None, first: int) -> Array:
            if not block.shape[0]:
                return np.empty((0, *shape))
            with using_threads(1):
                return finish(*self._moments(q, block, offset, first))

        return map_rows(compute, shape, matrix, offset)

    def _moments(self, q: Gaussian, matrix: Any, offset: Any, first: int) -> tuple[Array, Array]:
        """Shapes (n,) and (n,); with m linear predictors, (n, m) and (n, m, m)."""
        form, centring, m = q._form, q._centring, self.predictors
        few = type(matrix) is np.ndarray and matrix.size <= _FEW and isinstance(form, Rooted)
        if few and m == 1 and offset is None:
            design = np.ones((len(matrix), q.dim))
            centre = 0.0 if centring.centre is None else centring.centre
            np.subtract(matrix, centre, out=design[:, self.intercept :])
            if np.isfinite(design).all():
                roots = form.root_of(design.T)
                return design @ q._theta, np.square(roots, out=roots).sum(0)
        rows = LocalRows(read_block(matrix)).centred(self.intercept, centring.centre, centring.far)
        with using_threads():
            mean = rows.times(q._theta, m)
            if not np.isfinite(mean).all():
                refuse_non_finite(rows, getattr(self.encoding, "names", None), first)
                raise ValueError(f"X has values so large that predictions overflow. {FILL_OR_DROP}")
            variance = form.row_variances(rows, m)
        if offset is not None:
            mean[:, 0] += per_row_numbers(offset, "offset", rows, signed=True)
        return mean[:, 0] if m == 1 else mean, variance
