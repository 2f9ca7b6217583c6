"""SIMD vectors of 16 floats for compiled code. LLVM maps them to vector registers.

Numba vectorises a loop over rows only behind checks that they do not overlap, and for rows as short
as an embedding's the checks cost more than the arithmetic. Addresses are plain integers, so nothing
here is checked.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, models, register_model

LANES = 16
LANES_BYTES = 4 * LANES

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_WORD = ir.IntType(32)
_Lanes: Any = type("_Lanes", (types.Type,), {"__module__": __name__})
_LANES = _Lanes("Lanes")
register_model(_Lanes)(partial(models.PrimitiveModel, be_type=_VECTOR))


def _generated(signature: Any, emit: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return emit(builder, *arguments) or context.get_dummy_value()

    return signature, generate


def _shuffled(builder: Any, vector: Any, order: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_WORD, LANES)(list(order)))


def _load(_: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.load(builder.inttoptr(address, _VECTOR.as_pointer()), align=4)

    return _generated(_LANES(types.int64), emit)


def _store(_: Any, address: Any, lanes: Any) -> Any:
    def emit(builder: Any, address: Any, lanes: Any) -> None:
        builder.store(lanes, builder.inttoptr(address, _VECTOR.as_pointer()), align=4)

    return _generated(types.void(types.int64, _LANES), emit)


def _filled(_: Any, number: Any) -> Any:
    def emit(builder: Any, number: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), number, _WORD(0))
        return _shuffled(builder, first, [0] * LANES)

    return _generated(_LANES(types.float32), emit)


def _add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    def emit(builder: Any, total: Any, left: Any, right: Any) -> Any:
        fused = ["contract"]
        return builder.fadd(total, builder.fmul(left, right, flags=fused), flags=fused)

    return _generated(_LANES(_LANES, _LANES, _LANES), emit)


def _summed(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        for half in (8, 4, 2, 1):
            lanes = builder.fadd(lanes, _shuffled(builder, lanes, (n ^ half for n in range(LANES))))
        return builder.extract_element(lanes, _WORD(0))

    return _generated(types.float32(_LANES), emit)


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
filled: Any = intrinsic(_filled)
add_product: Any = intrinsic(_add_product)
summed: Any = intrinsic(_summed)
