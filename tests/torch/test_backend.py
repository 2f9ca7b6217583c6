import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import plait.torch
from plait.errors import InputError, PeerError, UsageError
from plait.torch.rendezvous import parse
from plait.transport.server import LocalRedis, free_port
from tests.support import ranks as threads
from tests.support.ranks import keys_of, new_name
from tests.support.torch_ranks import loss_at, network, outcomes_of, run_ranks, train, weights_of

pytestmark = pytest.mark.torch


def train_on_both(rank):
    """Ranks start from different weights, which DDP must overwrite with rank 0's."""
    groups = [None, dist.new_group(backend="gloo")]
    return [
        train(DistributedDataParallel(network(rank), process_group=group), range(50))
        for group in groups
    ]


@pytest.mark.parametrize("size", [2, 3])
def test_ddp_over_plait_matches_ddp_over_gloo_after_50_steps(redis_url, size):
    (ours, gloo), *others = run_ranks(redis_url, size, train_on_both)

    assert np.abs(gloo - weights_of(network())).max() > 0.01
    assert np.abs(ours - gloo).max() <= 1e-6
    assert all((other == ours).all() for other, _ in others)


class Odd(torch.nn.Module):
    """It has buffers, a sparse gradient, and a layer that only rank 0 uses."""

    def __init__(self):
        super().__init__()
        self.body, self.norm = network(width=8), torch.nn.BatchNorm1d(3)
        self.extra = torch.nn.Linear(3, 3)
        self.table = torch.nn.Embedding(50, 3, sparse=True)

    def forward(self, x):
        scores = self.norm(self.body(x)) + self.table((x[:, 0].abs() * 10).long())
        return scores if dist.get_rank() else self.extra(scores)


def train_in_other_ways(rank):
    def ways(group):
        def wrap(module, **options):
            return DistributedDataParallel(module, process_group=group, **options)

        yield train(wrap(Odd(), find_unused_parameters=True), range(4))
        yield train(wrap(network().bfloat16(), gradient_as_bucket_view=True), range(3))
        yield train(wrap(network(), static_graph=True), range(3))
        with (uneven := wrap(network())).join():
            train(uneven, range(2 + 2 * rank))
        yield weights_of(uneven)
        (halved := wrap(network())).register_comm_hook(group, default_hooks.fp16_compress_hook)
        yield train(halved, range(3))
        # Over Gloo, PowerSGD keeps its calls in order only with one bucket.
        low_rank = wrap(network(), bucket_cap_mb=25 if group else 0.1)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
        low_rank.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        yield train(low_rank, range(6))

    return list(ways(None)), list(ways(dist.new_group(backend="gloo")))


def test_ddps_options_and_stock_hooks_work_as_over_gloo(redis_url):
    (ours, gloo), (other, _) = run_ranks(redis_url, 2, train_in_other_ways)

    for mine, theirs in zip(ours[:-1], gloo[:-1], strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-6)
    # PowerSGD draws its random vectors bucket by bucket, so only the direction is the same.
    start = weights_of(network())
    assert np.corrcoef(ours[-1] - start, gloo[-1] - start)[0, 1] > 0.5
    assert all((mine == theirs).all() for mine, theirs in zip(ours, other, strict=True))


def die_at_step_3(rank):
    store = dist.distributed_c10d._get_default_store()
    assert store.add("runs", 1) <= 3
    train(model := DistributedDataParallel(network()), range(3))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"rank 1 of group '.*' died"):
        train(model, [3])
    with pytest.raises(PeerError, match=r"rank 1 .* died"):
        dist.barrier()
    os.kill(os.getpid(), signal.SIGTERM)  # so that nobody clears up


def start_afresh(rank):
    store = dist.distributed_c10d._get_default_store()
    assert not store.check(["runs"])
    return train(DistributedDataParallel(network()), range(3))


def test_a_rank_that_dies_is_named_and_the_runs_name_can_be_used_again():
    with LocalRedis() as server:
        ends = outcomes_of(f"{server.url}/run", 3, die_at_step_3)
        assert ends == [-signal.SIGTERM, -signal.SIGKILL, -signal.SIGTERM]
        assert keys_of(server.url, "run")

        again = outcomes_of(f"{server.url}/run", 3, start_afresh)
        assert (np.array(again) == run_ranks(server.url, 3, start_afresh)).all()


def die_before_a_subgroup(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerError, match=r"rank 1 .* died"):
        dist.new_group([0, 1])


def test_a_subgroup_does_not_wait_for_a_rank_that_has_died(redis_url):
    ends = outcomes_of(f"{redis_url}/{new_name()}", 2, die_before_a_subgroup)
    assert ends == [None, -signal.SIGKILL]


