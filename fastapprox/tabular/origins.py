"""A new origin for the variable of a random slope, if it lies very far from zero.

A level's intercept at zero is then a multiple of its slope to more digits than a float has, and
their covariance is singular to rounding. Moving the origin changes no prediction.
"""

import math
from functools import partial
from itertools import chain

from fastapprox.tabular.expressions import Call, Constant
from fastapprox.tabular.factors import Factor, Numeric
from fastapprox.tabular.grammar import Bar, Variable
from fastapprox.tabular.products import Product
from fastapprox.tabular.table import Table

_FAR = 3000  # ranges from zero, which is about 10,000 sds of an evenly spread variable


def movable_variables(bar: Bar) -> tuple[Variable, ...]:
    """Those whose origin does not change what the term means.

    The effects must be correlated, and each must also be there without the variable.
    """
    effects = set(map(frozenset, bar.effects))
    variables = dict.fromkeys(chain(*bar.effects)) if bar.correlated else ()
    return tuple(v for v in variables if all(effect - {v} in effects for effect in effects))


def _ends(factor: Numeric, table: Table) -> tuple[float, float]:
    values = factor.read(table).values
    return values.item(values.argmin()), values.item(values.argmax())


def with_near_origin(
    products: tuple[Product, ...], factor: Factor, table: Table
) -> tuple[Product, ...]:
    """If the factor is far, it loses a round number amid its values, and its name says so."""
    if not isinstance(factor, Numeric) or factor.parts is not None:
        return products
    lows, highs = zip(*table.each(partial(_ends, factor)), strict=True)
    extent = max(highs) - min(lows)
    middle = min(lows) + extent / 2
    if not 0 < _FAR * extent < abs(middle):
        return products
    origin = round(middle, -math.floor(math.log10(extent)))
    name = f"I({factor.name} {'-' if origin > 0 else '+'} {abs(origin):.16g})"
    moved = Numeric(name, Call("subtract", (factor.source, Constant(origin))))
    return tuple(tuple(moved if each is factor else each for each in term) for term in products)
