"""Formulas: from a string and a frame to a response and an encoding.

Formulaic parses the string and decides which factors lose a level. The result is kept as data.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import require, warn
from fastapprox._types import Array
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.expressions import Column, Expression, Python
from fastapprox.tabular.factors import (
    Categorical,
    Factor,
    as_level,
    evaluate,
    learn_factor,
    refuse_missing,
    warn_if_uninformative,
    warn_of_saved_index,
)
from fastapprox.tabular.parsing import Parsed, caller_scope, parse_factor
from fastapprox.tabular.table import Table, pandas, tidy


@dataclass(frozen=True)
class FormulaData:
    """What a model needs from a formula and a frame.

    Attributes
    ----------
    frame : data frame
        The rows kept.
    encoding : Encoding
    y : ndarray
    intercept : bool
    columns : dict
        Weights, offset and trials for the rows kept, each None if it was not given.
    dropped : int
        How many rows had missing values.
    """

    frame: Any
    encoding: Encoding
    y: Array
    intercept: bool
    columns: dict[str, Any]
    dropped: int


def read_formula(
    formula: str,
    data: Any,
    *,
    random: str | Iterable[str] | None,
    missing: str,
    columns: Mapping[str, object],
    encoding: Encoding | None = None,
) -> FormulaData:
    """Read ``data`` as ``formula`` says, with an earlier fit's ``encoding`` if one is given."""
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}.')
    require("formulaic", "formula")  # first, since this extra brings the others
    table = Table(pandas().DataFrame(data) if isinstance(data, dict) else data, "data")
    random = () if random is None else random
    groups = list(dict.fromkeys([random] if isinstance(random, str) else random))
    table.require(groups, "random=")
    per_row = {name: _per_row(name, value, table) for name, value in columns.items()}
    named = [value for value in columns.values() if isinstance(value, str)]

    left, terms, intercept = _parse(formula, [n for n in table.names if n not in groups + named])
    scope = caller_scope()
    response, _, *coding = parse_factor(left, table, scope)
    if any(part is not None for part in coding):
        raise ValueError(f"The response {left.expr!r} cannot order its labels. Pass classes=.")
    labels = tuple(":".join(factor.expr for factor in term) for term in terms)
    if encoding is None:
        parsed = {f.expr: parse_factor(f, table, scope) for term in terms for f in term}
        sources = [*(factor.source for factor in parsed.values()), *map(Column, groups)]
    else:
        _check_same_model(encoding, labels, groups)
        sources = list(encoding.sources)

    if isinstance(response, Column) and response in sources:
        raise ValueError(f"{response.name!r} is both the response and a predictor. Keep one.")
    warn_of_saved_index((name for source in sources for name in source.columns), table)

    keep = _complete_rows(table, [response, *sources], named, per_row, missing)
    dropped = len(table) - len(keep)
    if dropped:
        table = table.take(keep)
        per_row = {k: v[keep] if np.ndim(v) else v for k, v in per_row.items()}
    y = evaluate(left.expr, response, table)[0]
    if encoding is None:
        names = [[factor.expr for factor in term] for term in terms]
        encoding = _learn(names, parsed, groups, intercept, labels, table)
    else:
        encoding.encode(table)  # here, errors name rows as the user's frame numbers them
    return FormulaData(table.native, encoding, y, intercept, per_row, dropped)


def _parse(formula: str, available: list[str]) -> tuple[Any, list[Sequence[Any]], bool]:
    """The response, the factors of each term, and whether there is an intercept."""
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string like "y ~ x", not a {type(formula).__name__}.')
    formulaic = require("formulaic", "formula")
    bars = ' For a random intercept such as (1 | g), pass random=["g"].' if "|" in formula else ""
    try:
        parts = formulaic.Formula.from_spec(
            formula, context={"__formulaic_variables_available__": available}
        )
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"Cannot read the formula {formula!r}: {reason}{bars}") from error
    left, right = getattr(parts, "lhs", None), getattr(parts, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in (left, right)):
        raise ValueError(f'The formula {formula!r} must have the form "y ~ terms".{bars}')
    assert left is not None and right is not None
    if len(left) != 1 or len(left[0].factors) != 1:
        raise ValueError(
            f"The formula {formula!r} must have one response. For successes out of a total, "
            "pass trials=; for arithmetic, write I(...)."
        )
    terms = [term.factors for term in right if term != "1"]
    if any(factor.eval_method.value == "literal" for term in terms for factor in term):
        raise ValueError(f"The formula {formula!r} scales a term by a number. Write I(2 * x).")
    return left[0].factors[0], terms, len(terms) < len(right)


def _per_row(argument: str, value: Any, table: Table) -> Any:
    """Weights, offset or trials as an array in the frame's order, unless None or a scalar."""
    if isinstance(value, str):
        table.require([value], f"{argument}={value!r}")
        return table.values(value)
    if np.ndim(value) == 0:
        return value
    if len(value) != len(table):
        raise ValueError(f"{argument} has {len(value):,} values, but data has {len(table):,} rows.")
    if isinstance(value, pandas().Series) and table.index is not None:
        if not value.index.equals(table.index):
            raise ValueError(
                f"The indexes of data and {argument} differ, so their rows may not match. "
                f"Align them, or pass {argument}.to_numpy() to match by position."
            )
    elif np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    return tidy(value)


