"""How a matrix is spread over a group, and the ways in which its blocks come together.

One axis is split between the ranks. One axis, not always the same, runs over the records: the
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
from plait.federation.pooling.party import Party
from plait.spec.maps import FederationMap


@dataclass(frozen=True)
class Spread:
    """`block` is this rank's pieces, in the map's order, as one matrix.

    `records` is None once the records have been summed away.
    """

    party: Party
    block: Block
    map: FederationMap
    split: int
    records: int | None

    @property
    def intervals(self) -> list[tuple[int, int]]:
        return self.map.intervals(self.party.group.rank, self.split)

    def transpose(self) -> "Spread":
        records = None if self.records is None else 1 - self.records
        return Spread(self.party, self.block.T, self.map.transpose(), 1 - self.split, records)

    def with_block(self, block: Block) -> "Spread":
        """Another matrix, with the same split."""
        across = 1 - self.split
        pieces = [p.with_interval(across, 0, block.shape[across]) for p in self.map.pieces]
        return replace(self, block=block, map=FederationMap.along(self.split, pieces))

    def is_aligned(self, other: "Spread") -> bool:
        """Whether every rank holds the same intervals of the two split axes."""
        return self._places() == other._places()

    def require_aligned(self, other: "Spread", what: str) -> None:
        if self.party.group is not other.party.group or not self.is_aligned(other):
            raise self.misaligned(other, what)

    def misaligned(self, other: "Spread", what: str) -> InputError:
        ours, theirs = (f"{side.map.kind} {side.map.shape}" for side in (self, other))
        return InputError(f"cannot {what} {ours} and {theirs}: their pieces are not aligned")

    def slice_of(self, operand: Block, axis: int) -> Block:
        """The rows or columns of an operand, which every rank has, that meet this rank's pieces."""
        return cut(operand, self.intervals, axis)

    def total(self, addend: Block) -> NDArray[Any]:
        """Collective. The sum of all ranks' addends."""
        return np.asarray(self.party.group.all_reduce(dense(addend)))

    def gather(self) -> Block:
        """Collective. The whole matrix, at every rank."""
        if self.records is not None:
            self.party.disclose_rows("collecting a federated matrix")
        blocks = [unpack(value) for value in self.party.group.all_gather(pack(self.block))]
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
            records = self.block.shape[self.records]
            self.party.policy.check_parameters(self.party.site, parameters, records)

    def _places(self) -> list[tuple[int, tuple[int, int]]]:
        pieces = self.map.pieces
        return [(p.rank, p.interval(self.split)) for p in pieces if p.length(self.split)]


def doubles(block: Block) -> Block:
    """Sums of truth values or small integers must not wrap round."""
    if is_sparse(block):
        return block.astype(np.float64, copy=False)
    return np.asarray(block, dtype=np.float64)
