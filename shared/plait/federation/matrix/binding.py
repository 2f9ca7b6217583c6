"""Joining matrices below or beside each other, without moving data."""

from collections.abc import Sequence
from dataclasses import replace

from plait.arrays import Block, join
from plait.errors import InputError
from plait.federation.matrix.pieces import Spread
from plait.federation.matrix.slicing import cut
from plait.spec.maps import FederationMap


def bind_spreads(parts: Sequence[Spread | Block], axis: int) -> Spread:
    """A part that is not federated is sliced across the split axis, or given to rank 0 along it."""
    first = next(part for part in parts if isinstance(part, Spread))
    shapes = [part.map.shape if isinstance(part, Spread) else part.shape for part in parts]
    if len({shape[1 - axis] for shape in shapes}) > 1:
        raise InputError(f"cannot bind shapes {', '.join(map(str, shapes))} along axis {axis}")
    spreads = [part if isinstance(part, Spread) else _spread(part, first, axis) for part in parts]
    for other in spreads:
        if other.split != first.split:
            raise first.misaligned(other, "bind")
        if axis != first.split:
            first.require_aligned(other, "bind")
    block = join([spread.block for spread in spreads], axis)
    if axis != first.split:
        return first.with_block(block)
    layout = spreads[0].map
    for other in spreads[1:]:
        layout = layout.bind(other.map, axis)
    return replace(first, block=block, map=layout)


def _spread(operand: Block, like: Spread, axis: int) -> Spread:
    if like.records == 1 - axis:
        like.party.disclose_rows("an operand with a chosen value for each row")
    if axis != like.split:
        return like.with_block(like.slice_of(operand, like.split))
    site = next(piece.site for piece in like.map.pieces if piece.rank == 0)
    layout = FederationMap.split(axis, [operand.shape[axis]], operand.shape[1 - axis], [site])
    mine = cut(operand, layout.intervals(like.party.group.rank, axis), axis)
    return replace(like, block=mine, map=layout)
