"""Records for how a frame's columns are read, and for labels and constants."""

import datetime
from typing import Any

from fastapprox.saving.fields import (
    INTEGER,
    REAL,
    TEXT,
    TEXTS,
    Keyed,
    Literal,
    Many,
    Maybe,
    OneOf,
    Record,
)
from fastapprox.tabular.encoding import ColumnEncoding, TermEncoding
from fastapprox.tabular.expressions import Call, Column, Constant
from fastapprox.tabular.factors import Categorical, Numeric

ENCODING = Maybe(OneOf("columns", "terms"))
LITERAL = Literal("number", "bytes", "datetime", "date")
_EXPRESSION = OneOf("column", "constant", "call")


def _levels_are_sound(factor: Categorical) -> bool:
    count = len(factor.levels)
    return (
        count == len(set(factor.levels)) > 0
        and (factor.reference is None or 0 <= factor.reference < count)
        and all(len(values) == count for values in (factor.contrasts or {}).values())
    )


def _dated(kind: Any) -> Record:
    return Record(
        kind,
        {"text": TEXT},
        lambda text: kind.fromisoformat(text),
        lambda value: {"text": value.isoformat()},
    )


RECORDS = {
    "columns": Record(ColumnEncoding, {"names": TEXTS}),
    "terms": Record(
        TermEncoding,
        {
            "terms": Many(Many(OneOf("numeric", "categorical"))),
            "random": Many(OneOf("categorical")),
            "labels": TEXTS,
        },
    ),
    "numeric": Record(Numeric, {"name": TEXT, "source": _EXPRESSION, "parts": Maybe(TEXTS)}),
    "categorical": Record(
        Categorical,
        {
            "name": TEXT,
            "source": _EXPRESSION,
            "levels": Many(LITERAL),
            "reference": Maybe(INTEGER),
            "contrasts": Maybe(Keyed(Many(REAL))),
        },
        sound=_levels_are_sound,
    ),
    "column": Record(Column, {"name": TEXT}),
    "constant": Record(Constant, {"value": LITERAL}),
    "call": Record(
        Call,
        {
            "function": TEXT,
            "arguments": Many(_EXPRESSION),
            "options": Keyed(LITERAL),
            "state": Keyed(LITERAL),
        },
    ),
    "number": Record(float, {"value": REAL}, lambda value: value, lambda value: {"value": value}),
    "bytes": Record(
        bytes, {"hex": TEXT}, lambda hex: bytes.fromhex(hex), lambda value: {"hex": value.hex()}
    ),
    "datetime": _dated(datetime.datetime),
    "date": _dated(datetime.date),
}
