"""A round of SecAgg+ in which no client trains: the model goes out, and masked terms come back.

Flower runs SecAgg+ only in an app. So this file is that app, and as a script it starts a SuperLink
and a SuperNode for each worker on loopback, and runs itself on them. A round of one number comes
first, to show how much of a round goes into polling and starting processes. With the argument
`plain`, it runs plain FedAvg in the same way.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerApp, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

_PROJECT = """
[project]
name = "secure-round"
version = "1.0.0"

[tool.flwr.app]
publisher = "plait"

[tool.flwr.app.components]
serverapp = "secure_round:server"
clientapp = "secure_round:client"

[tool.flwr.app.config]
folder = "{folder}"
workers = {workers}
secure = {secure}
"""
_CONNECTION = '[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
_PATIENCE_SECONDS = 500


class _Idle(NumPyClient):
    def __init__(self, context) -> None:
        self._term = Path(context.run_config["folder"], f"{context.node_config['rank']}.npy")

    def fit(self, parameters, config):
        return [np.load(self._term, mmap_mode="r")[: len(parameters[0])].copy()], 1, {}


def _mask_if_secure(message, context, call_next):
    if context.run_config["secure"]:
        return secaggplus_mod(message, context, call_next)
    return call_next(message, context)


client = ClientApp(lambda context: _Idle(context).to_client(), mods=[_mask_if_secure])
server = ServerApp()


@server.main()
def _two_rounds(grid, context) -> None:
    folder, workers = Path(context.run_config["folder"]), context.run_config["workers"]
    exact = sum(np.load(folder / f"{rank}.npy").astype(np.float64) for rank in range(workers))
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=workers,
        min_available_clients=workers,
        initial_parameters=ndarrays_to_parameters([np.zeros(1, np.float32)]),
    )
    # All weights are 1, and saying so gives Flower its finest quantisation.
    secure_fit = SecAggPlusWorkflow(1.0, workers - 1, max_weight=1)
    fit = secure_fit if context.run_config["secure"] else DefaultWorkflow().fit_workflow
    times = []

    def timed_fit(grid, context) -> None:
        context.client_manager.wait_for(workers)
        began = time.perf_counter()
        fit(grid, context)
        times.append(time.perf_counter() - began)
        models = context.state.array_records
        if len(times) == 1:
            models["parameters"] = ArrayRecord([np.zeros(len(exact), np.float32)])
            return
        [mean] = models["parameters"].to_numpy_ndarrays()
        error = float(np.abs(mean.astype(np.float64) * workers - exact).max())
        result = {"fixed_seconds": times[0], "seconds": times[1], "error": error}
        (folder / "draft").write_text(json.dumps(result))
        (folder / "draft").rename(folder / "result")

    DefaultWorkflow(timed_fit)(grid, LegacyContext(context, ServerConfig(2), strategy))


def _free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def _wait_until(is_done) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError("Flower did not finish")
        time.sleep(0.2)


def _is_listening(port: str) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", int(port)))


def _run(stack: ExitStack, workers: int, length: int, secure: bool) -> str:
    folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), _free_port()
    (app := folder / "app").mkdir()
    shutil.copy(__file__, app / "secure_round.py")
    (app / "pyproject.toml").write_text(
        _PROJECT.format(folder=folder, workers=workers, secure=json.dumps(secure))
    )
    (folder / "config.toml").write_text(_CONNECTION.format(port=port))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"FLWR_HOME": str(folder), "PATH": path}

    def start(program: str, port: str, *options: str) -> None:
        command = [program, "--insecure", "--host", "127.0.0.1", "--port", port, *options]
        process = subprocess.Popen(command, stdout=sys.stderr)
        stack.callback(process.wait)
        stack.callback(process.terminate)

    start("flower-superlink", port, "--disable-runtime-dependency-installation")
    _wait_until(lambda: _is_listening(port))
    for rank in range(workers):
        term = np.random.default_rng(rank).standard_normal(length, np.float32)
        np.save(folder / f"{rank}.npy", term)
        options = ["--superlink", f"127.0.0.1:{port}", "--node-config", f"rank={rank}"]
        start("flower-supernode", _free_port(), *options)
    subprocess.run(["flwr", "run", app, "here"], stdout=sys.stderr, check=True)
    _wait_until((folder / "result").exists)
    return (folder / "result").read_text()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as cleanup:
        print(_run(cleanup, int(sys.argv[1]), int(sys.argv[2]), "plain" not in sys.argv[3:]))
