"""The format: every record that a file may hold.

Tags and field names are a promise to users, and docs/saving.md lists them. When a class changes,
adapt its record's ``join`` and ``parts``, never its ``fields``. Anything that an earlier release
could not read needs a new ``archive.VERSION``, and a reader for this one.
"""

from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.density.bounds import Bounds
from fastapprox.density.curve.predictor import CurvePredictor
from fastapprox.families import FAMILIES
from fastapprox.families.ordinal.predictor import OrdinalPredictor
from fastapprox.gaussian.block_diagonal import Blocks
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.chains import Chains
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.gaussian.student import Satterthwaite, Student
from fastapprox.glm.building.constant_columns import NO_COLUMNS, ConstantColumns
from fastapprox.glm.building.groups import NewLevel
from fastapprox.glm.building.uninformed import ALL_INFORMED, Uninformed
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.drift import Drift
from fastapprox.glm.updating.given_sds import GivenSds
from fastapprox.glm.updating.pooling import RowMoments
from fastapprox.inference.names import Names
from fastapprox.inference.pending import PendingRows
from fastapprox.inference.record import FitRecord, SampleRecord
from fastapprox.inference.row_arguments import RowArguments
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.network.predictor import NetworkPredictor
from fastapprox.priors.first import FirstPrior, Reach
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.stated import Flat, Normal, SpikeSlab
from fastapprox.saving import covariances, encodings, pending
from fastapprox.saving.covariances import BLOCKS, CENTRING, FORM, blocks_fit, centring_fits
from fastapprox.saving.encodings import ENCODING, LITERAL
from fastapprox.saving.fields import (
    FLAG,
    INTEGER,
    MATRIX,
    REAL,
    TEXT,
    TEXTS,
    VECTOR,
    Added,
    Keyed,
    Many,
    Maybe,
    Numbers,
    OneOf,
    Plain,
    Record,
)
from fastapprox.saving.pending import LABELS, PENDING, pending_fits, with_labels

POSTERIOR = OneOf("sample", "posterior")
_GAUSSIAN = {"mean": VECTOR, "form": FORM, "centring": CENTRING}
_PER_COLUMN = Numbers((1, 0))


def _gaussian(mean: Array, form: Form, centring: Centring) -> Gaussian:
    return Gaussian._of(mean, form, centring)


def _gaussian_parts(q: Gaussian) -> dict[str, Any]:
    return {"mean": q._theta, "form": q._form, "centring": q._centring}


def _gaussian_is_sound(q: Gaussian) -> bool:
    base = q._form
    while isinstance(base, LowRank):  # which only in a prior may rest on a mere precision
        base = base.base
    fits = q._form.dim == q.dim > 0 and centring_fits(q._centring, q.dim)
    return fits and isinstance(base, Form)


def _labels(classes: tuple[Any, ...] | None) -> Array | None:
    mixed = len(set(map(type, classes or ()))) > 1
    return None if classes is None else frozen(np.array(classes, object if mixed else None))


def _posterior(mean: Array, form: Form, centring: Centring, classes: Any, **rest: Any) -> FitRecord:
    return FitRecord(_gaussian(mean, form, centring), classes=_labels(classes), **rest)


def _sample(
    chains: Array, ess: Array, rhat: Array, divergences: int, classes: Any, **rest: Any
) -> SampleRecord:
    if not (len(chains) == len(ess) == len(rhat) and chains.size and chains.shape[2] % 2 == 0):
        raise ValueError("its chains and their diagnostics do not fit together")
    distribution = Chains(np.ascontiguousarray(chains), ess, rhat, divergences)
    return SampleRecord(distribution, classes=_labels(classes), **rest)


def _sample_parts(record: Any) -> dict[str, Any]:
    q = record.distribution
    return {"chains": q._chains, "ess": q._ess, "rhat": q._rhat, "divergences": q._divergences}


def _posterior_parts(record: Any) -> dict[str, Any]:
    return _gaussian_parts(record.distribution)


def _hyper(names: tuple[str, ...], mode: Array, draws: Array, confidence: Array | None) -> Hyper:
    if not len(draws) or not len(names) == len(mode) == draws.shape[1]:
        raise ValueError("its hyperparameters' names and values differ in number")
    if confidence is not None and (not len(confidence) or confidence.shape[1] != len(names)):
        raise ValueError("its hyperparameters' names and intervals differ in number")
    return Hyper(names, mode, draws, confidence)


