"""``exp`` and ``log`` on SIMD vectors, to about one unit in the last place.

The C library's versions take one value at a time and cost six times as much.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from fastapprox.kernels.simd import (
    DOUBLES,
    LANES,
    LONGS,
    Vector,
    operation,
    vector,
)

# ln 2 in two parts; the first has 32 trailing zero bits, so its multiples are exact.
_LN2_HIGH = float.fromhex("0x1.62e42p-1")
_LN2_LOW = 4.7493250390316726e-07
_ROUNDER = 1.5 * 2.0**52  # adding this leaves a value's nearest integer in the low bits
_FUSE = {"flags": ("contract",)}


def _elementwise(emit: Callable[[ir.IRBuilder, ir.Value], ir.Value]) -> Callable[[Vector], Vector]:
    """`operation`, for a function from one vector to another."""
    return operation(vector)(emit)


def _real(value: float) -> ir.Value:
    return ir.Constant(DOUBLES, [float(value)] * LANES)


def _whole(value: int) -> ir.Value:
    return ir.Constant(LONGS, [value] * LANES)


def _fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(a, b, **_FUSE), c, **_FUSE)


def _evaluate(builder: ir.IRBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """Horner's rule on even and odd powers apart, which halves the dependency chain."""
    square = builder.fmul(x, x)
    halves = []
    for part in (coefficients[0::2], coefficients[1::2]):
        value = _real(part[-1])
        for coefficient in reversed(part[:-1]):
            value = _fma(builder, value, square, _real(coefficient))
        halves.append(value)
    return _fma(builder, halves[1], x, halves[0])


def _economised(series: Sequence[float], low: float, high: float, terms: int) -> list[float]:
    """A shorter power series that is nearly as good on [low, high] (Lanczos's economisation)."""
    power = np.array(series)
    while len(power) > terms:
        chebyshev = Chebyshev.basis(len(power) - 1, [low, high]).convert(kind=Polynomial).coef
        power = (power - chebyshev * power[-1] / chebyshev[-1])[:-1]
    return power.tolist()


def polynomial(coefficients: Sequence[float]) -> Callable[[Vector], Vector]:
    """A vector function for the polynomial with these coefficients, lowest power first."""
    return _elementwise(lambda builder, x: _evaluate(builder, x, coefficients))


def _exp_in_range(builder: ir.IRBuilder, x: ir.Value, terms: int) -> ir.Value:
    shifted = _fma(builder, x, _real(1 / math.log(2)), _real(_ROUNDER))
    power = builder.fsub(shifted, _real(_ROUNDER))
    rest = _fma(builder, power, _real(-_LN2_LOW), _fma(builder, power, _real(-_LN2_HIGH), x))
    # Twice exp(rest), times 2 ** (power - 1): 2 ** 1024 itself would overflow.
    taylor = [2 / math.factorial(k) for k in range(16)]
    half = math.log(2) / 2
    series = _evaluate(builder, rest, _economised(taylor, -half, half, terms))
    exponent = builder.add(
        builder.bitcast(shifted, LONGS), _whole(1022)
    )  # the bias of 1023, less 1
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, _whole(52)), DOUBLES))


@_elementwise
def rough_exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Exponential to eight digits, for ``|x| <= 700``."""
    return _exp_in_range(builder, x, 7)


@_elementwise
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Exponential; 0 below 1e-307, since subnormal numbers are slow, and inf on overflow."""
    value = _exp_in_range(builder, x, 12)
    value = builder.select(builder.fcmp_ordered("<", x, _real(-707.0)), _real(0), value)
    return builder.select(builder.fcmp_ordered(">", x, _real(710.0)), _real(math.inf), value)


def _twice_atanh(builder: ir.IRBuilder, z: ir.Value) -> ir.Value:
    """log((1 + z) / (1 - z)) for ``|z| <= 3 - 2√2``."""
    series = _economised([2 / (2 * k + 1) for k in range(12)], 0, (3 - math.sqrt(8)) ** 2, 8)
    return builder.fmul(z, _evaluate(builder, builder.fmul(z, z), series))


@_elementwise
def log(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Logarithm of a positive, normal, finite number."""
    bits = builder.bitcast(x, LONGS)
    # Carry into the exponent at √2, so that the mantissa lies in [1/√2, √2).
    carried = builder.add(bits, _whole(0x3FF0000000000000 - 0x3FE6A09E667F3BCD))
    biased = builder.lshr(carried, _whole(52))
    exponent = builder.shl(builder.sub(biased, _whole(1023)), _whole(52))
    mantissa = builder.bitcast(builder.sub(bits, exponent), DOUBLES)
    # As the low bits of 2**52, the biased exponent becomes a float without a conversion.
    as_real = builder.bitcast(builder.or_(biased, _whole(0x4330000000000000)), DOUBLES)
    power = builder.fsub(as_real, _real(2.0**52 + 1023))
    z = builder.fdiv(builder.fsub(mantissa, _real(1)), builder.fadd(mantissa, _real(1)))
    return _fma(builder, power, _real(math.log(2)), _twice_atanh(builder, z))


@_elementwise
def log1p(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """log(1 + x) for x in [-0.5, 1]."""
    high = builder.fcmp_ordered(">", x, _real(math.sqrt(2) - 1))
    low = builder.fcmp_ordered("<", x, _real(math.sqrt(0.5) - 1))

    def pick(above: float, below: float, between: float) -> ir.Value:
        return builder.select(high, _real(above), builder.select(low, _real(below), _real(between)))

    z = builder.fdiv(builder.fadd(x, pick(-1, 0.5, 0)), builder.fadd(x, pick(3, 1.5, 2)))
    return builder.fadd(_twice_atanh(builder, z), pick(math.log(2), -math.log(2), 0))
