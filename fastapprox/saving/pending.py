"""Records for the rows that a posterior keeps for its next update, and their priors as stated."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import MixedBlock
from fastapprox.inference.pending import PendingRows
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.stated import GroupPrior, LearnedNormal
from fastapprox.saving.encodings import LITERAL
from fastapprox.saving.fields import (
    FLAG,
    REAL,
    VECTOR,
    Added,
    Keyed,
    Many,
    Maybe,
    OneOf,
    Record,
)

PENDING = Added(Maybe(OneOf("pending_rows")), None)
LABELS = Added(Keyed(Maybe(Many(LITERAL))), {})
_ON_BLOCK = "normal", "flat", "learned_normal"
_VECTORS = "y", "frequencies", "trials", "offset"


def with_labels(prior: Any, labels: Mapping[str, Any]) -> Any:
    """The prior, whose arguments came as Series with these indexes."""
    vars(prior).update(_labels=labels)
    return prior


def pending_fits(pending: PendingRows, predictor: Any, classes: Array | None) -> bool:
    """Whether the rows have the model's columns, and responses that its kernels can index by."""
    if pending.X.shape[1] != getattr(predictor, "width", None):
        return False
    return classes is None or bool(np.isin(pending.y, np.arange(len(classes))).all())


def _pending_rows(**fields: Any) -> PendingRows:
    for name in _VECTORS:
        vector: Array | None = fields[name]
        if vector is not None:
            if len(vector) != fields["X"].shape[0]:
                raise ValueError("its pending rows and their values differ in number")
            fields[name] = frozen(vector)
    return PendingRows(**fields)


def _pending_rows_parts(pending: PendingRows) -> dict[str, Any]:
    return {"X": pending.X.merged() if isinstance(pending.X, MixedBlock) else pending.X}


def _named_priors(keys: tuple[Any, ...], priors: tuple[Any, ...]) -> dict[Any, Any]:
    names = (tuple(key) if isinstance(key, list) else key for key in keys)
    return dict(zip(names, priors, strict=True))


def _named_priors_parts(priors: dict[Any, Any]) -> dict[str, Any]:
    keys = [list(key) if isinstance(key, tuple) else key for key in priors]
    return {"keys": keys, "priors": priors.values()}


RECORDS = {
    "pending_rows": Record(
        PendingRows,
        {
            "X": OneOf("dense", "sparse"),
            "y": VECTOR,
            "frequencies": Maybe(VECTOR),
            "trials": Maybe(VECTOR),
            "offset": Maybe(VECTOR),
            "prior": Maybe(OneOf(*_ON_BLOCK, "named_priors", "gaussian", "posterior")),
            "intercept_prior": Maybe(OneOf("normal", "flat")),
            "group_prior": Maybe(OneOf("group_prior", "flat")),
            "log_evidence": REAL,
            "essential": FLAG,
        },
        _pending_rows,
        _pending_rows_parts,
    ),
    "learned_normal": Record(
        LearnedNormal,
        {"groups": Maybe(Many(LITERAL)), "autoscale": FLAG, "labels": LABELS},
        lambda labels, **arguments: with_labels(LearnedNormal(**arguments), labels),
        lambda prior: {"labels": prior._labels},
    ),
    "named_priors": Record(
        dict,
        {"keys": Many(LITERAL), "priors": Many(OneOf(*_ON_BLOCK))},
        _named_priors,
        _named_priors_parts,
    ),
    "group_prior": Record(GroupPrior, {"scale": REAL, "lkj": REAL, "autoscale": FLAG}),
}
