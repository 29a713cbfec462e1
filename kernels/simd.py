"""Explicit SIMD vectors for Numba, as wide as the target CPU's.

Kernels written with these are vectorised by construction, whatever LLVM's cost model decides.
`Vector`, `Mask` and the pointers are for annotations only: their values exist only inside kernels.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, overload

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastapprox._types import Array


def _target() -> tuple[int, int]:
    """Lanes of float64 in a register, and the number of registers."""
    name = numba.config.CPU_NAME
    features = numba.config.CPU_FEATURES
    features = codegen.get_host_cpu_features() if features is None else features
    if name == "generic":
        return 2, 16
    if "+avx512f" in features and name is None:
        return 8, 32
    if "+avx" in features or name == "haswell":
        return 4, 16
    return 2, 32 if "+neon" in features else 16


LANES, REGISTERS = _target()
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F64 = ir.DoubleType()
DOUBLES = ir.VectorType(F64, LANES)
LONGS = ir.VectorType(I64, LANES)
BITS = ir.VectorType(ir.IntType(1), LANES)


Element = TypeVar("Element")
Index = int | np.int64  # the second where a kernel widens a stored index


class Mask(Protocol):
    """A truth value in each lane, for `where`."""

    _is_mask: None  # so that neither an array nor a bool passes for one

    def __and__(self, other: "Mask") -> "Mask": ...


class Vector(Protocol):
    """``LANES`` float64 values in a register. A scalar operand stands for itself in every lane."""

    _is_vector: None  # so that an array does not pass for one

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __radd__(self, other: float) -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __rsub__(self, other: float) -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __rmul__(self, other: float) -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __rtruediv__(self, other: float) -> "Vector": ...
    def __neg__(self) -> "Vector": ...
    def __abs__(self) -> "Vector": ...
    def __lt__(self, other: "Vector | float") -> Mask: ...
    def __gt__(self, other: "Vector | float") -> Mask: ...
    def __ne__(self, other: object) -> Any: ...  # a Mask, where `object` declares a bool


class PointerTo(Protocol[Element]):
    """A raw address. Indices count elements from it; none is checked, and none wraps around."""

    _is_pointer: None  # so that an array does not pass for one

    def __getitem__(self, index: Index) -> Element: ...
    def __setitem__(self, index: Index, value: Element) -> None: ...


Pointer = PointerTo[float]  # to float32 or float64
IndexPointer = PointerTo[int]  # to integers of any width


class _VectorType(types.Type):
    """Numba's type for a register of float64 values."""


class _MaskType(types.Type):
    """Numba's type for a truth value in each lane."""


vector = _VectorType("fastapprox.vector")
mask = _MaskType("fastapprox.mask")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, DOUBLES))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, BITS))


def splat(builder: ir.IRBuilder, value: ir.Value, lanes: int = LANES) -> ir.Value:
    """Emit a vector with ``value`` in each lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, lanes), None))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Any, **flags: Any) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _operands(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> list[ir.Value]:
    """Scalars among the operands fill a whole vector."""
    return [
        splat(builder, context.cast(builder, arg, kind, types.float64))
        if isinstance(kind, types.Number)
        else arg
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _binary(
    functions: list[Callable[..., object]],
    kind: types.Type,
    result: types.Type,
    emit: Callable[..., Any],
) -> None:
    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return emit(builder, *_operands(context, builder, signature, args))

    for function in functions:
        type_callable(function)(lambda _: lambda a, b: result if kind in (a, b) else None)
        for pair in ((kind, kind), (kind, types.Number), (types.Number, kind)):
            lower_builtin(function, *pair)(lower)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


_binary([operator.add, operator.iadd], vector, vector, _arithmetic("fadd"))
_binary([operator.sub, operator.isub], vector, vector, _arithmetic("fsub"))
_binary([operator.mul, operator.imul], vector, vector, _arithmetic("fmul"))
_binary([operator.truediv], vector, vector, _arithmetic("fdiv"))
_binary([operator.lt], vector, mask, _comparison("<"))
_binary([operator.gt], vector, mask, _comparison(">"))
_binary([operator.ne], vector, mask, _comparison("!="))
_binary([operator.and_], mask, mask, lambda builder, a, b: builder.and_(a, b))

for _function in (operator.neg, abs):
    type_callable(_function)(lambda _: lambda a: vector if a == vector else None)
lower_builtin(operator.neg, vector)(lambda _, builder, __, args: builder.fneg(args[0]))
lower_builtin(abs, vector)(
    lambda _, builder, __, args: _call(builder, f"llvm.fabs.v{LANES}f64", DOUBLES, *args)
)


def operation(result: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *vectors)`` into a function that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            return emit(builder, *_operands(context, builder, signature, args))

        def name(*args: Any) -> Any:
            raise TypeError(f"{emit.__name__.lstrip('_')} runs only inside a kernel")

        typers = {
            1: lambda a: result,
            2: lambda a, b: result,
            3: lambda a, b, c: result,
        }
        arity = emit.__code__.co_argcount - 1
        type_callable(name)(lambda _: typers[arity])
        lower_builtin(name, *[types.Any] * arity)(lower)
        return name

    return define


def _full(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A scalar in every lane."""
    return value


