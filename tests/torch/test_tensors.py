"""DTensor, functional collectives and bfloat16, against what one process computes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import plait.torch
from tests.support import ranks as threads
from tests.support.torch_ranks import loss_at, network, run_ranks

# The oldest torch has only the names that the newest has deprecated.
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")]


def same(actual, expected):
    torch.testing.assert_close(actual + 0, expected, rtol=0, atol=0)


def of(rank, dtype=torch.float32):
    return torch.arange(8).reshape(4, 2).add(10 * rank).to(dtype)


def functional_collectives(rank, group):
    ranks = range(size := group.size())
    for dtype in [torch.float32, torch.bfloat16, torch.int64]:
        own, everyone = of(rank, dtype), [of(other, dtype) for other in ranks]
        same(functional.all_reduce(own, "sum", group), sum(everyone))
        same(functional.all_reduce(own, "max", group), everyone[-1])
        same(functional.broadcast(own, 1, group), everyone[1])
        same(functional.all_gather_tensor(own, 1, group), torch.cat(everyone, 1))
        piece = functional.reduce_scatter_tensor(own, "sum", 0, group)
        same(piece, sum(everyone).chunk(size)[rank])
        pieces = functional.all_to_all_single(own, None, None, group)
        same(pieces, torch.cat([other.chunk(size)[rank] for other in everyone]))
        first, second = functional.all_gather_into_tensor_coalesced([own, own[:1]], group)
        same(first, torch.cat(everyone))
        same(second, torch.cat([other[:1] for other in everyone]))
        same(own, of(rank, dtype))


def distributed_tensors(rank, folder):
    functional_collectives(rank, dist.group.WORLD)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    whole = torch.arange(35.0).reshape(7, 5)
    sharded = distribute_tensor(whole * (rank == 0), mesh, [Shard(0), Shard(1)])
    same(sharded.full_tensor(), whole)
    same(sharded.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    same((sharded @ sharded.T).full_tensor(), whole @ whole.T)
    terms = DTensor.from_local(of(rank), mesh, [Partial(), Partial()])
    same(terms.redistribute(mesh, [Shard(0), Shard(1)]).full_tensor(), sum(map(of, range(4))))

    checkpoint.save({"x": sharded}, checkpoint_id=folder)
    restored = {"x": distribute_tensor(torch.zeros(7, 5), mesh, [Replicate(), Shard(0)])}
    checkpoint.load(restored, checkpoint_id=folder)
    same(restored["x"].full_tensor(), whole)

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    split, alone = parallelize_module(network(width=8), mesh["model"], plan), network(width=8)
    for model in (split, alone):
        loss_at(model, 0, 0).backward()
    torch.testing.assert_close(split[0].weight.grad.full_tensor(), alone[0].weight.grad)


def test_dtensors_on_a_mesh_give_what_one_process_would(redis_url, tmp_path):
    run_ranks(redis_url, 4, distributed_tensors, tmp_path)


def test_functional_collectives_work_inside_an_algorithm(redis_url):
    def body(group):
        with plait.torch.process_group(group) as wrapped:
            functional_collectives(group.rank, wrapped)

    assert threads.outcomes_of(redis_url, 2, body) == [None] * 2


@pytest.mark.smoke
@pytest.mark.parametrize("secure", [False, True])
def test_a_group_sums_bfloat16_in_float32(redis_url, secure):
    def body(group):
        # In bfloat16, 256 + 1 is 256.
        x = torch.full((3, 2), 1.0 if group.rank else 256.0, dtype=torch.bfloat16)
        total = group.all_reduce(torch.nn.Parameter(x).T)
        same(torch.from_numpy(total), torch.full((2, 3), 258.0))
        if not secure:
            same(group.broadcast(x, 1), torch.ones_like(x))
        with plait.torch.process_group(group) as wrapped:
            dist.all_reduce(x, group=wrapped)
        same(x, torch.full_like(x, 258))

    assert threads.outcomes_of(redis_url, 3, body, secure=secure) == [None] * 3
