"""The worker's end of the fork server."""

import socket
import struct
import subprocess
import threading
from contextlib import suppress

from plait.api.schemas import AlgorithmInfo
from plait.errors import PlaitError
from plait_worker import preload
from plait_worker.messages import Catalogue

REQUEST = struct.Struct("!QB")


class Launcher:
    """Talks to the fork server on `control`, or else starts one, which loads in the background."""

    def __init__(self, control: socket.socket | None = None) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._process: subprocess.Popen[bytes] | None = None
        if control is None:
            ours, theirs = socket.socketpair()
            self._process = preload.start(theirs)
            [control] = preload.fork_servers(ours, 1)
        self._control = control

    def catalogue(self) -> list[AlgorithmInfo]:
        """Wait until the fork server is ready, and give the algorithms that it found."""
        with self._control.makefile("rb") as stream:
            if first := stream.readline():
                return Catalogue.model_validate_json(first).algorithms
        raise PlaitError(f"{self.wait()} as it was starting")

    def start(self, channel: socket.socket) -> int:
        """Fork a task that talks on `channel`, and give its number."""
        with self._lock, suppress(OSError):  # The fork server's death is noticed in `wait`.
            self._count += 1
            socket.send_fds(self._control, [REQUEST.pack(self._count, 0)], [channel.fileno()])
        return self._count

    def signal(self, task: int, number: int) -> None:
        with self._lock, suppress(OSError):
            self._control.sendall(REQUEST.pack(task, number))

    def wait(self) -> str:
        """Wait for the fork server's end, and say how it ended."""
        with suppress(OSError):
            self._control.recv(1)  # After its catalogue it says nothing.
        status = f" with status {self._process.wait()}" if self._process else ""
        return f"the fork server ended{status}"

    def close(self) -> None:
        """End the fork server, and with it every task."""
        with self._lock, self._control, suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2 if self._count else 0)
            self._process.kill()
            self._process.wait()
