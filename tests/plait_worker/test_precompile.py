import fcntl
import math
import time
from pathlib import Path

import psutil
import pytest

from plait_worker import precompile
from plait_worker.precompile import precompiling
from tests.support.cluster import Cluster, eventually, is_running


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


@pytest.fixture
def another_workers_turn():
    """While this file is open no compiler gets to work, so none ends of its own accord."""
    with Path(precompile.__file__).open("rb") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield turn


def compilers(pid=None):
    running = filter(is_running, psutil.Process(pid).children())
    return [child for child in running if "plait_worker.precompile" in child.cmdline()]


def always_idle():
    return math.inf


def test_a_worker_that_ends_early_leaves_no_compiler_behind():
    with precompiling(lambda: 1.0):
        time.sleep(0.1)
        assert compilers() == []
    with precompiling(always_idle):
        [compiler] = eventually(compilers, "the compiler")
    assert not is_running(compiler)


@pytest.mark.slow
def test_a_task_ends_the_compiler_and_idleness_starts_another(
    tmp_path, redis_url, another_workers_turn
):
    with Cluster(tmp_path, redis_url, lease=30) as cluster:
        worker = cluster.add_worker("a")
        [first] = eventually(lambda: compilers(worker.pid), "the compiler")
        params = {"how": "sleep", "rank": 0, "seconds": 600}
        job = cluster.client.submit({"algorithm": "misbehave", "tasks": 1, "params": params})
        eventually(lambda: not is_running(first), "it to make way")
        time.sleep(precompile.IDLE_SECONDS + 1)
        assert worker.tasks()
        assert compilers(worker.pid) == []
        job.cancel()
        eventually(lambda: compilers(worker.pid), "the next compiler")


@pytest.mark.slow
def test_the_loops_are_compiled_in_turn_and_once(tmp_path, another_workers_turn):
    def is_waiting(process):
        locks = map(str.split, Path("/proc/locks").read_text().splitlines())
        return any("->" in words and str(process.pid) in words for words in locks)

    with precompiling(always_idle):
        [compiler] = eventually(compilers, "the compiler")
        eventually(lambda: is_waiting(compiler), "it to wait for its turn")
        assert compiler.nice() == 19
        another_workers_turn.close()
        eventually(lambda: not is_running(compiler), "its end", timeout=500)
        time.sleep(0.5)
        assert compilers() == []
    assert any("descend" in path.name for path in tmp_path.rglob("*.nbc"))
