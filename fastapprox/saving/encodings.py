"""Records for how a frame's columns are read, and for labels and constants."""

import datetime
from typing import Any

from fastapprox.saving.fields import (
    FLAG,
    INTEGER,
    REAL,
    TEXT,
    TEXTS,
    Added,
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
from fastapprox.tabular.groups import GroupTerm

ENCODING = Maybe(OneOf("columns", "formula", "terms"))  # the first tag that fits is written
LITERAL = Literal("number", "bytes", "datetime", "date")
_EXPRESSION = OneOf("column", "constant", "call")
_PRODUCTS = Many(Many(OneOf("numeric", "categorical")))
_UTC = Added(FLAG, True)  # before version 3, times from polars and Arrow were stored in UTC, bare


def _levels_are_sound(factor: Categorical) -> bool:
    count = len(factor.levels)
    return (
        count == len(set(factor.levels)) > 0
        and (factor.reference is None or 0 <= factor.reference < count)
        and all(len(values) == count for values in (factor.contrasts or {}).values())
    )


def _version_1_terms(
    terms: Any, random: tuple[Categorical, ...], labels: tuple[str, ...]
) -> TermEncoding:
    groups = (
        GroupTerm(f.name, (f.source,), f.levels, ((),), False, f"1 | {f.name}", f.utc)
        for f in random
    )
    return TermEncoding(terms, tuple(groups), labels)


def _group(levels: tuple[Any, ...], **rest: Any) -> GroupTerm:
    return GroupTerm(levels=tuple(tuple(v) if type(v) is list else v for v in levels), **rest)


def _group_parts(term: GroupTerm) -> dict[str, Any]:
    return {"levels": term.levels if len(term.keys) == 1 else map(list, term.levels)}


def _group_is_sound(term: GroupTerm) -> bool:
    sizes = {len(level) if type(level) is tuple else 1 for level in term.levels}
    return (
        sizes == {len(term.keys)} and len(set(term.levels)) == len(term.levels) and term.width > 0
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
        {"terms": _PRODUCTS, "random": Many(OneOf("categorical")), "labels": TEXTS},
        _version_1_terms,
    ),
    "formula": Record(
        TermEncoding,
        {
            "terms": _PRODUCTS,
            "random": Many(OneOf("group")),
            "labels": TEXTS,
            "offsets": Many(OneOf("numeric")),
        },
    ),
    "group": Record(
        GroupTerm,
        {
            "name": TEXT,
            "keys": Many(_EXPRESSION),
            "levels": Many(LITERAL),
            "products": _PRODUCTS,
            "correlated": FLAG,
            "label": TEXT,
            "utc": _UTC,
        },
        _group,
        _group_parts,
        _group_is_sound,
    ),
    "numeric": Record(
        Numeric,
        {
            "name": TEXT,
            "source": _EXPRESSION,
            "parts": Maybe(TEXTS),
            "rotation": Added(Maybe(Many(Many(REAL)))),
        },
        sound=lambda factor: all(len(row) == factor.width for row in factor.rotation or ()),
    ),
    "categorical": Record(
        Categorical,
        {
            "name": TEXT,
            "source": _EXPRESSION,
            "levels": Many(LITERAL),
            "reference": Maybe(INTEGER),
            "contrasts": Maybe(Keyed(Many(REAL))),
            "utc": _UTC,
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
