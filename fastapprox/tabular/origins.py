"""A new origin for the variable of a random slope, if it lies very far from zero.

A level's intercept at zero is then a multiple of its slope to more digits than a float has, and
their covariance is singular to rounding. Under the default prior or a flat one, moving the origin
changes no prediction.
"""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from fastapprox._types import Array
from fastapprox.tabular.complete import per_row_argument
from fastapprox.tabular.expressions import Call, Constant
from fastapprox.tabular.factors import Factor, Numeric
from fastapprox.tabular.grammar import Bar, Variable
from fastapprox.tabular.products import Product
from fastapprox.tabular.table import Table

_FAR = 3000  # ranges from zero, which is about 10,000 sds of an evenly spread variable
_EXTENT_OF_CONSTANT = 1.0  # such as the date of the first batch in a chain of updates


@lru_cache(maxsize=256)
def movable_variables(bar: Bar, spanning: frozenset[Variable]) -> tuple[Variable, ...]:
    """Those whose origin does not change the span of the term's effects, which must be correlated.

    Each effect must also be there without the variable. Alone, any of the ``spanning`` variables
    stands for an intercept, since its columns add up to one.
    """
    effects = set(map(frozenset, bar.effects))
    if any(frozenset({variable}) in effects for variable in spanning):
        effects.add(frozenset())
    variables = dict.fromkeys(chain(*bar.effects)) if bar.correlated else ()
    return tuple(v for v in variables if all(effect - {v} in effects for effect in effects))


def _ends(factor: Numeric, arguments: Mapping[str, object], table: Table) -> tuple[float, float]:
    """Over the rows that count, since padding often has a time of zero."""
    values = factor.read(table).values
    counted: Array | bool = True
    for name in arguments.keys() & {"weights", "trials"}:
        counts = per_row_argument(name, arguments[name], table)
        if counts is not None and np.size(counts) == len(values):  # the model checks any other
            counted = counted & (np.ravel(counts) != 0)
    if counted is not True:
        values = values[counted]
    if not len(values):
        return math.inf, -math.inf
    return values.item(values.argmin()), values.item(values.argmax())


def with_near_origin(
    products: tuple[Product, ...], factor: Factor, table: Table, arguments: Mapping[str, object]
) -> tuple[Product, ...]:
    """If the factor is far, it loses a round number amid its values, and its name says so."""
    if not isinstance(factor, Numeric) or factor.parts is not None:
        return products
    lows, highs = zip(*table.each(partial(_ends, factor, arguments)), strict=True)
    middle = (min(lows) + max(highs)) / 2
    extent = max(highs) - min(lows) or _EXTENT_OF_CONSTANT
    if not math.isfinite(middle) or _FAR * extent >= abs(middle):
        return products
    origin = round(middle, -math.floor(math.log10(extent)))
    name = f"I({factor.name} {'-' if origin > 0 else '+'} {abs(origin):.16g})"
    moved = Numeric(name, Call("subtract", (factor.source, Constant(origin))))
    return tuple(tuple(moved if each is factor else each for each in term) for term in products)
