"""`plait launch` on the scripts in scripts/, none of which mentions Plait."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from plait.transport.server import LocalRedis
from tests.support.cluster import Cluster
from tests.support.command import PLAIT, environment
from tests.support.ranks import keys_of, new_name
from tests.torch.scripts import problem

pytestmark = [pytest.mark.torch, pytest.mark.timeout(300)]

SCRIPTS = Path(__file__).parent / "scripts"
QUIET = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}


def run_side_by_side(commands, folder, variables):
    """Each command's exit status and output."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, command in enumerate(commands):
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            given = environment(**QUIET, **variables(rank))
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=given)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = [process.wait() for process in processes]
    return [(status, (folder / f"{rank}.log").read_text()) for rank, status in enumerate(statuses)]


def launch(url, folder, *script, **variables):
    flags = ["launch", "--redis-url", url, "--size", "2", "--rank"]
    commands = [[*PLAIT, *flags, rank, *script] for rank in "01"]
    return run_side_by_side(commands, folder, lambda _: variables)


def assert_trained_as_one_process(ends, folder):
    assert [status for status, _ in ends] == [0, 0], "\n".join(log for _, log in ends)
    saved = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    batches = [a + b for a, b in zip(*(each["batches"] for each in saved), strict=True)]
    epochs = torch.tensor(batches).reshape(problem.EPOCHS, -1)
    assert epochs.sort().values.tolist() == [list(range(problem.ROWS))] * problem.EPOCHS

    optimizer = problem.optimizer_for(model := problem.Model())
    for rows in batches:
        optimizer.zero_grad()
        model(torch.tensor(rows))["loss"].backward()
        optimizer.step()

    assert (model.first.weight - problem.Model().first.weight).abs().max() > 0.01
    torch.testing.assert_close(dict(saved[0]["weights"]), model.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(saved[1]["weights"], saved[0]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("framework", "layout"),
    [
        pytest.param("trainer", {}, id="trainer", marks=pytest.mark.smoke),
        pytest.param("accelerate", {}, id="accelerate"),
        pytest.param("fsdp", {}, id="fsdp", marks=pytest.mark.smoke),
        pytest.param("fabric", {}, id="fabric"),
        pytest.param("lightning", {}, id="lightning"),
        pytest.param("lightning", {"accelerator": "cpu", "devices": 2}, id="lightning-2-devices"),
    ],
)
def test_a_script_ends_with_the_weights_of_one_process(redis_url, tmp_path, framework, layout):
    name, script = new_name(), SCRIPTS / f"with_{framework}.py"
    ends = launch(f"{redis_url}/{name}", tmp_path, script, tmp_path, json.dumps(layout))

    assert_trained_as_one_process(ends, tmp_path)
    assert keys_of(redis_url, name) == []


def test_lightning_runs_through_the_tunnel(tmp_path):
    layout = json.dumps({"devices": 1, "num_nodes": 2, "strategy": "ddp"})
    with LocalRedis() as redis, Cluster(tmp_path, redis.url) as hub:
        token = hub.client.add_token("ada", "analyst").token
        script = [SCRIPTS / "with_lightning.py", tmp_path, layout]
        ends = launch(f"plait+{hub.url}/run", tmp_path, *script, PLAIT_TOKEN=token)
    assert_trained_as_one_process(ends, tmp_path)


def test_lightning_on_one_device_fails_before_it_trains_alone(redis_url, tmp_path):
    script = [SCRIPTS / "with_lightning.py", tmp_path, '{"devices": 1}']
    for rank, (status, log) in enumerate(launch(f"{redis_url}/{new_name()}", tmp_path, *script)):
        assert status == 1
        assert f"is rank {rank} of 2, but Lightning takes it for rank 0 of 1" in log


WITH_OWN_INIT = """
import runpy, sys, torch.distributed, plait.torch
torch.distributed.init_process_group("plait", init_method=sys.argv.pop(1))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(
    ("framework", "complaint"),
    [
        ("accelerate", "accelerate or Trainer takes it for rank 0 of 1"),
        ("lightning", "Lightning takes it for rank 0 of 2"),
    ],
)
def test_without_launch_a_framework_that_has_another_rank_fails(
    redis_url, tmp_path, framework, complaint
):
    layout = json.dumps({"devices": 1, "num_nodes": 2, "strategy": "ddp"})
    url = f"{redis_url}/{new_name()}"
    command = [sys.executable, "-c", WITH_OWN_INIT, url, f"with_{framework}", tmp_path, layout]
    # With LOCAL_RANK, Lightning starts no process and picks no port.
    shared = {"WORLD_SIZE": 2, "PYTHONPATH": SCRIPTS, "LOCAL_RANK": 0, "MASTER_PORT": 0}
    ends = run_side_by_side([command] * 2, tmp_path, lambda rank: shared | {"RANK": rank})

    assert [status for status, _ in ends] == [1, 1]
    assert f"is rank 1 of 2, but {complaint}; start the script with `plait launch`" in ends[1][1]
    assert not list(tmp_path.glob("*.pt"))


PLAIN = """
import os, sys, psutil, pytest, torch, torch.distributed as dist

rank = int(os.environ["RANK"])
assert (__name__, sys.argv[1:]) == ("__main__", ["--rank", "7", "-m"])
names = ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "WORLD_SIZE"]
assert [os.environ[name] for name in names] == ["0", "1", str(rank), "2"]
with pytest.raises(Exception, match=f"launched as rank {rank} of 2, but .* rank 0 of 1"):
    dist.init_process_group("gloo", rank=0, world_size=1)
for backend, place in [("nccl", None), (None, f"file://{os.getcwd()}/store")]:
    dist.init_process_group(backend, place, rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor([rank + 1]), group=dist.new_group(backend="gloo"))
    assert (x.item(), dist.get_backend()) == (3, "plait")
    assert psutil.CONN_LISTEN not in {each.status for each in psutil.Process().net_connections()}
    dist.destroy_process_group()
sys.exit(5 * rank)
"""


def test_a_module_gets_plait_whatever_it_asks_for_and_keeps_its_flags_and_status(
    redis_url, tmp_path
):
    (tmp_path / "plain.py").write_text(PLAIN)
    ends = launch(f"{redis_url}/{new_name()}", tmp_path, "-m", "plain", "--rank", "7", "-m")
    assert [status for status, _ in ends] == [0, 5], ends


def test_a_script_that_makes_no_group_fails_and_the_others_do_not_wait(redis_url, tmp_path):
    (tmp_path / "half.py").write_text(
        "import os, torch.distributed as dist\n"
        "if os.environ['RANK'] == '0':\n"
        "    dist.init_process_group()\n"
        "    dist.barrier()\n"
    )
    waited, alone = launch(f"{redis_url}/{new_name()}", tmp_path, "half.py")

    assert (waited[0], alone[0]) == (1, 1)
    assert "PeerError: rank 1 of group" in waited[1]
    assert alone[1].startswith("Error: half.py never made a process group")
