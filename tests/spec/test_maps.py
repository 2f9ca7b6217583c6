import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from plait.errors import InputError
from plait.spec.maps import FederationMap, Piece


def pieces(*rectangles):
    return [
        Piece(rows=rows, columns=columns, site=f"s{rank}", rank=rank)
        for rank, (rows, columns) in enumerate(rectangles)
    ]


ROW = FederationMap.split(0, [1, 3], 5, ["a", "b"])
COL = FederationMap.split(1, [1, 3], 5, ["a", "b"])
CORNERS = pieces(((0, 1), (0, 4)), ((1, 3), (0, 2)), ((1, 3), (2, 4)))


def holding(alignment):
    return {name for name, holds in alignment.items() if holds}


def test_the_kind_is_seen_from_the_pieces():
    assert FederationMap.of(ROW.pieces).kind == "ROW"
    assert FederationMap.of(COL.pieces).kind == "COL"
    assert FederationMap.of(pieces(((0, 2), (0, 2)))).kind == "FULL"
    assert FederationMap.of(CORNERS).kind == "OTHER"


@pytest.mark.parametrize("kind", ["BROADCAST", "PART"])
def test_copies_and_addends_must_be_named_and_whole(kind):
    twice = pieces(((0, 2), (0, 3)), ((0, 2), (0, 3)))
    assert FederationMap.of(twice, kind).transpose().kind == kind
    with pytest.raises(InputError, match="overlap at row 0, column 0"):
        FederationMap.of(twice)
    with pytest.raises(InputError, match="must span all rows"):
        FederationMap.of(ROW.pieces, kind)


@pytest.mark.parametrize(("kind", "expected"), [("BROADCAST", 1), ("PART", 3)])
def test_copies_assemble_to_one_of_them_and_addends_to_their_sum(kind, expected):
    layout = FederationMap.of(pieces(((0, 2), (0, 3)), ((0, 2), (0, 3))), kind)
    whole = layout.assemble([np.ones((2, 3)), np.full((2, 3), 2)])
    assert whole.tolist() == [[expected] * 3] * 2


def test_pieces_assemble_in_their_places():
    whole = np.arange(12).reshape(3, 4)
    layout = FederationMap.of(CORNERS)
    assert (layout.assemble([whole[:1], whole[1:, :2], whole[1:, 2:]]) == whole).all()
    with pytest.raises(InputError, match="shapes"):
        layout.assemble([whole[:1], whole[1:, :2], whole[:1, 2:]])


interval = st.lists(st.integers(0, 2), min_size=2, max_size=2).map(sorted)


@given(st.lists(st.tuples(interval, interval), min_size=1, max_size=4))
def test_a_map_is_accepted_exactly_if_every_cell_is_covered_once(rectangles):
    cover = np.zeros([max(rectangle[axis][1] for rectangle in rectangles) for axis in (0, 1)])
    for rows, columns in rectangles:
        cover[slice(*rows), slice(*columns)] += 1
    if (cover == 1).all():
        assert FederationMap.of(pieces(*rectangles)).shape == cover.shape
    else:
        row, column = np.argwhere(cover != 1)[0]
        fault = "overlap" if cover[row, column] else "leave a gap"
        with pytest.raises(InputError, match=f"{fault} at row {row}, column {column}"):
            FederationMap.of(pieces(*rectangles))


def test_a_map_survives_json_and_a_false_one_is_refused():
    assert FederationMap.model_validate_json(ROW.model_dump_json()) == ROW
    with pytest.raises(ValidationError, match="leave a gap at row 4"):
        FederationMap.model_validate(ROW.model_dump() | {"shape": (5, 5)})


def test_transposing_swaps_rows_with_columns():
    assert ROW.transpose() == COL
    assert COL.transpose() == ROW


def test_binding_along_the_split_lists_the_pieces_of_both():
    bound = ROW.bind(FederationMap.split(0, [2], 5, ["c"]), 0)
    assert bound == FederationMap.of(
        [*ROW.pieces, Piece(rows=(4, 6), columns=(0, 5), site="c", rank=0)]
    )


def test_binding_across_the_split_joins_aligned_pieces_and_no_others():
    assert ROW.bind(ROW, 1) == FederationMap.split(0, [1, 3], 10, ["a", "b"])
    with pytest.raises(InputError, match="not aligned"):
        ROW.bind(FederationMap.split(0, [2, 2], 5, ["a", "b"]), 1)
    with pytest.raises(InputError, match="5 and 4 columns"):
        ROW.bind(COL, 0)


def test_each_of_the_six_alignments_compares_its_own_intervals():
    narrow = FederationMap.split(0, [1, 3], 2, ["a", "b"])
    assert holding(ROW.alignment(ROW)) == {"FULL", "ROW", "COL"}
    assert holding(ROW.alignment(COL)) == {"FULL_T", "ROW_T", "COL_T"}
    assert holding(ROW.alignment(narrow)) == {"ROW"}
    assert holding(ROW.alignment(narrow.transpose())) == {"ROW_T"}
    assert holding(COL.alignment(narrow.transpose())) == {"COL"}
    assert holding(COL.alignment(narrow)) == {"COL_T"}


def test_alignment_needs_the_same_sites_and_holds_both_ways():
    assert "ROW" not in holding(ROW.alignment(FederationMap.split(0, [1, 3], 5, ["b", "a"])))
    longer = FederationMap.split(0, [1, 3, 2], 5, ["a", "b", "c"])
    assert holding(ROW.alignment(longer)) == holding(longer.alignment(ROW)) == set()
