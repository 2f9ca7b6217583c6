"""Federation maps: which rectangle of the whole table each part holds.

A map's pieces cover the table with no gap or overlap. Two kinds differ, and each of their pieces
spans the whole table: in BROADCAST each is a copy, and in PART the table is their sum. Ranges are
half-open. A piece may be empty, since a site may have no rows.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import NonNegativeInt, model_validator

from plait.errors import InputError
from plait.spec.strict import StrictModel

if TYPE_CHECKING:
    from numpy.typing import NDArray

Kind = Literal["ROW", "COL", "FULL", "BROADCAST", "PART", "OTHER"]
Alignment = Literal["FULL", "ROW", "COL", "FULL_T", "ROW_T", "COL_T"]
Interval = tuple[NonNegativeInt, NonNegativeInt]

# For each alignment, the axes of one map's pieces and the axes of the other's that they must equal.
_ALIGNMENTS: dict[Alignment, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "FULL": ((0, 1), (0, 1)),
    "ROW": ((0,), (0,)),
    "COL": ((1,), (1,)),
    "FULL_T": ((0, 1), (1, 0)),
    "ROW_T": ((0,), (1,)),
    "COL_T": ((1,), (0,)),
}
_SPLIT_KINDS: tuple[Kind, Kind] = ("ROW", "COL")
_AXIS_NAMES = ("rows", "columns")


class Piece(StrictModel):
    """A rectangle, and the site and rank that hold it."""

    rows: Interval
    columns: Interval
    site: str
    rank: NonNegativeInt

    def interval(self, axis: int) -> tuple[int, int]:
        return self.columns if axis else self.rows

    def length(self, axis: int) -> int:
        begin, end = self.interval(axis)
        return end - begin

    def with_interval(self, axis: int, begin: int, end: int) -> "Piece":
        return self.model_copy(update={_AXIS_NAMES[axis]: (begin, end)})


class FederationMap(StrictModel):
    """An immutable map. Its JSON form is `model_dump(mode="json")`, read by `model_validate`."""

    kind: Kind
    shape: tuple[NonNegativeInt, NonNegativeInt]
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, pieces: Sequence[Piece], kind: Kind | None = None) -> Self:
        """The map of these pieces. `kind` is inferred, except for BROADCAST and PART."""
        if not pieces:
            raise InputError("a federation map needs at least one piece")
        shape = max(piece.rows[1] for piece in pieces), max(piece.columns[1] for piece in pieces)
        if kind is None:
            split = (_SPLIT_KINDS[axis] for axis in (0, 1) if _span(pieces, shape, 1 - axis))
            kind = next(split, "OTHER")
            if len(pieces) == 1 and pieces[0].rows[0] == pieces[0].columns[0] == 0:
                kind = "FULL"
        _check(kind, shape, pieces)
        return cls(kind=kind, shape=shape, pieces=tuple(pieces))

    @classmethod
    def split(cls, axis: int, lengths: Sequence[int], across: int, sites: Sequence[str]) -> Self:
        """Rank i holds `lengths[i]` along `axis`. The other axis has the length `across`."""
        pieces, begin = [], 0
        for rank, (length, site) in enumerate(zip(lengths, sites, strict=True)):
            whole = Piece(rows=(0, across), columns=(0, across), site=site, rank=rank)
            pieces.append(whole.with_interval(axis, begin, begin + int(length)))
            begin += int(length)
        return cls.along(axis, pieces)

    @classmethod
    def along(cls, axis: int, pieces: Sequence[Piece]) -> Self:
        """The map of pieces that are split along `axis`."""
        return cls.of(pieces, "FULL" if len(pieces) == 1 else _SPLIT_KINDS[axis])

    @model_validator(mode="after")
    def _check_pieces(self) -> Self:
        _check(self.kind, self.shape, self.pieces)
        return self

    def is_split(self, axis: int) -> bool:
        """Whether the pieces follow each other along `axis`, and each spans the other axis."""
        return self.kind in ("FULL", _SPLIT_KINDS[axis])

    def intervals(self, rank: int, axis: int) -> list[tuple[int, int]]:
        """What a rank holds along an axis, in the order of the pieces."""
        return [piece.interval(axis) for piece in self.pieces if piece.rank == rank]

    def transpose(self) -> "FederationMap":
        pieces = [p.model_copy(update={"rows": p.columns, "columns": p.rows}) for p in self.pieces]
        swapped: dict[Kind, Kind] = {"ROW": "COL", "COL": "ROW"}
        return self.of(pieces, swapped.get(self.kind, self.kind))

    def bind(self, other: "FederationMap", axis: int) -> "FederationMap":
        """The map of `other` below this one (axis 0) or to its right (axis 1). No data moves.

        Along the split axis the pieces of both are listed. Across it, aligned pieces are joined.
        """
        across, shift = 1 - axis, self.shape[axis]
        if self.shape[across] != other.shape[across]:
            sizes = f"{self.shape[across]} and {other.shape[across]} {_AXIS_NAMES[across]}"
            raise InputError(f"cannot bind {_AXIS_NAMES[axis]} of maps with {sizes}")
        if kinds := {self.kind, other.kind} & {"BROADCAST", "PART"}:
            raise InputError(f"cannot bind a map of kind {min(kinds)}")
        along = self.is_split(axis) and other.is_split(axis)
        if not along and self.is_split(across) and other.is_split(across):
            if self._places((across,)) != other._places((across,)):
                raise InputError(f"cannot bind maps whose {_AXIS_NAMES[across]} are not aligned")
            end = shift + other.shape[axis]
            return self.along(across, [p.with_interval(axis, 0, end) for p in self.pieces])
        moved = [
            piece.with_interval(axis, *(bound + shift for bound in piece.interval(axis)))
            for piece in other.pieces
        ]
        return self.of([*self.pieces, *moved], _SPLIT_KINDS[axis] if along else None)

    def alignment(self, other: "FederationMap") -> dict[Alignment, bool]:
        """For each kind of alignment, whether the pieces match both ways, at the same sites."""
        return {
            name: self._places(ours) == other._places(theirs)
            for name, (ours, theirs) in _ALIGNMENTS.items()
        }

    def assemble(self, blocks: Sequence["NDArray[Any]"]) -> "NDArray[Any]":
        """The whole, from a block for each piece: one of the copies, the sum, or each in place."""
        shapes = [(piece.length(0), piece.length(1)) for piece in self.pieces]
        if [block.shape for block in blocks] != shapes:
            raise InputError(f"the pieces need blocks of the shapes {shapes}")
        if self.kind == "BROADCAST":
            return blocks[0]
        import numpy as np  # here, since clients load maps and should start quickly

        whole = np.zeros(self.shape, np.result_type(*blocks))
        for piece, block in zip(self.pieces, blocks, strict=True):
            whole[slice(*piece.rows), slice(*piece.columns)] += block
        return whole

    def _places(self, axes: tuple[int, ...]) -> set[tuple[Any, ...]]:
        return {
            (piece.site, *map(piece.interval, axes))
            for piece in self.pieces
            if all(map(piece.length, axes))
        }


def _span(pieces: Sequence[Piece], shape: tuple[int, int], axis: int) -> bool:
    return all(piece.interval(axis) == (0, shape[axis]) for piece in pieces)


def _check(kind: Kind, shape: tuple[int, int], pieces: Sequence[Piece]) -> None:
    for number, piece in enumerate(pieces):
        if not all(0 <= piece.interval(a)[0] <= piece.interval(a)[1] <= shape[a] for a in (0, 1)):
            raise InputError(f"piece {number} is reversed or lies outside the shape {shape}")
    spanned = {"ROW": [1], "COL": [0], "OTHER": []}.get(kind, [0, 1])
    for axis in spanned:
        if not _span(pieces, shape, axis):
            raise InputError(f"every piece of a {kind} map must span all {_AXIS_NAMES[axis]}")
    if not pieces or (kind == "FULL" and len(pieces) > 1):
        raise InputError(f"a {kind} map cannot have {len(pieces)} pieces")
    if kind not in ("BROADCAST", "PART"):
        _check_tiling(shape, pieces)


def _check_tiling(shape: tuple[int, int], pieces: Sequence[Piece]) -> None:
    """Rectangles tile the table exactly when their signed corners cancel, apart from its own."""
    corners: Counter[tuple[int, int]] = Counter()
    rectangles = [(1, piece.rows, piece.columns) for piece in pieces]
    for sign, rows, columns in [*rectangles, (-1, (0, shape[0]), (0, shape[1]))]:
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
            corners[rows[i], columns[j]] += sign if i == j else -sign
    if faults := [corner for corner, count in corners.items() if count]:
        row, column = first = min(faults)
        fault = "overlap" if corners[first] > 0 else "leave a gap"
        raise InputError(f"the pieces of a map {fault} at row {row}, column {column}")
