"""Joining matrices below or beside each other, without moving data."""

from collections.abc import Sequence
from dataclasses import replace

from plait.arrays import Block, join
from plait.errors import InputError
from plait.federation.matrix.pieces import Pieces
from plait.federation.matrix.slicing import cut
from plait.spec.maps import FederationMap


def bind_pieces(parts: Sequence[Pieces | Block], axis: int) -> Pieces:
    """A part that is not federated is sliced across the split axis, or given to rank 0 along it."""
    first = next(part for part in parts if isinstance(part, Pieces))
    shapes = [part.map.shape if isinstance(part, Pieces) else part.shape for part in parts]
    if len({shape[1 - axis] for shape in shapes}) > 1:
        raise InputError(f"cannot bind shapes {', '.join(map(str, shapes))} along axis {axis}")
    federated = [
        part if isinstance(part, Pieces) else _federate(part, first, axis) for part in parts
    ]
    for other in federated:
        if other.split != first.split:
            raise first.misaligned(other, "bind")
        if axis != first.split:
            first.require_aligned(other, "bind")
    block = join([part.block for part in federated], axis)
    if axis != first.split:
        return first.with_block(block)
    layout = federated[0].map
    for other in federated[1:]:
        layout = layout.bind(other.map, axis)
    return replace(first, block=block, map=layout)


def _federate(operand: Block, like: Pieces, axis: int) -> Pieces:
    if like.records == 1 - axis:
        like.gate.disclose("an operand with a chosen value for each row")
    if axis != like.split:
        return like.with_block(like.slice_of(operand, like.split))
    site = next(piece.site for piece in like.map.pieces if piece.rank == 0)
    layout = FederationMap.split(axis, [operand.shape[axis]], operand.shape[1 - axis], [site])
    mine = cut(operand, layout.intervals(like.gate.rank, axis), axis)
    return replace(like, block=mine, map=layout)
