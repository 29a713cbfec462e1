"""Reference counts that are not atomic.

Numba counts the references to an array, and to each slice of it, by locked instructions. The locks
took a fifth of a small fit's kernel. No count is shared among our threads: each call from Python
wraps its arguments in new counts, and a kernel starts no thread. So plain additions are enough.
"""

from llvmlite import binding, ir
from numba.core import cgutils

NAMES = "NRT_incref", "NRT_decref"
_TAKES_OWNER = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])


def _define(module: ir.Module, name: str, change: int) -> None:
    """An owner of memory begins with its count. It is null for memory that needs none."""
    function = ir.Function(module, _TAKES_OWNER, name)
    function.attributes.add("noinline")  # Numba prunes pairs of these calls by their names
    builder = ir.IRBuilder(function.append_basic_block())
    (owner,) = function.args
    with builder.if_then(cgutils.is_not_null(builder, owner), likely=True):
        address = builder.bitcast(owner, cgutils.intp_t.as_pointer())
        count = builder.add(builder.load(address), cgutils.intp_t(change))
        builder.store(count, address)
        if change < 0:
            with builder.if_then(cgutils.is_null(builder, count), likely=False):
                free = ir.Function(module, _TAKES_OWNER, "NRT_MemInfo_call_dtor")
                builder.call(free, [owner])
    builder.ret_void()


def plain_counts(like: binding.ModuleRef) -> binding.ModuleRef:
    """Definitions that replace Numba's in the module ``like``, once they are linked into it."""
    module = ir.Module()
    module.triple = like.triple
    module.data_layout = like.data_layout
    for name, change in zip(NAMES, (1, -1), strict=True):
        _define(module, name, change)
    return binding.parse_assembly(str(module))
