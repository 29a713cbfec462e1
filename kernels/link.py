"""How kernels call a family's pointwise loss.

A family is compiled once, as a C function over a run of rows. Kernels receive a handle: a small
array with that function's address and the values of the family's own parameters. So each kernel
serves every family with no further compilation, and still hits the disk cache.

A family may have further values for each row. They follow the row's response in ``y``, which then
holds ``link[WIDTH]`` values for each row.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import callback, frozen, kernel, sources_digest
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    DOUBLES,
    I32,
    I64,
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    scratch_space,
    splat,
    store,
    total,
    vector,
    where,
)

RUN = 256  # most rows in one call of a link
MOST_VALUES = 4  # for each row
MOST_OWN = 4  # parameters of a family
NOTHING = frozen(np.empty(0))  # stands for weights of one, or offsets of zero
NOWHERE = np.empty(0)  # stands for an output that is not wanted

# A handle's entries. The own parameters come last, and a kernel may change them.
ADDRESS = 0
WIDTH = 1
COUNT = 2
CONSTANTS = 3
OWN = 4

# A link's working space: η, then the loss and its derivatives in η, RUN values each.
LOSS = RUN
SLOPE = 2 * RUN
CURVATURE = 3 * RUN
THIRD = 4 * RUN
# Then the derivatives in the first own parameter: those of the loss, the slope and the curvature,
# and the loss's second. Those in the next parameter are OWN_STRIDE further on.
LOSS_BY_OWN = 5 * RUN
OWN_STRIDE = 4 * RUN

link_space = scratch_space(THIRD)  # for `call_link`
derivative_space = scratch_space(LOSS_BY_OWN + MOST_OWN * OWN_STRIDE)  # for `call_derivatives` too
y_space = scratch_space(MOST_VALUES * RUN)

_POINTER = types.CPointer(types.float64)
# Whether all derivatives are wanted, the number of rows, η, y, the own parameters, and the space.
_SIGNATURE = types.void(types.int64, types.int64, _POINTER, _POINTER, _POINTER, _POINTER)
# The number of responses, those, the first own parameter, and the result.
_CONSTANTS_SIGNATURE = types.void(types.int64, _POINTER, types.float64, _POINTER)


def _row_reader(width: int) -> Callable[[Pointer, int, int], tuple[Vector, ...]]:
    """A function of ``(y, row, count)``: a vector for each of ``width`` values of the next rows."""
    if width == 1:
        return helper(lambda y, row, count: (load(y, row, count),))

    @intrinsic
    def read(typing: object, y: types.Type, row: types.Type, count: types.Type) -> Any:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            values = [ir.Constant(DOUBLES, None)] * width
            for lane in range(LANES):
                # Lanes past the last row repeat the first, so that nothing is read past the end.
                inside = builder.icmp_signed(">", args[2], I64(lane))
                step = builder.select(inside, I64(lane), I64(0))
                first = builder.mul(builder.add(args[1], step), I64(width))
                for j in range(width):
                    value = builder.load(builder.gep(args[0], [builder.add(first, I64(j))]))
                    values[j] = builder.insert_element(values[j], value, I32(lane))
            return context.make_tuple(builder, signature.return_type, values)

        return types.UniTuple(vector, width)(y, types.int64, types.int64), emit

    return read


def _own_reader(count: int) -> Callable[[Pointer], tuple[Vector, ...]]:
    """A function of a pointer: a vector for each of the ``count`` parameters there."""

    @intrinsic
    def read(typing: object, own: types.Type) -> Any:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            values = [builder.load(builder.gep(args[0], [I64(j)])) for j in range(count)]
            vectors = [splat(builder, value) for value in values]
            return context.make_tuple(builder, signature.return_type, vectors)

        return types.Tuple([vector] * count)(own), emit

    return read


class Link:
    """Compiles a family's two functions, which are written on SIMD vectors.

    Both take η, then a row's ``width`` values, of which y is the first, and then the family's
    ``own`` parameters.

    Parameters
    ----------
    terms : callable
        Returns the loss, its slope and its curvature.
    derivatives : callable
        Returns the third derivative. Then for each own parameter, the derivatives in it of the
        three terms, and the loss's second derivative in it.
    width, own : int
    constant : callable, optional
        For a family with one own parameter. From a response and that parameter, as plain numbers,
        it returns the part of the loss that ``terms`` leaves out, and two derivatives of it.
    """

    def __init__(
        self,
        terms: Callable[..., tuple[Vector, ...]],
        derivatives: Callable[..., tuple[Vector, ...]],
        width: int = 1,
        own: int = 0,
        constant: Callable[[float, float], tuple[float, float, float]] | None = None,
    ) -> None:
        assert width <= MOST_VALUES and own <= MOST_OWN
        self._terms = terms
        self._derivatives = derivatives
        self._constant = constant
        self._width = width
        self._own = own
        self._digest = sources_digest(__name__) + sources_digest(terms.__module__)
        self._compiled: list[Any] = []

    def handle(self, own: Sequence[float] = ()) -> Array:
        """What kernels take as ``link``. It is valid in this process alone."""
        if not self._compiled:
            # If two threads compile at once, the list keeps both results alive.
            self._compiled.append((self._compile(), self._compile_constants()))
        link, constants = self._compiled[0]
        # An address has fewer than 53 bits, so a float holds it exactly.
        entries = link.address, self._width, self._own, constants.address if constants else 0
        return np.array([*entries, *own], np.float64)

    def _compile(self) -> Any:
        terms = helper(self._terms)
        derivatives = helper(self._derivatives)
        read_row = _row_reader(self._width)
        read_own = _own_reader(self._own)

        def link(
            derive: int, count: int, eta: Pointer, y: Pointer, own: Pointer, out: Pointer
        ) -> None:
            parameters = read_own(own)
            if derive:
                for i in range(0, count, LANES):
                    row = (load(eta, i, count - i),) + read_row(y, i, count - i)  # noqa: RUF005
                    given = row + parameters
                    # Both are inlined, so the work that they share is done once.
                    _store_all(out, i, terms(*given) + derivatives(*given))
            else:
                for i in range(0, count, LANES):
                    row = (load(eta, i, count - i),) + read_row(y, i, count - i)  # noqa: RUF005
                    _store_all(out, i, terms(*(row + parameters)))

        # The name picks the cache file and the symbol, which families must not share.
        link.__qualname__ = link.__name__ = self._terms.__name__ + "_link"
        return callback(link, _SIGNATURE, self._digest)

    def _compile_constants(self) -> Any:
        if self._constant is None:
            return None
        constant = helper(self._constant)

        def constants(count: int, y: Pointer, own: float, out: Pointer) -> None:
            for i in range(count):
                out[i], out[count + i], out[2 * count + i] = constant(y[i], own)

        constants.__qualname__ = constants.__name__ = self._constant.__name__ + "s"
        return callback(constants, _CONSTANTS_SIGNATURE, self._digest)


@helper
def _store_all(space: Pointer, row: int, values: tuple[Vector, ...]) -> None:
    for k in range(len(values)):
        store(space, LOSS + k * RUN + row, LANES, values[k])


@intrinsic
def _call_address(typing: object, address: types.Type, arguments: types.Type) -> Any:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit


_call: Callable[[int, tuple[object, ...]], None] = _call_address


@helper
def call_link(link: Array, count: int, eta: Pointer, y: Pointer, space: Pointer) -> None:
    """Put the loss, slope and curvature of ``count`` rows in ``space``."""
    _call(int(link[ADDRESS]), (0, count, eta, y, pointer(link, OWN), space))


@helper
def call_derivatives(link: Array, count: int, eta: Pointer, y: Pointer, space: Pointer) -> None:
    """As `call_link`, and fill the rest of a `derivative_space` too."""
    _call(int(link[ADDRESS]), (1, count, eta, y, pointer(link, OWN), space))


@helper
def rows_from(link: Array, y: Array | Pointer, row: int) -> Pointer:
    """A pointer to this row's values."""
    return pointer(y, row * int(link[WIDTH]))


