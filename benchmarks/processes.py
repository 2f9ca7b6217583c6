"""Ranks as processes, and their memory."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def on_ranks(size: int, body: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Run `body(rank, size, *arguments)` in a process for each rank."""
    with ProcessPoolExecutor(size, mp_context=multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(body, rank, size, *arguments) for rank in range(size)]
        return [rank.result() for rank in ranks]


def peak_memory(pid: int | str = "self") -> int:
    """A process's highest resident size so far, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
