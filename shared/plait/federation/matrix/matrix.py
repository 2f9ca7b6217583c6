"""A matrix that reads like a NumPy array, though each task holds only its own pieces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from plait.arrays import Block, Floats, as_block, dense
from plait.collective import Group
from plait.errors import InputError, UsageError
from plait.federation.matrix import slicing
from plait.federation.matrix.binding import bind_pieces
from plait.federation.matrix.elementwise import apply_ufunc
from plait.federation.matrix.pieces import Pieces
from plait.federation.matrix.products import multiply
from plait.federation.matrix.reductions import (
    Reduction,
    column_moments,
    column_quantiles,
    reduce_all,
    reduce_columns,
)
from plait.federation.pooling.gate import Gate
from plait.federation.pooling.moments import Moments
from plait.policy import OPEN, Policy
from plait.spec.maps import FederationMap


class FederatedMatrix(NDArrayOperatorsMixin):
    """A dense or sparse matrix, or a vector, split by rows or by columns.

    Every rank runs the same operations in the same order, and gives the same value for an operand
    that is not federated. A sum over the table's rows, such as `X.T @ X` or `X.mean(axis=0)`, is
    a NumPy array at every rank. A result that is still split, such as `X @ v` or `X - 1` of a
    matrix that is split by rows, stays federated.
    """

    def __init__(self, gate: Gate, local: Block, layout: FederationMap, split: int) -> None:
        self._pieces = Pieces(gate, local, layout, split, records=0)
        self.ndim = 2

    @staticmethod
    def from_local(
        group: Group, local: Any, axis: int = 0, *, site: str | None = None, policy: Policy = OPEN
    ) -> "FederatedMatrix":
        """Collective. The ranks' blocks, one after another along `axis`."""
        block = as_block(local, "a block")
        gate = Gate(group, site or f"rank-{group.rank}", policy)
        if axis == 0 and block.ndim:
            gate.check_size(block.shape[0])
        sites, shapes = zip(*gate.reveal("shapes", [gate.site, list(block.shape)]), strict=True)
        if any(len(shape) != block.ndim or not 0 <= axis < len(shape) for shape in shapes):
            raise InputError(f"blocks of shapes {shapes} cannot be joined along axis {axis}")
        across = {shape[1 - axis] if block.ndim == 2 else 1 for shape in shapes}
        if len(across) > 1:
            raise InputError(f"blocks of shapes {shapes} cannot be joined along axis {axis}")
        layout = FederationMap.split(axis, [shape[axis] for shape in shapes], across.pop(), sites)
        return _wrap(Pieces(gate, _as_column(block), layout, axis, 0), block.ndim == 1)

    @property
    def local(self) -> Block:
        """This task's block: a NumPy array or a SciPy sparse array."""
        return self._pieces.block if self.ndim == 2 else self._pieces.block[:, 0]

    @property
    def map(self) -> FederationMap:
        return self._pieces.map

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole."""
        return self.map.shape[: self.ndim]

    @property
    def T(self) -> "FederatedMatrix":
        return _wrap(self._pieces.transpose()) if self.ndim == 2 else self

    def positions(self, axis: int) -> NDArray[np.intp]:
        """Where the rows (axis 0) or columns (axis 1) of `local` lie in the whole."""
        whole = np.arange(self.map.shape[axis])
        return self._pieces.slice_of(whole, 0) if axis == self._pieces.split else whole

    def like(self, local: Any) -> "FederatedMatrix":
        """A matrix or vector that is split as this one is, from this task's block of it."""
        block, pieces = as_block(local, "a block"), self._pieces
        pieces = pieces.transpose() if block.ndim == 1 and pieces.split else pieces
        if not block.ndim or block.shape[pieces.split] != pieces.block.shape[pieces.split]:
            raise UsageError(f"a block of shape {block.shape} does not match {self.local.shape}")
        return _wrap(pieces.with_block(_as_column(block)), block.ndim == 1)

    def broadcast_sliced(self, operand: Any, transposed: bool = False, root: int = 0) -> Block:
        """Send each rank only its slice of the root's operand, which the others need not have.

        If this matrix is split by rows, a rank gets the same rows of the operand, or with
        `transposed` those columns. If it is split by columns, it is the other way round.
        """
        gate, split = self._pieces.gate, self._pieces.split
        return slicing.broadcast_sliced(gate, operand, self.map, split, transposed, root)

    def broadcast(self, operand: Any, root: int = 0) -> Block:
        """Send every rank the whole of the root's operand, dense or sparse."""
        gate = self._pieces.gate
        packed = slicing.pack(as_block(operand)) if gate.rank == root else None
        return slicing.unpack(gate.broadcast("an operand", packed, root))

    def collect(self) -> Block:
        """The whole matrix, at every rank. This is row-level, so a site's policy may refuse it."""
        whole = self._pieces.gather()
        return whole if self.ndim == 2 else whole[:, 0]

    def sum(self, axis: int | None = None) -> Any:
        return self._reduce("sum", axis)

    def mean(self, axis: int | None = None) -> Any:
        return self._reduce("mean", axis)

    def var(self, axis: int | None = None, ddof: int = 0) -> Any:
        return self._reduce("var", axis, ddof)

    def std(self, axis: int | None = None, ddof: int = 0) -> Any:
        return self._reduce("std", axis, ddof)

    def min(self, axis: int | None = None) -> Any:
        return self._reduce("min", axis)

    def max(self, axis: int | None = None) -> Any:
        return self._reduce("max", axis)

    def quantile(self, probabilities: Sequence[float]) -> Floats:
        """Exact quantiles of each column, a row for each probability. They are row-level."""
        found = column_quantiles(self._pieces, probabilities)
        return found if self.ndim == 2 else found[:, 0]

    def moments(self, weights: Floats | None = None, cross: bool = False) -> Moments:
        """The columns' count, means and squared deviations, or with `cross` all their products.

        `weights` has an entry for each row of `local`.
        """
        return column_moments(self._pieces, weights, cross)

    def cov(self, ddof: int = 1) -> Floats:
        """The covariances between the columns."""
        return self.moments(cross=True).variance(ddof)

    def mmchain(self, v: Any, weights: Any = None, y: Any = None) -> Any:
        """X'(weights * (Xv - y)), which takes one round if X is split by rows."""
        inner = self @ v
        if y is not None:
            inner = inner - _by_row(y, inner.ndim)
        if weights is not None:
            inner = inner * _by_row(weights, inner.ndim)
        return self.T @ inner

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc.nout != 1:
            return NotImplemented
        sides = [x if isinstance(x, FederatedMatrix) else as_block(x) for x in inputs]
        if ufunc is np.matmul:
            return _matmul(*sides)
        if ufunc.signature:
            return NotImplemented
        vector = max(side.ndim for side in sides) == 1
        result = apply_ufunc(ufunc, [_as_matrix(side, as_row=not vector) for side in sides])
        return _wrap(result, vector)

    def _rebind(self, other: Any) -> Self:
        return NotImplemented  # type: ignore[no-any-return]

    # `X -= mean` makes a new matrix, since a block may be shared with the table or a transpose.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _rebind

    def __bool__(self) -> bool:
        raise UsageError("a federated matrix has no truth value; reduce it first")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.shape}, {self.map.kind}, local {self.local.shape}>"

    def _reduce(self, how: Reduction, axis: int | None, ddof: int = 0) -> Any:
        if axis is not None and not -self.ndim <= axis < self.ndim:
            raise InputError(f"a matrix of shape {self.shape} has no axis {axis}")
        if axis is None or self.ndim == 1:
            return reduce_all(self._pieces, how, ddof)
        result = reduce_columns(self._pieces.transpose() if axis % 2 else self._pieces, how, ddof)
        return _wrap(result.transpose(), vector=True) if isinstance(result, Pieces) else result