def _complete_rows(
    table: Table,
    sources: Sequence[Expression],
    named: Sequence[str],
    per_row: Mapping[str, Any],
    missing: str,
) -> Array:
    """The positions of the rows to fit. Only columns that the model uses count."""
    if not len(table):
        raise ValueError("data has no rows. A model needs at least one.")
    table.require(name for source in sources for name in source.columns)
    used = [*(name for source in sources for name in source.complete_columns), *named]
    gaps = {name: pandas().isna(table.values(name)) for name in used}
    if missing == "raise":
        for name, mask in gaps.items():
            refuse_missing(name, mask, table)
        return np.arange(len(table))

    lost = np.zeros(len(table), dtype=bool)
    for mask in gaps.values():
        lost |= mask
    for argument, values in per_row.items():
        if np.ndim(values):
            mask = pandas().isna(values).reshape(len(table), -1).any(axis=1)
            gaps[f"{argument}="], lost = mask & ~lost, lost | mask
    counts = Counter({name: int(mask.sum()) for name, mask in gaps.items() if mask.any()})
    where = ", ".join(f"{count:,} in {name}" for name, count in counts.most_common())
    if lost.all():
        raise ValueError(f"Every row of data has a missing value ({where}). Fill some in.")
    if lost.any():
        warn(f"Dropped {lost.sum():,} of {len(table):,} rows with missing values ({where}).")
    return np.flatnonzero(~lost)


def _check_same_model(encoding: Encoding, labels: Sequence[str], groups: Sequence[str]) -> None:
    earlier = encoding.labels if isinstance(encoding, TermEncoding) else encoding.names
    random = list(dict.fromkeys(filter(None, encoding.groups or ())))
    if set(labels) != set(earlier) or set(groups) != set(random):
        raise ValueError(
            f"prior was fitted with the terms {listing(earlier)} and random={random}, but this "
            f"model has {listing(labels)} and random={list(groups)}. Use the same for both."
        )


def _learn(
    terms: Sequence[Sequence[str]],
    parsed: Mapping[str, Parsed],
    groups: Sequence[str],
    intercept: bool,
    labels: tuple[str, ...],
    table: Table,
) -> TermEncoding:
    for name, *others in terms:
        source = parsed[name].source
        if not others and isinstance(source, Column) and source.name in groups:
            raise ValueError(
                f"{source.name!r} is both a term of the formula and in random=. Keep one."
            )
    full = {name: _learn_factor(name, factor, table) for name, factor in parsed.items()}
    coded = tuple(
        tuple(
            _reduce(full[name], parsed[name].contrasts) if less else full[name] for name, less in t
        )
        for t in _full_rank(terms, full, intercept)
    )
    random = (learn_factor(name, Column(name), table, declared=True) for name in groups)
    return TermEncoding(coded, tuple(f for f in random if isinstance(f, Categorical)), labels)


def _learn_factor(name: str, parsed: Parsed, table: Table) -> Factor:
    factor = learn_factor(name, parsed.source, table, parsed.declared)
    if isinstance(parsed.source, Python):
        _check_row_by_row(name, parsed.source, table)
    if isinstance(factor, Categorical) and parsed.levels is not None:
        factor = replace(factor, levels=tuple(as_level(level) for level in parsed.levels))
        factor.read(table)  # raises for a level that the list leaves out
    warn_if_uninformative(factor, table)
    return factor


def _check_row_by_row(name: str, source: Expression, table: Table) -> None:
    """Refuse the likes of ``x - x.mean()``, which would mean something else at prediction."""
    rows = np.arange(len(table) // 2, len(table))
    whole, part = (
        evaluate(name, source, table)[0][rows],
        evaluate(name, source, table.take(rows))[0],
    )
    same = np.allclose if whole.dtype.kind == "f" else np.array_equal
    if whole.shape != part.shape or not same(whole, part):
        raise ValueError(
            f"The formula's {name!r} gives a row a value that depends on the other rows, so "
            "predictions would be wrong. Use center, scale, poly or bs, which remember the "
            "training data, or compute the column beforehand."
        )


def _full_rank(
    terms: Sequence[Sequence[str]], factors: Mapping[str, Factor], intercept: bool
) -> list[list[tuple[str, bool]]]:
    """The products to form, and which of their factors lose a level.

    That depends only on which factors are categorical, so formulaic decides it on two rows.
    """
    alias = {name: f"f{position}" for position, name in enumerate(factors)}
    stand_in = pandas().DataFrame(
        {
            alias[name]: pandas().Categorical([0, 1]) if isinstance(f, Categorical) else [0.0, 1.0]
            for name, f in factors.items()
        },
        index=[0, 1],
    )
    text = " + ".join([str(int(intercept)), *(":".join(alias[n] for n in t) for t in terms)])
    spec = require("formulaic", "formula").model_matrix(text, stand_in, context={}).model_spec
    names = {short: name for name, short in alias.items()}
    return [
        [(names[scoped.factor.expr], scoped.reduced) for scoped in product.factors]
        for term in spec.structure
        for product in term.scoped_terms
        if product.factors
    ]


def _reduce(factor: Factor, contrasts: Any) -> Factor:
    """The factor with one column fewer than it has levels."""
    assert isinstance(factor, Categorical)
    if contrasts is None:
        return replace(factor, reference=0)
    module, levels = require("formulaic.transforms.contrasts", "formula"), list(factor.levels)
    try:
        if isinstance(contrasts, type):
            contrasts = contrasts()
        elif not isinstance(contrasts, module.Contrasts):
            contrasts = module.CustomContrasts(contrasts)
        if isinstance(contrasts, module.TreatmentContrasts):
            dropped = contrasts.get_drop_field(levels, reduced_rank=False)
            return replace(factor, reference=levels.index(dropped))
        coding = contrasts.get_coding_matrix(levels, reduced_rank=True)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The contrasts in {factor.name!r} do not suit its levels, {listing(levels)}: {error}"
        ) from error
    spelling = contrasts.get_factor_format(levels, reduced_rank=True)
    columns = {
        spelling.format(name=factor.name, field=field): tuple(map(float, values))
        for field, values in coding.items()
    }
    return replace(factor, contrasts=columns)