@helper
def repeat_row(link: Array, values: Pointer, target: Pointer, count: int) -> None:
    """Write one row's ``values`` as ``count`` rows, rounded up to whole vectors."""
    width = int(link[WIDTH])
    if width == 1:
        for i in range(0, count, LANES):
            store(target, i, LANES, full(values[0]))
    else:
        for i in range(count * width):
            target[i] = values[i % width]


@helper
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """Copy ``count`` values between pointers."""
    for i in range(0, count, LANES):
        store(target, i, count - i, load(source, i, count - i))


@helper
def summed(space: Pointer, at: int, count: int) -> float:
    """The sum of ``count`` values, from ``at``."""
    sums = load(space, at, count)
    for i in range(LANES, count, LANES):
        sums += load(space, at + i, count - i)
    return total(sums)


@helper
def _add_offset(start: int, count: int, offset: Array, space: Pointer) -> None:
    if offset.size:
        shift = pointer(offset, start)
        for i in range(0, count, LANES):
            store(space, i, LANES, load(space, i, count - i) + load(shift, i, count - i))


@helper
def _weigh(start: int, count: int, weights: Array, space: Pointer, end: int) -> None:
    """Multiply all the results before ``end`` by the rows' weights."""
    if weights.size:
        for i in range(0, count, LANES):
            weight = load(pointer(weights, start), i, count - i)
            for at in range(LOSS + i, end, RUN):
                # A row of weight zero counts for nothing, even if its loss overflowed.
                store(space, at, LANES, where(weight > 0.0, weight * load(space, at, LANES), 0.0))


