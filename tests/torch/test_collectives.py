"""Each check runs on every rank, and expects what one process computes from all ranks' inputs."""

import functools
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from plait.errors import GroupTimeoutError, InputError, MismatchError
from tests.support.torch_ranks import run_ranks

pytestmark = pytest.mark.torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
# Older versions of torch have other names for these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def of(rank, dtype=torch.float32, shape=(2, 3)):
    """Small whole numbers, whose sums and products are exact in any order."""
    numbers = torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(rank))
    return (numbers * (1 + 2j) if dtype.is_complex else numbers).to(dtype)


def everyone(*arguments):
    return [of(rank, *arguments) for rank in range(dist.get_world_size())]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def reduces_every_dtype_by_every_op(rank):
    ordered = [*FLOATS, *INTEGERS, torch.bool]
    cases = [
        (ReduceOp.SUM, torch.add, DTYPES),
        (ReduceOp.PRODUCT, torch.mul, ordered),
        (ReduceOp.MIN, torch.minimum, ordered),
        (ReduceOp.MAX, torch.maximum, ordered),
        (ReduceOp.BAND, torch.bitwise_and, INTEGERS),
        (ReduceOp.BOR, torch.bitwise_or, INTEGERS),
        (ReduceOp.BXOR, torch.bitwise_xor, INTEGERS),
    ]
    for op, fold, dtypes in cases:
        for dtype in dtypes:
            dist.all_reduce(x := of(rank, dtype), op)
            same(x, functools.reduce(fold, everyone(dtype)))
    for dtype in [*FLOATS, *INTEGERS]:
        dist.all_reduce(x := of(rank, dtype), ReduceOp.AVG)
        same(x, torch.stack(everyone()).double().mean(0).to(dtype))


def rounds_a_bfloat16_sum_once(rank):
    x = torch.full((70_000,), 1.0 if rank else 256.0, dtype=torch.bfloat16)
    dist.all_reduce(x)  # in bfloat16, 256 + 1 is 256
    same(x, torch.full_like(x, 255 + dist.get_world_size()))


def takes_any_layout(rank):
    for shape in [(), (0,), (3, 0), (1,), (300, 401)]:
        for dtype in [torch.float32, torch.bfloat16]:
            dist.all_reduce(x := of(rank, dtype, shape))
            same(x, sum(everyone(dtype, shape)))
            dist.broadcast(x := of(rank, dtype, shape), 1)
            same(x, of(1, dtype, shape))
    for view in [lambda t: t.T, lambda t: t[:, 1], lambda t: t[:1, 2]]:
        x, expected = of(rank), of(rank)
        view(expected).copy_(view(sum(everyone())))
        dist.all_reduce(view(x))
        same(x, expected)
        dist.broadcast(view(x := of(rank)), 0)
        same(view(x), view(of(0)))
    dist.broadcast(weight := torch.nn.Parameter(of(rank)), 0)
    same(weight.detach(), of(0))
    with torch.inference_mode():
        dist.broadcast(x := of(rank), 1)
        same(x, of(1))


def sums_sparse_tensors(rank):
    dist.all_reduce(x := of(rank).to_sparse(1))
    same(x.to_dense(), sum(everyone()))


def moves_every_dtype(rank):
    size = dist.get_world_size()
    for dtype in DTYPES:
        blanks = [torch.ones(2, 3, dtype=dtype) for _ in range(size)]
        dist.broadcast(x := of(rank, dtype), size - 1)
        same(x, of(size - 1, dtype))
        dist.all_gather(blanks, of(rank, dtype))
        same(blanks, everyone(dtype))
        all_gather_single(x := torch.cat(blanks).zero_(), of(rank, dtype))
        same(x, torch.cat(everyone(dtype)))
        dist.scatter(x := of(9, dtype), everyone(dtype) if rank == 1 else None, 1)
        same(x, of(rank, dtype))


def gathers_and_reduces_at_the_root_alone(rank):
    blanks = [torch.zeros(2, 3) for _ in everyone()]
    dist.gather(of(rank), blanks if rank == 1 else None, 1)
    dist.reduce(x := of(rank), 1)
    same(x, sum(everyone()) if rank == 1 else of(rank))
    if rank == 1:
        same(blanks, everyone())


