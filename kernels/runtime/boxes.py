"""Named tuples that kernels hold by reference, and whose methods they can call.

Numba copies a tuple at every call and assignment, and counts a reference to each array in it. For
a tuple of thirty arrays that is most of the code to compile, and much of a small fit's time. A box
is one pointer and one count. Its fields are read as the tuple's are, and one that is itself a
named tuple is read as a box. Its methods are those of the tuple's class, and must be routines.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr_generic, models, register_model

from fastapprox.kernels.runtime.routines import signature_of

Record = TypeVar("Record", bound=tuple[object, ...])


class _Box(types.Type):
    def __init__(self, record: types.BaseNamedTuple) -> None:
        self.record = record
        super().__init__(f"Box[{record}]")

    @property
    def key(self) -> types.BaseNamedTuple:
        return self.record

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return self.record.instance_class.__name__, ()


@register_model(_Box)
class _BoxModel(models.StructModel):
    def __init__(self, manager: Any, box: _Box) -> None:
        owner = types.MemInfoPointer(types.voidptr)
        super().__init__(manager, box, [("owner", owner), ("address", types.voidptr)])


def _field_type(box: _Box, name: str) -> types.Type:
    field = box.record[box.record.fields.index(name)]
    return _Box(field) if isinstance(field, types.BaseNamedTuple) else field


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _Box

    def generic_resolve(self, box: _Box, name: str) -> Any:
        if name in box.record.fields:
            return _field_type(box, name)
        method = getattr(box.record.instance_class, name)

        class Typing(AbstractTemplate):
            key = method

            def generic(self, arguments: tuple[Any, ...], _: object) -> Any:
                signature = signature_of(method, (box, *arguments))
                return signature.replace(args=signature.args[1:], recvr=box)

        return types.BoundFunction(Typing, box)


def _pointer(
    context: BaseContext, builder: ir.IRBuilder, record: types.BaseNamedTuple, address: ir.Value
) -> ir.Value:
    return builder.bitcast(address, context.get_value_type(record).as_pointer())


def _made(
    context: BaseContext, builder: ir.IRBuilder, box: _Box, owner: ir.Value, pointer: ir.Value
) -> ir.Value:
    value = context.make_helper(builder, box)
    value.owner = owner
    value.address = builder.bitcast(pointer, cgutils.voidptr_t)
    return value._getvalue()


@lower_getattr_generic(_Box)
def _read_field(
    context: BaseContext, builder: ir.IRBuilder, box: _Box, value: ir.Value, name: str
) -> ir.Value:
    owner, address = cgutils.unpack_tuple(builder, value, 2)
    record = _pointer(context, builder, box.record, address)
    pointer = cgutils.gep_inbounds(builder, record, 0, box.record.fields.index(name))
    kind = _field_type(box, name)
    if isinstance(box.record[box.record.fields.index(name)], types.BaseNamedTuple):
        field = _made(context, builder, kind, owner, pointer)
    else:
        field = builder.load(pointer)
    return imputils.impl_ret_borrowed(context, builder, kind, field)


def _destructor(
    context: BaseContext, module: ir.Module, record: types.BaseNamedTuple
) -> ir.Function:
    """A function that releases the arrays of a box that is being freed."""
    arguments = [cgutils.voidptr_t, cgutils.intp_t, cgutils.voidptr_t]
    kind = ir.FunctionType(ir.VoidType(), arguments)
    function = ir.Function(module, kind, module.get_unique_name("release_box"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    contents = builder.load(_pointer(context, builder, record, function.args[0]))
    context.nrt.decref(builder, record, contents)
    builder.ret_void()
    return function


@intrinsic
def _boxed(typing: object, record: types.BaseNamedTuple) -> Any:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        size = context.get_constant(types.uintp, context.get_abi_sizeof(args[0].type))
        release = _destructor(context, builder.module, record)
        owner = context.nrt.meminfo_alloc_dtor(builder, size, release)
        pointer = _pointer(context, builder, record, context.nrt.meminfo_data(builder, owner))
        context.nrt.incref(builder, record, args[0])
        builder.store(args[0], pointer)
        return _made(context, builder, signature.return_type, owner, pointer)

    return _Box(record)(record), emit


@intrinsic
def _unboxed(typing: object, box: _Box) -> Any:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        address = builder.extract_value(args[0], 1)
        contents = builder.load(_pointer(context, builder, box.record, address))
        return imputils.impl_ret_borrowed(context, builder, box.record, contents)

    return box.record(box), emit


# A box has the fields and methods of its tuple, so both have one type in annotations.
boxed: Callable[[Record], Record] = _boxed  # from a named tuple to a box that holds it
unboxed: Callable[[Record], Record] = _unboxed  # and back, as a kernel must to return it
