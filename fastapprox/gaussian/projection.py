"""The distribution of new rows' linear predictors under a Gaussian."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass
from fastapprox.gaussian.gaussian import Gaussian

_FEW = 64  # rows


@dataclass(frozen=True, eq=False)
class _Prepared:
    """Everything that would otherwise take a trip through all columns for each call."""

    far: Array
    far_centre: Array
    bias: Array
    slopes: Array
    variances: Pass


_prepared: WeakKeyDictionary[Gaussian, _Prepared] = WeakKeyDictionary()


def _prepare(q: Gaussian, rows: LocalRows, predictors: int) -> _Prepared:
    centre, marks = q._centring.centre, q._centring.far
    far = np.arange(0) if marks is None else np.flatnonzero(marks)
    far_centre = np.zeros(0) if centre is None else centre[far]
    variances = q._form.variance_pass(rows, predictors)
    return _Prepared(far, far_centre, *rows.inward(q._theta, predictors), variances)


def project(q: Gaussian, rows: LocalRows, intercept: bool, predictors: int) -> tuple[Array, Array]:
    """The means (n, predictors) of uncentred rows, and variances as `Form.row_variances` has them.

    After the first call, a few sparse rows take a time that is free of the number of columns.
    """
    block, centring = rows.block, (intercept, q._centring.centre, q._centring.far)
    if isinstance(block, DenseBlock) or rows.n > _FEW:
        rows = rows.centred(*centring)
        return rows.times(q._theta, predictors), q._form.row_variances(rows, predictors)
    if (prepared := _prepared.get(q)) is None:
        prepared = _prepared[q] = _prepare(q, rows.centred(*centring), predictors)
    block = block.less(prepared.far, prepared.far_centre)
    return block.times(prepared.bias, prepared.slopes), prepared.variances.step(None, block)
