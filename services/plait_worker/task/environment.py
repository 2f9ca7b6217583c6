"""What a result depends on beside its data: the code, the libraries, the CPU and the threads."""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from glob import glob
from importlib import import_module
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import polars as pl
from threadpoolctl import ThreadpoolController

from plait.task import Algorithm
from plait_worker.preload import THREAD_VARIABLES


def describe(algorithm: Algorithm) -> dict[str, str]:
    """The task's `environment` in the job's manifest.

    The fork server calls this as it starts, and tasks inherit the cached answers. So they describe
    the code that was imported, even if its files change later, and cost a task no time.
    """
    digest = package_digest(_package_of(algorithm.function.__module__))
    return _libraries() | {"algorithm": algorithm.version, "algorithm_sha256": digest}


def limit_threads(count: int, algorithm: Algorithm) -> None:
    """Give every numeric library `count` threads. A sum's last bits depend on their number."""
    # The variables are for libraries that are imported later, and for subprocesses.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    pl.Config.reload_env_vars()
    if (numba := sys.modules.get("numba")) is None:
        os.environ["NUMBA_NUM_THREADS"] = str(count)
    elif not algorithm.builtin:  # This takes 20 ms, and no built-in has a parallel loop.
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        _thread_pools.cache_clear()  # Numba may have just loaded OpenMP.
    _thread_pools().limit(limits=count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)  # threadpoolctl does not find the BLAS inside PyTorch.


def seed_torch(seed: int, rank: int) -> None:
    """Otherwise a model's initial weights would depend on the worker that builds it."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {rank}".encode()).digest()[:4]))


@cache
def package_digest(path: Path) -> str:
    """A SHA-256 of a module's file, or of the names and contents of a package's files."""
    digest = hashlib.sha256()
    # Unlike pathlib, glob skips hidden files.
    names = glob("**", root_dir=path, recursive=True) if path.is_dir() else [""]  # noqa: PTH207
    for name in sorted(names):
        if "__pycache__" not in name and (file := path / name).is_file():
            with suppress(OSError), file.open("rb") as contents:
                digest.update(os.fsencode(name) + hashlib.file_digest(contents, "sha256").digest())
    return digest.hexdigest()


def _package_of(module: str) -> Path:
    """The folder of the module's top-level package, or its own file if it is in none."""
    for name in accumulate(module.split("."), "{}.{}".format):
        # A namespace package has no file, and is shared with other projects.
        if file := getattr(sys.modules.get(name), "__file__", None):
            return Path(file).parent if Path(file).stem == "__init__" else Path(file)
    return Path(os.devnull)


@cache
def _libraries() -> dict[str, str]:
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    blas = {
        f"{library['internal_api']} {library['version']} {library.get('architecture', '')}".strip()
        for library in _thread_pools().select(user_api="blas").info()
    }
    return {
        "python": platform.python_version(),
        **{package: version(package) for package in ("plait", "numpy", "scipy", "polars")},
        "blas": ", ".join(sorted(blas)),
        "machine": platform.machine(),
        "cpu_features": " ".join(name for name, present in features.items() if present),
    }


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
