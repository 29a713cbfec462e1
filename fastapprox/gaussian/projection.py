"""The distribution of new rows' linear predictors under a Gaussian."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import DenseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.scores import Scored

_FEW = 64  # rows


@dataclass(frozen=True, eq=False)
class _Prepared:
    """Everything that would otherwise take a trip through all columns for each call."""

    far: Array
    far_centre: Array
    bias: Array
    slopes: Array
    variances: Pass


# For each Gaussian, the preparations for its linear predictors' variances and for its scores'.
_prepared: WeakKeyDictionary[Gaussian, dict[bool, _Prepared]] = WeakKeyDictionary()


def _variance_pass(form: Form, rows: LocalRows, predictors: int, scores: bool) -> Pass:
    if not scores:
        return form.variance_pass(rows, predictors)
    assert isinstance(form, Scored)
    return form.score_pass(rows)


def _prepare(q: Gaussian, rows: LocalRows, predictors: int, scores: bool) -> _Prepared:
    centre, marks = q._centring.centre, q._centring.far
    far = np.arange(0) if marks is None else np.flatnonzero(marks)
    far_centre = np.zeros(0) if centre is None else centre[far]
    variances = _variance_pass(q._form, rows, predictors, scores)
    return _Prepared(far, far_centre, *rows.inward(q._theta, predictors), variances)


def project(
    q: Gaussian, rows: LocalRows, intercept: bool, predictors: int, scores: bool = False
) -> tuple[Array, Array]:
    """The means (n, predictors) of uncentred rows, and variances as `Form.row_variances` has them.

    With ``scores``, a `Scored` form gives the variances of all classes' scores instead. After the
    first call, a few sparse rows take a time that is free of the number of columns.
    """
    block, centring = rows.block, (intercept, q._centring.centre, q._centring.far)
    if isinstance(block, DenseBlock) or rows.n > _FEW:
        rows = rows.centred(*centring)
        variances = rows.scan(_variance_pass(q._form, rows, predictors, scores))[1]
        return rows.times(q._theta, predictors), variances
    known = _prepared.setdefault(q, {})
    if scores not in known:
        known[scores] = _prepare(q, rows.centred(*centring), predictors, scores)
    prepared = known[scores]
    block = block.less(prepared.far, prepared.far_centre)
    return block.times(prepared.bias, prepared.slopes), prepared.variances.step(None, block)
