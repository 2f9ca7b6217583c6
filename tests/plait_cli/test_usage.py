"""What the command does before it talks to any cluster."""

import re
import socket
import subprocess
import sys

import pytest
import typer

from plait_cli.app import app
from tests.support.command import PENGUINS, ROOT

JOB = PENGUINS / "job.yaml"


def flags_of(command):
    yield from (each for each in command.params if each.opts[0].startswith("--"))
    for subcommand in getattr(command, "commands", {}).values():
        yield from flags_of(subcommand)


def test_each_flag_has_a_variable_of_its_name_and_a_place_in_the_manual():
    manual = (ROOT / "docs/command-line.md").read_text()
    flags = [each for each in flags_of(typer.main.get_command(app)) if each.name != "version"]
    assert len(flags) > 50
    for each in flags:
        assert each.envvar == "PLAIT_" + each.opts[0][2:].upper().replace("-", "_")
        assert any(re.search(rf"{spelling}\b", manual) for spelling in each.opts)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "plait_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"fastapi", "httpx", "numpy", "polars", "pydantic", "redis", "rich", "yaml"}
    assert "coordinator" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "nowhere.yaml", "--local"], "nowhere.yaml"),
        (["run", JOB], "PLAIT_TOKEN"),
        (["run", JOB, "--policy", "open"], "needs --local"),
        (["run", JOB, "--local", "--detach"], "--detach"),
        (["run", JOB, "--detach", "--out", "out"], "plait result"),
        (["run", JOB, "--local", "--out", JOB], "is a file"),
        (["jobs", "--only", "done"], "succeeded"),
        (["up", "--site", "zurich"], "NAME=DIR"),
        (["up", "--site", "a=nowhere"], "not a folder"),
        (["up", "--site", "a=.", "--site", "a=."], "twice"),
        (["coordinator", "--state", "state"], "--redis-url"),
        (["coordinator", "--state", "s", "--redis-url", "x", "--tls-key", JOB], "both or neither"),
        (["worker", "--site", "a", "--data", ".", "--token", "t", "--slots", "0"], "--slots"),
        (["launch", "--redis-url", "x", "--rank", "2", "--size", "2", JOB], "from 0 to 1"),
        (["launch", "--redis-url", "x", "--rank", "0", "--size", "2", "python", JOB], "not a file"),
        (["launch", "--redis-url", "http://x", "--rank", "0", "--size", "2", JOB], "plait+"),
        (["wroker"], "worker"),
    ],
)
def test_wrong_usage_exits_with_2(plait, arguments, complaint):
    done = plait(*arguments)
    assert (done.status, done.out) == (2, "")
    assert complaint in done.err


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        ("algorithm: glm\ntasks: 1\nsede: 1", "seed"),
        ("algorithm: glm\ndataset: hearts", "no registered dataset 'hearts'"),
        ("algorithm: linalg\ntasks: 1\nparams: {operand: {file: w.npy}}", "'w.npy'"),
        ('algorithm: glm\ntasks: 1\n"\\e[2J": 1', "\\x1b[2J"),
    ],
)
def test_a_wrong_job_exits_with_1_before_anything_starts(plait, tmp_path, job, complaint):
    (tmp_path / "job.yaml").write_text(job)
    done = plait("run", "job.yaml", "--local")
    assert (done.status, done.out) == (1, "")
    assert complaint in done.err


def test_a_coordinator_that_is_not_there_is_named(plait):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        done = plait("jobs", "--url", url, "--token", "secret")
    assert done.status == 1
    assert url in done.err


def test_token_prints_the_kept_token_or_the_given_one_and_makes_none(plait, tmp_path):
    from plait_coordinator.settings import admin_token

    assert plait("token", "--state", tmp_path / "typo").status == 1
    assert not (tmp_path / "typo").exists()
    kept = admin_token(tmp_path / "state")
    assert plait("token", PLAIT_STATE="state").out == f"{kept}\n"
    (tmp_path / "secret").write_text("a-token-from-a-file\n")
    done = plait("token", PLAIT_STATE="state", PLAIT_ADMIN_TOKEN_FILE="secret")
    assert done.out == "a-token-from-a-file\n"


@pytest.mark.parametrize("path", ["empty", "missing"])
def test_a_secret_file_with_no_secret_is_an_error(plait, tmp_path, path):
    (tmp_path / "empty").touch()
    done = plait("jobs", PLAIT_TOKEN_FILE=path)
    assert done.status == 1
    assert "PLAIT_TOKEN_FILE" in done.err
