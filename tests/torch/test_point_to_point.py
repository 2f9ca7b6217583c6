import os
import signal

import pytest
import redis
import torch
import torch.distributed as dist

import plait.torch
from plait.collective.messages import mailbox_of
from plait.errors import InputError, MismatchError, PeerError
from plait.transport.server import LocalRedis
from tests.support import ranks as threads
from tests.support.cluster import eventually
from tests.support.ranks import new_name
from tests.support.torch_ranks import outcomes_of, run_ranks

pytestmark = pytest.mark.torch

LARGE = 3_000_001  # more than a sender may be ahead of its receiver


def of(seed, length=6, dtype=torch.float32):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed)).to(dtype)


def passes_every_dtype_and_layout_round_a_ring(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    for dtype in [torch.bfloat16, torch.float64, torch.int8, torch.bool]:
        for length in [0, 1, 6]:
            dist.send(of(rank, length, dtype), after)
            assert dist.recv(x := torch.zeros(length, dtype=dtype), before) == before
            assert torch.equal(x, of(before, length, dtype))
    with torch.inference_mode():
        dist.send(of(rank).view(2, 3).T, after)
        dist.recv(x := torch.zeros(2, 3).T, before)
        assert torch.equal(x, of(before).view(2, 3).T)
    dist.send_object_list([{"from": rank}], after)
    dist.recv_object_list(told := [None], before)
    assert told == [{"from": before}]


def swaps_large_tensors_in_either_order_across_a_collective(rank):
    for step in (1, -1):
        x = torch.empty(LARGE)
        calls = [
            dist.P2POp(dist.isend, of(rank, LARGE), (rank + 1) % 3),
            dist.P2POp(dist.irecv, x, (rank - 1) % 3),
        ]
        works = dist.batch_isend_irecv(calls[::step])
        dist.barrier()
        assert all(work.wait() for work in works)
        assert torch.equal(x, of((rank - 1) % 3, LARGE))


def matches_tags_and_keeps_the_order_of_each(rank):
    if rank == 0:
        for seed, tag in enumerate([5, 5, 9]):
            dist.send(of(seed), 1, tag=tag)
    elif rank == 1:
        for seed, tag in [(2, 9), (0, 5), (1, 5)]:
            dist.recv(x := torch.empty(6), 0, tag=tag)
            assert torch.equal(x, of(seed))


def is_not_held_up_by_a_receiver_that_is_busy(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        blocked = dist.isend(of(0, LARGE), 1)
        dist.send(of(0), 2)
        assert not blocked.is_completed()
        store.set("sent", "")
        blocked.wait()
    else:
        store.wait(["sent"])
        dist.recv(x := torch.empty(LARGE if rank == 1 else 6), 0)
        assert torch.equal(x, of(0, len(x)))


def names_a_mismatch_and_goes_on(rank):
    with pytest.raises(InputError, match="3 ranks has no rank 3"):
        dist.isend(of(0), 3)
    if rank == 0:
        dist.send(of(0, dtype=torch.int32), 1)
    elif rank == 1:
        with pytest.raises(MismatchError, match=r"rank 0 sent 6 of torch\.int32, .* torch\.float"):
            dist.recv(of(0), 0)


def receives_from_anyone_in_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank == 2:
        dist.send(of(2), 1, pair)
    elif rank == 1:
        assert dist.recv(x := torch.empty(6), group=pair) == 2
        assert torch.equal(x, of(2))


def run_checks(rank):
    passes_every_dtype_and_layout_round_a_ring(rank)
    swaps_large_tensors_in_either_order_across_a_collective(rank)
    matches_tags_and_keeps_the_order_of_each(rank)
    is_not_held_up_by_a_receiver_that_is_busy(rank)
    names_a_mismatch_and_goes_on(rank)
    receives_from_anyone_in_a_subgroup(rank)
    dist.irecv(torch.empty(1), (rank + 1) % 3, tag=99)  # one that is never sent delays no exit
    dist.barrier()


@pytest.mark.smoke
def test_send_and_recv_deliver_what_was_sent(redis_url):
    run_ranks(redis_url, 3, run_checks)


def leave_or_die(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        work, mailbox = dist.irecv(torch.empty(6)), mailbox_of(dist.group.WORLD.group)
        eventually(lambda: mailbox._still_here == {2}, "the receive to notice that rank 1 left")
        store.set("noticed", "")
        assert work.wait()
        assert work.source_rank() == 2
        with pytest.raises(PeerError, match=r"rank 2 .* died"):
            dist.recv(torch.empty(6))
    elif rank == 2:
        store.wait(["noticed"])
        dist.send(of(0), 0)
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_receive_from_anyone_outlasts_a_rank_that_left_but_not_one_that_died(redis_url):
    ends = outcomes_of(f"{redis_url}/{new_name()}", 3, leave_or_die)
    assert ends == [None, None, -signal.SIGKILL]


def test_a_long_run_of_sealed_messages_survives_cut_connections_in_bounded_memory():
    def body(group):
        with plait.torch.process_group(group) as wrapped:
            for step in range(20):
                if group.rank == 0:
                    dist.send(of(step, 1 << 20), 1, wrapped)
                    continue
                dist.recv(x := torch.empty(1 << 20), 0, wrapped)
                assert torch.equal(x, of(step, 1 << 20))
                if step % 7 == 3:
                    assert client.client_kill_filter(_type="normal", skipme=True) > 0

    with LocalRedis() as server, redis.from_url(server.url) as client:
        assert threads.outcomes_of(server.url, 2, body, members=threads.sealing(2)) == [None] * 2
        assert client.info()["used_memory_peak"] < 45 << 20  # 80 MiB were sent


def test_a_secure_group_refuses_to_send(redis_url):
    def body(group):
        with plait.torch.process_group(group) as wrapped:
            dist.send(of(0), (group.rank + 1) % 3, wrapped)

    outcomes = threads.outcomes_of(redis_url, 3, body, secure=True)
    assert ["is in secure mode" in str(outcome) for outcome in outcomes] == [True] * 3
