"""`plait run --local` and `plait up`, as real processes that must leave nothing behind."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import suppress

import numpy as np
import psutil
import pytest

from plait.api.client import Client
from plait.spec.job import parse_job
from plait.transport.server import LocalRedis
from plait_cli.local import sites_for
from tests.support.cluster import eventually
from tests.support.command import (
    PENGUINS,
    PLAIT,
    assert_is_the_pooled_fit,
    environment,
    install_examples,
)
from tests.support.ranks import outcomes_of
from tests.support.routes import count_reducers


@pytest.fixture
def start(tmp_path):
    """Starts the command, and afterwards fails the test if it left a process or a file."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    variables = environment(
        TMPDIR=scratch, PYTHONPATH=install_examples(tmp_path / "site"), TERM="xterm", COLUMNS=200
    )
    started = []

    def launch(*arguments, stderr=subprocess.PIPE):
        command = [*PLAIT, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        started.append(subprocess.Popen(command, env=variables, cwd=tmp_path, **pipes))
        return started[-1]

    def leftovers():
        # Redis overwrites its environment, so it is known by its folder.
        return [
            process
            for process in psutil.process_iter(["environ", "cwd"])
            if (process.info["environ"] or {}).get("TMPDIR", "").startswith(str(scratch))
            or (process.info["cwd"] or "").startswith(str(scratch))
        ]

    yield launch
    for process in started:
        with process:
            process.kill()
    eventually(lambda: not leftovers(), "the cluster's processes to end", timeout=10)
    assert list(scratch.iterdir()) == []


def endless_job(folder):
    job = {"algorithm": "chatter", "tasks": 2, "params": {"until": str(folder / "enough")}}
    (folder / "job.json").write_text(json.dumps(job))
    return job


def test_the_demo_gives_the_pooled_fit_under_guarded_and_saves_its_artifacts(start, tmp_path):
    flags = ["--local", "--policy", "guarded", "--json", "--out", "new/out"]
    process = start("run", PENGUINS / "job.yaml", *flags)
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert_is_the_pooled_fit(json.loads(out))
    assert "species=Gentoo" in (tmp_path / "new/out/terms.csv").read_text()
    assert "\x1b" not in err
    assert "sums: secure" in err


@pytest.mark.slow
@pytest.mark.smoke
@pytest.mark.parametrize(
    "stop",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_terminal_shows_progress_and_a_signal_ends_everything(start, tmp_path, stop):
    endless_job(tmp_path)
    screen, terminal = pty.openpty()
    process = start("run", "job.json", "--local", stderr=terminal)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as reader:
        seen = b""
        while not re.search(rb"running +step \d+.*count \d+", seen):
            seen += reader.read(4096)
        process.send_signal(stop)
        with suppress(OSError):
            while more := reader.read(4096):
                seen += more
    assert process.wait() == (-stop if stop == signal.SIGKILL else 130)
    assert process.stdout.read() == ""
    assert b"Traceback" not in seen


def test_ctrl_c_while_the_cluster_starts_ends_everything(start, tmp_path):
    endless_job(tmp_path)
    process = start("run", "job.json", "--local")
    eventually(lambda: len(psutil.Process(process.pid).children()) >= 4, "the first services")
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in err


@pytest.mark.slow
@pytest.mark.smoke
def test_up_runs_each_sites_tasks_apart_and_leaves_nothing_when_it_is_killed(start, tmp_path):
    (tmp_path / "a").mkdir()
    process = start("up", "--port", 0, "--site", "a=a", "--site", f"b={PENGUINS}")
    with Client(*re.findall(r"=(\S+)", process.stdout.readline())) as client:

        def inspect_at(site):
            dataset = {"parts": [{"site": site, "path": "dream.csv"}]}
            return client.submit({"algorithm": "inspect", "dataset": dataset}).wait(60).state

        assert [inspect_at("a"), inspect_at("b")] == ["failed", "succeeded"]
        handle = client.submit(endless_job(tmp_path))
        assert next(seen for seen in handle.follow() if seen.step or seen.ended).step
    process.kill()


@pytest.mark.slow
@pytest.mark.smoke
def test_the_reducer_of_up_serves_ranks_that_come_through_the_tunnel(start, monkeypatch):
    monkeypatch.setenv("PLAIT_REDUCERS", "auto")
    address, token = re.findall(r"=(\S+)", start("up", "--port", 0).stdout.readline())
    url = "plait+" + address.replace("://", f"://{token}@")

    def is_served(group):
        assert (group.all_reduce(np.ones(50_000)) == 3).all()
        return group.route == "reducer"

    eventually(lambda: outcomes_of(url, 3, is_served, shared_memory=False) == [True] * 3)


@pytest.mark.slow
def test_a_reducer_outlasts_a_restart_of_redis_and_stops_cleanly(start, tmp_path):
    with LocalRedis() as redis:
        process = start("reducer", "--redis-url", redis.url, "--ready-file", tmp_path / "ready")
        eventually((tmp_path / "ready").exists)
        assert count_reducers(redis.url) == 1
        redis.restart()
        eventually(lambda: count_reducers(redis.url) == 1)
        process.terminate()
        assert process.wait() == 0


@pytest.mark.slow
def test_the_workers_of_up_replace_the_fork_servers_that_they_lose(start, tmp_path):
    process = start("up", "--port", 0, "--site", "a=.", "--site", "b=.")
    with Client(*re.findall(r"=(\S+)", process.stdout.readline())) as client:
        family = psutil.Process(process.pid).children(recursive=True)
        servers = [each for each in family if "plait_worker.forkserver" in each.cmdline()]
        assert len(servers) == 2
        for server in servers:
            server.kill()
        assert client.submit({"algorithm": "chatter", "tasks": 2}).result(60)["text"] == "hello"


def test_a_service_that_cannot_start_says_why(start):
    process = start("run", PENGUINS / "job.yaml", "--local", "--policy", "gaurded")
    out, err = process.communicate()
    assert (process.returncode, out) == (1, "")
    assert "gaurded" in err
    assert "Traceback" not in err


def test_up_names_a_port_that_is_taken(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = start("up", "--port", port)
        _, err = process.communicate()
    assert process.returncode == 1
    assert f"port {port}: address already in use" in err


@pytest.mark.slow
def test_up_with_a_state_folder_carries_a_running_job_over_ctrl_c(start, tmp_path):
    def up():
        process = start("up", "--port", 0, "--slots", 2, "--state", "state")
        url, token = re.findall(r"=(\S+)", process.stdout.readline())
        return process, Client(url, token)

    process, client = up()
    with client:
        handle = client.submit(endless_job(tmp_path))
        next(seen for seen in handle.follow() if seen.step)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0

    (tmp_path / "enough").touch()
    process, client = up()
    with client:
        assert client.job(handle.id).result(60)["first"] > 0


def test_a_site_gets_a_slot_for_each_share_of_its_parts(tmp_path):
    parts = [
        {"site": "a", "path": "1.csv", "shares": 3},
        {"site": "b", "path": "2.csv"},
        {"site": "a", "path": "3.csv"},
    ]
    sites = sites_for(parse_job({"algorithm": "glm", "dataset": {"parts": parts}}), tmp_path)
    assert [(site.name, site.slots) for site in sites] == [("a", 4), ("b", 1)]