def reduces_and_scatters(rank):
    size = dist.get_world_size()
    total = sum(everyone(torch.float32, (size, 4)))
    own = of(rank, torch.float32, (size, 4))
    dist.reduce_scatter(x := torch.empty(4), list(own))
    same(x, total[rank])
    reduce_scatter_single(x := torch.empty(1, 4), own)
    same(x[0], total[rank])
    same(own, of(rank, torch.float32, (size, 4)))


def exchanges_all_with_all(rank):
    ranks = range(dist.get_world_size())
    dist.all_to_all(received := everyone(), [of(10 * rank + to) for to in ranks])
    same(received, [of(10 * sender + rank) for sender in ranks])

    def rows(sender, to):
        return of(10 * sender + to, torch.float32, (sender * to, 2))

    expected = torch.cat([rows(sender, rank) for sender in ranks])
    sizes = [rank * other for other in ranks]
    sent = torch.cat([rows(rank, to) for to in ranks])
    dist.all_to_all_single(x := torch.empty_like(expected), sent, sizes, sizes)
    same(x, expected)


def moves_objects(rank):
    ranks = range(dist.get_world_size())
    dist.all_gather_object(gathered := [None for _ in ranks], "x" * rank)
    assert gathered == ["x" * other for other in ranks]
    dist.broadcast_object_list(told := [{"from": rank}], 1)
    assert told == [{"from": 1}]


def returns_before_the_others_have_called(rank):
    store, key, x = dist.distributed_c10d._get_default_store(), "rank 0 went on", of(rank)
    if rank:
        store.wait([key])
    work = dist.all_reduce(x, async_op=True)
    if not rank:
        assert not work.is_completed()
        with pytest.raises(GroupTimeoutError, match=r"did not end within 0\.01 s"):
            work.wait(timedelta(seconds=0.01))
        store.set(key, "")
    same(work.get_future().wait(), [sum(everyone())])
    assert work.is_completed()


def has_subgroups_of_either_backend(rank):
    members = [0, dist.get_world_size() - 1]
    for backend in ["plait", "gloo"]:
        pair = dist.new_group(members, backend=backend)
        if rank in members:
            dist.broadcast(x := of(rank), members[1], pair)
            same(x, of(members[1]))
            dist.barrier(pair)
            dist.destroy_process_group(pair)
    dist.barrier()


def names_both_sides_of_a_mismatch_and_goes_on(rank):
    with pytest.raises(MismatchError, match=r"rank 0 passed float32 of shape \(1,\)"):
        dist.all_reduce(torch.zeros(2 if rank else 1))
    with pytest.raises(MismatchError, match=r"rank 0 .* 6 of torch\.float32; .* 6 of torch\.int32"):
        dist.broadcast(of(rank, torch.int32 if rank else torch.float32), 0)
    with pytest.raises(MismatchError, match=r"rank 0 sent 1 of .* holds 6"):
        dist.all_gather(everyone(), torch.zeros(1))
    dist.all_reduce(x := of(rank))
    same(x, sum(everyone()))


def refuses_what_it_cannot_do(rank):
    with pytest.raises(InputError, match=r"AVG does not apply to torch\.bool"):
        dist.all_reduce(of(rank, torch.bool), ReduceOp.AVG)
    with pytest.raises(InputError, match="ranks need as many tensors, not 1"):
        dist.all_gather([of(0)], of(rank))
    with pytest.raises(InputError, match="cannot share 7 elements"):
        all_gather_single(torch.zeros(7), of(rank))


def listens_on_no_port(rank):
    connections = psutil.Process().net_connections("inet")
    assert {connection.status for connection in connections} == {psutil.CONN_ESTABLISHED}
    assert len({connection.raddr for connection in connections}) == 1


CHECKS = [
    reduces_every_dtype_by_every_op,
    rounds_a_bfloat16_sum_once,
    takes_any_layout,
    sums_sparse_tensors,
    moves_every_dtype,
    gathers_and_reduces_at_the_root_alone,
    reduces_and_scatters,
    exchanges_all_with_all,
    moves_objects,
    returns_before_the_others_have_called,
    names_both_sides_of_a_mismatch_and_goes_on,
    refuses_what_it_cannot_do,
    listens_on_no_port,
]


def run_checks(rank):
    for check in CHECKS:
        check(rank)


@pytest.mark.smoke
@pytest.mark.parametrize("size", [2, 3, 5])
def test_collectives_give_what_one_process_would_compute(redis_url, size):
    run_ranks(redis_url, size, run_checks)


def test_a_run_has_subgroups_of_either_backend(redis_url):
    run_ranks(redis_url, 3, has_subgroups_of_either_backend)
