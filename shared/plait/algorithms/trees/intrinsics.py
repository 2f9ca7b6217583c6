"""Two machine instructions that Numba does not emit by itself. Neither checks its index."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_INT32, _PAIR = ir.IntType(32), ir.VectorType(ir.IntType(64), 2)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _add_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add two integers to the entries of a contiguous int64 array from the flat `index` on."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[:2])
        address, pair = builder.bitcast(address, _PAIR.as_pointer()), _PAIR(ir.Undefined)
        for lane, value in enumerate(arguments[2:]):
            pair = builder.insert_element(pair, value, _INT32(lane))
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, types.int64), generate


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to load a contiguous array's entry at the flat `index` into the CPU's cache."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = cgutils.voidptr_t
        address = builder.bitcast(_address(context, builder, array, *arguments), pointer)
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
        call = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(call, [address, _INT32(0), _INT32(3), _INT32(1)])
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


add_pair: Any = intrinsic(_add_pair)
prefetch: Any = intrinsic(_prefetch)
