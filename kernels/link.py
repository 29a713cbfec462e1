"""How kernels call a family's pointwise loss.

A family is compiled once, as a C function over a run of rows, and kernels receive its address.
So each kernel serves every family with no further compilation, and still hits the disk cache.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import callback, frozen, helper, kernel, sources_digest
from fastapprox.kernels.simd import LANES, load, pointer, scratch_space, store, total, where

RUN = 256  # most rows in one call of a link
NOTHING = frozen(np.empty(0))  # stands for weights of one, or offsets of zero
NOWHERE = np.empty(0)  # stands for an output that is not wanted
_POINTER = types.CPointer(types.float64)
_SIGNATURE = types.void(types.int64, _POINTER, _POINTER, _POINTER)

# A link's working space: η, then the loss, its slope and its curvature, RUN values each.
LOSS, SLOPE, CURVATURE = RUN, 2 * RUN, 3 * RUN
link_space = scratch_space(4 * RUN)


class Link:
    """Wraps ``terms(eta, y) -> (loss, slope, curvature)``, written on SIMD vectors."""

    def __init__(self, terms: Callable[..., Any]) -> None:
        self._terms = terms
        self._digest = sources_digest(__name__) + sources_digest(terms.__module__)
        self._compiled: list[Any] = []

    @property
    def address(self) -> int:
        """Where the compiled function lies in this process."""
        if not self._compiled:
            self._compiled.append(self._compile())  # a racing twin stays alive too
        return self._compiled[0].address

    def _compile(self) -> Any:
        terms = helper(self._terms)

        def link(count: int, eta: Any, y: Any, out: Any) -> None:
            for i in range(0, count, LANES):
                loss, slope, curvature = terms(load(eta, i, count - i), load(y, i, count - i))
                store(out, LOSS + i, LANES, loss)
                store(out, SLOPE + i, LANES, slope)
                store(out, CURVATURE + i, LANES, curvature)

        # The name picks the cache file and the symbol, which families must not share.
        link.__qualname__ = link.__name__ = self._terms.__name__ + "_link"
        return callback(link, _SIGNATURE, self._digest)


@intrinsic
def _call_link(typing: Any, address: Any, count: Any, eta: Any, y: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args[1:]])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.none(types.int64, *_SIGNATURE.args), emit


call_link: Any = _call_link


@helper
def weighted_terms(
    link: int, start: int, count: int, y: Array, weights: Array, offset: Array, space: Any
) -> tuple[float, float]:
    """Turn the η in ``space`` into weighted terms there; return summed loss and slope."""
    if offset.size:
        shift = pointer(offset, start)
        for i in range(0, count, LANES):
            store(space, i, LANES, load(space, i, count - i) + load(shift, i, count - i))
    call_link(link, count, space, pointer(y, start), space)
    if weights.size:
        for i in range(0, count, LANES):
            weight = load(pointer(weights, start), i, count - i)
            for at in range(LOSS + i, 4 * RUN, RUN):
                # A row of weight zero counts for nothing, even if its loss overflowed.
                store(space, at, LANES, where(weight > 0.0, weight * load(space, at, LANES), 0.0))
    loss, slope = load(space, LOSS, count), load(space, SLOPE, count)
    for i in range(LANES, count, LANES):
        loss += load(space, LOSS + i, count - i)
        slope += load(space, SLOPE + i, count - i)
    return total(loss), total(slope)


@helper
def copy(source: Any, target: Any, count: int) -> None:
    """Copy ``count`` values between pointers."""
    for i in range(0, count, LANES):
        store(target, i, count - i, load(source, i, count - i))


@kernel
def pointwise(link: int, eta: Array, y: Array, out: Array) -> None:
    """Fill the three rows of ``out`` with each row's loss, slope and curvature."""
    space, n = link_space(), eta.size
    for start in range(0, n, RUN):
        count = min(RUN, n - start)
        call_link(link, count, pointer(eta, start), pointer(y, start), space)
        for term in range(3):
            copy(pointer(space, LOSS + term * RUN), pointer(out, term * n + start), count)


@kernel
def at_draws(link: int, eta: Array, y: Array, weights: Array, offset: Array, loss: Array) -> None:
    """Add each draw's loss to ``loss``, and overwrite ``eta`` (draws, rows) with its slopes."""
    space = link_space()
    draws, n = eta.shape
    for draw in range(draws):
        for start in range(0, n, RUN):
            count, here = min(RUN, n - start), pointer(eta, draw * n + start)
            copy(here, space, count)
            loss[draw] += weighted_terms(link, start, count, y, weights, offset, space)[0]
            copy(pointer(space, SLOPE), here, count)
