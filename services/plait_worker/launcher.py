"""The worker's connection to its fork server, through which it starts and signals tasks."""

import socket
import struct
import subprocess
import threading
from contextlib import suppress

from plait.api.schemas import AlgorithmInfo
from plait.errors import PlaitError
from plait_worker import preload
from plait_worker.messages import InstalledAlgorithms

REQUEST = struct.Struct("!QB")


class ForkServerClient:
    """Uses the fork server at the other end of `control`, or else starts a new one."""

    def __init__(self, control: socket.socket | None = None) -> None:
        self._lock = threading.Lock()
        self._tasks_started = 0
        self._process: subprocess.Popen[bytes] | None = None
        if control is None:
            ours, theirs = socket.socketpair()
            self._process = preload.start(theirs)
            [control] = preload.request_fork_servers(ours, 1)
        self._control = control

    def algorithms(self) -> list[AlgorithmInfo]:
        """Wait until the fork server is ready, and return the algorithms that it found."""
        with self._control.makefile("rb") as stream:
            if first := stream.readline():
                return InstalledAlgorithms.model_validate_json(first).algorithms
        raise PlaitError(f"{self.wait()} as it was starting")

    def start(self, channel: socket.socket) -> int:
        """Fork a task that talks on `channel`, and return the number by which to signal it."""
        with self._lock, suppress(OSError):  # The fork server's death is noticed in `wait`.
            self._tasks_started += 1
            socket.send_fds(
                self._control, [REQUEST.pack(self._tasks_started, 0)], [channel.fileno()]
            )
        return self._tasks_started

    def signal(self, task: int, number: int) -> None:
        with self._lock, suppress(OSError):
            self._control.sendall(REQUEST.pack(task, number))

    def wait(self) -> str:
        """Block until the fork server exits, and describe how."""
        with suppress(OSError):
            self._control.recv(1)  # It sends nothing after its algorithms.
        status = f" with status {self._process.wait()}" if self._process else ""
        return f"the fork server ended{status}"

    def close(self) -> None:
        """End the fork server, and with it every task."""
        with self._lock, self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2 if self._tasks_started else 0)
            self._process.kill()
            self._process.wait()
