"""All-reduce by other systems. Their requirements clash with Plait's, so each is a script that runs
in an environment of its own, `.venv-peers`.

An all-reduce script takes the number of workers and a JSON map from bytes to calls, and prints a
map from bytes to each call's seconds as its last line. All their traffic stays on loopback.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent
_PYTHON = _FOLDER.parents[1] / ".venv-peers" / "bin" / "python"
MPI_IN_SHARED_MEMORY = "Open MPI, shared memory"
_SCRIPTS = {
    "Open MPI": ("open_mpi.py", "mpi4py"),
    MPI_IN_SHARED_MEMORY: ("open_mpi.py", "mpi4py"),
    "Dask": ("dask_sum.py", "distributed"),
    "Flower round": ("flower_round.py", "flwr"),
}
# TCP like the others, by default; and no spinning, since ranks may outnumber the cores.
_MPI_SETTINGS = {
    "pml": "ob1",
    "btl": "tcp,self",
    "btl_tcp_if_include": "lo",
    "oob_tcp_if_include": "lo",
    "mpi_yield_when_idle": "1",
}
_PATIENCE_SECONDS = 600

NAMES = tuple(name for name in _SCRIPTS if name != MPI_IN_SHARED_MEMORY)


def _is_installed(module: str) -> bool:
    look = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    return _PYTHON.exists() and not subprocess.run([_PYTHON, "-c", look]).returncode


def seconds(name: str, workers: int, calls: dict[int, int]) -> dict[int, list[float]]:
    """The peer's times for each size in bytes, or none if it is not installed."""
    script, module = _SCRIPTS[name]
    command = [str(_PYTHON), "-P", str(_FOLDER / script), str(workers), json.dumps(calls)]
    if not _is_installed(module):
        return {}
    if module == "mpi4py":
        if not shutil.which("mpirun"):
            return {}
        chosen = _MPI_SETTINGS | ({"btl": "vader,self"} if name == MPI_IN_SHARED_MEMORY else {})
        settings = [word for item in chosen.items() for word in ("--mca", *item)]
        launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(workers)]
        command = [*launcher, *settings, *command]
    return {int(size): times for size, times in _run(name, command).items()}


def secure_round(workers: int, length: int) -> dict[str, float]:
    """SecAgg+'s `seconds`, `fixed_seconds` and largest `error`, if Flower is installed."""
    script = str(_FOLDER / "flower_secure_round.py")
    command = [str(_PYTHON), "-P", script, str(workers), str(length)]
    return _run("Flower SecAgg+", command) if _is_installed("flwr") else {}


def deployed_round(workers: int, length: int) -> float | None:
    """The seconds of a plain round of FedAvg through a SuperLink, if Flower is installed."""
    script = str(_FOLDER / "flower_secure_round.py")
    command = [str(_PYTHON), "-P", script, str(workers), str(length), "plain"]
    return _run("Flower", command)["seconds"] if _is_installed("flwr") else None


def _run(name: str, command: list[str]) -> dict[str, Any]:
    quiet = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    done = subprocess.run(
        command, env=quiet, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])
