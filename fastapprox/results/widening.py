"""A fit on the columns that its rows touched, as the same fit on more columns."""

from dataclasses import replace
from typing import Any, cast

from fastapprox._later import Later, changed, unread
from fastapprox.design.touched import Touched
from fastapprox.gaussian.block_diagonal import Blocks
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.widened import widened_centring, widened_form
from fastapprox.glm.building.constant_columns import ConstantColumns
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.inference.names import Names
from fastapprox.inference.pending import PendingRows
from fastapprox.inference.record import FitRecord
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.stated import Normal


def widened(record: FitRecord, touched: Touched) -> FitRecord:
    """With the record's columns at those of ``touched``, and the spare one's prior on the rest."""
    predictor = cast(RegressionPredictor, record.predictor)
    leading = predictor.leading
    pending = record.pending
    if isinstance(pending, PendingRows):
        prior = _prior(pending.prior, touched, leading)
        pending = changed(pending, X=touched.widened_block(pending.X), prior=prior)
    return replace(
        record,
        log_evidence=unread(record, "log_evidence"),
        distribution=_gaussian(cast(Gaussian, record.distribution), touched, leading),
        names=widened_names(record, touched),
        predictor=_predictor(predictor, touched),
        prior=Later(_prior, unread(record, "prior"), touched, leading),
        first_prior=Later(_first_prior, unread(record, "first_prior"), touched, leading),
        pending=pending,
    )


def widened_names(record: FitRecord, touched: Touched) -> Names:
    """Those of all the coefficients."""
    return replace(cast(Names, record.names), columns=None, width=touched.width)


def _gaussian(q: Gaussian, touched: Touched, leading: int) -> Gaussian:
    theta = touched.after(leading).widened(q._theta)
    form = widened_form(q._form, touched, leading)
    return Gaussian._of(theta, form, widened_centring(q._centring, touched))


def _blocks(blocks: Blocks, touched: Touched) -> Blocks:
    return tuple((touched.columns[positions], block) for positions, block in blocks)


def _prior(prior: Any, touched: Touched, leading: int) -> Any:
    """A model's argument or a result's attribute. One that is alike for all columns stays."""
    if isinstance(prior, FitRecord):
        return widened(prior, touched)
    if isinstance(prior, Gaussian):
        return _gaussian(prior, touched, leading)
    if isinstance(prior, Normal):
        return prior._mapped(touched.widened, _blocks(prior._blocks, touched))
    return prior


def _first_prior(first: FirstPrior, touched: Touched, leading: int) -> FirstPrior:
    coefficients = touched.after(leading)
    if reach := first.reach:
        columns, entries = touched.widened_subset(reach.columns)
        reach = replace(reach, marks=coefficients.widened(reach.marks), columns=columns)
        reach = replace(reach, then=reach.then[entries], now=reach.now[entries])
    return replace(
        first,
        reach=reach,
        mean=coefficients.widened(first.mean),
        sd=coefficients.widened(first.sd),
        centring=widened_centring(first.centring, touched),
        blocks=_blocks(first.blocks, coefficients),
    )


def _predictor(predictor: RegressionPredictor, touched: Touched) -> RegressionPredictor:
    positions, entries = touched.widened_subset(predictor.constants.positions)
    constants = ConstantColumns(positions, predictor.constants.values[entries])
    uninformed = predictor.uninformed
    positions, entries = touched.widened_subset(uninformed.constant)
    drift = predictor.drift
    # The rows' moments are a dense square, so they are dropped and not widened.
    moments = predictor.moments if touched.width == predictor.width else None
    return changed(
        predictor,
        width=touched.width,
        constants=constants,
        uninformed=uninformed.with_constant(positions, uninformed.values[entries]),
        moments=moments,
        drift=drift and drift.mapped(touched.after(predictor.leading).widened),
        touched=None,
    )
