"""Starts the process that imports the libraries, and turns it into fork servers.

The two steps are apart, and this module is light, so that a local cluster can begin the importing
before it knows its sites. They then share the one import.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress

# Threads do not survive a fork, so the fork server sets each to 1. A task sets its job's `threads`.
THREAD_VARIABLES = (
    *(f"{name}_NUM_THREADS" for name in ("BLIS", "MKL", "NUMEXPR", "OMP", "OPENBLAS", "RAYON")),
    "POLARS_MAX_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def skip_httpx_command() -> None:
    """Where Rich and Click are installed, httpx loads them for a command of its own."""
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def start(link: socket.socket, only_algorithm: str = "") -> "subprocess.Popen[bytes]":
    """It takes over `link`. With `only_algorithm` it is ready sooner, for loading nothing else."""
    with link:
        arguments = [str(link.fileno()), only_algorithm]
        # -P keeps a file in the current folder from being imported in place of a library.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "plait_worker.forkserver", *arguments],
            pass_fds=[link.fileno()],
            stdin=subprocess.DEVNULL,
            # A string's hash, and so a set's order, must be the same in every attempt.
            env=os.environ | dict.fromkeys(THREAD_VARIABLES, "1") | {"PYTHONHASHSEED": "0"},
        )


def fork_servers(link: socket.socket, count: int) -> list[socket.socket]:
    """The sockets of `count` fork servers, from the process at the other end of `link`."""
    controls = []
    with link:
        for more in reversed(range(count)):
            ours, theirs = socket.socketpair()
            controls.append(ours)
            with theirs, suppress(OSError):  # If it has died, its workers find that out.
                socket.send_fds(link, [bytes([more > 0])], [theirs.fileno()])
    return controls


def own_control(link: socket.socket) -> socket.socket:
    """In that process: fork for each socket but the last, and give each process its own."""
    with link:
        while True:
            more, descriptors, _, _ = socket.recv_fds(link, 1, 1)
            if not descriptors:
                os._exit(0)
            if not any(more) or os.fork() == 0:
                return socket.socket(fileno=descriptors[0])
            os.close(descriptors[0])
