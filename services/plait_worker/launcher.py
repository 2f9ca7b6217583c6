"""The worker's end of the fork server."""

import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

from plait.api.schemas import AlgorithmInfo
from plait.errors import PlaitError
from plait_worker.messages import Catalogue

REQUEST = struct.Struct("!QB")

# Threads do not survive a fork. A task raises these limits to its job's `threads`.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Launcher:
    """Starts a fork server, which loads in the background until `catalogue` is called."""

    def __init__(self, only_algorithm: str | None = None) -> None:
        self._control, theirs = socket.socketpair()
        self._lock = threading.Lock()
        self._count = 0
        with theirs:
            arguments = [str(theirs.fileno()), only_algorithm or ""]
            # -P keeps a file in the current folder from being imported in place of a library.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "plait_worker.forkserver", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                # A string's hash, and so a set's order, must be the same in every attempt.
                env=os.environ | _ONE_THREAD | {"PYTHONHASHSEED": "0"},
            )

    def catalogue(self) -> list[AlgorithmInfo]:
        """Wait until the fork server is ready, and give the algorithms that it found."""
        with self._control.makefile("rb") as stream:
            if first := stream.readline():
                return Catalogue.model_validate_json(first).algorithms
        raise PlaitError(f"the fork server ended with status {self.wait()} as it was starting")

    def start(self, channel: socket.socket) -> int:
        """Fork a task that talks on `channel`, and give its number."""
        with self._lock, suppress(OSError):  # The fork server's death is noticed in `wait`.
            self._count += 1
            socket.send_fds(self._control, [REQUEST.pack(self._count, 0)], [channel.fileno()])
        return self._count

    def signal(self, task: int, number: int) -> None:
        with self._lock, suppress(OSError):
            self._control.sendall(REQUEST.pack(task, number))

    def wait(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        """End the fork server, and with it every task."""
        with self._lock:
            self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2 if self._count else 0)
        self._process.kill()
        self._process.wait()
