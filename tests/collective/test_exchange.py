import numpy as np
import pytest

from plait.errors import InputError, MismatchError
from tests.support.ranks import outcomes_of, run_ranks

pytestmark = pytest.mark.usefixtures("either_pace")

LENGTHS = [0, 5, 8192, 8193, 900_000]


def noise(seed, length):
    return np.random.default_rng(seed).random(length)


@pytest.mark.smoke
@pytest.mark.parametrize("size", [1, 2, 4])
def test_broadcast_gives_every_rank_a_copy_of_the_roots_array(redis_url, size):
    def body(group):
        for length in LENGTHS:
            x = noise(group.rank, length)
            got = group.broadcast(x, root=size - 1)
            np.testing.assert_array_equal(got, noise(size - 1, length), strict=True)
            got += 1
            np.testing.assert_array_equal(x, noise(group.rank, length))

    run_ranks(redis_url, size, body)


@pytest.mark.smoke
@pytest.mark.parametrize("size", [1, 2, 5])
def test_all_gather_takes_a_different_length_from_each_rank(redis_url, size):
    lengths = LENGTHS[::-1]
    for got in run_ranks(redis_url, size, lambda g: g.all_gather(noise(g.rank, lengths[g.rank]))):
        assert len(got) == size
        for rank, array in enumerate(got):
            np.testing.assert_array_equal(array, noise(rank, lengths[rank]), strict=True)


@pytest.mark.parametrize(("size", "root"), [(1, 0), (2, 1), (5, 0), (5, 4)])
def test_scatter_gives_each_rank_its_piece(redis_url, size, root):
    pieces = [noise(rank, length) for rank, length in enumerate(LENGTHS[:size])]
    got = run_ranks(redis_url, size, lambda g: g.scatter(pieces if g.rank == root else None, root))
    for piece, expected in zip(got, pieces, strict=True):
        np.testing.assert_array_equal(piece, expected, strict=True)


@pytest.mark.smoke
def test_plain_values_travel_with_the_arrays_in_them(redis_url):
    def value(rank):
        return {"levels": ("a", rank), 7: [None, noise(rank, 50_000).reshape(-1, 2).T]}

    for got in run_ranks(redis_url, 3, lambda group: group.all_gather(value(group.rank))):
        np.testing.assert_equal(got, [value(rank) for rank in range(3)])


def test_no_rank_passes_a_barrier_before_all_have_come(redis_url):
    arrived = []

    def body(group):
        counts = []
        for _ in range(20):
            arrived.append(group.rank)
            group.barrier()
            counts.append(len(arrived))
        return counts

    for counts in run_ranks(redis_url, 4, body):
        assert all(count >= 4 * turn for turn, count in enumerate(counts, 1))


def test_ranks_that_name_different_roots_are_told(redis_url):
    for outcome in outcomes_of(redis_url, 2, lambda group: group.broadcast(1, root=group.rank)):
        assert isinstance(outcome, MismatchError)
        assert "rank 0 called broadcast(root=0); rank 1 called broadcast(root=1)" in str(outcome)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda group: group.broadcast(1, root=2), "root must be from 0 to 1"),
        (lambda group: group.scatter([1, 2, 3]), "needs 2 pieces"),
        (lambda group: group.all_gather({1, 2}), "cannot send or store set"),
    ],
)
def test_bad_arguments_are_refused_and_nobody_hangs(redis_url, call, cause):
    with pytest.raises(InputError, match=cause):
        run_ranks(redis_url, 2, call)