def init_in_turn(rank, url):
    with pytest.raises(UsageError, match="needs init_process_group to be given init_method="):
        dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
    os.environ |= {"RANK": "7", "WORLD_SIZE": "9"}
    for backend in ["plait", "gloo", "plait"]:
        dist.init_process_group(backend, init_method=url, rank=rank, world_size=2)
        dist.all_reduce(x := torch.tensor([rank + 1]))
        assert (x.item(), dist.get_backend()) == (3, backend)
        dist.barrier()
        dist.destroy_process_group()


def test_arguments_win_over_the_environment_and_a_process_may_init_again(redis_url):
    assert outcomes_of(None, 2, init_in_turn, f"{redis_url}/{new_name()}") == [None] * 2


def test_the_url_gives_the_name_and_keeps_its_other_options(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "4")
    address = parse("rediss://me:p%40ss@host:7000/run%207?db=2&rank=1")
    assert address == ("rediss://me:p%40ss@host:7000?db=2", "run 7", 1, 4)
    with pytest.raises(InputError, match="must end in a name"):
        parse("redis://host:7000/?rank=1")
    with pytest.raises(InputError, match="set RANK, or pass rank="):
        parse("redis://host/run")
    with pytest.raises(InputError, match="RANK must be a whole number, not 'one'"):
        parse("redis://host/run?rank=one")


SCRIPT = """
import sys, torch, torch.distributed as dist
import plait.torch

dist.init_process_group("plait", init_method=sys.argv[1])
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
sys.stdout.write(f"total {total.item()}\\n")
"""


def test_torchrun_runs_a_script_that_leaves_without_a_word(redis_url, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    name = new_name()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, *loopback, script, f"{redis_url}/{name}"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "total 3\n" * 2), done.stderr
    assert keys_of(redis_url, name) == []


def test_a_script_that_raises_exits_with_calls_pending_and_tells_the_others(redis_url):
    name = new_name()
    ending = "dist.all_reduce(total, async_op=True)\nraise KeyError('private')"
    script = SCRIPT.replace("dist.all_reduce(total)", ending)
    command = [sys.executable, "-c", script, f"{redis_url}/{name}?rank=1&world_size=2"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        plait.join(redis_url, name, rank=0, size=2) as group,
    ):
        assert process.communicate()[1].endswith("KeyError: 'private'\n")
        assert process.returncode == 1
        assert group.channels.membership.gone([1])[1].why == "raised KeyError"


def test_inside_an_algorithm_a_lost_rank_comes_out_of_ddp_as_a_peer_error(redis_url):
    def body(group):
        with plait.torch.process_group(group) as wrapped:
            model = DistributedDataParallel(network(width=8), process_group=wrapped)
            for step in range(3):
                if (step, group.rank) == (2, 1):
                    raise RuntimeError("a bug")
                loss_at(model, step, group.rank).backward()

    lost, cause = threads.outcomes_of(redis_url, 2, body)

    assert (type(lost), lost.rank) == (PeerError, 1)
    assert repr(cause) == "RuntimeError('a bug')"


@pytest.mark.parametrize(
    "send",
    [
        lambda x, group: dist.broadcast(x, group_src=0, group=group),
        lambda x, group: dist.all_gather([x.clone() for _ in range(3)], x, group=group),
        lambda x, group: dist.all_reduce(x, dist.ReduceOp.PRODUCT, group=group),
    ],
)
def test_a_secure_group_sums_tensors_and_refuses_to_show_them(redis_url, send):
    totals = []

    def body(group):
        with plait.torch.process_group(group) as wrapped:
            dist.all_reduce(x := torch.ones(2), group=wrapped)
            totals.append(x.tolist())
            group.barrier()
            send(x, wrapped)

    outcomes = threads.outcomes_of(redis_url, 3, body, secure=True)

    assert totals == [[3.0, 3.0]] * 3
    assert ["is in secure mode" in str(outcome) for outcome in outcomes] == [True] * 3


def train_on_uneven_inputs(rank):
    def gradients(group):
        model = DistributedDataParallel(network(width=8), process_group=group)
        with model.join(divide_by_initial_world_size=False):
            for step in range(3 - 2 * rank):
                model.zero_grad()
                loss = loss_at(model, step, rank)
                if step == 0:  # other calls may come between the forward and the backward pass
                    for _ in range(plait.torch.backend._MAX_KEPT_WORKS + 1):
                        dist.all_reduce(torch.ones(1), group=group)
                loss.backward()
        return torch.cat([p.grad.reshape(-1) for p in model.parameters()]).numpy()

    plait.torch.backend._MAX_KEPT_WORKS = 8
    return [gradients(dist.new_group(backend=name)) for name in ("plait", "gloo")]


def test_join_divides_by_the_ranks_that_still_have_inputs_as_over_gloo(redis_url):
    for ours, gloo in run_ranks(redis_url, 2, train_on_uneven_inputs):
        assert np.abs(gloo).max() > 0.01
        np.testing.assert_allclose(ours, gloo, atol=1e-7)
