"""How a regression reads new rows: their columns, offsets and new levels."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastapprox._arguments import check_size, is_dask, is_sparse
from fastapprox._later import on_use
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.inputs import (
    check_indexes,
    is_encoded_lazily,
    map_partitions,
    per_row_numbers,
    read_design,
    read_lazily,
    refuse_non_finite,
)
from fastapprox.design.local import LocalRows
from fastapprox.glm.building.groups import NewLevel
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.predicting.moments import FEW
from fastapprox.glm.predicting.new_rows import NewLevels, NewRows
from fastapprox.inference.model import Predictor
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.tabular import columns as frames
from fastapprox.tabular.encoding import Encoded, Encoding
from fastapprox.tabular.groups import GroupTerm

_NARROW = 256  # columns up to which a few rows of dummies are quicker dense
_WIDE = 1000  # columns beyond which a formula's design is given as a sparse matrix


class RowReader(Predictor):
    """The half of `RegressionPredictor` that reads rows. That class describes the attributes."""

    family: Family
    width: int
    intercept: bool
    encoding: Encoding | None
    offset: str | None
    unnamed_offset: bool
    unseen: on_use[tuple[NewLevel, ...]]

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.family.predictors

    @property
    def columns(self) -> Sequence[str] | None:
        """The names of X's columns, if they have any."""
        return self.encoding.names if self.encoding else None

    @property
    def groups(self) -> tuple[GroupTerm, ...]:
        """The group terms."""
        return self.encoding.random if self.encoding else ()

    def design(self, X: Any, groups: str) -> Any:
        """The matrix that takes the coefficients to the linear predictors."""
        from scipy import sparse

        refuse_dask(X)
        matrix = self._matrix(X, groups).matrix
        m = self.predictors
        refuse_non_finite(LocalRows(read_block(matrix)), self.columns)
        n = matrix.shape[0]
        p = self.width + self.intercept
        ones = np.ones((n, int(self.intercept)))
        several = bool(self.family.predictor_shape)
        dense = isinstance(matrix, np.ndarray)
        if not several and (
            is_sparse(X) or (p > _WIDE and self.encoding and self.encoding.needs_frame)
        ):
            parts = [sparse.csr_array(part) for part in (ones, matrix if dense else matrix.tocsr())]
            return sparse.hstack(parts, format="csr", dtype=np.float64)
        check_size((n, m * m * p), "design", "Pass fewer rows at a time.")
        whole = np.hstack([ones, matrix if dense else matrix.toarray()])
        return (
            (np.eye(m)[:, :, None] * whole[:, None, None]).reshape(n, m, m * p)
            if several
            else whole
        )

    def check_offset_omitted(self) -> None:
        """For a later batch that was given no offset."""
        if self.offset is not None:
            raise ValueError(
                f"prior was fitted with offset={self.offset!r}. Pass that again, or offset=0."
            )
        self._refuse_lost_offset()

    def _refuse_lost_offset(self) -> None:
        if self.unnamed_offset:
            raise ValueError(
                "The model was fitted with an offset, but these rows have none. Pass theirs as "
                "offset=, or offset=0 to mean none."
            )

    def _over(self, compute: Callable[[NewRows], Array], X: Any, offset: Any, groups: str) -> Any:
        offset = self._offset(X, offset)
        if not is_dask(X):
            return compute(self._read(X, offset, groups))
        if self.encoding and is_encoded_lazily(X, self.encoding):
            return map_partitions(
                lambda part, own: compute(self._read(part, own, groups)), X, self.encoding, offset
            )
        matrix, offset = read_lazily(X, self.encoding, offset)
        self._check_width(matrix.shape, X.ndim)
        from fastapprox.design.dask_rows import map_rows

        def task(block: Any, offset: Array | None, first: int) -> Array:
            with using_threads(1):
                return compute(
                    NewRows(LocalRows(read_block(block)), offset, (), self.columns, first)
                )

        return map_rows(task, task(np.empty((0, self.width)), None, 0).shape[1:], matrix, offset)

    def _matrix(self, X: Any, groups: str) -> Encoded:
        few = FEW // (1 + self.width) if self.width < _NARROW and self.predictors == 1 else 0
        encoded = read_design(X, self.encoding, groups, few)
        self._check_width(encoded.matrix.shape, np.ndim(X) if type(X) is np.ndarray else 2)
        return encoded

    def _read(self, X: Any, offset: Any, groups: str, averaged: Sequence[int] = ()) -> NewRows:
        """In the ``averaged`` terms, every row is also listed as having a new level."""
        matrix, unseen, total = self._matrix(X, groups)
        rows = LocalRows(read_block(matrix))
        levels = []
        if offset is not None and rows.n:
            given = per_row_numbers(offset, "offset", rows, signed=True)
            if total is not None and not (self.offset or self.unnamed_offset):
                _refuse_as_replacement(given, total)
            total = given if total is None else total + given
        terms = itertools.zip_longest(self.groups, unseen, self.unseen)
        for k, (term, found, prior) in enumerate(terms):
            if found.new_codes is not None or (k in averaged and rows.n):
                if prior is None:
                    raise ValueError(
                        f"X has a new level of {term.name!r}, for which no prior is known."
                    )
                codes = found.codes
                new = np.ones(rows.n, bool) if k in averaged else codes >= 0
                levels.append(NewLevels(term, prior, codes, found.values * new[:, None]))
        return NewRows(rows, total, tuple(levels), self.columns)

    def _offset(self, X: Any, offset: Any) -> Any:
        if offset is None and self.offset is None:
            self._refuse_lost_offset()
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


def _refuse_as_replacement(given: Array, of_formula: Array) -> None:
    """An offset of zero, or a copy of the formula's, can only be meant to take its place."""
    if of_formula.any() and (not given.any() or np.allclose(given, of_formula)):
        raise ValueError(
            "offset= is added to the formula's offset(...), and does not replace it. Leave it out, "
            "and change that term's column in X: for rates, set the exposure to 1."
        )


def refuse_dask(X: Any) -> None:
    """Raise, for a use that needs its rows in memory."""
    if is_dask(X):
        raise TypeError("X is a Dask collection. Pass X.compute(), or a sample of its rows.")