def _posterior_is_sound(post: Any) -> bool:
    predictor: Any = post.predictor
    centre = post.distribution._centring.centre
    if isinstance(predictor, RegressionPredictor):
        dim = predictor.predictors * (predictor.width + predictor.leading)
        fits = centre is None or (predictor.intercept and len(centre) == predictor.width)
        if predictor.given_sds:
            fits = fits and predictor.given_sds.distribution.dim == dim
        if predictor.drift:
            fits = fits and len(predictor.drift.gradient) == dim
        if predictor.touched:
            fits = fits and len(predictor.touched.columns) == predictor.width
            fits = (
                fits and isinstance(post.names, Names) and isinstance(post.first_prior, FirstPrior)
            )
        if predictor.moments:
            fits = fits and predictor.moments.root.shape == (dim + 1, dim + 1)
        if isinstance(post.prior, Normal | SpikeSlab):
            fits = fits and np.size(post.prior.sd) in (1, predictor.width)
    else:
        dim = predictor.net.dim if isinstance(predictor, NetworkPredictor) else len(predictor.low)
        fits = centre is None and np.size(getattr(post.prior, "sd", 0)) <= dim
    if isinstance(post.pending, PendingRows):
        fits = fits and pending_fits(post.pending, predictor, post.classes)
    q = post.distribution
    fits = fits and (post.inclusion is None or len(post.inclusion) == dim)
    return (
        fits
        and (isinstance(q, Chains) or _gaussian_is_sound(q))
        and q.dim == dim == len(post.names)
    )


def _normal(mean: Array, sd: Array, autoscale: bool, blocks: Blocks, labels: Any) -> Normal:
    if np.ndim(mean) and np.ndim(sd) and len(mean) != len(sd):
        raise ValueError("its prior's mean and sd differ in length")
    return with_labels(Normal._unchecked(mean, sd, autoscale, blocks), labels)


def _regression(
    make: Any, family: str, predictors: int, unseen: dict[str, tuple[float, ...]], **rest: Any
) -> RegressionPredictor:
    levels = []
    for term in rest["encoding"].random if rest["encoding"] and unseen else ():
        table = np.zeros((len(term.effects), 1 + len(term.effects)))
        for effect, name in enumerate(term.components):
            mean, variance, *earlier = unseen[name]
            table[effect, : 2 + effect] = mean, *earlier, variance
        levels.append(NewLevel(table[:, 0], table[:, 1:] + np.tril(table[:, 1:], -1).T))
    kind = FAMILIES[family].with_predictors(predictors)
    if (known := rest.pop("dispersion")) is not None and not known > 0:
        raise ValueError("its dispersion is not positive")
    kind.dispersion = known
    at = rest.pop("constant_columns")
    values = rest.pop("constant_values")
    if len(at) != len(values) or ((at < 0) | (at >= rest["width"])).any():
        raise ValueError("its constant columns are not among its columns")
    marked = rest["uninformed"].columns
    if ((marked < 0) | (marked >= rest["width"])).any():
        raise ValueError("its uninformed columns are not among its columns")
    constants = ConstantColumns(at, values)
    return make(kind, unseen=tuple(levels), constants=constants, **rest)


def _regression_parts(predictor: RegressionPredictor) -> dict[str, Any]:
    unseen = {
        name: [mean[effect], covariance[effect, effect], *covariance[effect, :effect]]
        for term, (mean, covariance, _) in zip(predictor.groups, predictor.unseen, strict=False)
        for effect, name in enumerate(term.components)
    }
    return {
        "family": predictor.family.name,
        "dispersion": predictor.family.dispersion,
        "unseen": unseen,
        "constant_columns": predictor.constants.positions,
        "constant_values": predictor.constants.values,
    }


def _reads(encoding: Any, width: int) -> bool:
    return encoding is None or len(encoding.names) == width


def _network_is_sound(network: NetworkPredictor) -> bool:
    width = network.sizes[0]
    if network.coverage is not None and network.coverage.shape != (4, width):
        return False
    if network.anchor is not None and len(network.anchor) != network.net.dim:
        return False
    return len(network.x_center) == len(network.x_scale) == width and _reads(
        network.encoding, width
    )