@helper
def weighted_terms(
    link: Array, start: int, count: int, y: Array, weights: Array, offset: Array, space: Pointer
) -> tuple[float, float]:
    """Turn the η in ``space`` into weighted terms there; return summed loss and slope."""
    _add_offset(start, count, offset, space)
    call_link(link, count, space, rows_from(link, y, start), space)
    _weigh(start, count, weights, space, THIRD)
    return summed(space, LOSS, count), summed(space, SLOPE, count)


@helper
def weighted_derivatives(
    link: Array, start: int, count: int, y: Array, weights: Array, offset: Array, space: Pointer
) -> tuple[float, float]:
    """As `weighted_terms`, and fill the rest of a `derivative_space` too."""
    _add_offset(start, count, offset, space)
    call_derivatives(link, count, space, rows_from(link, y, start), space)
    _weigh(start, count, weights, space, LOSS_BY_OWN + int(link[COUNT]) * OWN_STRIDE)
    return summed(space, LOSS, count), summed(space, SLOPE, count)


@kernel
def pointwise(link: Array, eta: Array, y: Array, out: Array) -> None:
    """Fill the rows of ``out`` with the three terms, and if it has more, with the derivatives."""
    space = derivative_space()
    n = eta.size
    for start in range(0, n, RUN):
        count = min(RUN, n - start)
        if len(out) == 3:
            call_link(link, count, pointer(eta, start), rows_from(link, y, start), space)
        else:
            call_derivatives(link, count, pointer(eta, start), rows_from(link, y, start), space)
        for term in range(len(out)):
            copy(pointer(space, LOSS + term * RUN), pointer(out, term * n + start), count)


@kernel
def constant_terms(link: Array, y: Array) -> Array:
    """What each response's loss leaves out, and two derivatives in the own parameter: (3, n)."""
    out = np.zeros((3, len(y)))
    if link[CONSTANTS]:
        _call(int(link[CONSTANTS]), (len(y), pointer(y, 0), link[OWN], pointer(out, 0)))
    return out


@kernel
def at_draws(link: Array, eta: Array, y: Array, weights: Array, offset: Array, loss: Array) -> None:
    """Add each draw's loss to ``loss``, and overwrite ``eta`` (draws, rows) with its slopes."""
    space = link_space()
    draws, n = eta.shape
    for draw in range(draws):
        for start in range(0, n, RUN):
            count = min(RUN, n - start)
            here = pointer(eta, draw * n + start)
            copy(here, space, count)
            loss[draw] += weighted_terms(link, start, count, y, weights, offset, space)[0]
            copy(pointer(space, SLOPE), here, count)


@kernel
def at_own_draws(
    link: Array, own: Array, eta: Array, y: Array, weights: Array, offset: Array, sums: Array
) -> None:
    """As `at_draws`, where each draw has a row of ``own`` parameters.

    A draw's row of ``sums`` gets its loss, and then the loss's derivative in each parameter.
    """
    space = derivative_space()
    draws, n = eta.shape
    for draw in range(draws):
        for j in range(own.shape[1]):
            link[OWN + j] = own[draw, j]
        for start in range(0, n, RUN):
            count = min(RUN, n - start)
            here = pointer(eta, draw * n + start)
            copy(here, space, count)
            sums[draw, 0] += weighted_derivatives(link, start, count, y, weights, offset, space)[0]
            for j in range(own.shape[1]):
                sums[draw, 1 + j] += summed(space, LOSS_BY_OWN + j * OWN_STRIDE, count)
            copy(pointer(space, SLOPE), here, count)