def bind(parts: Sequence[Any], axis: int = 0) -> FederatedMatrix:
    """Join federated and local matrices below each other (axis 0) or side by side (axis 1).

    No data moves. A vector counts as one row, or one column, of the result.
    """
    sides = [part if isinstance(part, FederatedMatrix) else as_block(part) for part in parts]
    if axis not in (0, 1) or not any(isinstance(side, FederatedMatrix) for side in sides):
        raise UsageError("`bind` needs axis 0 or 1, and at least one federated matrix")
    return _wrap(bind_pieces([_as_matrix(side, as_row=axis == 0) for side in sides], axis))


def _wrap(pieces: Pieces, vector: bool = False) -> FederatedMatrix:
    """A vector is kept as a dense matrix of one column."""
    matrix = object.__new__(FederatedMatrix)
    matrix._pieces = replace(pieces, block=dense(pieces.block)) if vector else pieces
    matrix.ndim = 1 if vector else 2
    return matrix


def _as_column(block: Block) -> Block:
    return block if block.ndim == 2 else block.reshape(-1, 1)


def _as_matrix(side: Any, as_row: bool) -> Pieces | Block:
    matrix = side._pieces if isinstance(side, FederatedMatrix) else _as_column(side)
    return matrix.transpose() if as_row and side.ndim == 1 else matrix


def _by_row(operand: Any, ndim: int) -> Any:
    """An operand with a value for each row, shaped to meet a matrix or a vector."""
    operand = operand if isinstance(operand, FederatedMatrix) else as_block(operand)
    if operand.ndim > ndim:
        raise InputError("with a vector v, the weights and y must be vectors too")
    if operand.ndim == ndim:
        return operand
    return _wrap(operand._pieces) if isinstance(operand, FederatedMatrix) else _as_column(operand)


def _matmul(left: Any, right: Any) -> Any:
    if not (left.ndim and right.ndim):
        raise InputError("`@` needs vectors or matrices; multiply by a number with `*`")
    product = multiply(_as_matrix(left, as_row=True), _as_matrix(right, as_row=False))
    if isinstance(product, Pieces):
        vector = min(left.ndim, right.ndim) == 1
        return _wrap(product.transpose() if left.ndim == 1 else product, vector)
    return dense(product)[
        0 if left.ndim == 1 else slice(None), 0 if right.ndim == 1 else slice(None)
    ]
