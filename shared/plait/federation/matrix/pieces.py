"""How a matrix is spread over a group, and the ways in which its blocks come together.

One axis is split between the ranks. One axis, which may be the other, runs over the records: the
people or things that the table's rows stand for. A sum over the records is an aggregate. Whatever
leaves a site with an entry for each record is row-level, and is declared to the site's policy.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.arrays import Block, dense, is_sparse, join
from plait.errors import InputError
from plait.federation.matrix.slicing import cut, pack, unpack
from plait.federation.pooling.gate import Gate
from plait.spec.maps import FederationMap


@dataclass(frozen=True)
class Pieces:
    """`block` is this rank's pieces, in the map's order, as one matrix.

    `records` is None once the records have been summed away.
    """

    gate: Gate
    block: Block
    map: FederationMap
    split: int
    records: int | None

    @property
    def intervals(self) -> list[tuple[int, int]]:
        return self.map.intervals(self.gate.rank, self.split)

    def transpose(self) -> "Pieces":
        records = None if self.records is None else 1 - self.records
        return Pieces(self.gate, self.block.T, self.map.transpose(), 1 - self.split, records)

    def with_block(self, block: Block) -> "Pieces":
        """Another matrix, with the same split."""
        across = 1 - self.split
        pieces = [p.with_interval(across, 0, block.shape[across]) for p in self.map.pieces]
        return replace(self, block=block, map=FederationMap.along(self.split, pieces))

    def is_aligned(self, other: "Pieces") -> bool:
        """Whether every rank holds the same intervals of the two split axes."""
        return self._places() == other._places()

    def require_aligned(self, other: "Pieces", what: str) -> None:
        if not self.gate.shares_group_with(other.gate) or not self.is_aligned(other):
            raise self.misaligned(other, what)

    def misaligned(self, other: "Pieces", what: str) -> InputError:
        ours, theirs = (f"{side.map.kind} {side.map.shape}" for side in (self, other))
        return InputError(f"cannot {what} {ours} and {theirs}: their pieces are not aligned")

    def slice_of(self, operand: Block, axis: int) -> Block:
        """The rows or columns of an operand, which every rank has, that meet this rank's pieces."""
        return cut(operand, self.intervals, axis)

    def total(self, addend: Block) -> NDArray[Any]:
        """Collective. The sum of all ranks' addends."""
        return self.gate.sum(dense(addend))

    def gather(self) -> Block:
        """Collective. The whole matrix, at every rank."""
        what = "collecting a federated matrix" if self.records is not None else "sums by column"
        parts = self.gate.reveal(what, pack(self.block), row_level=self.records is not None)
        blocks = [unpack(part) for part in parts]
        taken = [0] * len(blocks)
        placed = []
        for piece in self.map.pieces:
            begin = taken[piece.rank]
            taken[piece.rank] += piece.length(self.split)
            part = cut(blocks[piece.rank], [(begin, taken[piece.rank])], self.split)
            placed.append((piece.interval(self.split), part))
        return join([part for _, part in sorted(placed, key=lambda pair: pair[0])], self.split)

    def disclose_products(self, parameters: int) -> None:
        """Declare sums of products over the records, with so many columns."""
        if self.records is not None:
            self.gate.check_size(self.block.shape[self.records], parameters)

    def _places(self) -> list[tuple[int, tuple[int, int]]]:
        pieces = self.map.pieces
        return [(p.rank, p.interval(self.split)) for p in pieces if p.length(self.split)]


def doubles(block: Block) -> Block:
    """Sums of truth values or small integers must not wrap round."""
    if is_sparse(block):
        return block.astype(np.float64, copy=False)
    return np.asarray(block, dtype=np.float64)
