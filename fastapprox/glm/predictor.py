"""Predictions from a regression's posterior."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastapprox._arguments import FILL_OR_DROP, is_dask
from fastapprox._errors import warn
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import (
    check_indexes,
    per_row_numbers,
    read_design,
    read_lazily,
    refuse_non_finite,
)
from fastapprox.design.local import LocalRows
from fastapprox.gaussian.exchangeable import coupling
from fastapprox.gaussian.form import Rooted
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.projection import project
from fastapprox.glm.family import Family
from fastapprox.glm.groups import NewLevel
from fastapprox.inference.model import Predictor
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.tabular import columns as frames
from fastapprox.tabular.encoding import Encoding
from fastapprox.tabular.groups import GroupTerm

_FEW = 2**13  # entries of X so few that a pass's bookkeeping would cost more than its arithmetic


@dataclass(frozen=True, eq=False)
class RegressionPredictor(Predictor):
    """What a regression needs to turn new rows into predictions.

    Attributes
    ----------
    family : Family
    width : int
        Columns of X.
    intercept : bool
    encoding : Encoding or None
    offset : str or None
        The column that held the offset.
    unnamed_offset : bool
        Whether the offset was given as numbers instead, which new rows do not bring along.
    unseen : tuple of NewLevel
        For each group term, the prior of a new level; empty if a plain Gaussian was the prior.
    """

    noun = "coefficient"

    family: Family
    width: int
    intercept: bool
    encoding: Encoding | None
    offset: str | None
    unnamed_offset: bool
    unseen: tuple[NewLevel, ...]

    def __post_init__(self) -> None:
        family = self.family
        words = {"ratio_name": family.ratio_name, "ratio_remarks": family.ratio_remarks}
        vars(self).update(words, model_name=family.name, against_first=bool(family.predictor_shape))

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.family.predictors

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of X's columns, if they have any."""
        return self.encoding.names if self.encoding else None

    @property
    def groups(self) -> tuple[GroupTerm, ...]:
        """The group terms."""
        return self.encoding.random if self.encoding else ()

    def linear_predictor(
        self, q: Gaussian, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the linear predictor."""
        shape = *self.family.predictor_shape, 2

        def finish(mean: Array, variance: Array) -> Array:
            variance = variance if variance.ndim == 1 else variance.diagonal(0, 1, 2)
            return np.stack([mean, np.sqrt(variance)], -1).reshape(len(mean), *shape)

        both = self._apply(q, X, offset, groups, finish, shape)
        return both[..., 0], both[..., 1]

    def predict(self, q: Gaussian, X: Any, offset: Any, groups: str) -> Array:
        """Posterior predictive mean."""
        return self._apply(q, X, offset, groups, self.family.predict, self.family.mean_shape)

    def predict_band(self, q: Gaussian, X: Any, level: float, offset: Any, groups: str) -> Array:
        """Credible interval of the response's mean."""
        band = partial(self.family.band, level=level)
        return self._apply(q, X, offset, groups, band, (*self.family.mean_shape, 2))

    def check_offset_omitted(self) -> None:
        """For a later batch that was given no offset."""
        if self.offset is not None:
            raise ValueError(
                f"prior was fitted with offset={self.offset!r}. Pass that again, or offset=0."
            )
        self._warn_of_lost_offset()

    def _warn_of_lost_offset(self) -> None:
        if self.unnamed_offset:
            warn(
                "The model was fitted with an offset, but these rows have none, so it counts as 0. "
                "Pass theirs as offset=, or offset=0 to mean none."
            )

    def _apply(
        self,
        q: Gaussian,
        X: Any,
        offset: Any,
        groups: str,
        finish: Callable[..., Array],
        shape: tuple[int, ...],
    ) -> Any:
        """``finish(mean, variance)`` of each row's linear predictor."""
        offset = self._offset(X, offset)
        if is_dask(X):
            return self._lazily(q, X, offset, finish, shape)
        matrix, unseen, computed = read_design(X, self.encoding, groups)
        self._check_width(matrix.shape, np.ndim(X) if type(X) is np.ndarray else 2)
        if not matrix.shape[0]:
            return np.empty((0, *shape))
        mean, variance = self._moments(q, matrix, offset, 0)
        if computed is not None:
            mean += computed
        for term, (codes, values), level in itertools.zip_longest(self.groups, unseen, self.unseen):
            if (new := codes >= 0).any():
                if level is None:
                    raise ValueError(
                        f"X has a new level of {term.name!r}, for which no prior is known."
                    )
                mean[new] = (mean[new].T + values[new] @ level.mean).T
                spread = np.vecdot(values[new] @ level.covariance, values[new])
                variance[new] += np.multiply.outer(spread, coupling(self.predictors).squeeze())
        return finish(mean, variance)

    def _offset(self, X: Any, offset: Any) -> Any:
        if offset is None and self.offset is None:
            self._warn_of_lost_offset()
            return None
        if self.family.predictor_shape:
            raise ValueError(f"{self.family.name} has no offset. Leave it out.")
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
        matrix, offset = read_lazily(X, self.encoding, offset)
        self._check_width(matrix.shape, X.ndim)
        from fastapprox.design.dask_rows import map_rows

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
        rows = LocalRows(read_block(matrix))
        with using_threads(), np.errstate(invalid="ignore", over="ignore"):
            mean, variance = project(q, rows, self.intercept, m)
        if not np.isfinite(mean).all():
            refuse_non_finite(rows, self.columns, first)
            raise ValueError(f"X has values so large that predictions overflow. {FILL_OR_DROP}")
        if offset is not None:
            mean[:, 0] += per_row_numbers(offset, "offset", rows, signed=True)
        return mean[:, 0] if m == 1 else mean, variance