def _where(builder: ir.IRBuilder, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """``a`` in the lanes where ``condition`` holds, else ``b``."""
    return builder.select(condition, a, b)


def _sqrt(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    """Square root."""
    return _call(builder, f"llvm.sqrt.v{LANES}f64", DOUBLES, a)


def _total(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
    """Sum of the lanes."""
    name = f"llvm.vector.reduce.fadd.v{LANES}f64"
    return _call(builder, name, F64, F64(-0.0), a, fastmath=("reassoc",))


full: Callable[[float], Vector] = operation(vector)(_full)
where: Callable[[Mask, Vector | float, Vector | float], Vector] = operation(vector)(_where)
sqrt: Callable[[Vector], Vector] = operation(vector)(_sqrt)
total: Callable[[Vector], float] = operation(types.float64)(_total)


def _first(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", ir.Constant(LONGS, list(range(LANES))), splat(builder, count))


def _on_first(builder: ir.IRBuilder, count: ir.Value, access: Callable[[Any], Any]) -> None:
    """Emit ``access(mask)`` for the first ``count`` lanes; LLVM drops a mask that is constant.

    Only AVX-512 masks for free. AMD's masked stores take tens of cycles, and without AVX each lane
    gets a branch, so elsewhere a whole vector takes a path of its own.
    """
    if LANES == 8:
        access(_first(builder, count))
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
        with whole:
            access(ir.Constant(BITS, [1] * LANES))
        with part:
            access(_first(builder, count))


def _slot(
    builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, kind: types.Type
) -> tuple[Any, Any, str]:
    """A vector's address, its LLVM type and that type's name in an intrinsic."""
    lanes = ir.VectorType(F64 if kind.dtype.bitwidth == 64 else ir.FloatType(), LANES)
    slot = builder.bitcast(builder.gep(address, [offset]), lanes.as_pointer())
    return slot, lanes, f"v{LANES}f{kind.dtype.bitwidth}.p0"


def _pointer(typing: object, array: types.Type, offset: types.Type) -> Any:
    """Address of an element of a C-order array (which the caller keeps alive), or of a pointer."""
    is_array = isinstance(array, types.Array)
    if is_array and array.layout != "C":
        return None

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        base = context.make_array(array)(context, builder, args[0]).data if is_array else args[0]
        return builder.gep(base, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


def scratch_space(size: int) -> Callable[[], Pointer]:
    """A function that gives a kernel ``size`` aligned float64 values on its stack."""

    @intrinsic
    def scratch(typing: object) -> Any:
        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            with builder.goto_entry_block():
                slot = builder.alloca(F64, size)
                slot.align = 64
            return slot

        return types.CPointer(types.float64)(), emit

    return scratch


def _load(typing: object, address: types.Type, offset: types.Type, count: types.Type) -> Any:
    """The next ``count`` values, at most ``LANES``, as float64; other lanes hold zero."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        slot, lanes, name = _slot(builder, args[0], args[1], address)
        zeros = ir.Constant(lanes, None)
        result = cgutils.alloca_once(builder, lanes)

        def read(used: ir.Value) -> None:
            loaded = _call(builder, f"llvm.masked.load.{name}", lanes, slot, I32(4), used, zeros)
            builder.store(loaded, result)

        _on_first(builder, args[2], read)
        value = builder.load(result)
        return value if lanes == DOUBLES else builder.fpext(value, DOUBLES)

    return vector(address, types.int64, types.int64), emit


def _store(
    typing: object, address: types.Type, offset: types.Type, count: types.Type, value: types.Type
) -> Any:
    """Write the first ``count`` lanes, at most ``LANES``."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        slot, lanes, name = _slot(builder, args[0], args[1], address)
        data = args[3] if lanes == DOUBLES else builder.fptrunc(args[3], lanes)

        def write(used: ir.Value) -> None:
            _call(builder, f"llvm.masked.store.{name}", ir.VoidType(), data, slot, I32(4), used)

        _on_first(builder, args[2], write)
        return context.get_dummy_value()

    return types.none(address, types.int64, types.int64, vector), emit


def _prefetch(typing: object, address: types.Type, offset: types.Type) -> Any:
    """Ask for a cache line; an address past the data's end is harmless."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        slot = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), slot, I32(0), I32(2), I32(1))
        return context.get_dummy_value()

    return types.none(address, types.int64), emit


class _PointerFunction(Protocol):
    """An array's element type is not known to the type checker; a pointer keeps its own."""

    @overload
    def __call__(self, array: Array, offset: Index, /) -> PointerTo[Any]: ...
    @overload
    def __call__(self, base: PointerTo[Element], offset: Index, /) -> PointerTo[Element]: ...


pointer: _PointerFunction = intrinsic(_pointer)
load: Callable[[Pointer, int, int], Vector] = intrinsic(_load)
store: Callable[[Pointer, int, int, Vector], None] = intrinsic(_store)
prefetch: Callable[[Pointer | IndexPointer, int], None] = intrinsic(_prefetch)
