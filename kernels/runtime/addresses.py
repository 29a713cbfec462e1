"""Kernels that other kernels call by address.

A kernel that calls another by name compiles its own copy of it, even on a branch that never runs.
One that is given an address compiles nothing: the callee is compiled once, and only if it is used.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic


class Addressed:
    """A kernel that returns nothing, for arguments of these Numba types.

    Attributes
    ----------
    call : callable
        For kernels. It takes the `address`, and a tuple of the arguments.
    """

    def __init__(self, kernel: Any, *arguments: types.Type) -> None:
        self._kernel = kernel
        self._arguments = arguments

        def emit(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            args: Sequence[ir.Value],
        ) -> ir.Value:
            convention = context.call_conv
            kind = convention.get_function_type(types.none, arguments)
            function = builder.inttoptr(args[0], kind.as_pointer())
            values = cgutils.unpack_tuple(builder, args[1])
            status, _ = convention.call_function(builder, function, types.none, arguments, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return context.get_dummy_value()

        def call(typing: object, address: types.Type, values: types.Type) -> Any:
            return types.none(types.int64, types.Tuple(arguments)), emit

        self.call: Callable[[int, tuple[object, ...]], None] = intrinsic(call)

    def address(self) -> int:
        """Compile the kernel if need be. The address is valid in this process alone."""
        self._kernel.compile(self._arguments)
        compiled = self._kernel.overloads[self._arguments]
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
