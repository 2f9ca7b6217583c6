"""Compiled loops over large delimited text. Importing this module takes half a second.

They look at 64 bytes at a time, through *masks* that have a bit for each byte. A *delimiter* is a
separator or a line feed outside quotes.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import polars as pl
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from plait.compiled import Loop, compiled
from plait.readers.types.cells import PartlyParsed

Bytes = NDArray[np.uint8]
Piece = tuple[NDArray[np.float64], Bytes, NDArray[np.int64]]
"""The fields of `PartlyParsed`, with a NUL after each text."""

_CHUNK = 64
_NEWLINE, _QUOTE, _SPACE, _TAB, _MINUS, _ZERO = b'\n" \t-0'
# So many digits and their power of ten are exact floats, so one division rounds correctly.
_MAX_DIGITS = 15
_POWERS = np.array([float(10**exponent) for exponent in range(_MAX_DIGITS + 1)])
_intrinsic = cast(Callable[[Any], Callable[..., int]], intrinsic)


def _inlined(loop: Loop) -> Loop:
    """Without counting references to its arrays, which would take longer than its work."""
    return compiled(loop, _nrt=False, forceinline=True)


@_intrinsic
def _whole_mask(_: Any, text: Any, at: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, lane = ir.VectorType(ir.IntType(8), _CHUNK), ir.IntType(32)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        first = builder.insert_element(vector(None), arguments[2], lane(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(lane, _CHUNK)(None))
        is_equal = builder.icmp_unsigned("==", builder.load(address, align=1), wanted)
        return builder.bitcast(is_equal, ir.IntType(64))

    return types.int64(text, types.int64, types.uint8), generate


@_intrinsic
def _count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda _c, builder, _s, given: builder.ctpop(given[0])


@_inlined
def _mask(text: Bytes, at: int, byte: int) -> int:
    """Where the chunk that starts `at` has a byte."""
    if at + _CHUNK <= len(text):
        return _whole_mask(text, at, np.uint8(byte))
    mask = 0
    for bit in range(len(text) - at):
        mask |= int(text[at + bit] == byte) << bit
    return mask


@compiled
def line_ends(text: Bytes, separator: int, width: int) -> NDArray[np.int64]:
    """The line feeds of text without quotes, or none if a line is blank or has another width."""
    ends = np.empty(len(text) // width + 1, np.int64)
    rows = start = found = 0
    for at in range(0, len(text), _CHUNK):
        separators, breaks = _mask(text, at, separator), _mask(text, at, _NEWLINE)
        while breaks:
            before = ~breaks & (breaks - 1)
            while text[start] == separator or text[start] == _SPACE or text[start] == _TAB:
                start += 1
            if found + _count_bits(separators & before) != width - 1 or text[start] == _NEWLINE:
                return ends[:0]
            ends[rows] = at + _count_bits(before)
            rows, start, found = rows + 1, ends[rows] + 1, 0
            separators, breaks = separators & ~before, breaks & (breaks - 1)
        found += _count_bits(separators)
    return ends[:rows]


@compiled
def _delimiters(text: Bytes, separator: int) -> NDArray[np.int64]:
    masks, inside = np.empty(-(-len(text) // _CHUNK), np.int64), 0
    for chunk in range(len(masks)):
        at = chunk * _CHUNK
        quotes = _mask(text, at, _QUOTE)
        if quotes:
            for shift in (1, 2, 4, 8, 16, 32):
                quotes ^= quotes << shift
        inside = quotes ^ (inside >> 63)
        masks[chunk] = (_mask(text, at, separator) | _mask(text, at, _NEWLINE)) & ~inside
    return masks


@compiled
def _find_cells(masks: NDArray[np.int64], wanted: NDArray[np.int64]) -> NDArray[np.int64]:
    """By column and row, the start and stop of cells. `wanted` numbers them through all rows."""
    bounds = np.zeros((wanted.shape[1], len(wanted), 2), np.int64)
    chunk, mask, passed, last = -1, 0, 0, -1
    for row, column in np.ndindex(len(wanted), len(bounds)):
        for side in range(2):
            ahead = int(wanted[row, column]) + side - passed
            passed = int(wanted[row, column]) + side
            if ahead > 0:
                while _count_bits(mask) < ahead:
                    ahead, chunk = ahead - _count_bits(mask), chunk + 1
                    if chunk == len(masks):  # The file has changed, which its reader will report.
                        bounds[column, row] = 0
                        return bounds
                    mask = masks[chunk]
                for _ in range(ahead - 1):
                    mask &= mask - 1
                last = chunk * _CHUNK + _count_bits(~mask & (mask - 1))
                mask &= mask - 1
            bounds[column, row, side] = last + 1 - side
    return bounds


@_inlined
def _fraction(text: Bytes, start: int, stop: int, mark: int) -> float:
    """The value of a short number such as -1.25 that is not whole, or else NaN."""
    is_negative = start < stop and text[start] == _MINUS
    start += is_negative
    if stop - start > _MAX_DIGITS + 1:
        return np.nan
    digits, decimals = 0, -1
    for at in range(start, stop):
        digit = np.int64(text[np.uint64(at)]) - _ZERO
        if 0 <= digit <= 9:
            digits = 10 * digits + int(digit)
        elif digit + _ZERO == mark and decimals < 0:
            decimals = stop - at - 1
        else:
            return np.nan
    value = digits / _POWERS[max(decimals, 0)]
    return np.nan if value == np.floor(value) else value * (1 - 2 * is_negative)


@compiled
def _split(text: Bytes, bounds: NDArray[np.int64], mark: int) -> Piece:
    values, which = np.empty(len(bounds)), np.empty(len(bounds), np.int64)
    rest = np.empty((bounds[:, 1] - bounds[:, 0] + 1).sum(), np.uint8)
    seen = np.full(256, -1)  # Cells of one byte are mostly codes, and are kept once each.
    size = kept = others = 0
    for row in range(len(bounds)):
        at, stop = bounds[row, 0], bounds[row, 1]
        values[row] = _fraction(text, at, stop, mark)
        if not np.isnan(values[row]):
            continue
        which[others], others = kept, others + 1
        if stop - at == 1:
            if seen[text[at]] >= 0:
                which[others - 1] = seen[text[at]]
                continue
            seen[text[at]] = kept
        if at < stop and text[at] == _QUOTE:
            at, stop = at + 1, stop - 1
        while at < stop:
            rest[size] = text[at]
            at, size = at + 1 + (text[at] == _QUOTE), size + 1
        rest[size], size, kept = 0, size + 1, kept + 1
    return values, rest[:size], which[:others]


def split_columns(
    data: bytes, separator: str, width: int, positions: Sequence[int], rows: range, mark: str
) -> list[Piece]:
    """Some columns of regular text, with their plain fractions parsed."""
    text, order = np.frombuffer(data, np.uint8), sorted(set(positions))
    wanted = np.arange(rows.start, rows.stop)[:, None] * width + order
    bounds = _find_cells(_delimiters(text, ord(separator)), wanted)
    return [_split(text, bounds[order.index(position)], ord(mark)) for position in positions]


def join_pieces(pieces: Sequence[Piece]) -> PartlyParsed:
    """One column's consecutive pieces."""
    fractions, texts, positions = zip(*pieces, strict=True)
    firsts = np.cumsum([0, *(len(text) - np.count_nonzero(text) for text in texts[:-1])])
    which = np.concatenate([own + first for own, first in zip(positions, firsts, strict=True)])
    rest = pl.Series(b"".join(texts).decode().split("\0")[:-1], dtype=pl.String)
    return PartlyParsed(np.concatenate(fractions), rest, which)
