"""The format of a stream entry, which is called a frame.

An entry has one field, `f`, holding one msgpack map: `{"v": 1, "size": N, "head": {...}, "data":
N bytes}`. Everything before the data is the *preamble*. Both lengths always take 32 bits and the
data comes last, so a writer can send an array's memory without a copy, and a reader can tell from a
fixed-size prefix where the data starts.
"""

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

from plait.errors import InputError, TransportError

WIRE_VERSION = 1
MAX_HEAD_BYTES = 1 << 20
MAX_DATA_BYTES = 64 << 20
FIELD = b"f"

_PREFIX = struct.Struct(">3sB6sI5s")
_START, _SIZE, _HEAD, _DATA = b"\x84\xa1v", b"\xa4size\xce", b"\xa4head", b"\xa4data\xc6"
_SUFFIX_BYTES = len(_DATA) + 4
PREFIX_BYTES = _PREFIX.size
# msgpack's buffer grows as needed, and would otherwise start at 256 KiB for every head.
_SMALL_HEAD_BYTES = 256


class Frame(NamedTuple):
    head: dict[str, Any]
    data: memoryview


def encode_preamble(head: Mapping[str, Any], size: int) -> bytes:
    """The bytes of a frame that come before its `size` bytes of data."""
    packed: bytes = msgpack.packb(head, buf_size=_SMALL_HEAD_BYTES)
    if size > MAX_DATA_BYTES or len(packed) > MAX_HEAD_BYTES:
        raise InputError(
            f"a frame holds at most {MAX_HEAD_BYTES} bytes of head and {MAX_DATA_BYTES} of data, "
            f"not {len(packed)} and {size}"
        )
    prefix = _PREFIX.pack(_START, WIRE_VERSION, _SIZE, size, _HEAD)
    return prefix + packed + _DATA + size.to_bytes(4)


def data_size(prefix: bytes, total: int) -> int:
    """How much data a frame of `total` bytes holds, from its first `PREFIX_BYTES`."""
    if len(prefix) < PREFIX_BYTES or not prefix.startswith(_START):
        raise TransportError("an entry is not a Plait frame")
    _, version, size_key, size, head_key = _PREFIX.unpack(prefix)
    if version != WIRE_VERSION:
        raise TransportError(
            f"an entry has wire version {version} and this Plait reads version {WIRE_VERSION}; "
            "install the same release everywhere"
        )
    head_bytes = total - PREFIX_BYTES - _SUFFIX_BYTES - size
    if (size_key, head_key) != (_SIZE, _HEAD) or head_bytes < 1:
        raise TransportError("a frame's lengths are damaged")
    if size > MAX_DATA_BYTES or head_bytes > MAX_HEAD_BYTES:
        raise TransportError(f"a frame of {total} bytes is over the size limit")
    return int(size)


def decode_head(middle: bytes, size: int) -> dict[str, Any]:
    """The head, from the bytes between a frame's prefix and its data."""
    try:
        head = msgpack.unpackb(middle[:-_SUFFIX_BYTES])
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise TransportError("a frame's head is damaged") from error
    if not isinstance(head, dict) or middle[-_SUFFIX_BYTES:] != _DATA + size.to_bytes(4):
        raise TransportError("a frame's head is damaged")
    return head


def decode(entry: bytes) -> Frame:
    """Decode a frame that is already in memory."""
    size = data_size(entry[:PREFIX_BYTES], len(entry))
    start = len(entry) - size
    return Frame(decode_head(entry[PREFIX_BYTES:start], size), memoryview(entry)[start:])
