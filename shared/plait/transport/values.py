"""Serialises nested values for messages and checkpoints, without pickle.

The format is an 8-byte length, a msgpack *outline* of the value in which each array is only a dtype
and a shape, and then the arrays' memory in that order. Arrays are written without a copy. A loaded
value has the types of the original, so code behaves the same after a restore.
"""

import math
import sys
from collections.abc import Mapping
from enum import IntEnum
from importlib import import_module
from typing import IO, Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from plait.errors import InputError, TransportError

_SLICE_BYTES = 4 << 20


class _Kind(IntEnum):
    ARRAY = 1
    FORTRAN_ARRAY = 2
    SCALAR = 3
    TUPLE = 4
    BIG_INT = 5
    SPARSE = 6
    TENSOR = 7
    GENERATOR = 8


def memory_of(array: NDArray[Any]) -> memoryview:
    """The bytes of a C-contiguous array, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def is_plain_array(value: Any) -> bool:
    """Whether `value` is an array that its dtype, shape and bytes describe in full."""
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "biufcSUmM"
        and not (type(value) is not np.ndarray and hasattr(value, "mask"))
    )


def _outline(value: Any, arrays: list[NDArray[Any]]) -> bytes:
    def tagged(kind: _Kind, content: Any) -> Any:
        return msgpack.ExtType(int(kind), _outline(content, arrays))

    def convert(item: Any) -> Any:
        if is_plain_array(item):
            # Matrix products round differently in C and Fortran order, so the order is kept.
            is_fortran = item.flags.f_contiguous and not item.flags.c_contiguous
            arrays.append(np.asarray(item.T if is_fortran else item))
            kind = _Kind.FORTRAN_ARRAY if is_fortran else _Kind.ARRAY
            return tagged(kind, [item.dtype.str, list(arrays[-1].shape)])
        if isinstance(item, np.generic):
            return tagged(_Kind.SCALAR, np.asarray(item))
        if isinstance(item, tuple):
            return tagged(_Kind.TUPLE, list(item))
        if type(item) is int:
            return tagged(_Kind.BIG_INT, hex(item))
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, np.random.Generator) and type(item.bit_generator) is np.random.PCG64:
            return tagged(_Kind.GENERATOR, item.bit_generator.state)
        if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(item):
            packed = item if item.format == "csc" else item.tocsr()
            pieces = (packed.data, packed.indices, packed.indptr)
            return tagged(_Kind.SPARSE, [packed.format == "csc", pieces, packed.shape])
        if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
            raw = item.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return tagged(_Kind.TENSOR, [str(item.dtype).split(".")[1], list(item.shape), raw])
        what = f"an array of {item.dtype}" if type(item) is np.ndarray else type(item).__name__
        raise InputError(
            f"cannot send or store {what}; use arrays, numbers, strings, None, "
            "and lists, tuples or dicts of those"
        )

    outline: bytes = msgpack.packb(value, default=convert, strict_types=True)
    return outline


def check(value: Any) -> None:
    """Raise what `dump` would, without writing anything."""
    _outline(value, [])


def dump(value: Any, sink: IO[bytes]) -> None:
    arrays: list[NDArray[Any]] = []
    outline = _outline(value, arrays)
    sink.write(len(outline).to_bytes(8) + outline)
    for array in arrays:
        memory = memory_of(np.ascontiguousarray(array))
        for start in range(0, len(memory), _SLICE_BYTES):
            sink.write(memory[start : start + _SLICE_BYTES])


def _read_array(source: IO[bytes], dtype: Any, shape: list[int]) -> NDArray[Any]:
    array = np.empty(shape, dtype)
    if not is_plain_array(array):
        raise ValueError(f"no array holds {array.dtype}")
    memory = memory_of(array) if math.prod(shape) else memoryview(b"")
    while memory:
        piece = source.read(min(len(memory), _SLICE_BYTES))
        if not piece:
            raise ValueError("it ends early")
        memory[: len(piece)] = piece
        memory = memory[len(piece) :]
    return array


def _rebuild(outline: bytes, source: IO[bytes]) -> Any:
    def convert(kind: int, inner: bytes) -> Any:
        content = _rebuild(inner, source)
        match _Kind(kind):
            case _Kind.ARRAY:
                return _read_array(source, *content)
            case _Kind.FORTRAN_ARRAY:
                return _read_array(source, *content).T
            case _Kind.SCALAR:
                return content[()]
            case _Kind.TUPLE:
                return tuple(content)
            case _Kind.BIG_INT:
                return int(content, 16)
            case _Kind.GENERATOR:
                bits = np.random.PCG64(0)
                bits.state = content
                return np.random.Generator(bits)
            case _Kind.SPARSE:
                sparse = import_module("scipy.sparse")
                by_column, pieces, shape = content
                return (sparse.csc_array if by_column else sparse.csr_array)(pieces, shape=shape)
            case _Kind.TENSOR:
                torch = import_module("torch")
                dtype, shape, raw = content
                if not raw.size:
                    return torch.empty(shape, dtype=getattr(torch, dtype))
                return torch.from_numpy(raw).view(getattr(torch, dtype)).reshape(shape)

    return msgpack.unpackb(outline, ext_hook=convert, strict_map_key=False)


def load(source: IO[bytes]) -> Any:
    """Read the next value that `dump` wrote."""
    try:
        size = int.from_bytes(_read_array(source, np.uint8, [8]).data)
        return _rebuild(_read_array(source, np.uint8, [size]).tobytes(), source)
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        MemoryError,
        ImportError,
        SyntaxError,
        msgpack.UnpackException,
    ) as error:
        raise TransportError(f"a stored or sent value is damaged: {error}") from error