_FIT = {
    "names": OneOf("names", "column_names"),
    "predictor": OneOf("ordinal", "regression", "network", "density", "curve"),
    "classes": Maybe(Many(LITERAL)),
    "prior": Maybe(OneOf("normal", "flat", "spike_slab", "gaussian")),
    "method": Plain(str, ("laplace", "vi", "ep")),
    "covariance": Plain(str, ("full", "diagonal", "implicit", "kronecker")),
    "log_evidence": REAL,
    "log_evidence_se": REAL,
    "converged": FLAG,
    "n_iter": INTEGER,
    "n_obs": Maybe(INTEGER),
    "history": VECTOR,
    "notes": TEXTS,
    "hyper": Added(OneOf("hyper"), Hyper()),
}
_STUDENT = Added(Maybe(OneOf("student", "satterthwaite")), None)
_REGRESSION = {
    "family": Plain(str, tuple(FAMILIES)),
    "width": INTEGER,
    "intercept": FLAG,
    "predictors": INTEGER,
    "encoding": ENCODING,
    "offset": Maybe(TEXT),
    "unseen": Keyed(Many(REAL)),
    "unnamed_offset": Added(FLAG, False),
    "dispersion": Added(Maybe(REAL), None),
    "constant_columns": Added(Numbers((1,), np.int64), NO_COLUMNS.positions),
    "constant_values": Added(VECTOR, NO_COLUMNS.values),
    "freedom": Added(Maybe(REAL), None),
    "student": _STUDENT,
    "arguments": Added(OneOf("row_arguments"), RowArguments()),
    "uninformed": Added(OneOf("uninformed"), ALL_INFORMED),
    "given_sds": Added(Maybe(OneOf("given_sds")), None),
    "moments": Added(Maybe(OneOf("row_moments")), None),
    "drift": Added(Maybe(OneOf("drift")), None),
    "touched": Added(Maybe(OneOf("touched")), None),
    "weight": Added(REAL, 0.0),
    "typical_offset": Added(Maybe(REAL), None),
}

