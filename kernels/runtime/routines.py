"""Functions that kernels call: routines, and helpers, which are inlined at each call.

Numba optimises each function together with all that it calls, and generates code for the whole. In
a deep tree of calls the leaves are thus compiled once for every ancestor. A routine is only
translated to LLVM's IR, and the kernel at the top optimises everything once, which takes half the
time. That kernel's cache holds the result.

A routine is also still a Python function, and runs as one if all that it calls does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from llvmlite import ir
from llvmlite.binding import Linkage
from numba.core import codegen, compiler, registry, types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from fastapprox.kernels.runtime import references

F = TypeVar("F", bound=Callable[..., Any])
_INLINED = set[Callable[..., Any]]()


class _Unoptimised(codegen.JITCodeLibrary):
    """IR that can be linked into a kernel, but is never run by itself.

    It holds none of its callees, which would then be copied once for every ancestor.
    """

    def finalize(self) -> None:
        self._finalized = True

    def with_callees(self) -> list[codegen.JITCodeLibrary]:
        """All that a caller must link."""
        return [self, *dict.fromkeys(self._linking_libraries)]


class _Whole(codegen.JITCodeLibrary):
    """A kernel whose routines are its own.

    LLVM may assume nothing of a function that another module could replace. Of a private one it
    sees that it never raises, and can then drop the reference counts around each call. It may also
    drop arguments, so the function must have no symbol. An internal one has, and the JIT would link
    any later caller of that name to it, in the user's own Numba code too.
    """

    def _optimize_final_module(self) -> None:
        module = self._final_module
        module.link_in(references.plain_counts(module))
        for function in module.functions:
            if function.linkage == Linkage.linkonce_odr or function.name in references.NAMES:
                function.linkage = Linkage.private
        super()._optimize_final_module()


class KernelCompiler(compiler.Compiler):
    """Numba's pipeline, into a library that owns its routines."""

    def compile_extra(self, func: Callable[..., object]) -> Any:
        """Compile one signature."""
        self.state.library = _Whole(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


@functools.cache
def _translate(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Any:
    target = registry.cpu_target
    flags = compiler.Flags()
    target.options.parse_as_flags(flags, {"error_model": "numpy", "fastmath": {"contract"}})
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.enable_pyobject = False
    library = _Unoptimised(target.target_context.codegen(), function.__qualname__)
    contexts = target.typing_context, target.target_context
    result = compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)
    attribute = "alwaysinline" if function in _INLINED else "noinline"
    library.get_function(result.fndesc.llvm_func_name).add_function_attribute(attribute)
    return result


def signature_of(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Signature:
    """A routine's, for arguments of these types."""
    return _translate(function, tuple(map(types.unliteral, arguments))).signature


def _register(name: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Make a kernel's calls of ``name`` run ``function``."""

    class Typing(AbstractTemplate):
        key = name

        def generic(self, arguments: tuple[types.Type, ...], _: object) -> Signature:
            return signature_of(function, arguments)

    infer_global(name, types.Function(Typing))

    @lower_builtin(name, types.VarArg(types.Any))
    def call(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        result = _translate(function, signature.args)
        context.add_linking_libs(result.library.with_callees())
        return context.call_internal(builder, result.fndesc, signature, values)


def routine(function: F) -> F:
    """Let kernels call this function, with positional arguments."""
    _register(function, function)
    return function


def routine_or(python: Callable[..., Any]) -> Callable[[F], F]:
    """As `routine`, for a loop in whose place Python's callers get the function ``python``."""

    def decorate(function: F) -> Any:
        @functools.wraps(function)
        def either(*arguments: Any) -> Any:
            return python(*arguments)

        _register(either, function)
        return either

    return decorate


def helper(function: F) -> F:
    """As `routine`, for a function that is inlined at each call, and that Python never runs."""

    @functools.wraps(function)
    def only_for_kernels(*arguments: Any) -> Any:
        raise TypeError(f"Only kernels can call {function.__name__}.")

    _INLINED.add(function)
    _register(only_for_kernels, function)
    return cast(F, only_for_kernels)
