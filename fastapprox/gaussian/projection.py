"""The distribution of new rows' linear predictors under a Gaussian."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block, DenseBlock, MixedBlock, SparseBlock
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Pass
from fastapprox.gaussian.distribution import Distribution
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
    variances: dict[bool, Pass]  # by whether they are those of the classes' scores

    def centred(self, block: SparseBlock | MixedBlock) -> Block:
        return block.less(self.far, self.far_centre)


_prepared: WeakKeyDictionary[Distribution, _Prepared] = WeakKeyDictionary()


def _centred(q: Distribution, rows: LocalRows, intercept: bool) -> LocalRows:
    return rows.centred(intercept, q._centring.centre, q._centring.far)


def _prepare(q: Distribution, rows: LocalRows, intercept: bool, predictors: int) -> _Prepared:
    if (prepared := _prepared.get(q)) is None:
        centre = q._centring.centre
        far = np.arange(0) if q._centring.far is None else np.flatnonzero(q._centring.far)
        far_centre = np.zeros(0) if centre is None else centre[far]
        bias, slopes = _centred(q, rows, intercept).inward(q._theta, predictors)
        prepared = _prepared[q] = _Prepared(far, far_centre, bias, slopes, {})
    return prepared


def _variance_pass(form: Form, rows: LocalRows, predictors: int, scores: bool) -> Pass:
    if not scores:
        return form.variance_pass(rows, predictors)
    assert isinstance(form, Scored)
    return form.score_pass(rows)


def project_mean(q: Distribution, rows: LocalRows, intercept: bool, predictors: int) -> Array:
    """The means alone of `project`."""
    if isinstance(rows.block, DenseBlock):
        return _centred(q, rows, intercept).times(q._theta, predictors)
    prepared = _prepare(q, rows, intercept, predictors)
    return prepared.centred(rows.block).times(prepared.bias, prepared.slopes)


def project(
    q: Gaussian, rows: LocalRows, intercept: bool, predictors: int, scores: bool = False
) -> tuple[Array, Array]:
    """The means (n, predictors) of uncentred rows, and variances as `Form.row_variances` has them.

    With ``scores``, a `Scored` form gives the variances of all classes' scores instead. After the
    first call, a few sparse rows take a time that is free of the number of columns.
    """
    if isinstance(rows.block, DenseBlock) or rows.n > _FEW:
        rows = _centred(q, rows, intercept)
        variances = rows.scan(_variance_pass(q._form, rows, predictors, scores))[1]
        return rows.times(q._theta, predictors), variances
    prepared = _prepare(q, rows, intercept, predictors)
    if scores not in prepared.variances:
        work = _variance_pass(q._form, _centred(q, rows, intercept), predictors, scores)
        prepared.variances[scores] = work
    block = prepared.centred(rows.block)
    return block.times(prepared.bias, prepared.slopes), prepared.variances[scores].step(None, block)
