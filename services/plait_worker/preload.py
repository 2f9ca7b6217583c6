"""Starts a process that imports the numeric libraries, and then splits it into fork servers.

These are two steps so that a local cluster can begin the slow imports before it knows its sites,
and pay for them only once. For the same reason, this module imports only the standard library.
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


def skip_httpx_cli() -> None:
    """Keep httpx from importing Rich and Click for its own command line, which takes time."""
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def start(channel: socket.socket, only_algorithm: str = "") -> "subprocess.Popen[bytes]":
    """Start the process, which takes over `channel`. `only_algorithm` limits what it imports."""
    with channel:
        arguments = [str(channel.fileno()), only_algorithm]
        # -P keeps a file in the current folder from being imported in place of a library.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "plait_worker.forkserver", *arguments],
            pass_fds=[channel.fileno()],
            stdin=subprocess.DEVNULL,
            # A string's hash, and so a set's order, must be the same in every attempt.
            env=os.environ | dict.fromkeys(THREAD_VARIABLES, "1") | {"PYTHONHASHSEED": "0"},
        )


def request_fork_servers(channel: socket.socket, count: int) -> list[socket.socket]:
    """Ask the process on `channel` for `count` fork servers, and return their control sockets."""
    controls = []
    with channel:
        for more in reversed(range(count)):
            ours, theirs = socket.socketpair()
            controls.append(ours)
            with theirs, suppress(OSError):  # If it has died, its workers find that out.
                socket.send_fds(channel, [bytes([more > 0])], [theirs.fileno()])
    return controls


def become_fork_servers(channel: socket.socket) -> socket.socket:
    """Serve that request, by forking. Returns in each fork server, with its control socket."""
    with channel:
        while True:
            more, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
            if not descriptors:
                os._exit(0)
            if not any(more) or os.fork() == 0:
                return socket.socket(fileno=descriptors[0])
            os.close(descriptors[0])
