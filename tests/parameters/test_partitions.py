import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.errors import InputError
from plait.parameters.partitions import by_hash, by_range, mix

sizes = st.integers(1, 12)


@given(st.tuples(sizes, sizes), sizes, st.none() | st.tuples(sizes, sizes) | sizes)
def test_every_cell_lies_in_one_partition_on_rank_p_mod_size(shape, size, cut):
    layout = (by_hash if isinstance(cut, int) else by_range)("m", shape, size, cut)
    covered = np.zeros(shape, int)
    for rank in range(size):
        for id, rows in layout.rows_at(rank).items():
            assert id % size == rank
            covered[list(rows), layout.keys[id].span] += 1
    assert (covered == 1).all()


@pytest.mark.parametrize(
    ("shape", "size", "count"),
    [((9, 2), 4, 4), ((1, 10), 4, 4), ((1, 2), 4, 2), ((10**6, 128), 4, 256), ((1, 10**7), 2, 20)],
)
def test_blocks_aim_at_half_a_million_cells_and_at_one_for_each_task(shape, size, count):
    keys = by_range("m", shape, size, None).keys
    assert len(keys) == count
    assert all((len(key.rows) - 1) * len(key.columns) < 500_000 for key in keys)


def test_an_explicit_block_wins_and_the_last_one_is_cut_short():
    keys = [key.to_json() for key in by_range("m", (5, 3), 8, (3, 3)).keys]
    assert keys == [
        {"id": 0, "rows": [0, 3], "columns": [0, 3], "rank": 0},
        {"id": 1, "rows": [3, 5], "columns": [0, 3], "rank": 1},
    ]


def test_the_hash_is_splitmix64_and_so_the_same_in_every_process():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert mix(np.arange(3, dtype=np.uint64)).tolist() == published


def test_hashing_spreads_ids_that_share_a_stride():
    counts = np.bincount(by_hash("m", (80_000, 1), 8, None).band_of(np.arange(0, 80_000, 8)))
    assert len(counts) == 8
    assert counts.max() < 1.15 * counts.min()


def test_too_many_partitions_are_refused_before_they_are_listed():
    with pytest.raises(InputError, match="1,000,000,000,000 partitions"):
        by_range("m", (10**6, 10**6), 2, (1, 1))
