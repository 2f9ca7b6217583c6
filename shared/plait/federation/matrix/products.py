"""Matrix products with a federated operand.

Where the inner axis is split, each rank multiplies its own pieces and the products are added.
Where the outer axis is split, the product stays at the sites.
"""

from dataclasses import replace

from plait.arrays import Block
from plait.errors import InputError
from plait.federation.matrix.pieces import Pieces, doubles

CHOSEN = "a product with a chosen operand"
ACROSS = "a product across the columns of different parts"


def multiply(left: Pieces | Block, right: Pieces | Block) -> Pieces | Block:
    """Collective. Both are matrices; an operand that is not federated is the same at every rank."""
    shapes = [side.map.shape if isinstance(side, Pieces) else side.shape for side in (left, right)]
    if shapes[0][1] != shapes[1][0]:
        raise InputError(f"cannot multiply matrices of shapes {shapes[0]} and {shapes[1]}")
    if not isinstance(right, Pieces):
        return _times_local(left, right)
    if isinstance(left, Pieces):
        return _times_federated(left, right)
    flipped = _times_local(right.transpose(), left.T)
    return flipped.transpose()


def _times_local(left: Pieces, operand: Block) -> Pieces | Block:
    if left.records == 1:
        left.gate.disclose(CHOSEN)
    if left.split == 1:
        if left.records == 0:
            left.gate.disclose(ACROSS)
        return left.total(doubles(left.block) @ left.slice_of(operand, 0))
    product = left.with_block(doubles(left.block) @ operand)
    return product if left.records == 0 else replace(product, records=None).gather()


def _times_federated(left: Pieces, right: Pieces) -> Pieces | Block:
    if left.split == 1 and right.split == 0:
        left.require_aligned(right, "multiply")
        if left.records == 0 or right.records == 1:
            left.gate.disclose(ACROSS)
        left.disclose_products(max(left.block.shape[0], right.block.shape[1]))
        return left.total(doubles(left.block) @ doubles(right.block))
    if left.split == 0 and right.split == 1:
        # Every piece of one meets every piece of the other, so one of them has to travel.
        left.require_aligned(right, "multiply")
    elif left.gate.size > 1:
        raise left.misaligned(right, "multiply")
    return _times_local(left, right.gather())