RECORDS = {
    "sample": Record(
        SampleRecord,
        {
            "chains": Numbers((3,)),
            "ess": VECTOR,
            "rhat": VECTOR,
            "divergences": INTEGER,
            **_FIT,
            "method": Plain(str, ("mcmc",)),
        },
        _sample,
        _sample_parts,
        _posterior_is_sound,
    ),
    "posterior": Record(
        FitRecord,
        {
            **_GAUSSIAN,
            **_FIT,
            "inclusion": Added(Maybe(VECTOR), None),
            "first_prior": Added(Maybe(OneOf("first_prior", "gaussian")), None),
            "kept": Added(REAL, 1.0),
            "pending": PENDING,
        },
        _posterior,
        _posterior_parts,
        _posterior_is_sound,
    ),
    "hyper": Record(
        Hyper,
        {"names": TEXTS, "mode": VECTOR, "draws": MATRIX, "confidence": Added(Maybe(MATRIX))},
        _hyper,
        lambda hyper: {"draws": hyper._draws._points.T, "confidence": hyper._confidence},
    ),
    "row_moments": Record(
        RowMoments, {"root": MATRIX, "weight": REAL}, sound=lambda moments: moments.weight > 0
    ),
    "drift": Record(
        Drift,
        {
            "gradient": VECTOR,
            "lag": VECTOR,
            "square": REAL,
            "chance": REAL,
            "log_noise": REAL,
            "first_share": REAL,
        },
        sound=lambda drift: drift.chance >= 0 and len(drift.lag) == len(drift.gradient),
    ),
    "satterthwaite": Record(
        Satterthwaite,
        {"moments": Numbers((3,)), "loadings": MATRIX},
        sound=lambda t: len(t.moments) > 0 and t.moments.shape[1:] == (len(t.loadings),) * 2,
    ),
    "student": Record(Student, {"freedom": REAL, "inflation": REAL}, sound=lambda t: min(t) > 0),
    "row_arguments": Record(
        RowArguments,
        {"columns": Keyed(TEXT), "numbers": Keyed(REAL), "arrays": TEXTS, "drops_missing": FLAG},
    ),
    "uninformed": Record(
        Uninformed,
        {
            "constant": Numbers((1,), np.int64),
            "values": VECTOR,
            "dummies": Numbers((1,), np.int64),
            "null_space": MATRIX,
        },
        sound=lambda found: (
            len(found.constant) == len(found.values)
            and len(found.null_space) == 1 + len(found.dummies)
        ),
    ),
    "names": Record(tuple, {"items": TEXTS}, lambda items: items, lambda names: {"items": names}),
    "column_names": Record(
        Names,
        {
            "columns": Maybe(TEXTS),
            "width": INTEGER,
            "intercept": FLAG,
            "blocks": TEXTS,
            "cutpoints": Added(TEXTS, ()),
        },
        sound=lambda names: names.columns is None or len(names.columns) == names.width,
    ),
    "normal": Record(
        Normal,
        {
            "mean": _PER_COLUMN,
            "sd": _PER_COLUMN,
            "autoscale": FLAG,
            "blocks": BLOCKS,
            "labels": LABELS,
        },
        _normal,
        lambda prior: {"blocks": prior._blocks, "labels": prior._labels},
        lambda prior: blocks_fit(prior._blocks, np.size(prior.sd)),
    ),
    "first_prior": Record(
        FirstPrior,
        {
            "mean": VECTOR,
            "sd": VECTOR,
            "centring": CENTRING,
            "levels": Many(INTEGER),
            "blocks": BLOCKS,
            "unit": Added(Maybe(REAL), None),
            "reach": Added(Maybe(OneOf("reach")), None),
        },
        sound=lambda first: (
            len(first.mean) == len(first.sd)
            and centring_fits(first.centring, len(first.sd))
            and blocks_fit(first.blocks, len(first.sd))
            and (first.unit is None or first.unit > 0)
            and (first.reach is None or len(first.reach.marks) <= len(first.sd))
        ),
    ),
    "reach": Record(
        Reach,
        {
            "marks": Numbers((1,), np.bool_),
            "of_groups": FLAG,
            "unit": REAL,
            "spread": REAL,
            "columns": Numbers((1,), np.int64),
            "then": MATRIX,
            "now": MATRIX,
            "discount": Added(REAL, 0.0),
        },
        sound=lambda reach: (
            reach.unit > 0
            and min(reach.spread, reach.discount) >= 0
            and reach.then.shape == reach.now.shape == (len(reach.columns), 2)
            and bool(((reach.columns >= 0) & (reach.columns < len(reach.marks))).all())
        ),
    ),
    "spike_slab": Record(
        SpikeSlab,
        {"mean": VECTOR, "sd": VECTOR, "probability": VECTOR, "blocks": BLOCKS},
        SpikeSlab._unchecked,
        lambda prior: {"probability": prior._probability, "blocks": prior._blocks},
        lambda prior: (
            len(prior.mean) == len(prior.sd) == len(prior._probability)
            and blocks_fit(prior._blocks, len(prior.sd))
        ),
    ),
    "given_sds": Record(
        GivenSds,
        {
            "distribution": OneOf("gaussian"),
            "names": TEXTS,
            "values": VECTOR,
            "hyperpriors": VECTOR,
            "bases": VECTOR,
            "roots": VECTOR,
            "covariance": VECTOR,
            "weight": REAL,
            "log_evidence_given": REAL,
            "log_evidence": REAL,
            "is_exact": FLAG,
            "skew": Added(VECTOR, np.empty(0)),
        },
        sound=lambda given: (
            len(given.names) == len(given.values) == len(given.hyperpriors)
            and len(given.covariance) in (0, len(given.names) ** 2)
            and len(given.skew) in (0, given.distribution.dim)
            and len(given.roots) == len(given.bases)
            and (given.hyperpriors > 0).all()
        ),
    ),
    "flat": Record(Flat, {}),
    "gaussian": Record(Gaussian, _GAUSSIAN, _gaussian, _gaussian_parts, _gaussian_is_sound),
    "regression": Record(
        RegressionPredictor,
        _REGRESSION,
        partial(_regression, RegressionPredictor),
        _regression_parts,
        sound=lambda predictor: _reads(predictor.encoding, predictor.width),
    ),
    "ordinal": Record(
        OrdinalPredictor,
        {**_REGRESSION, "cutpoints": INTEGER},
        partial(_regression, OrdinalPredictor),
        _regression_parts,
        sound=lambda predictor: (
            _reads(predictor.encoding, predictor.width) and predictor.cutpoints > 0
        ),
    ),
    "network": Record(
        NetworkPredictor,
        {
            "sizes": Many(INTEGER),
            "regression": FLAG,
            "encoding": ENCODING,
            "x_center": VECTOR,
            "x_scale": VECTOR,
            "y_center": REAL,
            "y_scale": REAL,
            "linearised": FLAG,
            "weight_sds": Maybe(VECTOR),
            "noise": Maybe(REAL),
            "coverage": Added(Maybe(MATRIX), None),
            "shrinkage": Added(Maybe(REAL), None),
            "seen_variance": Added(REAL, 0.0),
            "anchor": Added(Maybe(VECTOR), None),
            "seen_rows": Added(REAL, 0.0),
        },
        sound=_network_is_sound,
    ),
    "curve": Record(
        CurvePredictor,
        {"low": VECTOR, "high": VECTOR, "student": _STUDENT},
        sound=lambda curve: len(curve.low) == len(curve.high),
    ),
    "density": Record(
        Bounds,
        {"low": VECTOR, "high": VECTOR, "names": TEXTS},
        sound=lambda bounds: len(bounds.low) == len(bounds.high) == len(bounds.names),
    ),
    **covariances.RECORDS,
    **pending.RECORDS,
    **encodings.RECORDS,
}
