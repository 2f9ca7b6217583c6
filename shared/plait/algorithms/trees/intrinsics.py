"""A vector addition that Numba does not emit by itself. It does not check its index."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

_INT32, _PAIR = ir.IntType(32), ir.VectorType(ir.IntType(64), 2)


def _add_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add two integers to the entries of a contiguous int64 array from the flat `index` on."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), _PAIR.as_pointer())
        pair = _PAIR(ir.Undefined)
        for lane, value in enumerate(arguments[2:]):
            pair = builder.insert_element(pair, value, _INT32(lane))
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.int64, types.int64), generate


add_pair: Any = intrinsic(_add_pair)
